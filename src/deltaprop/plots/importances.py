"""The permutation importances of a tabular model."""

from collections.abc import Collection, Mapping

import numpy as np
from matplotlib.axes import Axes

from deltaprop.plots.axes import get_or_create_axes, set_tick_labels
from deltaprop.training.samples import to_real_array

_MAX_COLUMNS = 20


def column_importances(
    importances: Mapping[str, float], leaks: Collection[str] = (), *, ax: Axes | None = None
) -> Axes:
    """Draw a bar for each of the 20 most important columns.

    Args:
        importances: Importance by column name, such as a tabular model's `importances_`.
        leaks: Columns to highlight as possible target leakage, such as the model's `leaks_`.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        TypeError: `importances` is not a mapping.
        ValueError: `importances` is empty or has a value that is not finite.
    """
    if not isinstance(importances, Mapping):
        raise TypeError(
            f"importances must map names to numbers, as model.importances_ does, not {type(importances).__name__}."
        )
    values = to_real_array("importances", list(importances.values()))
    if not values.size or not np.isfinite(values).all():
        raise ValueError("importances must contain a finite number for each of at least one column.")
    names, order = list(importances), np.argsort(-values, kind="stable")[:_MAX_COLUMNS]
    is_leak = [names[index] in leaks for index in order]

    ax = get_or_create_axes(ax)
    bars = ax.barh(range(len(order)), values[order], color=["C1" if leak else "C0" for leak in is_leak])
    set_tick_labels(ax, "y", range(len(order)), [names[index] for index in order])
    if any(is_leak):
        ax.legend([bars[is_leak.index(True)]], ["possible target leakage"], loc="lower right", frameon=False)
    subtitle = f": the top {len(order)} of {len(names):,} columns" * (len(order) < len(names))
    ax.set(title=f"Importances{subtitle}", xlabel="error increase when permuted / baseline error")
    ax.set_ylim(max(len(order), 4) - 0.4, -0.6)  # A single bar would fill the axes.
    ax.axvline(0, color="0.3", linewidth=0.8)
    return ax
