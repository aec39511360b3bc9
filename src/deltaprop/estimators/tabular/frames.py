"""The columns of a data frame, an array, a dictionary of columns, a list of records or a file's `Table`."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import narwhals as nw
import numpy as np
import pyarrow as pa
from scipy.sparse import csc_array, csr_array, issparse
from sklearn.utils import check_array

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.sparse import (
    MAX_NARROW_COLUMNS,
    SPARSE_COLUMN_NAME,
    SparseCells,
    select_dense_columns,
)
from deltaprop.files.tables.cells import Cells, Source, Table
from deltaprop.files.tables.conversion import convert_array, convert_arrow, convert_objects
from deltaprop.files.tables.names import find_name
from deltaprop.files.tables.options import ReadOptions

_MAX_CONVERTED_RATIO = 8  # Of all columns to the requested ones.

type _OpenTable = tuple[Sequence[Any], int, Callable[[Any], Any]]
"""The column labels, the row count, and a function from a label to its column."""


class Frame:
    """A column is converted only when it is requested. Those of an array are named x0, x1 and so on."""

    def __init__(self, X: Any, missing_tokens: Sequence[str] = ()) -> None:
        self._source = Source(options=ReadOptions(missing=missing_tokens, interface="estimator"))
        self.schema = X.schema if isinstance(X, Table) else None
        self._X = X = _convert_sparse(X) if issparse(X) else X
        self._labels, self.row_count, self._get_column = _open_table(X)
        self.is_array = isinstance(self._labels, range)
        self.has_names = any(isinstance(label, str) for label in self._labels)
        self.names = [label if isinstance(label, str) else f"x{label}" for label in self._labels]
        self._indices = {name: index for index, name in enumerate(self.names)}
        if len(self._indices) < len(self.names):
            name = Counter(self.names).most_common(1)[0][0]
            raise ValueError(f"X has more than one column called {name!r}. Rename or drop one.")
        if not self.row_count or not self.names:
            raise ValueError(f"X has no {'columns' if self.row_count else 'rows'}.")

    def find_index(self, name: str, error_prefix: str = "X has no column") -> int:
        return self._indices[find_name(str(name), self._indices, error_prefix)]

    def get_raw_columns(self, indices: Sequence[int]) -> list[Any]:
        """For a few rows: pandas converts a whole frame to lists in less time than it takes to create two Series."""
        if nw.dependencies.is_pandas_dataframe(self._X) and len(self.names) <= _MAX_CONVERTED_RATIO * len(indices):
            return list(self._X.to_numpy(object).T.take(indices, axis=0).tolist())
        return [self._get_column(self._labels[index]) for index in indices]

    def read_column(self, index: int, name: str) -> Cells:
        return _convert_column(name, self._get_column(self._labels[index]), self._source)

    def read_sparse(self) -> SparseCells:
        """Return all columns as one."""
        matrix = csr_array(self._X if issparse(self._X) else _convert_sparse(self._X))
        return SparseCells(SPARSE_COLUMN_NAME, matrix, self._source)

    @property
    def is_wide_sparse(self) -> bool:
        return issparse(self._X) and len(self.names) > MAX_NARROW_COLUMNS

    def read_table(self) -> Table:
        if self.is_wide_sparse:
            dense = [self.read_column(index, self.names[index]) for index in select_dense_columns(self._X)]
            return Table({cells.name: cells for cells in (*dense, self.read_sparse())})
        return Table({name: self.read_column(index, name) for index, name in enumerate(self.names)}, self.schema)


def read_vector(name: str, values: Any, row_count: int) -> Cells:
    """Convert the argument `name`, which has a value for each row."""
    if not isinstance(values, Cells) and not nw.dependencies.is_into_series(values):
        values = to_array(values)
        if values.ndim != 1:
            raise ValueError(f"{name} must have one value for each row, but its shape is {values.shape}.")
    if len(values) != row_count:
        raise ValueError(f"{name} has {len(values)} values, but X has {row_count} rows.")
    return _convert_column(name, values, Source())


def to_array(values: Any) -> Array:
    """Like `np.asarray`, but a list that mixes text with numbers keeps their types, and masked cells are `None`."""
    if isinstance(values, np.ma.MaskedArray):
        return np.array(values.tolist(), object)
    array = np.asarray(values)
    return np.array(values, object) if array.dtype.kind == "U" and isinstance(values, list | tuple) else array


def _convert_sparse(X: Any) -> csc_array:
    matrix = csc_array(check_array(X, "csc", dtype=float, copy=True, ensure_all_finite="allow-nan", input_name="X"))
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    return matrix


def _open_table(X: Any) -> _OpenTable:
    if isinstance(X, Table):
        return list(X.columns), len(X), X.columns.__getitem__
    if nw.dependencies.is_pandas_dataframe(X):
        return X.columns.tolist(), len(X), X.__getitem__
    if nw.dependencies.is_polars_dataframe(X):
        return X.columns, len(X), X.get_column
    if isinstance(X, pa.Table | pa.RecordBatch):
        return X.column_names, len(X), X.column
    if isinstance(X, np.ndarray) and X.dtype.names and X.ndim == 1:
        return X.dtype.names, len(X), X.__getitem__
    if issparse(X):
        return range(X.shape[1]), X.shape[0], lambda index: X[:, [index]].toarray()[:, 0]
    if isinstance(X, Mapping):
        return _open_mapping(X)
    if isinstance(X, list | tuple) and X and all(isinstance(record, Mapping) for record in X):
        labels = list(dict.fromkeys(label for record in X for label in record))
        return labels, len(X), lambda label: [record.get(label) for record in X]
    if isinstance(frame := nw.from_native(X, pass_through=True), nw.DataFrame | nw.LazyFrame):
        return _open_table((frame.collect() if isinstance(frame, nw.LazyFrame) else frame).to_arrow())
    X = to_array(X)
    if X.ndim < 2:  # scikit-learn's error would print the data.
        raise ValueError(
            "X must be a data frame, a dictionary of columns, a list of records or a 2D array, but has shape "
            f"{X.shape}. Reshape your data to (rows, columns)."
        )
    array = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
    return range(array.shape[1]), len(array), array.T.__getitem__


def _open_mapping(X: Mapping[Any, Any]) -> _OpenTable:
    if X and all(isinstance(column, Mapping) for column in X.values()):  # As from pandas' `to_dict()`.
        keys = list(dict.fromkeys(key for column in X.values() for key in column))
        return list(X), len(keys), lambda label: list(map(X[label].get, keys))
    columns = {label: column if np.ndim(column) else [column] for label, column in X.items()}
    if len(lengths := set(map(len, columns.values()))) > 1:
        raise ValueError(f"The columns of X have different lengths, from {min(lengths)} to {max(lengths)}.")
    return list(columns), max(lengths, default=0), columns.__getitem__


def _convert_column(name: str, column: Any, source: Source) -> Cells:
    if isinstance(column, Cells):
        return column if column.name == name else replace(column, name=name)
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return convert_arrow(name, column, source)
    if isinstance(getattr(column, "dtype", None), np.dtype):
        return convert_array(name, column.to_numpy() if hasattr(column, "to_numpy") else to_array(column), source)
    with suppress(pa.ArrowException, TypeError):
        if nw.dependencies.is_polars_series(column):
            if not column.dtype.is_object():
                return convert_arrow(name, column.to_arrow(), source)
        elif hasattr(column, "dtype"):  # A pandas extension array, or a Series of one.
            array = pa.array(getattr(column, "array", column))
            if not isinstance(array, pa.ExtensionArray):
                return convert_arrow(name, array, source)
    return convert_objects(name, list(column), source)
