"""One column of a file or a data frame, and its cells parsed as each column type."""

import math
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from deltaprop.files.tables.dates import DateFields
from deltaprop.files.tables.numbers import AMBIGUOUS_NUMBER, parse_duration, parse_number, parse_sentinels
from deltaprop.files.tables.options import DateOrder, DecimalMark, ReadOptions, warn
from deltaprop.files.tables.schema import Schema

type Array = NDArray[Any]

# Missing values in any column of a text file or workbook. They are case-sensitive: Na is sodium and Nan is a name.
NA_TOKENS = frozenset({
    "", "NA", "N/A", "n/a", "N.A.", "n.a.", "NaN", "nan", "NaT", "NULL", "null", "<NA>", "\\N", "?",
    "#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#NV", "#WERT!",
})  # fmt: skip
_PLACEHOLDERS = "n.a -nan (null) none nil missing (blank) - -- --- – — . .. ..."
# Missing values in any column that is not text.
MISSING_TOKENS = NA_TOKENS | {
    change_case(token)
    for token in [*NA_TOKENS, *_PLACEHOLDERS.split()]
    for change_case in (str.lower, str.upper, str.title)
}
BOOLEANS = dict.fromkeys(("true", "wahr", "vrai", "verdadero", "vero"), 1)
BOOLEANS |= dict.fromkeys(("false", "falsch", "faux", "falso"), 0)

_MISSING_TOKEN_ARRAY = pa.array(sorted(MISSING_TOKENS), pa.large_string())
_TRIMMED_CHARACTERS = " \t\r\n\0\x1a\u00a0\u200b\u202f\u3000\ufeff"
_TRIM_OPTIONS = pc.TrimOptions(_TRIMMED_CHARACTERS)
_MAX_ROWS_ENCODED_IN_PYTHON = 128  # On so few, the overhead of a call to Arrow dominates.
_FIRST_COMBINING_BYTE = 0xCC  # UTF-8 text with only smaller bytes is already in NFC.
_NO_BREAK_SPACE_BYTE = 0xC2
_HEAD_ROWS, _MAX_QUOTED_LENGTH = 100, 40


@dataclass
class Source:
    """The origin of some columns, and the conventions that their cells have shown so far."""

    name: str = "X"
    options: ReadOptions = field(default_factory=lambda: ReadOptions(interface="estimator"))
    has_na_tokens: bool = False
    separator: str | None = None
    serial_epoch: datetime = datetime(1899, 12, 30)
    decimal_marks: dict[str, DecimalMark] = field(default_factory=dict)
    date_orders: dict[str, DateOrder] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _coerced_counts: dict[str, dict[int, int]] = field(default_factory=dict)

    @property
    def is_file(self) -> bool:
        return self.options.interface != "estimator"

    def create_column_error(self, name: str, problem: str) -> ValueError:
        return ValueError(
            f"Column {name!r} of {self.name} {problem}. Pass {self.options.format_option('ignore', name)}."
        )

    def create_type_error(self, name: str, data_type: object) -> ValueError:
        return self.create_column_error(name, f"has the unsupported type {data_type}")

    def record_coercion(self, name: str, first_row_number: int, count: int) -> None:
        """Update the note on a column's unparsable cells. A block that is parsed again counts once."""
        counts, prefix = self._coerced_counts.setdefault(name, {}), f"Unparsable cells of column {name!r}"
        counts[first_row_number] = count
        if previous := [note for note in self.notes if note.startswith(prefix)]:
            self.notes.remove(previous[0])
        self.notes.append(f"{prefix}, read as missing values: {sum(counts.values()):,}.")


class Numbers(NamedTuple):
    """Each row's value under either decimal mark (NaN if it has none), and its unit if any row has one."""

    point: Array
    comma: Array
    units: Array | None = None


@dataclass
class Cells:
    """`values` is a NumPy array of booleans, numbers, timestamps or durations, or an Arrow array of non-null text."""

    name: str
    values: Any
    source: Source
    codes: Array | None = None  # For dictionary-encoded text, each row's index into `values`.
    row_numbers: Array | range | None = None  # For messages. The default counts from 0.
    time_zone: str | None = None  # If set, `values` are timestamps in UTC.
    is_categorical: bool = False

    def __len__(self) -> int:
        return len(self.values if self.codes is None else self.codes)

    @property
    def dtype_kind(self) -> str:
        return self.values.dtype.kind if isinstance(self.values, np.ndarray) else "U"

    def take_rows(self, rows: Array) -> Self:
        if isinstance(numbers := self.row_numbers, range):
            row_numbers = rows + numbers.start
        else:
            row_numbers = rows if numbers is None else numbers[rows]
        values = self.values.take(rows if self.codes is None else self.codes[rows])
        return replace(self, values=values, codes=None, row_numbers=row_numbers)

    @cached_property
    def text(self) -> Any:
        """Each row's trimmed text, as an Arrow array."""
        if self.dtype_kind == "U" and self.codes is None:
            return _normalize_text(self.values)
        texts, codes = self.dictionary
        return pa.array(texts, pa.large_string()).take(codes)

    @cached_property
    def dictionary(self) -> tuple[list[str], Array]:
        """Trimmed texts, which may repeat or be unused, and each row's index into them."""
        if self.dtype_kind != "U":
            values, codes = np.unique(self.values, return_inverse=True)
            suffix = "+00:00" if self.time_zone else ""
            return [text and text + suffix for text in map(_format_value, values)], codes
        if self.codes is not None:
            texts, codes = self.values.to_pylist(), self.codes
        elif len(self.values) <= _MAX_ROWS_ENCODED_IN_PYTHON:
            indices: dict[str, int] = {}
            codes = np.array([indices.setdefault(text, len(indices)) for text in self.values.to_pylist()], np.int32)
            texts = list(indices)
        else:
            encoded = self.values.dictionary_encode()
            texts, codes = encoded.dictionary.to_pylist(), encoded.indices.to_numpy()
        return [unicodedata.normalize("NFC", text.strip(_TRIMMED_CHARACTERS)) for text in texts], codes

    def map_texts(self, function: Callable[[str], Any], dtype: Any = float) -> Array:
        """Call `function` once for each distinct text, and return each row's result."""
        texts, codes = self.dictionary
        return np.asarray(np.array(list(map(function, texts)), dtype)[codes])

    @cached_property
    def missing_mask(self) -> Array:
        """Which rows are missing values, if the column is not text."""
        tokens = self.source.options.missing
        if self.dtype_kind in "mM":
            return np.asarray(np.isnan(self.values))
        if self.dtype_kind != "U":
            return np.isnan(self.numbers.point)
        if self.codes is not None:
            return self.map_texts(lambda text: text in MISSING_TOKENS or text in tokens, bool)
        value_set = pa.array([*MISSING_TOKENS, *tokens], pa.large_string()) if tokens else _MISSING_TOKEN_ARRAY
        return np.asarray(pc.is_in(self.text, value_set).to_numpy(zero_copy_only=False))

    @cached_property
    def numbers(self) -> Numbers:
        if self.dtype_kind in "biufm":
            values = self.values / np.timedelta64(1, "s") if self.dtype_kind == "m" else self.values
            if tokens := self.source.options.missing:
                values = np.where(np.isin(values, parse_sentinels(tokens)), np.nan, values)
            values = values.astype(float, copy=False)
            return Numbers(values, values)
        if self.dtype_kind == "U" and (numbers := self._cast_numbers()):
            return numbers
        texts, codes = self.dictionary
        point, comma, units = map(np.array, zip(*map(parse_number, texts), strict=True))
        point, comma = (np.where(self.missing_mask, np.nan, values[codes]) for values in (point, comma))
        return Numbers(point, comma, units[codes] if (units != "").any() else None)

    @cached_property
    def max_magnitude(self) -> float:
        """Of the numbers that are valid with a decimal point."""
        return compute_max_magnitude(self.numbers.point)

    @cached_property
    def timestamps(self) -> Self | None:
        """The column as timestamps, if it has that type or Arrow parses all of it as ISO 8601."""
        if self.dtype_kind != "U":
            return self if self.dtype_kind == "M" else None
        head = self._nullable_text.drop_null()[:_HEAD_ROWS]
        for zone in None, "UTC":
            with suppress(pa.ArrowInvalid):
                head.cast(pa.timestamp("us", zone))  # A failing cast is slow, so the first rows are tried first.
                values = self._nullable_text.cast(pa.timestamp("us", zone)).to_numpy(zero_copy_only=False)
                offset = zone and (DateFields(head.to_pylist(), np.arange(len(head))).infer_time_zone() or zone)
                return replace(self, values=values, codes=None, time_zone=offset)
        return None

    @cached_property
    def date_fields(self) -> DateFields:
        texts, codes = self.dictionary
        return DateFields(["" if text in self.source.options.missing else text for text in texts], codes)

    @cached_property
    def durations(self) -> Array:
        """(rows, 2): seconds, with two fields read as h:mm and as m:ss."""
        return np.where(self.missing_mask[:, None], np.nan, self.map_texts(parse_duration))

    @cached_property
    def booleans(self) -> Array:
        """1, 0 or NaN."""
        values = BOOLEANS | {"0": 0, "1": 1}
        parsed = self.map_texts(lambda text: values.get(re.sub(r"[.,]0+$", "", text.lower()), math.nan))
        return np.where(self.missing_mask, np.nan, parsed)

    def describe_first(self, mask: Array) -> str:
        """Return the first cell in `mask` and its row, such as "'n.a.?' in row 812"."""
        cell = self.take_rows(np.array([mask.argmax()]))
        assert cell.row_numbers is not None
        text = cell.text[0].as_py()
        text = text[:_MAX_QUOTED_LENGTH] + "..." * (len(text) > _MAX_QUOTED_LENGTH)
        shown = "a missing value" if not text else repr(text) if self.dtype_kind == "U" or self.source.is_file else text
        return f"{shown} in row {cell.row_numbers[0]}"

    def format_problem(self, mask: Array, message: str) -> str:
        return f"Column {self.name!r} of {self.source.name} has {self.describe_first(mask)}, {message}"

    def raise_if_any(self, mask: Array, message: str) -> None:
        if mask.any():
            raise ValueError(self.format_problem(mask, message))

    def report_if_any(self, mask: Array, message: str, consequence: str = "Such cells are missing values.") -> None:
        """Raise an error for a file. For a data frame, which takes no read options, warn of the `consequence`."""
        if self.source.is_file:
            self.raise_if_any(mask, message)
        elif mask.any():
            warn(f"{self.format_problem(mask, message)} {consequence}")

    @cached_property
    def _nullable_text(self) -> Any:
        return pc.if_else(self.missing_mask, None, self.text) if self.missing_mask.any() else self.text

    def _cast_numbers(self) -> Numbers | None:
        """Let Arrow parse integers, or numbers whose first rows show the decimal mark."""
        head = [text for text in self.text[:_HEAD_ROWS].to_pylist() if text not in MISSING_TOKENS]
        if not all(re.fullmatch(r"[-+.,\deE]+", text) for text in head):
            return None
        characters = get_utf8_bytes(text := self._nullable_text)
        has_point, has_comma = (bool((characters == ord(mark)).any()) for mark in ".,")
        if (has_point and has_comma) or ((has_point or has_comma) and not any(map(shows_decimal_mark, head))):
            return None
        try:
            values = (pc.replace_substring(text, ",", ".") if has_comma else text).cast(pa.float64())
        except pa.ArrowInvalid:
            return None
        if np.isinf(values := values.to_numpy(zero_copy_only=False)).any():
            return None
        invalid = np.broadcast_to(np.nan, len(values))
        return Numbers(invalid if has_comma else values, invalid if has_point else values)


@dataclass(frozen=True)
class Table:
    """Columns by name, which the tabular estimators accept as X. With a `schema`, `fit` infers none."""

    columns: dict[str, Cells]
    schema: Schema | None = None

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take_rows(self, rows: Array) -> Self:
        if len(rows) == len(self):
            return self
        return replace(self, columns={name: cells.take_rows(rows) for name, cells in self.columns.items()})


def shows_decimal_mark(number: str) -> bool:
    return ("." in number or "," in number) and not AMBIGUOUS_NUMBER.fullmatch(number)


def compute_max_magnitude(values: Array) -> float:
    return float(max(np.fmax.reduce(values, initial=0), -np.fmin.reduce(values, initial=0)))


def get_utf8_bytes(text: Any) -> Array:
    """Return the data buffer of an Arrow text array, without a copy."""
    return np.frombuffer(text.buffers()[2] or b"", np.uint8)


def format_cell(cell: Any) -> str:
    """Return the text of a Python object in a column of mixed types, such that it parses to the same value."""
    if isinstance(cell, str):
        return cell
    text = _format_value(cell)
    return f"{text}0" if AMBIGUOUS_NUMBER.fullmatch(text) else text  # 1.2340 cannot be read as 1234.


def _format_value(value: Any) -> str:
    if value is None or (text := str(value)) in ("nan", "NaN", "NaT", "<NA>"):
        return ""
    match value:
        case np.datetime64() | np.timedelta64():
            return _format_value(value.astype(f"{value.dtype.kind}8[us]").item())
        case bool() | np.bool_():
            return text.lower()
        case float() | np.floating() | Decimal():
            return str(int(value)) if float(value).is_integer() else text
        case timedelta():
            return _format_value(value.total_seconds())
        case object(start_time=datetime() as start):  # A pandas Period.
            return str(start)
    return text


def _normalize_text(text: Any) -> Any:
    """Trim the text and compose its accents (NFC)."""
    data = get_utf8_bytes(text)
    is_composed = data.max(initial=0) < _FIRST_COMBINING_BYTE
    if not is_composed or ((data <= ord(" ")) | (data == _NO_BREAK_SPACE_BYTE)).any():
        text = pc.utf8_trim(text, options=_TRIM_OPTIONS)
    if is_composed:
        return text
    encoded = text.dictionary_encode()
    composed = [unicodedata.normalize("NFC", entry) for entry in encoded.dictionary.to_pylist()]
    return pa.array(composed, pa.large_string()).take(encoded.indices)
