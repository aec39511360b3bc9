"""Read a Parquet file with Arrow."""

import io
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import batched
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from deltaprop.files.tables.cells import Source
from deltaprop.files.tables.layout import check_column_count
from deltaprop.files.tables.thrift import remove_group_annotations

BLOCK_CELLS, MIN_BLOCK_ROWS = 1 << 19, 1024

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")
_READ_ERRORS = (pa.ArrowException, OSError, ValueError)
_MAX_DICTIONARY_BYTES_PER_ROW = 3


class ParquetTable:
    """Rows are numbered from 1."""

    def __init__(self, path: Path, source: Source) -> None:
        self._path, self._source = path, source
        try:
            self._metadata, schema = _read_footer(path)
            self._groups = list(map(self._metadata.row_group, range(self._metadata.num_row_groups)))
            if (row_count := sum(group.num_rows for group in self._groups)) < self._metadata.num_rows:
                raise OSError(f"it has {row_count:,} rows, but its footer declares {self._metadata.num_rows:,}")
            self._fields = [field for field in schema if not _PANDAS_INDEX.fullmatch(field.name)]
        except _READ_ERRORS as error:
            raise ValueError(
                f"{path} is a truncated, damaged or unsupported Parquet file: {_get_cause(error)}."
            ) from None
        if len(self._fields) < len(schema):
            source.notes.append("The unnamed pandas index is left out.")
        self.names: list[str] = [field.name for field in self._fields]
        check_column_count(len(self.names), source)

    def read_blocks(self, indices: Sequence[int]) -> Iterator[tuple[range, list[Any]]]:
        """Yield the row numbers and the columns at `indices`, a few megabytes at a time."""
        return self._read_rows(indices, max(BLOCK_CELLS // len(indices), MIN_BLOCK_ROWS), buffer_size=1 << 16)

    def read_all(self, indices: Sequence[int], text_indices: Collection[int]) -> Iterator[tuple[range, list[Any]]]:
        return self._read_rows(indices, 1 << 100, buffer_size=0)

    def _read_rows(self, indices: Sequence[int], max_rows: int, buffer_size: int) -> Iterator[tuple[range, list[Any]]]:
        fields = [self._fields[index] for index in indices]
        for field in fields:
            extension = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
            # The storage values of an unknown extension type would be misread as numbers.
            if extension not in ("", "arrow.json", "arrow.uuid") or pa.types.is_nested(field.type):
                raise self._source.create_type_error(field.name, extension or field.type)
        names, start = [field.name for field in fields], 0
        options = {
            "metadata": self._metadata,
            "read_dictionary": self._find_dictionary_columns(fields),
            "buffer_size": buffer_size,
            "pre_buffer": False,
            "coerce_int96_timestamp_unit": "us",
            "page_checksum_verification": True,
        }
        groups_per_block = max_rows // max([1, *(group.num_rows for group in self._groups)])
        with pa.OSFile(str(self._path)) as stream, pq.ParquetFile(stream, **options) as file:
            for groups in batched(range(len(self._groups)), min(groups_per_block, len(self._groups)) or 1):
                rows = range(start, start + sum(self._groups[index].num_rows for index in groups))
                for block in filter(len, self._read_groups(file, groups, rows, names, max_rows)):
                    yield range(start + 1, (start := start + len(block)) + 1), [block[name] for name in names]

    def _read_groups(
        self, file: Any, groups: Sequence[int], rows: range, names: list[str], max_rows: int
    ) -> Iterator[Any]:
        """Yield exactly the `rows` of some row groups. After an error, read the columns singly to find its cause."""
        count, is_one_block = 0, len(rows) <= max_rows
        with suppress(*_READ_ERRORS):
            blocks = (
                [file.read_row_groups(groups, names)] if is_one_block else file.iter_batches(max_rows, groups, names)
            )
            for block in blocks:
                block.validate(full=True)  # Arrow does not otherwise check that text is UTF-8.
                if is_one_block and len(block) != len(rows):
                    break
                yield block
                count += len(block)
        if count != len(rows):
            yield pa.table({name: self._read_column(file, groups, rows, name) for name in names})[count:]

    def _read_column(self, file: Any, groups: Sequence[int], rows: range, name: str) -> Any:
        import polars as pl

        try:
            column = file.read_row_groups(groups, [name])[name]
            if len(column) < len(rows):  # Arrow takes a page without values, which is valid, for the end of the column.
                frame = pl.scan_parquet(self._path, glob=False).select(pl.selectors.by_name(name))
                column = frame.slice(rows.start, len(rows)).collect().to_arrow()[name]
            column.validate(full=True)
            if len(column) != len(rows):
                raise OSError(f"it has {len(column):,} readable rows where the footer declares {len(rows):,}")
        except (*_READ_ERRORS, pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise self._source.create_column_error(name, f"is damaged or unsupported: {_get_cause(error)}") from None
        return column

    def _find_dictionary_columns(self, fields: list[Any]) -> list[str]:
        """Return the text columns with few distinct values, which are faster to read without decoding them."""
        names = {field.name for field in fields if field.type in (pa.string(), pa.large_string())}
        schema = self._metadata.schema
        for index in range(len(schema)) if names else ():
            if (name := schema.column(index).path) in names and any(
                chunk.total_uncompressed_size > _MAX_DICTIONARY_BYTES_PER_ROW * chunk.num_values
                or any("DELTA" in encoding for encoding in chunk.encodings)
                for chunk in (group.column(index) for group in self._groups)
            ):
                names.remove(name)
        return list(names)


def _read_footer(path: Path) -> tuple[Any, Any]:
    """Return the file's metadata and its Arrow schema."""
    with pa.OSFile(str(path)) as stream:
        try:
            file = pq.ParquetFile(stream)
        except _READ_ERRORS as error:
            try:
                stream.seek(-8, os.SEEK_END)
                trailer = stream.read(8)
                stream.seek(-8 - (size := int.from_bytes(trailer[:4], "little")), os.SEEK_END)
                file = pq.ParquetFile(io.BytesIO(b"PAR1" + remove_group_annotations(stream.read(size)) + trailer))
            except _READ_ERRORS:
                raise error from None
        return file.metadata, file.schema_arrow


def _get_cause(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(".")
