"""Training metrics by epoch or step."""

from typing import Literal

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.plots.axes import create_integer_locator, get_or_create_axes
from deltaprop.training.history import History
from deltaprop.validation import validate_choice

_MAX_LEGEND_ENTRIES = 8
_LAYER_STATISTIC_LABELS = {  # The title, and the label of the y axis.
    "delta_norm": ("Learning speed by layer", "norm of the error δ"),
    "gradient_norm": ("Gradient by layer", "gradient norm"),
    "saturated": ("Saturation by layer", "saturated units"),
    "dead": ("Dead units by layer", "dead units"),
}
_LOG_METRIC_LABELS = {
    "explained_variance": ("Explained variance", "fraction of variance"),
    "cost": ("Cost", "cost"),
    "l0": ("L0", "active latents per row"),
    "dead_fraction": ("Dead latents", "fraction of latents"),
}


def learning_curves(history: History, of: Literal["cost", "accuracy"] = "cost", *, ax: Axes | None = None) -> Axes:
    """Plot the training and validation cost (loss), or the validation accuracy, by epoch.

    Args:
        history: The result of `Network.fit`, or `net.history`.
        of: The metric, `"cost"` or `"accuracy"`.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        TypeError: `history` is not a `History`.
        ValueError: `of` is unknown, or `history` has no values of it.
    """
    _validate_history(history)
    if validate_choice("of", of, ("cost", "accuracy")) == "cost":
        curves = {"training": history.cost, "validation": history.validation_cost}
    else:
        curves = {"validation": history.validation_accuracy}
    if not any(curves.values()):
        hint = "Fit with validation=(x, classes)." if history.cost else "Fit the network first."
        raise ValueError(f"The history has no {of}. {hint}")

    ax = get_or_create_axes(ax)
    for name, values in curves.items():
        if values:
            _draw_curve(ax, values, label=name, color="C0" if name == "training" else "C1")
    _configure_axes(ax, len(history), "Learning curves", of)
    if of == "accuracy":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    else:
        _set_cost_scale(ax, np.concatenate(list(curves.values())))
    ax.legend(frameon=False)
    return ax


def learning_speed(
    history: History,
    of: Literal["delta_norm", "gradient_norm", "saturated", "dead"] = "delta_norm",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot one statistic of every layer by epoch.

    Args:
        history: The result of `Network.fit(..., record_layers=True)`.
        of: The norm of the layer's error δ or of its gradient, or its fraction of saturated or dead units.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        TypeError: `history` is not a `History`.
        ValueError: `of` is unknown, or `history` has no layer statistics.
    """
    _validate_history(history)
    title, label = _LAYER_STATISTIC_LABELS[validate_choice("of", of, _LAYER_STATISTIC_LABELS)]
    values = np.array(getattr(history, of))  # (epochs, layers)
    if not values.size:
        raise ValueError("The history has no layer statistics. Fit with record_layers=True.")

    ax, layer_count = get_or_create_axes(ax), values.shape[1]
    colors = ListedColormap(colormaps["viridis"](np.linspace(0, 0.85, layer_count)))  # Its yellow end is too faint.
    for l in range(layer_count):
        _draw_curve(ax, values[:, l], label=f"layer {l}", color=colors(l))
    _configure_axes(ax, len(values), title, label)
    if of in ("saturated", "dead"):
        ax.set_ylim(-0.02, 1.02)
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    elif _spans_decades(values):
        ax.set_yscale("log")  # A norm of 0 falls below the axis.
    if layer_count <= _MAX_LEGEND_ENTRIES:
        ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, handlelength=1, reverse=True)
    else:
        mappable = ScalarMappable(Normalize(-0.5, layer_count - 0.5), colors)
        ax.figure.colorbar(mappable, ax=ax, label="layer", ticks=MaxNLocator(integer=True))
    return ax


def training_log(
    log: History,
    of: Literal["explained_variance", "cost", "l0", "dead_fraction"] = "explained_variance",
    *,
    ax: Axes | None = None,
) -> Axes:
    """Plot one training metric of a sparse autoencoder by step.

    Args:
        log: The `history_` of a fitted `SparseAutoencoder`.
        of: The metric.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        TypeError: `log` is not an autoencoder's `history_`.
        ValueError: `of` is unknown, or `log` is empty.
    """
    title, label = _LOG_METRIC_LABELS[validate_choice("of", of, _LOG_METRIC_LABELS)]
    if not hasattr(log, "dead_fraction") or not hasattr(log, "steps"):
        raise TypeError(f"log must be an autoencoder's history_, not {type(log).__name__}.")
    if not log.steps:
        raise ValueError("The log has no entries. Fit the autoencoder, for at least log_every steps of partial_fit.")

    ax, values = get_or_create_axes(ax), np.array(getattr(log, of))
    _draw_curve(ax, values, label=of, color="C0", x_values=log.steps)
    _configure_axes(ax, log.steps[-1], title, label, "step")
    if of == "cost":
        _set_cost_scale(ax, values)
    elif of != "l0":
        ax.yaxis.set_major_formatter(PercentFormatter(1))
    if of in ("l0", "dead_fraction"):
        y_max = max(1.1 * values.max(), 0.01)
        ax.set_ylim(-0.02 * y_max, y_max)
    return ax


def _validate_history(history: object) -> None:
    if not isinstance(history, History):
        raise TypeError(f"history must be the result of fit, or net.history, not {type(history).__name__}.")


def _draw_curve(ax: Axes, values: ArrayLike, label: str, color: object, x_values: ArrayLike | None = None) -> None:
    is_finite = np.pad(np.isfinite(np.asarray(values)), 1)
    is_isolated = is_finite[1:-1] & ~is_finite[:-2] & ~is_finite[2:]  # Points with no finite neighbor need a marker.
    x_values = np.arange(1, len(is_isolated) + 1) if x_values is None else x_values
    ax.plot(x_values, values, label=label, color=color, marker="o" * bool(is_isolated.any()), markevery=is_isolated)


def _configure_axes(ax: Axes, x_max: int, title: str, label: str, x_label: str = "epoch") -> None:
    margin = max(0.5, 0.02 * x_max)
    ax.set(title=title, xlabel=x_label, ylabel=label, xlim=(1 - margin, x_max + margin))
    ax.xaxis.set_major_locator(create_integer_locator())
    ax.grid(alpha=0.3)


def _set_cost_scale(ax: Axes, costs: Array) -> None:
    if _spans_decades(costs) and not (costs <= 0).any():
        ax.set_yscale("log")


def _spans_decades(values: Array) -> bool:
    positive = values[np.isfinite(values) & (values > 0)]
    return bool(positive.size and positive.max() > 10 * positive.min())
