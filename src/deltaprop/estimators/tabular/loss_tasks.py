"""The regression tasks for losses other than the squared error."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import ClassVar, Self

import numpy as np

from deltaprop.backends.numpy import evaluate_formula
from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.tasks import ClassificationTask, RegressionTask, Task
from deltaprop.formulas.activations import Activation, Exp
from deltaprop.formulas.costs import Absolute, Cost, Poisson
from deltaprop.formulas.regression_costs import MultiQuantile, Tweedie

LOSSES = "squared_error", "absolute_error", "poisson", "gamma", "tweedie", "quantile"

_DEFAULT_QUANTILES = 0.1, 0.5, 0.9
_MAX_DEVIATION = 10.0  # In median absolute deviations. Outliers are clipped to it when the scale is computed.
_MAX_ENCODED_TARGET = 5.0  # In units of that scale.
_MAX_EXTRAPOLATION = 10.0  # The upper bound of a log-link prediction, relative to the largest target.
_MIN_BASELINE = 1e-6  # Relative to the mean. A fold's targets may all be 0, which has no logarithm.
_OUTPUT_RANGE = 1e-30, 1e30  # exp(z) may have underflowed or overflowed.
_FACTOR_RANGE = 0.8, 1.25  # A larger discrepancy comes from a few extreme rows, not from a common factor.
_POOLED_SPREAD = 0.05  # In units of the scale. It keeps a row's spread above 0.


@dataclass(frozen=True)
class MedianTask(RegressionTask):
    """Absolute error. `mean` and `scale` are a median and a deviation that outliers do not change."""

    type_name: ClassVar[str] = "median"
    baseline_name: ClassVar[str] = "always the median"

    @classmethod
    def from_targets(cls, y: Array, weights: Array, is_vector: bool) -> Self:
        medians, scales = _compute_quantiles(y, weights, 0.5), np.zeros(y.shape[1])
        for index, deviations in enumerate(np.abs(y - medians).T):
            if (is_nonzero := deviations > 0).any():  # Most rows may have the same target.
                unit = _compute_quantiles(deviations[is_nonzero], weights[is_nonzero], 0.5)
                clipped = np.minimum(deviations, _MAX_DEVIATION * unit) / unit
                scales[index] = unit * np.sqrt(np.average(np.square(clipped), weights=weights))
        return replace(super().from_targets(y, weights, is_vector), mean=medians, scale=scales)

    @property
    def cost(self) -> Cost:
        return Absolute()

    @property
    def loss_name(self) -> str:
        return "MAE"

    def compute_baseline(self, targets: Array, weights: Array) -> Array:
        return _compute_quantiles(targets, weights, 0.5).astype(float)

    def select_encoded_targets(self, targets: Array, max_count: int) -> Array:
        return targets[:, :max_count].clip(-_MAX_ENCODED_TARGET, _MAX_ENCODED_TARGET)

    def compute_loss_terms(self, outputs: Array, encoded_targets: Array) -> Array:
        return np.asarray(np.abs(np.subtract(outputs, encoded_targets, dtype=float)))


@dataclass(frozen=True)
class QuantileTask(MedianTask):
    """Pinball loss of one target, with an output for each of `levels`.

    Attributes:
        quantiles: Those that the user requested, in ascending order.
    """

    quantiles: tuple[float, ...] = (0.5,)

    type_name: ClassVar[str] = "quantile"
    baseline_name: ClassVar[str] = "always the same quantiles"

    @property
    def levels(self) -> tuple[float, ...]:
        """`quantiles`, and if there are several, the median, which `predict` returns."""
        return self.quantiles if len(self.quantiles) == 1 else tuple(sorted({*self.quantiles, 0.5}))

    @property
    def requested_indices(self) -> list[int]:
        return list(map(self.levels.index, self.quantiles))

    @property
    def output_count(self) -> int:
        return len(self.levels)

    @property
    def point_outputs(self) -> slice:
        index = self.levels.index(0.5) if len(self.quantiles) > 1 else 0
        return slice(index, index + 1)

    @property
    def cost(self) -> Cost:
        return MultiQuantile(self.levels)

    @property
    def loss_name(self) -> str:
        return "pinball loss"

    def encode_targets(self, targets: Array) -> Array:
        return targets.repeat(self.output_count, axis=1)

    def compute_baseline(self, targets: Array, weights: Array) -> Array:
        return _compute_quantiles(targets[:, 0], weights, self.levels).astype(float)

    def compute_loss_terms(self, outputs: Array, encoded_targets: Array) -> Array:
        return _compute_pinball_terms(outputs, encoded_targets, self.levels)

    def compute_pinball_loss(self, predictions: Array, y: Array, weights: Array) -> float:
        """Return the mean over `quantiles`, for each of which `predictions` has a column. `y` has one column."""
        return float(np.average(_compute_pinball_terms(predictions, y, self.quantiles).mean(axis=1), weights=weights))

    def compute_quantiles(self, outputs: Array) -> Array:
        """Return (rows, quantiles), in the units of y and non-decreasing in each row."""
        values = self.mean + self.scale * self._remove_crossings(outputs)[:, self.requested_indices]
        return np.asarray(values.clip(self.lower_bound, self.upper_bound))

    def compute_spreads(self, outputs: Array) -> Array:
        return np.asarray(np.ptp(outputs, axis=1, keepdims=True) + _POOLED_SPREAD)

    def compute_scores(self, outputs: Array, targets: Array, weights: Array) -> dict[str, float]:
        """Add the pinball loss."""
        loss = self.compute_pinball_loss(self.compute_quantiles(outputs), self.mean + self.scale * targets, weights)
        return super().compute_scores(outputs, targets, weights) | {self.loss_name: loss}

    def _remove_crossings(self, outputs: Array) -> Array:
        """Unlike a sort, a cumulative maximum and minimum from the median outwards never change the median."""
        index, ordered = self.point_outputs.start, outputs.copy()
        ordered[:, index:] = np.maximum.accumulate(outputs[:, index:], axis=1)
        ordered[:, index::-1] = np.minimum.accumulate(outputs[:, index::-1], axis=1)
        return ordered


@dataclass(frozen=True)
class DevianceTask(RegressionTask):
    """Tweedie deviance with a log link. Targets are divided by their mean, which is `scale`, and `mean` is 0.

    Attributes:
        power: 1 for Poisson, 2 for gamma, or between them for a compound Poisson-gamma distribution.
    """

    power: float = 1.0

    type_name: ClassVar[str] = "deviance"
    output: ClassVar[Activation] = Exp()

    @classmethod
    def from_targets(cls, y: Array, weights: Array, is_vector: bool) -> Self:
        task = super().from_targets(y, weights, is_vector)
        if not task.mean.all():
            raise ValueError("y is 0 in every row, but a loss with a log link needs a positive mean.")
        return replace(task, mean=np.zeros(y.shape[1]), scale=task.mean, upper_bound=_MAX_EXTRAPOLATION * y.max(axis=0))

    @property
    def cost(self) -> Cost:
        return Poisson() if self.power == 1 else Tweedie(self.power)

    @property
    def loss_name(self) -> str:
        return {1.0: "Poisson", 2.0: "gamma"}.get(self.power, "Tweedie") + " deviance"

    def compute_baseline(self, targets: Array, weights: Array) -> Array:
        means = super().compute_baseline(targets, weights)
        return np.where(means > 0, means, _MIN_BASELINE)

    def invert_output_activation(self, outputs: Array) -> Array:
        return np.asarray(np.log(outputs))

    def compute_loss_terms(self, outputs: Array, encoded_targets: Array) -> Array:
        means = outputs.astype(float).clip(*_OUTPUT_RANGE)
        return 2 * evaluate_formula(self.cost.value, means, encoded_targets.astype(float))[0].clip(0)

    def fit_factors(self, outputs: Array, targets: Array, weights: Array) -> Array:
        """Return each target's factor on `outputs` that makes their weighted sum equal that of `targets`."""
        totals = [np.einsum("i,ij->j", weights, values, dtype=float) for values in (targets, outputs)]
        return np.asarray((totals[0] / totals[1].clip(_OUTPUT_RANGE[0])).clip(*_FACTOR_RANGE))

    def compute_scores(self, outputs: Array, targets: Array, weights: Array) -> dict[str, float]:
        """Add the mean deviance."""
        terms = self.compute_loss_terms(self._clip_outputs(outputs), targets)
        deviances = self.scale ** (2 - self.power) * np.average(terms, axis=0, weights=weights)
        return super().compute_scores(outputs, targets, weights) | {self.loss_name: float(deviances.mean())}


def validate_quantiles(name: str, quantiles: Sequence[float] | None) -> tuple[float, ...]:
    """Return `quantiles` as floats, or the default for None."""
    values = _DEFAULT_QUANTILES if quantiles is None else tuple(quantiles)
    if not (values and all(isinstance(v, Real) for v in values) and (np.diff([0, *values, 1]) > 0).all()):
        raise ValueError(f"{name}={list(values)} is invalid: expected increasing numbers in (0, 1), such as 0.1, 0.9.")
    return tuple(map(float, values))


def find_invalid_targets(loss: str, y: Array) -> tuple[Array, str]:
    """Return the mask of the values outside the domain of `loss`, and that rule for an error message."""
    if loss == "gamma":
        return y <= 0, "the loss 'gamma' needs targets > 0. The loss 'tweedie' also takes 0"
    return (y < 0) & (loss in ("poisson", "tweedie")), f"the loss {loss!r} needs targets >= 0"


def _compute_pinball_terms(predictions: Array, targets: Array, levels: Sequence[float]) -> Array:
    residuals = np.subtract(predictions, targets, dtype=float)
    return np.asarray(residuals * ((residuals > 0) - np.array(levels)))


def _compute_quantiles(values: Array, weights: Array, levels: float | Sequence[float]) -> Array:
    return np.asarray(np.quantile(values, levels, axis=0, weights=weights, method="inverted_cdf"))


TASK_CLASSES: dict[str, type[Task]] = {
    cls.type_name: cls for cls in (ClassificationTask, RegressionTask, MedianTask, QuantileTask, DevianceTask)
}
