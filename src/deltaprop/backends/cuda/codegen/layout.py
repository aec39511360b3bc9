"""The layout of device memory.

Each model has a *workspace*, with its persistent arrays (parameters and optimiser state) and a step's intermediates.
For each step it has a *descriptor* of 64-bit fields, with every value that differs between steps. So kernel arguments
never change, and a CUDA graph can replay the launches.
"""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from deltaprop.backends.ir.operations import BuiltinCall, Gather, Map, Operation, Storage, Store, resolve_max_size
from deltaprop.backends.ops import CACHE_LINE_BYTES, Region

ROW_COUNT, NOISE_COUNTER = "row_count", "noise_counter"
"""Descriptor fields. A step with zero rows is a no-op."""

NON_FINITE_FLAG = Storage(1, 4, "bytes")
"""The first bytes of a workspace. The gather kernel sets them if it reads NaN or infinity."""


class ArrayField(NamedTuple):
    """A descriptor field for an input or output array. If `row_indices` is null, the step's rows are consecutive."""

    array: str
    attribute: Literal["address", "row_indices", "row_stride", "column_stride"]


class CoefficientField(NamedTuple):
    """A descriptor field that holds the bits of a float64."""

    column: int


def is_csr_input(storage: Storage) -> bool:
    """Return whether `storage` is an array of a CSR input, which is stored outside the workspace."""
    return storage.source == "array" and not storage.stride


def get_csr_names(name: str) -> list[str]:
    return [f"{name}.starts", f"{name}.indices", f"{name}.values"]


class DeviceLayout:
    """Intermediates and descriptor fields are allocated on first use by a kernel. Allocation is in cache lines."""

    def __init__(self, operations: Sequence[Operation], dtype: np.dtype[Any], max_rows: int) -> None:
        self.dtype, self.max_rows, self.elements_per_line = dtype, max_rows, CACHE_LINE_BYTES // dtype.itemsize
        self.constants: list[float] = []
        self.fields: dict[Hashable, int] = {ROW_COUNT: 0, NOISE_COUNTER: 1}
        self.dense_inputs = [operation.array for operation in operations if isinstance(operation, Gather)]
        self.sparse_inputs = dict(_find_sparse_inputs(operations))
        self.stores = [operation for operation in operations if isinstance(operation, Store)]
        self.modified_arrays = {result.array for op in operations for result in op.results if result.source == "array"}
        self.workspace_lines = 0
        self._line_offsets = {NON_FINITE_FLAG: self._allocate_bytes(1)}
        sizes = dict(sorted(self._find_persistent_extents(operations)))  # Keeps the largest extent of each array.
        self.persistent_buffers = {name: (CACHE_LINE_BYTES * self._allocate_bytes(n), n) for name, n in sizes.items()}
        """The offset and size of each persistent array, in bytes."""

    def get_field_index(self, key: Hashable) -> int:
        return self.fields.setdefault(key, len(self.fields))

    def get_row_stride(self, storage: Storage) -> int:
        """In elements."""
        return storage.stride or Region.create_padded(0, 1, storage.columns, self.dtype).stride

    def get_line_offset(self, storage: Storage) -> int:
        if storage.source == "array":
            return (
                self.persistent_buffers[storage.array][0] // CACHE_LINE_BYTES + storage.offset // self.elements_per_line
            )
        if storage not in self._line_offsets:
            is_raw = storage.source == "bytes"
            row_bytes = storage.columns if is_raw else self.get_row_stride(storage) * self.dtype.itemsize
            self._line_offsets[storage] = self._allocate_bytes(
                resolve_max_size(storage.rows, self.max_rows) * row_bytes
            )
        return self._line_offsets[storage]

    def _allocate_bytes(self, nbytes: int) -> int:
        line_offset = self.workspace_lines
        self.workspace_lines += -(-nbytes // CACHE_LINE_BYTES)
        return line_offset

    def _find_persistent_extents(self, operations: Sequence[Operation]) -> Iterator[tuple[str, int]]:
        for operation in operations:
            for storage in (*operation.reads, *operation.results):
                if storage.source == "array" and not is_csr_input(storage):
                    yield storage.array, (storage.offset + storage.rows * storage.stride) * self.dtype.itemsize
            if isinstance(operation, Gather):
                yield from ((name, 8 * operation.columns) for name in operation.scaling or ())


def _find_sparse_inputs(operations: Sequence[Operation]) -> Iterator[tuple[str, int]]:
    """Yield the name of each CSR input, and its maximum number of nonzeros in a step."""
    for operation in operations:
        left = operation.matmul_operands[0] if isinstance(operation, Map) and operation.matmul_operands else None
        if left and left.pattern and is_csr_input(left.storage):
            yield left.storage.array.removesuffix(".values"), left.pattern.max_nonzeros
        elif (
            isinstance(operation, BuiltinCall)
            and operation.kernel == "transpose"
            and is_csr_input(operation.operands[2])
        ):
            yield operation.operands[2].array.removesuffix(".values"), operation.results[2].rows
