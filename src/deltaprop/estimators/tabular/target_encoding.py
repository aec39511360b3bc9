"""Target encoding: represent a level by its rows' mean target, shrunk towards the mean of all rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.categories import UNSEEN

MAX_ENCODED_TARGETS = 8
"""For each column. With more classes than this, the most frequent ones are encoded."""

INNER_FOLD_COUNT = 8
_PRIOR_ROW_COUNT = 5.0
_TREND_BIN_COUNT, _MIN_Z_SCORE = 8, 5


def fit_category_encoding(
    levels: Array, level_count: int, targets: Array, weights: Array, fold_indices: Array
) -> tuple[Array, Array]:
    """Return a table with a row for each level and a last one for unseen levels, and these rows' own encodings.

    A row's own encoding comes from the other inner folds, or the network would learn to recover the row's target.
    `targets` is (rows, encoded targets) and standardised over these rows, and `weights` has a mean of 1.
    """
    sums, counts = _sum_by_fold_and_level(levels, level_count, targets, weights, fold_indices)
    other_sums, other_counts = sums.sum(axis=0) - sums, counts.sum(axis=0) - counts
    # Without centring, a fold's encodings would be anticorrelated with its own mean target.
    other_sums -= (
        other_counts * other_sums.sum(axis=1, keepdims=True) / other_counts.sum(axis=1, keepdims=True).clip(1e-9)
    )
    table = sums.sum(axis=0) / (counts.sum(axis=0) + _PRIOR_ROW_COUNT)
    return table.astype(np.float32), (other_sums / (other_counts + _PRIOR_ROW_COUNT))[fold_indices, levels]


def fit_integer_encoding(
    levels: Array, level_count: int, targets: Array, weights: Array, fold_indices: Array
) -> tuple[Array, Array]:
    """As `fit_category_encoding`, for integers that may be codes, and of the targets minus their trend.

    The trend, which the piecewise-linear embedding learns anyway, is the mean target of each bin of neighbouring
    levels. All encodings are 0 unless they predict the residuals significantly, so a true quantity adds no noise.
    """
    # (folds + 1, levels + 1, encoded targets or 1): without each fold, and then with all.
    sums, counts = (
        np.concatenate([totals.sum(axis=0) - totals, totals.sum(axis=0, keepdims=True)])
        for totals in _sum_by_fold_and_level(levels, level_count, targets, weights, fold_indices)
    )
    trend = np.zeros_like(sums)
    for bin_levels in _bin_levels(levels, level_count):
        bin_sum, bin_count = (totals[:, bin_levels].sum(axis=1, keepdims=True) for totals in (sums, counts))
        trend[:, bin_levels] = bin_sum / bin_count.clip(1e-9)
    means = (sums - counts * trend) / (counts + _PRIOR_ROW_COUNT)
    means[:, UNSEEN] = 0  # A missing value has an indicator of its own.
    row_encodings = means[fold_indices, levels]
    covariances = weights * (row_encodings * (targets - trend[-1, levels])).sum(axis=1)
    is_code = covariances.sum() > _MIN_Z_SCORE * np.linalg.norm(covariances)
    return means[-1].astype(np.float32) * is_code, row_encodings * is_code


def _sum_by_fold_and_level(
    levels: Array, level_count: int, targets: Array, weights: Array, fold_indices: Array
) -> tuple[Array, Array]:
    """Return the weighted targets, (folds, levels + 1, encoded targets), and the weights, (folds, levels + 1, 1)."""
    cells = fold_indices * (level_count + 1) + levels % (level_count + 1)

    def sum_by_cell(values: Array) -> Array:
        return np.bincount(cells, values, INNER_FOLD_COUNT * (level_count + 1)).reshape(INNER_FOLD_COUNT, -1)

    return np.stack([sum_by_cell(weights * target) for target in targets.T], axis=-1), sum_by_cell(weights)[..., None]


def _bin_levels(levels: Array, level_count: int) -> list[Array]:
    """Return ranges of consecutive levels with about equal row counts. Missing values are in none."""
    row_counts = np.bincount(levels[levels != UNSEEN], minlength=level_count)
    bin_indices = (row_counts.cumsum() - row_counts) * _TREND_BIN_COUNT // (row_counts.sum() or 1)
    return [np.flatnonzero(bin_indices == index) for index in np.unique(bin_indices)]


def write_target_encodings(x: Array, tables: Sequence[Array], levels: Sequence[Any]) -> None:
    """Fill the last columns of `x` with each table's rows at the corresponding `levels`, or a bag's weighted sums."""
    if tables:
        encodings = np.hstack(
            [rows @ table if rows.ndim == 2 else table[rows] for table, rows in zip(tables, levels, strict=True)]
        )
        x[:, -encodings.shape[1] :] = encodings
