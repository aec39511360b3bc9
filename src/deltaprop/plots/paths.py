"""The paths through which one weight or bias affects the cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from deltaprop.analysis.paths import Explanation
from deltaprop.backends.ops import Array
from deltaprop.plots.axes import fit_font_size, get_or_create_axes, get_sign_color

_MAX_PATHS = 25
_NEURON_SPACING = 0.5  # In units of the spacing between paths.
_HALF_WIDTH = 0.16  # Of a neuron, in layers.


def strongest_paths(explanation: Explanation, *, ax: Axes | None = None) -> Axes:
    """Draw up to 25 paths through the network, each with a width proportional to its term of the gradient.

    A path that takes a skip connection passes the layers of the branch in a dashed box.

    Args:
        explanation: The result of `deltaprop.explain`.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.
    """
    (layer, _, k), paths = explanation.parameter, explanation.paths[:_MAX_PATHS]
    columns = [[k] * len(paths), *zip(*(path.neurons for path in paths), strict=True), range(len(paths))]
    y_positions = np.array([_compute_y_positions(neurons) for neurons in columns])  # (columns, paths)
    last_column, height = len(columns) - 1, max(4, np.ptp(y_positions) + 1.4)

    ax = get_or_create_axes(ax, (max(6.4, 1.1 * len(columns) + 1), max(2.8, 1.6 + 0.2 * height)))
    size = fit_font_size(ax, 12 * len(columns), height)
    # A line is horizontal inside each neuron, with cosine interpolation between neurons.
    x_values = np.linspace(0, last_column, 40 * last_column + 1)
    progress = np.clip((x_values % 1 - _HALF_WIDTH) / (1 - 2 * _HALF_WIDTH), 0, 1)
    interpolated_columns = np.floor(x_values) + (1 - np.cos(np.pi * progress)) / 2
    for path, path_y in zip(paths, y_positions.T, strict=True):
        color, magnitude = get_sign_color(path.value), abs(path.value / (paths[0].value or 1))
        width = size * (0.07 + 0.6 * magnitude)
        ax.plot(
            x_values,
            np.interp(interpolated_columns, range(last_column + 1), path_y),
            c=color,
            lw=width,
            alpha=0.7,
            solid_capstyle="butt",
        )
        ax.text(last_column + 0.05, path_y[-1], f"{path.value:+z.3g}", va="center", size=size, color=color)
    for column, neurons in enumerate(columns[:-1]):
        for neuron in dict.fromkeys(neurons):
            neuron_y = y_positions[column, [other == neuron for other in neurons]]
            corner, extent = (column - _HALF_WIDTH, neuron_y.min() - 0.55), np.ptp(neuron_y) + 1.1
            is_skipped = neuron is None and column > 0  # In column 0, None is a bias's constant input.
            style: dict[str, Any] = (
                {"fc": (1, 1, 1, 0.7), "ec": "0.6", "ls": "--"} if is_skipped else {"fc": "0.96", "ec": "0.3"}
            )
            ax.add_patch(Rectangle(corner, 2 * _HALF_WIDTH, extent, zorder=2.5, **style))
            label = "skip" if is_skipped else "+1" if neuron is None else str(neuron)
            ax.text(column, neuron_y.mean(), label, ha="center", va="center_baseline", size=0.9 * size, c="black")

    names = ["bias" if k is None else "input", *(f"layer {l}" for l in range(layer, len(explanation.sizes) - 1))]
    ax.set_xticks([*range(last_column), last_column + 0.3], [*names, "term"])
    ax.set(xlim=(-0.3, last_column + 0.8), ylim=(height / 2, -height / 2), yticks=[], frame_on=False)
    ax.tick_params(length=0, labelsize=size)
    ax.set_title(
        f"∂C/∂{explanation.parameter.symbol} = {explanation.total:z.4g} for {explanation.parameter}\n"
        f"Paths drawn: {len(paths)} of {explanation.n_paths:,}, with a sum of {sum(p.value for p in paths):z.4g}"
    )
    return ax


def _compute_y_positions(neurons: Sequence[int | None]) -> Array:
    """Return each path's y position in one column. Paths through a neuron are adjacent, the largest term first."""
    ranks = {neuron: rank for rank, neuron in enumerate(dict.fromkeys(neurons))}
    groups = np.array([ranks[neuron] for neuron in neurons])
    y_positions: Array = groups.argsort(kind="stable").argsort() + _NEURON_SPACING * groups
    return y_positions - float(y_positions.max()) / 2
