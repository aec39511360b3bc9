"""Pack the inputs, outputs and step descriptors of a range of steps into one stream's staging buffers."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch

from deltaprop.backends.cuda.codegen.layout import (
    NOISE_COUNTER,
    ROW_COUNT,
    ArrayField,
    CoefficientField,
    DeviceLayout,
    get_csr_names,
)
from deltaprop.backends.cuda.runtime.context import DeviceStream
from deltaprop.backends.cuda.runtime.device_cache import ModelCall
from deltaprop.backends.ops import CACHE_LINE_BYTES, Array, Steps

_INT64 = np.dtype(np.int64)

type _Fields = dict[Hashable, Any]
"""The values of descriptor fields: a scalar, or an array with an element for each step."""


def get_max_step_bytes(layout: DeviceLayout, calls: Sequence[ModelCall], model_count: int) -> int:
    """Return an upper bound on the staging memory of one step."""
    nbytes = model_count * len(layout.fields) * _INT64.itemsize
    index_bytes = _INT64.itemsize * (1 + len(layout.sparse_inputs))  # For each row: its index and its CSR row pointers.
    for call in calls:
        arrays = [call.arrays[store.array] for store in layout.stores]
        arrays += [call.get_host_array(name) for name in layout.dense_inputs if name not in call.device_inputs]
        nbytes += layout.max_rows * (sum(array[:1].nbytes for array in arrays) + index_bytes)
        nonzeros = sum(nnz for name, nnz in layout.sparse_inputs.items() if f"{name}.values" not in call.device_inputs)
        nbytes += nonzeros * (4 + layout.dtype.itemsize)
    return nbytes


class TransferBatch:
    """The staging buffers hold the outputs, then the streamed rows and the row indices, and last the descriptors."""

    def __init__(
        self, stream: DeviceStream, layout: DeviceLayout, calls: Sequence[ModelCall], model_count: int, steps: range
    ) -> None:
        arrays_per_call = 1 + len(layout.stores) + len(layout.dense_inputs) + 3 * len(layout.sparse_inputs)
        padding_bytes = 2 * CACHE_LINE_BYTES * (1 + len(calls) * arrays_per_call)
        stream.reserve_staging(len(steps) * get_max_step_bytes(layout, calls, model_count) + padding_bytes)
        self._stream, self._layout, self._host_bytes, self._offset = stream, layout, stream.host_buffer.numpy(), 0
        self._outputs: list[tuple[Array, Array]] = []
        all_starts = [np.asarray(call.steps.starts[steps.start : steps.stop + 1], np.int64) for call in calls]
        active_models = [(index, calls[index], starts) for index, starts in enumerate(all_starts) if len(starts) > 1]
        fields = {index: self._allocate_outputs(call, starts) for index, call, starts in active_models}
        self._outputs_end = self._offset
        for index, call, starts in active_models:
            fields[index] |= self._pack_inputs(call, starts) | _get_step_fields(call.steps, starts, steps.start)
        offset, shape = self._offset, (len(steps), model_count, len(layout.fields))
        descriptors, _ = self._allocate_array(shape, _INT64)
        descriptors[...] = 0
        for index, _, starts in active_models:
            for key, field_index in layout.fields.items():
                descriptors[: len(starts) - 1, index, field_index] = fields[index][key]
        self.descriptors = stream.device_buffer[offset : offset + descriptors.nbytes].view(torch.int64).view(shape)

    def upload_inputs(self) -> None:
        has_sparse_output = any(store.spans for store in self._layout.stores)
        stream, extent = self._stream, slice(0 if has_sparse_output else self._outputs_end, self._offset)
        stream.enqueue_copy(stream.device_buffer[extent], stream.host_buffer[extent], non_blocking=True)

    def download_outputs(self) -> None:
        stream, extent = self._stream, slice(self._outputs_end)
        stream.enqueue_copy(stream.host_buffer[extent], stream.device_buffer[extent], non_blocking=True)

    def unpack_outputs(self) -> None:
        self._stream.synchronize()
        for destination, staged in self._outputs:
            destination[...] = staged

    def _allocate_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, int]:
        """Return an array in the host buffer, and the corresponding address in the device buffer."""
        offset, nbytes = self._offset, math.prod(shape) * dtype.itemsize
        self._offset += nbytes + -nbytes % CACHE_LINE_BYTES
        staged = self._host_bytes[offset : offset + nbytes].view(dtype.newbyteorder("=")).reshape(shape)
        return staged, self._stream.device_buffer.data_ptr() + offset

    def _pack_rows(self, array: Array, rows: Array | slice = slice(None)) -> int:
        """Stage `array[rows]`, and return its device address."""
        row_count = len(array[rows] if isinstance(rows, slice) else rows)
        staged, address = self._allocate_array((row_count, *array.shape[1:]), array.dtype)
        if isinstance(rows, slice) or not (array.flags.c_contiguous and array.flags.aligned and array.dtype.isnative):
            staged[...] = array[rows]
        else:  # `take` avoids a temporary, but would first copy all of an array with any other layout.
            np.take(array, rows, axis=0, out=staged, mode="clip")
        return address

    def _pack_csr_rows(self, row_pointers: Array, *entry_arrays: Array, rows: Array | slice) -> list[int]:
        starts, ends = row_pointers[:-1][rows], row_pointers[1:][rows]
        packed_pointers = np.append(0, np.cumsum(ends - starts))
        entries = np.repeat(starts - packed_pointers[:-1], ends - starts) + np.arange(packed_pointers[-1])
        return [self._pack_rows(packed_pointers), *(self._pack_rows(array, entries) for array in entry_arrays)]

    def _allocate_outputs(self, call: ModelCall, starts: Array) -> _Fields:
        fields: _Fields = {}
        for store in self._layout.stores:
            destination = call.arrays[store.array][starts[0] : starts[-1]]
            staged, address = self._allocate_array(destination.shape, destination.dtype)
            if store.spans:  # A sparse store preserves the rest of each row.
                staged[...] = destination
            self._outputs.append((destination, staged))
            fields[ArrayField(store.array, "address")] = address + (starts[:-1] - starts[0]) * staged[:1].nbytes
            fields[ArrayField(store.array, "row_stride")] = staged.shape[-1] if store.spans else store.columns
        return fields

    def _pack_inputs(self, call: ModelCall, starts: Array) -> _Fields:
        """Streamed inputs are gathered on the host. Inputs in device memory are gathered through the row indices."""
        order, device_inputs, step_offsets = call.steps.order, call.device_inputs, starts[:-1] - starts[0]
        positions = slice(int(starts[0]), int(starts[-1]))
        rows = positions if order is None else np.asarray(order[positions], np.int64)
        index_addresses: Array | int = 0
        if device_inputs and not isinstance(rows, slice):
            index_addresses = self._pack_rows(rows) + _INT64.itemsize * step_offsets
        fields: _Fields = {}

        def set_fields(name: str, address: int, itemsize: int, row_stride: int = 1, column_stride: int = 1) -> None:
            first_rows = step_offsets if name not in device_inputs else starts[:-1] if order is None else 0
            fields[ArrayField(name, "address")] = address + first_rows * row_stride * itemsize
            fields[ArrayField(name, "row_indices")] = index_addresses if name in device_inputs else 0
            fields[ArrayField(name, "row_stride")] = row_stride
            fields[ArrayField(name, "column_stride")] = column_stride

        for name in self._layout.dense_inputs:
            if (tensor := device_inputs.get(name)) is not None:
                set_fields(name, tensor.data_ptr(), tensor.element_size(), *tensor.stride())
            else:
                array = call.get_host_array(name)
                set_fields(name, self._pack_rows(array, rows), array.itemsize, array.shape[1])
        for names in map(get_csr_names, self._layout.sparse_inputs):
            addresses = [device_inputs[name].data_ptr() for name in names if name in device_inputs]
            addresses = addresses or self._pack_csr_rows(*map(call.get_host_array, names), rows=rows)
            set_fields(names[0], addresses[0], _INT64.itemsize)
            fields[ArrayField(names[1], "address")], fields[ArrayField(names[2], "address")] = addresses[1:]
        return fields


def _get_step_fields(steps: Steps, starts: Array, first_step: int) -> _Fields:
    fields: _Fields = {ROW_COUNT: np.diff(starts), NOISE_COUNTER: steps.rng_offset + starts[:-1]}
    if steps.coefficients is not None:
        table = np.array(steps.coefficients[first_step : first_step + len(starts) - 1], np.float64).view(np.int64)
        fields |= {CoefficientField(column): bits for column, bits in enumerate(table.T)}
    return fields
