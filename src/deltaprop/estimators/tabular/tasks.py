"""The parts of a fit that differ between classification and regression.

Targets are one column of class indices, or standardised numbers. Outputs and encoded targets are (rows, output_count).
"""

from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from deltaprop import metrics
from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.calibration import apply_calibration
from deltaprop.formulas.activations import Activation, Identity, Softmax
from deltaprop.formulas.costs import Cost, CrossEntropy, Quadratic

CLASSIFICATION_METRICS = {
    "accuracy": "accuracy",
    "log_loss": "log loss",
    "brier_score": "Brier score",
    "roc_auc": "ROC AUC",
    "average_precision": "average precision",
}
REGRESSION_METRICS = {"r2": "R2", "rmse": "RMSE", "mae": "MAE"}
"""Each maps a value of `eval_metric` to the name of its score."""

_MAX_STANDARDIZED_TARGET = 1e30  # Within the range of float32.


@dataclass(frozen=True)
class ClassificationTask:
    """The class labels, and the calibration that is applied to each member's probabilities.

    Attributes:
        positive_index: The class whose average precision is measured, if there are two.
        eval_metric: The metric of early stopping, or None for the Brier score.
    """

    labels: Array
    biases: Array
    inverse_temperature: float = 1.0
    positive_index: int = 1
    eval_metric: str | None = None

    type_name: ClassVar[str] = "classification"
    output: ClassVar[Activation] = Softmax()
    cost: ClassVar[Cost] = CrossEntropy()
    baseline_name: ClassVar[str] = "always the class frequencies"

    @property
    def output_count(self) -> int:
        return len(self.labels)

    @property
    def score_name(self) -> str:
        """The name of the score in `oof_score_`."""
        return CLASSIFICATION_METRICS[self.eval_metric or "accuracy"]

    def encode_targets(self, targets: Array) -> Array:
        """Return the outputs of a perfect model: one-hot rows."""
        one_hot = np.zeros((len(targets), self.output_count), np.float32)
        np.put_along_axis(one_hot, targets.astype(np.intp), 1, axis=1)
        return one_hot

    def compute_baseline(self, targets: Array, weights: Array) -> Array:
        """Return the best constant outputs. A class that is absent from `targets` counts as half a row."""
        totals = np.bincount(targets[:, 0].astype(np.intp), weights / weights.mean(), self.output_count)
        totals[totals == 0] = 0.5
        return np.asarray(totals / totals.sum())

    def invert_output_activation(self, outputs: Array) -> Array:
        return np.asarray(np.log(outputs))

    def select_encoded_targets(self, targets: Array, max_count: int) -> Array:
        """Return the columns that target encoding averages: an indicator for each of the most frequent classes."""
        counts = np.bincount(targets[:, 0].astype(np.intp), minlength=self.output_count)
        frequent_classes = np.argsort(-counts, kind="stable")[: self.count_encoded_targets(max_count)]
        return np.asarray(targets == frequent_classes, np.float32)

    def count_encoded_targets(self, max_count: int) -> int:
        return min(self.output_count if self.output_count > 2 else 1, max_count)

    def calibrate_outputs(self, outputs: Array) -> Array:
        """Return one member's outputs as they enter the ensemble's mean."""
        return apply_calibration(outputs, self.inverse_temperature, self.biases)

    def compute_errors(self, outputs: Array, encoded_targets: Array) -> Array:
        """Return each row's squared error. Log loss would rise while the ensemble is still improving."""
        residuals = outputs - encoded_targets
        return np.asarray(np.einsum("...j,...j->...", residuals, residuals))

    def compute_eval_error(self, outputs: Array, encoded_targets: Array, weights: Array) -> float:
        """Return `eval_metric` as an error that is 0 for a perfect model, or NaN if it is undefined on these rows."""
        assert self.eval_metric
        score = self._compute_metric(self.eval_metric, outputs, encoded_targets.argmax(axis=1), weights)
        return score if self.eval_metric in ("log_loss", "brier_score") else 1 - score

    def compute_scores(self, outputs: Array, targets: Array, weights: Array) -> dict[str, float]:
        """Return the scores that are defined on these rows."""
        arguments = outputs, targets[:, 0].astype(np.intp), weights
        scores = {name: self._compute_metric(metric, *arguments) for metric, name in CLASSIFICATION_METRICS.items()}
        return {name: score for name, score in scores.items() if not np.isnan(score)}

    def compute_baseline_scores(self, baselines: Array, targets: Array, weights: Array) -> dict[str, float]:
        """Each fold has its own baseline. Their differences are not a ranking, so the ranking metrics ignore them."""
        class_indices, constant = targets[:, 0].astype(np.intp), np.broadcast_to(baselines[0], baselines.shape)
        return {
            name: self._compute_metric(
                metric, constant if metric in ("roc_auc", "average_precision") else baselines, class_indices, weights
            )
            for metric, name in CLASSIFICATION_METRICS.items()
        }

    def _compute_metric(self, metric: str, outputs: Array, class_indices: Array, weights: Array) -> float:
        if metric == "average_precision":
            return metrics.compute_average_precision(outputs, class_indices, weights, self.positive_index)
        return {
            "accuracy": metrics.compute_accuracy,
            "log_loss": metrics.compute_log_loss,
            "brier_score": metrics.compute_brier_score,
            "roc_auc": metrics.compute_auc,
        }[metric](outputs, class_indices, weights)


@dataclass(frozen=True)
class RegressionTask:
    """A prediction is `mean + scale * output`, clipped to [`lower_bound`, `upper_bound`]. Each has one entry a target.

    The loss is the squared error. The subclasses in `loss_tasks` have the other losses.

    Attributes:
        scale: The standard deviation, which is 0 for a constant target.
        is_vector: Whether y was one-dimensional.
        residual_scale: The ensemble's error relative to a single member's, for prediction intervals.
        effective_row_count: Kish's effective sample size of the out-of-fold rows.
        may_drift: Whether those rows came after their members' training rows, so that their residuals include drift.
        eval_metric: The metric of early stopping, or None for the loss.
    """

    mean: Array
    scale: Array
    lower_bound: Array
    upper_bound: Array
    is_vector: bool
    residual_scale: Array
    effective_row_count: float
    may_drift: bool = False
    eval_metric: str | None = None

    type_name: ClassVar[str] = "regression"
    output: ClassVar[Activation] = Identity()
    baseline_name: ClassVar[str] = "always the mean"

    @classmethod
    def from_targets(cls, y: Array, weights: Array, is_vector: bool) -> Self:
        """Standardise `y`, (rows, targets). A target of one sign is bounded halfway between zero and its values."""
        minimum, maximum = y.min(axis=0), y.max(axis=0)
        magnitude = np.maximum(maximum, -minimum).clip(np.finfo(float).tiny)  # Divided by this, no square overflows.
        mean = np.average(y / magnitude, axis=0, weights=weights)
        deviation = np.sqrt(np.average(np.square(y / magnitude - mean), axis=0, weights=weights))
        return cls(
            mean=np.where(minimum < maximum, magnitude * mean, minimum),
            scale=magnitude * deviation * (minimum < maximum),
            lower_bound=np.where(minimum >= 0, minimum / 2, -np.inf),
            upper_bound=np.where(maximum <= 0, maximum / 2, np.inf),
            is_vector=is_vector,
            residual_scale=np.ones(y.shape[1]),
            effective_row_count=len(y),
        )

    def standardize(self, y: Array) -> Array:
        values = (y - self.mean) / np.where(self.scale, self.scale, 1)
        return np.asarray(values.clip(-_MAX_STANDARDIZED_TARGET, _MAX_STANDARDIZED_TARGET), np.float32)

    def unstandardize(self, outputs: Array) -> Array:
        """Return `outputs`, which has a column for each target, in the units and the shape of y."""
        values: Array = np.clip(self.mean + self.scale * outputs, self.lower_bound, self.upper_bound)
        return values[:, 0] if self.is_vector else values

    @property
    def output_count(self) -> int:
        return len(self.mean)

    @property
    def point_outputs(self) -> slice:
        """The outputs that `predict` returns, one for each target."""
        return slice(None)

    def select_points(self, outputs: Array) -> Array:
        return outputs[:, self.point_outputs]

    @property
    def cost(self) -> Cost:
        return Quadratic()

    @property
    def score_name(self) -> str:
        """The name of the score in `oof_score_`."""
        return REGRESSION_METRICS[self.eval_metric or "r2"]

    @property
    def loss_name(self) -> str:
        """The name of the score that measures the loss."""
        return "RMSE"

    def encode_targets(self, targets: Array) -> Array:
        return targets

    def compute_baseline(self, targets: Array, weights: Array) -> Array:
        return np.asarray(np.average(targets, axis=0, weights=weights))

    def invert_output_activation(self, outputs: Array) -> Array:
        return outputs

    def select_encoded_targets(self, targets: Array, max_count: int) -> Array:
        return targets[:, :max_count]

    def count_encoded_targets(self, max_count: int) -> int:
        return min(len(self.mean), max_count)

    def calibrate_outputs(self, outputs: Array) -> Array:
        return outputs.astype(float)

    def compute_spreads(self, outputs: Array) -> Array:
        """Return (rows, targets) or (rows, 1): how large each row's error is predicted to be, at any scale."""
        return np.ones((len(outputs), 1))

    def compute_loss_terms(self, outputs: Array, encoded_targets: Array) -> Array:
        """Return the loss of each output. `outputs` is (..., rows, outputs), in the networks' units or those of y."""
        return np.asarray(np.square(outputs - encoded_targets))

    def compute_errors(self, outputs: Array, encoded_targets: Array) -> Array:
        """Return each row's loss."""
        return np.asarray(np.einsum("...j->...", self.compute_loss_terms(outputs, encoded_targets)))

    def compute_eval_error(self, outputs: Array, encoded_targets: Array, weights: Array) -> float:
        """Return the mean absolute error if that is `eval_metric`, and else the mean squared error."""
        errors = np.abs(self.select_points(outputs - encoded_targets), dtype=float)
        return float(np.average(errors if self.eval_metric == "mae" else errors**2, axis=0, weights=weights).mean())

    def compute_scores(self, outputs: Array, targets: Array, weights: Array) -> dict[str, float]:
        """Return R2, RMSE and MAE. Each is a mean over the targets, as in scikit-learn."""
        predictions = self._clip_outputs(self.select_points(outputs))
        rmse, r2 = (metric(predictions, targets, weights) for metric in (metrics.compute_rmse, metrics.compute_r2))
        return {
            "R2": float(np.mean(np.where(np.isnan(r2), rmse == 0, r2))),
            "RMSE": float(np.mean(self.scale * rmse)),
            "MAE": float(np.mean(self.scale * metrics.compute_mae(predictions, targets, weights))),
        }

    def compute_baseline_scores(self, baselines: Array, targets: Array, weights: Array) -> dict[str, float]:
        return self.compute_scores(baselines, targets, weights)

    def _clip_outputs(self, outputs: Array) -> Array:
        return outputs.clip(self.standardize(self.lower_bound), self.standardize(self.upper_bound))


type Task = ClassificationTask | RegressionTask
