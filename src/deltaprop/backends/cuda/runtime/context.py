"""The state and the interface that a GPU and Triton's interpreter have in common."""

import linecache
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from hashlib import sha256
from threading import Lock
from typing import Any, ClassVar

import numpy as np
import torch

from deltaprop.backends.ops import Array

_CUDA_ERROR_MEMORY_ALLOCATION = 2
_UPLOAD_CHUNK_BYTES = 1 << 26  # Bounds the temporary host copy of a non-contiguous array.


class DeviceStream(ABC):
    """An asynchronous work queue, with a staging buffer in pinned host memory and another in device memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.host_buffer = self.device_buffer = torch.empty(0, dtype=torch.uint8, device="cpu")

    def reserve_staging(self, nbytes: int) -> None:
        """Grow both staging buffers. The stream must be active and idle."""
        if nbytes > len(self.device_buffer):
            is_pinned = self._device.type == "cuda"
            self.host_buffer = torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=is_pinned)
            self.device_buffer = torch.empty(nbytes, dtype=torch.uint8, device=self._device)

    def enqueue_copy(self, destination: torch.Tensor, source: torch.Tensor, *, non_blocking: bool = False) -> None:
        self.enqueue_work(lambda: destination.copy_(source, non_blocking=non_blocking))

    @abstractmethod
    def activate(self) -> AbstractContextManager[Any]:
        """Make this the current stream of PyTorch and Triton."""

    @abstractmethod
    def enqueue_work(self, work: Callable[[], object]) -> None:
        """Enqueue the copies or kernel launches that `work` issues. The stream must be active."""

    @abstractmethod
    def wait_stream(self, other: Any) -> None:
        """Make later work on this stream wait for the work that `other` has enqueued so far."""

    @abstractmethod
    def synchronize(self) -> None: ...


class DeviceContext(ABC):
    """The streams, kernels and cached executors of one GPU. The streams are idle outside `run_exclusive`."""

    kernel_globals: ClassVar[dict[str, Any]]

    def __init__(self, device: torch.device, streams: tuple[DeviceStream, DeviceStream]) -> None:
        self.device, self.streams, self._lock = device, streams, Lock()
        self.executors: OrderedDict[Hashable, Any] = OrderedDict()  # In LRU order.
        self._kernels: dict[str, Any] = {}

    def run_exclusive[Result](self, work: Callable[[], Result], memory_hint: str = "") -> Result:
        """Call `work` under the lock with the first stream active, then synchronise both streams.

        If it runs out of device memory, free the cached executors and retry once. So `work` must not modify its
        caller's state before its last allocation.
        """
        # A tensor allocated in inference mode could not be modified outside that mode.
        with self._lock, torch.inference_mode(False), self.streams[0].activate():
            for _ in range(2):
                try:
                    return work()
                except torch.OutOfMemoryError:
                    pass
                except torch.AcceleratorError as error:  # Graph instantiation bypasses PyTorch's allocator.
                    if error.error_code != _CUDA_ERROR_MEMORY_ALLOCATION:
                        raise
                finally:
                    for stream in self.streams:
                        stream.synchronize()
                self.executors.clear()  # Outside `except`, where the traceback would keep an executor alive.
                self.empty_cache()
        free_gigabytes = self.get_free_bytes() / 1e9
        raise MemoryError(f"{self.device} is out of memory, with {free_gigabytes:.3g} GB free. {memory_hint}".strip())

    def upload_array(self, array: Array) -> torch.Tensor:
        """Return a contiguous device copy of an array with any strides and byte order."""
        tensor = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device=self.device)
        chunk_rows = _UPLOAD_CHUNK_BYTES // (array[:1].nbytes or 1) or 1
        for start in range(0, len(array), chunk_rows):
            rows = slice(start, start + chunk_rows)
            tensor[rows].view(-1).view(torch.uint8).copy_(as_byte_tensor(array[rows]))
        return tensor

    def load_kernel(self, source: str) -> Any:
        """Triton reads a function's source through `inspect`, so it is registered in `linecache`."""
        if source not in self._kernels:
            path = f"<deltaprop kernel {sha256(source.encode()).hexdigest()[:16]}>"
            linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
            namespace = {**self.kernel_globals, "__name__": __name__}
            exec(compile(source, path, "exec"), namespace)
            self._kernels[source] = self.jit_kernel(namespace["kernel"])
        return self._kernels[source]

    @abstractmethod
    def jit_kernel(self, function: Any) -> Any:
        """Return a kernel that is launched as `kernel[grid](*arguments)`."""

    @abstractmethod
    def capture_graph(self, launch_kernels: Callable[[], None]) -> Callable[[], None]:
        """Return a function that replays the launches. Each kernel must have been launched before."""

    @abstractmethod
    def get_free_bytes(self) -> int: ...

    @abstractmethod
    def empty_cache(self) -> None:
        """Return the unused blocks of PyTorch's caching allocator to the driver."""

    @abstractmethod
    def import_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        """Move a user's tensor to this device, and synchronise the calling thread's stream, which may be writing it."""


def as_byte_tensor(array: Array) -> torch.Tensor:
    """Return the bytes of `array`: a view if it is contiguous, writable and in native byte order, or else a copy."""
    native = np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
    return torch.from_numpy(native.reshape(-1).view(np.uint8))
