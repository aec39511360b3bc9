"""The entry point of the CPU back end: record a step once, then execute its cached plans."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from deltaprop.backends.cpu.codegen.target import get_host_target
from deltaprop.backends.cpu.runtime.autotuner import ThreadCountAutotuner
from deltaprop.backends.cpu.runtime.plan import CpuPlanPool
from deltaprop.backends.cpu.runtime.schedule import estimate_step_fmas
from deltaprop.backends.ir.recorder import record_step
from deltaprop.backends.ops import Array, StepFunction, Steps
from deltaprop.backends.parallelism import resolve_thread_count

# Costs are in vector FMAs per thread.
_FMAS_PER_SECOND = 5e9
_MIN_FMAS_PER_STEP = 12_000  # Below this, barriers dominate.
_MIN_FMAS_PER_RUN = 400_000  # Below this, the run ends before a worker wakes.
_MAX_AUTOTUNED_FMAS_PER_STEP = 10_000_000  # Above this, fewer threads are never faster.


class CpuProgram:
    def __init__(self, step_function: StepFunction, dtype: np.dtype[Any], max_rows: int) -> None:
        operations, self._dtype, self._max_rows = record_step(step_function, dtype.itemsize), dtype, max_rows
        self._step_fmas = estimate_step_fmas(operations, max_rows, get_host_target().vector_bytes // dtype.itemsize)
        self._plans = CpuPlanPool(operations, dtype, max_rows)
        self._autotuners: dict[int, ThreadCountAutotuner] = {}

    @property
    def nbytes(self) -> int:
        return self._plans.nbytes

    def run(self, arrays: Mapping[str, Array], steps: Steps, n_jobs: int | None) -> None:
        step_count, fmas = len(steps.starts) - 1, self._step_fmas
        max_threads = min(fmas // _MIN_FMAS_PER_STEP, fmas * step_count // _MIN_FMAS_PER_RUN)
        max_threads = min(max_threads, resolve_thread_count(n_jobs)) if max_threads > 1 else 1
        if max_threads == 1 or fmas > max_threads * _MAX_AUTOTUNED_FMAS_PER_STEP:
            self._run_chunk(arrays, steps, max_threads)
            return
        if max_threads not in self._autotuners:
            seconds_per_row = fmas / _FMAS_PER_SECOND / self._max_rows / max_threads
            self._autotuners[max_threads] = ThreadCountAutotuner(max_threads, seconds_per_row, self._max_rows)
        autotuner, start, (starts, order, coefficients, rng_offset) = self._autotuners[max_threads], 0, steps
        order = None if order is None else np.ascontiguousarray(order, np.int64)  # Convert once, not per chunk.
        while start < step_count:
            thread_count, chunk_size = autotuner.choose_chunk()
            stop = step_count if step_count - start < 1.5 * chunk_size else start + chunk_size
            chunk_coefficients = None if coefficients is None else coefficients[start:stop]
            chunk = Steps(starts[start : stop + 1], order, chunk_coefficients, rng_offset)
            seconds = self._run_chunk(arrays, chunk, thread_count)
            autotuner.record_timing(thread_count, int(starts[stop] - starts[start]), seconds)
            start = stop

    def _run_chunk(self, arrays: Mapping[str, Array], steps: Steps, thread_count: int) -> float:
        """Run `steps` on `thread_count` threads. Return the seconds elapsed, excluding the time to build a plan."""
        plan = self._plans.acquire_plan(arrays, thread_count)
        try:
            start_time = perf_counter()
            plan.run(arrays, steps)
            return perf_counter() - start_time
        finally:
            self._plans.release_plan(plan)
