"""Sparse dictionaries beside sparsify and SAELens: step time (the checksum is L0), or quality with --activations."""

import os
from argparse import Namespace
from typing import Any

from benchmarks.cases import Case
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, MaxOverhead, Speedup, Target
from benchmarks.harness.runner import run_benchmarks
from benchmarks.suites.autoencoders.recovery import define_recovery_benchmarks

# Each case with its k. One deltaprop sample covers all rows, and a peer's covers two batches.
SIZES = [
    (Case("large", (768, 12_288), 2048, 32 * 2048, "dense"), 32),
    (Case("small", (384, 4096), 1024, 64 * 1024, "dense"), 16),
]
TOP_K_TARGETS = Speedup(2, "sparsify"), Speedup(5, "saelens"), MaxOverhead(0.3, "matmul")


def _define_benchmark(
    case: Case, targets: tuple[Target, ...], sparsity: str, k: int, dead_fraction: float, **options: bool
) -> Benchmark:
    keywords = {"sparsity": sparsity, "k": k, "dead_fraction": dead_fraction, **options}
    names = DELTAPROP, *(target.peer for target in targets)
    subject, *peers = (Implementation(name, f"{__name__}.with_{name}:build_step", keywords) for name in names)
    label = f"{sparsity}, {case.name}, {case.sizes[0]} x {case.sizes[1]:,}, k = {k}, {dead_fraction:.0%} dead"
    label += ", skip connection" if options.get("skip_connection") else ""
    return Benchmark(label, subject, tuple(peers), targets, case, round_count=3)


CASES = {
    "TopK": [_define_benchmark(case, TOP_K_TARGETS, "TopK", k, fraction) for case, k in SIZES for fraction in (0, 0.1)],
    **{
        sparsity: [_define_benchmark(case, (Speedup(3, "saelens"),), sparsity, k, 0) for case, k in SIZES]
        for sparsity in ("BatchTopK", "JumpReLU", "L1")
    },
    "Matryoshka": [_define_benchmark(case, (Speedup(5, "saelens"),), "MatryoshkaBatchTopK", k, 0) for case, k in SIZES],
    "transcoder": [
        _define_benchmark(
            case, (Speedup(2, "sparsify"),), "TopK", k, 0, transcode=True, skip_connection=skip_connection
        )
        for case, k in SIZES
        for skip_connection in (False, True)
    ],
    "recovery": define_recovery_benchmarks(),
}


def run_suite(options: Namespace) -> dict[str, Any]:
    os.environ["SPARSIFY_DISABLE_TRITON"] = "1"  # Otherwise sparsify requires a GPU whenever Triton is installed.
    if options.activations:
        from benchmarks.suites.autoencoders.quality import define_quality_cases

        return run_benchmarks(define_quality_cases(options.activations), options)
    return run_benchmarks(CASES, options)
