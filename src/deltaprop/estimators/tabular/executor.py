"""Run the members' training jobs in threads, within the time limit, and stop all of them at Ctrl-C."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from functools import partial
from typing import NamedTuple

from deltaprop.backends.parallelism import resolve_thread_count
from deltaprop.training.progress import ProgressBar, is_progress_shown

_MAX_BYTES = 2 << 30
_POLL_INTERVAL_SECONDS = 0.1


class ResourceBudget(NamedTuple):
    """The threads and time of one job.

    Attributes:
        thread_count: The maximum number of threads.
        soft_deadline: The end of the job's equal part of the time, on the `time.monotonic` clock.
        hard_deadline: The end of the time for all jobs.
        report_progress: Takes the job's progress in [0, 1], and returns whether to stop.
    """

    thread_count: int
    soft_deadline: float
    hard_deadline: float
    report_progress: Callable[[float], bool]

    def split(self, part_count: int) -> Iterator["ResourceBudget"]:
        """Yield budgets for sequential parts. Each gets an equal part of the time that remains when it starts."""
        for index in range(part_count):
            yield ResourceBudget(
                self.thread_count,
                _divide_remaining_time(self.soft_deadline, part_count - index),
                _divide_remaining_time(self.hard_deadline, part_count - index),
                partial(self._report_part_progress, index, part_count),
            )

    def _report_part_progress(self, index: int, part_count: int, progress: float) -> bool:
        return self.report_progress((index + progress) / part_count)


def _divide_remaining_time(deadline: float, part_count: int) -> float:
    now = time.monotonic()
    return now + (deadline - now) / part_count


class MemberExecutor:
    """A thread pool. After Ctrl-C, `run_jobs` returns the partial results, and the caller raises `interruption`."""

    def __init__(self, n_jobs: int | None, bytes_per_job: int, show_progress: bool | None) -> None:
        self._core_count, self._show_progress = resolve_thread_count(n_jobs), is_progress_shown(show_progress)
        self._max_concurrent_jobs = _MAX_BYTES // (bytes_per_job or 1) or 1
        self.interruption: KeyboardInterrupt | None = None
        self._stopping = False

    def run_jobs[T](self, jobs: Sequence[Callable[[ResourceBudget], T]], deadline: float, epochs: float) -> list[T]:
        """Return the results in order. `epochs` is the length of one job, for the progress bar.

        The first job always runs. A later one is skipped if less than half the duration of the last finished job
        remains before `deadline`, because a barely trained member makes the ensemble worse.
        """
        thread_count = min(self._core_count, self._max_concurrent_jobs, len(jobs))
        progress, durations = [0.0] * len(jobs), [0.0]

        def run_job(index: int) -> T | None:
            def report_progress(fraction: float) -> bool:
                progress[index] = min(fraction, 1)
                return self._stopping

            start = time.monotonic()
            if index and (self._stopping or start + durations[-1] / 2 >= deadline):
                return None
            soft_deadline = _divide_remaining_time(
                deadline, math.ceil(len(jobs) / thread_count) - index // thread_count
            )
            budget = ResourceBudget(self._core_count // thread_count, soft_deadline, deadline, report_progress)
            result = jobs[index](budget)
            durations.append(time.monotonic() - start)
            return result

        bar = ProgressBar.for_epochs(math.ceil(epochs))
        with ThreadPoolExecutor(thread_count, "deltaprop-member") as pool:
            futures: list[Future[T | None]] = []
            try:
                futures.extend(pool.submit(run_job, index) for index in range(len(jobs)))
                while not all(future.done() for future in futures):
                    for future in wait(futures, _POLL_INTERVAL_SECONDS, FIRST_EXCEPTION).done:
                        future.result()
                    if self._show_progress:
                        bar.on_progress(sum(progress) / len(jobs))
            except KeyboardInterrupt as interruption:
                self.interruption = interruption
            finally:
                self._stopping = not all(future.done() for future in futures) or bool(self.interruption)
                bar.close()
        return [result for future in futures if (result := future.result()) is not None]
