"""Shards whose rows can be read in any order: files, and arrays in memory."""

from collections.abc import Iterable, Iterator

import numpy as np

from deltaprop.files.activations.shard import Array, Shard

# A buffer is offset with this many runs of consecutive rows, unless they would be too short for efficient disk reads.
_RUNS_PER_BUFFER = 4096
_MIN_RUNS_PER_BUFFER = 128
_MIN_RUN_BYTES = 1 << 16
_INDEX_BYTES_PER_ROW = 48  # Temporary index arrays, which are larger than narrow rows.


class RandomAccessRows:
    """The selected rows of all shards, indexed consecutively."""

    def __init__(self, shards: Iterable[Shard], buffer_bytes: int) -> None:
        self._shards, self._is_validated = list(shards), False
        self.layouts = [shard.layout for shard in self._shards]
        self._starts = np.cumsum([0, *(layout.n_rows for layout in self.layouts)])
        self.n_rows = int(self._starts[-1])
        if not self.n_rows:
            name = self._shards[0].name if len(self._shards) == 1 else "The data"
            is_masked = any(all(shard.shape) for shard in self._shards)
            raise ValueError(f"{name} has no rows{' that mask and skip keep' * is_masked}.")
        self.width: int = self._shards[0].shape[-1]
        self.target_width = self._shards[0].target_width
        self.dtype = np.result_type(*{shard.dtype for shard in self._shards})
        self.capacity = buffer_bytes // (self.width * self.dtype.itemsize + _INDEX_BYTES_PER_ROW)  # In rows.
        self.first_position = min(layout.first_position for layout in self.layouts if layout.n_rows)
        self.repeatable = True

    def iter_shards(self) -> Iterator[Shard]:
        return iter(self._shards)

    def iter_blocks(self, size: int) -> Iterator[Array]:
        for start in range(0, self.n_rows, size):
            yield self._gather_rows(np.arange(start, min(start + size, self.n_rows)))

    def sample_rows(self, n: int) -> Array:
        return self._gather_rows(
            np.sort(np.random.default_rng(0).choice(self.n_rows, min(n, self.n_rows), replace=False))
        )

    def iter_shuffled(self, seed: tuple[int, ...], batch_size: int, first_row: int) -> Iterator[tuple[Array, Array]]:
        """Concatenate runs of rows in a random order, split the result into windows, and shuffle each window."""
        if first_row >= self.n_rows:
            return
        array = self._get_ndarray()
        size = self.n_rows if array is not None else self._compute_window_size(batch_size)
        run_length = self._compute_run_length()
        runs = np.random.default_rng([*seed, 0]).permutation(self.n_rows // run_length)
        runs = np.append(runs, len(runs))  # The incomplete run stays last.
        buffer = array if array is not None else np.empty((min(size, self.n_rows), self.width), self.dtype)
        for window in range(first_row // size, -(-self.n_rows // size)):
            start, stop = window * size, min((window + 1) * size, self.n_rows)
            if array is None:
                run, offset = np.divmod(np.arange(start, stop), run_length)
                self._gather_rows(np.sort(runs[run] * run_length + offset), buffer)
            order = np.random.default_rng([*seed, 1 + window]).permutation(stop - start)
            yield buffer[: stop - start], order[max(0, first_row - start) :]

    def _get_ndarray(self) -> Array | None:
        """Return all rows without a copy if they are one in-memory array, and otherwise None."""
        array = self._shards[0].get_ndarray() if len(self._shards) == 1 else None
        if array is not None and not self._is_validated:
            self._shards[0].validate_rows()
            self._is_validated = True
        return array

    def _compute_window_size(self, batch_size: int) -> int:
        """Divide the batches evenly among the windows, because a small last window would be poorly shuffled."""
        n_batches = -(-self.n_rows // batch_size)
        n_windows = -(-n_batches // max(1, self.capacity // batch_size))
        return batch_size * -(-n_batches // n_windows)

    def _compute_run_length(self) -> int:
        rows = max(self.capacity // _RUNS_PER_BUFFER, _MIN_RUN_BYTES // (self.width * self.dtype.itemsize))
        return max(1, min(rows, self.capacity // _MIN_RUNS_PER_BUFFER))

    def _gather_rows(self, rows: Array, out: Array | None = None) -> Array:
        """Return the rows with these ascending indices."""
        out = np.empty((len(rows), self.width), self.dtype) if out is None else out
        boundaries = np.searchsorted(rows, self._starts)
        for i in np.flatnonzero(np.diff(boundaries)):
            offset = boundaries[i]
            for chunk in self._shards[i].read_rows(rows[boundaries[i] : boundaries[i + 1]] - self._starts[i]):
                out[offset : offset + len(chunk)] = chunk
                offset += len(chunk)
        return out
