"""Render results as tables, in a terminal and in a notebook."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

_MAX_DISPLAYED_ENTRIES = 12


class DisplayTable(NamedTuple):
    """A titled table. Floats get four significant digits, and other cells use `str`.

    Keep built-in titles, headers and notes in ASCII, so that they print on any console.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[object]]
    notes: Sequence[str] = ()

    def _format_cells(self) -> list[list[str]]:
        lines = [self.header, *self.rows] if self.rows else []
        return [[f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in line] for line in lines]

    def text(self) -> str:
        """Return the table as right-aligned plain text."""
        cells = self._format_cells()
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        lines = ["  ".join(map(str.rjust, line, widths)) for line in cells]
        return "\n".join([self.title, *lines, *self.notes])

    def html(self) -> str:
        """Return the table as HTML, with all text escaped."""
        lines = "".join(
            "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in line) + "</tr>"
            for index, line in enumerate(self._format_cells())
            for tag in ["td" if index else "th"]
        )
        notes = "".join(f"<p>{escape(note)}</p>" for note in self.notes)
        return f"<p><b>{escape(self.title)}</b></p><table>{lines}</table>{notes}"


def select_display_indices(entry_count: int) -> list[int]:
    """Return up to 12 evenly spaced indices into `entry_count` entries, including the first and the last."""
    display_count = min(entry_count, _MAX_DISPLAYED_ENTRIES)
    return [round(index * (entry_count - 1) / max(display_count - 1, 1)) for index in range(display_count)]


class Printable(ABC):
    """A result whose `repr` is its table. A dataclass that inherits from it needs `repr=False`."""

    @abstractmethod
    def table(self) -> DisplayTable: ...

    def __repr__(self) -> str:
        return self.table().text()

    def _repr_html_(self) -> str:
        return self.table().html()
