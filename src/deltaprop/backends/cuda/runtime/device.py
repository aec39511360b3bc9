"""The `Device` of the CUDA back end."""

from collections.abc import Iterable, Mapping
from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np
import torch

from deltaprop.backends.cuda.runtime.context import DeviceContext
from deltaprop.backends.cuda.runtime.executor import DeviceBuffer
from deltaprop.backends.cuda.runtime.program import CudaProgram
from deltaprop.backends.device import Device, DeviceCachedArray
from deltaprop.backends.ops import Array, allocate_aligned_zeros

_ROWS_PER_CALL, _STEP_OVERHEAD_ROWS = 1 << 22, 128  # A call can be long, because Ctrl-C is handled within it.
_open_lock = Lock()


class CudaDevice(Device):
    """GPU `index`, or Triton's interpreter for `index=None`. Every method returns after the device has finished."""

    _block_bytes, _max_block_rows = 1 << 28, 8192

    def __init__(self, name: str, index: int | None, precision: str) -> None:
        with _open_lock:
            self.context = open_context(index)
        super().__init__(name, partial(CudaProgram, self.context, precision))
        self.memory_name = f"cuda:{index}"

    def get_steps_per_call(self, rows_per_step: int, parameter_count: int, dtype: np.dtype[Any]) -> int:
        return self.get_steps_per_chunk(rows_per_step)

    def get_steps_per_chunk(self, rows_per_step: int) -> int:
        return _ROWS_PER_CALL // (rows_per_step + _STEP_OVERHEAD_ROWS) or 1

    def prepare_inputs(self, arrays: Mapping[str, Any], *, cache: bool) -> Mapping[str, Any]:
        return {name: DeviceCachedArray(x) if cache and isinstance(x, np.ndarray) else x for name, x in arrays.items()}

    def allocate_zeros(self, size: int, dtype: np.dtype[Any]) -> DeviceBuffer:
        allocate = partial(torch.zeros, size, dtype=getattr(torch, dtype.name), device=self.context.device)
        return DeviceBuffer(self.context.run_exclusive(allocate))

    def to_device(self, array: Array) -> DeviceBuffer:
        return DeviceBuffer(self.context.run_exclusive(partial(self.context.upload_array, array)))

    def to_host(self, buffer: DeviceBuffer | Array) -> Array:
        if isinstance(buffer, np.ndarray):
            return buffer
        array = allocate_aligned_zeros(buffer.size, buffer.dtype)
        self.context.run_exclusive(lambda: torch.from_numpy(array).copy_(buffer.tensor))
        return array

    def copy(self, buffer: DeviceBuffer) -> DeviceBuffer:
        return DeviceBuffer(self.context.run_exclusive(buffer.tensor.clone))

    def is_finite(self, buffers: Iterable[DeviceBuffer]) -> bool:
        """Download one flag for all the buffers."""
        tensors = [buffer.tensor for buffer in buffers]
        return not tensors or self.context.run_exclusive(
            lambda: bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())
        )

    def compute_squared_norm(self, buffer: DeviceBuffer | Array) -> float:
        if isinstance(buffer, np.ndarray):
            return super().compute_squared_norm(buffer)
        return self.context.run_exclusive(lambda: float(buffer.tensor.double().square().sum()))

    def all_reduce(self, buffer: DeviceBuffer) -> None:
        self.context.run_exclusive(partial(torch.distributed.all_reduce, buffer.tensor))


@cache
def open_context(index: int | None) -> DeviceContext:
    """All precisions of one GPU use the same context."""
    if index is None:
        from deltaprop.backends.cuda.runtime.interpreter import InterpreterContext

        return InterpreterContext()
    from deltaprop.backends.cuda.runtime.gpu import GpuContext

    return GpuContext(index)
