"""deltaprop's costs outside its training steps, measured through the public API."""

import os
import subprocess
import sys
import time
import tracemalloc
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import numpy as np

import deltaprop as dp
from benchmarks.cases import DEFAULT, TABLE, Case
from benchmarks.datasets import Dataset, make_dataset
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Limit
from benchmarks.harness.runner import run_benchmarks
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import Metrics, Variant, Workload, make_instrumented_workload, time_call
from benchmarks.trainers.with_deltaprop import DeltapropTrainer

FIRST_FIT_SCRIPT = """
import numpy as np
import deltaprop as dp

x = np.random.default_rng(0).standard_normal((200, 6))
dp.Network([6, 32, 32, 3], seed=0).fit(x, x[:, :3].argmax(axis=1), optimizer=dp.Adam(1e-3), batch_size=32, epochs=10)
"""
SMALL_ROW_COUNT, SMALL_FITS_PER_ROUND = 200, 50
# The batch size divides SMALL_ROW_COUNT, so that small and long fits take steps of the same size.
LONG_FIT = Case("long", (6, 32, 32, 3), batch_size=40, row_count=50 * SMALL_ROW_COUNT, data="dense")
INPUT_FORMATS = "uint8", "float16", "float32", "float64", "strided", "memory-mapped"
MAX_FIT_MEGABYTES = 1e-6 * DEFAULT.row_count * DEFAULT.sizes[0] / 4  # A quarter of a uint8 copy of the input.
CONCURRENT_FIT_COUNT, CONCURRENT_EPOCH_COUNT = 4, 5


def build_startup(arguments: list[str], is_cold: bool = False) -> Workload:
    """Time a Python process from launch to exit, with an empty or a populated kernel cache."""
    cache_root = TemporaryDirectory()

    def run_python() -> None:
        environment = os.environ | {"DELTAPROP_CACHE_DIR": mkdtemp(dir=cache_root.name) if is_cold else cache_root.name}
        subprocess.run([sys.executable, *arguments], env=environment, stdout=subprocess.PIPE, check=True)

    run_python()
    return Workload([Variant(run_python)], close=cache_root.cleanup)


def build_small_fits(reuse_network: bool) -> Workload:
    """Subtract from a small fit the time of its steps, which is estimated from a fit on many more rows."""
    dataset = make_dataset(LONG_FIT)
    x, y = dataset.x.astype("float64"), dataset.y
    create_network = partial(dp.Network, LONG_FIT.sizes, dtype="float64", seed=0)
    reused_network = create_network()

    def fit_rows(row_count: int) -> None:
        net = reused_network if reuse_network else create_network()
        net.fit(x[:row_count], y[:row_count], optimizer=dp.Adam(1e-3), batch_size=LONG_FIT.batch_size, epochs=10)

    def measure_overhead() -> Metrics:
        long_time, _ = time_call(fit_rows, len(x))
        small_time = fmean(time_call(fit_rows, SMALL_ROW_COUNT)[0] for _ in range(SMALL_FITS_PER_ROUND))
        step_time = (long_time - small_time) * SMALL_ROW_COUNT / (len(x) - SMALL_ROW_COUNT)
        return {"overhead time": small_time - step_time, "fit time": small_time}

    fit_rows(SMALL_ROW_COUNT)  # Compiles.
    return make_instrumented_workload(measure_overhead)


def build_memory(input_format: str) -> Workload:
    """Trace Python's and NumPy's allocations. Resident size would count the pages of a mapped file as a copy."""
    dataset, directory = make_dataset(DEFAULT), TemporaryDirectory(ignore_cleanup_errors=True)
    x = _convert_input(dataset, input_format, Path(directory.name, "x.npy"))

    def measure_peak(row_count: int = len(x)) -> Metrics:
        tracemalloc.start()
        net = dp.Network(DEFAULT.sizes, seed=0)
        net.fit(x[:row_count], dataset.y[:row_count], optimizer=dp.Adam(1e-3), batch_size=DEFAULT.batch_size, epochs=1)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return {"peak MB": 1e-6 * peak_bytes, "input MB": 1e-6 * x.nbytes}

    measure_peak(DEFAULT.batch_size)  # Compiles.
    return make_instrumented_workload(measure_peak, directory.cleanup)


def _convert_input(dataset: Dataset, input_format: str, path: Path) -> np.ndarray:
    if input_format == "strided":
        return np.repeat(dataset.x, 2, axis=1)[:, ::2]
    if input_format == "memory-mapped":
        np.save(path, dataset.x)
        return np.load(path, mmap_mode="r")
    return (dataset.x > 0 if input_format == "uint8" else dataset.x).astype(input_format)


class ConcurrentFit:
    def __init__(self) -> None:
        self._trainer = DeltapropTrainer(make_dataset(TABLE))
        self._trainer.run_training()

    def run_epochs(self) -> tuple[float, float]:
        """Return the start and end times, on a clock that is common to all processes."""
        start = time.time()
        for _ in range(CONCURRENT_EPOCH_COUNT):
            self._trainer.run_training()
        return start, time.time()


def build_contention(use_processes: bool) -> Workload:
    """Time the same fits concurrently and sequentially, each with the default thread count."""
    stack = ExitStack()
    fits = [
        partial(stack.enter_context(Worker(ConcurrentFit)).call_method, "run_epochs")
        if use_processes
        else ConcurrentFit().run_epochs
        for _ in range(CONCURRENT_FIT_COUNT)
    ]
    executor = stack.enter_context(ThreadPoolExecutor(len(fits)))

    def measure_contention() -> Metrics:
        sequential_time = sum(end - start for start, end in (fit() for fit in fits))
        starts, ends = zip(*executor.map(lambda fit: fit(), fits), strict=True)
        concurrent_time = max(ends) - min(starts)
        return {"concurrent / sequential": concurrent_time / sequential_time, "concurrent time": concurrent_time}

    return make_instrumented_workload(measure_contention, stack.close)


def _define_benchmark(
    label: str, builder: str, max_value: float, keywords: dict[str, Any], **options: Any
) -> Benchmark:
    subject = Implementation(DELTAPROP, f"{__name__}:{builder}", keywords)
    return Benchmark(label, subject, (), (Limit(max_value),), **{"round_count": 3, "statistic": median} | options)


CASES = {
    "startup": [
        _define_benchmark(
            "first fit, cold kernel cache",
            "build_startup",
            10,
            {"arguments": ["-c", FIRST_FIT_SCRIPT], "is_cold": True},
        ),
        _define_benchmark("first fit, warm kernel cache", "build_startup", 1, {"arguments": ["-c", FIRST_FIT_SCRIPT]}),
        _define_benchmark("deltaprop --help", "build_startup", 0.3, {"arguments": ["-m", "deltaprop", "--help"]}),
    ],
    "small_fits": [
        _define_benchmark(label, "build_small_fits", 1e-3, {"reuse_network": reuse}, round_count=20, statistic=fmean)
        for label, reuse in (("small fit, new network", False), ("small fit, reused network", True))
    ],
    "memory": [
        _define_benchmark(f"fit on {name}", "build_memory", MAX_FIT_MEGABYTES, {"input_format": name}, round_count=1)
        for name in INPUT_FORMATS
    ],
    "contention": [
        _define_benchmark(f"fits in {name}", "build_contention", 1.5, {"use_processes": name == "processes"})
        for name in ("processes", "threads")
    ],
}


def run_suite(options: Namespace) -> dict[str, Any]:
    return run_benchmarks(CASES, options)
