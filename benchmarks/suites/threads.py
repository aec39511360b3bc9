"""One epoch of the five fixed cases on all cores, beside deltaprop itself on 1, 2, 4, ... threads."""

from argparse import Namespace
from typing import Any

from joblib import cpu_count

from benchmarks.cases import FIXED_CASES
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation
from benchmarks.harness.runner import run_benchmarks
from benchmarks.trainers import DELTAPROP_TRAINER


def run_suite(options: Namespace) -> dict[str, Any]:
    thread_counts = [1 << exponent for exponent in range((cpu_count() - 1).bit_length())]
    subject, *peers = (
        Implementation(name, "benchmarks.trainers.base:build_workload", {"trainer": DELTAPROP_TRAINER, "n_jobs": count})
        for name, count in ({DELTAPROP: None} | {f"n_jobs={count}": count for count in thread_counts}).items()
    )
    benchmarks = {case.name: [Benchmark(str(case), subject, tuple(peers), case=case)] for case in FIXED_CASES}
    return run_benchmarks(benchmarks, options)
