"""Decide which input arrays are cached in device memory. The others are streamed from the host."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from deltaprop.backends.cuda.codegen.layout import DeviceLayout, get_csr_names
from deltaprop.backends.cuda.runtime.context import DeviceContext
from deltaprop.backends.device import DeviceCachedArray
from deltaprop.backends.ops import Array, Steps, get_address

_MAX_FREE_MEMORY_FRACTION = 0.5


@dataclass
class ModelCall:
    """The arguments of one model's `Program.run`, and those of its inputs that are in device memory."""

    arrays: Mapping[str, Any]
    steps: Steps
    device_inputs: dict[str, torch.Tensor] = field(default_factory=dict)

    def get_host_array(self, name: str) -> Array:
        array = self.arrays[name]
        return array.array if isinstance(array, DeviceCachedArray) else array


def cache_inputs_on_device(context: DeviceContext, layout: DeviceLayout, calls: Sequence[ModelCall]) -> None:
    """Upload each cacheable input that fits, once streaming it would have transferred as many rows.

    Models that read the same host memory in these calls use one copy. A copy from an earlier call is never reused for
    another model, because the array may have been modified before that model's fit began.
    """
    uploads: dict[object, torch.Tensor] = {}
    for call in calls:
        for names in [*([name] for name in layout.dense_inputs), *map(get_csr_names, layout.sparse_inputs)]:
            arrays = [call.arrays[name] for name in names]
            if not all(isinstance(array, DeviceCachedArray) for array in arrays):
                continue
            row_count = len(arrays[0].array) - (len(arrays) > 1)  # CSR has one more row pointer than rows.
            arrays[0].rows_read += int(call.steps.starts[-1] - call.steps.starts[0])
            if context not in arrays[-1].device_copies and arrays[0].rows_read >= row_count:
                _upload_inputs(context, arrays, uploads)
            if context in arrays[-1].device_copies:
                call.device_inputs.update(zip(names, (array.device_copies[context] for array in arrays), strict=True))


def _upload_inputs(context: DeviceContext, inputs: Sequence[DeviceCachedArray], uploads: dict[object, Any]) -> None:
    keys = [(get_address(x.array), x.array.shape, x.array.strides, x.array.dtype) for x in inputs]
    missing = {key: x.array for key, x in zip(keys, inputs, strict=True) if key not in uploads}
    if sum(array.nbytes for array in missing.values()) <= _MAX_FREE_MEMORY_FRACTION * context.get_free_bytes():
        uploads.update({key: context.upload_array(array) for key, array in missing.items()})
        for key, x in zip(keys, inputs, strict=True):
            x.device_copies[context] = uploads[key]
