"""Calibration and residual plots."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.plots.axes import LITERAL_TEXT, fit_label, get_or_create_axes, get_size_in_points
from deltaprop.training.samples import to_real_array, validate_sample_weight

_MAX_BINS, _MIN_ROWS_PER_BIN = 10, 20
_PROBABILITY_EDGES = 0.2, 0.5, 0.8  # Keeps probabilities near 0 and near 1 in separate bins.
_MAX_POINTS = 5000
_Z_SCORE = 1.96  # Of a 95% interval.


def calibration(
    labels: ArrayLike,
    probabilities: ArrayLike,
    classes: Sequence[object] | Array | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot a reliability diagram: observed frequency against predicted probability.

    With two classes it uses the second class's probability, and otherwise each row's highest probability.

    Args:
        labels: The true class of each row.
        probabilities: Predicted probabilities of shape (rows, classes).
        classes: The class of each column of `probabilities`. By default, the column indices.
        sample_weight: A non-negative weight for each row.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: The shapes differ, a probability is outside [0, 1], a label is not in `classes`, or `sample_weight`
            is invalid.
    """
    labels, scores = np.asarray(labels), to_real_array("probabilities", probabilities)
    if scores.ndim != 2 or labels.shape != scores.shape[:1] or not labels.size or scores.shape[1] < 2:
        raise ValueError(
            f"labels must be (rows,) and probabilities (rows, classes), not {labels.shape} and {scores.shape}."
        )
    if not ((scores >= 0) & (scores <= 1 + 1e-6)).all():
        raise ValueError("probabilities must be numbers from 0 to 1.")
    names = np.arange(scores.shape[1]) if classes is None else np.asarray(classes)
    if names.shape != scores.shape[1:] or not set(labels.tolist()) <= set(names.tolist()):
        raise ValueError(f"classes must name the {scores.shape[1]} columns, with every label. Pass model.classes_.")
    weights, is_binary = normalize_weights(sample_weight, len(labels)), len(names) == 2
    class_indices = np.ones(len(labels), np.intp) if is_binary else scores.argmax(axis=1)
    confidence, is_correct = scores[np.arange(len(labels)), class_indices], names[class_indices] == labels

    bins = _assign_bins(confidence, weights, _PROBABILITY_EDGES)
    x, y = (_compute_bin_means(values, weights, bins) for values in (confidence, is_correct))
    effective_row_counts = np.array([weights[b].sum() ** 2 / np.square(weights[b]).sum() for b in bins])
    low, high = _compute_wilson_interval(y, effective_row_counts)
    ax = get_or_create_axes(ax)
    ax.plot([0, 1], [0, 1], color="0.6", linewidth=0.8, label="calibrated")
    ax.vlines(x, low, high, alpha=0.5, label="95% interval")
    ax.plot(x, y, "o", markersize=5, label="model")
    ax.set(title="Calibration", ylabel="observed frequency", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    width, height = get_size_in_points(ax)
    label, size = fit_label(
        f"probability of {f'class {names[1]}' if is_binary else 'the top class'}", width, height / 4
    )
    ax.set_xlabel(label, size=size, **LITERAL_TEXT)
    ax.grid(alpha=0.3)
    ax.legend(frameon=False, loc="upper left")
    return ax


def residuals(
    targets: ArrayLike, predictions: ArrayLike, *, sample_weight: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """Plot target minus prediction against the prediction, with a line through the binned means.

    Args:
        targets: One true value for each row.
        predictions: One predicted value for each row.
        sample_weight: A non-negative weight for each row.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: The shapes differ, there are several targets, a value is not finite, or `sample_weight` is invalid.
    """
    y, y_predicted = to_real_array("targets", targets), to_real_array("predictions", predictions)
    if y.shape != y_predicted.shape or y.shape[1:] not in ((), (1,)) or not y.ndim or not y.size:
        raise ValueError(
            f"targets and predictions need one number for each row, but have shapes {y.shape} and {y_predicted.shape}. "
            "For several targets, pass one column."
        )
    y_predicted = y_predicted.ravel().astype(np.float64)
    errors, weights = y.ravel() - y_predicted, normalize_weights(sample_weight, len(y))
    if not np.isfinite(errors).all():
        raise ValueError(f"targets and predictions must be finite, but row {np.isfinite(errors).argmin()} is not.")

    ax, bins = get_or_create_axes(ax), _assign_bins(y_predicted, weights)
    plotted_indices = np.random.default_rng(0).permutation(np.flatnonzero(weights))[:_MAX_POINTS]
    label = "rows" if len(plotted_indices) == len(errors) else f"{len(plotted_indices):,} of {len(errors):,} rows"
    opacity = float(np.clip(300 / len(plotted_indices), 0.25, 0.8))
    points = y_predicted[plotted_indices], errors[plotted_indices]
    ax.scatter(*points, s=9, alpha=opacity, linewidths=0, label=label, rasterized=True)
    ax.axhline(0, color="0.3", linewidth=0.8)
    bin_means = (_compute_bin_means(values, weights, bins) for values in (y_predicted, errors))
    ax.plot(*bin_means, "C1o-", markersize=3, label="mean")
    ax.set(title="Residuals", xlabel="prediction", ylabel="target - prediction")
    ax.legend(frameon=False)
    return ax


def normalize_weights(sample_weight: ArrayLike | None, row_count: int) -> Array:
    if sample_weight is None:
        return np.ones(row_count)
    weights = validate_sample_weight("sample_weight", sample_weight, row_count)
    return np.asarray(weights / weights.max())


def _assign_bins(values: Array, weights: Array, extra_edges: Sequence[float] = ()) -> list[Array]:
    """Split the indices of nonzero weight into quantile bins, also cut at `extra_edges`. Ties stay in one bin."""
    indices = np.flatnonzero(weights)
    indices = indices[np.argsort(values[indices])]
    bin_count, ordered = min(len(indices) // _MIN_ROWS_PER_BIN, _MAX_BINS) or 1, values[indices]
    starts = np.searchsorted(
        ordered, sorted([*ordered[np.arange(bin_count) * len(indices) // bin_count], *extra_edges])
    )
    return [group for group in np.split(indices, starts) if group.size]


def _compute_bin_means(values: Array, weights: Array, bins: list[Array]) -> Array:
    return np.array([np.average(values[indices], weights=weights[indices]) for indices in bins])


def _compute_wilson_interval(proportion: Array, row_count: Array) -> tuple[Array, Array]:
    """Return the 95% Wilson score interval, which unlike the normal one has nonzero width at 0 and 1."""
    prior = _Z_SCORE**2 / row_count
    center, half_width = proportion + prior / 2, np.sqrt(prior * proportion * (1 - proportion) + prior**2 / 4)
    return (center - half_width) / (1 + prior), (center + half_width) / (1 + prior)
