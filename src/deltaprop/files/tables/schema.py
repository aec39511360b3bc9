"""The type and format of each column. A model stores its schema, and reads every later table with it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from deltaprop.files.tables.options import DateOrder, DecimalMark

ColumnType = Literal["number", "date", "duration", "boolean", "text"]


class ColumnSchema(NamedTuple):
    """A format is `None` if no training cell determined it."""

    type: ColumnType
    is_coerced: bool = False  # An unparsable cell is a missing value instead of an error.
    decimal: DecimalMark | None = None
    unit: str | None = None  # "" for numbers without one.
    max_magnitude: float | None = None  # Determines whether 12% is consistent with 0.12 or with 12.
    date_order: DateOrder | None = None
    first_year: int = 1969  # Two-digit years are in the 100 years from this one. The default is that of POSIX.
    time_zone: str | None = None  # Of calendar features and of naive input.
    is_minutes_first: bool = False  # The duration 59:30 is minutes and seconds, not hours and minutes.
    has_na_tokens: bool = False  # `NA_TOKENS` are missing values in this text column,
    missing_tokens: Sequence[str] = ()  # and so are these.
    replaces_no_break_spaces: bool = False  # In this text column, U+00A0 is read as a space.

    def __str__(self) -> str:
        unit = "percent" if self.unit == "%" else self.unit and f"in {self.unit}"
        decimal = "decimal comma" * (self.decimal == "comma")
        return ", ".join(filter(None, [self.type, decimal, unit, self.date_order, self.time_zone]))


@dataclass(frozen=True)
class Schema:
    """`separator`, `missing` and `targets` describe the training file, if there was one."""

    columns: dict[str, ColumnSchema]
    separator: str | None = None
    missing: Sequence[str] = ()
    targets: Sequence[str] = ()

    def to_json(self) -> dict[str, Any]:
        defaults = ColumnSchema._field_defaults
        columns = {
            name: {key: value for key, value in column._asdict().items() if value != defaults.get(key)}
            for name, column in self.columns.items()
        }
        return vars(self) | {"columns": columns}

    @classmethod
    def from_json(cls, state: dict[str, Any]) -> Self:
        columns: Any = {name: ColumnSchema(**column) for name, column in state["columns"].items()}
        return cls(**state | {"columns": columns})
