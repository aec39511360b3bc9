"""Parse numbers and durations in local formats: 1,234.50, 1.234,50, 1 234,5, 12%, $5, (5.00), 70 kg, 1:56:40."""

import math
import re
from collections.abc import Iterable

CURRENCY = r"(?:[A-Z]{0,2}[$¢-¥֏؋৳฿៛₠-⃀﷼＄￠￡￥￦]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD)"
AMBIGUOUS_NUMBER = re.compile(r"[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}")  # Thousands or a fraction.
MAX_EXACT_DIGITS = 15  # Of a float64.

_MAX_LENGTH = 400
_ASCII_EQUIVALENTS = str.maketrans("０１２３４５６７８９．，％－−–\u00a0\u202f\u2009’", "0123456789.,%---   '")
# A word needs a space before it unless it is a common unit, because 4WD and 12B are codes.
_SUFFIX = rf" ?(?:%|{CURRENCY}|°[CF]?|[kcm]m|[km]g|ml|lbs?)| [^\W\d_](?:[^\W\d_]|[/.]){{0,7}}"
_NUMBER = re.compile(
    rf"([+-]?(?:{CURRENCY} ?)?|{CURRENCY} ?[+-])([.,]?[0-9](?:[0-9.,' ]*[0-9])?(?:\.$)?)([eE][+-]?[0-9]+)?({_SUFFIX})?"
)
_PARENTHESES = re.compile(rf"({CURRENCY}? ?)\((.+)\)")
_POINT_DIGITS = re.compile(  # The third alternative is India's 12,34,567.
    r"(?:[0-9]*|[1-9][0-9]{0,2}(?:[,' ][0-9]{3})+|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3})(?:\.[0-9]*)?"
)
_COMMA_DIGITS = re.compile(r"(?:[0-9]*|[1-9][0-9]{0,2}(?:[.' ][0-9]{3})+)(?:,[0-9]*)?")
_POINT_TO_PYTHON, _COMMA_TO_PYTHON = str.maketrans("", "", ",' "), str.maketrans(",", ".", ".' ")
_DURATION = re.compile(
    r"(?:([+-]?\d{1,6}) days?,? )?([+-]?)(\d{1,6}):([0-5]\d)(?::([0-5]\d))?([.,]\d{1,9})?(?: ?([ap])m)?", re.IGNORECASE
)


def parse_number(text: str) -> tuple[float, float, str]:
    """Return the value with a decimal point, the value with a decimal comma (NaN if invalid), and the unit.

    >>> parse_number("($1,234)"), parse_number("12,5 %")
    ((-1234.0, -1.234, '$'), (nan, 0.125, '%'))
    """
    text = text if text.isascii() else text.translate(_ASCII_EQUIVALENTS)
    if text.endswith(")") and (match := _PARENTHESES.fullmatch(text)):
        text = f"-{match[1]}{match[2]}"
    if len(text) > _MAX_LENGTH or not (match := _NUMBER.fullmatch(text)):
        return math.nan, math.nan, ""
    prefix, digits, exponent, suffix = match.groups("")
    sign, unit = "-" * ("-" in prefix), (prefix + suffix).strip("+- ")
    if unit == "%":  # A division by 100 would round twice, and 12.3% must equal 0.123.
        exponent = f"e{int(exponent[1:] or 0) - 2}"
    point = float(sign + digits.translate(_POINT_TO_PYTHON) + exponent) if _POINT_DIGITS.fullmatch(digits) else math.nan
    comma = float(sign + digits.translate(_COMMA_TO_PYTHON) + exponent) if _COMMA_DIGITS.fullmatch(digits) else math.nan
    return (math.nan, math.nan, "") if math.isinf(point) or math.isinf(comma) else (point, comma, unit)


def parse_duration(text: str) -> tuple[float, float]:
    """Return the seconds in a duration or a time of day, reading two fields as h:mm and as m:ss, or NaN.

    >>> parse_duration("1:56:40"), parse_duration("2:05"), parse_duration("2:05 PM")
    ((7000.0, 7000.0), (7500.0, 125.0), (50700.0, 50700.0))
    """
    if not (match := _DURATION.fullmatch(text)):
        return math.nan, math.nan
    days, sign, first, second, third, fraction, meridiem = match.groups("")
    hours = int(first) % 12 + 12 * (meridiem in "pP") if meridiem else int(first)
    subseconds, factor = float(fraction.replace(",", ".") or 0), -1 if sign == "-" else 1
    hours_first = 86_400 * int(days or 0) + factor * (3600 * hours + 60 * int(second) + int(third or 0) + subseconds)
    minutes_first = hours_first if third or meridiem or days else factor * (60 * hours + int(second) + subseconds)
    return minutes_first if fraction else hours_first, minutes_first


def parse_sentinels(missing_tokens: Iterable[str]) -> list[float]:
    """Return the numbers, such as -999, among the tokens that mark a missing value."""
    numbers = ((float(token),) if token in ("inf", "-inf") else parse_number(token)[:2] for token in missing_tokens)
    return [min(valid) for pair in numbers if (valid := [number for number in pair if not math.isnan(number)])]
