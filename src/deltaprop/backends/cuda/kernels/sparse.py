"""Kernels over the nonzeros of a sparse matrix."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from deltaprop.backends.cuda.codegen.builder import INT32, INT64, ProgramTile, TritonBuilder
from deltaprop.backends.cuda.codegen.source import TritonValue
from deltaprop.backends.ir.operations import BuiltinCall, Storage


class CsrOperand(NamedTuple):
    """CSR with a (start, end) pair for each row. A transpose reads the original `values` through `permutation`."""

    spans: Storage
    indices: Storage
    values: Storage
    permutation: Storage | None = None

    def load_values(self, builder: TritonBuilder, entry: TritonValue, mask: TritonValue) -> TritonValue:
        if self.permutation:
            entry = builder.tl.load(builder.get_pointer(self.permutation, INT64) + entry, mask, 0)
        return builder.tl.load(builder.get_pointer(self.values) + entry, mask, 0)


@contextmanager
def iterate_nonzeros(
    builder: TritonBuilder, spans: Storage, indices: Storage, row: TritonValue, width: int
) -> Iterator[tuple[TritonValue, TritonValue, TritonValue]]:
    """Yield the offsets of `width` nonzeros in each row, their column indices, and their mask."""
    start, lengths = builder.load_span(spans, row)
    with builder.iterate_ragged(lengths, width) as (position, mask):
        entry = start + position
        yield entry, builder.tl.load(builder.get_pointer(indices, INT32) + entry, mask, 0), mask


def _gather_rows(
    builder: TritonBuilder, matrix: Storage, index: TritonValue, mask: TritonValue, column: TritonValue
) -> TritonValue:
    """Return a tile of shape (block_m, block_k, block_n). A masked index goes out of bounds, so it loads zeros."""
    row = builder.tl.where(mask, index, builder.resolve_size(matrix.rows))
    return builder.load_tile(matrix, row[:, :, None], column[None, :, :])


def emit_spmm(left: CsrOperand, right: Storage, tile: ProgramTile, column: TritonValue) -> TritonValue:
    """The main loop of a sparse-dense matmul."""
    builder, config = tile.builder, tile.config
    total = builder.emit_full(config[:2], 0)
    with iterate_nonzeros(builder, left.spans, left.indices, tile.row, config.block_k) as (entry, index, mask):
        terms = left.load_values(builder, entry, mask)[:, :, None] * _gather_rows(builder, right, index, mask, column)
        total.assign(total + builder.intrinsics.reduce_sum(terms, 1))
    return total


def emit_sddmm(operation: BuiltinCall, tile: ProgramTile) -> None:
    """Sampled dense-dense matmul: `left @ right.T` at the nonzeros of a sparsity pattern."""
    builder, config, (spans, indices, left, right) = tile.builder, tile.config, operation.operands
    with iterate_nonzeros(builder, spans, indices, tile.row, config.block_k) as (entry, index, mask):
        total = builder.emit_full((config.block_m, config.block_k), 0)
        with builder.emit_for(0, builder.add_argument(left.columns), config.block_n) as start:
            column = start + builder.arange_columns(config.block_n)
            x = builder.load_tile(left, tile.row, column)[:, None, :]
            terms = x * _gather_rows(builder, right, index, mask, column)
            total.assign(total + builder.intrinsics.reduce_sum(terms, 2))
        builder.emit_store(builder.get_pointer(operation.results[0]) + entry, total, mask)


def emit_vector_gather(operation: BuiltinCall, tile: ProgramTile) -> None:
    """Gather a row vector at the column index of each nonzero."""
    builder, (spans, indices, vector), (result,) = tile.builder, operation.operands, operation.results
    with iterate_nonzeros(builder, spans, indices, tile.row, tile.config.block_n) as (entry, index, mask):
        builder.emit_store(builder.get_pointer(result) + entry, builder.load_tile(vector, None, index), mask)


def emit_column_sums(transpose: CsrOperand, sums: Storage, tile: ProgramTile) -> None:
    builder, row, config = tile.builder, tile.row, tile.config
    total = builder.emit_full(config[:2], 0)
    with iterate_nonzeros(builder, transpose.spans, transpose.indices, row, config.block_n) as (entry, _, mask):
        total.assign(total + transpose.load_values(builder, entry, mask))
    builder.emit_store(builder.get_pointer(sums) + row, builder.emit_row_sum(total), builder.mask_columns(sums, row))
