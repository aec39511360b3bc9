"""Convert one sheet of a workbook to CSV text."""

import csv
import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from functools import reduce
from itertools import islice
from pathlib import Path, PurePosixPath
from xml.etree import ElementTree

from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, MergedCellsNotSupported, SheetVisibleEnum

from deltaprop.files.tables.cells import Source, format_cell
from deltaprop.files.tables.layout import HEAD_ROWS, Row, find_header
from deltaprop.files.tables.names import find_name, fold_text
from deltaprop.files.tables.options import warn
from deltaprop.files.tables.text import check_expansion

MAX_SPARSE_CELLS = 1 << 22

_RANKED_ROWS, _MAX_COLUMNS_WITH_EMPTY = 20, 1000
_DIMENSION = re.compile(rb'dimension ref="\w+:([A-Z]+)(\d+)"')
_NON_EMPTY_CELL = re.compile(rb'[<:]c [^>]*?\br="([A-Z]+)(\d+)"[^>/]*>(?!</)')
_READ_ERRORS = (CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError)


def convert_sheet(path: Path, source: Source, expected_names: Sequence[str]) -> bytes:
    """Convert the requested sheet, or else the largest of the visible sheets that have the most `expected_names`."""
    try:
        members = _inspect_xlsx(path, source)
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible]
            if source.options.sheet is not None:
                names = [find_name(source.options.sheet, book.sheet_names, f"{path} has no sheet")]
            sheets, errors = [], []
            for name in names:
                try:
                    _check_extent(path, members.get(name))
                    sheets.append(_load_sheet(book, name))
                except (ValueError, OSError, *_READ_ERRORS) as error:
                    errors.append(f"Sheet {name!r} of {path} cannot be read: {str(error).rstrip('.')}.")
    except _READ_ERRORS as error:
        raise ValueError(f"{path} is not a workbook that can be read: {error}.") from None
    ranks = [_rank_sheet(sheet, expected_names) for sheet in sheets]
    best_rank = max(ranks, default=(0, 0))
    if not best_rank[1] or (errors and expected_names and not best_rank[0]):
        raise ValueError(errors[0] if errors else f"{path} is empty, in {' and '.join(map(repr, names))}.")
    sheet = sheets[ranks.index(best_rank)]
    if errors and not expected_names:
        warn(f"{errors[0]} Sheet {sheet.name!r} is read.")
    if len(names) > 1:
        source.notes.append(f"Read sheet {sheet.name!r}. {source.options.format_option('sheet')} selects another.")
    rows = [list(map(format_cell, row)) for row in sheet.to_python(skip_empty_area=False)]
    with suppress(MergedCellsNotSupported):
        _fill_merged_cells(rows, sheet.merged_cell_ranges, source, expected_names)
    if len(rows[0]) > _MAX_COLUMNS_WITH_EMPTY:  # A distant cell adds thousands of empty columns.
        rows = list(map(list, zip(*filter(any, zip(*rows, strict=True)), strict=True)))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().replace("\r\n", "\n").replace("\r", "\n").encode()


def _load_sheet(book: CalamineWorkbook, name: str) -> CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except MergedCellsNotSupported:
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _rank_sheet(sheet: CalamineSheet, expected_names: Sequence[str]) -> tuple[int, int]:
    head = {fold_text(format_cell(cell)) for row in sheet.to_python(nrows=_RANKED_ROWS) for cell in row if cell != ""}
    return len(head.intersection(map(fold_text, expected_names))), sheet.height * sheet.width


def _fill_merged_cells(
    rows: list[Row],
    ranges: list[tuple[tuple[int, int], tuple[int, int]]],
    source: Source,
    expected_names: Sequence[str],
) -> None:
    """Copy each range's value down, and in data rows also across. Titles and footnotes remain single cells."""
    head = list(islice((index for index, row in enumerate(rows) if any(row)), HEAD_ROWS))
    if not (ranges and head):
        return
    header_index = head[find_header([rows[index] for index in head], expected_names, source)]
    for (top, left), (bottom, right) in ranges:
        for row in rows[top : bottom + 1] if left < len(rows[0]) else ():
            end = min(right if top > header_index else left, len(row) - 1) + 1
            if any(row[:left]) or any(row[right + 1 :]):
                row[left:end] = [rows[top][left]] * (end - left)


def _inspect_xlsx(path: Path, source: Source) -> dict[str, str]:
    """Set the epoch of `source`, and return the archive member of each sheet. calamine exposes neither."""
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if "worksheets/" not in member.filename:
                check_expansion(path, member.file_size, member.compress_size)
        if not {"xl/workbook.xml", "xl/_rels/workbook.xml.rels"} <= set(archive.namelist()):
            return {}
        book, links = (
            ElementTree.fromstring(archive.read(f"xl/{name}")) for name in ("workbook.xml", "_rels/workbook.xml.rels")
        )
        if any(element.get("date1904") in ("1", "true") for element in book.iterfind("{*}workbookPr")):
            source.serial_epoch = datetime(1904, 1, 1)
        targets = {link.get("Id"): str(PurePosixPath("/xl", link.get("Target", "")))[1:] for link in links}
        return {
            sheet.get("name", ""): targets[value]
            for sheet in book.iterfind("{*}sheets/{*}sheet")
            for key, value in sheet.items()
            if key.endswith("}id") and targets.get(value) in archive.namelist()
        }


def _check_extent(path: Path, member_name: str | None) -> None:
    """calamine allocates the bounding rectangle of a sheet's values, so one distant cell can take gigabytes."""
    if member_name is None:
        return
    with zipfile.ZipFile(path) as archive, archive.open(member_name) as file:
        member = archive.getinfo(member_name)
        check_expansion("it", member.file_size, member.compress_size)
        max_cells, start = max(MAX_SPARSE_CELLS, member.file_size), file.read(4096)
        # The declared dimension includes cells that only have a format, so it can overstate the extent.
        if 0 < _measure_extent(_DIMENSION.findall(start))[0] <= max_cells:
            return
        cell_count, corner = _measure_extent(_NON_EMPTY_CELL.findall(start + file.read()))
    if cell_count > max_cells:
        raise ValueError(
            f"its values extend to {corner}, but the limit for a mostly empty sheet is {MAX_SPARSE_CELLS:,} cells. "
            "Delete the cells outside the table"
        )


def _measure_extent(references: list[tuple[bytes, bytes]]) -> tuple[int, str]:
    letters = max((column for column, _ in references), key=lambda column: (len(column), column), default=b"")
    row_count = max((int(row) for _, row in references), default=0)
    column_count = reduce(lambda count, letter: 26 * count + letter - ord("A") + 1, letters, 0)
    return column_count * row_count, f"{letters.decode()}{row_count}"
