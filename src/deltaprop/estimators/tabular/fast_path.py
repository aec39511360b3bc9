"""Read the columns of a small frame that need no parsing: finite numbers, and categories spelled as in training.

On a few rows, the general reader's fixed cost for each column exceeds that of the networks. Any other column, and with
it every warning and error, is left to that reader.
"""

from typing import Any

import numpy as np
import pyarrow as pa

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.columns import Category, Number
from deltaprop.estimators.tabular.encoding import Encoding
from deltaprop.estimators.tabular.frames import Frame
from deltaprop.files.tables.cells import Cells
from deltaprop.files.tables.parsing import parse_categories

MAX_FAST_PATH_ROWS = 256

_NUMBER_TYPES = frozenset((float, int))


class FastPathReader:
    """Matches columns by name."""

    def __init__(self, encoding: Encoding) -> None:
        self._encoding, schema = encoding, encoding.schema
        self._levels = {c.name: self._map_exact_keys(c) for c in encoding.used if isinstance(c, Category)}
        self._number_names = {
            column.name
            for column in encoding.used
            if type(column) is Number and schema.columns[column.name].unit != "%" and not schema.missing
        }

    def read_values(self, frame: Frame) -> list[Array]:
        """Return the result of `Encoding.read_values` for the used columns of `frame`."""
        columns: list[Cells | Array] = []
        indices = [frame.find_index(column.name) for column in self._encoding.used]
        for column, index, cells in zip(self._encoding.used, indices, frame.get_raw_columns(indices), strict=True):
            name, values = column.name, None
            if name in self._number_names:
                values = _read_finite_numbers(cells)
            elif name in self._levels:
                values = _read_known_levels(cells, self._levels[name])
            columns.append(frame.read_column(index, name) if values is None else values)
        return self._encoding.read_values(columns)

    def _map_exact_keys(self, column: Category) -> dict[str, int]:
        """Return the level of each category that parsing leaves unchanged, other than the missing value."""
        schema, texts = self._encoding.schema, ["", *column.keys]
        cells = Frame({column.name: texts}, schema.missing).read_column(0, column.name)
        parsed, codes = parse_categories(cells, schema.columns[column.name])
        return {key: level for level, key in enumerate(column.keys) if key and parsed[codes[level + 1]] == key}


def _read_finite_numbers(column: Any) -> Array | None:
    if type(column) is list and _NUMBER_TYPES.issuperset(map(type, column)):
        column = np.array(column)
    if type(column) is not np.ndarray or column.ndim != 1 or column.dtype.kind not in "biuf":
        return None
    if column.dtype.kind == "f" and np.count_nonzero(np.isfinite(column)) < len(column):
        return None
    return column.astype(float, copy=False)


def _read_known_levels(column: Any, levels: dict[str, int]) -> Array | None:
    if isinstance(column, Cells):
        return None
    try:
        cells = pa.array(column).to_pylist() if hasattr(column, "__arrow_array__") else column
        return np.array([levels[cell] for cell in cells])
    except (KeyError, TypeError, pa.ArrowException):  # TypeError: the cell is not hashable.
        return None
