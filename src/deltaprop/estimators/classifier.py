"""`MLPClassifier`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix
from sklearn.base import ClassifierMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import unique_labels

from deltaprop.backends.ops import Array
from deltaprop.estimators.base import BaseMLP, OutputSpec, RawData, is_stochastic
from deltaprop.estimators.fitting import MLPData
from deltaprop.estimators.inputs import validate_score_targets
from deltaprop.estimators.labels import Labels
from deltaprop.estimators.parameters import Activations
from deltaprop.formulas.costs import CrossEntropy
from deltaprop.training.config import BatchPenalty

# scikit-learn's log loss clips probabilities at the dtype's epsilon.
_MAX_LOG_LOSS = {np.dtype(dtype): -math.log(np.finfo(dtype).eps) for dtype in (np.float32, np.float64)}


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):  # type: ignore[misc]
    """A drop-in replacement for `sklearn.neural_network.MLPClassifier`, whose parameters and attributes it has.

    Only new and extended parameters are listed here. docs/scikit-learn.md lists the differences in behavior.

    Args:
        class_weight: "balanced", or a dict from label to weight. It applies to training and validation rows.
        label_smoothing: The fraction of each target that is spread uniformly over the classes.
        activation: Also any activation of `Network`, or a list with one for each hidden layer.
        learning_rate: Also "cosine", for SGD and Adam: a linear warm-up, then cosine decay to 1%.
        schedule_epochs: The epoch at which the cosine ends. By default `max_iter`. Required with `warm_start`.
        warmup_epochs: The length of the cosine schedule's warm-up.
        scoring: The validation metric: a scorer's name, or `scoring(model, X, y)`, which also gets any `sample_weight`.
            By default, accuracy.
        dropout: The probability of zeroing each hidden activation in training. Not for L-BFGS.
        decoupled_weight_decay: Weight decay as in AdamW. Not for L-BFGS.
        clip_norm: The maximum global L2 norm of the gradient. Not for L-BFGS.
        callbacks: Called with the estimator after each epoch, and may return True to stop. `Checkpoint` is one.
        progress: Whether to show a progress bar on standard error.
        device: "cpu", "cuda" or "numpy".
        n_jobs: The maximum thread count. By default, every available core.

    Examples:
        >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], ["same", "other", "other", "same"]
        >>> MLPClassifier((8,), "tanh", solver="lbfgs", random_state=0).fit(X, y).predict([[1, 0]]).tolist()
        ['other']
    """

    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: Activations = "relu"
    _: KW_ONLY
    class_weight: str | Mapping[Any, float] | None = None
    label_smoothing: float = 0.0

    loss: ClassVar[str] = "log_loss"
    _model_type: ClassVar[str] = "mlp_classifier"
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **BaseMLP._parameter_constraints,
        "class_weight": [StrOptions({"balanced"}), dict, None],
        "label_smoothing": [Interval(Real, 0, 1, closed="left")],
    }

    @property
    def classes_(self) -> Array:
        """The labels, in the order of the columns of `predict_proba`."""
        self._get_network()
        return self._labels.classes

    @classes_.setter
    def classes_(self, classes: ArrayLike) -> None:
        self._validate_assignable("classes_")
        if np.shape(classes) != self.classes_.shape:
            raise ValueError(f"classes_ must have the shape {self.classes_.shape}, not {np.shape(classes)}.")
        self._labels: Labels = replace(self._labels, classes=np.asarray(classes))
        self.network_.classes = None if self._labels.names is None else tuple(self._labels.names)

    @available_if(is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, classes: ArrayLike | None = None
    ) -> Self:
        """Train for one epoch on these rows.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.
            y: Class labels, or a multilabel indicator matrix.
            sample_weight: A non-negative weight for each row.
            classes: Every class label. Required on the first call.

        Returns:
            The estimator.

        Raises:
            ValueError: If a parameter or the data is invalid. The model is then unchanged.
        """
        return self._fit(RawData(X, y, sample_weight), incremental=True, classes=classes)

    def predict(self, X: ArrayLike) -> Any:
        """Predict classes.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.

        Returns:
            Each row's label or, for a multilabel target, its row of 0 and 1.

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        predicted = self._predict(X, lambda outputs: self._labels.decode(outputs), promote=False)  # noqa: PLW0108
        return csr_matrix(predicted) if self._labels.sparse else predicted

    def predict_proba(self, X: ArrayLike) -> Array:
        """Predict class probabilities.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.

        Returns:
            Probabilities of shape (rows, classes), in the order of `classes_`.

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        return self._predict(X, _expand_probabilities, promote=True)

    def predict_log_proba(self, X: ArrayLike) -> Array:
        """Predict log-probabilities.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.

        Returns:
            The natural logarithm of `predict_proba`.

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        probabilities = self.predict_proba(X)
        np.log(probabilities, out=probabilities)
        return probabilities

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Score the predictions.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.
            y: The true labels.
            sample_weight: A non-negative weight for each row.

        Returns:
            The accuracy.

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        validate_score_targets(y, sample_weight)
        return float(super().score(X, y, sample_weight))

    def _fit_targets(self, y: Any, is_first_fit: bool, incremental: bool, classes: ArrayLike | None) -> None:
        if incremental and is_first_fit and classes is None:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        if incremental and self.class_weight == "balanced":
            raise ValueError("partial_fit cannot balance classes from one batch. Give class_weight as a dict.")
        if is_first_fit:
            self._labels = Labels.from_targets(y if classes is None or y.ndim == 2 else unique_labels(classes))
        elif not incremental and set(actual := Labels.from_targets(y).classes) != set(self._labels.classes):
            raise ValueError(
                "warm_start can only be used where `y` has the same classes as in the previous call to fit. "
                f"Previously got {self.classes_}, `y` has {actual}"
            )
        known = self._labels.classes
        if classes is None or np.array_equal(classes, known) or np.array_equal(unique_labels(classes), known):
            return
        if is_first_fit:
            raise ValueError(f"The classes of a multilabel `y` are its column indices, {known}, not {classes!r}.")
        raise ValueError(f"`classes={classes!r}` is not the same as on last call to partial_fit, was: {known!r}")

    def _encode_targets(self, y: Any) -> Array:
        return self._labels.encode(y)

    def _get_output_spec(self, y: Array | None) -> OutputSpec:
        labels = self._labels
        output = "sigmoid" if labels.multilabel or labels.n_outputs == 1 else "softmax"
        return OutputSpec(labels.n_outputs, output, CrossEntropy(self.label_smoothing), labels.names)

    def _create_penalty(self) -> BatchPenalty:
        return BatchPenalty(self.alpha, max_cost_term=_MAX_LOG_LOSS[self.network_.dtype])

    def _apply_class_weights(self, data: MLPData, training: MLPData) -> MLPData:
        if self.class_weight is None:
            return data
        weights = self._labels.compute_class_weights(self.class_weight, training.y, training.weights)[data.y]
        return data._replace(weights=weights if data.weights is None else weights * data.weights)

    def _get_strata(self, y: Array) -> Array | None:
        """scikit-learn stratifies two classes, and not more. It gets labels, because its errors quote them."""
        return self._labels.classes.take(y) if self._labels.n_outputs == 1 else None

    def _create_default_scorer(self, validation: MLPData) -> Callable[[Array, Array], float]:
        weights = validation.weights

        def compute_accuracy(targets: Array, outputs: Array) -> float:
            correct = self._labels.classify_outputs(outputs) == validation.y
            correct = correct.all(axis=1) if correct.ndim == 2 else correct
            if weights is None:
                return np.count_nonzero(correct) / len(correct)
            return float((correct * weights).sum() / weights.sum())

        return compute_accuracy

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _expand_probabilities(outputs: Array) -> Array:
    return outputs if outputs.shape[1] > 1 else np.concatenate([1 - outputs, outputs], axis=1)
