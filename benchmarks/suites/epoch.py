"""One epoch of the five fixed cases, each with its target."""

from argparse import Namespace
from typing import Any

from benchmarks.cases import BOOK, DEFAULT, SMALL, TABLE, WIDE
from benchmarks.epochs import format_epoch_status, run_epoch_benchmarks, summarize_epochs
from benchmarks.harness.report import print_table

TARGETS = {BOOK: 4.0, DEFAULT: 2.0, SMALL: 2.5, TABLE: 2.0, WIDE: 1.25}


def run_suite(options: Namespace) -> dict[str, Any]:
    results, rows = run_epoch_benchmarks(TARGETS, options), []
    if options.peers:
        for summary in summarize_epochs(results):
            status = format_epoch_status(summary.ratio >= TARGETS[summary.case], summary.is_compute_bound)
            rows.append(summary.format_row() | {"target": f"{TARGETS[summary.case]:g}x", "status": status})
        print_table(rows)
    if options.plot:
        from benchmarks.chart import plot_epoch_ratios

        plot_epoch_ratios([epoch for epoch, *_ in results.values()], options.plot)
    return {"cases": results, "summary": rows}
