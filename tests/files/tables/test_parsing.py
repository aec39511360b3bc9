"""A later file, read by the schema of the first."""

import json
from datetime import datetime

import pytest

from deltaprop.files.tables.options import ReadOptions
from deltaprop.files.tables.parsing import parse_text, parse_values, record_conventions
from deltaprop.files.tables.reader import TableFile
from deltaprop.files.tables.schema import Schema


@pytest.fixture
def read_second_file(write):
    def read_second_file(first_cells, cells, separators=";;", types=None, **options):
        first, second = (
            write("".join(f'a{separator}"{cell}"\n' for cell in ["x", *column]), name=name)
            for column, separator, name in zip((first_cells, cells), separators, "12", strict=True)
        )
        _, schema = TableFile(first, ReadOptions()).read_all(types or {}, ())
        schema, values = Schema.from_json(json.loads(json.dumps(schema.to_json()))), []
        for block in TableFile(second, ReadOptions(**options)).read_blocks(["x"]):
            record_conventions([cells := block.columns["x"]], schema)
            column = schema.columns["x"]
            values += (
                parse_text(cells, column) if column.type == "text" else parse_values(cells, column, schema)
            ).tolist()
        return [None if value != value else value for value in values]

    return read_second_file


@pytest.mark.parametrize(
    ("first", "cells", "values"),
    [
        (["13/01/2024"], ["01/02/2024"], [datetime(2024, 2, 1)]),
        (["01/13/2024"], ["01/02/2024"], [datetime(2024, 1, 2)]),
        (["01/13/2024"], ["2024-02-01", "01.02.2024", "45323"], [datetime(2024, 2, 1)] * 3),
        (["1,5"], ["1.234"], [1234]),
        (["1.5"], ["1.234"], [1.234]),
        (["1,5"], ["1.234", "2.5"], [1.234, 2.5]),
        (["12%"], ["0.3", "5%"], [0.3, 0.05]),
        (["0.12"], ["30%"], [0.3]),
        (["$5"], ["6", ""], [6, None]),
        (["5"], ["$6"], [6]),
        (["A1", "B2"], ["7"], ["7"]),
        (["0", "1"], ["TRUE"], [1]),
        (["true"], ["0", "1"], [False, True]),
    ],
)
def test_column_is_read_as_it_was_at_first(read_second_file, first, cells, values):
    assert read_second_file(first, cells) == values


def test_decimal_comma_is_not_carried_to_a_file_of_another_dialect(read_second_file):
    assert read_second_file(["1,5"], ["1.234"], separators=";,") == [1.234]


@pytest.mark.parametrize(
    ("first", "cell", "cause"),
    [
        ("13/01/2024", "01/13/2024", "its dates are day-first"),
        ("2024-01-13", "01/02/2024", "more than one date"),
        ("5", "five", "not a number"),
        ("5", "true", "not a number"),
        ("5", "5 k", "not a number"),
        ("$5", "€5", r"not a number in \$"),
        ("12%", "12", "in percent"),
        ("12", "12%", "numbers up to 12"),
        ("true", "maybe", "not true or false"),
    ],
)
def test_unparsable_cell_is_named(read_second_file, first, cell, cause):
    with pytest.raises(ValueError, match=f"Column 'x' .* in row 2, .*{cause}"):
        read_second_file([first], [cell])


def test_option_overrides_the_first_order_of_day_and_month(read_second_file):
    assert read_second_file(["13/01/2024"], ["01/02/2024"], date_order="month-first") == [datetime(2024, 1, 2)]


def test_declared_type_is_stored(read_second_file):
    assert read_second_file(["1", "word"], ["other", "2"], types={"number": ["x"]}) == [None, 2]


def test_decimal_mark_holds_from_the_block_that_shows_it(read_second_file, small_blocks):
    assert read_second_file(["1.5"], ["1"] * 40 + ["2,5"] + ["1.234"] * 60) == [1] * 40 + [2.5] + [1234] * 60


def test_block_cannot_change_the_mark_that_earlier_ones_were_read_by(read_second_file, small_blocks):
    with pytest.raises(ValueError, match="'2,5' in row 62"):
        read_second_file(["1.5"], ["1.234"] * 60 + ["2,5"])
