"""The confusion matrix."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import PowerNorm
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.plots.axes import fit_font_size, get_or_create_axes, set_tick_labels

_MAX_TICK_LABELS = 30
_MIN_FONT_SIZE = 5


def confusion_matrix(
    labels: ArrayLike, predictions: ArrayLike, classes: Sequence[object] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw the count of each pair of true class (row) and predicted class (column).

    Args:
        labels: The true class of each sample.
        predictions: The predicted class of each sample.
        classes: Class names. If set, `labels` and `predictions` are indices into it.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: The shapes differ, only one array is numeric, or a value is not a valid class.
    """
    counts, names = _count_pairs(np.asarray(labels), np.asarray(predictions), classes)
    ax, class_count = get_or_create_axes(ax), len(names)
    color_norm = PowerNorm(0.5, 0, counts.max())  # On a linear scale the diagonal would hide the errors.
    image = ax.imshow(counts, cmap="Blues", norm=color_norm)
    digits = class_count * (len(str(counts.max())) + 0.7)
    size = fit_font_size(ax, 1.2 * digits, 0.55 * digits)  # Cells are square, and tick labels take some space.
    if size >= _MIN_FONT_SIZE:
        for row, column in np.argwhere(counts).tolist():  # Zero counts stay blank, so that errors are visible.
            color = "white" if counts[row, column] > 0.35 * counts.max() else "black"
            ax.text(column, row, str(counts[row, column]), ha="center", va="center", color=color, size=size)
    else:
        ax.figure.colorbar(image, ax=ax, label="samples")

    indices = range(0, class_count, math.ceil(class_count / _MAX_TICK_LABELS))
    for axis in "x", "y":
        set_tick_labels(ax, axis, indices, [names[index] for index in indices], length_fraction=0.8)
    ax.set(title="Confusion matrix", xlabel="predicted class", ylabel="true class")
    return ax


def _count_pairs(labels: Array, predictions: Array, classes: Sequence[object] | None) -> tuple[Array, list[object]]:
    if labels.ndim != 1 or labels.shape != predictions.shape or not labels.size:
        raise ValueError(
            f"labels and predictions need one class for each sample, but have shapes {labels.shape} and "
            f"{predictions.shape}. For rows of outputs, pass outputs.argmax(axis=1)."
        )
    if (labels.dtype.kind in "biuf") != (predictions.dtype.kind in "biuf"):
        raise ValueError("One of labels and predictions is numeric and the other is not. Convert one of them.")
    pairs = np.stack([labels, predictions])
    if pairs.dtype.kind == "f" and not (pairs == pairs.round()).all():
        raise ValueError("labels and predictions must be classes, but contain fractions or NaN.")
    if classes is None:
        distinct, pairs = np.unique(pairs, return_inverse=True)
        classes = [int(name) if isinstance(name, float) else name for name in distinct.tolist()]
    elif not np.isin(pairs, range(len(classes))).all():
        raise ValueError(f"With classes, labels and predictions must be class indices from 0 to {len(classes) - 1}.")
    counts = np.zeros((len(classes), len(classes)), np.intp)
    np.add.at(counts, tuple(pairs.reshape(2, -1).astype(np.intp)), 1)
    return counts, list(classes)
