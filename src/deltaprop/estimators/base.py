"""Convert the arguments of an MLP estimator's `fit` to those of `Network.fit`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import fields
from functools import cache
from operator import attrgetter, is_
from typing import Any, NamedTuple, Self

import numpy as np
import sklearn
from numpy.typing import ArrayLike, DTypeLike
from sklearn.utils import _safe_indexing, check_random_state

from deltaprop.backends.ops import Array
from deltaprop.estimators import inputs
from deltaprop.estimators.fitted import FittedMLP
from deltaprop.estimators.fitting import MLPData, MLPFit
from deltaprop.estimators.rows import Rows
from deltaprop.estimators.weights import initialize_parameters
from deltaprop.formulas.costs import Cost
from deltaprop.training.config import BatchPenalty
from deltaprop.training.distributed import ProcessGroup, get_process_group
from deltaprop.training.locking import get_training_lock
from deltaprop.training.network import Network
from deltaprop.training.samples import compute_mean_weight
from deltaprop.training.trainer import DivergenceError


class OutputSpec(NamedTuple):
    """The part of the network that depends on the targets."""

    n_outputs: int
    output: str
    cost: Cost
    classes: list[Any] | None = None


class RawData(NamedTuple):
    """Data as the user passed it."""

    X: Any
    y: Any
    sample_weight: Any


def is_stochastic(model: Any) -> bool:
    if model.solver == "lbfgs":
        raise AttributeError("partial_fit is only available for stochastic optimizers. lbfgs is not stochastic.")
    return True


@cache
def _create_parameter_getter(model_class: type) -> Callable[[Any], tuple[Any, ...]]:
    return attrgetter(*(field.name for field in fields(model_class)))


class BaseMLP(FittedMLP, ABC):
    """The training logic of both estimators. A subclass defines the target encoding and the loss."""

    _stream_mean_weight = 1.0
    _stream_row_count = 0
    _checked: tuple[tuple[Any, ...], dict[str, Any]] | None = None  # Validated parameters and their fit options.

    @abstractmethod
    def _fit_targets(self, y: Any, is_first_fit: bool, incremental: bool, classes: ArrayLike | None) -> None:
        """Store the format of the targets on the first fit, and validate it on later ones."""

    @abstractmethod
    def _encode_targets(self, y: Any) -> Array:
        """Return the targets in the format of `Network.fit`."""

    @abstractmethod
    def _get_output_spec(self, y: Array | None) -> OutputSpec:
        """Return the output layer for the encoded targets `y`, or for the fitted ones if `y` is None."""

    @abstractmethod
    def _create_penalty(self) -> BatchPenalty:
        """Return the L2 penalty, with scikit-learn's scaling of the reported loss."""

    @abstractmethod
    def _create_default_scorer(self, validation: MLPData) -> Callable[[Array, Array], float]:
        """Return a function that computes `score` from the network's outputs."""

    def _apply_class_weights(self, data: MLPData, training: MLPData) -> MLPData:
        """Return `data` with its sample weights multiplied by the class weights of `training`."""
        return data

    def _get_strata(self, y: Array) -> Array | None:
        """Return the labels by which the validation split is stratified, if any."""
        return None

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        X_val: ArrayLike | None = None,
        y_val: ArrayLike | None = None,
        sample_weight_val: ArrayLike | None = None,
    ) -> Self:
        """Train from new weights or, with `warm_start`, from the current ones.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.
            y: Targets of shape (rows,) or (rows, outputs).
            sample_weight: A non-negative weight for each row.
            X_val: Validation inputs, scored after each epoch. They replace the split of `early_stopping`.
            y_val: Validation targets.
            sample_weight_val: A weight for each validation row.

        Returns:
            The estimator.

        Raises:
            ValueError: If a parameter or the data is invalid. The model is then unchanged.
        """
        if (X_val is None) != (y_val is None) or (X_val is None and sample_weight_val is not None):
            raise ValueError("A validation set needs both X_val and y_val.")
        raw_validation = None if X_val is None else RawData(X_val, y_val, sample_weight_val)
        return self._fit(RawData(X, y, sample_weight), raw_validation)

    def _fit(
        self,
        raw_data: RawData,
        raw_validation: RawData | None = None,
        incremental: bool = False,
        classes: ArrayLike | None = None,
    ) -> Self:
        with get_training_lock(self):
            return self._fit_or_roll_back(raw_data, raw_validation, incremental, classes)

    def _fit_or_roll_back(
        self, raw_data: RawData, raw_validation: RawData | None, incremental: bool, classes: ArrayLike | None
    ) -> Self:
        before, fitting, arrays = dict(vars(self)), None, {}
        is_first_fit = not (self.__sklearn_is_fitted__() and (incremental or self.warm_start))
        may_resplit = self.early_stopping and not is_first_fit
        random_state = self._rows.random.get_state(legacy=False) if may_resplit else None
        try:
            with get_process_group() as group:
                has_new_parameters = self._check_parameters(always=is_first_fit or not incremental)
                if incremental and self.early_stopping:
                    raise ValueError("partial_fit does not support early_stopping=True")
                x, y = arrays["X"], arrays["y"] = inputs.validate_samples(
                    self, raw_data.X, raw_data.y, reset=is_first_fit
                )
                self._fit_targets(y, is_first_fit, incremental, classes)
                unweighted = MLPData(x, self._encode_targets(y), inputs.read_sample_weight(raw_data.sample_weight, x))
                data, validation = self._apply_class_weights(unweighted, unweighted), None
                if is_first_fit:
                    self._initialize_network(data)
                elif has_new_parameters:
                    self._update_formulas()
                if raw_validation:
                    validation, y = self._read_validation_data(raw_validation)
                    arrays["X_val"], arrays["y_val"] = validation.x, y
                    validation = self._apply_class_weights(validation, unweighted)
                validation, scorer = self._split_validation(data, validation, (raw_validation or raw_data).X, y, group)
                penalty = self._create_penalty()._replace(mean_weight=self._update_mean_weight(data, incremental))
                fitting = MLPFit(self, incremental)
                assert self._checked
                fitting.run(data, validation, scorer, weight_decay=penalty, **self._checked[1])
        except BaseException as error:
            if not (fitting and (fitting.epochs_done or isinstance(error, DivergenceError | KeyboardInterrupt))):
                self.__dict__.update(before)  # Never cleared, because another thread may be predicting.
                for name in vars(self).keys() - before.keys():
                    del self.__dict__[name]
                if random_state:
                    self._rows.random.set_state(random_state)
                if isinstance(error, ValueError):
                    inputs.raise_if_non_finite(self, **arrays)
            raise
        return self

    def _update_mean_weight(self, data: MLPData, incremental: bool) -> float | None:
        """Return the mean weight of the training split or, for `partial_fit`, of all its rows since the last `fit`."""
        if not incremental:
            self._stream_mean_weight, self._stream_row_count = 1.0, 0
            if data.weights is None or self.solver == "lbfgs":
                return None
            return compute_mean_weight(data.weights[np.sort(self._rows.order)])  # Sorted, so that resuming is exact.
        mean_weight = 1.0 if data.weights is None else compute_mean_weight(data.weights)
        if self._stream_row_count:
            fraction = len(data.y) / (self._stream_row_count + len(data.y))
            mean_weight = self._stream_mean_weight + fraction * (mean_weight - self._stream_mean_weight)
        self._stream_mean_weight, self._stream_row_count = mean_weight, self._stream_row_count + len(data.y)
        return mean_weight

    def _read_validation_data(self, raw_validation: RawData) -> tuple[MLPData, Any]:
        """Return the caller's validation set, and its unencoded targets."""
        try:
            x, y = inputs.validate_samples(self, raw_validation.X, raw_validation.y, reset=False)
            validation = MLPData(x, self._encode_targets(y), inputs.read_sample_weight(raw_validation.sample_weight, x))
        except ValueError as error:  # The messages name X and y.
            raise ValueError(f"In the validation set (X_val, y_val): {error}") from None
        if self.early_stopping and len(validation.y) < 2:
            raise ValueError("The validation set is too small. Early stopping needs at least 2 rows in X_val.")
        return validation, y

    def _check_parameters(self, always: bool) -> bool:
        """Validate the parameters if they may have changed, and return whether so. It is slower than a small step."""
        values = _create_parameter_getter(type(self))(self)
        if not always and self._checked and all(map(is_, values, self._checked[0])):
            return False
        self._validate_params()
        self._checked = values, self._create_fit_options()
        return True

    def _create_network(self, output_spec: OutputSpec, dtype: DTypeLike) -> Network:
        """Return a network with zero weights."""
        sizes = [self.n_features_in_, *self._get_hidden_sizes(), output_spec.n_outputs]
        return Network(
            sizes, self._get_hidden_activations(), output_spec.output, output_spec.cost,
            init="zeros", classes=output_spec.classes, dtype=dtype, seed=0, device=self.device, n_jobs=self.n_jobs,
        )  # fmt: skip

    def _initialize_network(self, data: MLPData) -> None:
        self.network_ = self._create_network(
            self._get_output_spec(data.y), "float32" if data.x.dtype == np.float32 else "float64"
        )
        self._rows, self.t_ = Rows.create_empty(check_random_state(self.random_state)), 0
        initialize_parameters(self.network_, self._get_hidden_activations(), self._rows.random)

    def _update_formulas(self) -> None:
        """Apply changed activations or a changed loss to the fitted network. Changed sizes are an error."""
        old = self._get_network()
        new = self._create_network(self._get_output_spec(None), old.dtype)
        if new.sizes != old.sizes:
            raise ValueError(
                f"hidden_layer_sizes is {new.sizes[1:-1]}, but the model was fitted with {old.sizes[1:-1]}. "
                "To reinitialize, call fit with warm_start=False."
            )
        if new.architecture != old.architecture:
            new.train_state, new.history = old.train_state, old.history
            new._validator = old._validator  # It tracks the views of that state.
            self.network_ = new

    def _split_validation(
        self, data: MLPData, validation: MLPData | None, X: Any, y: Any, group: ProcessGroup
    ) -> tuple[MLPData | None, Callable[[Array, Array], float] | None]:
        """Return the validation data and its scorer. `X` and `y` are its source, in the caller's format."""
        stochastic = self.solver != "lbfgs"
        splits = stochastic and self.early_stopping and not validation
        if group.size > 1:
            fraction = self.validation_fraction if splits else 0
            group.check_ranks_match(
                {"the number of rows": len(data.y), "shuffle": self.shuffle, "validation_fraction": fraction}
            )
        if splits:
            self._rows = group.broadcast_object(
                self._rows.split_rows(len(data.y), self.validation_fraction, self._get_strata(data.y))
            )
            validation = data.take(self._rows.held_out)
        elif stochastic:
            self._rows = group.broadcast_object(self._rows.split_rows(len(data.y)))
        if not validation:
            return None, None
        if validation.weights is not None:
            if not (mean_weight := compute_mean_weight(validation.weights)):
                raise ValueError("The sample weight, times any class weight, is zero for every validation row.")
            validation_weights = validation.weights
            validation = validation._replace(weights=validation_weights / mean_weight)
        if self.scoring is None:
            return validation, self._create_default_scorer(validation)
        if splits:  # A data frame is kept, so that the scorer's `predict` finds the feature names.
            X = _safe_indexing(X, self._rows.held_out) if hasattr(self, "feature_names_in_") else validation.x
            y = y[self._rows.held_out]
        scorer = sklearn.metrics.check_scoring(self, self.scoring)
        weights = {} if validation.weights is None else {"sample_weight": validation_weights}
        return validation, lambda targets, outputs: scorer(self, X, y, **weights)
