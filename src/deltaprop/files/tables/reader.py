"""Open a table file of any format as columns of `Cells`. The content determines the format, not the file name."""

import os
import sys
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from deltaprop.files.tables.cells import Cells, Source, Table
from deltaprop.files.tables.conversion import convert_arrow
from deltaprop.files.tables.delimited import DelimitedTable
from deltaprop.files.tables.inference import infer_schema, map_columns
from deltaprop.files.tables.layout import get_column_name
from deltaprop.files.tables.names import find_name
from deltaprop.files.tables.options import DateOrder, DecimalMark, ReadOptions
from deltaprop.files.tables.parquet import ParquetTable
from deltaprop.files.tables.parsing import parse_text, parse_values
from deltaprop.files.tables.schema import ColumnType, Schema
from deltaprop.files.tables.text import MAX_STREAMING_DETECTION_BYTES, detect_encoding, get_chunk_encoding, read_chunks
from deltaprop.files.tables.workbook import convert_sheet

if TYPE_CHECKING:
    import polars as pl

_WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_ARRAY_MAGIC = (b"\x93NUMPY", b"\0\0\x08", b"\0\0\x09", b"\0\0\x0b", b"\0\0\x0c", b"\0\0\x0d", b"\0\0\x0e")


class TableFile:
    """`expected_names` identify the header and the sheet. With `is_streaming`, the file may be larger than memory."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        options: ReadOptions,
        expected_names: Sequence[str] = (),
        *,
        is_streaming: bool = True,
    ) -> None:
        self.path, self.source = Path(path), Source(os.fspath(path), options)
        self.encoding: str | None = None
        self._table = self._open_table(expected_names, MAX_STREAMING_DETECTION_BYTES if is_streaming else sys.maxsize)
        self.names = [get_column_name(self._table.names, index) for index in range(len(self._table.names))]
        self.unnamed = {name for name, text in zip(self.names, self._table.names, strict=True) if not text.strip()}
        self._indices, self._name_counts = {name: index for index, name in enumerate(self.names)}, Counter(self.names)

    def find_column(self, name: str) -> str:
        """Return the file's own form of a column name."""
        return find_name(name, self._indices, f"{self.path} has no column")

    def read_blocks(self, names: Sequence[str]) -> Iterator[Table]:
        """Yield the columns under the requested `names`, a few megabytes at a time."""
        indices = list(map(self._find_index, names))
        return self._convert_blocks(names, self._table.read_blocks(indices))

    def read_columns(self, names: Sequence[str], text_names: Collection[str]) -> Table:
        """Read all rows. The columns in `text_names` keep their text, even if it consists of numbers or dates."""
        blocks = self._table.read_all(list(map(self._find_index, names)), set(map(self._find_index, text_names)))
        (table,) = self._convert_blocks(names, blocks)
        return table

    def read_all(
        self, declared_names: Mapping[ColumnType, Sequence[str]], ignored_names: Collection[str]
    ) -> tuple[Table, Schema]:
        """Read the file and infer its schema. `declared_names` lists the columns that the user gave each type."""
        declared_types: dict[str, ColumnType] = {}
        for column_type, names in declared_names.items():
            for name in map(self.find_column, names):
                if declared_types.setdefault(name, column_type) != column_type:
                    raise ValueError(f"Column {name!r} cannot be both {declared_types[name]} and {column_type}.")
        ignored = set(map(self.find_column, ignored_names))
        if not (names := [name for name in self.names if name not in ignored]):
            raise ValueError(f"Every column of {self.path} is ignored.")
        table = self.read_columns(names, declared_types)
        # A separator at the end of each row produces a column with neither a name nor values.
        columns = {name: c for name, c in table.columns.items() if name not in self.unnamed or not c.missing_mask.all()}
        return Table(columns), infer_schema(list(columns.values()), declared_types)

    def _convert_blocks(self, names: Sequence[str], blocks: Iterator[tuple[Any, list[Any]]]) -> Iterator[Table]:
        table = None
        for row_numbers, arrays in blocks:
            columns = map_columns(self._convert_column, list(zip(names, arrays, strict=True)), len(row_numbers))
            for cells in columns:
                cells.row_numbers = row_numbers
            yield (table := Table(dict(zip(names, columns, strict=True))))
        if table is None:
            raise ValueError(f"{self.path} has a header but no rows.")

    def _convert_column(self, column: tuple[str, Any]) -> Cells:
        try:
            return convert_arrow(*column, self.source)
        except pa.ArrowInvalid as error:
            raise self.source.create_column_error(column[0], f"cannot be converted: {error}") from None

    def _find_index(self, name: str) -> int:
        if (count := self._name_counts[name := self.find_column(name)]) > 1:
            raise ValueError(f"{self.path} has {count} columns named {name!r}. Rename all but one.")
        return self._indices[name]

    def _open_table(self, expected_names: Sequence[str], max_detection_bytes: int) -> DelimitedTable | ParquetTable:
        path, source = self.path, self.source
        if path.exists() and not path.is_file() and not path.is_dir():
            raise ValueError(f"{path} is a pipe or a device, but a table is read more than once. Save it first.")
        with path.open("rb") as file:
            magic = file.read(8)
        if magic.startswith(_ARRAY_MAGIC):
            raise ValueError(f"{path} is an array, not a table with named columns.")
        if source.options.sheet is not None and not magic.startswith(_WORKBOOK_MAGIC):
            raise ValueError(f"{path} is not a workbook. Omit {source.options.format_option('sheet')}.")
        if magic.startswith(b"PAR1") and not magic[4:].replace(b"\t", b" ").decode("latin-1").isprintable():
            return ParquetTable(path, source)
        source.has_na_tokens = True
        if magic.startswith(_WORKBOOK_MAGIC):
            content = convert_sheet(path, source, expected_names)
            return DelimitedTable(lambda: iter([content]), "utf-8", source, expected_names, ",")
        self.encoding = encoding = source.options.encoding or detect_encoding(path, source, max_detection_bytes)
        chunk_encoding = get_chunk_encoding(encoding, source)
        table = DelimitedTable(partial(read_chunks, path, encoding, source), chunk_encoding, source, expected_names, "")
        source.separator = table.separator
        return table


def read_table(
    path: str | os.PathLike[str],
    *,
    categorical: Sequence[str] = (),
    numeric: Sequence[str] = (),
    date: Sequence[str] = (),
    ignore: Sequence[str] = (),
    missing: Sequence[str] = (),
    decimal: DecimalMark | None = None,
    date_order: DateOrder | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
) -> "pl.DataFrame":
    """Read a CSV, TSV, Parquet or xlsx file.

    Args:
        path: The file. Text may be gzipped.
        categorical: Columns to read as text.
        numeric: Columns to read as numbers. Their other cells become missing values.
        date: Columns to read as dates. Their other cells become missing values.
        ignore: Columns not to read.
        missing: Additional texts that mean a missing value.
        decimal: The decimal mark of columns whose numbers, such as 1,234, are valid with either.
        date_order: The order of dates such as 01/02/2024.
        sheet: The sheet of a workbook. The default is the largest visible one.
        encoding: The encoding of a text file. The default is to detect it.

    Returns:
        A Polars frame of floats, datetimes, booleans and text, with null for missing values.

    Raises:
        ValueError: The file is damaged or ambiguous. The message names the column, the row and the keyword to pass.
    """
    import polars as pl

    categorical, numeric, date, ignore, missing = (
        [names] if isinstance(names, str) else names for names in (categorical, numeric, date, ignore, missing)
    )
    options = ReadOptions(decimal, date_order, list(map(str, missing)), sheet, encoding, "read_table")
    file = TableFile(path, options, [*categorical, *numeric, *date, *ignore], is_streaming=False)
    table, schema = file.read_all({"text": categorical, "number": numeric, "date": date}, ignore)
    series = map_columns(lambda c: pl.Series(c.name, _parse_to_arrow(c, schema)), [*table.columns.values()], len(table))
    return pl.DataFrame(series)


def _parse_to_arrow(cells: Cells, schema: Schema) -> Any:
    column = schema.columns[cells.name]
    if column.type == "text":
        return parse_text(cells, column)
    if column.type == "date":
        values = parse_values(cells, column._replace(time_zone=None), schema)
        is_offset = column.time_zone is not None and column.time_zone.startswith(("+", "-"))  # Polars has only names.
        return pa.array(values, pa.timestamp("us", "UTC" if is_offset else column.time_zone))
    if column.type == "boolean" and cells.dtype_kind == "b":
        return pa.array(cells.values)
    values = parse_values(cells, column, schema)
    is_missing = np.isnan(values)
    return pa.array(values != 0 if column.type == "boolean" else values, mask=is_missing if is_missing.any() else None)
