"""Kernels that copy rows: from the input arrays, to the output arrays, and with repetition."""

from deltaprop.backends.cuda.codegen.builder import INT32, INT64, ProgramTile, TritonBuilder
from deltaprop.backends.cuda.codegen.layout import NON_FINITE_FLAG, ArrayField
from deltaprop.backends.cuda.codegen.source import INFINITY, TritonValue
from deltaprop.backends.ir.operations import BuiltinCall, Gather, Store

_STORAGE_DTYPES = {"bool": "uint8", "bfloat16": "int16"}


def _load_row_indices(builder: TritonBuilder, array: str, row: TritonValue) -> TritonValue:
    """Return `row_indices[row]`, or `row` if that pointer is null."""
    address = builder.load_field(ArrayField(array, "row_indices"))
    mask = row < builder.tl.where(address.ne(0), builder.row_count, 0)
    return builder.tl.load(address.to(f"tl.pointer_type({INT64})") + row, mask, row.to(INT64))


def emit_gather(operation: Gather, input_dtype: str, tile: ProgramTile) -> None:
    builder, tl, row, array, (batch,) = tile.builder, tile.builder.tl, tile.row, operation.array, operation.results
    pointer = builder.get_io_pointer(array, f"tl.{_STORAGE_DTYPES.get(input_dtype, input_dtype)}")
    pointer += _load_row_indices(builder, array, row) * builder.load_field(ArrayField(array, "row_stride"))
    with tile.iterate_columns(builder.add_argument(operation.columns)) as column:
        column_mask = builder.mask_columns(batch, column)
        mask = (row < builder.row_count) & column_mask
        x = tl.load(pointer + column * builder.load_field(ArrayField(array, "column_stride")), mask, 0)
        if input_dtype == "bool":
            x = x.ne(0)
        elif input_dtype == "bfloat16":
            x = (x.to(INT32) * (1 << 16)).bitcast("tl.float32")
        if operation.scaling:
            vectors = (builder.get_persistent_pointer(name, "tl.float64") for name in operation.scaling)
            shift, scale = (tl.load(vector + column, column_mask, 0) for vector in vectors)
            x = (x.to("tl.float64") - shift) * scale
        x = x.to(builder.dtype)
        builder.store_tile(batch, row, column, x)
        flag_pointer = builder.get_pointer(NON_FINITE_FLAG, INT32) + (row + column) * 0  # Broadcast to the tile.
        builder.emit_store(flag_pointer, 1, mask & (x.ne(x) | (tl.abs(x) >= INFINITY)))


def emit_gather_spans(operation: BuiltinCall, tile: ProgramTile) -> None:
    """Gather the row pointers of a CSR input. Its indices and values are then read in place."""
    builder, row, (row_pointers,), (spans,) = tile.builder, tile.row, operation.operands, operation.results
    pointer = builder.get_pointer(row_pointers, INT64) + _load_row_indices(builder, row_pointers.array, row)
    start, end = (builder.tl.load(pointer + offset, row < builder.row_count, 0) for offset in range(2))
    builder.store_span(spans, row, start, end - start)


def emit_output(operation: Store, tile: ProgramTile) -> None:
    builder, row, array, spans, (batch,) = tile.builder, tile.row, operation.array, operation.spans, operation.operands
    pointer = builder.get_io_pointer(array, builder.dtype) + row * builder.load_field(ArrayField(array, "row_stride"))
    lengths = builder.load_span(spans, row)[1] if spans else builder.add_argument(operation.columns)
    with tile.iterate_columns(builder.intrinsics.reduce_max(lengths) if spans else lengths) as column:
        builder.emit_store(
            pointer + column, builder.load_tile(batch, row, column), builder.mask_rows(batch, row) & (column < lengths)
        )


def emit_repeat(operation: BuiltinCall, tile: ProgramTile) -> None:
    builder, row, (batch,), (result,) = tile.builder, tile.row, operation.operands, operation.results
    with tile.iterate_columns(builder.add_argument(operation.columns)) as column:
        x = builder.load_tile(batch, row // builder.add_argument(*operation.scalars), column)
        builder.store_tile(result, row, column, x)
