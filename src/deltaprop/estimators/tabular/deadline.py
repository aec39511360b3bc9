"""Shorten a member's learning-rate schedule so that it ends by a deadline."""

import math
from time import monotonic

_MIN_SCHEDULE_FRACTION = 0.4  # A few members trained this long beat more members trained less.


class DeadlineSchedule:
    """Progress from 0 to 1, in `chunk_count` equal increments or in as many larger ones as the time allows.

    A shortened schedule still ends at a small learning rate, which is far better than truncation at a large one. It
    ends by `soft_deadline` if that leaves enough chunks, and always by `hard_deadline`.
    """

    def __init__(self, chunk_count: int, soft_deadline: float, hard_deadline: float) -> None:
        self._chunk_count, self._deadlines = chunk_count, (soft_deadline, hard_deadline)
        self.progress, self.increment, self.finished_chunks = 0.0, 1 / chunk_count, 0
        self._first_chunk_end = math.nan

    def advance(self) -> None:
        """Record the end of a chunk, and choose the next `increment`."""
        now, (soft_deadline, hard_deadline) = monotonic(), self._deadlines
        self.finished_chunks += 1
        self.progress += self.increment
        remaining_chunks = self._chunk_count - self.finished_chunks
        if not remaining_chunks or self.progress > 1 - 1e-9 or now >= hard_deadline:
            self.progress = 1.0
        elif self.finished_chunks == 1:  # It may include compilation, so it does not predict the others' duration.
            self._first_chunk_end = now
        elif hard_deadline < math.inf:
            chunks_per_second = (self.finished_chunks - 1) / max(now - self._first_chunk_end, 1e-9)
            min_chunks = _MIN_SCHEDULE_FRACTION * self._chunk_count - self.finished_chunks
            affordable_chunks = min(
                max((soft_deadline - now) * chunks_per_second, min_chunks), (hard_deadline - now) * chunks_per_second
            )
            if affordable_chunks < remaining_chunks or self.increment > 1 / self._chunk_count:
                self.increment = (1 - self.progress) / max(min(int(affordable_chunks), remaining_chunks), 1)
