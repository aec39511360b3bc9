"""Estimate each level's effect on a residual, shrunk by as much as the variance between the levels calls for."""

from collections.abc import Sequence

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.categories import UNSEEN

_PRIOR_ROW_COUNT_RANGE = 0.2, 500
_BACKFITTING_PASSES = 2


class LevelSums:
    """The weighted sums of `residuals`, (rows, targets), by level and fold. `UNSEEN` rows have no effect.

    Attributes:
        prior_row_count: The variance within levels over that between them, by the method of moments.
    """

    def __init__(self, levels: Array, residuals: Array, weights: Array, fold_indices: Array) -> None:
        self._weights, self._levels = weights * (levels != UNSEEN), levels - UNSEEN
        self._cells = self._levels * (fold_indices.max() + 1) + fold_indices
        self._terms = self._weights * residuals.T
        self._other_counts = self._sum_other_folds(self._weights)
        self._other_sums = np.array(list(map(self._sum_other_folds, self._terms)))
        self._products = np.einsum("ti,ti->i", self._other_sums, self._terms)
        pair_weights = 1 / (self._other_counts + 1)  # Otherwise the largest levels would dominate the estimate.
        between = self._products @ pair_weights / ((self._weights * self._other_counts) @ pair_weights + 1e-9)
        total = np.einsum("ti,it->", self._terms, residuals) / (self._weights.sum() + 1e-9)
        self.prior_row_count = float(np.clip(total / max(between, 1e-9) - 1, *_PRIOR_ROW_COUNT_RANGE))

    def estimate_row_effects(self) -> Array:
        """Return (rows, targets): the effect of each row's level, from all folds."""
        counts, *sums = (np.bincount(self._levels, values) for values in (self._weights, *self._terms))
        return np.asarray((np.array(sums) / (counts + self.prior_row_count)).T[self._levels])

    def measure_gain(self) -> tuple[float, float]:
        """Return the fall in the sum of squares if other folds predict each row, and the z-score of its covariance."""
        shrinkage = 1 / (self._other_counts + self.prior_row_count)
        covariance, squared_shrinkage = self._products @ shrinkage, np.square(shrinkage)
        squares = np.einsum("ti,ti->i", self._other_sums, self._other_sums) * squared_shrinkage @ self._weights
        # If the residuals are independent, so are the products of pairs of rows. Each pair occurs twice in the sum.
        variance = 2 * sum(row * self._sum_other_folds(row) @ squared_shrinkage for row in np.square(self._terms))
        return float(2 * covariance - squares), float(covariance / np.sqrt(max(variance, 1e-9)))

    def _sum_other_folds(self, values: Array) -> Array:
        """Return, for each row, the sum of `values` over the rows of its level in the other folds."""
        return np.asarray(
            np.bincount(self._levels, values)[self._levels] - np.bincount(self._cells, values)[self._cells]
        )


def fit_key_effects(
    levels_by_key: Sequence[Array], level_counts: Sequence[int], residuals: Array, weights: Array, fold_indices: Array
) -> list[tuple[Array, Array]]:
    """Fit residuals ≈ Σ table[level] by backfitting. Return each key's table, and these rows' own effects.

    As in target encoding, a row's own effects come from a model of the other folds.
    """
    prior_row_counts, remainder = [], residuals
    for levels in levels_by_key:
        sums = LevelSums(levels, remainder, weights, fold_indices)
        prior_row_counts.append(sums.prior_row_count)
        remainder = remainder - sums.estimate_row_effects()
    indices_by_key = [levels % (count + 1) for levels, count in zip(levels_by_key, level_counts, strict=True)]

    def fit_tables(row_weights: Array) -> list[Array]:
        tables = [np.zeros((count + 1, residuals.shape[1])) for count in level_counts]
        counts = [np.bincount(i, row_weights, len(table)) for i, table in zip(indices_by_key, tables, strict=True)]
        for target, column in enumerate(residuals.T):
            remainder = column - column @ row_weights / (row_weights.sum() or 1)
            for _ in range(_BACKFITTING_PASSES if len(tables) > 1 else 1):
                for table, indices, count, prior in zip(tables, indices_by_key, counts, prior_row_counts, strict=True):
                    sums = np.bincount(indices, row_weights * remainder, len(table))
                    change = (sums - prior * table[:, target]) / (count + prior)
                    change[UNSEEN] = 0
                    table[:, target] += change
                    remainder -= change[indices]
        return tables

    row_effects = np.empty((len(level_counts), *residuals.shape), np.float32)
    for fold in range(fold_indices.max() + 1):
        rows = np.flatnonzero(fold_indices == fold)
        for key, table in enumerate(fit_tables(weights * (fold_indices != fold))):
            row_effects[key, rows] = table[levels_by_key[key][rows]]
    return list(zip((table.astype(np.float32) for table in fit_tables(weights)), row_effects, strict=True))
