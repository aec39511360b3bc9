"""An NVIDIA GPU: PyTorch's streams and CUDA graphs, and Triton's compiler."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from inspect import signature
from threading import Lock
from typing import Any, ClassVar

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from deltaprop.backends import DeviceError
from deltaprop.backends.cuda.codegen.builder import POINTER_PARAMETERS
from deltaprop.backends.cuda.runtime.context import DeviceContext, DeviceStream

_MIN_CAPABILITY = 8, 0
_capture_lock = Lock()  # PyTorch allows one graph capture at a time in a process.


class CudaStream(DeviceStream):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call, unused-ignore]

    @contextmanager
    def activate(self) -> Iterator[None]:
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            yield

    def enqueue_work(self, work: Callable[[], object]) -> None:
        work()

    def wait_stream(self, other: "CudaStream") -> None:
        self._stream.wait_stream(other._stream)

    def synchronize(self) -> None:
        self._stream.synchronize()


class GpuContext(DeviceContext):
    kernel_globals: ClassVar[dict[str, Any]] = {
        "tl": tl, "libdevice": libdevice,
        "reduce_sum": tl.sum, "reduce_max": tl.max, "cumsum": tl.cumsum, "cast": tl.cast,
    }  # fmt: skip

    def __init__(self, index: int) -> None:
        _validate_gpu(index)
        device = torch.device("cuda", index)
        super().__init__(device, (CudaStream(device), CudaStream(device)))

    def jit_kernel(self, function: Any) -> Any:
        """By default Triton would recompile for each integer argument that is 1 or a multiple of 16."""
        integer_parameters = [name for name in signature(function).parameters if name not in POINTER_PARAMETERS]
        return triton.jit(function, do_not_specialize=integer_parameters)

    def capture_graph(self, launch_kernels: Callable[[], None]) -> Callable[[], None]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self.device)
        # In the default mode, an allocation in another thread would invalidate the capture.
        with _capture_lock, torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            launch_kernels()
        replay: Callable[[], None] = graph.replay
        return replay

    def get_free_bytes(self) -> int:
        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return int(torch.cuda.mem_get_info(self.device)[0] + cached_bytes)

    def empty_cache(self) -> None:
        with _capture_lock:  # It affects every GPU, and is not allowed during a capture.
            torch.cuda.empty_cache()

    def import_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        tensor = tensor.to(self.device)
        torch.cuda.current_stream(self.device).synchronize()
        return tensor


def _validate_gpu(index: int) -> None:
    if not torch.version.cuda:
        raise DeviceError(f"cuda:{index} needs a CUDA build of PyTorch, but {torch.__version__} has no CUDA support.")
    if not torch.cuda.is_available():
        raise DeviceError("PyTorch finds no NVIDIA GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use the CPU.")
    if index >= (count := torch.cuda.device_count()):
        raise DeviceError(f"cuda:{index} does not exist: expected a GPU index from 0 to {count - 1}.")
    if (capability := torch.cuda.get_device_capability(index)) < _MIN_CAPABILITY:
        raise DeviceError(f"cuda:{index} has compute capability {capability[0]}.{capability[1]}: expected 8.0 or more.")
