"""SciPy's sparse matrices, in the form that back ends read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from deltaprop.backends.ops import Array


@dataclass(frozen=True)
class SparseRows:
    """A CSR matrix. `starts` is its row pointer."""

    starts: Array
    indices: Array
    values: Array
    max_row_length: int

    @classmethod
    def from_scipy(cls, name: str, matrix: Any, dtype: np.dtype[Any], scaling: dict[str, Array]) -> Self:
        """Validate `matrix` and apply `scaling`. The entries are copied only if their types must change."""
        rows = matrix.tocsr()
        starts, lengths = np.ascontiguousarray(rows.indptr, np.int64), np.diff(rows.indptr)
        indices, values = rows.indices[: starts[-1]], rows.data[: starts[-1]]
        has_all_rows = len(lengths) == rows.shape[0] and starts[0] == 0 <= lengths.min()
        is_consistent = has_all_rows and len(indices) == len(values) == starts[-1]
        if not is_consistent or indices.min(initial=0) < 0 or indices.max(initial=0) >= rows.shape[1]:
            raise ValueError(f"{name} is a corrupt sparse matrix: its indices do not match its shape.")
        if values.dtype.kind not in "biuf":
            raise ValueError(f"{name} must hold real numbers, not {values.dtype}.")
        if scaling and scaling["input_shift"].any():
            raise ValueError(
                f"{name} is sparse, and the network's input_shift would densify it. Pass {name}.toarray()."
            )
        with np.errstate(over="ignore"):
            scaled = np.ascontiguousarray(values * scaling["input_factor"][indices] if scaling else values, dtype)
        if not np.isfinite(scaled).all():
            entry = int(np.argmin(np.isfinite(scaled)))
            row = int(np.searchsorted(starts, entry, side="right")) - 1
            raise create_non_finite_error(name, values[entry], row, indices[entry], dtype)
        return cls(starts, np.ascontiguousarray(indices, np.int32), scaled, int(lengths.max()))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Stack matrices whose entries start at offset 0."""
        starts = np.append(0, np.concatenate([np.diff(part.starts) for part in parts]).cumsum())
        indices, values = (np.concatenate([getattr(part, name) for part in parts]) for name in ("indices", "values"))
        return cls(starts, indices, values, max(part.max_row_length for part in parts))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, rows: slice | Array) -> Self:
        """Consecutive rows share their entries, and others get a copy."""
        if isinstance(rows, slice):
            start, stop, _ = rows.indices(len(self))
            return replace(self, starts=self.starts[start : stop + 1])
        lengths = self.starts[rows + 1] - self.starts[rows]
        starts = np.append(0, np.cumsum(lengths))
        entries = np.repeat(self.starts[rows] - starts[:-1], lengths) + np.arange(starts[-1])
        return replace(self, starts=starts, indices=self.indices[entries], values=self.values[entries])

    def get_capacity(self, rows: int) -> int:
        """Return an upper bound on a batch's entries. It is a power of two, so that similar data reuses a program."""
        return 1 << min(rows * self.max_row_length, len(self.values)).bit_length()

    def get_arrays(self, name: str) -> dict[str, Array]:
        return {f"{name}.starts": self.starts, f"{name}.indices": self.indices, f"{name}.values": self.values}


def create_non_finite_error(name: str, value: float, row: int, column: int, dtype: np.dtype[Any]) -> ValueError:
    position = f"in row {row}, column {column}"
    if np.isfinite(value):
        return ValueError(f"{name} has {value:g} {position}, which is too large for {dtype}. Scale the data.")
    return ValueError(f"{name} has {'NaN' if np.isnan(value) else 'infinity'} {position}. Impute it, or drop the row.")
