"""Shuffle a stream of rows in bounded memory."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from deltaprop.files.activations.shard import Array


class ShuffleBuffer:
    """Holds up to `2 * window_size` rows. Whenever it is full, it yields a random half and refills those slots."""

    def __init__(self, width: int, dtype: np.dtype[Any], window_size: int, random: np.random.Generator) -> None:
        self._window_size, self._random = window_size, random
        self._rows = np.empty((0, width), dtype)
        self._slots, self._row_count = np.arange(0), 0  # The first `_row_count` slots are occupied.
        self._incoming = self._rows.copy()  # The rows of the current chunk that have no slot yet.
        self._window, self._window_start = np.arange(0), 0  # The slots last yielded, and their offset in the pass.

    def shuffle_chunks(self, chunks: Iterator[Array]) -> Iterator[tuple[Array, Array]]:
        """Yield windows `(rows, order)`. Each is valid until the next is requested."""
        capacity = 2 * self._window_size
        for chunk in chunks:
            self._incoming = chunk
            self._reserve_slots(capacity)
            while len(self._incoming):
                count = min(len(self._incoming), capacity - self._row_count)
                self._rows[self._slots[self._row_count : self._row_count + count]] = self._incoming[:count]
                self._incoming, self._row_count = self._incoming[count:], self._row_count + count
                if self._row_count == capacity:
                    slots = self._random.permutation(self._slots)
                    self._slots, self._row_count, self._window = slots, self._window_size, slots[self._window_size :]
                    yield self._rows, self._window
                    self._window, self._window_start = slots[:0], self._window_start + self._window_size
        if self._row_count:
            self._window, self._row_count = self._random.permutation(self._slots[: self._row_count]), 0
            yield self._rows[: self._window.max() + 1], self._window

    def collect_unused_rows(self, used_row_count: float) -> Array:
        """Return every row received, except the first `used_row_count` that were yielded."""
        offset = int(np.clip(used_row_count - self._window_start, 0, len(self._window)))
        rows = self._rows[np.append(self._window[offset:], self._slots[: self._row_count])]
        return np.concatenate([rows, self._incoming]) if len(self._incoming) else rows

    def _reserve_slots(self, capacity: int) -> None:
        self._rows = self._rows.astype(np.result_type(self._rows, self._incoming), copy=False)
        required = self._row_count + len(self._incoming)
        if len(self._rows) < min(capacity, required):  # Only before the first window, so no view of the rows exists.
            self._rows.resize((min(capacity, 2 * required), self._rows.shape[1]), refcheck=False)
            self._slots = np.arange(len(self._rows))
