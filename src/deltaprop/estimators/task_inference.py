"""Decide from a target's values whether the task is classification or regression."""

from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

TaskName = Literal["classification", "regression"]

_MAX_NUMERIC_CLASSES, _MIN_MEAN_ROWS_PER_CLASS, _MAX_CLASSES_WITHOUT_REPEATS = 20, 5, 100
_MIN_DISTINCT_COUNTS, _MAX_EXTRAPOLATED_FREQUENCY = 4, 6


def infer_task(labels: NDArray[Any]) -> TaskName:
    """Strings and one-hot rows are classes, and so are integers unless they are distributed like prices or counts."""
    if labels.dtype.kind == "U" or is_one_hot(labels):
        return "classification"
    if labels.ndim > 1 or not are_integers(labels):
        return "regression"
    values, frequencies = np.unique(labels, return_counts=True)
    max_class_count = max(_MAX_NUMERIC_CLASSES, (labels.dtype.kind != "f") * len(labels) // _MIN_MEAN_ROWS_PER_CLASS)
    return "regression" if len(values) > max_class_count or _are_counts(values, frequencies) else "classification"


def infer_column_task(numbers: NDArray[np.float64]) -> TaskName:
    """Like `infer_task`, but the numbers of a table column are classes only if they repeat."""
    are_repeated = len(np.unique(numbers)) <= max(2, len(numbers) / _MIN_MEAN_ROWS_PER_CLASS)
    return infer_task(numbers) if are_repeated else "regression"


def check_class_labels(labels: NDArray[Any], description: str) -> None:
    """Raise an error for continuous labels. A few recurring fractions, such as half-star ratings, are classes."""
    count = len(distinct := np.unique(labels))
    max_fraction_count = min(_MAX_NUMERIC_CLASSES, max(2, len(labels) / _MIN_MEAN_ROWS_PER_CLASS))
    if not are_integers(distinct) and count > max_fraction_count:
        raise ValueError(
            f"{description} is continuous, with {count:,} different values such as {distinct[count // 2]:g} in "
            f"{len(labels):,} rows, so it cannot be classified. Use regression."
        )
    if count > max(len(labels) / 2, _MAX_CLASSES_WITHOUT_REPEATS):
        raise ValueError(f"{description} has {count:,} different values in {len(labels):,} rows: too many for classes.")


def is_one_hot(labels: NDArray[Any]) -> bool:
    return labels.ndim == 2 and bool(find_one_hot_rows(labels).all())


def find_one_hot_rows(rows: NDArray[Any]) -> NDArray[np.bool]:
    return np.asarray((np.count_nonzero(rows, axis=1) == 1) & (rows == 1).any(axis=1))


def are_integers(numbers: NDArray[Any]) -> bool:
    """Floats beyond 2^53 do not count, because none of them has a fraction."""
    return numbers.dtype.kind != "f" or bool(np.all((numbers % 1 == 0) & (np.abs(numbers) < np.float64(2**53))))


def _are_counts(values: NDArray[Any], frequencies: NDArray[Any]) -> bool:
    """Whether sorted integers start at 0, and their frequencies fall from the mode until the tail runs out."""
    if len(values) < _MIN_DISTINCT_COUNTS or values[0] != 0:
        return False
    tail = frequencies[1 + frequencies[1:].argmax() :]  # Counts often have an excess of zeros.
    is_falling = len(tail) > 2 and (np.diff(tail) <= 4 * np.sqrt(tail[1:] + tail[:-1])).all()
    # A tail of counts ends where the next value would be too rare to occur. Class codes end abruptly.
    has_run_out = frequencies[-1] ** 2 / frequencies[-2] <= _MAX_EXTRAPOLATED_FREQUENCY
    return bool(is_falling and has_run_out and frequencies[-1] <= tail[0] / 5 and frequencies[-2] <= tail[0] / 2)
