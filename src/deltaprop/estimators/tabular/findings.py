"""The results of cross-validation. Pickles of the first release name this module."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.estimators.tabular.folds import sample_stratified

MIN_ACCURACY_GAIN = 0.01
MAX_STORED_ROWS = 5000

_MAX_COLUMNS_SHOWN = 5


@dataclass(frozen=True, repr=False)
class Summary(Printable):
    """The out-of-fold scores and findings of a tabular fit.

    Attributes:
        scores: Measured on the estimator's `oof_predictions_`. The first is the most informative.
        baseline_scores: The same for the best constant prediction.
        baseline_name: Describes that prediction.
        n_rows: The number of training rows.
        n_members: The number of members in the ensemble.
        n_copies: The number of rows that duplicate an earlier row.
        importances: Permutation importances by column, in descending order.
        leaks: The columns that determine the target alone, with the fraction of it that each explains.
        scores_are_estimates: Whether `scores` were adjusted to estimate the ensemble's, as in format version 1.
        limitations: What the time limit left undone.
        score_notes: How to read the scores.
        uses_validation_set: Whether the scores were measured on `X_val`, not by cross-validation.
        prediction_count: The number of predictions that `scores` measure, or 0 in format version 1.
    """

    scores: dict[str, float]
    baseline_scores: dict[str, float]
    baseline_name: str
    n_rows: int
    n_members: int
    n_copies: int
    importances: dict[str, float]
    leaks: dict[str, float]
    scores_are_estimates: bool = True
    limitations: Sequence[str] = ()
    score_notes: Sequence[str] = ()
    uses_validation_set: bool = False
    prediction_count: int = 0

    def table(self) -> DisplayTable:
        rows = [(name, score, self.baseline_scores[name]) for name, score in self.scores.items()]
        important = [f"{name} {value:.3f}" for name, value in self.importances.items() if value >= 0.0005]
        notes = list(self.score_notes)
        if important:
            notes.append(f"Most important columns: {', '.join(important[:_MAX_COLUMNS_SHOWN])}.")
        if self.n_copies:
            notes.append(f"{self.n_copies:,} rows duplicate others. None was scored by a network that trained on it.")
        notes += [*self.limitations, *(format_leak_message(name, fraction) for name, fraction in self.leaks.items())]
        source = "validation set" if self.uses_validation_set else "out of fold"
        header = "score", "estimated" if self.scores_are_estimates else source, self.baseline_name
        return DisplayTable(f"An ensemble of {self.n_members}, on {self.n_rows:,} rows", header, rows, notes)


@dataclass(frozen=True)
class OutOfFold:
    """Held-out rows in ascending order, and the outputs of the member that held each out, in the networks' units."""

    rows: Array
    outputs: Array
    targets: Array
    weights: Array

    @cached_property
    def stored_sample(self) -> "OutOfFold":
        """The rows that define the intervals. A model file has only these, so that it is no copy of a large y."""
        indices = np.sort(sample_stratified(self.targets[:, 0], MAX_STORED_ROWS, np.random.default_rng(0)))
        return OutOfFold(self.rows[indices], self.outputs[indices], self.targets[indices], self.weights[indices])

    @cached_property
    def interval_cache(self) -> dict[float, Any]:
        """The interval offsets for the last coverage, which take a sort of all rows to compute."""
        return {}


def is_accuracy_informative(accuracy: float, baseline_accuracy: float) -> bool:
    """With a rare class, a good model and a constant one have nearly the same accuracy."""
    return accuracy - baseline_accuracy >= MIN_ACCURACY_GAIN


def format_leak_message(name: str, explained_fraction: float) -> str:
    return (
        f"Column {name!r} alone explains {explained_fraction:.1%} of the target. "
        "If it will not be known when you predict, drop it: it is a leak."
    )
