"""Convert CSR to CSC with a counting sort in three kernels: histogram, scan and scatter.

Each block of rows has its own counter for each column. So the sort is stable, and column sums are deterministic.
"""

from deltaprop.backends.cuda.codegen.builder import INT32, INT64, ProgramTile, TritonBuilder
from deltaprop.backends.cuda.codegen.source import TritonValue
from deltaprop.backends.cuda.kernels.sparse import iterate_nonzeros
from deltaprop.backends.ir.operations import INDEX_BYTES, SPAN_BYTES, Storage

_RELAXED = '"relaxed"'


class CsrToCsc:
    def __init__(self, spans: Storage, indices: Storage, column_count: int, max_nnz: int, block_count: int) -> None:
        self._spans, self._indices, self._block_count = spans, indices, block_count
        self.counts, self.cursors = (Storage(column_count, 4 * block_count, "bytes") for _ in range(2))
        self.allocated_count = Storage(1, 8, "bytes")
        self.column_spans = Storage(column_count, SPAN_BYTES, "bytes")
        self.row_indices, self.permutation = (Storage(max_nnz, itemsize, "bytes") for itemsize in (INDEX_BYTES, 8))

    def emit_histogram(self, tile: ProgramTile) -> None:
        builder = tile.builder
        with iterate_nonzeros(builder, self._spans, self._indices, tile.row, tile.config.block_n) as (_, column, mask):
            counter = self._get_counter(builder, self.counts, column, tile.block_index)
            builder.tl.atomic_add(counter, 1, mask, sem=_RELAXED)
        with builder.emit_if(tile.block_index.eq(0)):
            builder.emit_store(builder.get_pointer(self.allocated_count, INT64), 0)

    def emit_scan(self, tile: ProgramTile) -> None:
        """Allocate each column's range, in an arbitrary order that affects no sum. Zero `counts` for the next step."""
        builder, tl, intrinsics, column = tile.builder, tile.builder.tl, tile.builder.intrinsics, tile.row
        block_index = builder.arange_columns(tile.config.block_n)
        mask = builder.mask_rows(self.counts, column) & (block_index < builder.add_argument(self._block_count))
        counters = self._get_counter(builder, self.counts, column, block_index)
        counts = tl.load(counters, mask, 0)
        lengths = builder.emit_row_sum(counts).to(INT64)
        allocated_count = builder.get_pointer(self.allocated_count, INT64)
        start = tl.atomic_add(allocated_count, intrinsics.reduce_sum(lengths), sem=_RELAXED)
        builder.store_span(self.column_spans, column, start + intrinsics.cumsum(lengths, 0) - lengths, lengths)
        cursors = self._get_counter(builder, self.cursors, column, block_index)
        builder.emit_store(cursors, intrinsics.cumsum(counts, 1) - counts, mask)
        builder.emit_barrier()
        builder.emit_store(counters, 0, mask)

    def emit_scatter(self, tile: ProgramTile) -> None:
        builder, tl, (block_m, block_n, *_) = tile.builder, tile.builder.tl, tile.config
        first_row = tile.block_index * block_m
        with builder.emit_for(first_row, tl.minimum(first_row + block_m, builder.row_count)) as row_index:
            row = row_index + builder.arange_rows(1)
            with iterate_nonzeros(builder, self._spans, self._indices, row, block_n) as (entry, column, mask):
                cursor = self._get_counter(builder, self.cursors, column, tile.block_index)
                rank = tl.atomic_add(cursor, 1, mask, sem=_RELAXED)
                offset = builder.load_span(self.column_spans, column)[0] + rank
                builder.emit_store(builder.get_pointer(self.row_indices, INT32) + offset, row, mask)
                builder.emit_store(builder.get_pointer(self.permutation, INT64) + offset, entry, mask)
            builder.emit_barrier()  # Orders this row's atomics before those of the next row.

    def _get_counter(
        self, builder: TritonBuilder, table: Storage, column: TritonValue, block_index: TritonValue
    ) -> TritonValue:
        base = builder.get_pointer(table, INT32)
        return base + column.to(INT64) * builder.add_argument(self._block_count) + block_index
