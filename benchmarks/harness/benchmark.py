"""Benchmark definitions, targets and results."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.cases import Case
from benchmarks.harness.workload import Measurement

DELTAPROP, BASELINE = "deltaprop", "baseline"


@dataclass(frozen=True)
class Implementation:
    """`builder` is a "module:function" that returns a `Workload`. Implementations with one name share a process."""

    name: str
    builder: str
    keywords: dict[str, Any] = field(default_factory=dict)
    source_directory: Path | None = None


@dataclass(frozen=True)
class Speedup:
    """At least `factor` times as fast as the fastest peer whose name contains `peer`."""

    factor: float
    peer: str = ""

    def is_met(self, value: float, peer_value: float) -> bool:
        return peer_value >= self.factor * value

    def __str__(self) -> str:
        return f"{self.factor:g}x"


@dataclass(frozen=True)
class MaxOverhead:
    """At most `fraction` more time than the fastest peer whose name contains `peer`."""

    fraction: float
    peer: str = ""

    def is_met(self, value: float, peer_value: float) -> bool:
        return value <= (1 + self.fraction) * peer_value

    def __str__(self) -> str:
        return f"{1 / (1 + self.fraction):.3f}x ({self.fraction:+.0%} time)"


@dataclass(frozen=True)
class Limit:
    """An upper bound on the primary metric."""

    max_value: float

    def __str__(self) -> str:
        return f"<= {self.max_value:.3g}"


Target = Speedup | MaxOverhead | Limit


@dataclass(frozen=True)
class Benchmark:
    """One piece of work, done by deltaprop (`subject`) and by its `peers`.

    Attributes:
        case: If set, each builder receives the case's `Dataset` as its first argument.
        statistic: Aggregates the `round_count` samples. With `min`, the first round may include compilation.
        early_stop_ratio: If set, one round suffices when all others take this many times the subject's times.
    """

    label: str
    subject: Implementation | None
    peers: tuple[Implementation, ...] = ()
    targets: tuple[Target, ...] = ()
    case: Case | None = None
    round_count: int = 4
    statistic: Callable[[list[float]], float] = min
    early_stop_ratio: float | None = None


@dataclass(frozen=True)
class Result:
    """Measurements by implementation name. `errors` has the implementations that failed to build."""

    benchmark: Benchmark
    measurements: dict[str, Measurement]
    errors: dict[str, str]

    @property
    def subject(self) -> Measurement | None:
        return self.measurements.get(self.benchmark.subject.name) if self.benchmark.subject else None

    def find_fastest_peer(self, substring: str = "") -> str | None:
        names = [peer.name for peer in self.benchmark.peers if substring in peer.name and peer.name not in self.errors]
        return min(names, key=lambda name: self.measurements[name].value, default=None)

    def compute_ratio(self, name: str | None = None) -> float:
        """Return the primary metric of `name`, by default the fastest peer, divided by the subject's."""
        return self.measurements[name or self.find_fastest_peer()].value / self.subject.value

    def evaluate_targets(self) -> dict[str, tuple[Target, bool | None]]:
        """Return each target and whether it is met (None after an error), by the implementation that it refers to."""
        outcomes = {}
        for target in self.benchmark.targets if self.subject else ():
            if isinstance(target, Limit):
                outcomes[self.benchmark.subject.name] = target, self.subject.value <= target.max_value
            elif peer := self.find_fastest_peer(target.peer):
                is_met = target.is_met(self.subject.value, self.measurements[peer].value)
                outcomes[peer] = target, None if any(target.peer in name for name in self.errors) else is_met
        return outcomes
