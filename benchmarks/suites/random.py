"""One epoch of random cases, named 0, 1, 2, ..., which guard against overfitting to the fixed cases."""

from argparse import Namespace
from statistics import geometric_mean
from typing import Any

from benchmarks.cases import sample_cases
from benchmarks.epochs import format_epoch_status, run_epoch_benchmarks, summarize_epochs
from benchmarks.harness.report import format_status, print_table

MEAN_TARGET, WORST_TARGET = 2.0, 1.0


def run_suite(options: Namespace) -> dict[str, Any]:
    results = run_epoch_benchmarks(sample_cases(options.cases, options.seed), options)
    record = {"seed": options.seed, "cases": results}
    if not options.peers:
        return record
    summaries = summarize_epochs(results)
    print_table(summary.format_row() | {"network": str(summary.case)} for summary in summaries)
    mean, worst = geometric_mean(s.ratio for s in summaries), min(summaries, key=lambda summary: summary.ratio)
    adjusted_mean = geometric_mean(max(s.ratio, MEAN_TARGET) if s.is_compute_bound else s.ratio for s in summaries)
    mean_status = format_epoch_status(mean >= MEAN_TARGET, round(adjusted_mean, 9) >= MEAN_TARGET)
    print(f"Geometric mean {mean:.2f}x, target {MEAN_TARGET:g}x: {mean_status}")
    if adjusted_mean > mean:
        print(f"  {adjusted_mean:.2f}x if a compute-bound case counts as at least {MEAN_TARGET:g}x")
    worst_status = format_status(worst.ratio >= WORST_TARGET)
    print(f"Worst {worst.ratio:.2f}x (case {worst.case.name}), target {WORST_TARGET:g}x: {worst_status}")
    return record | {"geometric_mean": mean, "adjusted_mean": adjusted_mean, "worst": worst.ratio}
