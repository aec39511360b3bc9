"""One epoch of 32 small networks with their own learning rates and shuffles, beside JAX's `vmap`."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from benchmarks.cases import SMALL, Case
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Speedup
from benchmarks.harness.runner import run_benchmarks

LEARNING_RATES = np.geomspace(1e-3, 1e-2, 32).tolist()
CASES = replace(SMALL, row_count=8000), Case("narrow", (12, 100, 2), 200, 20_000, "dense")
TARGET = 2.5


def run_suite(options: Namespace) -> dict[str, Any]:
    subject, peer = (
        Implementation(name, "benchmarks.trainers.base:build_workload", {"trainer": f"{__name__}.with_{name}:Sweep"})
        for name in (DELTAPROP, "jax")
    )
    benchmarks = {case.name: [Benchmark(str(case), subject, (peer,), (Speedup(TARGET),), case=case)] for case in CASES}
    return run_benchmarks(benchmarks, options)
