"""One epoch of networks with residual blocks, normalisation, embeddings and sines. `--only random` samples more."""

from argparse import Namespace
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation
from benchmarks.harness.report import format_status, print_table
from benchmarks.harness.runner import run_benchmarks
from benchmarks.sgemm import MATMUL_BUILDERS
from benchmarks.suites.layers.cases import TARGETS, LayeredCase, sample_layered_cases

TRAINERS = {
    DELTAPROP: "with_deltaprop:LayeredTrainer",
    "jax": "with_jax:ScanTrainer",
    "torch.compile": "with_torch:CompiledLayeredTrainer",
    "torch": "with_torch:EagerLayeredTrainer",
}
SGEMM_TARGET, MEAN_TARGET, WORST_TARGET = 0.8, 2.0, 1.0


def create_benchmark(case: LayeredCase, options: Namespace) -> Benchmark:
    subject, *peers = (
        Implementation(name, f"{__name__}.cases:build_case", {"case": case, "trainer": f"{__name__}.{trainer}"})
        for name, trainer in TRAINERS.items()
        if name == DELTAPROP or name in options.peers
    )
    return Benchmark(str(case), subject, tuple(peers), round_count=options.epochs)


def run_suite(options: Namespace) -> dict[str, Any]:
    cases = {case.name: [case] for case in TARGETS} | {"random": sample_layered_cases(options.cases, options.seed)}
    sgemm_peers = tuple(
        Implementation(f"{library} sgemm", "benchmarks.sgemm:build_workload", {"library": library})
        for library in filter(find_spec, MATMUL_BUILDERS)
    )
    benchmarks = {
        name: [*(create_benchmark(case, options) for case in group), Benchmark("sgemm, per GFLOP", None, sgemm_peers)]
        for name, group in cases.items()
    }
    results = run_benchmarks(benchmarks, Namespace(**vars(options) | {"match": ""}))
    if not options.peers:
        return {"cases": results}
    gflop_time = min(m.value for *_, sgemm in results.values() for m in sgemm.measurements.values())
    rows = []
    for name, (*epochs, _) in results.items():
        ratios = [epoch.compute_ratio() for epoch in epochs]
        for case, epoch, ratio in zip(cases[name], epochs, ratios, strict=True):
            fraction = 1e-9 * case.flop_count * gflop_time / epoch.subject.value
            target = TARGETS.get(case, WORST_TARGET)
            is_met = ratio >= target or (case in TARGETS and not case.level_counts and fraction >= SGEMM_TARGET)
            row = {"case": case.name, "of sgemm": f"{fraction:.0%}", "ratio": f"{ratio:.2f}x"}
            rows.append(row | {"target": f"{target:g}x", "status": format_status(is_met)})
        if name == "random":
            row = {"case": "geometric mean", "of sgemm": "", "ratio": f"{geometric_mean(ratios):.2f}x"}
            rows.append(
                row | {"target": f"{MEAN_TARGET:g}x", "status": format_status(geometric_mean(ratios) >= MEAN_TARGET)}
            )
    print(f"\nBest sgemm: {1 / gflop_time:.0f} GFLOP/s. A fixed dense case also passes at {SGEMM_TARGET:.0%} of it.")
    print_table(rows)
    return {"cases": results, "summary": rows}
