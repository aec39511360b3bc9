"""Prevent formula injection through the text in a CSV file."""

import re

FORMULA_START = r"^\s*[=+\-@]"
_SIGNED_NUMBER = re.compile(r"[+-]([0-9]*[.,]?[0-9]+([eE][+-]?[0-9]+)?)?")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula.

    >>> [escape_formula(text) for text in ("=A1", "-5", "00123")]
    ["'=A1", '-5', '00123']
    """
    return f"'{text}" if re.match(FORMULA_START, text) and not _SIGNED_NUMBER.fullmatch(text) else text
