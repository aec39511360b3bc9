from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234.50", "-7", ".5", "1e3", "12,34,567"], [1234.5, -7, 0.5, 1000, 1234567]),
        (["1.234,50", "1.234", "1,5E-1"], [1234.5, 1234, 0.15]),
        (["1\u00a0234,5", "1 000"], [1234.5, 1000]),
        (["1'234.5", "−2", "１２"], [1234.5, -2, 12]),
        (["12%", "12.3 %", "0.5", "0"], [0.12, 0.123, 0.5, 0]),
        (["$1,200.00", "-$5", "$-6", "($7.50)", "$ (8)", "9"], [1200, -5, -6, -7.5, -8, 9]),
        (["5,50 €", "6€"], [5.5, 6]),
        (["70 kg", "80.5kg"], [70, 80.5]),
        (["1", "", "NA", "n/a", "#DIV/0!", "-", "None", "NaN", "?", "2"], [1, *[None] * 8, 2]),
        (["0,123", "1,234"], [0.123, 1.234]),
        (["1.234", "2.345"], [1.234, 2.345]),
    ],
)
def test_formats_of_a_number(column, cells, values):
    assert column(*cells) == values


@settings(max_examples=40)
@given(
    st.lists(st.decimals(-(10**9), 10**9, places=2), min_size=1, max_size=5),
    st.sampled_from([",.", ".,", " ,", "'."]),
    st.sampled_from(["{}", "{}%", "{} €", "£{}", "{} mph"]),
)
def test_formatted_number_is_the_float_nearest_its_value(column, numbers, marks, pattern):
    cells = [pattern.format(f"{number:,}".translate(str.maketrans(",.", marks))) for number in numbers]
    scale = Decimal(100 if "%" in pattern else 1)
    assert column(*cells, separator=";") == [float(number / scale) for number in numbers]


def test_other_columns_determine_the_decimal_mark(read):
    assert read("a;b\n1.234;0,5\n")["a"] == [1234]
    assert read("a;b\n1.234;0.5\n")["a"] == [1.234]


def test_commas_between_cells_mean_decimal_points(column):
    assert column("1,234", "5", separator=",") == [1234, 5]


@pytest.mark.parametrize(
    ("cell", "separator", "values"), [("1.234", ";", (1.234, 1234)), ("1,234", "\t", (1234, 1.234))]
)
def test_ambiguous_number_needs_the_option(column, cell, separator, values):
    with pytest.raises(ValueError, match=f"Column 'x' .* '{cell}' in row 3.*decimal="):
        column("5", cell, separator=separator)
    assert tuple(column(cell, separator=separator, decimal=mark)[0] for mark in ("point", "comma")) == values


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["1.5", "2,5", "3.5"], "'2,5' in row 3, but a decimal point"),
        (["1.5", "2,5"], "'2,5' in row 3, but a decimal point"),
        (["12%", "15", "9%"], "'15' in row 3, but the column is in percent"),
        (["$1", "€2", "$3"], "'€2' in row 3"),
        (["500", "5 k", "700"], "'5 k' in row 3"),
        (["1", "inf", "2"], "'inf' in row 3"),
    ],
)
def test_mixed_numbers_raise_an_error(column, cells, cause):
    with pytest.raises(ValueError, match=cause):
        column(*cells)
