"""The rows and the settings that all members of a fit share."""

from dataclasses import dataclass

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.ensemble import EnsembleSpec
from deltaprop.estimators.tabular.folds import assign_fold_indices
from deltaprop.estimators.tabular.presets import Preset


@dataclass(frozen=True)
class TrainingData(EnsembleSpec):
    """All training rows, and the settings of a fit.

    Attributes:
        values: Those of each used column.
        weights: The sample weights times the class weights, with a mean of 1.
        score_weights: The sample weights alone.
        group_ids: Equal for duplicates and for the rows of one group, which are never separated.
        max_held_out_rows: For each fold.
        deadline: For the whole fit, on the `time.monotonic` clock.
    """

    preset: Preset
    device: str
    values: list[Array]
    x: Array
    targets: Array
    weights: Array
    score_weights: Array
    group_ids: Array
    max_held_out_rows: int
    deadline: float

    def partition_rows(self, rows: Array, partition_count: int, rng: np.random.Generator) -> Array:
        """Return an index below `partition_count` for each of `rows`, equal within a group."""
        return assign_fold_indices(self.group_ids[rows], self.targets[rows, 0], partition_count, rng)

    def standardize_encoded_targets(self, rows: Array, max_count: int) -> Array:
        """Return (rows, up to `max_count`) targets or class indicators, standardised over `rows`."""
        targets, weights = self.task.select_encoded_targets(self.targets[rows], max_count), self.weights[rows]
        targets = targets - np.average(targets, axis=0, weights=weights)
        return np.asarray(targets / np.sqrt(np.average(np.square(targets), axis=0, weights=weights)).clip(1e-3))
