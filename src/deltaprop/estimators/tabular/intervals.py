"""Prediction intervals from out-of-fold residuals, by normalised conformal prediction."""

from typing import NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.findings import OutOfFold
from deltaprop.estimators.tabular.tasks import RegressionTask

_MIN_ROWS_PER_BIN, _MAX_BINS = 150, 12
_POOLED_FRACTION = 0.05
_MAX_VARIANCE_FRACTION = 0.2  # Both terms are noisy, so their difference is not allowed to approach 0.


class IntervalOffsets(NamedTuple):
    """The offsets of one target's bounds from its prediction, which are interpolated between `predictions`."""

    predictions: Array
    lower: Array
    upper: Array


def get_max_coverage(task: RegressionTask) -> float:
    """Return the highest coverage that the out-of-fold rows support: one more row may fall outside on either side."""
    return 1 - 2 / (task.effective_row_count + 1)


def _fit_offsets(task: RegressionTask, out_of_fold: OutOfFold, coverage: float) -> list[IntervalOffsets]:
    """Return each target's offsets, which exclude the same fraction of the residuals on either side.

    Errors often grow with the prediction, so each residual is divided by the mean size of those near it, after it
    has been divided by any spread that the model predicts.
    """
    level = min((1 + coverage) / 2 * (1 + 1 / task.effective_row_count), 1)
    bin_count = min(int(task.effective_row_count // _MIN_ROWS_PER_BIN) or 1, _MAX_BINS)
    offsets = []
    points = task.select_points(out_of_fold.outputs)
    all_residuals = (out_of_fold.targets - points.astype(float)) / task.compute_spreads(out_of_fold.outputs)
    limits = zip(task.standardize(task.lower_bound), task.standardize(task.upper_bound), strict=True)
    for outputs, residuals, scale, (minimum, maximum) in zip(
        points.T, all_residuals.T, task.residual_scale, limits, strict=True
    ):
        bins = np.array_split(np.argsort(outputs), bin_count)
        centers = np.array([np.median(outputs[rows]) for rows in bins])
        sizes = np.array([np.abs(residuals[rows]).mean() for rows in bins])
        sizes += _POOLED_FRACTION * np.abs(residuals).mean() or 1
        relative = residuals / np.interp(outputs, centers, sizes)
        lower, upper = (
            sign * np.quantile(sign * relative, level, weights=out_of_fold.weights, method="inverted_cdf")
            for sign in (-1, 1)
        )
        if task.may_drift:  # Past drift may continue or reverse, so neither side is narrower than a symmetric one.
            radius = np.quantile(np.abs(relative), 2 * level - 1, weights=out_of_fold.weights, method="inverted_cdf")
            lower, upper = min(lower, -radius), max(upper, radius)
        # Near a bound of the target, residuals depend on the distance to it, which averaging members does not reduce.
        is_near_bound = np.minimum(centers - minimum, maximum - centers) < 2 * (upper - lower) * sizes
        sizes *= np.where(is_near_bound, 1, scale)
        offsets.append(IntervalOffsets(centers, lower * sizes, upper * sizes))
    return offsets


def compute_bounds(
    task: RegressionTask, out_of_fold: OutOfFold, outputs: Array, coverage: float
) -> tuple[Array, Array]:
    """Return the lower and upper bounds around standardised `outputs`, in the units and the shape of y."""
    if not (offsets := out_of_fold.interval_cache.get(coverage)):
        out_of_fold.interval_cache.clear()
        offsets = out_of_fold.interval_cache[coverage] = _fit_offsets(task, out_of_fold.stored_sample, coverage)
    points = task.select_points(outputs)
    row_offsets = np.empty((2, *points.shape))
    for index, (column, (predictions, *sides)) in enumerate(zip(points.T, offsets, strict=True)):
        row_offsets[:, :, index] = [np.interp(column, predictions, side) for side in sides]
    bounds = points + task.compute_spreads(outputs) * row_offsets
    return task.unstandardize(bounds[0]), task.unstandardize(bounds[1])


def estimate_residual_scale(member_outputs: Array, holder_indices: Array, targets: Array, weights: Array) -> Array:
    """Return each target's ratio of the ensemble's RMSE to a single member's, which out-of-fold residuals measure.

    The mean squared error of the members' mean is theirs minus their variance (Krogh and Vedelsby, 1995). The variance
    is taken among the members that trained on a row. They agree more there than on a new row, so the ratio errs high.
    A few rows of high variance can dominate both means, so the ratio is also taken with those rows weighted down.

    Args:
        member_outputs: (members, rows, targets), of three members or more.
        holder_indices: The member that held out each row.
        targets: (rows, targets).
        weights: One for each row.
    """
    member_count = len(member_outputs)
    was_trained = (np.arange(member_count)[:, None] != holder_indices)[..., None]
    variances = member_outputs.var(axis=0, ddof=1, where=was_trained) * (member_count - 1) / member_count
    squared_errors = np.square(member_outputs[holder_indices, np.arange(len(targets))] - targets)
    robust_weights = weights[:, None] / (variances + np.median(variances, axis=0)).clip(1e-30)
    fractions = [
        (w * variances).sum(axis=0) / (w * squared_errors).sum(axis=0).clip(1e-30)
        for w in (weights[:, None], robust_weights)
    ]
    return np.asarray(np.sqrt(1 - np.minimum(*fractions).clip(max=_MAX_VARIANCE_FRACTION)))
