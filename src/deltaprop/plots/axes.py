"""Axes, colors, fonts and labels that the plots have in common."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any, Literal

from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

DIVERGING_COLORMAP = "RdBu_r"  # In every figure, red is positive and blue negative.
LITERAL_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}  # A name such as "$5-$9" is not mathtext.

_MAX_FONT_SIZE, _CHARACTER_WIDTH, _LINE_HEIGHT = 10, 0.62, 1.2  # The last two are relative to the font size.
_MAX_LINE_COUNT, _LINE_SLACK = 12, 4
_MAX_LABEL_LENGTH = 500  # A longer label would be too small to read.
_TICK_LABEL_FRACTION = 0.4  # Of the axes' size before the layout shrinks them.


class _LabelWrapper(textwrap.TextWrapper):
    """Also breaks after an underscore."""

    wordsep_re = re.compile(r"(\s+|(?<=[_-]))")


def get_sign_color(value: float) -> str:
    return "#c43c3c" if value > 0 else "#2f79b5" if value < 0 else "0.6"


def get_or_create_axes(ax: Axes | None, figsize: tuple[float, float] | None = None) -> Axes:
    """Return `ax`, or the axes of a new pyplot figure, which `plt.show()` and notebooks display."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt  # Deferred, because importing pyplot selects a GUI backend.

    return plt.figure(figsize=figsize, layout="constrained").add_subplot()


def fit_font_size(ax: Axes, character_count: float, line_count: float) -> float:
    """Return the font size, at most 10 points, at which `character_count` columns and `line_count` lines fit `ax`."""
    return _compute_font_size(*get_size_in_points(ax), character_count, line_count)


def create_integer_locator() -> MaxNLocator:
    """Return a tick locator for counts or indices."""
    return MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1)


def get_size_in_points(ax: Axes) -> tuple[float, float]:
    return 72 * ax.bbox.width / ax.figure.dpi, 72 * ax.bbox.height / ax.figure.dpi


def fit_label(name: object, width: float, height: float) -> tuple[str, float]:
    """Return `name` with line breaks, and the largest font size at which it fits `width` by `height` points."""
    text, half = "".join(c if c.isprintable() else " " for c in str(name)), _MAX_LABEL_LENGTH // 2
    text = text if len(text) <= _MAX_LABEL_LENGTH else f"{text[:half]}…{text[-half:]}"
    line_lengths = (len(text) // count + _LINE_SLACK for count in range(1, _MAX_LINE_COUNT + 1))
    layouts = [_LabelWrapper(length).wrap(text) or [""] for length in line_lengths]
    sizes = [_compute_font_size(width, height, max(map(len, lines)) or 1, len(lines)) for lines in layouts]
    return "\n".join(layouts[sizes.index(max(sizes))]), max(sizes)


def set_tick_labels(
    ax: Axes, axis: Literal["x", "y"], ticks: Sequence[int], names: Sequence[object], length_fraction: float = 0.9
) -> None:
    """Label `ticks` with whole names. The axis is expected to keep `length_fraction` of its length in the layout."""
    width, height = get_size_in_points(ax)
    length, depth = (width, height) if axis == "x" else (height, width)
    spacing, depth = length_fraction * length / (len(names) or 1), _TICK_LABEL_FRACTION * depth
    is_rotated = axis == "x" and any(_CHARACTER_WIDTH * _MAX_FONT_SIZE * len(str(name)) > spacing for name in names)
    box = (spacing, depth) if axis == "x" and not is_rotated else (depth, spacing)
    labels, target = [fit_label(name, *box) for name in names], ax.xaxis if axis == "x" else ax.yaxis
    target.set_ticks(ticks, [text for text, _ in labels], rotation=90 * is_rotated, **LITERAL_TEXT)
    for label, (_, size) in zip(target.get_ticklabels(), labels, strict=True):
        label.set_fontsize(size)


def set_fitted_title(ax: Axes, name: object) -> None:
    width, height = get_size_in_points(ax)
    text, size = fit_label(name, 0.7 * width, 0.25 * height)
    ax.set_title(text, size=size, **LITERAL_TEXT)


def set_fitted_legend(ax: Axes, names: Sequence[object]) -> None:
    """Name the lines of `ax`, in two columns below it."""
    width, height = get_size_in_points(ax)
    labels = [fit_label(name, 0.3 * width, 0.12 * height) for name in names]
    texts = [text for text, _ in labels]
    legend = ax.legend(ax.lines, texts, loc="upper right", bbox_to_anchor=(1, -0.15), ncols=2, frameon=False)
    for text, (_, size) in zip(legend.get_texts(), labels, strict=True):
        text.set(fontsize=size, **LITERAL_TEXT)


def _compute_font_size(width: float, height: float, character_count: float, line_count: float) -> float:
    return min(_MAX_FONT_SIZE, width / (_CHARACTER_WIDTH * character_count), height / (_LINE_HEIGHT * line_count))


def format_number(value: float, sign: str = "-") -> str:
    """Return four significant digits, and no exponent for an amount such as 125,000."""
    return format(value, f"{sign},.0f" if 1000 <= abs(value) < 1e12 else f"{sign}.4g")
