"""Batches that can only be read sequentially."""

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from deltaprop.files.activations.random_access import RandomAccessRows
from deltaprop.files.activations.shard import Array, Shard, ShardLayout
from deltaprop.files.activations.shuffle_buffer import ShuffleBuffer

_LOOKAHEAD_ROWS_PER_SAMPLED_ROW = 4


class _ShardQueue:
    """One pass over a stream, with lookahead. An exception or an abandoned read loses at most one invalid shard."""

    def __init__(self, source: Iterator[Shard]) -> None:
        self._source = source
        self._shards: deque[Shard] = deque()
        self._offset = 0  # The number of rows of the first shard that have been read.

    def peek_shards(self, row_count: int) -> list[Shard]:
        """Return the first shards that contain `row_count` rows, or all if there are fewer, without consuming them."""
        self._trim_first_shard()
        shards: list[Shard] = []
        while row_count > 0:
            if len(shards) == len(self._shards):
                if (shard := next(self._source, None)) is None:
                    break
                shard.validate_rows()  # A queued invalid shard would fail every later sample.
                shard.copy_array()
                self._shards.append(shard)
            shards.append(self._shards[len(shards)])
            row_count -= shards[-1].layout.n_rows
        return shards

    def read_chunks(self, max_rows: float = math.inf, layouts: list[ShardLayout] | None = None) -> Iterator[Array]:
        """Consume up to `max_rows` rows, and append the layout of each shard to `layouts`."""
        self._trim_first_shard()
        while max_rows >= 1:
            if not self._shards:
                if (shard := next(self._source, None)) is None:
                    return
                self._shards.append(shard)
            shard = self._shards[0]
            if layouts is not None:
                layouts.append(shard.layout)
            try:
                for chunk in shard.read_rows(np.arange(int(min(shard.layout.n_rows, max_rows)))):
                    self._offset, max_rows = self._offset + len(chunk), max_rows - len(chunk)
                    yield chunk
            except ValueError:
                self._offset = shard.layout.n_rows  # The next read starts after the invalid shard.
                raise
            if not shard.layout.n_rows:
                self._shards.popleft()
            self._trim_first_shard()

    def pop_shard(self) -> Shard | None:
        self._trim_first_shard()
        return self._shards.popleft() if self._shards else next(self._source, None)

    def prepend_shard(self, shard: Shard) -> None:
        self._trim_first_shard()
        self._shards.appendleft(shard)

    def _trim_first_shard(self) -> None:
        """Drop the rows that have been read. A fully masked shard stays, because its sequences have indices."""
        if not self._shards:
            return
        shard, offset, self._offset = self._shards[0], self._offset, 0
        if offset and offset == shard.layout.n_rows:
            self._shards.popleft()
        else:
            shard.layout.drop_first_rows(offset)
            shard.copy_array()


class _OpenPass(NamedTuple):
    """A shuffled pass that has not reached the end of its source."""

    queue: _ShardQueue
    seed: int
    first_rows_hash: int
    row_offset: int  # The number of rows of the pass that precede its current shuffle buffer.


class SequentialRows:
    """The shards of `start_pass()`. Rows that are read ahead, for the width or a sample, are kept for the next pass.

    A loader around a generator appears repeatable, but cannot replay a stopped pass. So unless the source
    `is_indexable`, a stopped pass stays open, and is continued if a new pass starts with different rows.
    """

    def __init__(
        self, start_pass: Callable[[], Iterator[Shard]], buffer_bytes: int, *, repeatable: bool, is_indexable: bool
    ) -> None:
        self._start_pass, self._buffer_bytes, self.repeatable = start_pass, buffer_bytes, repeatable
        self._is_indexable = is_indexable
        self._open_pass: _OpenPass | None = None
        self._queue: _ShardQueue | None = None  # Of the next pass. A repeatable source is restarted only on demand.
        self._buffer: ShuffleBuffer | None = None  # Of the open pass.
        self.layouts: list[ShardLayout] = []  # Of the last call of `iter_blocks`.
        self.n_rows = None
        first = RandomAccessRows(self._peek_shards(1), buffer_bytes)
        self.width, self.dtype, self._capacity = first.width, first.dtype, first.capacity
        self.target_width = first.target_width

    @property
    def has_unused_rows(self) -> bool:
        return bool(self._open_pass or (self._queue and self.repeatable and not self._is_indexable))

    def iter_shards(self) -> Iterator[Shard]:
        return iter(self._begin_pass().pop_shard, None)

    def iter_blocks(self, size: int) -> Iterator[Array]:
        self.layouts = []
        chunks: list[Array] = []
        row_count = 0
        for chunk in self._begin_pass().read_chunks(layouts=self.layouts):
            if chunks and row_count + len(chunk) > size:
                yield np.concatenate(chunks)
                chunks, row_count = [], 0
            chunks.append(chunk)
            row_count += len(chunk)
        if chunks:
            yield np.concatenate(chunks)

    def sample_rows(self, n: int) -> Array:
        """Sample from the start of the stream, which may be infinite."""
        row_count = max(n, min(n * _LOOKAHEAD_ROWS_PER_SAMPLED_ROW, self._capacity))
        if self._open_pass and not self._get_queue().peek_shards(1):  # Only the open pass has rows left.
            shards = self._open_pass.queue.peek_shards(row_count) or self._peek_shards(row_count)
        else:
            shards = self._peek_shards(row_count)
        return RandomAccessRows(shards, self._buffer_bytes).sample_rows(n)

    def iter_shuffled(
        self, seed: tuple[int, ...], batch_size: int, first_row: int, max_rows: float
    ) -> Iterator[tuple[Array, Array]]:
        """Unless the open pass is continued, the rows before `first_row` are read and discarded."""
        self.requeue_unused_rows(math.inf)
        if (current := self._find_unreplayable_pass(seed, first_row)) is None:
            if self.repeatable and not self._get_queue().peek_shards(1):
                self.repeatable = False
                return
            first_rows_hash = _hash_first_rows(self._peek_shards(1))
            current = _OpenPass(self._begin_pass(), seed[0], first_rows_hash, 0)
        window_size = batch_size * max(1, self._capacity // (2 * batch_size))
        buffer = ShuffleBuffer(self.width, self.dtype, window_size, np.random.default_rng(seed))
        self._open_pass, self._buffer = (None, None) if self._is_indexable else (current, buffer)
        first_row -= current.row_offset
        for rows, order in buffer.shuffle_chunks(current.queue.read_chunks(max_rows - current.row_offset)):
            if first_row < len(order):
                yield rows, order[first_row:]
            first_row = max(0, first_row - len(order))
        self._open_pass = self._buffer = None

    def requeue_unused_rows(self, used_row_count: float) -> None:
        buffer, self._buffer = self._buffer, None
        if buffer and self._open_pass:
            rows = buffer.collect_unused_rows(used_row_count - self._open_pass.row_offset)
            if len(rows):
                self._open_pass.queue.prepend_shard(Shard("The shuffle buffer", rows, None, 0, owns_array=True))

    def _find_unreplayable_pass(self, seed: tuple[int, ...], first_row: int) -> _OpenPass | None:
        """Return the open pass if the caller resumes training, and a new pass would not repeat its rows."""
        stopped = self._open_pass
        if not (stopped and self.repeatable and (first_row or stopped.queue.peek_shards(1))):
            return None
        resumes = seed[0] == stopped.seed and (seed[1] or first_row)
        shards = self._get_queue().peek_shards(1)  # They stay queued for the next pass.
        if shards and (not resumes or _hash_first_rows(shards) == stopped.first_rows_hash):
            return None
        return stopped._replace(row_offset=first_row)

    def _get_queue(self) -> _ShardQueue:
        self._queue = self._queue or _ShardQueue(self._start_pass())
        return self._queue

    def _begin_pass(self) -> _ShardQueue:
        self.requeue_unused_rows(math.inf)  # If the last pass was abandoned, every row that it yielded counts as used.
        self._peek_shards(1)
        queue = self._get_queue()
        if self.repeatable:
            self._queue = None
        return queue

    def _peek_shards(self, row_count: int) -> list[Shard]:
        try:
            shards = self._get_queue().peek_shards(row_count)
        except BaseException:
            if self.repeatable:  # The next pass must not omit the batch that failed.
                self._queue = None
            raise
        if not shards:
            raise ValueError("The stream has no rows. An iterator, or a loader around one, can be read only once.")
        return shards


def _hash_first_rows(shards: list[Shard]) -> int:
    """Hash the first chunk of `peek_shards(1)`, of which only the last shard has rows."""
    return hash(next(shards[-1].read_rows(np.arange(shards[-1].layout.n_rows))).tobytes())
