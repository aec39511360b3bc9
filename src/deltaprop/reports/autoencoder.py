"""The report on a `SparseAutoencoder` or a `Transcoder`."""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deltaprop import plots
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable
from deltaprop.estimators.autoencoder import SparseAutoencoder
from deltaprop.estimators.autoencoder.results import Reconstruction
from deltaprop.files.activations import Activations
from deltaprop.formulas.sparsity import KL
from deltaprop.language import ModelActivations
from deltaprop.plots.latents import resolve_latents
from deltaprop.reports.blocks import Block, Plot, Section, create_metadata_sections
from deltaprop.reports.dataset import infer_square_shape
from deltaprop.reports.features import create_feature_blocks

_MAX_TILES, _TOP_ROW_COUNT, _TOP_ROWS_LATENT_COUNT = 144, 4, 12
_FEATURE_COUNT, _MIN_FEATURE_ROWS, _SPLICED_TOKEN_COUNT = 24, 8, 4096
_CURVE_INCHES = 5.2, 3
_MIN_CORRELATION = 0.2  # It is about 0 if the inputs have no spatial order.


def create_autoencoder_sections(model: Any, X: Any, latents: ArrayLike | None = None) -> list[Section]:
    """A transcoder's `X` has its targets. `latents` are those whose top activations are shown."""
    data = X if X is None or isinstance(X, Activations) else Activations(X)
    if data is not None and not data.repeatable:
        raise ValueError("X is read more than once, so it cannot be an iterator. Pass a list or an array.")
    indices = None if latents is None else resolve_latents(model, latents, 0)
    if isinstance(data, ModelActivations):
        result, shape = model._evaluate_rows(model._validate_pairs(data, None)), None
    else:
        result = None if X is None else model.evaluate(X)
        shape = _infer_image_shape(model.components_) if isinstance(model, SparseAutoencoder) else None
    sections = [
        Section("Architecture", [_describe_architecture(model)]),
        *create_metadata_sections(model.metadata),
        Section("Training", [*_describe_training(model)]),
        Section("Reconstruction", [*_describe_reconstruction(model, result)]),
        Section("Weights", [*_describe_weights(model, shape)]),
    ]
    if data is None or result is None:
        return sections
    if isinstance(data, ModelActivations):
        sample = data.sample_sequences(math.ceil(_SPLICED_TOKEN_COUNT / data.tokens.shape[1]))
        splice = _format_header(model.evaluate(sample).table())
        indices, summary = _select_latents(result, indices, _FEATURE_COUNT, _MIN_FEATURE_ROWS)
        features = create_feature_blocks(model, data, indices) if indices.size else ()
        return [*sections, Section("Spliced into the model", [splice]), Section("Features", [summary, *features])]
    indices, summary = _select_latents(result, indices, _TOP_ROWS_LATENT_COUNT, 1)
    top_rows = _describe_top_rows(model, X, data, indices, result.firing_rates, shape) if indices.size else ()
    return [*sections, Section("Top activations", [summary, *top_rows])]


def _select_latents(result: Reconstruction, requested: Array | None, count: int, min_rows: int) -> tuple[Array, str]:
    """Return the latents to show, and a description. Those active on fewer than `min_rows` rows are a last resort."""
    if requested is not None:
        return requested, "The requested latents."
    row_counts = np.round(result.firing_rates * result.n_rows, 6)
    if (row_counts < min_rows).all() or min_rows == 1:
        candidate_count, condition = int(np.count_nonzero(result.firing_rates)), "fire"
    else:
        candidate_count, condition = int(np.count_nonzero(row_counts >= min_rows)), f"fire on at least {min_rows} rows"
    ranks = np.linspace(0, candidate_count - 1, min(count, candidate_count)).round().astype(int)
    summary = f"{len(ranks)} of the {candidate_count:,} latents that {condition}, evenly spaced by rank of firing rate."
    latents = np.argsort(-result.firing_rates, kind="stable")[ranks]
    return latents, summary if candidate_count else "No latent fires on these rows."


def _format_header(table: DisplayTable) -> DisplayTable:
    return table._replace(header=[name.replace("_", " ") for name in table.header])


def _describe_architecture(model: Any) -> DisplayTable:
    latents, width = model.encoder_.shape
    columns = {"inputs": f"{width:,}", "latents": f"{latents:,}", "sparsity": model.sparsity}
    if isinstance(model, SparseAutoencoder):
        name, columns["decoder"] = "sparse autoencoder", model.decoder
    else:
        name = "transcoder with a skip connection" if model.skip_connection else "transcoder"
        columns["outputs"] = f"{model.components_.shape[1]:,}"
    row = *columns.values(), model.weight_decay
    return DisplayTable(f"A {name} in {model.encoder_.dtype}", (*columns, "weight decay"), [row])


def _describe_training(model: SparseAutoencoder) -> Iterator[Block]:
    history = model.history_
    if not history.steps:
        yield "The model has no training history."
        return
    yield (
        f"At the last logged step, {history.steps[-1]:,}, it had trained on {history.rows[-1]:,} rows. On a sample "
        f"of them, the explained variance was {history.explained_variance[-1]:.1%} and L0 was {history.l0[-1]:.3g}."
    )
    draw = partial(plots.training_log, history)
    yield Plot("The cost at each step", partial(draw, of="cost"), _CURVE_INCHES)
    yield Plot("The explained variance at each step", draw, _CURVE_INCHES)
    yield Plot("The L0 at each step", partial(draw, of="l0"), _CURVE_INCHES)
    if any(history.dead_fraction):
        yield Plot("The fraction of dead latents at each step", partial(draw, of="dead_fraction"), _CURVE_INCHES)


def _describe_reconstruction(model: SparseAutoencoder, result: Reconstruction | None) -> Iterator[Block]:
    if result is None:
        yield "Pass data for the explained variance, the firing rates and the top activations."
        return
    notes = ["A sigmoid latent's firing rate is its mean, and l0 is the sum of those."] * isinstance(model.sparsity, KL)
    table = _format_header(result.table())
    yield table._replace(notes=[*table.notes, *notes])
    yield Plot("The histogram of firing rates", partial(plots.firing_rates, result.firing_rates))


def _describe_weights(model: SparseAutoencoder, shape: tuple[int, ...] | None) -> Iterator[Block]:
    encoder, decoder = model.encoder_, model.components_
    if shape is not None:
        legend = " Red is positive and blue negative." * (len(shape) == 2)
        yield f"In order from latent 0, as images of {shape[0]} × {shape[1]}, each on its own scale.{legend}"
        draw = partial(plots.latent_tiles, model, shape=shape, latents=range(min(len(encoder), _MAX_TILES)))
        for side in "encoder", "decoder":
            yield Plot(f"The {side}'s weights", partial(draw, of=side), (5.2, 5.4))
    norms = [np.sqrt(_compute_row_dots(side, side)) for side in (encoder, decoder)]
    dots = _compute_row_dots(encoder, decoder) if encoder.shape == decoder.shape else 0 * norms[0]
    statistics = {
        "encoder norm": norms[0],
        "decoder norm": norms[1],
        "encoder-decoder cosine": dots / (norms[0] * norms[1]).clip(1e-300),
        "bias": model.encoder_bias_,
        "threshold": model.threshold_,
    }
    rows = [(name, *np.quantile(values, (0, 0.5, 1)).tolist()) for name, values in statistics.items() if values.any()]
    yield DisplayTable("Statistics over the latents", ("", "minimum", "median", "maximum"), rows)


def _describe_top_rows(
    model: SparseAutoencoder, X: Any, data: Activations, latents: Array, rates: Array, shape: tuple[int, ...] | None
) -> Iterator[Block]:
    if shape is not None:
        draw = partial(plots.top_images, model, X, latents, shape)
        yield Plot("Each latent's top-activating rows", draw, (5.6, 0.8 + 0.5 * len(latents)))
    top = model.top_rows(X, _TOP_ROW_COUNT, latents)
    rows = [
        (latent, f"{100 * rates[latent]:.3g}%", *map(partial(_format_activation, data), row_indices, values))
        for latent, row_indices, values in zip(latents, top.rows, top.values, strict=True)
    ]
    note = "Each cell has the activation, the source and the 0-based [sequence or row, position]."
    yield DisplayTable(
        "Top-activating rows", ("latent", "firing rate", *map(str, range(1, _TOP_ROW_COUNT + 1))), rows, [note]
    )


def _format_activation(data: Activations, row: int, value: float) -> str:
    if row < 0:
        return ""
    file, sequence, position = data.origin([row])[0]
    return f"{value:.3g} in {Path(file).name} [{sequence}, {position}]"


def _compute_row_dots(left: Array, right: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->i", left, right, dtype=np.float64))


def _infer_image_shape(components: Array) -> tuple[int, ...] | None:
    """A width such as 1,024 is a square too, so adjacent pixel rows of the weights must also be correlated."""
    rows, width = components[:_MAX_TILES].astype(np.float64), components.shape[1]
    channel_shape = None if width % 3 else infer_square_shape(width // 3)
    shape = infer_square_shape(width) or (channel_shape and (*channel_shape, 3))
    if not shape:
        return None
    pixel_rows = (rows - rows.mean(axis=1, keepdims=True)).reshape(len(rows), shape[0], -1)
    covariance = (pixel_rows[:, 1:] * pixel_rows[:, :-1]).sum()
    return shape if covariance > _MIN_CORRELATION * np.square(pixel_rows).sum() else None
