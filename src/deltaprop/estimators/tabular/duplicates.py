"""Find duplicate rows. A row in training and its duplicate in validation would bias the score."""

from collections.abc import Iterator, Sequence

import numpy as np

from deltaprop.backends.ops import Array

_MIN_DISTINCT_ROWS = 20
_CELLS_PER_BLOCK = 1 << 17
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def find_first_occurrences(columns: Sequence[Array], targets: Array) -> Array:
    """Return, for each row, the index of the first of its duplicates, which is its own index if it has none.

    Equal rows also arise by chance, where the columns have few values. New data repeats those too, so they are no
    leak. Inputs that always have the same target count as duplicated if they occur twice as often as independent
    columns would produce them. Inputs with several targets count only with a target that no other row has.
    """
    row_count = len(targets)
    first_occurrences = np.arange(row_count)
    # A serial number differs between duplicates, but the network still recognises them by the other columns.
    is_serial = [flag for block in iter_column_blocks(columns, row_count) for flag in _find_serial_numbers(block)]
    columns = [column for column, flag in zip(columns, is_serial, strict=True) if not flag] or columns
    input_hashes = _hash_rows(columns, row_count)
    sorted_hashes = np.sort(input_hashes)
    if (sorted_hashes[1:] != sorted_hashes[:-1]).all():
        return first_occurrences
    target_hashes = _hash_rows(list(targets.T), row_count)
    row_hashes = input_hashes * _HASH_MULTIPLIER + target_hashes
    _, firsts, inverse, counts = np.unique(row_hashes, return_index=True, return_inverse=True, return_counts=True)
    firsts, counts = firsts[inverse], counts[inverse]
    candidates = np.flatnonzero((counts > 1) & (counts <= max(row_count / _MIN_DISTINCT_ROWS, 2)))
    chance_counts = np.full(len(candidates), float(row_count))
    for column in columns:
        if not (chance_counts > 1).any():  # Further columns cannot change the comparison below.
            break
        chance_counts *= _count_occurrences(column, candidates) / row_count
    counts = counts[candidates]
    has_one_target = counts == _count_occurrences(input_hashes, candidates)
    has_unique_target = counts == _count_occurrences(target_hashes, candidates)
    duplicates = candidates[np.where(has_one_target, counts >= 2 * chance_counts, has_unique_target)]
    first_occurrences[duplicates] = firsts[duplicates]
    return first_occurrences


def iter_column_blocks(columns: Sequence[Array], row_count: int) -> Iterator[Array]:
    """Yield consecutive columns as float64 arrays of shape (columns, rows), so that a wide table takes few calls."""
    block_size = _CELLS_PER_BLOCK // row_count or 1
    for start in range(0, len(columns), block_size):
        yield np.array(columns[start : start + block_size], float)


def _find_serial_numbers(block: Array) -> Array:
    with np.errstate(over="ignore"):
        is_serial = np.ptp(block, axis=1) < 2 * block.shape[1]
    is_serial &= (block == block.round()).all(axis=1)
    is_serial[is_serial] = np.diff(np.sort(block[is_serial])).all(axis=1)
    return np.asarray(is_serial)


def _hash_rows(columns: Sequence[Array], row_count: int) -> Array:
    hashes, rng = np.zeros(row_count, np.uint64), np.random.default_rng(0)
    for block in iter_column_blocks(columns, row_count):
        bits = np.where(np.isnan(block), np.nan, block + 0.0).view(np.uint64)  # One pattern for NaN, and one for 0.
        bits ^= rng.integers(1 << 64, size=(len(block), 1), dtype=np.uint64)  # A key for each column.
        for shift in 32, 29, 32:
            bits ^= bits >> np.uint64(shift)
            bits *= _HASH_MULTIPLIER
        hashes += bits.sum(axis=0)
    return hashes


def _count_occurrences(values: Array, rows: Array) -> Array:
    """Return how often the value of each of `rows` occurs in `values`."""
    distinct, counts = np.unique(values, return_counts=True)
    return np.asarray(counts[np.searchsorted(distinct, values[rows])])
