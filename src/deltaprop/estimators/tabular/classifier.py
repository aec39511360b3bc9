"""The classifier."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.class_weight import compute_class_weight

from deltaprop.backends.ops import Array
from deltaprop.estimators.inputs import validate_score_targets
from deltaprop.estimators.tabular.base import BaseTabular
from deltaprop.estimators.tabular.fitting import MAX_CLASSES, FitResult
from deltaprop.estimators.tabular.frames import read_vector, to_array
from deltaprop.estimators.tabular.rows import Rows, normalize_weights, raise_if_invalid
from deltaprop.estimators.tabular.tasks import CLASSIFICATION_METRICS, ClassificationTask, Task
from deltaprop.files.tables.options import warn

_MIN_CLASSES_OF_CONTINUOUS_TARGET = 100
_MAX_RARE_FRACTION = 0.25  # Below it, the first of two classes is the positive one.


@dataclass(eq=False, repr=False, kw_only=True)
class TabularClassifier(ClassifierMixin, BaseTabular):  # type: ignore[misc]
    """A cross-validated ensemble of networks that takes a raw table, with calibrated probabilities.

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
        class_weight: "balanced", or a dict from label to weight. Probabilities are calibrated to the weighted classes.
        eval_metric: The metric of early stopping and of `oof_score_`: "accuracy", "log_loss", "brier_score", "roc_auc"
            or "average_precision". With None, early stopping uses the Brier score, and `oof_score_` is the accuracy.

    >>> table = [["red", 1.5], ["blue", None], ["red", 2.5], ["blue", 0.5]] * 5
    >>> model = TabularClassifier(preset="fast", random_state=0).fit(table, ["stop", "go"] * 10)
    >>> model.columns_, model.predict([["blue", 1.0]]).tolist()
    ({'x0': 'category', 'x1': 'number'}, ['go'])
    """

    class_weight: Mapping[Any, float] | str | None = None
    eval_metric: str | None = None

    _model_type: ClassVar[str] = "tabular_classifier"
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **BaseTabular._parameter_constraints,
        "class_weight": [dict, StrOptions({"balanced"}), None],
        "eval_metric": [StrOptions(set(CLASSIFICATION_METRICS)), None],
    }

    def predict_proba(self, X: Any) -> Array:
        """Predict calibrated probabilities.

        Args:
            X: A table with the training columns.

        Returns:
            (rows, classes), in the order of `classes_`.
        """
        return self._predict_outputs(X)

    def predict(self, X: Any) -> Array:
        """Predict classes.

        Args:
            X: A table with the training columns.

        Returns:
            The most probable class of each row.
        """
        class_indices = self._predict_outputs(X, lambda probabilities: probabilities.argmax(axis=1))
        return np.asarray(self.classes_[class_indices])

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Score the model as scikit-learn does, whatever `eval_metric`.

        Args:
            X: A table with the training columns.
            y: The true targets.
            sample_weight: A weight for each row.

        Returns:
            The accuracy of `predict`.

        Raises:
            ValueError: If `y` or `sample_weight` has a masked entry.
        """
        validate_score_targets(y, sample_weight)
        return float(super().score(X, y, sample_weight))

    def _read_target(self, y: Any, n_rows: int) -> tuple[Array, Array]:
        y = to_array(y)
        y = column_or_1d(y, warn=True) if y.ndim == 2 else y
        cells = read_vector("y", y, n_rows)
        if cells.dtype_kind == "U":  # A word such as "none" is a class.
            return y, cells.map_texts(bool, bool)
        if cells.dtype_kind == "f":
            raise_if_invalid(cells, np.isinf(cells.values), "a class is text or an integer")
        return y, ~cells.missing_mask

    def _fit_target(self, y: Array, rows: Rows) -> tuple[Task, Array, Rows]:
        labels, numbers = _encode_classes(y[rows.indices])
        if len(labels) == 1:
            raise ValueError(f"y has one class, {labels.tolist()[0]!r}, so there is nothing to tell apart.")
        if len(labels) >= max(_MIN_CLASSES_OF_CONTINUOUS_TARGET, len(numbers) / 2):
            raise ValueError(
                f"y has {len(labels):,} classes in {len(numbers):,} rows. For a quantity, use TabularRegressor."
            )
        if len(labels) > MAX_CLASSES:
            raise ValueError(f"The target has {len(labels):,} classes, but the limit is {MAX_CLASSES:,}.")
        if len(singletons := labels[np.bincount(numbers) == 1].tolist()):
            others = f", as do {len(singletons) - 1} more" * (len(singletons) > 1)
            warn(f"Class {singletons[0]!r} has only one row{others}. That is too few to learn and to check.")
        class_weights = self._compute_class_weights(labels, numbers, rows.weights)
        weights = normalize_weights(rows.weights * class_weights[numbers])
        is_first_rare = np.average(numbers == 0, weights=rows.score_weights) < _MAX_RARE_FRACTION
        positive_index = 0 if is_first_rare else 1
        return (
            ClassificationTask(labels, np.zeros(len(labels)), 1.0, positive_index, self.eval_metric),
            numbers[:, None].astype(np.float32),
            replace(rows, weights=weights, strata=numbers),
        )

    def _encode_validation_target(self, y: Array, rows: Rows, task: Task, training_rows: Rows) -> tuple[Array, Rows]:
        assert isinstance(task, ClassificationTask)
        assert training_rows.strata is not None
        index_by_label = {label: index for index, label in enumerate(task.labels.tolist())}
        indices = np.array([index_by_label.get(label, -1) for label in y[rows.indices].tolist()])
        if (indices < 0).any():
            row = rows.indices[indices.argmin()]
            raise ValueError(f"y has {y.item(row)!r} in row {row}, but no training row has that class.")
        if len(absent := np.delete(task.labels, indices)):
            warn(
                f"y_val has no row of class {absent.tolist()[0]!r}. Early stopping and calibration follow the "
                "validation rows, so its predicted probability will be too low."
            )
        weighted, unweighted = (
            np.bincount(training_rows.strata, each) for each in (training_rows.weights, training_rows.score_weights)
        )
        weights = normalize_weights(rows.weights * (weighted / unweighted)[indices])
        return indices[:, None].astype(np.float32), replace(rows, weights=weights)

    def _compute_class_weights(self, labels: Array, numbers: Array, sample_weights: Array) -> Array:
        if self.class_weight == "balanced":
            return 1 / np.bincount(numbers, sample_weights)
        weights: Array = compute_class_weight(self.class_weight, classes=labels, y=labels)
        if not ((weights > 0) & (weights < np.inf)).all():
            raise ValueError(f"class_weight must be finite and above 0 for each class, not {self.class_weight!r}.")
        return weights

    def _get_target_attributes(self, fitted: FitResult) -> dict[str, Any]:
        task, sample = fitted.ensemble.task, fitted.out_of_fold
        assert isinstance(task, ClassificationTask)
        return {
            "classes_": task.labels,
            "oof_predictions_": sample.outputs,
            "oof_targets_": task.labels[sample.targets[:, 0].astype(np.intp)],
        }


def _encode_classes(y: Array) -> tuple[Array, Array]:
    """Return the sorted labels, and each row's index among them."""
    if y.dtype.kind in "OT":
        if len({isinstance(label, str) for label in set(y)}) > 1:
            raise ValueError("y mixes text with other values. Give every class as text, or every class as a number.")
        y = np.array(y.tolist())
    labels, numbers = np.unique(y, return_inverse=True)
    if labels.dtype.kind == "f" and len(fractions := labels[labels != labels.round()]):
        raise ValueError(
            f"Unknown label type: y is continuous, with values such as {fractions[0]}. Use TabularRegressor."
        )
    return labels, numbers
