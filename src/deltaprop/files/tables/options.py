"""The options for reading a table, and its warning class. The command line imports this for `--help`."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

DecimalMark = Literal["point", "comma"]
DateOrder = Literal["day-first", "month-first", "year-first"]

_PACKAGE_DIRECTORY = f"{Path(__file__).parents[2]}{os.sep}"


class TableWarning(UserWarning):
    """A table may have been read or used differently from what its author intended."""


def warn(message: str) -> None:
    """Issue a `TableWarning` at the line that called the library."""
    warnings.warn(message, TableWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))


@dataclass(frozen=True)
class ReadOptions:
    """The keywords of `read_table`. `interface` determines how messages name an option."""

    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    missing: Sequence[str] = ()
    sheet: str | None = None
    encoding: str | None = None
    interface: Literal["command line", "read_table", "estimator"] = "command line"

    def __post_init__(self) -> None:
        for name, choices in {"decimal": get_args(DecimalMark), "date_order": get_args(DateOrder)}.items():
            if getattr(self, name) not in (None, *choices):
                raise ValueError(f"{name} must be one of {choices}, not {getattr(self, name)!r}.")

    def format_option(self, name: str, value: str = "") -> str:
        """Return an option as the caller writes it.

        >>> ReadOptions().format_option("date", "sold"), ReadOptions(interface="read_table").format_option("sheet")
        ("--date 'sold'", 'sheet=')
        """
        if self.interface == "command line":
            return f"--{name.replace('_', '-')} {value and repr(value)}".rstrip()
        keyword = f"{name}={value and [value]}"
        return keyword if self.interface == "read_table" or name == "categorical" else f"{keyword} to read_table"
