"""Weight matrices as images."""

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.plots.axes import DIVERGING_COLORMAP, create_integer_locator, get_or_create_axes
from deltaprop.plots.tiles import build_tile_grid, draw_tile_grid, resolve_tile_shape
from deltaprop.training.samples import to_real_array


def weight_tiles(weights: ArrayLike, shape: tuple[int, ...] | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw each row of `weights` as an image, scaled by its own largest magnitude.

    Args:
        weights: One layer's matrix of shape (fan_out, fan_in), such as `net.weights[0]`.
        shape: The image shape, (height, width) or (height, width, 3). By default, a square. With one channel, red is
            positive and blue negative.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `weights` is not a matrix, or `shape` does not match its row length.
    """
    rows = _validate_matrix(weights)
    grid = build_tile_grid(
        rows / [[_compute_max_magnitude(row)] for row in rows], resolve_tile_shape(rows.shape[1], shape)
    )
    ax = get_or_create_axes(ax)
    draw_tile_grid(ax, grid, DIVERGING_COLORMAP, min_value=-1)
    ax.set_title("Weights into each unit")
    ax.set_axis_off()
    return ax


def weight_matrix(weights: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Draw `weights` as one heat map, for a layer whose inputs are not images.

    Args:
        weights: One layer's matrix of shape (fan_out, fan_in), such as `net.weights[0]`.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `weights` is not a matrix.
    """
    rows = _validate_matrix(weights)
    ax, max_magnitude = get_or_create_axes(ax), _compute_max_magnitude(rows)
    image = ax.imshow(
        rows, cmap=DIVERGING_COLORMAP, vmin=-max_magnitude, vmax=max_magnitude, aspect="auto", interpolation="nearest"
    )
    image.set_interpolation_stage("data")  # Resample before color mapping, which is faster.
    ax.figure.colorbar(image, ax=ax)
    ax.set(title="Weights", xlabel="input", ylabel="unit")
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(create_integer_locator())
    return ax


def _validate_matrix(weights: ArrayLike) -> Array:
    rows = to_real_array("weights", weights).astype(np.float64)
    if rows.ndim != 2 or not rows.size:
        raise ValueError(f"weights must be one layer's matrix, such as net.weights[0], but has shape {rows.shape}.")
    return np.where(np.isfinite(rows), rows, np.nan)


def _compute_max_magnitude(weights: Array) -> float:
    return float(np.nanmax(np.abs(weights), initial=0)) or 1.0
