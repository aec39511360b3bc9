"""The calendar fields of a date, which is given in seconds since 1970 on its column's local clock."""

from collections.abc import Callable

import numpy as np

from deltaprop.backends.ops import Array

SECONDS_PER_HOUR, _SECONDS_PER_DAY = 3600, 86_400
DAYS_PER_CYCLE = 146_097  # The Gregorian calendar repeats after 400 years, weekdays included.

# Each takes the days since 1970-01-01, which was a Thursday, the month from 1, and the day of the month from 1.
_DAY_FIELDS: dict[str, Callable[[Array, Array, Array], Array]] = {
    "weekday": lambda days, month, day: (days + 3) % 7,
    "month": lambda days, month, day: month,
    "day_of_month": lambda days, month, day: day,
    "month_day": lambda days, month, day: 100 * month + day,
    "month_weekday": lambda days, month, day: 100 * month + 10 * ((day + 6) // 7) + (days + 3) % 7,
}
CALENDAR_FIELDS = ("hour", "day", *_DAY_FIELDS)


def extract_calendar_field(field: str, seconds: Array) -> Array:
    """Return one of `CALENDAR_FIELDS` as floats, with NaN for a missing date.

    "day" counts days since 1970, and Monday is weekday 0. "month_weekday" identifies holidays such as the fourth
    Thursday of November:

    >>> thanksgiving = np.array(["2024-11-28"], "M8[s]").astype(float)
    >>> [int(extract_calendar_field(field, thanksgiving)[0]) for field in ("weekday", "month_day", "month_weekday")]
    [3, 1128, 1143]
    """
    if field == "hour":
        return np.asarray(np.floor(seconds / SECONDS_PER_HOUR) % 24)
    days = np.floor(seconds / _SECONDS_PER_DAY)
    if field == "day":
        return np.asarray(days)
    cycle_days = (np.nan_to_num(days) % DAYS_PER_CYCLE).astype(np.int64)
    dates = cycle_days.astype("M8[D]")
    months = dates.astype("M8[M]")
    values = _DAY_FIELDS[field](cycle_days, months.astype(np.int64) % 12 + 1, (dates - months).astype(np.int64) + 1)
    return np.where(np.isnan(days), np.nan, values)
