"""Write blocks of rows as CSV or Parquet, with one block in memory at a time."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import polars as pl
import pyarrow.parquet as pq

from deltaprop.files.atomic import open_atomic
from deltaprop.files.spreadsheets import FORMULA_START, escape_formula

_PARQUET_SUFFIXES = (".parquet", ".pq")
_OTHER_FORMATS = (".xlsx", ".xls", ".ods", ".npy", ".json", ".gz", ".zip")


def validate_table_suffix(path: Path) -> str:
    """Return the suffix in lower case. Raise `ValueError` if it names a format that is not written."""
    if (suffix := path.suffix.lower()) in _OTHER_FORMATS:
        raise ValueError(f"A table cannot be written as {suffix}. End the name in .csv, .tsv or .parquet.")
    return suffix


def write_blocks(path: Path, blocks: Iterable[pl.DataFrame]) -> None:
    """Replace `path` atomically. Its suffix selects Parquet or TSV, and the default is CSV in UTF-8."""
    suffix = validate_table_suffix(path)
    with open_atomic(path) as file:
        if suffix in _PARQUET_SUFFIXES:
            _write_parquet(file, iter(blocks))
        else:
            file.writelines(text.encode() for text in format_csv(blocks, "\t" if suffix == ".tsv" else ","))


def format_csv(blocks: Iterable[pl.DataFrame], separator: str = ",", *, header: bool = True) -> Iterator[str]:
    """Yield the lines of each block, under one header. Numbers have the shortest form that round-trips."""
    for index, block in enumerate(blocks):
        escaped = block.with_columns(_escape_formulas(column) for column in block if column.dtype == pl.String)
        yield escaped.rename(escape_formula).write_csv(include_header=header and not index, separator=separator)


def _escape_formulas(text: pl.Series) -> pl.Series:
    candidates = text.filter(text.str.contains(FORMULA_START)).unique()
    return text.replace({cell: escape_formula(cell) for cell in candidates}) if len(candidates) else text


def _write_parquet(file: BinaryIO, blocks: Iterator[pl.DataFrame]) -> None:
    first = next(blocks).to_arrow()
    with pq.ParquetWriter(file, first.schema, compression="zstd") as writer:
        for table in chain([first], map(pl.DataFrame.to_arrow, blocks)):
            writer.write_table(table)
