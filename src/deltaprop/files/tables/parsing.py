"""Convert the cells of a file or a data frame according to a schema."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deltaprop.files.tables.cells import NA_TOKENS, Array, Cells, get_utf8_bytes
from deltaprop.files.tables.dates import DATE_ORDERS, parse_implicit_date
from deltaprop.files.tables.numbers import CURRENCY
from deltaprop.files.tables.options import DateOrder, DecimalMark
from deltaprop.files.tables.schema import ColumnSchema, Schema

_PERCENT_MARGIN = 2  # Later values may exceed the training maximum, but not by the 100 that a lost % sign causes.
_NO_BREAK_SPACE = "\u00a0"
_NOT_A_TIME = np.datetime64("NaT", "us")


def record_conventions(columns: Iterable[Cells], schema: Schema) -> None:
    """Record in their source each decimal mark and date order that the cells show. Call this before `parse_values`."""
    for cells in columns:
        if cells.dtype_kind != "U":
            continue
        column_type, source = schema.columns[cells.name].type, cells.source
        if column_type == "number" and cells.name not in source.decimal_marks:
            candidates: dict[DecimalMark, Array] = {"point": cells.numbers.point, "comma": cells.numbers.comma}
            source.decimal_marks |= _select_convention(cells.name, candidates)
        elif column_type == "date" and cells.name not in source.date_orders and not cells.timestamps:
            source.date_orders |= _select_convention(cells.name, compose_dates_by_order(cells))


def parse_values(cells: Cells, column: ColumnSchema, schema: Schema) -> Array:
    """Return float64 with NaN for missing values, or for dates naive datetime64[us] in the column's time zone."""
    if column.type == "date":
        return _parse_dates(cells, column)
    if column.type == "boolean" and cells.dtype_kind not in "biuf":
        return _check_parsed(cells, cells.booleans, column, "true or false")
    if column.type == "duration" and cells.dtype_kind == "U":
        seconds = cells.durations[:, int(column.is_minutes_first)]
        return _check_parsed(cells, np.where(np.isnan(seconds), cells.numbers.point, seconds), column, "a duration")
    if cells.dtype_kind in "biufm":
        values = cells.numbers.point
        if cells.dtype_kind == "f" and np.isinf(values).any():
            values = _check_parsed(cells, np.where(np.isinf(values), np.nan, values), column, "finite")
        return _check_percentages(cells, values, column) if column.unit == "%" else values
    return _parse_numbers(cells, column, schema)


def parse_floats(cells: Cells, column: ColumnSchema, schema: Schema) -> Array:
    """Like `parse_values`, but dates are seconds since 1970."""
    values = parse_values(cells, column, schema)
    return (values - np.datetime64(0, "us")) / np.timedelta64(1, "s") if column.type == "date" else values


def parse_categories(cells: Cells, column: ColumnSchema) -> tuple[list[str], Array]:
    """Return `cells.dictionary`, with "" for missing values."""
    (texts, codes), tokens = cells.dictionary, _get_missing_tokens(cells, column)
    space = " " if column.replaces_no_break_spaces else _NO_BREAK_SPACE
    return ["" if text in tokens else text.replace(_NO_BREAK_SPACE, space) for text in texts], codes


def parse_text(cells: Cells, column: ColumnSchema) -> Any:
    """Return each row's text as an Arrow array, with null for missing values."""
    if cells.codes is not None:
        texts, codes = parse_categories(cells, column)
        # Polars stores text as 16-byte views, which Arrow can gather only as fixed-size binary.
        validity, views, *data = pa.array([text or None for text in texts], pa.string_view()).buffers()
        rows = pa.Array.from_buffers(pa.binary(16), len(texts), [validity, views]).take(codes)
        return pa.Array.from_buffers(pa.string_view(), len(codes), [*rows.buffers(), *data])
    mask = pc.is_in(text := cells.text, pa.array(_get_missing_tokens(cells, column), pa.large_string()))
    if column.replaces_no_break_spaces and (get_utf8_bytes(text) == ord(_NO_BREAK_SPACE)).any():
        text = pc.replace_substring(text, _NO_BREAK_SPACE, " ")
    return pc.if_else(mask, None, text) if mask.true_count else text


def resolve_decimal_mark(cells: Cells, column: ColumnSchema, schema: Schema) -> tuple[DecimalMark | None, Array]:
    """Return the column's decimal mark, and a mask of the cells such as 1,234 that remain ambiguous."""
    source, (point, comma, _) = cells.source, cells.numbers
    is_ambiguous = np.abs(point - comma) > 0
    if cells.name not in source.decimal_marks and is_ambiguous.any():
        marks = set(source.decimal_marks.values())
        separator = source.separator if source.is_file else schema.separator
        if not marks and separator == schema.separator:
            trained = [column] if column.decimal else schema.columns.values()
            marks = {other.decimal for other in trained if other.decimal}
        has_comma = pc.any(pc.match_substring(cells.text.filter(is_ambiguous), ",")).as_py()
        if separator == "," and not (has_comma and marks == {"comma"}):
            marks.add("point")
        elif separator != ";" and not has_comma and not marks:
            marks = {"point"}
        if not source.options.decimal and len(marks) != 1:
            return None, is_ambiguous
        source.decimal_marks[cells.name] = source.options.decimal or marks.pop()
    return source.decimal_marks.get(cells.name), np.zeros_like(is_ambiguous)


def resolve_date_order(cells: Cells, column: ColumnSchema) -> tuple[DateOrder | None, Array]:
    """Return the column's date order, and a mask of the cells such as 01/02/2024 that remain ambiguous."""
    source, is_ambiguous = cells.source, np.zeros(len(cells), bool)
    if order := source.options.date_order or column.date_order or source.date_orders.get(cells.name):
        return order, is_ambiguous
    candidates = compose_dates_by_order(cells).values()
    is_ambiguous = reduce(np.fmin, candidates) < reduce(np.fmax, candidates)
    if is_ambiguous.any() and len(orders := set(source.date_orders.values())) == 1:
        return source.date_orders.setdefault(cells.name, orders.pop()), np.zeros_like(is_ambiguous)
    return None, is_ambiguous


def describe_ambiguity(cells: Cells, column: ColumnSchema) -> str:
    format_option = cells.source.options.format_option
    if column.type == "date":
        return f"which is more than one date. Pass {format_option('date_order')} (day-first or month-first)."
    return f"which may be thousands or a fraction. Pass {format_option('decimal')} (point or comma)."


def compose_dates_by_order(cells: Cells, first_year: int = 1969) -> dict[DateOrder, Array]:
    return {order: cells.date_fields.compose_timestamps(order, first_year) for order in DATE_ORDERS}


def infer_unit(cells: Cells) -> str:
    """Return the most frequent unit. A symbol may be absent from most cells, but a word may not: 5 k is not 5."""
    if (units := cells.numbers.units) is None or not (counts := Counter(units[units != ""].tolist())):
        return ""
    unit: str = max(sorted(counts), key=counts.__getitem__)
    return unit if _is_symbol(unit) or 2 * counts.total() > (~cells.missing_mask).sum() else ""


def find_other_units(cells: Cells, expected_unit: str | None) -> Array:
    """Return a mask of the cells that have a unit other than `expected_unit`, or than the most frequent one."""
    if (units := cells.numbers.units) is None:
        return np.zeros(len(cells), bool)
    unit = expected_unit or infer_unit(cells)
    return ~np.isin(units, ["", unit if expected_unit != "" or _is_symbol(unit) else ""])


def _parse_numbers(cells: Cells, column: ColumnSchema, schema: Schema) -> Array:
    point, comma, _ = cells.numbers
    mark, is_ambiguous = resolve_decimal_mark(cells, column, schema)
    cells.report_if_any(is_ambiguous, describe_ambiguity(cells, column))
    values = comma if mark == "comma" else point
    has_other_mark = np.isnan(values) & ~np.isnan(np.fmin(point, comma))
    cells.report_if_any(has_other_mark, f"but a decimal {mark} elsewhere. Use one decimal mark in the column.")
    values = np.where(is_ambiguous | find_other_units(cells, column.unit), np.nan, values)
    if (column.max_magnitude or 0) <= 1 and (np.isnan(values) & ~cells.missing_mask).any():
        values = np.where(np.isnan(values), cells.booleans, values)  # Training may have had 0 and 1 for booleans.
    description = f"a number in {column.unit}" if column.unit else "a number"
    _check_parsed(cells, np.where(is_ambiguous | has_other_mark, 0, values), column, description)
    return _check_percentages(cells, values, column)


def _check_percentages(cells: Cells, values: Array, column: ColumnSchema) -> Array:
    """12% is 0.12, so it is inconsistent with numbers that look like percentage points."""
    units, max_magnitude = cells.numbers.units, column.max_magnitude or 0
    is_percent = np.zeros(len(cells), bool) if units is None else units == "%"
    if column.unit == "%":
        is_invalid = ~is_percent & (np.abs(values) > max(1, _PERCENT_MARGIN * max_magnitude))
        message = "but the column is in percent. Add the % sign, or write 12% as 0.12."
    else:
        is_invalid = is_percent & (max_magnitude > _PERCENT_MARGIN)
        message = f"but it had numbers up to {max_magnitude:g} without a % sign in training. Use the same scale."
    cells.report_if_any(is_invalid, message)
    return np.where(is_invalid, np.nan, values) if is_invalid.any() else values


def _parse_dates(cells: Cells, column: ColumnSchema) -> Array:
    if (timestamps := cells.timestamps) is not None:
        values = timestamps.values.astype("M8[us]", copy=False)
        return _convert_from_utc(values, column.time_zone) if timestamps.time_zone else values
    order, is_ambiguous = resolve_date_order(cells, column)
    cells.report_if_any(is_ambiguous, describe_ambiguity(cells, column))
    candidates = compose_dates_by_order(cells, column.first_year)
    in_any_order = reduce(np.fmin, candidates.values())
    values = np.where(is_ambiguous, _NOT_A_TIME, candidates[order] if order else in_any_order)
    option = cells.source.options.format_option("date_order")
    has_other_order = np.isnat(values) & ~np.isnat(in_any_order) & ~is_ambiguous
    cells.report_if_any(has_other_order, f"but its dates are {order}. Fix the cell, or pass {option}.")
    values = np.where(cells.date_fields.has_offset, _convert_from_utc(values, column.time_zone), values)
    if (is_unparsed := np.isnat(in_any_order) & ~cells.missing_mask).any():
        parse = partial(parse_implicit_date, serial_epoch=cells.source.serial_epoch, first_year=column.first_year)
        values[is_unparsed] = cells.take_rows(np.flatnonzero(is_unparsed)).map_texts(parse, "M8[us]")
        _check_parsed(cells, np.fmin(values, in_any_order), column, "a date")
    return values


def _convert_from_utc(values: Array, time_zone: str | None) -> Array:
    if time_zone in (None, "UTC"):
        return values
    local = pc.local_timestamp(pa.array(values, pa.timestamp("us", time_zone)))
    return np.asarray(local.to_numpy(zero_copy_only=False))


def _check_parsed(cells: Cells, values: Array, column: ColumnSchema, description: str) -> Array:
    """Report the cells that are not missing but have no value, and return `values`."""
    if (is_unparsed := np.isnan(values) & ~cells.missing_mask).any():
        if column.is_coerced and cells.source.is_file and cells.row_numbers is not None:
            cells.source.record_coercion(cells.name, cells.row_numbers[is_unparsed.argmax()], int(is_unparsed.sum()))
        elif cells.source.is_file:
            option = cells.source.options.format_option("missing")
            cells.raise_if_any(is_unparsed, f"which is not {description}. Fix the cell, or pass its text as {option}.")
        elif cells.dtype_kind != "U":
            cells.raise_if_any(is_unparsed, f"which is not {description}. Convert it, or use NaN for a missing value.")
        else:
            cells.report_if_any(is_unparsed, f"which is not {description}. Fix it, or list the column in categorical=.")
    return values


def _select_convention[Convention](name: str, candidates: Mapping[Convention, Array]) -> dict[str, Convention]:
    """Return {name: the convention that parses the most cells}, or {} if several parse all of them."""
    is_parsed = np.array([~np.isnan(values) for values in candidates.values()])
    counts = np.count_nonzero(is_parsed, axis=1)
    is_tie = (counts == np.count_nonzero(is_parsed.any(axis=0))).sum() > 1
    return {} if is_tie else {name: list(candidates)[counts.argmax()]}


def _get_missing_tokens(cells: Cells, column: ColumnSchema) -> set[str]:
    return {"", *(NA_TOKENS if column.has_na_tokens else ()), *column.missing_tokens, *cells.source.options.missing}


def _is_symbol(unit: str) -> bool:
    return bool(re.fullmatch(f"%|{CURRENCY}", unit))
