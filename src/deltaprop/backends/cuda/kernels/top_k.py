"""Top-k selection, by bitwise binary search on order-preserving integer keys."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from deltaprop.backends.cuda.codegen.builder import INT32, ProgramTile, TritonBuilder
from deltaprop.backends.cuda.codegen.source import MINUS_INFINITY, TritonValue
from deltaprop.backends.ir.operations import BuiltinCall, Storage

type _Entries = tuple[TritonValue, TritonValue, TritonValue]
"""The column indices, values and mask of a tile."""

type _EntryLoop = Callable[[], AbstractContextManager[_Entries]]


class _RadixKeys:
    """Maps floats to signed integers with the same order. The minimum integer marks a masked element."""

    def __init__(self, builder: TritonBuilder) -> None:
        self._builder, self._bit_count = builder, 8 * builder.layout.dtype.itemsize
        self._dtype, self._max_key = f"tl.int{self._bit_count}", (1 << self._bit_count - 1) - 1

    def emit_min_key(self, shape: tuple[int, ...] = ()) -> TritonValue:
        return self._builder.emit_full(shape, -self._max_key - 1, self._dtype)

    def encode_values(self, x: TritonValue, mask: TritonValue) -> TritonValue:
        tl = self._builder.tl
        bits = tl.where(x.eq(0), 0, x.bitcast(self._dtype))  # -0.0 and 0.0 get the same key.
        return tl.where(mask, self._flip_negatives(bits), self.emit_min_key())

    def decode_key(self, key: TritonValue) -> TritonValue:
        x = self._flip_negatives(key).bitcast(self._builder.dtype)
        return self._builder.tl.where(key > self.emit_min_key(), x, MINUS_INFINITY)

    def _flip_negatives(self, bits: TritonValue) -> TritonValue:
        return bits ^ ((bits >> self._bit_count - 1) & self._max_key)

    def find_kth_largest(
        self, row_count: int, k: TritonValue, count_at_least: Callable[[TritonValue], TritonValue], enabled: TritonValue
    ) -> TritonValue:
        """Return each row's kth largest key, or the minimum key if it has fewer than `k` or `enabled` is false."""
        builder = self._builder
        result, pivot = self.emit_min_key((row_count, 1)), builder.emit_full((row_count, 1), 0, self._dtype)
        bit = builder.emit_full((), 1 << self._bit_count - 2, self._dtype)
        with builder.emit_for(0, enabled.to(INT32) * self._bit_count):
            result.assign(builder.tl.where(count_at_least(pivot) >= k, pivot, result))
            pivot.assign(result + bit)
            bit.assign(bit >> 1)
        return result


def _count_true(builder: TritonBuilder, mask: TritonValue) -> TritonValue:
    return builder.emit_row_sum(mask.to(INT32))


def _compact_indices(builder: TritonBuilder, mask: TritonValue, count: TritonValue) -> TritonValue:
    """Stream compaction: return consecutive indices from `count` for the true elements, and advance `count`."""
    indices = count + builder.intrinsics.cumsum(mask.to(INT32), 1) - 1
    count.assign(count + _count_true(builder, mask))
    return indices


def emit_top_k(operation: BuiltinCall, candidates: Storage, tile: ProgramTile) -> None:
    builder, row, (k, column_count) = tile.builder, tile.row, operation.scalars
    (matrix, thresholds), (spans, indices, values) = operation.operands, operation.results

    @contextmanager
    def iterate_active() -> Iterator[_Entries]:
        with tile.iterate_columns(builder.add_argument(column_count)) as column:
            x = builder.load_tile(matrix, row, column)
            in_bounds = builder.mask_rows(matrix, row) & builder.mask_columns(matrix, column)
            yield column, x, in_bounds & (x > builder.load_tile(thresholds, None, column))

    iterate_selected: _EntryLoop = iterate_active
    if k < column_count:
        iterate_selected = _select_top_k(tile, matrix, iterate_active, builder.add_argument(k), candidates)
    start, count = builder.get_row_offset(values, row), builder.emit_full((tile.config.block_m, 1), 0, INT32)
    with iterate_selected() as (column, x, mask):
        entry = start + _compact_indices(builder, mask, count)
        builder.emit_store(builder.get_pointer(indices, INT32) + entry, column, mask)
        builder.emit_store(builder.get_pointer(values) + entry, x, mask)
    builder.store_span(spans, row, start, count)


def _select_top_k(
    tile: ProgramTile, matrix: Storage, iterate_entries: _EntryLoop, k: TritonValue, candidates: Storage
) -> _EntryLoop:
    """Restrict a loop to each row's `k` largest entries. The search reads only a short list of candidate columns."""
    builder, row, (block_m, block_n, block_k, _), keys = tile.builder, tile.row, tile.config, _RadixKeys(tile.builder)
    bound = keys.emit_min_key()
    if not tile.column:  # The kth largest maximum of `block_n` strided groups is a lower bound on the kth largest key.
        maxima = keys.emit_min_key((block_m, block_n))
        with iterate_entries() as (_, x, mask):
            maxima.assign(builder.tl.maximum(maxima, keys.encode_values(x, mask)))
        bound = keys.find_kth_largest(block_m, k, lambda pivot: _count_true(builder, maxima >= pivot), k <= block_n)
    candidate_pointer = builder.get_pointer(candidates, INT32) + builder.get_row_offset(candidates, row)
    candidate_count = builder.emit_full((block_m, 1), 0, INT32)
    with iterate_entries() as (column, x, mask):
        selected = mask & (keys.encode_values(x, mask) >= bound)
        builder.emit_store(candidate_pointer + _compact_indices(builder, selected, candidate_count), column, selected)
    builder.emit_barrier()

    @contextmanager
    def iterate_candidates() -> Iterator[_Entries]:
        with builder.iterate_ragged(candidate_count, block_k) as (position, mask):
            column = builder.tl.load(candidate_pointer + position, mask, 0)
            pointer = builder.get_pointer(matrix) + builder.get_row_offset(matrix, row) + column
            yield column, builder.tl.load(pointer, mask, 0), mask

    def count_at_least(pivot: TritonValue) -> TritonValue:
        count = builder.emit_full((block_m, 1), 0, INT32)
        with iterate_candidates() as (_, x, mask):
            count.assign(count + _count_true(builder, keys.encode_values(x, mask) >= pivot))
        return count

    kth_key = keys.find_kth_largest(block_m, k, count_at_least, builder.intrinsics.reduce_max(candidate_count) > k)
    max_ties, tie_count = k - count_at_least(kth_key + 1), builder.emit_full((block_m, 1), 0, INT32)

    @contextmanager
    def iterate_selected() -> Iterator[_Entries]:
        with iterate_candidates() as (column, x, mask):
            key = keys.encode_values(x, mask)
            is_tie = mask & key.eq(kth_key)
            yield column, x, (key > kth_key) | (is_tie & (_compact_indices(builder, is_tie, tie_count) < max_ties))

    return iterate_selected


def emit_batch_cutoff(operation: BuiltinCall, tile: ProgramTile) -> None:
    """The cutoff of BatchTopK. A single program reads all the nonzeros, once for each bit of the key."""
    builder, config, keys = tile.builder, tile.config, _RadixKeys(tile.builder)
    (spans, _, values), (cutoff,) = operation.operands, operation.results

    def count_at_least(pivot: TritonValue) -> TritonValue:
        counts = builder.emit_full((config.block_k, config.block_n), 0, INT32)
        with builder.emit_for(0, builder.row_count, config.block_k) as first_row:
            start, lengths = builder.load_span(spans, first_row + builder.arange_rows(config.block_k))
            with builder.iterate_ragged(lengths, config.block_n) as (position, mask):
                x = builder.tl.load(builder.get_pointer(values) + start + position, mask, 0)
                counts.assign(counts + (keys.encode_values(x, mask) >= pivot).to(INT32))
        return builder.intrinsics.reduce_sum(counts)

    rank = builder.row_count * builder.add_argument(*operation.scalars) + 1
    key = keys.find_kth_largest(1, rank, count_at_least, builder.row_count > 0)
    builder.store_tile(cutoff, tile.row, None, keys.decode_key(key))
