"""The regressor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, ClassVar

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.validation import check_is_fitted

from deltaprop.backends.ops import Array
from deltaprop.estimators.inputs import validate_score_targets
from deltaprop.estimators.tabular.base import BaseTabular
from deltaprop.estimators.tabular.fitting import FitResult
from deltaprop.estimators.tabular.frames import read_vector, to_array
from deltaprop.estimators.tabular.intervals import compute_bounds, get_max_coverage
from deltaprop.estimators.tabular.loss_tasks import (
    LOSSES,
    DevianceTask,
    MedianTask,
    QuantileTask,
    find_invalid_targets,
    validate_quantiles,
)
from deltaprop.estimators.tabular.rows import Rows, raise_if_invalid, read_numbers
from deltaprop.estimators.tabular.tasks import REGRESSION_METRICS, RegressionTask, Task
from deltaprop.files.tables.options import warn
from deltaprop.validation import validate_number

_MIN_DISTINCT_VALUES = 21  # So that the interdecile range excludes both extremes.
_MAX_DISTANCE = 1e4  # In interdecile ranges.


@dataclass(eq=False, repr=False, kw_only=True)
class TabularRegressor(RegressorMixin, BaseTabular):  # type: ignore[misc]
    """A cross-validated ensemble of networks that takes a raw table, for one target or several, with intervals.

    docs/tables.md describes the fitted attributes.

    Args:
        preset: "fast", "default" or "best", which trade time for accuracy.
        time_limit: The seconds that `fit` may take, or None for no limit.
        cv: A fold count, a scikit-learn splitter or a list of splits. None is the preset's fold count.
        categorical: The names, the indices or a mask of the columns to treat as categories.
        text: The same for the columns to treat as free text. Others are detected.
        metadata: JSON to save with the model.
        random_state: The seed. A seeded result does not depend on `n_jobs`.
        progress: Whether to show a progress bar. None shows one in a terminal or a notebook.
        device: "cpu", "cuda" or "numpy".
        n_jobs: The maximum number of threads. None uses every core.
        loss: "squared_error" predicts the mean, "absolute_error" the median, and "quantile" each of `quantiles`.
            "poisson" and "tweedie" (y >= 0) and "gamma" (y > 0) predict the mean through a log link.
        quantiles: For `loss="quantile"`, increasing values in (0, 1). None is (0.1, 0.5, 0.9).
        tweedie_power: For `loss="tweedie"`, the power in (1, 2) of the mean to which the variance is proportional.
        eval_metric: The metric of early stopping and of `oof_score_`: "r2", "rmse" or "mae". With None, early stopping
            uses the loss, and `oof_score_` is R².

    >>> table = [["small", 1.5], ["large", None], ["small", 2.5], ["large", 0.5]] * 5
    >>> model = TabularRegressor(preset="fast", random_state=0).fit(table, [10, 30] * 10)
    >>> model.predict([["large", 0.5]]).round().tolist()
    [30.0]
    """

    loss: str = "squared_error"
    quantiles: Sequence[float] | None = None
    tweedie_power: float = 1.5
    eval_metric: str | None = None

    _model_type: ClassVar[str] = "tabular_regressor"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **BaseTabular._parameter_constraints,
        "loss": [StrOptions(set(LOSSES))],
        "quantiles": ["array-like", None],
        "tweedie_power": [Interval(Real, 1, 2, closed="neither")],
        "eval_metric": [StrOptions(set(REGRESSION_METRICS)), None],
    }

    def predict(self, X: Any) -> Array:
        """Predict the statistic that `loss` selects. With several `quantiles`, that is the median.

        Args:
            X: A table with the training columns.

        Returns:
            A vector, or (rows, targets) if y had columns. A target that had one sign in training keeps it.
        """
        outputs = self._predict_outputs(X)
        return self._task.unstandardize(self._task.select_points(outputs))

    def predict_quantiles(self, X: Any) -> Array:
        """Predict each of `quantiles_`.

        Args:
            X: A table with the training columns.

        Returns:
            (rows, quantiles). No row decreases.

        Raises:
            ValueError: If the model was not fitted with `loss="quantile"`.
        """
        check_is_fitted(self)
        if not isinstance(task := self._task, QuantileTask):
            message = "predict_quantiles needs a model fitted with loss='quantile'. For others, use predict_interval."
            raise ValueError(message)
        return task.compute_quantiles(self._predict_outputs(X))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Array, Array]:
        """Predict intervals, by conformal prediction on the out-of-fold residuals.

        Args:
            X: A table with the training columns.
            coverage: The fraction of new targets that the intervals contain.

        Returns:
            The lower and the upper bounds, each in the shape of `predict`.

        Raises:
            ValueError: If `coverage` is not in (0, 1).
        """
        coverage = validate_number("coverage", coverage, below=1, zero_allowed=False)
        outputs, task = self._predict_outputs(X), self._task
        if coverage > get_max_coverage(task) + 1e-9:
            warn(
                f"{task.effective_row_count:.0f} out-of-fold rows support a coverage of at most "
                f"{get_max_coverage(task):.2%}, not {coverage:.2%}."
            )
        return compute_bounds(task, self._fitted.out_of_fold, outputs, coverage)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score the model as scikit-learn does, whatever the loss and `eval_metric`.

        Args:
            X: A table with the training columns.
            y: The true targets.
            sample_weight: A weight for each row.

        Returns:
            R² of `predict`.

        Raises:
            ValueError: If `y` or `sample_weight` has a masked entry.
        """
        validate_score_targets(y, sample_weight)
        return float(super().score(X, y, sample_weight))

    @property
    def _task(self) -> RegressionTask:
        assert isinstance(self._fitted.ensemble.task, RegressionTask)
        return self._fitted.ensemble.task

    def _check_parameters(self) -> None:
        super()._check_parameters()
        if self.quantiles is not None and self.loss != "quantile":
            raise ValueError(f"quantiles needs loss='quantile', but loss={self.loss!r}.")
        validate_quantiles("quantiles", self.quantiles)

    def _read_target(self, y: Any, n_rows: int) -> tuple[Array, Array]:
        array = to_array(y)
        if array.ndim == 2 and not array.shape[1]:
            raise ValueError("y has no columns.")
        columns = [read_vector("y", column, n_rows) for column in (array.T if array.ndim == 2 else [array])]
        values = np.column_stack(list(map(read_numbers, columns)))
        for cells, numbers in zip(columns, values.T, strict=True):
            raise_if_invalid(
                cells, ~(np.isfinite(numbers) | cells.missing_mask), "a regressor's target is a finite number"
            )
        return values.reshape(array.shape), ~np.isnan(values).any(axis=1)

    def _fit_target(self, y: Array, rows: Rows) -> tuple[Task, Array, Rows]:
        values = self._select_targets(y, rows)
        task = replace(self._create_task(values, rows.weights, y.ndim == 1), eval_metric=self.eval_metric)
        for column in values.T:
            if (column == column[0]).all():
                warn(f"y has one value, {column[0]:g}, in every row. The model will always predict it.")
            if not isinstance(task, MedianTask):
                _check_extremes(column)
        return task, task.standardize(values), rows

    def _select_targets(self, y: Array, rows: Rows) -> Array:
        """Return the kept rows, as (rows, targets). Raise `ValueError` at a target outside the domain of `loss`."""
        values = y[rows.indices].reshape(len(rows.indices), -1)
        is_invalid, rule = find_invalid_targets(self.loss, values)
        if is_invalid.any():
            row, column = np.argwhere(is_invalid)[0]
            position = f"row {rows.indices[row]}" + f", column {column}" * (values.shape[1] > 1)
            raise ValueError(f"y has {values[row, column]:g} in {position}, but {rule}.")
        return values

    def _create_task(self, values: Array, weights: Array, is_vector: bool) -> RegressionTask:
        if self.loss == "quantile":
            if values.shape[1] > 1:
                raise ValueError(f"loss='quantile' takes one target, but y has {values.shape[1]} columns.")
            quantiles = validate_quantiles("quantiles", self.quantiles)
            return replace(QuantileTask.from_targets(values, weights, is_vector), quantiles=quantiles)
        if power := {"poisson": 1, "gamma": 2, "tweedie": self.tweedie_power}.get(self.loss):
            return replace(DevianceTask.from_targets(values, weights, is_vector), power=float(power))
        cls = MedianTask if self.loss == "absolute_error" else RegressionTask
        return cls.from_targets(values, weights, is_vector)

    def _encode_validation_target(self, y: Array, rows: Rows, task: Task, training_rows: Rows) -> tuple[Array, Rows]:
        assert isinstance(task, RegressionTask)
        if (values := self._select_targets(y, rows)).shape[1] != len(task.mean):
            raise ValueError(f"y has {values.shape[1]} columns, but the training target has {len(task.mean)}.")
        return task.standardize(values), rows

    def _get_target_attributes(self, fitted: FitResult) -> dict[str, Any]:
        task, held_out = self._task, fitted.out_of_fold
        # Only the targets of a validation set can be outside the bounds.
        unbounded = replace(task, lower_bound=np.array(-np.inf), upper_bound=np.array(np.inf))
        return {
            "oof_predictions_": task.unstandardize(task.select_points(held_out.outputs)),
            "oof_targets_": (unbounded if fitted.summary.uses_validation_set else task).unstandardize(held_out.targets),
            "quantiles_": task.quantiles if isinstance(task, QuantileTask) else (),
            "oof_quantiles_": task.compute_quantiles(held_out.outputs) if isinstance(task, QuantileTask) else None,
        }

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _check_extremes(y: Array) -> None:
    """A fill value such as 1e37 would be all that the squared error sees."""
    distinct = np.unique(y) / 2  # Halved, so that no difference overflows.
    if len(distinct) < _MIN_DISTINCT_VALUES:
        return
    low, high = np.quantile(distinct, [0.1, 0.9])
    row = np.abs(y / 2 - low).argmax()
    if abs(y[row] / 2 - low) / _MAX_DISTANCE > high - low:
        warn(f"y has {y[row]:g}, so far from its other values that it drowns them. If it marks a gap, make it NaN.")
