"""Every public call and command, from a new process at three sizes, beside the equivalent script for a peer."""

import tomllib
from argparse import Namespace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Result
from benchmarks.harness.report import format_status, print_table
from benchmarks.harness.runner import run_benchmarks
from benchmarks.suites.calls.inputs import SIZES

MAX_GROWTH = 12  # For a tenfold input. The margin allows for noise and cache misses.


def run_suite(options: Namespace) -> dict[str, Any]:
    """--only takes the names of calls, or of the groups in calls.toml."""
    groups = tomllib.loads(Path(__file__).with_name("calls.toml").read_text("utf-8"))
    if options.only:
        names = [call for name in options.only for call in (groups[name]["calls"] if name in groups else [name])]
        options = Namespace(**vars(options) | {"only": names})
    with TemporaryDirectory() as directory:
        cases = {
            name: [_define_benchmark(group, statements, size, Path(directory)) for size in SIZES]
            for group in groups.values()
            for name, statements in group["calls"].items()
        }
        results = run_benchmarks(cases, options)
    rows = [{"call": name} | _summarize_sizes(sizes) for name, sizes in results.items() if len(sizes) == len(SIZES)]
    print()
    print_table(rows)
    return {"cases": results, "summary": rows}


def _define_benchmark(group: dict[str, Any], statements: list[str], size: str, directory: Path) -> Benchmark:
    keywords = {"size": size, "root_directory": directory, "repeat": group.get("repeat", True)}
    setups = {DELTAPROP: group.get("deltaprop_setup", ""), group["peer"]: group.get("peer_setup", "")}
    subject, *peers = (
        Implementation(
            name,
            f"{__name__}.script:build_workload",
            keywords | {"setup": group.get("setup", "") + setup, "statement": statement},
        )
        for (name, setup), statement in zip(setups.items(), statements, strict=False)
    )
    return Benchmark(size, subject, tuple(peers), round_count=3, early_stop_ratio=1.5)


def _summarize_sizes(results: list[Result]) -> dict[str, str]:
    _, medium, large = (result.subject.metrics for result in results)
    growth = [large[metric] / medium[metric] for metric in ("warm-call time", "peak MB")]
    process_ratios, warm_ratios = (
        [
            r.measurements[peer.name].metrics[metric] / r.subject.metrics[metric]
            for r in results
            for peer in r.benchmark.peers
        ]
        for metric in ("process time", "warm-call time")
    )
    return {
        "process ratios": " ".join(f"{ratio:.2f}" for ratio in process_ratios),
        "warm-call ratios": " ".join(f"{ratio:.2f}" for ratio in warm_ratios),
        "growth of time, memory": " ".join(f"{ratio:.1f}" for ratio in growth),
        "status": format_status(max(growth) <= MAX_GROWTH and min(process_ratios + warm_ratios, default=1) >= 1),
    }
