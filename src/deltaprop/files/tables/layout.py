"""Find the data rows of a text file or a sheet: below the title and header, without empty rows, totals or footnotes."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from deltaprop.files.tables.cells import MISSING_TOKENS, Array, Source, format_cell, get_utf8_bytes
from deltaprop.files.tables.conversion import convert_arrow
from deltaprop.files.tables.names import fold_text, normalize_name
from deltaprop.files.tables.options import warn

type Row = list[str]

MAX_COLUMNS = 100_000
HEAD_ROWS = 100
NUMBER_LIKE = re.compile(r"\W*\d[\d\W]*")

_MIN_HEADER_SCORE = 0.7  # Of the best row's. A header may have an unnamed column, but export details score less.
_MAX_FOOTER_ROWS, _TAIL_ROWS, _RETAINED_CELLS = 10, 30, 1 << 18
_LABEL_COLUMNS, _MAX_NESTED_GROUPS, _SUM_TOLERANCE = 4, 256, 2e-3
_YEAR, _FRACTION = re.compile(r"(19|20)\d\d"), re.compile(r"-?\d+[.,]\d+")
_TOTAL = r"(?i)\b(grand |sub-?|zwischen|gesamt|teil)?(totals?|totale|totaal|sum|summe|gesamt|ergebnis)\b:?"
_UNIT = re.compile(r"(?!-?inf$)(\W?1/(?=\D))?\D{0,30}((?<=[a-z^])[23]\D{0,9})?")  # Such as kg, 1/s, m2 or nothing.
_TOTAL_STEMS = (b"tota", b"sum", b"gesamt", b"ergebnis")
_LOWERCASE_BIT = 0x20


def check_column_count(count: int, source: Source) -> None:
    if count > MAX_COLUMNS:
        raise ValueError(f"{source.name} has {count:,} columns, which is more than the limit of {MAX_COLUMNS:,}.")


def get_column_name(names: Sequence[str], index: int) -> str:
    return normalize_name(names[index]) or f"column {index + 1}"


def find_header(rows: Sequence[Row], expected_names: Sequence[str], source: Source) -> int:
    """Return the index of the first row that is nearly full of words, among those with the most `expected_names`."""
    check_column_count(max(map(len, rows)), source)
    name_counts = [0] * len(rows)
    if expected := set(map(fold_text, expected_names)):
        folded_rows = [tuple(map(fold_text, row)) for row in rows]
        # A name that recurs in its column is a value.
        counts = Counter(cell for row in set(folded_rows) for cell in enumerate(row) if cell[1] in expected)
        name_counts = [len({cell[1] for cell in enumerate(row) if counts[cell] == 1}) for row in folded_rows]
    candidates = [index for index, count in enumerate(name_counts) if count == max(name_counts)]
    if _score_header(rows[candidates[0]]) >= _MIN_HEADER_SCORE * 2 * max(map(len, rows)):  # No row can score more.
        return candidates[0]
    scores = {index: _score_header(rows[index]) for index in candidates}
    return next(index for index, score in scores.items() if score >= _MIN_HEADER_SCORE * max(scores.values()))


def starts_with_units(rows: Sequence[Row], source: Source) -> bool:
    """Whether the first row has units or dashes above the columns of numbers, and nothing that looks like data."""
    if len(rows) < 3 or not all(_UNIT.fullmatch(cell.strip()) for cell in rows[0]):
        return False
    missing_tokens, units, labels = MISSING_TOKENS | {*source.options.missing}, set[str](), set[str]()
    for first, *others in (map(str.strip, column) for column in zip(*rows, strict=True)):
        values = set(others) - missing_tokens
        if first in values:
            return False
        if first not in missing_tokens or first == "---":
            (units if values and all(map(NUMBER_LIKE.fullmatch, values)) else labels).add(first)
    # Beside a label, one repeated word is more likely a missing value, such as "unknown".
    return len(units) > any(label.strip("-") for label in labels)


def check_header(header: Row, row_number: int, expected_names: Sequence[str], source: Source) -> None:
    cells = _drop_empty_cells(header)
    has_numbers = any(map(_FRACTION.fullmatch, cells)) or all(map(NUMBER_LIKE.fullmatch, cells))
    if has_numbers and set(map(fold_text, expected_names)).isdisjoint(map(fold_text, cells)):
        raise ValueError(f"{source.name} has numbers in row {row_number}, where column names should be. Add a header.")


class RowFilter:
    """Removes and reports the rows that are not data. Its tables end with the columns "row" and "width"."""

    def __init__(self, names: Row, header_number: int, source: Source) -> None:
        self._width, self._header_number, self._source = len(names), header_number, source
        self._named_width = max(number for number, name in enumerate(names, 1) if name.strip())
        self._last_number, self._empty_count = header_number, 0
        self._total_numbers: list[int] = []

    def apply(self, tables: Iterable[Any], is_streaming: bool) -> Iterator[Any]:
        """Yield the non-empty tables. When streaming, the last rows are retained until a subtotal or the end."""
        retained, retained_count = None, max(_TAIL_ROWS, _RETAINED_CELLS // self._width)
        for table in filter(len, map(self._drop_empty_rows, tables)):
            retained = table if retained is None else pa.concat_tables([retained, table])
            end = len(retained) - retained_count
            if indices := _find_subtotals(retained, self._width):
                self._total_numbers += retained["row"].take(indices).to_pylist()
                retained = retained.take(np.delete(np.arange(len(retained)), indices))
                end = max(end - len(indices), indices[-1] + 1 - len(indices))
            if is_streaming and end > 0:
                yield self._check_widths(retained[:end])
                retained = retained[end:]
        if retained and (retained := self._drop_footer(retained)):
            yield self._check_widths(retained)
        if self._empty_count:
            self._source.notes.append(f"Empty rows left out: {self._empty_count:,}.")
        if totals := self._total_numbers:
            warn(f"Rows of totals left out of {self._source.name}: {len(totals):,}. The first is row {totals[0]}.")

    def _drop_empty_rows(self, table: Any) -> Any:
        # Parsed columns are the fastest to test.
        first, *others = sorted(table.columns[: self._width], key=lambda column: column.type == pa.string())
        indices = np.flatnonzero(_find_blanks(first))
        for column in others:
            indices = indices[_find_blanks(column.take(indices))] if len(indices) else indices
        if len(indices := indices[table["width"].take(indices).to_numpy() <= self._width]):
            table = table.take(np.delete(np.arange(len(table)), indices))
        if not len(table):
            return table
        numbers = np.arange(self._last_number + 1, table["row"][-1].as_py() + 1) if self._width == 1 else None
        if numbers is not None and len(numbers) > len(table):  # In a table of one column, they are missing values.
            table = table.take(pc.index_in(numbers, table["row"]))
            table = pa.table({"0": table["0"].fill_null(""), "row": numbers, "width": table["width"].fill_null(1)})
        self._empty_count += table["row"][-1].as_py() - self._last_number - len(table)
        self._last_number = table["row"][-1].as_py()
        return table

    def _drop_footer(self, table: Any) -> Any:
        (last_row,) = _format_rows(table[-1:], self._width)
        if not self._is_note(last_row) and not _is_final_total(last_row, []):
            return table
        tail = table[-_TAIL_ROWS:]
        rows, numbers, widths = _format_rows(tail, self._width), tail["row"].to_pylist(), tail["width"].to_pylist()
        end = len(rows)
        while end and len(rows) - end < _MAX_FOOTER_ROWS and self._is_note(rows[end - 1]):
            end -= 1
        # A single cell may be a row with many missing values, unless the row is short or follows an empty row.
        previous = [max([self._header_number, *self._total_numbers]), *numbers]
        while end < len(rows) and widths[end] >= self._named_width and numbers[end] <= previous[end] + 1:
            end += 1
        if end < len(rows):
            first_cell = _drop_empty_cells(rows[end])[0][:40]
            warn(f"Notes left out of {self._source.name}, from row {numbers[end]} ({first_cell!r}) on.")
        if end and numbers[end - 1] > self._header_number + 1 and _is_final_total(rows[end - 1], rows[: end - 1]):
            end -= 1
            self._total_numbers.append(numbers[end])
        return table[: len(table) - len(rows) + end]

    def _is_note(self, row: Row) -> bool:
        has_label = self._named_width > 1 and not NUMBER_LIKE.fullmatch(row[0])
        return not _drop_empty_cells(row[has_label : self._named_width]) and self._width > 1

    def _check_widths(self, table: Any) -> Any:
        """A missing or an extra separator shifts the cells that follow it."""
        widths = table["width"].to_numpy()
        if len(invalid := np.flatnonzero((widths < self._named_width) | (widths > self._width))):
            raise ValueError(
                f"{self._source.name} has {widths[invalid[0]]} cells in row {table['row'][invalid[0]]}, but "
                f"{self._named_width} in its header, row {self._header_number}. "
                "Give each row a cell for each column, and quote the cells that contain the separator."
            )
        return table


def _find_subtotals(table: Any, width: int) -> list[int]:
    """Return the indices of the rows with a label such as "Boston Total" whose numbers sum the rows above."""
    label_columns: dict[int, int] = {}
    word_columns = ((index, column) for index, column in enumerate(table.columns[:width]) if _has_letters(column))
    for index, column in islice(word_columns, _LABEL_COLUMNS):
        buffers = ((get_utf8_bytes(chunk) | _LOWERCASE_BIT).tobytes() for chunk in column.chunks)
        if any(stem in buffer for buffer in buffers for stem in _TOTAL_STEMS):
            matches = np.flatnonzero(pc.match_substring_regex(column, _TOTAL).to_numpy())
            label_columns = dict.fromkeys(matches.tolist(), index) | label_columns
    if not (indices := sorted(label_columns)):
        return []
    rows, rows_above = (_format_rows(table.take(np.maximum(indices, offset) - offset), width) for offset in (0, 1))
    numeric = [index for index in range(width) if any(NUMBER_LIKE.fullmatch(row[index]) for row in rows)]
    values = np.zeros((len(table), len(numeric), 2))  # With each decimal mark.
    for position, index in enumerate(numeric):
        values[:, position] = np.nan_to_num(convert_arrow("", table.column(index), Source()).numbers[:2]).T
    cumulative_sums, removed_sum, subtotals = values.cumsum(axis=0), np.zeros_like(values[0]), list[int]()
    group_starts = [removed_sum]  # The sums of the data rows before each group.
    data_labels: set[str] = set()  # Such as the product "Colgate Total".
    for index, row, above in zip(indices, rows, rows_above, strict=True):
        label, pairs = row[label_columns[index]], zip(row, above, strict=True)
        has_own_text = not all(cell in ("", label, other) or NUMBER_LIKE.fullmatch(cell) for cell, other in pairs)
        if not index or has_own_text or label in data_labels:
            data_labels.add(label)
            continue
        group_name = re.sub(rf"{_TOTAL}( for| of)?", "", label).strip(" -:")
        names_group = group_name in {*above} - {""}
        total, own = cumulative_sums[index - 1] - removed_sum, values[index]
        group_sums = total - np.array(group_starts[-_MAX_NESTED_GROUPS:])
        is_equal = (own != 0) & (np.abs(group_sums - own) <= _SUM_TOLERANCE * np.abs(own))
        if group_name and not names_group:  # A 0/1 target beside the category "total loss" often equals a sum.
            is_equal &= own != 1
        is_sum = 2 * is_equal.any(axis=2).sum(axis=1).max() >= max(own.any(axis=1).sum(), 1)
        # A total of averages, or of formulas that have no stored result, is recognised by its label.
        if (is_sum and (index > 1 or names_group)) or (names_group and row.count("") > above.count("")):
            subtotals.append(index)
            group_starts.append(total)
            removed_sum = removed_sum + own
        else:
            data_labels.add(label)
    # A label that is data in most of its rows equals a sum only by coincidence.
    labels = {index: row[label_columns[index]] for index, row in zip(indices, rows, strict=True)}
    counts, subtotal_counts = Counter(labels.values()), Counter(map(labels.get, subtotals))
    return [index for index in subtotals if 2 * subtotal_counts[labels[index]] >= counts[labels[index]]]


def _has_letters(column: Any) -> bool:
    """Digits, punctuation and the E of an exponent precede the letters of each total's label in ASCII."""
    return column.type == pa.string() and any(
        get_utf8_bytes(chunk).max(initial=0) > ord("E") for chunk in column.chunks
    )


def _is_final_total(row: Row, rows_above: list[Row]) -> bool:
    """Whether `row` has a label such as "Total" that the rows above do not use, and otherwise only numbers."""
    label, *others = dict.fromkeys(_drop_empty_cells(row) or [""])
    has_form = re.fullmatch(_TOTAL, label) and others and all(map(NUMBER_LIKE.fullmatch, others))
    return bool(has_form) and label not in chain.from_iterable(rows_above)


def _score_header(row: Row) -> int:
    """A word or a year counts twice. A number, a missing value and the empty cell above an index count once."""
    cells = _drop_empty_cells(row)
    values = [
        cell for cell in cells if cell in MISSING_TOKENS or (NUMBER_LIKE.fullmatch(cell) and not _YEAR.fullmatch(cell))
    ]
    return 2 * len(cells) - len(values) + (not row[0].strip())


def _find_blanks(column: Any) -> Array:
    is_blank = pc.equal(pc.utf8_trim(column, " \t\0\x1a\u00a0"), "") if column.type == pa.string() else column.is_null()
    return np.asarray(is_blank.to_numpy())


def _format_rows(table: Any, width: int) -> list[Row]:
    columns = (column.to_pylist() for column in table.columns[:width])
    return [[format_cell(cell).strip() for cell in row] for row in zip(*columns, strict=True)]


def _drop_empty_cells(row: Row) -> Row:
    return list(filter(None, map(str.strip, row)))
