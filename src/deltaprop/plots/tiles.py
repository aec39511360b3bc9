"""Arrange the rows of a matrix as a grid of images."""

import math

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes

from deltaprop.backends.ops import Array

_BACKGROUND_GRAY = 0.8


def resolve_tile_shape(value_count: int, shape: tuple[int, ...] | None) -> tuple[int, ...]:
    """Return `shape`, by default a square, after checking that it has `value_count` elements."""
    shape = (math.isqrt(value_count),) * 2 if shape is None else tuple(np.ravel(shape).tolist())
    is_tile = len(shape) >= 2 and shape[2:] in ((), (3,)) and all(isinstance(n, int) and n > 0 for n in shape)
    if not is_tile or math.prod(shape) != value_count:
        raise ValueError(
            f"{value_count} values do not fill a tile of shape {shape}. "
            "Pass shape=(height, width) or (height, width, 3). weight_matrix draws rows that are not images."
        )
    return shape


def build_tile_grid(rows: Array, shape: tuple[int, ...], column_count: int | None = None) -> Array:
    """Return one image with a tile for each row, separated by NaN. By default it is approximately square."""
    height, width, *channels = shape
    column_count = column_count or min(len(rows), math.ceil(math.sqrt(len(rows) * (height + 1) / (width + 1))))
    grid = np.full(
        (math.ceil(len(rows) / column_count) * (height + 1) - 1, column_count * (width + 1) - 1, *channels), np.nan
    )
    for index, row in enumerate(rows):
        top, left = index // column_count * (height + 1), index % column_count * (width + 1)
        grid[top : top + height, left : left + width] = row.reshape(shape)
    return grid


def draw_tile_grid(ax: Axes, grid: Array, colormap: str, min_value: float) -> None:
    """Draw values from `min_value` to 1, with NaN in gray. An RGB grid ignores `colormap`."""
    if grid.ndim == 3:
        ax.imshow(np.nan_to_num((grid - min_value) / (1 - min_value), nan=_BACKGROUND_GRAY))
    else:
        ax.imshow(grid, cmap=colormaps[colormap].with_extremes(bad=str(_BACKGROUND_GRAY)), vmin=min_value, vmax=1)
