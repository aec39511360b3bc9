import polars as pl
import pytest

from deltaprop.files.tables import read_table

NUMBERS = [str(n) for n in range(30)]


@pytest.mark.parametrize(
    "cells",
    [["00123", "4"], ["12345678901234567", "12345678901234568"], ["4WD", "2WD"], ["1.2.10", "1.3.11"], ["yes", "no"]],
)
def test_codes_stay_text(column, cells):
    assert column(*cells) == cells


@pytest.mark.parametrize("keys", [[2**60, 2**60 + 1], [-(2**60), -(2**60) - 1, 7]])
@pytest.mark.parametrize("dtype", [pl.Int64, pl.Decimal(38, 0)])
@pytest.mark.parametrize("save", [pl.DataFrame.write_csv, pl.DataFrame.write_parquet])
def test_integers_that_a_float_would_merge_keep_their_digits(tmp_path, keys, dtype, save):
    save(pl.DataFrame({"key": keys, "count": 3}).cast(dtype), tmp_path / "data")
    assert read_table(tmp_path / "data").rows() == [(str(key), 3.0) for key in keys]


@pytest.mark.parametrize("cells", [["1. Yes", "1. Yes", "2. No"], ["1 year", "2 years", "3 years"]])
def test_numbered_labels_stay_text(column, cells):
    assert column(*cells) == cells


def test_booleans_are_read_in_any_case(column):
    assert column("true", "FALSE", "NA", "WAHR") == [True, False, None, True]


@pytest.mark.parametrize("cells", [["1", "n.a.?", "2"], ["1", "n.a.?", *NUMBERS, *["n.a.?"] * 50]])
def test_rare_word_among_numbers_is_an_error(column, cells):
    with pytest.raises(ValueError, match=r"Column 'x' .* 'n\.a\.\?' in row 3, but numbers elsewhere"):
        column(*cells)


def test_options_resolve_an_unparsable_word(column):
    assert column("1", "oops", "2", numeric="X") == [1, None, 2]
    assert column("1", "oops", "2", missing="oops") == [1, None, 2]
    assert column("1", "oops", "2", categorical="x") == ["1", "oops", "2"]


def test_categories_that_are_mostly_numbers_get_a_warning(column):
    with pytest.warns(UserWarning, match=r"Column 'x' is read as text: it has '3\+' in row 4"):
        assert column(*["1", "2", "3+"] * 2) == ["1", "2", "3+"] * 2


def test_word_is_missing_in_text_only_if_it_is_missing_among_numbers(read):
    assert read("a,b\nNone,1\nNa,2\nNA,3\n-,4\n")["a"] == ["None", "Na", None, "-"]
    assert read("a,b\nNone,1\nNa,2\nNA,3\n-,-\n")["a"] == ["None", "Na", None, None]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"numeric": "y"}, "no column 'y'. It has 'name', 'x'"),
        ({"ignore": "nmae"}, "Nearest: 'name'"),
        ({"ignore": ["name", "x"]}, "Every column"),
        ({"numeric": "x", "date": "x"}, "both number and date"),
        ({"decimal": ","}, "decimal must be one of"),
        ({"encoding": "klingon"}, "not a text encoding"),
        ({"sheet": "one"}, "not a workbook"),
    ],
)
def test_bad_option_is_named(column, options, cause):
    with pytest.raises(ValueError, match=cause):
        column("1", **options)


@pytest.mark.parametrize(
    ("last", "expected"), [("012", "012"), ("00", "00"), ("0", 0), ("-3", -3), ("", None), ("NA", None), ("2.5", 2.5)]
)
def test_last_cell_of_many_integers_is_parsed_like_a_first_one(column, last, expected):
    assert column(*NUMBERS * 10, last)[-1] == expected


def test_missing_value_may_be_given_as_a_number(column):
    assert column("-999", "2", missing=[-999]) == [None, 2]


def test_no_break_space_is_a_space_unless_the_column_is_declared(column):
    cells = ["New\u00a0York", "New York", "voilà"]
    assert column(*cells) == ["New York", "New York", "voilà"]
    assert column(*cells, categorical="x") == cells
