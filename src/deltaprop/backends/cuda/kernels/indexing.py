"""Kernels that copy column ranges, and that read, write and sum rows by index."""

from deltaprop.backends.cuda.codegen.builder import INT32, ProgramTile, TritonBuilder
from deltaprop.backends.cuda.codegen.source import TritonValue
from deltaprop.backends.ir.operations import BuiltinCall, Storage


def emit_copy_columns(operation: BuiltinCall, tile: ProgramTile) -> None:
    """Store exactly the range's elements, because other tasks write the rest of the row."""
    builder, row, (source,), (target,) = tile.builder, tile.row, operation.operands, operation.results
    source_start, target_start, column_count = map(builder.add_argument, (*operation.scalars, operation.columns))
    pointer = builder.get_pointer(target) + builder.get_row_offset(target, row) + target_start
    with tile.iterate_columns(column_count) as column:
        values = builder.load_tile(source, row, column + source_start)
        builder.emit_store(pointer + column, values, builder.mask_rows(target, row) & (column < column_count))


def emit_take_rows(operation: BuiltinCall, tile: ProgramTile) -> None:
    builder, (table, indices), (result,) = tile.builder, operation.operands, operation.results
    table_row = _load_table_rows(builder, table, indices, tile.row)
    with tile.iterate_columns(builder.add_argument(operation.columns)) as column:
        builder.store_tile(result, tile.row, column, builder.load_tile(table, table_row, column))


def emit_put_rows(operation: BuiltinCall, tile: ProgramTile) -> None:
    builder, (table, indices, values) = tile.builder, operation.operands
    table_row = _load_table_rows(builder, table, indices, tile.row)
    with tile.iterate_columns(builder.add_argument(operation.columns)) as column:
        builder.store_tile(table, table_row, column, builder.load_tile(values, tile.row, column))


def emit_sum_duplicate_rows(operation: BuiltinCall, tile: ProgramTile) -> None:
    """Compare each row's index with the whole batch's. That needs no atomics, so the sums are deterministic."""
    builder, tl, row, config = tile.builder, tile.builder.tl, tile.row, tile.config
    (indices, values), (unique_indices, sums) = operation.operands, operation.results
    index = builder.load_tile(indices, row, None)
    with tile.iterate_columns(builder.add_argument(operation.columns)) as column:
        total, earlier_count = builder.emit_full(config[:2], 0), builder.emit_full((config.block_m, 1), 0, INT32)
        with builder.emit_for(0, builder.row_count, config.block_k) as start:
            other_row = start + builder.arange_columns(config.block_k)
            is_equal = index.eq(builder.load_tile(indices, other_row, None))  # (block_m, block_k)
            earlier_count.assign(earlier_count + builder.emit_row_sum((is_equal & (other_row < row)).to(INT32)))
            others = builder.load_tile(values, start + builder.arange_rows(config.block_k), column)
            total.assign(
                total + builder.intrinsics.reduce_sum(tl.where(is_equal[:, :, None], others[None, :, :], 0), 1)
            )
        builder.store_tile(sums, row, column, tl.where(earlier_count.eq(0), total, 0))
        builder.store_tile(unique_indices, row, column, tl.where(earlier_count.eq(0), index, -1))


def _load_table_rows(builder: TritonBuilder, table: Storage, indices: Storage, row: TritonValue) -> TritonValue:
    """Return int32 indices. An invalid one becomes the table's row count, which loads and stores mask."""
    index, row_count = builder.load_tile(indices, row, None), builder.add_argument(table.rows)
    is_valid = builder.mask_rows(indices, row) & (index >= 0) & (index < row_count)
    return builder.tl.where(is_valid, index.to(INT32), row_count)
