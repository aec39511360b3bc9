"""Fit a member's tables on its training rows: target encodings, the effects of keys, and embedding bags."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.bags import BAG_FOLD_COUNT, fit_bag_table
from deltaprop.estimators.tabular.columns import Number
from deltaprop.estimators.tabular.executor import ResourceBudget
from deltaprop.estimators.tabular.presets import SHORT_PILOT
from deltaprop.estimators.tabular.random_effects import fit_key_effects
from deltaprop.estimators.tabular.residuals import compute_pilot_residuals
from deltaprop.estimators.tabular.target_encoding import (
    INNER_FOLD_COUNT,
    fit_category_encoding,
    fit_integer_encoding,
    write_target_encodings,
)
from deltaprop.estimators.tabular.training_data import TrainingData


def fit_member_tables(
    data: TrainingData, rows: Array, levels: Sequence[Array], rng: np.random.Generator, budget: ResourceBudget
) -> tuple[Array, list[Array]]:
    """Return the inputs of all rows and the tables, which are fitted on `rows` alone. Embeddings are left at 0.

    `levels` is the result of `Encoding.find_levels` for all rows.
    """
    if not levels:
        return data.x, []
    fitted = list(_iter_fitted_tables(data, rows, [table_levels[rows] for table_levels in levels], levels, rng, budget))
    x, tables = data.x.copy(), [table for table, _ in fitted]
    write_target_encodings(x, tables, levels)
    for (start, stop), (_, row_inputs) in zip(pairwise(data.encoding.table_starts), fitted, strict=True):
        x[rows, start:stop] = row_inputs
    return x, tables


def _iter_fitted_tables(
    data: TrainingData,
    rows: Array,
    levels: list[Array],
    all_levels: Sequence[Array],
    rng: np.random.Generator,
    budget: ResourceBudget,
) -> Iterator[tuple[Array, Array]]:
    """Yield each table, and the inputs of `rows`, which do not depend on their own inner fold's targets."""
    encoding, weights, fold_indices = (
        data.encoding,
        data.weights[rows],
        data.partition_rows(rows, INNER_FOLD_COUNT, rng),
    )
    targets = data.standardize_encoded_targets(rows, encoding.encoded_target_count)
    for table_index, index in enumerate(encoding.target_encoded_indices):
        fit_encoding = fit_integer_encoding if isinstance(encoding.used[index], Number) else fit_category_encoding
        yield fit_encoding(levels[table_index], int(all_levels[table_index].max()) + 1, targets, weights, fold_indices)

    # The keys with effects come before those with embeddings.
    if level_counts := [len(key.codes) for key in encoding.keys if not key.is_embedding]:
        key_levels = levels[len(encoding.target_encoded_indices) :][: len(level_counts)]
        residuals = compute_pilot_residuals(data, SHORT_PILOT, rows, rng, budget)
        yield from fit_key_effects(key_levels, level_counts, residuals, weights, fold_indices)
    for key in encoding.keys[len(level_counts) :]:
        yield np.zeros((len(key.codes) + 1, key.width), np.float32), np.zeros((len(rows), key.width), np.float32)

    for vectors in levels[len(levels) - len(encoding.bags) :]:
        bag_targets = data.standardize_encoded_targets(rows, encoding.bag_width)
        yield fit_bag_table(vectors, bag_targets, weights, fold_indices % BAG_FOLD_COUNT, budget.soft_deadline)
