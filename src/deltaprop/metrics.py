"""Weighted classification and regression metrics.

`probabilities` is (rows, classes), `targets` is (rows, targets), and `weights` is None or positive for each row.
A regression metric has one value for each target. An undefined metric is NaN.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

type _Array = NDArray[Any]


def compute_accuracy(probabilities: _Array, class_indices: _Array, weights: _Array | None = None) -> float:
    """A class index of -1, for an unknown class, counts as an error."""
    return float(np.average(probabilities.argmax(axis=1) == class_indices, weights=weights))


def compute_log_loss(probabilities: _Array, class_indices: _Array, weights: _Array | None = None) -> float:
    true_probabilities = probabilities[np.arange(len(class_indices)), class_indices].astype(float)
    return float(np.average(-np.log(true_probabilities.clip(np.finfo(float).eps)), weights=weights))


def compute_brier_score(probabilities: _Array, class_indices: _Array, weights: _Array | None = None) -> float:
    """Return the mean squared distance to the one-hot target, from 0 to 2."""
    true_probabilities = probabilities[np.arange(len(class_indices)), class_indices].astype(float)
    distances = np.einsum("ij,ij->i", probabilities, probabilities) - 2 * true_probabilities + 1
    return float(np.average(distances.clip(0), weights=weights))


def _sum_weights_by_score(scores: _Array, is_positive: _Array, weights: _Array | None) -> tuple[_Array, _Array]:
    """Return the weights of the negative and of the positive rows at each distinct score, in ascending order."""
    ranks, row_weights = np.unique(scores, return_inverse=True)[1], 1 if weights is None else weights
    return np.bincount(ranks, ~is_positive * row_weights), np.bincount(ranks, is_positive * row_weights)


def _compute_binary_auc(scores: _Array, is_positive: _Array, weights: _Array | None) -> float:
    negatives, positives = _sum_weights_by_score(scores, is_positive, weights)
    pair_weight = negatives.sum() * positives.sum()
    return float(positives @ (negatives.cumsum() - negatives / 2) / pair_weight) if pair_weight else np.nan


def _compute_binary_average_precision(scores: _Array, is_positive: _Array, weights: _Array | None) -> float:
    negatives, positives = _sum_weights_by_score(-scores, is_positive, weights)
    precisions = positives.cumsum() / (positives + negatives).cumsum()
    return float(positives @ precisions / positives.sum()) if positives.any() else np.nan


def compute_auc(probabilities: _Array, class_indices: _Array, weights: _Array | None = None) -> float:
    """Return the area under the ROC curve, or its one-vs-rest mean over the classes that occur. Ties count half."""
    classes = [1] if probabilities.shape[1] == 2 else np.unique(class_indices)
    return float(np.mean([_compute_binary_auc(probabilities[:, c], class_indices == c, weights) for c in classes]))


def compute_average_precision(
    probabilities: _Array, class_indices: _Array, weights: _Array | None = None, positive_index: int = 1
) -> float:
    """Return that of `positive_index` for two classes, and else the one-vs-rest mean over the classes that occur."""
    classes = [positive_index] if probabilities.shape[1] == 2 else np.unique(class_indices)
    values = [_compute_binary_average_precision(probabilities[:, c], class_indices == c, weights) for c in classes]
    return float(np.mean(values))


def compute_rmse(predictions: _Array, targets: _Array, weights: _Array | None = None) -> _Array:
    fractions = 1 / len(targets) if weights is None else weights[:, None] / weights.sum(dtype=float)
    residuals = np.subtract(predictions, targets, dtype=float) * np.sqrt(fractions, dtype=float)
    return np.asarray(np.hypot.reduce(residuals, axis=0, initial=0))  # Squares could overflow.


def compute_mae(predictions: _Array, targets: _Array, weights: _Array | None = None) -> _Array:
    return np.asarray(np.average(np.abs(np.subtract(predictions, targets, dtype=float)), axis=0, weights=weights))


def compute_r2(predictions: _Array, targets: _Array, weights: _Array | None = None) -> _Array:
    """Return the coefficient of determination, which is undefined for a constant target."""
    deviation = compute_rmse(np.average(targets.astype(float), axis=0, weights=weights), targets, weights)
    deviation[(targets == targets[0]).all(axis=0)] = np.nan
    return np.asarray(1 - (compute_rmse(predictions, targets, weights) / deviation) ** 2)


def to_json_scores(scores: dict[str, _Array]) -> dict[str, Any]:
    """Return a number for each score, or a list if there are several targets. JSON has no NaN, so that is None."""
    lists = {name: np.where(np.isfinite(values), values, np.array(None)).tolist() for name, values in scores.items()}
    return {name.lower().replace(" ", "_"): values if len(values) > 1 else values[0] for name, values in lists.items()}
