"""The code under measurement, and its sampling inside a worker process."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from pkgutil import resolve_name
from statistics import median
from typing import Any

from benchmarks.cases import Case
from benchmarks.datasets import make_dataset
from benchmarks.harness.worker import wait_until_idle

Metrics = dict[str, float]  # Lower is better. The first is the primary metric. Names that end in "time" are seconds.


def time_call[T](function: Callable[..., T], *arguments: Any) -> tuple[float, T]:
    """Return the wall time of one call in seconds, and its result."""
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


@dataclass(frozen=True)
class Variant:
    """One configuration of a call. `context` is entered outside the timed region."""

    call: Callable[[], Any]
    label: str = ""
    context: Callable[[], AbstractContextManager[Any]] = nullcontext


@dataclass(frozen=True)
class Workload:
    """Variants that do the same work, of which the fastest is reported.

    Attributes:
        get_checksum: Maps a call's result to a number that agrees between implementations that did the same work.
        get_metrics: Maps a call's wall time and result to the reported metrics.
        min_sample_seconds: A shorter call is repeated for this long, and its median time is the sample.
        step_count: The number of steps in a call, by which its wall time is divided.
    """

    variants: list[Variant]
    get_checksum: Callable[[Any], float] | None = None
    get_metrics: Callable[[float, Any], Metrics] = lambda seconds, _: {"time": seconds}
    min_sample_seconds: float = 0.03
    close: Callable[[], object] = lambda: None
    step_count: int = 1


def make_instrumented_workload(measure: Callable[[], Metrics], close: Callable[[], object] = lambda: None) -> Workload:
    """Wrap a function that takes its own measurements."""
    return Workload([Variant(measure)], None, lambda _, metrics: metrics, 0, close)


@dataclass(frozen=True)
class Measurement:
    """The best variant of one implementation: `metrics` aggregates its `samples`."""

    metrics: Metrics
    samples: list[Metrics]
    variant: str
    checksum: float | None

    @property
    def value(self) -> float:
        """The primary metric."""
        return next(iter(self.metrics.values()))


class Sampler:
    """Builds and samples one workload at a time."""

    def build_workload(self, builder: str, keywords: dict[str, Any], case: Case | None, mnist: Path | None) -> None:
        arguments = [make_dataset(case, mnist)] if case else []
        self._workload: Workload = resolve_name(builder)(*arguments, **keywords)
        self._samples: list[list[Metrics]] = [[] for _ in self._workload.variants]
        self._last_results: list[Any] = [None for _ in self._workload.variants]

    def sample_variants(self) -> Metrics:
        """Sample every variant once, and return the first variant's sample."""
        for index, variant in enumerate(self._workload.variants):
            times, elapsed = [], 0.0
            wait_until_idle()
            with variant.context():
                while not times or elapsed < self._workload.min_sample_seconds:
                    seconds, self._last_results[index] = time_call(variant.call)
                    times.append(seconds)
                    elapsed += seconds
            step_seconds = median(times) / self._workload.step_count
            self._samples[index].append(self._workload.get_metrics(step_seconds, self._last_results[index]))
        return self._samples[0][-1]

    def finish_workload(self, statistic: Callable[[list[float]], float]) -> Measurement:
        """Release the workload, and return the measurement of its best variant."""
        workload = self._workload
        aggregates = [{name: statistic([s[name] for s in samples]) for name in samples[0]} for samples in self._samples]
        best = min(range(len(aggregates)), key=lambda index: list(aggregates[index].values()))
        checksum = float(workload.get_checksum(self._last_results[best])) if workload.get_checksum else None
        workload.close()
        del self._workload, self._last_results
        return Measurement(aggregates[best], self._samples[best], workload.variants[best].label, checksum)
