from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltaprop.files.tables.dates import choose_first_year

DAYS = ["%Y-%m-%d", "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%y", "%d-%m-%Y", "%d %b %Y", "%d-%b-%y", "%A, %B %d, %Y"]
TIMES = [" %H:%M:%S", "T%H:%M:%SZ", " %I:%M:%S %p", " %H:%M:%S.%f"]


@settings(max_examples=60)
@given(st.datetimes(datetime(1969, 1, 1), datetime(2026, 12, 31)), st.sampled_from(DAYS), st.sampled_from(["", *TIMES]))
def test_date_is_read_as_strptime_reads_it(column, timestamp, day, time):
    cells = [timestamp.strftime(day + time) for timestamp in (timestamp, datetime(2001, 12, 25))]
    assert column(*cells) == [datetime.strptime(cell, day + time.replace("Z", "%z")) for cell in cells]


@pytest.mark.parametrize("cell", ["1.2.2024", "Feb 1st, 2024", "01FEB2024", "February 2024", "2024年2月1日"])
def test_more_formats_of_the_first_of_february(column, cell):
    assert column(cell) == [datetime(2024, 2, 1)]


@pytest.mark.parametrize("cell", ["2024-03-01T00:10:00+05:30", "2024-03-01 23:10:00-0330"])
def test_timestamp_with_an_offset_is_converted_to_utc(column, cell):
    assert column(cell) == column(cell.replace("-03-", "-3-")) == [datetime.fromisoformat(cell).astimezone(UTC)]


def test_ambiguous_date_needs_the_option(column):
    with pytest.raises(ValueError, match="Column 'x' .* '01/02/2024' in row 3.*date_order="):
        column("03/03/2024", "01/02/2024")
    assert column("01/02/2024", date_order="day-first") == [datetime(2024, 2, 1)]
    assert column("01/02/2024", date_order="month-first") == [datetime(2024, 1, 2)]
    assert column("24-01-02", date_order="year-first") == [datetime(2024, 1, 2)]


def test_another_column_determines_the_order(read):
    assert read("a,b\n01/02/2024,01/13/2024\n")["a"] == [datetime(2024, 1, 2)]


@pytest.mark.parametrize("cell", ["01/14/2024", "31/02/2024", "soon", "13/01/2024 25:00"])
def test_cell_that_is_no_date_of_its_column_is_named(column, cell):
    with pytest.raises(ValueError, match=f"'{cell}' in row 3"):
        column("13/01/2024", cell, "15/01/2024")


def test_numbers_are_dates_only_on_request(column):
    assert column("45322", "20240131") == [45322, 20240131]
    last_of_january = datetime(2024, 1, 31)
    assert column("45322.5", "20240131", date="x") == [last_of_january + timedelta(hours=12), last_of_january]


@pytest.mark.parametrize("date_format", ["%b-%y", "%B %y", "%b '%y", "%Y-%m"])
def test_months_are_dates_on_request_and_a_warning_says_so(column, date_format):
    months = [datetime(2024, 1, 1), datetime(1999, 12, 1)]
    cells = [month.strftime(date_format) for month in months]
    assert column(*cells, date="x") == months
    with pytest.warns(UserWarning, match="Column 'x' is read as text, .* in row 2 .* pass date=..x"):
        assert column(*cells) == cells


@pytest.mark.parametrize(
    "years",
    [range(1950, 2000), range(1920, 2000), range(1935, 2011), range(2005, 2025), range(2024, 2036), [1999, 2001]],
)
def test_two_digit_years_stay_in_one_range(years):
    first_year = choose_first_year({year % 100 for year in years}, 2027)
    assert first_year <= min(years) <= max(years) < first_year + 100


def test_two_digit_birth_years_are_in_the_past(column):
    assert [date.year for date in column(*(f"25/03/{year}" for year in range(50, 100)))] == [*range(1950, 2000)]


@pytest.mark.parametrize("cell", ["45322", "20240131"])
def test_numbers_under_a_date_name_warn(read, cell):
    with pytest.warns(UserWarning, match="may be a date. If it is, pass date=..order_date"):
        assert read(f"order_date,update_count\n{cell},{cell}\n")["order_date"] == [int(cell)]


@pytest.mark.parametrize(
    ("cells", "seconds"),
    [
        (["1:56:40", "59:30"], [7000, 3570]),
        (["14:05:30", "14:05", "2:05 PM", "12:00 am"], [50730, 50700, 50700, 0]),
        (["1 day, 0:00:01.5", "-1 days +23:00:00", "1:23.4"], [86401.5, -3600, 83.4]),
    ],
)
def test_durations_and_times_of_day_are_seconds(column, cells, seconds):
    assert column(*cells) == pytest.approx(seconds)


@pytest.mark.parametrize("pattern", ["{}. März 2021", "2021-W{:02}", "1h {}m", "1.{}k", "Mon Jan {} 10:00:00 2021"])
def test_unknown_format_is_text_with_a_warning(column, pattern):
    with pytest.warns(UserWarning, match="looks like a number, date or time"):
        assert column(*map(pattern.format, range(1, 21))) == list(map(pattern.format, range(1, 21)))
