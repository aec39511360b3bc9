"""Execution plans: a step as an instruction table with its buffers, and a program's pool of them."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from ctypes import CFUNCTYPE, c_int64
from typing import Any

import numpy as np

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, Word, sizeof
from deltaprop.backends.cpu.codegen.compiler import load_kernel
from deltaprop.backends.cpu.runtime import executor
from deltaprop.backends.cpu.runtime.executor import PlanInstruction, RunDescriptor
from deltaprop.backends.cpu.runtime.lowering import CpuLowering, InputLayouts
from deltaprop.backends.cpu.runtime.relocation import ROW_STRIDE, RelocatableTable, Relocation
from deltaprop.backends.cpu.runtime.schedule import schedule_phases
from deltaprop.backends.cpu.runtime.workers import get_timed_wait_handle, start_worker
from deltaprop.backends.cpu.runtime.workspace import WORKSPACE
from deltaprop.backends.ir.operations import Gather, Operation
from deltaprop.backends.ops import Array, NonFiniteDataError, Steps, allocate_aligned_zeros

_MAX_POOL_BYTES = 256 << 20  # A single plan is kept whatever its size.
_ExecutorFunction = CFUNCTYPE(None, c_int64, c_int64)  # Calls release the GIL.
_STEP_COUNT, _RNG_OFFSET, _TIMED_WAIT = map(RunDescriptor._fields.index, ("step_count", "rng_offset", "timed_wait"))
_NULL = np.empty(0)


class CpuPlan:
    """Specialised on the thread count and the input layouts. It owns mutable buffers, so it is not reentrant."""

    def __init__(
        self, operations: Sequence[Operation], dtype: np.dtype[Any], max_rows: int,
        thread_count: int, input_layouts: InputLayouts,
    ) -> None:  # fmt: skip
        lowering = CpuLowering(dtype, max_rows, thread_count, input_layouts)
        phases = schedule_phases(operations, thread_count, max_rows, lowering.lanes)
        # The table holds a template of the run descriptor and its counters, the phase addresses, and the instructions.
        self._descriptor_size = (executor.CLAIMS_OFFSET + thread_count * executor.COUNTER_STRIDE) // WORD_BYTES
        words: list[Word] = [0] * (self._descriptor_size + len(phases))
        for phase_index, phase in enumerate(phases, self._descriptor_size):
            words[phase_index] = Relocation("<table>", WORD_BYTES * len(words))
            for number, (operation, split) in enumerate(phase, 1):
                kernel, arguments = lowering.lower_operation(operation, split)
                next_offset = sizeof(PlanInstruction) + WORD_BYTES * len(arguments) if number < len(phase) else 0
                words += PlanInstruction(kernel, operation.rows, operation.columns, split, lowering.lanes, next_offset)
                words += arguments
        words[: len(RunDescriptor._fields)] = RunDescriptor(
            Relocation("<table>", WORD_BYTES * self._descriptor_size), len(phases), thread_count,
            Relocation("<scratch>"), lowering.scratch_bytes, Relocation("<starts>"), Relocation("<order>"),
            Relocation("<coefficients>"), Relocation("<coefficients>", field=ROW_STRIDE),
        )  # fmt: skip
        self._table, self._dtype, self._thread_count = RelocatableTable(words), dtype, thread_count
        scratch = allocate_aligned_zeros(thread_count * lowering.scratch_bytes, np.dtype(np.uint8))
        workspace = lowering.workspace.allocate_array()
        self._buffers = {"<table>": self._table.words, "<scratch>": scratch, WORKSPACE: workspace}
        self._executor = _ExecutorFunction(load_kernel(executor.emit_executor, WORD_BYTES))
        self.nbytes = WORD_BYTES * len(words) + workspace.nbytes + scratch.nbytes

    def run(self, arrays: Mapping[str, Array], steps: Steps) -> None:
        starts, order, coefficients, rng_offset = steps
        buffers: dict[str, Any] = {
            **arrays,
            **self._buffers,
            "<starts>": np.ascontiguousarray(starts, np.int64),
            "<order>": _NULL if order is None else np.ascontiguousarray(order, np.int64),
            "<coefficients>": _NULL if coefficients is None else np.ascontiguousarray(coefficients, self._dtype),
        }
        self._table.relocate([buffers[name] for name in self._table.array_names])
        descriptor = self._table.words[: self._descriptor_size]  # A copy, as a late worker may read it after the run.
        descriptor[_STEP_COUNT], descriptor[_RNG_OFFSET] = len(starts) - 1, rng_offset
        descriptor[_TIMED_WAIT], descriptor[_TIMED_WAIT + 1] = get_timed_wait_handle()

        def execute(thread_index: int) -> None:
            self._executor(descriptor.buffer_info()[0], thread_index)

        try:
            for thread_index in range(1, self._thread_count):
                start_worker(execute, thread_index)
        finally:
            execute(0)  # Even after KeyboardInterrupt, so that no worker writes to `arrays` after this call ends.
        if descriptor[executor.NON_FINITE_FLAG_OFFSET // WORD_BYTES]:
            raise NonFiniteDataError


class CpuPlanPool:
    """The plans of one program, bounded in bytes. It uses atomic list operations, as a lock would not survive fork."""

    def __init__(self, operations: Sequence[Operation], dtype: np.dtype[Any], max_rows: int) -> None:
        self._operations, self._dtype, self._max_rows, self.nbytes = operations, dtype, max_rows, 0
        self._input_names = [operation.array for operation in operations if isinstance(operation, Gather)]
        self._idle_plans: defaultdict[Hashable, list[CpuPlan]] = defaultdict(list)
        self._keys: dict[CpuPlan, Hashable] = {}  # Of every plan, idle or acquired.

    def acquire_plan(self, arrays: Mapping[str, Array], thread_count: int) -> CpuPlan:
        """Return a plan for exclusive use until `release_plan`. Build one if no matching plan is idle."""
        inputs = map(arrays.__getitem__, self._input_names)
        layouts = [(x.dtype, x.strides[1] == x.itemsize or x.shape[1] == 1) for x in inputs]
        key = thread_count, *layouts
        try:
            return self._idle_plans[key].pop()
        except IndexError:
            input_layouts = dict(zip(self._input_names, layouts, strict=True))
        plan = CpuPlan(self._operations, self._dtype, self._max_rows, thread_count, input_layouts)
        self._keys[plan] = key
        self._update_nbytes()
        return plan

    def release_plan(self, plan: CpuPlan) -> None:
        """Mark `plan` idle. Then free idle plans, `plan` last, while the pool exceeds its limit."""
        released = self._idle_plans[self._keys[plan]]
        released.append(plan)
        if self.nbytes > _MAX_POOL_BYTES:
            for idle_plans in sorted(self._idle_plans.copy().values(), key=lambda plans: plans is released):
                with suppress(IndexError):
                    while self.nbytes > _MAX_POOL_BYTES and len(self._keys) > 1:
                        del self._keys[idle_plans.pop(0)]
                        self._update_nbytes()

    def _update_nbytes(self) -> None:
        self.nbytes = sum(plan.nbytes for plan in self._keys.copy())
