"""Choose the thread count by timing it online. The choice never affects the result.

The speed-up from another thread depends on inter-core latency and on contention for the cores. On a virtual machine
both vary from second to second, and a second thread can make a step either faster or twice as slow.
"""

from dataclasses import dataclass

_TRIAL_SECONDS, _CHUNK_SECONDS = 0.001, 0.01
_BACKOFF_PER_SLOWDOWN = 60  # In trial durations. Trials then cost about 1/60 of the run time.
_INITIAL_BACKOFF = 8


@dataclass
class _ThreadCountCandidate:
    thread_count: int
    seconds_per_row: float = 0.0  # 0 until it is measured.
    next_trial_time: float = 0.0  # In accumulated run time.


class ThreadCountAutotuner:
    """Uses the thread count that was fastest when last measured, and periodically tries half or twice as many."""

    def __init__(self, max_threads: int, estimated_seconds_per_row: float, rows_per_step: int) -> None:
        shifts = range((max_threads - 1).bit_length() + 1)
        self._candidates = [_ThreadCountCandidate(-(-max_threads >> shift)) for shift in shifts]
        self._best, self._elapsed_seconds, self._rows_per_step = self._candidates[0], 0.0, rows_per_step
        self._best.seconds_per_row = estimated_seconds_per_row
        for candidate in self._candidates[1:]:
            candidate.next_trial_time = _INITIAL_BACKOFF * self._estimate_trial_seconds()

    def choose_chunk(self) -> tuple[int, int]:
        """Return the thread count and the step count of the next chunk."""
        best, now = self._best, self._elapsed_seconds
        index = self._candidates.index(best)
        neighbours = self._candidates[max(index - 1, 0) : index + 2]
        trial = next((other for other in neighbours if other is not best and other.next_trial_time <= now), None)
        seconds = _TRIAL_SECONDS if trial else _CHUNK_SECONDS
        return (trial or best).thread_count, max(2, int(seconds / (best.seconds_per_row * self._rows_per_step)))

    def record_timing(self, thread_count: int, row_count: int, seconds: float) -> None:
        self._elapsed_seconds += seconds
        measured = next(candidate for candidate in self._candidates if candidate.thread_count == thread_count)
        measured.seconds_per_row, was_best = max(seconds, 1e-9) / row_count, measured is self._best
        self._best = min(self._candidates, key=lambda candidate: candidate.seconds_per_row or float("inf"))
        if measured is not self._best:
            # The previous best may only have been preempted, so it is retried soon.
            slowdown = max(measured.seconds_per_row / self._best.seconds_per_row - 1, 0.2)
            backoff = _INITIAL_BACKOFF if was_best else _BACKOFF_PER_SLOWDOWN * min(slowdown, 3)
            measured.next_trial_time = self._elapsed_seconds + backoff * self._estimate_trial_seconds()

    def _estimate_trial_seconds(self) -> float:
        return max(_TRIAL_SECONDS, 2 * self._rows_per_step * self._best.seconds_per_row)
