"""Infer the schema of a file or a data frame."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deltaprop.files.tables import parsing
from deltaprop.files.tables.cells import BOOLEANS, MISSING_TOKENS, NA_TOKENS, Array, Cells, compute_max_magnitude
from deltaprop.files.tables.dates import parse_implicit_date
from deltaprop.files.tables.numbers import MAX_EXACT_DIGITS, parse_number
from deltaprop.files.tables.options import warn
from deltaprop.files.tables.schema import ColumnSchema, ColumnType, Schema

_TYPE_BY_DTYPE_KIND: dict[str, ColumnType] = {"b": "boolean", "M": "date", "m": "duration"}
_PARSED_TYPES: tuple[ColumnType, ...] = ("number", "date", "duration", "boolean")
_SAMPLE_ROWS, _MIN_ROWS_FOR_THREADS = 400, 100_000
_MAX_ERROR_FRACTION, _MAX_COERCED_FRACTION = 0.05, 0.1
_MAX_DISTINCT_WORDS, _MAX_DISTINCT_LABELS, _MIN_DISTINCT_FOR_FORMAT_WARNING = 3, 20, 12
_DATE_NAME = re.compile(
    r"(?i:(?<!up)(?<!candi)date|datum|fecha|birthday|timestamp|(^|[ _])(dob|day|dt)$|_(at|on)$)|Dt$"
)
_DATE_NUMBER = re.compile(r"[1-5]\d{4}(\.\d+)?|(19|20)\d\d[01]\d[0-3]\d")
_UNKNOWN_FORMAT = re.compile(
    r"(?![-\d]+$)\W{0,3}\d+([-/.,:' ]+\d+)+\W{0,2}[^\W\d]{0,4}|\d{1,4}-\d\d?-\d{1,4}"
    r"|[<>≤≥~]=? ?\d+|\W?\d+([.,]\d+)? ?(k|m|bn)|.{0,30}\d:\d\d.{0,30}"
    r"|(\d\d?\.?[- ](de )?)?[^\W\d]{3,10}\.?[- ](de |\d\d?,? )?(19|20)\d\d|\d\d?\.?[- ][^\W\d]{3,10}\.?([- ]\d\d)?"
    r"|\d{4}[- ]?[qw]\d\d?(-\d)?|q\d[- ]\d{4}|\d{8}t\d{4,6}z?|p?t?(\d+(\.\d+)? ?(d|h|m|min|s|sec) ?t?)+",
    re.IGNORECASE,
)
_MAX_FORMAT_LENGTH = 64
_TWO_FIELDS = re.compile(r"\d\D+\d|\d{4}")  # A date that starts with a letter has a year, or a day and more.


def infer_schema(columns: Sequence[Cells], declared_types: Mapping[str, ColumnType]) -> Schema:
    """Return the schema of `columns`, which have one source. `declared_types` override the inferred types."""
    source = columns[0].source
    row_count = len(columns[0]) if source.is_file else 0  # An estimator's threads are limited by its `n_jobs`.
    candidates = map_columns(lambda cells: declared_types.get(cells.name) or _guess_type(cells), columns, row_count)
    types = {
        cells.name: ColumnSchema(candidate, candidate != "text")
        if cells.name in declared_types
        else _confirm_type(cells, candidate)
        for cells, candidate in zip(columns, candidates, strict=True)
    }
    schema = Schema(types, source.separator, list(source.options.missing))
    parsing.record_conventions(columns, schema)
    types |= {cells.name: _infer_format(cells, schema) for cells in columns}
    formats: dict[str, Any] = {}
    if source.has_na_tokens:
        # "None" or "-" in a text column is a missing value only if the file also writes it among numbers or dates.
        parsed = [cells for cells in columns if cells.dtype_kind == "U" and types[cells.name].type != "text"]
        tokens = {token for cells in parsed for token in cells.text.filter(cells.missing_mask).unique().to_pylist()}
        placeholders = sorted(tokens & MISSING_TOKENS - NA_TOKENS)
        formats |= {"has_na_tokens": True, "missing_tokens": placeholders or ()}
    for name in [name for name, column in types.items() if column.type == "text"]:
        types[name] = ColumnSchema("text", replaces_no_break_spaces=name not in declared_types, **formats)
    return schema


def map_columns[Column, Result](
    function: Callable[[Column], Result], columns: Sequence[Column], row_count: int
) -> list[Result]:
    """Apply `function` to each column, in threads if they are long. Arrow and NumPy release the GIL."""
    if row_count < _MIN_ROWS_FOR_THREADS:
        return list(map(function, columns))
    with ThreadPoolExecutor(pa.cpu_count()) as executor:
        return list(executor.map(function, columns))


def _guess_type(cells: Cells) -> ColumnType:
    """Return the type that parses most of a sample."""
    if cells.is_categorical:
        return "text"
    if cells.dtype_kind != "U":
        # Floats are scanned here too, because this function runs in threads and `max_magnitude` is cached.
        is_long = cells.dtype_kind in "iuf" and cells.max_magnitude >= 10**MAX_EXACT_DIGITS
        is_code = is_long and cells.dtype_kind != "f" and cells.source.is_file
        return "text" if is_code else _TYPE_BY_DTYPE_KIND.get(cells.dtype_kind, "number")
    sample, masks = _sample_cells(cells), {}
    if all(map(_is_word, sample.dictionary[0])):  # A shortcut: trying each type takes 2 ms a column.
        return "text"
    for column_type in _PARSED_TYPES:
        masks[column_type] = _find_unparsed(sample, column_type)
        if not masks[column_type].any():
            break
    candidate = min(masks, key=lambda column_type: masks[column_type].sum())
    if masks[candidate].mean() > 0.9 and _count_distinct(sample, masks[candidate]) > _MAX_DISTINCT_WORDS:
        return "text"
    is_unparsed = _find_unparsed(cells, candidate)
    if (candidate == "boolean" and is_unparsed.any()) or (is_unparsed | cells.missing_mask).all():
        return "text"
    return "text" if candidate == "number" and _are_codes(cells, is_unparsed) else candidate


def _is_word(text: str) -> bool:
    """Return whether `text` is certainly not a number, date, duration or boolean."""
    if not text[:1].isalpha() or _TWO_FIELDS.search(text) or text.lower() in BOOLEANS:
        return False
    return all(map(math.isnan, parse_number(text)[:2]))


def _confirm_type(cells: Cells, candidate: ColumnType) -> ColumnSchema:
    """Decide whether the unparsable cells are errors, missing values or categories, and warn of any doubt."""
    if cells.dtype_kind == "U" and candidate != "text" and (is_unparsed := _find_unparsed(cells, candidate)).any():
        return _resolve_unparsed_cells(cells, candidate, is_unparsed)
    if (candidate == "text" and not cells.is_categorical) or (candidate == "number" and _DATE_NAME.search(cells.name)):
        _warn_of_unknown_format(cells, candidate)
    return ColumnSchema(candidate)


def _resolve_unparsed_cells(cells: Cells, candidate: ColumnType, is_unparsed: Array) -> ColumnSchema:
    is_parsed, format_option = ~is_unparsed & ~cells.missing_mask, cells.source.options.format_option
    word_count, value_count = is_unparsed.sum(), is_parsed.sum()
    has_many_values = _count_distinct(cells, is_parsed) > _MAX_DISTINCT_LABELS
    units = cells.numbers.units if candidate == "number" else None
    if units is not None and not has_many_values and np.strings.isalpha(units[~cells.missing_mask]).all():
        return ColumnSchema("text")  # Labels such as "1 year" and "2 years".
    option = format_option("date" if candidate == "date" else "numeric", cells.name)
    message = f"but {candidate}s elsewhere. Fix the cell, or pass {option} to read such cells as missing values, "
    message += f"or {format_option('categorical', cells.name)}."
    fraction = word_count / (word_count + value_count)
    are_rare = fraction <= _MAX_ERROR_FRACTION or word_count == 1 < value_count
    if are_rare or (has_many_values and _count_distinct(cells, is_unparsed) <= _MAX_DISTINCT_WORDS):
        if cells.source.is_file:  # For a data frame, parsing warns instead.
            cells.raise_if_any(is_unparsed, message)
        return ColumnSchema(candidate)
    if has_many_values and fraction <= _MAX_COERCED_FRACTION:
        if cells.source.is_file:
            warn(cells.format_problem(is_unparsed, f"but {candidate}s elsewhere. Such cells are missing values."))
        return ColumnSchema(candidate, is_coerced=True)
    if value_count >= word_count:
        warn(f"Column {cells.name!r} is read as text: it has {cells.describe_first(is_unparsed)}, {message}")
    else:
        _warn_of_unknown_format(cells, "text")
    return ColumnSchema("text")


def _warn_of_unknown_format(cells: Cells, column_type: ColumnType) -> None:
    sample, format_option = _sample_cells(cells), cells.source.options.format_option
    if not len(sample):
        return
    texts = sample.dictionary[0]

    def warn_of_sample(doubt: str) -> None:
        warn(
            f"Column {cells.name!r} is read as {column_type}, but {sample.describe_first(~sample.missing_mask)} {doubt}"
        )

    # Text that consists of digits, such as the postcode 02134, is a code.
    are_plausible = all(
        _DATE_NUMBER.fullmatch(text) if column_type == "number" else not text.isdigit() for text in texts
    )
    if are_plausible and all(parse_implicit_date(text, cells.source.serial_epoch, 1969) for text in texts):
        warn_of_sample(f"may be a date. If it is, pass {format_option('date', cells.name)}.")
        return
    count = sum(len(text) <= _MAX_FORMAT_LENGTH and bool(_UNKNOWN_FORMAT.fullmatch(text)) for text in texts)
    if column_type == "text" and count >= max(_MIN_DISTINCT_FOR_FORMAT_WARNING, len(texts) / 2):
        option = format_option("categorical", cells.name)
        warn_of_sample(f"looks like a number, date or time in an unknown format. Convert it, or pass {option}.")


def _infer_format(cells: Cells, schema: Schema) -> ColumnSchema:
    column, is_ambiguous = schema.columns[cells.name], None
    if column.type == "number":
        column, is_ambiguous = _infer_number_format(cells, column, schema)
    elif column.type == "date" and cells.timestamps is not None:
        column = column._replace(date_order=cells.source.options.date_order, time_zone=cells.timestamps.time_zone)
    elif column.type == "date":
        order, is_ambiguous = parsing.resolve_date_order(cells, column)
        first_year = cells.date_fields.infer_first_year(order or "day-first") or column.first_year
        column = column._replace(date_order=order, first_year=first_year, time_zone=cells.date_fields.infer_time_zone())
    elif column.type == "duration" and cells.dtype_kind == "U":
        # Beside 1:02:10, the cell 59:30 is in minutes. Beside the time of day 14:05:30, the cell 14:05 is in hours.
        hours_first, minutes_first = cells.durations.T
        unambiguous = hours_first[(hours_first == minutes_first) & (hours_first > 0)]
        column = column._replace(is_minutes_first=bool(len(unambiguous) and unambiguous.max() < 10 * 3600))
    if is_ambiguous is None or not is_ambiguous.any():
        return column
    cells.report_if_any(is_ambiguous, parsing.describe_ambiguity(cells, column), "The column is read as text.")
    return ColumnSchema("text")


def _infer_number_format(cells: Cells, column: ColumnSchema, schema: Schema) -> tuple[ColumnSchema, Array | None]:
    if cells.dtype_kind != "U":
        mark = cells.source.decimal_marks.get(cells.name)
        return ColumnSchema("number", column.is_coerced, mark, "", cells.max_magnitude), None
    (mark, is_ambiguous), unit = parsing.resolve_decimal_mark(cells, column, schema), parsing.infer_unit(cells)
    values = cells.numbers.comma if mark == "comma" else cells.numbers.point
    values = values[cells.numbers.units == "%"] if unit == "%" else values
    return ColumnSchema("number", column.is_coerced, mark, unit, compute_max_magnitude(values)), is_ambiguous


def _find_unparsed(cells: Cells, column_type: ColumnType) -> Array:
    if column_type == "number":
        values = np.where(parsing.find_other_units(cells, None), np.nan, np.fmin(*cells.numbers[:2]))
    elif column_type == "date" and cells.timestamps is not None:
        values = cells.timestamps.values
    elif column_type == "date":
        values = reduce(np.fmin, parsing.compose_dates_by_order(cells).values())
    else:
        values = cells.booleans if column_type == "boolean" else cells.durations[:, 0]
    return np.asarray(np.isnan(values) & ~cells.missing_mask)


def _are_codes(cells: Cells, is_unparsed: Array) -> bool:
    """Whether the numbers are integers that float64 would merge: with leading zeros, or with too many digits."""
    is_long = cells.max_magnitude >= 10**MAX_EXACT_DIGITS
    text = cells.text.filter(~is_unparsed & ~cells.missing_mask)
    if not (is_long or pc.match_substring_regex(text.filter(pc.starts_with(text, "0")), "^0[0-9]+$").true_count):
        return False
    return not pc.match_substring_regex(text, "^-?[0-9]+$" if is_long else "^[0-9]+$").false_count


def _sample_cells(cells: Cells) -> Cells:
    """Return some random non-missing rows. Only a mostly missing column is scanned for them."""
    rng = np.random.default_rng(0)
    if len(cells) > _SAMPLE_ROWS:
        sample = cells.take_rows(np.sort(rng.choice(len(cells), _SAMPLE_ROWS, replace=False)))
        cells = sample if sample.missing_mask.mean() < 0.5 else cells
    rows = np.flatnonzero(~cells.missing_mask)
    return (
        cells
        if len(rows) == len(cells) and cells.codes is None
        else cells.take_rows(rows[:: len(rows) // _SAMPLE_ROWS + 1])
    )


def _count_distinct(cells: Cells, mask: Array) -> int:
    return len(cells.text.filter(mask).unique())
