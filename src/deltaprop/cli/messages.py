"""Print the library's warnings as single lines."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from typer import echo

from deltaprop.files.tables.options import TableWarning

_BLOCK_SPECIFIC_TEXT = re.compile(r"(?<= in )\d+% of rows.*")


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each warning on standard error, once even if several blocks of a file cause it with other numbers."""
    printed_keys: set[str] = set()

    def print_warning(message: Warning | str, *_: object, **__: object) -> None:
        key = _BLOCK_SPECIFIC_TEXT.sub("", str(message))
        if key not in printed_keys:
            printed_keys.add(key)
            echo(f"Warning: {message}", err=True)

    with warnings.catch_warnings(action="always", category=TableWarning):
        warnings.showwarning = print_warning
        yield
