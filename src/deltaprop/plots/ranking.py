"""ROC and precision-recall curves."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.plots.axes import get_or_create_axes
from deltaprop.plots.evaluation import normalize_weights
from deltaprop.training.samples import to_real_array


class _Counts(NamedTuple):
    """The weight of the rows at or above each distinct score, from the highest score down."""

    true_positives: Array
    false_positives: Array


def roc_curve(
    is_positive: ArrayLike, scores: ArrayLike, *, sample_weight: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the true positive rate against the false positive rate, over all thresholds.

    Args:
        is_positive: Whether each row is of the positive class, such as `y == "fraud"`.
        scores: Each row's predicted probability of that class.
        sample_weight: A non-negative weight for each row.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: The shapes differ, a score is not finite, a class is absent, or `sample_weight` is invalid.
    """
    y, x = (np.append(0, counts / counts[-1]) for counts in _count_positives(is_positive, scores, sample_weight))
    ax = get_or_create_axes(ax)
    ax.plot(x, y, label=f"model, AUC {np.trapezoid(y, x):.3f}")
    ax.plot([0, 1], [0, 1], color="0.6", linewidth=0.8, label="random")
    return _style_axes(ax, "ROC curve", "false positive rate", "true positive rate")


def precision_recall_curve(
    is_positive: ArrayLike, scores: ArrayLike, *, sample_weight: ArrayLike | None = None, ax: Axes | None = None
) -> Axes:
    """Plot precision against recall, over all thresholds.

    Args:
        is_positive: Whether each row is of the positive class, such as `y == "fraud"`.
        scores: Each row's predicted probability of that class.
        sample_weight: A non-negative weight for each row.
        ax: Axes to draw on. By default, those of a new pyplot figure.

    Returns:
        The axes.

    Raises:
        ValueError: The shapes differ, a score is not finite, a class is absent, or `sample_weight` is invalid.
    """
    true_positives, false_positives = _count_positives(is_positive, scores, sample_weight)
    precision = true_positives / (true_positives + false_positives)
    recall, ax = np.append(0, true_positives / true_positives[-1]), get_or_create_axes(ax)
    label = f"model, average precision {np.diff(recall) @ precision:.3f}"
    ax.plot(recall, np.append(precision[0], precision), drawstyle="steps-pre", label=label)
    ax.axhline(precision[-1], color="0.6", linewidth=0.8, label="random")
    return _style_axes(ax, "Precision-recall curve", "recall", "precision")


def _count_positives(is_positive: ArrayLike, scores: ArrayLike, sample_weight: ArrayLike | None) -> _Counts:
    mask, values = np.asarray(is_positive), to_real_array("scores", scores)
    if mask.ndim != 1 or mask.shape != values.shape or not np.isin(mask, (0, 1)).all() or not np.isfinite(values).all():
        raise ValueError(
            "is_positive must have a boolean and scores a finite number for each row, but they have shapes "
            f"{mask.shape} and {values.shape} and dtypes {mask.dtype} and {values.dtype}."
        )
    weights = normalize_weights(sample_weight, len(mask))
    rows = np.flatnonzero(weights)
    ranks = np.unique(-values[rows].astype(float), return_inverse=True)[1]
    counts = _Counts(*(np.bincount(ranks, weights[rows] * (mask[rows] == label)).cumsum() for label in (1, 0)))
    if not (counts.true_positives[-1] and counts.false_positives[-1]):
        raise ValueError("is_positive must have both true and false entries with a positive weight.")
    return counts


def _style_axes(ax: Axes, title: str, x_label: str, y_label: str) -> Axes:
    ax.set(title=title, xlabel=x_label, ylabel=y_label, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    ax.grid(alpha=0.3)
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.16), ncols=2, frameon=False, fontsize=9)
    return ax
