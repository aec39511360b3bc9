"""Select and replace columns, for layers that transform only some of their inputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from deltaprop.backends.ops import ColumnRange, Matrix, Ops
from deltaprop.layers.base import Layer
from deltaprop.validation import validate_integer


def join_ranges(ops: Ops, ranges: Iterable[ColumnRange]) -> Matrix:
    """Concatenate `ranges`. Adjacent columns of one matrix are copied together."""
    merged: list[ColumnRange] = []
    for matrix, start, stop in ranges:
        is_adjacent = bool(merged) and merged[-1][0] is matrix and merged[-1][2] == start
        merged.append((matrix, merged.pop()[1] if is_adjacent else start, stop))
    return ops.concatenate_columns(*merged)


def select_columns(ops: Ops, matrix: Matrix, columns: Iterable[int]) -> Matrix:
    """Return matrix[:, columns]."""
    return join_ranges(ops, ((matrix, column, column + 1) for column in columns))


def replace_columns(ops: Ops, matrix: Matrix, column_count: int, replacements: Mapping[int, ColumnRange]) -> Matrix:
    """Return a copy of `matrix` in which each column in `replacements` is replaced by its range."""
    return join_ranges(ops, (replacements.get(column, (matrix, column, column + 1)) for column in range(column_count)))


def validate_integers(name: str, values: Any, minimum: int) -> tuple[int, ...]:
    """Return a non-empty sequence of integers >= `minimum` as a tuple."""
    if not isinstance(values, Sequence | np.ndarray) or np.ndim(values) != 1 or not len(values):
        raise ValueError(f"{name}={values!r} is invalid: expected a non-empty sequence of integers >= {minimum}.")
    return tuple(validate_integer(f"{name}[{index}]", value, minimum) for index, value in enumerate(values))


def validate_columns(columns: Any) -> tuple[int, ...]:
    """Return a sequence of distinct column indices as a tuple."""
    indices = validate_integers("columns", columns, 0)
    if len(set(indices)) < len(indices):
        raise ValueError(f"columns={indices} is invalid: expected distinct column indices.")
    return indices


def validate_input_size(layer: Layer, columns: Sequence[int]) -> None:
    """Raise `ValueError` unless the inputs of the built `layer` have all of `columns`."""
    if max(columns) >= layer.input_size:
        raise ValueError(f"{layer.qualified_name} reads column {max(columns)}, but has only {layer.input_size} inputs.")
