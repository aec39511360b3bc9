"""Validate the arguments of `fit` that have a value for each row, and select the rows to train on."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.frames import read_vector
from deltaprop.files.tables.cells import Cells
from deltaprop.files.tables.inference import infer_schema
from deltaprop.files.tables.options import warn
from deltaprop.files.tables.parsing import parse_floats


@dataclass(frozen=True)
class Rows:
    """`kept` and `all_groups` have an entry for each row of X, and the other fields one for each kept row."""

    kept: Array
    score_weights: Array
    weights: Array  # With the class weights.
    all_groups: Array | None
    time: Array | None
    strata: Array | None = None  # Class indices, for a splitter.

    @classmethod
    def from_arguments(cls, has_target: Array, sample_weight: Any, groups: Any, time: Any) -> Self:
        """Rows with no target or with weight 0 are not kept."""
        row_count = len(has_target)
        if not has_target.any():
            raise ValueError("y is empty or NaN in every row.")
        weights = (
            np.ones(row_count)
            if sample_weight is None
            else _read_weights(read_vector("sample_weight", sample_weight, row_count))
        )
        kept = has_target & (weights > 0)
        if not kept.any():
            raise ValueError("sample_weight is zero for every row that has a target.")
        if kept.sum() < 2:
            raise ValueError("Cross-validation needs at least 2 rows with a target, but there is 1 sample.")
        if missing_count := row_count - has_target.sum():
            first = has_target.argmin()
            warn(f"Left out {missing_count:,} of {row_count:,} rows for having no target, from row {first} on.")
        return cls(
            kept,
            normalize_weights(weights[kept]),
            normalize_weights(weights[kept]),
            None if groups is None else _read_groups(read_vector("groups", groups, row_count), kept),
            None if time is None else _read_times(read_vector("time", time, row_count), kept),
        )

    @cached_property
    def indices(self) -> Array:
        return np.flatnonzero(self.kept)

    @property
    def groups(self) -> Array | None:
        return None if self.all_groups is None else self.all_groups[self.kept]

    def split_with(self, splitter: Any) -> Iterator[tuple[Array, Array]]:
        """A splitter may depend on row indices, so it gets all rows. Those not kept are in the most frequent class."""
        y = np.zeros(len(self.kept), np.intp)
        if self.strata is not None:
            y[:], y[self.kept] = np.bincount(self.strata).argmax(), self.strata
        yield from splitter.split(np.empty((len(y), 1)), y, self.all_groups)


def normalize_weights(weights: Array) -> Array:
    """Scale `weights` to a mean of 1, without overflow."""
    relative = weights / weights.max()
    return np.asarray(relative / relative.mean())


def raise_if_invalid(cells: Cells, is_invalid: Array, rule: str) -> None:
    if is_invalid.any():
        raise ValueError(f"{cells.name} has {cells.describe_first(is_invalid)}, but {rule}.")


def read_numbers(cells: Cells) -> Array:
    """Return float64, with NaN for each cell that is neither a unitless number nor a boolean."""
    point, _, units = cells.numbers
    if cells.dtype_kind != "U":
        return point
    return np.where(np.isnan(point), cells.booleans, point if units is None else np.where(units == "", point, np.nan))


def _read_weights(cells: Cells) -> Array:
    weights = read_numbers(cells)
    raise_if_invalid(cells, ~((weights >= 0) & (weights < np.inf)), "weights must be finite and not negative")
    return weights


def _read_groups(cells: Cells, kept: Array) -> Array:
    texts, codes = cells.dictionary
    keys, indices = np.unique(np.array(texts, object), return_inverse=True)
    raise_if_invalid(cells, kept & (indices[codes] == 0) & (not keys[0]), "every row needs a group")
    return np.asarray(indices[codes])


def _read_times(cells: Cells, kept: Array) -> Array:
    schema = infer_schema([cells], {})
    column = schema.columns[cells.name]._replace(time_zone=None)  # In UTC, no hour repeats.
    values = read_numbers(cells) if column.type == "text" else parse_floats(cells, column, schema)
    raise_if_invalid(cells, kept & ~np.isfinite(values), "every row needs a date, such as 2024-01-31, or a number")
    return np.asarray(values[kept])
