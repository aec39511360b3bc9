"""Select benchmarks, run them in worker processes, and print their results."""

from argparse import Namespace
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import geometric_mean

from benchmarks.harness.benchmark import BASELINE, Benchmark, Result
from benchmarks.harness.report import format_rows, print_table
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import Metrics, Sampler


class SuiteSkippedError(Exception):
    """The options select nothing in a suite, or the suite cannot run on this machine."""


def select_cases[T](cases: Mapping[str, T], names: list[str] | None) -> dict[str, T]:
    """Return the cases in `names` (--only), or all. Unknown names are ignored, as they may be another suite's."""
    selected = {name: case for name, case in cases.items() if names is None or name in names}
    if not selected:
        raise SuiteSkippedError(f"--only matches none of this suite's cases: {', '.join(cases)}.")
    return selected


def run_benchmarks(
    cases: Mapping[str, list[Benchmark]], options: Namespace, concurrent_build: bool = False
) -> dict[str, list[Result]]:
    """Run the benchmarks that `options` select, and print a table for each case.

    With `concurrent_build`, a benchmark's implementations compile at once, and one that fails does not stop the rest.
    """
    results = {}
    with ExitStack() as stack:
        get_worker = cache(lambda name, directory: stack.enter_context(Worker(Sampler, source_directory=directory)))
        for name, benchmarks in select_cases(cases, options.only).items():
            selected = [each for each in benchmarks if options.match in each.label and (each.subject or options.peers)]
            if not selected:
                continue
            is_synthetic = not options.mnist and any(each.case and each.case.data == "mnist" for each in selected)
            print(f"\n{name}{' (SYNTHETIC DATA: pass --mnist for real MNIST)' * is_synthetic}", flush=True)
            results[name] = [_run_benchmark(each, get_worker, options, concurrent_build) for each in selected]
            print_table(row for result in results[name] for row in format_rows(result))
    if not results:
        raise SuiteSkippedError(f"--match {options.match!r} selects no benchmark of this suite.")
    _print_baseline_summary([result for case_results in results.values() for result in case_results])
    return results


def _run_benchmark(
    benchmark: Benchmark, get_worker: Callable[[str, Path | None], Worker], options: Namespace, concurrent_build: bool
) -> Result:
    benchmark = benchmark if options.peers else replace(benchmark, peers=())
    implementations = [benchmark.subject] if benchmark.subject else []
    if benchmark.subject and options.baseline:
        implementations.append(replace(benchmark.subject, name=BASELINE, source_directory=options.baseline))
    workers, builds = {}, {}
    with ThreadPoolExecutor(len(benchmark.peers) + 2) as executor:
        for each in *implementations, *benchmark.peers:
            workers[each.name] = worker = get_worker(each.name, each.source_directory)
            arguments = each.builder, each.keywords, benchmark.case, options.mnist
            builds[each.name] = executor.submit(worker.call_method, "build_workload", *arguments)
            if not concurrent_build:
                builds[each.name].result()
    errors = {name: f"{build.exception()!r:.500}" for name, build in builds.items() if build.exception()}
    names = [name for name in workers if name not in errors]

    # Interleaved rounds spread the machine's drift over all implementations. Reversing them cancels order effects.
    for index in range(options.rounds or benchmark.round_count):
        samples = {name: workers[name].call_method("sample_variants") for name in names[:: (-1) ** index]}
        if index == 0 and not options.rounds and _can_stop_early(benchmark.early_stop_ratio, list(samples.values())):
            break
    measurements = {name: workers[name].call_method("finish_workload", benchmark.statistic) for name in names}
    return Result(benchmark, measurements, errors)


def _can_stop_early(min_ratio: float | None, samples: list[Metrics]) -> bool:
    return min_ratio is not None and all(
        other[name] >= min_ratio * samples[0][name] for other in samples[1:] for name in other if name.endswith("time")
    )


def _print_baseline_summary(results: list[Result]) -> None:
    compared = [result for result in results if result.subject and BASELINE in result.measurements]
    ratios = [(result.compute_ratio(BASELINE), result.benchmark.label) for result in compared]
    # A metric that is a difference of two times can be negative, which has no geometric mean.
    if positive := [ratio for ratio, _ in ratios if ratio > 0]:
        mean, (min_ratio, label) = geometric_mean(positive), min(ratios)
        print(f"\nbaseline / deltaprop: geometric mean {mean:.3f}x, minimum {min_ratio:.3f}x ({label})")
