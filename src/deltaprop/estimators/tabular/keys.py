"""A key is a derived categorical feature: a column, a calendar field of a date, or a cross of several of those."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.calendar import extract_calendar_field
from deltaprop.estimators.tabular.categories import UNSEEN


class KeyPart(NamedTuple):
    """`column` is an index in `Encoding.used`, and `values` are the field's distinct training values, sorted."""

    column: int
    field: str
    values: Array

    def find_levels(self, values: Sequence[Array]) -> Array:
        return find_sorted(self.values, extract_field(self.field, values[self.column]))


@dataclass(frozen=True)
class Key:
    """Each member has a table with a row of `width` inputs for each of `codes`, and a last row for other codes.

    Attributes:
        parts: The crossed fields.
        codes: The combinations in the training rows, sorted. A code has the parts' levels as its mixed-radix digits.
        width: The number of inputs.
        is_embedding: Whether backpropagation learns the table. Otherwise it holds the levels' effects on a residual.
    """

    parts: tuple[KeyPart, ...]
    codes: Array
    width: int
    is_embedding: bool = False

    @property
    def columns(self) -> list[int]:
        return sorted({part.column for part in self.parts})

    def find_levels(self, values: Sequence[Array]) -> Array:
        """Return each row's index in `codes`, or `UNSEEN`. `values` are those of all used columns."""
        return find_sorted(self.codes, _find_codes(self.parts, values))

    def to_json(self) -> dict[str, Any]:
        parts = [part._asdict() | {"values": part.values.tolist()} for part in self.parts]
        return {"parts": parts, "codes": self.codes.tolist(), "width": self.width, "is_embedding": self.is_embedding}

    @classmethod
    def from_json(cls, entry: Mapping[str, Any]) -> Self:
        parts = tuple(
            KeyPart(part["column"], part["field"], np.array(part["values"], float)) for part in entry["parts"]
        )
        return cls(parts, np.array(entry["codes"], np.int64), entry["width"], entry["is_embedding"])


def fit_key_part(column: int, field: str, values: Sequence[Array]) -> KeyPart:
    field_values = extract_field(field, values[column])
    return KeyPart(column, field, np.unique(field_values[~np.isnan(field_values)]).astype(float))


def fit_key(fields: Sequence[tuple[int, str]], values: Sequence[Array], width: int) -> Key:
    """Return the cross of `fields`, each a column index and a field name, with the codes that occur in `values`."""
    parts = tuple(fit_key_part(column, field, values) for column, field in fields)
    codes = _find_codes(parts, values)
    return Key(parts, np.unique(codes[codes != UNSEEN]), width)


def _find_codes(parts: Sequence[KeyPart], values: Sequence[Array]) -> Array:
    return combine_levels([part.find_levels(values) for part in parts], [len(part.values) for part in parts])


def extract_field(field: str, values: Array) -> Array:
    """`field` is "value", for a number or a category's level, or one of `CALENDAR_FIELDS`."""
    return values if field == "value" else extract_calendar_field(field, values)


def combine_levels(levels: Sequence[Array], level_counts: Sequence[int]) -> Array:
    """Return each row's code, which is `UNSEEN` if any of its levels is."""
    codes = levels[0]
    for digits, level_count in zip(levels[1:], level_counts[1:], strict=True):
        codes = np.where((codes == UNSEEN) | (digits == UNSEEN), UNSEEN, codes * level_count + digits)
    return codes


def find_sorted(sorted_values: Array, values: Array) -> Array:
    """Return the index of each of `values` in `sorted_values`, or `UNSEEN`."""
    indices = sorted_values.searchsorted(values)
    return np.where(sorted_values.take(indices, mode="clip") == values, indices, UNSEEN)
