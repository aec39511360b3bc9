"""Parse dates in local formats: 2024-1-31, 31/01/2024, 1/31/24 2:05 PM, 31.01.2024, 31 Jan 2024, January 31st, 2024."""

import re
from collections.abc import Collection, Sequence
from datetime import date, datetime, timedelta
from functools import lru_cache
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from deltaprop.files.tables.options import DateOrder

DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)

_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:length]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for length in (3, 4, 9)}
_MONTH, _DAY, _YEAR = f"(?P<m>{'|'.join(_MONTHS)})", r"(?P<d>\d\d?)(?:st|nd|rd|th)?", r"(?P<y>\d{4}|\d\d)"
_WEEKDAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? ")
_TIME = re.compile(
    r"(?:t|,? )([01]?\d|2[0-4]):([0-5]\d)(?::([0-5]\d|60)(?:[.,](\d+))?)? ?(?:([ap])m)?"
    r" ?(z|utc|gmt)?(?:([+-])([01]\d):?([0-5]\d)?)?$"
)
_UNAMBIGUOUS_PATTERNS = [
    r"(?P<y>\d{4})[-/.](?P<m>\d\d?)[-/.](?P<d>\d\d?)",
    r"(?P<y>\d{4})年(?P<m>\d\d?)月(?P<d>\d\d?)日",
    rf"{_DAY}\.?[- /]?{_MONTH}\.?,?[- /]?{_YEAR}",
    rf"{_MONTH}\.?[- ]{_DAY}(?:, ?|[- ]){_YEAR}",
    rf"{_MONTH}\.?[- ](?P<y>\d{{4}})(?P<d>)",
    r"(?P<d>\d\d?)\. ?(?P<m>\d\d?)\. ?(?P<y>\d{4})",
    r"(?P<d>\d\d)\.(?P<m>\d\d)\.(?P<y>\d\d)",  # With single digits, 1.2.10 is a version number.
]
_PATTERNS_BY_ORDER = [
    rf"(?P<d>\d\d?)[-/](?P<m>\d\d?)[-/]{_YEAR}",
    rf"(?P<m>\d\d?)[-/](?P<d>\d\d?)[-/]{_YEAR}",
    r"(?P<y>\d\d)-(?P<m>\d\d)-(?P<d>\d\d)",
]
_IMPLICIT_PATTERNS = [
    r"(?P<y>\d{4})(?P<m>\d\d)(?P<d>\d\d)",
    r"(?P<y>\d{4})[-/](?P<m>\d\d)(?P<d>)",
    rf"{_MONTH}\.?[- ]'?(?P<y>\d\d)(?P<d>)",
]
_SERIAL_NUMBER = re.compile(r"\d{5}([.,]\d+)?")
_TWO_DIGIT_OFFSET = 100  # A two-digit year is stored as a negative number until its century is known.
_NO_UTC_OFFSET = 9999
_MAX_LENGTH = 80
_MAX_YEARS_TO_START, _MAX_YEARS_TO_END, _SPAN_TOLERANCE_YEARS = 2, 15, 10


class DateFields:
    """The fields of the distinct `texts` of a column. `codes` has each row's index into them."""

    def __init__(self, texts: Sequence[str], codes: NDArray[Any]) -> None:
        fields = np.array(list(map(_split_timestamp, texts)), np.int64)
        self._days, self._microseconds, self._offsets = fields[:, :9].reshape(-1, 3, 3), fields[:, 9], fields[:, 10]
        self._codes = codes
        self.has_offset = (self._offsets != _NO_UTC_OFFSET)[codes]

    def compose_timestamps(self, order: DateOrder, first_year: int = 1969) -> NDArray[np.datetime64]:
        """Return each row's timestamp, in UTC if it has an offset, or NaT if it is invalid in `order`."""
        year, month, day = self._days[:, DATE_ORDERS.index(order)].T
        months = ((_expand_year(year, first_year) - 1970) * 12 + month - 1).astype("M8[M]")
        days = months.astype("M8[D]") + (day - 1).astype("m8[D]")
        is_valid = (month >= 1) & (month <= 12) & (days.astype("M8[M]") == months)
        timestamps = np.where(is_valid, days + self._microseconds.astype("m8[us]"), np.datetime64("NaT", "us"))
        return np.asarray(timestamps[self._codes])

    def infer_first_year(self, order: DateOrder) -> int | None:
        years = self._days[:, DATE_ORDERS.index(order), 0]
        two_digit_years = set((years[years < 0] + _TWO_DIGIT_OFFSET).tolist())
        return choose_first_year(two_digit_years, date.today().year) if two_digit_years else None

    def infer_time_zone(self) -> str | None:
        """Return the most frequent UTC offset."""
        if not self.has_offset.any():
            return None
        offsets, counts = np.unique(self._offsets[self._codes][self.has_offset], return_counts=True)
        minutes = int(offsets[counts.argmax()])
        return f"{'+-'[minutes < 0]}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "UTC"


def choose_first_year(two_digit_years: Collection[int], current_year: int) -> int:
    """Return the start of a 100-year window that keeps the years in one range: a past one, or one around the present.

    >>> choose_first_year(range(50, 100), 2027), choose_first_year(range(24, 35), 2027)
    (1925, 1980)
    """
    spans = {start: max((year - start) % 100 for year in two_digit_years) for start in two_digit_years}
    earliest_in_past = min(spans, key=lambda year: (year - current_year - 1) % 100)
    start = min(spans, key=lambda year: spans[year] - _SPAN_TOLERANCE_YEARS * (year == earliest_in_past))
    latest_start = current_year + min(_MAX_YEARS_TO_START, _MAX_YEARS_TO_END - spans[start])
    return latest_start - (latest_start - start) % 100 - (99 - spans[start]) // 2


def parse_implicit_date(text: str, serial_epoch: datetime, first_year: int) -> datetime | None:
    """Parse 20240131, 2024-01, Jan-24 or the serial number 45322, which are dates only in a column of dates."""
    if _SERIAL_NUMBER.fullmatch(text):
        return serial_epoch + timedelta(seconds=round(float(text.replace(",", ".")) * 86_400))
    year, month, day = _match_day(text.lower(), _IMPLICIT_PATTERNS)
    try:
        return datetime(int(_expand_year(year, first_year)), month, day)
    except ValueError:
        return None


def _expand_year(year: Any, first_year: int) -> NDArray[Any]:
    return np.asarray(np.where(year < 0, first_year + (year - first_year) % 100, year))


def _split_timestamp(text: str) -> tuple[int, ...]:
    """Return (year, month, day) for each date order, the microseconds since midnight in UTC, and the UTC offset."""
    text = " ".join(text.lower().split()) if len(text) <= _MAX_LENGTH else ""
    if not (match := _TIME.search(text)):
        return *_split_day(text), 0, _NO_UTC_OFFSET
    hour, minute, second, fraction, meridiem, utc, sign, offset_hours, offset_minutes = match.groups("")
    hours = int(hour) % 12 + 12 * (meridiem == "p") if meridiem else int(hour)
    offset = int(f"{sign}1") * (60 * int(offset_hours or 0) + int(offset_minutes or 0))
    seconds = 3600 * hours + 60 * (int(minute) - offset) + int(second or 0)
    microseconds = seconds * 10**6 + int(fraction[:6].ljust(6, "0"))
    return *_split_day(text[: match.start()]), microseconds, offset if utc or sign else _NO_UTC_OFFSET


@lru_cache(maxsize=1 << 14)
def _split_day(text: str) -> tuple[int, ...]:
    text = _WEEKDAY.sub("", text)
    if any(fields := _match_day(text, _UNAMBIGUOUS_PATTERNS)):
        return fields * len(DATE_ORDERS)
    return tuple(field for pattern in _PATTERNS_BY_ORDER for field in _match_day(text, [pattern]))


def _match_day(text: str, patterns: Sequence[str]) -> tuple[int, int, int]:
    for pattern in patterns:
        if match := re.fullmatch(pattern, text):
            year = int(match["y"]) - _TWO_DIGIT_OFFSET * (len(match["y"]) == 2)
            return year, _MONTHS.get(match["m"]) or int(match["m"]), int(match["d"] or 1)
    return 0, 0, 0
