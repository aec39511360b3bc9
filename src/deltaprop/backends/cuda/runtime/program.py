"""Generate an algorithm's kernels once, and run its steps for one model or for a batch of models."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from deltaprop.backends.cuda.codegen.fusion import KernelLaunch, fuse_tasks
from deltaprop.backends.cuda.codegen.layout import DeviceLayout
from deltaprop.backends.cuda.kernels.lowering import TritonLowering, next_power_of_two
from deltaprop.backends.cuda.runtime.batching import CallBatcher
from deltaprop.backends.cuda.runtime.context import DeviceContext
from deltaprop.backends.cuda.runtime.device_cache import ModelCall, cache_inputs_on_device
from deltaprop.backends.cuda.runtime.executor import GraphExecutor
from deltaprop.backends.cuda.runtime.transfer import TransferBatch, get_max_step_bytes
from deltaprop.backends.device import DeviceTensor
from deltaprop.backends.ir.operations import Gather, Map, resolve_max_size
from deltaprop.backends.ir.recorder import record_step
from deltaprop.backends.ops import CACHE_LINE_BYTES, NonFiniteDataError, StepFunction, Steps

_MAX_CACHED_EXECUTORS = 16
# These bound the latency of Ctrl-C, which waits for two transfer batches.
_MAX_TRANSFER_BYTES, _MAX_TRANSFER_STEPS, _MAX_TRANSFER_MULTIPLY_ADDS = 1 << 25, 1024, 2 * 10**12


class Specialization(NamedTuple):
    """The kernels for one combination of input dtypes."""

    layout: DeviceLayout
    launches: list[KernelLaunch]
    batcher: CallBatcher[ModelCall, bool]


class CudaProgram:
    def __init__(
        self, context: DeviceContext, precision: str, step_function: StepFunction, dtype: np.dtype[Any], max_rows: int
    ) -> None:
        self._context, self._precision = context, precision if dtype == np.float32 else dtype.name
        self._operations, self._dtype, self._max_rows = record_step(step_function, dtype.itemsize), dtype, max_rows
        self._input_names = [operation.array for operation in self._operations if isinstance(operation, Gather)]
        self._step_multiply_adds = 1 + sum(
            math.prod(resolve_max_size(size, max_rows) for size in (*matmul.matmul_operands[0].shape, matmul.columns))
            for matmul in self._operations
            if isinstance(matmul, Map) and matmul.matmul_operands and not matmul.matmul_operands[0].pattern
        )
        self._specializations: dict[tuple[str, ...], Specialization] = {}

    @property
    def nbytes(self) -> int:
        """Host memory of the generated kernel sources. Workspaces belong to the context's bounded cache."""
        return sum(len(launch.source) for _, launches, _ in [*self._specializations.values()] for launch in launches)

    def get_specialization(self, input_dtypes: tuple[str, ...]) -> Specialization:
        if input_dtypes not in self._specializations:
            layout = DeviceLayout(self._operations, self._dtype, self._max_rows)
            lowering = TritonLowering(layout, self._precision, dict(zip(self._input_names, input_dtypes, strict=True)))
            tasks = [task for operation in self._operations for task in lowering.lower_operation(operation)]
            launches = fuse_tasks(tasks, layout, self._precision)
            self._specializations.setdefault(input_dtypes, Specialization(layout, launches, CallBatcher()))
        return self._specializations[input_dtypes]

    def run(self, arrays: Mapping[str, Any], steps: Steps, n_jobs: int | None) -> None:
        """An input may be a `DeviceCachedArray` or a `DeviceTensor`, and a persistent array may be a `DeviceBuffer`."""
        call, input_dtypes = ModelCall(arrays, steps), []
        for name in self._input_names:
            if isinstance(array := arrays[name], DeviceTensor):
                call.device_inputs[name] = self._context.import_tensor(array.tensor)
            input_dtypes.append(
                array.dtype_name if name in call.device_inputs else call.get_host_array(name).dtype.name
            )
        specialization = self.get_specialization(tuple(input_dtypes))

        def run_batch(calls: Sequence[ModelCall]) -> list[bool]:
            memory_hint = _describe_memory_use(specialization.layout, len(calls))
            return self._context.run_exclusive(partial(self._run_models, specialization, calls), memory_hint)

        # Only training has a row order. A prediction must not wait for other threads.
        if run_batch([call])[0] if steps.order is None else specialization.batcher.submit_call(call, run_batch):
            raise NonFiniteDataError

    def _run_models(self, specialization: Specialization, calls: Sequence[ModelCall]) -> list[bool]:
        """Return whether each model read a non-finite input."""
        executor = self._get_executor(specialization, next_power_of_two(len(calls), 1))
        cache_inputs_on_device(self._context, specialization.layout, calls)
        for model_index, call in enumerate(calls):
            executor.load_state(model_index, call.arrays)
        self._run_pipeline(executor, specialization.layout, calls)
        non_finite_flags = executor.read_non_finite_flags()[: len(calls)]
        for model_index, call in enumerate(calls):
            executor.store_state(model_index, call.arrays)
        return non_finite_flags

    def _get_executor(self, specialization: Specialization, model_count: int) -> GraphExecutor:
        context, executors, key = self._context, self._context.executors, (specialization.layout, model_count)
        if key not in executors:
            while (
                len(executors) >= _MAX_CACHED_EXECUTORS
                or sum(executor.nbytes for executor in executors.values()) > context.get_free_bytes()
            ):
                executors.popitem(last=False)
            executors[key] = GraphExecutor(context, specialization.layout, specialization.launches, model_count)
        executors.move_to_end(key)
        return executors[key]  # type: ignore[no-any-return]

    def _run_pipeline(self, executor: GraphExecutor, layout: DeviceLayout, calls: Sequence[ModelCall]) -> None:
        """Double buffering: while one stream computes, the host packs and uploads the inputs of the other."""
        streams, step_count = self._context.streams, max(len(call.steps.starts) for call in calls) - 1
        transfer_steps = min(
            _MAX_TRANSFER_BYTES // get_max_step_bytes(layout, calls, executor.model_count) or 1,
            _MAX_TRANSFER_MULTIPLY_ADDS // (self._step_multiply_adds * len(calls)) or 1,
            _MAX_TRANSFER_STEPS,
        )
        in_flight: deque[TransferBatch] = deque()
        starts = range(0, step_count, transfer_steps)
        for start, (stream, other_stream) in zip(starts, cycle([streams, streams[::-1]]), strict=False):
            if len(in_flight) == len(streams):
                in_flight.popleft().unpack_outputs()
            with stream.activate():
                step_range = range(start, min(start + transfer_steps, step_count))
                transfer = TransferBatch(stream, layout, calls, executor.model_count, step_range)
                transfer.upload_inputs()
                stream.wait_stream(other_stream)
                executor.replay_steps(stream, transfer.descriptors)
                transfer.download_outputs()
            in_flight.append(transfer)
        for transfer in in_flight:
            transfer.unpack_outputs()


def _describe_memory_use(layout: DeviceLayout, model_count: int) -> str:
    state_bytes = sum(nbytes for _, nbytes in layout.persistent_buffers.values())
    scratch_bytes = CACHE_LINE_BYTES * layout.workspace_lines - state_bytes
    return (
        f"Parameters and optimiser state take {state_bytes / 1e9:.3g} GB, and a step on {layout.max_rows:,} rows takes "
        f"{scratch_bytes / 1e9:.3g} GB. Reduce batch_size or the layer sizes"
        + (f", or the number of threads: {model_count} models need this memory each." if model_count > 1 else ".")
    )
