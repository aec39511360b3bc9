"""Jacobians, gradients, layer statistics, path explanations and finite differences."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

from benchmarks.cases import DEFAULT, FIXED_CASES, SMALL, Case
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Limit, MaxOverhead, Speedup
from benchmarks.harness.runner import run_benchmarks

BUILDERS = f"{__name__}.with_deltaprop"
JACOBIAN_CASES = (
    replace(DEFAULT, row_count=1000),
    replace(SMALL, row_count=10_000),
    replace(SMALL, sizes=(8, 128, 128, 32), row_count=10_000, activation="tanh"),  # Favours JAX's forward mode.
)
EXPLAIN_CASE = replace(DEFAULT, sizes=(784, 1024, 1024, 1024, 10), row_count=1)
RECORDED_EPOCHS = 3


def _compare_with_jax(builder: str, case: Case, factor: float) -> Benchmark:
    subject, peer = (Implementation(name, f"{__name__}.with_{name}:{builder}") for name in (DELTAPROP, "jax"))
    return Benchmark(case.shape_label, subject, (peer,), (Speedup(factor),), case)


def _compare_with_unrecorded_fit(case: Case) -> Benchmark:
    subject, peer = (
        Implementation(name, f"{BUILDERS}:build_fit", {"epochs": RECORDED_EPOCHS, "record_layers": name == DELTAPROP})
        for name in (DELTAPROP, "default fit")
    )
    return Benchmark(f"{case.name}, {RECORDED_EPOCHS} epochs", subject, (peer,), (MaxOverhead(0.10),), case, 6)


def _compare_with_finite_differences(method: str, width: int) -> Benchmark:
    case = replace(SMALL, sizes=(width, width, 4), row_count=32, activation="sigmoid")
    subject = Implementation(DELTAPROP, f"{BUILDERS}:build_backprop")
    peer = Implementation(method, f"{BUILDERS}:build_finite_differences", {"method": method})
    return Benchmark(f"backprop, {sum(case.weight_counts):,} weights", subject, (peer,), (Speedup(1),), case, 2)


CASES = {
    "jacobian": [
        _compare_with_jax("build_jacobian", replace(case, row_count=row_count), 1)
        for case in JACOBIAN_CASES
        for row_count in (1, case.row_count)
    ],
    "gradient": [
        _compare_with_jax("build_gradient", replace(DEFAULT, sizes=(784, 196, 10), activation=activation), 1.5)
        for activation in ("sigmoid", "relu")
    ],
    "record_layers": [_compare_with_unrecorded_fit(case) for case in FIXED_CASES],
    "explain": [
        Benchmark("top 10 paths", Implementation(DELTAPROP, f"{BUILDERS}:build_explain"), (), (Limit(1),), EXPLAIN_CASE)
    ],
    "finite_differences": [
        _compare_with_finite_differences(method, width)
        for method in ("forward", "central")
        for width in (4, 8, 16, 32, 64, 128)
    ],
}


def run_suite(options: Namespace) -> dict[str, Any]:
    results = run_benchmarks(CASES, options)
    if options.plot and "finite_differences" in results:
        from benchmarks.chart import plot_gradient_times  # Deferred, so that workers do not import matplotlib.

        plot_gradient_times(results["finite_differences"], options.plot)
    return results
