"""Parse delimited text: with Arrow where the lines are regular, and otherwise with the `csv` module."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain, islice, tee
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from deltaprop.files.tables import layout
from deltaprop.files.tables.cells import NA_TOKENS, Source, get_utf8_bytes, shows_decimal_mark
from deltaprop.files.tables.inference import map_columns
from deltaprop.files.tables.options import warn
from deltaprop.files.tables.text import MAX_LINE_BYTES, create_decoding_error

_SEPARATORS = "\t;|,"  # A tie goes to the one that is least likely to occur within a cell.
_UNQUOTED_SEPARATORS = "\t|"  # Files with these often have no quoting, so that a quote is text.
_MAX_HEAD_LINES, _SEPARATOR_SAMPLE_LINES, _MAX_CELL_LINES = 10_000, 200, 100_000
_LINE = re.compile(rb"[ \n]*\n|[^\n]+\n")  # Consecutive empty lines count as one, so that millions take no time.
_NA_TOKEN_ARRAY = pa.array(NA_TOKENS)
_FRACTION = r"-?[0-9]+(?:[{}][0-9]+)?(?:[eE][+-]?[0-9]+)?"
_NATIVE_FORMATS = {  # For each, the Arrow type and a pattern for lines of sample cells.
    name: (data_type, re.compile(rf"(?:(?:{pattern})\n)+"))
    for name, data_type, pattern in [
        ("integer", pa.int64(), r"-?[0-9]{1,15}"),
        (".", pa.float64(), _FRACTION.format(".")),
        (",", pa.float64(), _FRACTION.format(",")),
        ("date", pa.timestamp("us"), r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,6})?)?)?"),
        ("boolean", pa.bool_(), "true|True|TRUE|false|False|FALSE"),
    ]
}


class _IrregularTextError(Exception):
    """Arrow cannot parse some lines with the requested column types."""


class DelimitedTable:
    """`read_chunks` yields complete lines in `encoding`. `expected_names` identify the header. Rows count from 1."""

    def __init__(
        self,
        read_chunks: Callable[[], Iterator[bytes]],
        encoding: str,
        source: Source,
        expected_names: Sequence[str],
        separator: str,
    ) -> None:
        self._read_chunks, self._encoding, self._source = read_chunks, encoding, source
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
        lines, sample = tee(map(self._decode, islice(io.BytesIO(next(read_chunks(), b"")), _MAX_HEAD_LINES)))
        self.separator = separator or _detect_separator([*islice(filter(str.strip, sample), _SEPARATOR_SAMPLE_LINES)])
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True)
        rows = ((number, reader.line_num, row) for number, row in enumerate(reader, 1) if "".join(row).strip())
        if not (head := list(islice(rows, layout.HEAD_ROWS))):
            raise ValueError(f"{source.name} is empty, or has no header in its first {_MAX_HEAD_LINES:,} lines.")
        index = layout.find_header([row for *_, row in head], expected_names, source)
        self._header_number, self._header_line_count, self.names = head[index]
        layout.check_header(self.names, self._header_number, expected_names, source)
        self._sample_rows = [row for *_, row in head[index + 1 :] if len(row) == len(self.names)]
        if index:
            source.notes.append(f"The header is row {self._header_number}. The rows above it are left out.")
        if layout.starts_with_units(self._sample_rows, source) and self._sample_rows[0] is head[index + 1][2]:
            self._header_number, self._header_line_count, _ = head[index + 1]
            units = self.separator.join(self._sample_rows.pop(0))
            warn(f"A row of units is left out of {source.name}: row {self._header_number} ({units[:40]!r}).")

    def read_blocks(self, indices: Sequence[int]) -> Iterator[tuple[Any, list[Any]]]:
        """Yield the row numbers and the text columns at `indices`, a few megabytes at a time."""
        return self._select_data_rows(self._parse_chunks({}, "."), indices)

    def read_all(self, indices: Sequence[int], text_indices: Collection[int]) -> Iterator[tuple[Any, list[Any]]]:
        """Yield one block. Arrow parses numbers, ISO dates and booleans directly, except at `text_indices`."""
        formats = {index: self._select_format(index) for index in indices if index not in text_indices}
        mark = max(".,", key=list(formats.values()).count)
        # Integers are cast later, because one may have a leading zero. The first column may hold row labels.
        native_formats = {mark, "date", "boolean"}
        types = {index: _NATIVE_FORMATS[name][0] for index, name in formats.items() if index and name in native_formats}
        try:
            tables = list(self._parse_chunks(types, mark))
        except _IrregularTextError:
            types, tables = {}, list(self._parse_chunks({}, "."))
        for index in (index for index in types if formats[index] == mark):
            self._source.decimal_marks[layout.get_column_name(self.names, index)] = "comma" if mark == "," else "point"

        def cast_column(pair: tuple[int, Any]) -> Any:
            return _cast_integers(pair[1]) if formats.get(pair[0]) == "integer" else pair[1]

        for numbers, columns in self._select_data_rows(tables and [pa.concat_tables(tables)], indices, False):
            yield numbers, map_columns(cast_column, list(zip(indices, columns, strict=True)), len(numbers))

    def _select_data_rows(self, tables: Any, indices: Sequence[int], is_streaming: bool = True) -> Iterator[Any]:
        for table in layout.RowFilter(self.names, self._header_number, self._source).apply(tables, is_streaming):
            yield table["row"].to_numpy(), [table.column(index) for index in indices]

    def _select_format(self, index: int) -> str:
        """Return the key in `_NATIVE_FORMATS` that a column's first rows match, or ""."""
        texts = [row[index] for row in self._sample_rows if row[index] not in NA_TOKENS]
        lines = "\n".join([*texts, ""])
        for name, (data_type, pattern) in _NATIVE_FORMATS.items() if not self._source.options.missing else ():
            if pattern.fullmatch(lines) and (data_type != pa.float64() or any(map(shows_decimal_mark, texts))):
                return name
        return ""

    def _parse_chunks(self, types: dict[int, Any], decimal_point: str) -> Iterator[Any]:
        """Yield tables with the columns "0", "1", ..., each row's number in "row" and its cell count in "width"."""
        width, chunks, last_number = len(self.names), _prefetch(self._read_chunks()), self._header_number
        schema = pa.schema((str(index), types.get(index, pa.string())) for index in range(width))
        options = (
            pyarrow.csv.ReadOptions(column_names=schema.names, block_size=max(1 << 20, width << 9)),
            pyarrow.csv.ParseOptions(delimiter=self.separator),
            pyarrow.csv.ConvertOptions(
                column_types=schema,
                null_values=NA_TOKENS,
                decimal_point=decimal_point,
                check_utf8=self._encoding == "utf-8",
            ),
        )
        first_chunk = b"".join(next(chunks).split(b"\n", self._header_line_count)[self._header_line_count :])
        for chunk in filter(None, chain([first_chunk], chunks)):
            if parsed := self._parse_regular_lines(chunk, options):
                table, row_offsets, row_count = parsed
                widths = np.full(len(table), width)
            elif types:
                raise _IrregularTextError
            else:
                numbered_rows = dict(self._parse_irregular_lines(chunk, chunks, last_number))
                row_offsets = np.array([number - last_number - 1 for number, row in numbered_rows.items() if row], int)
                rows, row_count = list(filter(None, numbered_rows.values())), max(numbered_rows) - last_number
                widths = np.array(
                    [len(row) if any(map(str.strip, row[width:])) else min(len(row), width) for row in rows]
                )
                columns = zip(*(row[:width] + [""] * (width - len(row)) for row in rows), strict=True)
                table = pa.table(list(columns), schema=schema) if rows else schema.empty_table()
            table = table.append_column("row", pa.array(last_number + 1 + row_offsets, pa.int64()))
            yield table.append_column("width", pa.array(widths, pa.int64()))
            last_number += row_count

    def _parse_regular_lines(self, chunk: bytes, options: tuple[Any, ...]) -> tuple[Any, Any, int] | None:
        """Return the table, its rows' line indices and the line count, if each non-empty line is one complete row."""
        if b'"' in chunk:  # Arrow accepts an unclosed quote, which merges rows.
            end = f"{self.separator}\n"
            pattern = rf'\A(?:(?:"(?:[^"\n]|"")*"|[^" {end}][^{end}]*|[^"{end}]*)[{end}])*\z'
            if not pc.match_substring_regex(pa.scalar(chunk), pattern).as_py():
                return None
        with suppress(pa.ArrowInvalid):
            table = pyarrow.csv.read_csv(pa.py_buffer(chunk), *options)
            if self._encoding != "utf-8":
                table = pa.table(list(map(self._decode_column, table.columns)), schema=table.schema)
            is_line_end = np.frombuffer(chunk, np.uint8) == ord("\n")
            if (line_count := int(np.count_nonzero(is_line_end))) == len(table):
                return table, np.arange(line_count), line_count
            offsets = np.flatnonzero(~np.append(True, is_line_end[:-1])[is_line_end])
            return (table, offsets, line_count) if len(offsets) == len(table) else None
        return None

    def _parse_irregular_lines(
        self, chunk: bytes, chunks: Iterator[bytes], last_number: int
    ) -> Iterator[tuple[int, list[str]]]:
        """Yield the numbered rows of `chunk`, and of the following `chunks` if a quoted cell continues there."""
        pending, consumed = deque(_LINE.findall(chunk)), list[bytes]()
        # Only a strict reader detects an unclosed quote, but it rejects spaces after a closing one.
        padded_quote = re.compile(rf'(?<!")((?:"")*") +(?=[{self.separator}\n])')

        def read_line() -> str:
            if len(consumed) > _MAX_CELL_LINES:
                raise csv.Error
            if not pending:
                pending.extend(_LINE.findall(next(chunks, b"")))
            consumed.append(pending.popleft() if pending else b"")
            line = self._decode(consumed[-1])
            return padded_quote.sub(r"\1", line) if '" ' in line else line

        def create_reader() -> Iterator[list[str]]:
            return csv.reader(iter(read_line, ""), delimiter=self.separator, skipinitialspace=True, strict=True)

        reader = create_reader()
        while pending:
            if not pending[0].strip(b" \n"):
                yield (last_number := last_number + pending.popleft().count(b"\n")), []
                continue
            last_number += 1
            consumed.clear()
            try:
                row = next(reader)
                has_literal_quote = (len(consumed) > 1 and self._are_separate_rows(consumed, last_number)) or (
                    len(row) < len(self.names) and self._is_unquoted_row(consumed[0])
                )
            except csv.Error:
                if not (has_literal_quote := self._is_unquoted_row(consumed[0])):
                    raise ValueError(
                        f"{self._source.name} has a quote in row {last_number} that is not closed at the end of its "
                        "cell. Remove it, or quote the cell and double the quotes within."
                    ) from None
            if has_literal_quote:
                pending.extendleft(filter(None, reversed(consumed[1:])))
                row, reader = self._decode(consumed[0])[:-1].split(self.separator), create_reader()
            yield last_number, row

    def _are_separate_rows(self, lines: list[bytes], row_number: int) -> bool:
        """Whether the lines of one quoted row are rows of a file that does not escape its quotes."""
        lines = [line for line in lines if line.strip()]
        if len(self.names) == 1 or not all(map(self._has_header_width, lines)):
            return False
        first, *others = (
            [bool(layout.NUMBER_LIKE.fullmatch(cell)) for cell in self._decode(line).split(self.separator)]
            for line in lines
        )
        if self.separator in _UNQUOTED_SEPARATORS and first in others:
            return True
        if first in others or len(others) > 1:
            warn(f"A quote in row {row_number} of {self._source.name} joins {len(lines)} lines that look like rows.")
        return False

    def _is_unquoted_row(self, line: bytes) -> bool:
        return self.separator in _UNQUOTED_SEPARATORS and self._has_header_width(line)

    def _has_header_width(self, line: bytes) -> bool:
        return line.count(self.separator.encode()) == len(self.names) - 1

    def _decode_column(self, column: Any) -> Any:
        if column.type != pa.string() or all(get_utf8_bytes(chunk).max(initial=0) < 128 for chunk in column.chunks):
            return column
        encoded = column.combine_chunks().view(pa.binary()).dictionary_encode()
        return pa.array(map(self._decode, encoded.dictionary.to_pylist()), pa.string()).take(encoded.indices)

    def _decode(self, content: bytes) -> str:
        try:
            return content.decode(self._encoding)
        except UnicodeError:
            raise create_decoding_error(self._source) from None


def _cast_integers(text: Any) -> Any:
    """Return `text` unchanged if a cell has a leading zero or is no integer."""
    with suppress(pa.ArrowInvalid):
        others = text.filter(pc.or_(pc.less(text, "1"), pc.greater(text, ":")))  # Those that start with no 1 to 9.
        if not pc.any(pc.match_substring_regex(others, "^-?0.")).as_py():
            has_missing = pc.any(pc.is_in(others, _NA_TOKEN_ARRAY)).as_py()
            return (pc.if_else(pc.is_in(text, _NA_TOKEN_ARRAY), None, text) if has_missing else text).cast(pa.int64())
    return text


def _prefetch(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Read and decode the next chunk while the current one is parsed."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, chunks, b"")
        while chunk := future.result():
            future = executor.submit(next, chunks, b"")
            yield chunk


def _detect_separator(lines: list[str]) -> str:
    """Return the separator that splits the most rows into the same number of cells."""
    counts = {}
    for separator in _SEPARATORS:
        widths = Counter(map(len, csv.reader(lines, delimiter=separator, skipinitialspace=True)))
        counts[separator] = max((count for width, count in widths.items() if width > 1), default=0)
    return max(counts, key=counts.__getitem__) if any(counts.values()) else ","
