"""The memory layout of a step's intermediate matrices."""

from typing import Any

import numpy as np

from deltaprop.backends.cpu.codegen.abi import MatrixPointer
from deltaprop.backends.cpu.kernels.microkernels import MASK_BITS
from deltaprop.backends.cpu.runtime.relocation import Relocation
from deltaprop.backends.ir.operations import Storage, resolve_max_size
from deltaprop.backends.ops import Array, Region, allocate_aligned_zeros

WORKSPACE = ""  # The array name of intermediate matrices.


class WorkspaceLayout:
    """A bump allocator for one flat array. Each matrix is assigned a region on first use."""

    def __init__(self, dtype: np.dtype[Any], max_rows: int) -> None:
        self._dtype, self._max_rows, self._end = dtype, max_rows, 0
        self._regions: dict[Storage, Region] = {}

    def locate_matrix(self, storage: Storage) -> MatrixPointer:
        if storage.source == "coefficient":
            return MatrixPointer(storage.offset * self._dtype.itemsize, 0)
        if storage.source == "noise":
            return MatrixPointer(storage.offset, 0)
        address, row_bytes = self.locate_rows(storage, 0, 1)
        return MatrixPointer(address, 0 if storage.rows == 1 or storage.source == "ones" else row_bytes)

    def locate_rows(self, storage: Storage, row_start: int, row_count: int) -> tuple[Relocation, int]:
        """Return the address and the byte count of a range of rows, including padding."""
        region, itemsize = self._get_region(storage), self._dtype.itemsize
        offset = region.offset + row_start * region.stride
        return Relocation(storage.array, offset * itemsize), row_count * region.stride * itemsize

    def allocate_array(self) -> Array:
        flat = allocate_aligned_zeros(
            self._end + MASK_BITS, self._dtype
        )  # Kernels read up to MASK_BITS elements past a row.
        for storage, region in self._regions.items():
            if storage.source == "ones":
                region.view_matrix(flat)[:] = 1
            elif storage.source == "column_indices":
                region.view_matrix(flat)[:] = np.arange(region.columns)
            elif storage.source == "identities":
                region.view_matrix(flat)[np.arange(region.rows), np.arange(region.rows) % region.columns] = 1
        return flat

    def _get_region(self, storage: Storage) -> Region:
        if storage.source == "array":
            return Region(storage.offset, storage.rows, storage.columns, storage.stride)
        if storage not in self._regions:
            rows = 1 if storage.source == "ones" else resolve_max_size(storage.rows, self._max_rows)
            shape = (1, -(-rows * storage.columns // self._dtype.itemsize)) if storage.source == "bytes" else None
            self._regions[storage] = Region.create_padded(self._end, *shape or (rows, storage.columns), self._dtype)
            self._end = self._regions[storage].end
        return self._regions[storage]
