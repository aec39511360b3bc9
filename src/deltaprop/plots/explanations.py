"""Explanations of a tabular model: one row's contributions, and one column's effect."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.plots.axes import (
    format_number,
    get_or_create_axes,
    get_sign_color,
    set_fitted_legend,
    set_fitted_title,
    set_tick_labels,
)
from deltaprop.training.samples import to_real_array
from deltaprop.validation import validate_integer


def waterfall(
    contributions: ArrayLike,
    columns: Collection[object],
    values: Any = None,
    *,
    max_bars: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw how one row's contributions lead from the baseline to its prediction, the largest first.

    Args:
        contributions: One row of `predict_contributions`, for one class or target. The last entry is the baseline.
        columns: The names of the columns, such as the model's `columns_`.
        values: The row's value in each column, to show beside its name. A dict or a pandas Series that has those
            names is matched by name, and anything else by index.
        max_bars: With more contributions than this, the last bar is the sum of the smallest.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: The lengths do not match, or a contribution is not finite.
    """
    terms, max_bars = to_real_array("contributions", contributions), validate_integer("max_bars", max_bars, 2)
    if terms.shape != (len(columns) + 1,) or not np.isfinite(terms).all():
        raise ValueError(
            f"contributions must be {len(columns) + 1} finite numbers, one for each of columns and the baseline, but "
            f"has shape {terms.shape}. Pass one row, and for several classes or targets one of those."
        )
    names = [*map(str, columns)] if values is None else _label_values(columns, values)
    order = np.argsort(-np.abs(terms[:-1]), kind="stable")[: np.count_nonzero(terms[:-1])]
    shown = order if len(order) <= max_bars else order[: max_bars - 1]
    labels, steps = [names[index] for index in shown], terms[shown].tolist()
    if len(others := order[len(shown) :]):
        labels.append(f"{len(others):,} other columns")
        steps.append(terms[others].sum())
    edges, ax = np.cumsum([terms[-1], *steps]), get_or_create_axes(ax)

    ax.barh(range(len(steps)), steps, 0.7, edges[:-1], color=list(map(get_sign_color, steps)))
    ax.vlines(edges[1:-1], np.arange(len(edges[2:])), np.arange(len(edges[2:])) + 1, color="0.5", linewidth=0.8)
    for index, step in enumerate(steps):
        position = edges[index : index + 2].max(), index
        ax.annotate(format_number(step, "+"), position, (3, 0), textcoords="offset points", va="center", size=9)
    ax.axvline(edges[0], color="0.5", linestyle=":", zorder=0, label=f"baseline {format_number(edges[0])}")
    ax.axvline(edges[-1], color="0.2", linewidth=1, zorder=0, label=f"prediction {format_number(edges[-1])}")
    span = np.ptp(edges) or 1
    ax.set(xlim=(edges.min() - 0.05 * span, edges.max() + 0.3 * span), ylim=(max(len(steps), 3) - 0.4, -0.6))
    ax.locator_params("x", nbins=5)
    ax.legend(loc="upper right", bbox_to_anchor=(1, -0.08), ncols=2, frameon=False, fontsize=9)
    set_tick_labels(ax, "y", range(len(steps)), labels)
    return ax


def _label_values(columns: Collection[object], values: Any) -> list[str]:
    """A row with names may lack a column, as `predict` allows for an ignored one."""
    if hasattr(values, "items"):
        by_name = dict(values.items())
        if any(column in by_name for column in columns):
            return [f"{column} = {by_name[column]}" if column in by_name else str(column) for column in columns]
        values = by_name.values()
    if len(values) != len(columns):
        raise ValueError(f"values has {len(values)} entries, but columns has {len(columns)}.")
    return [f"{column} = {value}" for column, value in zip(columns, values, strict=True)]


def draw_effect(name: str, grid: Array, curves: Array, labels: Sequence[str], *, ax: Axes) -> Axes:
    """Draw `curves`, (grid points, outputs), as lines over numbers or dates, or as dots for categories."""
    is_categorical = grid.dtype.kind == "O"
    for curve in curves.T:
        ax.plot(*(curve, range(len(grid)), "o") if is_categorical else (grid, curve, ".-"), markersize=5)
    if is_categorical:
        ax.set_ylim(len(grid) - 0.4, -0.6)
        set_tick_labels(ax, "y", range(len(grid)), grid.tolist())
    if grid.dtype.kind == "M":
        ax.tick_params("x", labelrotation=30, labelrotation_mode="xtick")
    else:
        ax.locator_params("x", nbins=4)
    if len(labels) > 1:
        set_fitted_legend(ax, labels)
    set_fitted_title(ax, name)
    ax.grid(alpha=0.3)
    return ax
