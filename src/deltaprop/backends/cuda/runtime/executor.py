"""The device memory of a batch of models, and the CUDA graphs that run their steps."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from deltaprop.backends.cuda.codegen.fusion import KernelLaunch
from deltaprop.backends.cuda.codegen.layout import DeviceLayout
from deltaprop.backends.cuda.runtime.context import DeviceContext, DeviceStream, as_byte_tensor
from deltaprop.backends.device import Buffer
from deltaprop.backends.ops import CACHE_LINE_BYTES

_STEPS_PER_GRAPH = 64, 16, 4, 1


class DeviceBuffer:
    """A flat array in device memory. It has no array interface, so that no download is implicit."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.size, self.nbytes = tensor, tensor.numel(), tensor.nbytes
        self.dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))


class GraphExecutor:
    """Owns a workspace for each model. All methods but `replay_steps` need the context's first stream to be active.

    A graph has fixed addresses. So persistent arrays are copied into the workspace before a call's steps and out after
    them, and step descriptors are copied into a static buffer before each replay.
    """

    def __init__(
        self, context: DeviceContext, layout: DeviceLayout, launches: Sequence[KernelLaunch], model_count: int
    ) -> None:
        self._context, self._stream, self._layout, self.model_count = context, context.streams[0], layout, model_count
        allocate = partial(torch.zeros, device=context.device)
        self._workspaces = allocate((model_count, CACHE_LINE_BYTES * layout.workspace_lines), dtype=torch.uint8)
        self._descriptors = allocate((_STEPS_PER_GRAPH[0], model_count, len(layout.fields)), dtype=torch.int64)
        self.nbytes = self._workspaces.nbytes
        constants = context.upload_array(np.array([*layout.constants, 0], layout.dtype))
        kernels = [(context.load_kernel(launch.source), launch) for launch in launches]
        # Not a bound method: a reference cycle would retain device memory until the next garbage collection.
        self._launch_steps = partial(_launch_steps, kernels, self._workspaces, self._descriptors, constants)
        self._graphs: dict[int, Callable[[], None]] = {}
        # Warm-up with zero rows, because a kernel cannot be compiled or loaded during a capture.
        self._stream.enqueue_work(partial(self._launch_steps, 1))
        self._stream.synchronize()

    def load_state(self, model_index: int, arrays: Mapping[str, Buffer]) -> None:
        """Clear the non-finite flag, and copy in the persistent arrays from the device or from the host."""
        workspace = self._workspaces[model_index]
        workspace[:CACHE_LINE_BYTES].zero_()
        for name, (offset, nbytes) in self._layout.persistent_buffers.items():
            array = arrays[name]
            source = array.tensor.view(torch.uint8) if isinstance(array, DeviceBuffer) else as_byte_tensor(array)
            self._stream.enqueue_copy(workspace[offset : offset + nbytes], source[:nbytes])

    def store_state(self, model_index: int, arrays: Mapping[str, Buffer]) -> None:
        """Copy out the persistent arrays that the steps modify."""
        for name in self._layout.modified_arrays:
            array, (offset, nbytes) = arrays[name], self._layout.persistent_buffers[name]
            destination = (array.tensor if isinstance(array, DeviceBuffer) else torch.from_numpy(array)).view(
                torch.uint8
            )
            self._stream.enqueue_copy(destination[:nbytes], self._workspaces[model_index, offset : offset + nbytes])

    def read_non_finite_flags(self) -> list[bool]:
        return [bool(flag) for flag in self._workspaces[:, 0].tolist()]

    def replay_steps(self, stream: DeviceStream, descriptors: torch.Tensor) -> None:
        """Enqueue the steps of `descriptors`, a device tensor of shape (steps, models, fields)."""
        for step_count in _STEPS_PER_GRAPH:
            while len(descriptors) >= step_count:
                if step_count not in self._graphs:
                    self._graphs[step_count] = self._context.capture_graph(partial(self._launch_steps, step_count))
                stream.enqueue_copy(self._descriptors[:step_count], descriptors[:step_count])
                stream.enqueue_work(self._graphs[step_count])
                descriptors = descriptors[step_count:]


def _launch_steps(
    kernels: Sequence[tuple[Any, KernelLaunch]],
    workspaces: torch.Tensor,
    descriptors: torch.Tensor,
    constants: torch.Tensor,
    step_count: int,
) -> None:
    strides = workspaces.shape[1] // CACHE_LINE_BYTES, descriptors.shape[2]
    for step in range(step_count):
        for kernel, (_, grid_size, num_warps, arguments) in kernels:
            # The default for FMA contraction depends on Triton's version.
            kernel[grid_size, len(workspaces)](
                workspaces, descriptors, constants, step, *strides, *arguments,
                num_warps=num_warps, enable_fp_fusion=False,
            )  # fmt: skip
