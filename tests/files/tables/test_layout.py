"""Rows that are left out, and data rows that resemble them."""

import pytest

from deltaprop.files.tables.options import ReadOptions, TableWarning
from deltaprop.files.tables.reader import TableFile

ROWS = [(f"s{index % 4}", index + 0.5, 3 * index) for index in range(40)]


def format_rows(rows, separator=","):
    return "".join(separator.join(map(str, row)) + "\n" for row in rows)


@pytest.mark.parametrize("units", [",kg,kg", "-,[m2],(1/s)", "text,°C,%", ",,EUR", "----,---,---"])
def test_row_of_units_is_left_out_with_a_warning(read, write, units):
    content = f"site,a,b\n{units}\n{format_rows(ROWS)}"
    with pytest.warns(TableWarning, match="row of units is left out .* row 2"):
        assert list(zip(*read(content).values(), strict=True)) == ROWS
    with pytest.warns(TableWarning, match="row of units"):
        (block,) = TableFile(write(content), ReadOptions()).read_blocks(["a"])
    assert list(block.columns["a"].row_numbers) == list(range(3, 43))


@pytest.mark.parametrize("row", ["s9,NA,-", "s9,x,3", "s1,x,y", "sx,x,x", ",1e-05,2e-05"])
def test_first_data_row_is_not_a_row_of_units(read, row):
    assert len(read(f"site,a,b\n{row}\n{format_rows(ROWS)}", numeric=["a", "b"])["site"]) == 41


def test_subtotal_label_is_found_after_many_numeric_columns(read):
    rows = [(1, 2, 3, 4, city, units) for city in ("Ayr", "Rye") for units in range(1, 9)]
    content = f"a,b,c,d,city,n\n{format_rows(rows[:8])},,,,Ayr Total,36\n{format_rows(rows[8:])},,,,Rye Total,36\n"
    with pytest.warns(TableWarning, match="totals left out .*: 2"):
        assert list(zip(*read(content).values(), strict=True)) == rows


@pytest.mark.parametrize(
    "rows",
    [
        [("minor", 0), ("minor", 1), ("total loss", 1)] * 20,
        [("Shell", 1), ("BP", 2), ("Total", 3), *[("BP", 4), ("Total", 2), ("Esso", 5)] * 5],
    ],
)
def test_category_that_equals_a_sum_by_coincidence_is_data(read, rows):
    assert list(zip(*read(f"name,y\n{format_rows(rows)}").values(), strict=True)) == rows


@pytest.mark.parametrize("separator", "\t|")
@pytest.mark.parametrize(
    "rows", [[('"x', 1, 'y"'), ("z", 2, "w")], [('"open', 1, "a"), ("middle", 2, "b"), ('end"', 3, "c")]]
)
def test_literal_quotes_merge_neither_cells_nor_rows(read, rows, separator):
    assert list(zip(*read(format_rows(["abc", *rows], separator)).values(), strict=True)) == rows


def test_quoted_tsv_keeps_its_tabs_and_line_breaks(read):
    assert read('a\tb\n"x\ty"\t1\n"one\ntwo"\t2\n"say ""hi"""\t3\n')["a"] == ["x\ty", "one\ntwo", 'say "hi"']
