"""UFLDL's sparse autoencoder on digits, beside JAX under the same L-BFGS. The checksum is the objective J."""

from argparse import Namespace
from typing import Any

from benchmarks.cases import Case
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Speedup
from benchmarks.harness.runner import run_benchmarks

DIGITS = Case("ufldl", (784, 196, 784), batch_size=10_000, row_count=10_000, data="mnist", activation="sigmoid")
RHO, BETA, LAMBDA = 0.1, 3.0, 3e-3
ITERATIONS = 400


def _define_benchmark(builder: str, label: str, round_count: int) -> Benchmark:
    subject, peer = (Implementation(name, f"{__name__}.with_{name}:{builder}") for name in (DELTAPROP, "jax"))
    return Benchmark(f"{DIGITS.shape_label}, {label}", subject, (peer,), (Speedup(1.5),), DIGITS, round_count)


CASES = {
    "kl_gradient": [_define_benchmark("build_gradient", "J and its gradient", round_count=6)],
    "digits": [_define_benchmark("build_fit", f"{ITERATIONS} iterations", round_count=2)],
}


def run_suite(options: Namespace) -> dict[str, Any]:
    return run_benchmarks(CASES, options)
