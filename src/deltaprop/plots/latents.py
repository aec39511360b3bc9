"""The weights, firing rates and top-activating inputs of an autoencoder's latents."""

import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.files.activations import Activations
from deltaprop.plots.axes import create_integer_locator, get_or_create_axes
from deltaprop.plots.tiles import build_tile_grid, draw_tile_grid, resolve_tile_shape
from deltaprop.plots.weights import weight_tiles
from deltaprop.training.samples import to_real_array
from deltaprop.validation import validate_choice

if TYPE_CHECKING:
    from deltaprop.estimators.autoencoder import SparseAutoencoder

_BIN_COUNT = 30
_DEFAULT_TILE_COUNT, _DEFAULT_LATENT_COUNT = 400, 8


def firing_rates(rates: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot a histogram of firing rates on a log axis. The title counts the latents that never fire.

    Args:
        rates: The fraction of rows on which each latent is active, such as `model.evaluate(X).firing_rates`.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `rates` is not a non-empty vector of values in [0, 1].
    """
    rates = to_real_array("rates", rates)
    if rates.ndim != 1 or not rates.size or not ((rates >= 0) & (rates <= 1)).all():
        raise ValueError("rates must contain a number from 0 to 1 for each latent, as evaluate(X).firing_rates does.")
    nonzero_rates = rates[rates > 0]
    decades = math.floor(-math.log10(nonzero_rates.min(initial=0.5))) + 1
    ax = get_or_create_axes(ax)
    ax.hist(nonzero_rates, np.logspace(-decades, 0, _BIN_COUNT + 1).tolist(), edgecolor="white", linewidth=0.5)
    title = f"Firing rates: {len(rates) - len(nonzero_rates):,} of {len(rates):,} latents never fire"
    ax.set(title=title, xscale="log", xlim=(10.0**-decades, 1), xlabel="firing rate", ylabel="latents")
    ax.set_ylim(0, max(ax.get_ylim()[1], 1))
    ax.yaxis.set_major_locator(create_integer_locator())
    return ax


def latent_tiles(
    model: "SparseAutoencoder",
    of: Literal["encoder", "decoder"] = "encoder",
    shape: tuple[int, ...] | None = None,
    *,
    latents: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each latent's encoder or decoder weights as an image.

    Args:
        model: A fitted `SparseAutoencoder`.
        of: `"encoder"` or `"decoder"`.
        shape: The image shape, (height, width) or (height, width, 3). By default, a square.
        latents: Latent indices. By default, the first 400.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `of` is unknown, an index is out of range, or `shape` does not match the input size.
    """
    weights = model.encoder_ if validate_choice("of", of, ("encoder", "decoder")) == "encoder" else model.components_
    latent_indices = resolve_latents(model, latents, _DEFAULT_TILE_COUNT)
    ax = weight_tiles(weights[latent_indices], shape, ax=ax)
    prefix = f"{len(latent_indices):,} of the " * (len(latent_indices) < len(weights))
    ax.set_title(f"{of.capitalize()} weights of {prefix}{len(weights):,} latents")
    return ax


def top_images(
    model: "SparseAutoencoder",
    X: Any,
    latents: ArrayLike | None = None,
    shape: tuple[int, ...] | None = None,
    *,
    n: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Draw each latent's `n` top-activating rows of `X` as one row of images.

    Args:
        model: A fitted `SparseAutoencoder`.
        X: An array, files or `Activations`, as for `fit`. It is read twice.
        latents: Latent indices. By default, the first 8.
        shape: The image shape, (height, width) or (height, width, 3). By default, a square.
        n: The number of images for each latent.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: `X` is an iterator, an index is out of range, or `shape` does not match the input size.
    """
    latent_indices = resolve_latents(model, latents, _DEFAULT_LATENT_COUNT)
    shape = resolve_tile_shape(model.encoder_.shape[1], shape)
    data = X if isinstance(X, Activations) else Activations(X)
    if not data.repeatable:
        raise ValueError("top_images reads X twice, but an iterator can be read only once. Pass an array or files.")
    images = _gather_rows(data, model.top_rows(X, n, latent_indices).rows.ravel())
    low, high = images.min(axis=1, keepdims=True), images.max(axis=1, keepdims=True)
    grid = build_tile_grid((images - low) / np.where(high > low, high - low, 1), shape, column_count=n)

    ax = get_or_create_axes(ax)
    draw_tile_grid(ax, grid, "gray", min_value=0)
    ax.set_yticks(np.arange(len(latent_indices)) * (shape[0] + 1) + (shape[0] - 1) / 2, map(str, latent_indices))
    ax.set(title="Top-activating rows of each latent", xlabel="highest activation first", ylabel="latent", xticks=[])
    ax.set_frame_on(False)
    ax.tick_params(length=0)
    return ax


def resolve_latents(model: "SparseAutoencoder", latents: ArrayLike | None, default_count: int) -> Array:
    all_indices = np.arange(len(model.encoder_))
    latent_indices = all_indices[:default_count] if latents is None else np.ravel(latents)
    is_valid = latent_indices.dtype.kind in "iu" and np.isin(latent_indices, all_indices).all()
    if not is_valid or not latent_indices.size:
        raise ValueError(f"latents must be integers from 0 to {all_indices[-1]}, not {latent_indices.tolist()}.")
    return latent_indices


def _gather_rows(data: Activations, indices: Array) -> Array:
    """Return the rows of `data` at `indices`. Index -1, with which `top_rows` pads its result, gives NaN."""
    rows, offset = np.full((len(indices), data.width), np.nan), 0
    for block in data.blocks():
        in_block = (offset <= indices) & (indices < offset + len(block))
        rows[in_block], offset = block[indices[in_block] - offset], offset + len(block)
    return rows
