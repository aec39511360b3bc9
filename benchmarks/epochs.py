"""Time one training epoch in every library, and compare deltaprop's FLOP rate with the `sgemm` rate."""

from argparse import Namespace
from collections.abc import Iterable
from importlib.util import find_spec
from typing import NamedTuple

from benchmarks.cases import Case
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Result
from benchmarks.harness.runner import run_benchmarks
from benchmarks.sgemm import MATMUL_BUILDERS
from benchmarks.trainers import DELTAPROP_TRAINER, PEERS

DENSE_LIMIT = 0.85  # Above this fraction of the sgemm rate, dense matmuls are compute-bound.


class EpochSummary(NamedTuple):
    case: Case
    ratio: float  # To the fastest peer.
    sgemm_fraction: float  # Skipped multiplications by zero count as done, so it can exceed 1.

    @property
    def is_compute_bound(self) -> bool:
        return self.case.data == "dense" and self.sgemm_fraction >= DENSE_LIMIT and self.ratio >= 1

    def format_row(self) -> dict[str, str]:
        return {"case": self.case.name, "of sgemm": f"{self.sgemm_fraction:.0%}", "ratio": f"{self.ratio:.2f}x"}


def run_epoch_benchmarks(cases: Iterable[Case], options: Namespace) -> dict[str, list[Result]]:
    """Return the epoch result of each case, followed by an `sgemm` result if peers are timed."""
    subject, *peers = (
        Implementation(name, "benchmarks.trainers.base:build_workload", {"trainer": trainer})
        for name, trainer in {DELTAPROP: DELTAPROP_TRAINER, **{name: PEERS[name] for name in options.peers}}.items()
    )
    sgemm_peers = tuple(
        Implementation(f"{library} sgemm", "benchmarks.sgemm:build_workload", {"library": library})
        for library in filter(find_spec, MATMUL_BUILDERS)
    )
    benchmarks = {
        case.name: [
            Benchmark(str(case), subject, tuple(peers), case=case, round_count=options.epochs),
            Benchmark("sgemm, per GFLOP", None, sgemm_peers),
        ]
        for case in cases
        if options.match in str(case)
    }
    return run_benchmarks(benchmarks, Namespace(**vars(options) | {"match": ""}))


def summarize_epochs(results: dict[str, list[Result]]) -> list[EpochSummary]:
    """The reference is the best `sgemm` rate of any library in the run."""
    gflop_time = min(measurement.value for _, sgemm in results.values() for measurement in sgemm.measurements.values())
    print(f"\nBest sgemm: {1 / gflop_time:.0f} GFLOP/s")
    print(f"A dense case also passes at {DENSE_LIMIT:.0%} of that rate, if it is no slower than the fastest peer.")
    return [
        EpochSummary(case, epoch.compute_ratio(), 1e-9 * case.flop_count * gflop_time / epoch.subject.value)
        for epoch, _ in results.values()
        for case in [epoch.benchmark.case]
    ]


def format_epoch_status(is_met: bool, is_compute_bound: bool) -> str:
    return "pass" if is_met else "pass (sgemm)" if is_compute_bound else "MISS"
