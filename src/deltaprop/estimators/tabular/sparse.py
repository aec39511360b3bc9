"""Read a sparse X. A narrow one is an ordinary table. Of a wide one, only the densest columns are stored densely."""

from dataclasses import replace
from typing import Self

import numpy as np
from scipy.sparse import csc_array

from deltaprop.backends.ops import Array
from deltaprop.files.tables.cells import Cells

SPARSE_COLUMN_NAME = "sparse"
"""That of the column that holds the whole of a wide matrix."""

MAX_NARROW_COLUMNS = 256
_MAX_DENSE_COLUMNS, _MIN_DENSITY = 64, 0.1


class SparseCells(Cells):
    """`values` is a `csr_array` of floats."""

    def __len__(self) -> int:
        return int(self.values.shape[0])

    @property
    def dtype_kind(self) -> str:
        return "f"

    def take_rows(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows])


def select_dense_columns(matrix: csc_array) -> list[int]:
    """Return the indices of the columns of a wide matrix that are also ordinary numbers. There is at least one."""
    counts = np.diff(matrix.indptr)
    count = np.clip(np.count_nonzero(counts >= _MIN_DENSITY * matrix.shape[0]), 1, _MAX_DENSE_COLUMNS)
    return sorted(np.argsort(-counts, kind="stable")[:count].tolist())
