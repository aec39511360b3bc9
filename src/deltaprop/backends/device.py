"""Devices and their buffers. This module does not import PyTorch until a method needs it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array, Backend, allocate_aligned_zeros, copy_aligned

type Buffer = Any
"""A flat array in device memory: an aligned NumPy array on the host, and an opaque `DeviceBuffer` on a GPU.

Both have `size`, `dtype` and `nbytes`. `Program.run` takes one for any array that `Ops.bind_matrix` names.
"""

_MIN_BLOCK_ROWS = 256
_MULTIPLY_ADDS_PER_CALL = 8e9  # From 30 ms on two cores with wide vectors to 500 ms on one with narrow vectors.
_ROW_OVERHEAD_MULTIPLY_ADDS, _STEP_OVERHEAD_ROWS = 5000, 16
_ROWS_PER_CHUNK = 1 << 16
_REAL_DTYPES = (
    "bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64",
    "bfloat16", "float16", "float32", "float64",
)  # fmt: skip


class Device:
    """Compiles programs and owns buffers. This class uses host memory, and `CudaDevice` overrides it.

    No size depends on the hardware or the thread count, so neither does the order of any summation.
    """

    memory_name = "host"  # Devices with the same name use each other's buffers.
    _block_bytes, _max_block_rows = 1 << 20, 2048  # The activations of a block fit in the L2 cache.

    def __init__(self, name: str, compile_program: Backend) -> None:
        self.name, self.compile_program = name, compile_program

    def get_block_rows(self, row_bytes: int) -> int:
        """Return the number of rows to process at once, if the activations of one row take `row_bytes`."""
        row_count = self._block_bytes // row_bytes
        return min(max(1 << row_count.bit_length(), _MIN_BLOCK_ROWS), self._max_block_rows)

    def get_steps_per_call(self, rows_per_step: int, parameter_count: int, dtype: np.dtype[Any]) -> int:
        """Return a step count that amortises the overhead of `Program.run` and keeps Ctrl-C responsive."""
        row_count = _MULTIPLY_ADDS_PER_CALL / (3 * parameter_count + _ROW_OVERHEAD_MULTIPLY_ADDS) * 4 / dtype.itemsize
        return int(row_count / (rows_per_step + _STEP_OVERHEAD_ROWS)) or 1

    def get_steps_per_chunk(self, rows_per_step: int) -> int:
        """Return the maximum step count between two commits of the state, in a fit on streamed data."""
        return -(-_ROWS_PER_CHUNK // rows_per_step)

    def prepare_inputs(self, arrays: Mapping[str, Any], *, cache: bool) -> Mapping[str, Any]:
        """Return a dataset's arrays in the form that `Program.run` takes.

        With `cache`, the device may keep copies for the lifetime of the result, so the arrays must not be modified.
        """
        for array in arrays.values():
            if type(array) is DeviceTensor:
                raise ValueError(f"{array.name} is on a GPU, but the device is {self.name!r}. Pass x.cpu().")
        return arrays

    def allocate_zeros(self, size: int, dtype: np.dtype[Any]) -> Buffer:
        return allocate_aligned_zeros(size, dtype)

    def to_device(self, array: Array) -> Buffer:
        """Return a buffer with the values of a flat, aligned array. On the host it is `array` itself."""
        return array

    def to_host(self, buffer: Buffer) -> Array:
        """Return a flat, aligned array with the values of `buffer`. On the host it is `buffer` itself."""
        return np.asarray(buffer)

    def copy(self, buffer: Buffer) -> Buffer:
        return copy_aligned(buffer)

    def is_finite(self, buffers: Iterable[Buffer]) -> bool:
        return all(np.isfinite(buffer).all() for buffer in buffers)

    def compute_squared_norm(self, buffer: Buffer) -> float:
        """Return the sum of squares, accumulated in float64."""
        return float(np.einsum("i,i", buffer, buffer, dtype=np.float64))  # Not `dot`, whose BLAS ignores n_jobs.

    def all_reduce(self, buffer: Buffer) -> None:
        """Sum `buffer` in place over the ranks of the default `torch.distributed` process group."""
        torch = import_module("torch")
        host_tensor = torch.from_numpy(buffer)
        # NCCL reads only GPU memory. Under gloo, neither `to` nor `copy_` copies.
        tensor = host_tensor.to("cpu" if "cpu:" in torch.distributed.get_backend_config() else "cuda")
        torch.distributed.all_reduce(tensor)
        host_tensor.copy_(tensor)


@dataclass(eq=False)
class DeviceCachedArray:
    """A host array that is not modified during the lifetime of this object, so a GPU may cache a copy here."""

    array: Array
    rows_read: int = 0
    device_copies: dict[object, Any] = field(default_factory=dict)


class DeviceTensor:
    """A user's CUDA tensor with an array interface. Kernels read it in place, and NumPy receives copies."""

    def __init__(self, name: str, tensor: Any) -> None:
        self.name, self.tensor, self.dtype_name = name, tensor.detach(), str(tensor.dtype).removeprefix("torch.")
        if self.dtype_name not in _REAL_DTYPES or str(tensor.layout) != "torch.strided":
            raise ValueError(f"{name} must be a dense tensor of real numbers, not {tensor.layout} of {tensor.dtype}.")
        self.shape, self.ndim, self.size = tuple(tensor.shape), tensor.ndim, tensor.numel()

    def __len__(self) -> int:
        return len(self.tensor)

    def __getitem__(self, index: Any) -> Any:
        """Return a view on the device for a slice, and a host copy for any other index."""
        selection = DeviceTensor(self.name, self.tensor[index])
        return selection if isinstance(index, slice) else np.asarray(selection)[()]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        tensor = self.tensor.cpu()
        return np.asarray((tensor.float() if self.dtype_name == "bfloat16" else tensor).numpy(), dtype)


def import_tensor(name: str, value: Any) -> Any:
    """Wrap a CUDA tensor as a `DeviceTensor`, and return any other value unchanged. `name` is used in errors."""
    is_cuda = getattr(value, "is_cuda", False) is True  # A data frame may have a column of that name.
    return DeviceTensor(name, value) if is_cuda else value
