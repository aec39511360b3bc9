"""Data parallelism: the compute and exchange time of a step, for two single-threaded processes on this machine."""

import os
import socket
import time
from argparse import Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib import import_module
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np

import deltaprop as dp
from benchmarks.cases import DEFAULT, TABLE, WIDE, Case
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation
from benchmarks.harness.runner import run_benchmarks
from benchmarks.harness.worker import Worker
from benchmarks.harness.workload import Metrics, Workload, make_instrumented_workload, time_call

CASES = (
    replace(TABLE, row_count=50 * TABLE.batch_size),
    replace(TABLE, name="table-4096", batch_size=4096, row_count=10 * 4096),
    replace(DEFAULT, row_count=50 * DEFAULT.batch_size, data="dense"),
    replace(WIDE, row_count=8 * WIDE.batch_size, data="dense"),
    replace(WIDE, name="wide-4096", batch_size=4096, row_count=2 * 4096, data="dense"),
)
WORLD_SIZE, REPLAY_COUNT = 2, 10


def run_suite(options: Namespace) -> dict[str, Any]:
    cases = {}
    for case in CASES:
        subject = Implementation(DELTAPROP, f"{__name__}:build_workload", {"case": case, "epochs": options.epochs})
        cases[case.name] = [Benchmark(str(case), subject, round_count=1)]
    return run_benchmarks(cases, options)


def build_workload(case: Case, epochs: int) -> Workload:
    """The metrics are medians on rank 0."""

    def measure_ranks() -> Metrics:
        with TemporaryDirectory() as directory, ExitStack() as stack, ThreadPoolExecutor(WORLD_SIZE) as executor:
            ranks = [stack.enter_context(Worker(Rank, index, Path(directory, "store"))) for index in range(WORLD_SIZE)]
            metrics, *_ = executor.map(lambda rank: rank.call_method("measure_group_step", case, epochs), ranks)
            local_time = ranks[0].call_method("measure_local_step", case, epochs)
        return metrics | {"one-process time": local_time, "speedup": local_time / metrics["two-process time"]}

    return make_instrumented_workload(measure_ranks)


class Rank:
    """One member of the process group. It observes deltaprop's exchanges through `torch.distributed`."""

    def __init__(self, index: int, store: Path) -> None:
        os.environ["GLOO_SOCKET_IFNAME"] = socket.if_indextoname(1)  # The loopback interface.
        os.environ["OMP_NUM_THREADS"] = "1"  # As under torchrun.
        self._index, self._store = index, store
        self._collectives: list[tuple[float, partial]] = []  # The wall time of each, and a function to replay it.

    def measure_local_step(self, case: Case, epochs: int) -> float:
        return median(seconds for seconds, _ in self._time_epochs(case, epochs)) / case.batch_count

    def measure_group_step(self, case: Case, epochs: int) -> Metrics:
        """Compute time excludes the collectives. Exchange time is an epoch's collectives, replayed in isolation."""
        dist = import_module("torch.distributed")
        dist.init_process_group("gloo", self._store.as_uri(), timedelta(seconds=60), WORLD_SIZE, self._index)
        all_reduce = dist.all_reduce
        wrappers = {
            name: partial(self._record_collective, getattr(dist, name)) for name in ("all_reduce", "all_gather")
        }
        with patch.multiple(dist, **wrappers):
            timings = self._time_epochs(case, epochs)
        replays = [replay for _, replay in timings[-1][1]]
        epoch_totals = {
            "two-process time": median(seconds for seconds, _ in timings),
            "compute time": median(seconds - sum(spent for spent, _ in calls) for seconds, calls in timings),
            "exchange time": median(sum(time_call(replay)[0] for replay in replays) for _ in range(REPLAY_COUNT)),
            "message MB": 1e-6 * sum(replay.args[0].nbytes for replay in replays if replay.func is all_reduce),
        }
        dist.destroy_process_group()
        return {name: total / case.batch_count for name, total in epoch_totals.items()}

    def _record_collective(self, collective: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        replay = partial(collective, *arguments, **keywords)
        seconds, result = time_call(replay)
        self._collectives.append((seconds, replay))
        return result

    def _time_epochs(self, case: Case, epochs: int) -> list[tuple[float, list[tuple[float, partial]]]]:
        """Return the time and collectives between epoch ends, which excludes compilation and input validation."""
        rng, end_times, collectives = np.random.default_rng(0), [], []
        x = rng.random((case.row_count, case.sizes[0]), np.float32)

        def record_epoch_end(net: dp.Network) -> None:
            end_times.append(time.perf_counter())
            collectives.append(self._collectives)
            self._collectives = []

        dp.Network(case.sizes, case.activation, seed=0, n_jobs=1).fit(
            x, rng.integers(case.sizes[-1], size=len(x)), batch_size=case.batch_size, epochs=1 + epochs,
            progress=False, callbacks=[record_epoch_end],
        )  # fmt: skip
        return list(zip(np.diff(end_times).tolist(), collectives[1:], strict=True))
