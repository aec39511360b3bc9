"""Run the same kernels and host code without a GPU, in Triton's interpreter. It is slow, and meant for tests."""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar

import numpy as np
import torch
import triton.language as tl
from scipy.special import erf
from triton.runtime.interpreter import InterpretedFunction, TensorHandle, interpreter_builder

from deltaprop.backends.cuda.runtime.context import DeviceContext, DeviceStream
from deltaprop.backends.ops import Array

_SIMULATED_FREE_BYTES = 1 << 32
_LIBDEVICE = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")}
_LIBDEVICE |= {"erf": erf, "div_rn": np.divide, "sqrt_rn": np.sqrt}


def _call_numpy(function: Callable[..., Array], *tensors: Any) -> Any:
    tensors = tl.broadcast(*tensors) if len(tensors) > 1 else tensors
    result = function(*(tensor.handle.data for tensor in tensors))
    return tl.tensor(TensorHandle(result, tensors[0].dtype), tensors[0].type)


def _round_to_bfloat16(x: Array) -> Array:
    return np.asarray(torch.tensor(x).bfloat16().float().numpy())


class DeferredStream(DeviceStream):
    """Defers work until a synchronisation, so that a missing one gives a wrong result in the interpreter too."""

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._queue: deque[Callable[[], object]] = deque()
        self._completed_count = 0

    def activate(self) -> AbstractContextManager[None]:
        return nullcontext()

    def enqueue_work(self, work: Callable[[], object]) -> None:
        self._queue.append(work)

    def wait_stream(self, other: "DeferredStream") -> None:
        self.enqueue_work(partial(other._run_until, other._completed_count + len(other._queue)))

    def synchronize(self) -> None:
        self._run_until(self._completed_count + len(self._queue))

    def _run_until(self, completed_count: int) -> None:
        while self._completed_count < completed_count:
            self._completed_count += 1
            with np.errstate(all="ignore"):
                self._queue.popleft()()


class InterpreterContext(DeviceContext):
    """NumPy emulates libdevice, which the interpreter lacks, and bfloat16, which it computes incorrectly.

    TF32 is computed as float32.
    """

    kernel_globals: ClassVar[dict[str, Any]] = {
        "tl": tl,
        "core": tl.core,  # The interpreter patches only the modules listed here, and the next three call this one.
        "reduce_sum": tl.sum.fn,
        "reduce_max": tl.max.fn,
        "cumsum": tl.cumsum.fn,
        "libdevice": SimpleNamespace(**{name: partial(_call_numpy, function) for name, function in _LIBDEVICE.items()}),
        "cast": lambda tensor, dtype: _call_numpy(_round_to_bfloat16, tensor.to(tl.float32)),
    }

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"), (DeferredStream(), DeferredStream()))
        # Overflow checks take a third of the interpreter's time, and only a debug build reports them.
        interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)

    def jit_kernel(self, function: Any) -> Any:
        return InterpretedFunction(function)

    def capture_graph(self, launch_kernels: Callable[[], None]) -> Callable[[], None]:
        return launch_kernels

    def get_free_bytes(self) -> int:
        return _SIMULATED_FREE_BYTES

    def empty_cache(self) -> None:
        pass

    def import_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()
