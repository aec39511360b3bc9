"""`MLPRegressor`."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.metaestimators import available_if

from deltaprop.backends.ops import Array
from deltaprop.estimators.base import BaseMLP, OutputSpec, RawData, is_stochastic
from deltaprop.estimators.fitting import MLPData
from deltaprop.estimators.inputs import validate_score_targets
from deltaprop.estimators.parameters import Activations
from deltaprop.formulas.activations import Identity
from deltaprop.formulas.composite_costs import GaussianNLL, list_cost_chain
from deltaprop.formulas.costs import COSTS, Absolute, Cost, Huber, Poisson, Quadratic, Quantile
from deltaprop.training.config import BatchPenalty
from deltaprop.training.samples import to_real_array

# scikit-learn's names, and the costs that take a parameter of the model. Other names are looked up in `COSTS`.
_LOSSES: dict[str, Callable[["MLPRegressor"], Cost]] = {
    "squared_error": lambda model: Quadratic(),
    "poisson": lambda model: Poisson(),
    "absolute_error": lambda model: Absolute(),
    "huber": lambda model: Huber(model.huber_delta),
    "quantile": lambda model: Quantile(model.quantile),
}


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP):  # type: ignore[misc]
    """A drop-in replacement for `sklearn.neural_network.MLPRegressor`, whose parameters and attributes it has.

    Only new and extended parameters are listed here. docs/scikit-learn.md lists the differences in behavior.

    Args:
        loss: Also "absolute_error", "huber", "quantile", or a `Cost`.
        huber_delta: The residual at which the Huber loss becomes linear.
        quantile: The level of the quantile loss, in (0, 1).
        activation: Also any activation of `Network`, or a list with one for each hidden layer.
        learning_rate: Also "cosine", for SGD and Adam: a linear warm-up, then cosine decay to 1%.
        schedule_epochs: The epoch at which the cosine ends. By default `max_iter`. Required with `warm_start`.
        warmup_epochs: The length of the cosine schedule's warm-up.
        scoring: The validation metric: a scorer's name, or `scoring(model, X, y)`, which also gets any `sample_weight`.
            By default, R².
        dropout: The probability of zeroing each hidden activation in training. Not for L-BFGS.
        decoupled_weight_decay: Weight decay as in AdamW. Not for L-BFGS.
        clip_norm: The maximum global L2 norm of the gradient. Not for L-BFGS.
        callbacks: Called with the estimator after each epoch, and may return True to stop. `Checkpoint` is one.
        progress: Whether to show a progress bar on standard error.
        device: "cpu", "cuda" or "numpy".
        n_jobs: The maximum thread count. By default, every available core.

    Examples:
        >>> model = MLPRegressor(hidden_layer_sizes=(), solver="lbfgs", random_state=0).fit([[0], [1], [2]], [1, 3, 5])
        >>> model.predict([[3]]).round(2).tolist()
        [7.0]
    """

    loss: str | Cost = "squared_error"
    hidden_layer_sizes: int | Sequence[int] = (100,)
    activation: Activations = "relu"
    _: KW_ONLY
    huber_delta: float = 1.0
    quantile: float = 0.5

    _model_type: ClassVar[str] = "mlp_regressor"
    _parameter_constraints: ClassVar[dict[str, list[Any]]] = {
        **BaseMLP._parameter_constraints,
        "loss": [
            StrOptions({*_LOSSES, *(name for name, cost in COSTS.items() if cost.supports_output(Identity()))}),
            Cost,
        ],
        "huber_delta": [Interval(Real, 0, None, closed="neither")],
        "quantile": [Interval(Real, 0, 1, closed="neither")],
    }

    @available_if(is_stochastic)  # type: ignore[untyped-decorator]
    def partial_fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Train for one epoch on these rows.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.
            y: Targets of shape (rows,) or (rows, targets).
            sample_weight: A non-negative weight for each row.

        Returns:
            The estimator.

        Raises:
            ValueError: If a parameter or the data is invalid. The model is then unchanged.
        """
        return self._fit(RawData(X, y, sample_weight), incremental=True)

    def predict(self, X: ArrayLike) -> Array:
        """Predict the targets.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.

        Returns:
            Predictions of shape (rows, targets), or (rows,) for one target.

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        return self._predict(X, lambda outputs: outputs[:, 0] if outputs.shape[1] == 1 else outputs, promote=True)

    def score(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """Score the predictions.

        Args:
            X: Inputs of shape (rows, features), dense or sparse.
            y: Targets of shape (rows,) or (rows, targets).
            sample_weight: A non-negative weight for each row.

        Returns:
            The coefficient of determination R².

        Raises:
            ValueError: If the data is invalid or the model is not fitted.
        """
        validate_score_targets(y, sample_weight)
        return float(super().score(X, y, sample_weight))

    def _fit_targets(self, y: Any, is_first_fit: bool, incremental: bool, classes: ArrayLike | None) -> None:
        if not is_first_fit and (target_count := _count_targets(y)) != self.n_outputs_:
            raise ValueError(f"y has {target_count} targets, but the model was fitted on {self.n_outputs_}.")

    def _encode_targets(self, y: Any) -> Array:
        return to_real_array("y", y).reshape(len(y), -1)

    def _create_cost(self) -> Cost:
        if isinstance(self.loss, Cost):
            if isinstance(list_cost_chain(self.loss)[-1], GaussianNLL):
                raise ValueError("loss=GaussianNLL() needs two outputs for each target, so use it with a Network.")
            return self.loss
        return _LOSSES[self.loss](self) if self.loss in _LOSSES else COSTS[self.loss]

    def _get_output_spec(self, y: Array | None) -> OutputSpec:
        cost = self._create_cost()
        output = "exp" if isinstance(cost, Poisson) else "identity"
        return OutputSpec(self.n_outputs_ if y is None else _count_targets(y), output, cost)

    def _create_penalty(self) -> BatchPenalty:
        """scikit-learn reports the squared error's mean over the outputs, and the Poisson loss's sum."""
        net = self.network_.architecture
        return BatchPenalty(self.alpha, 1 if type(net.cost) is Poisson else 1 / net.sizes[-1])

    def _create_default_scorer(self, validation: MLPData) -> Callable[[Array, Array], float]:
        y = validation.y.astype(np.float64)
        weights = np.ones(len(y)) if validation.weights is None else validation.weights

        def sum_squares(deviations: Array) -> Array:
            return np.asarray(np.einsum("i,ij,ij->j", weights, deviations, deviations))

        with np.errstate(all="ignore"):  # `Network.fit` rejects non-finite targets.
            total_squares = sum_squares(y - (weights[:, None] * y).sum(axis=0) / weights.sum())
        has_variance = total_squares > 0
        total_squares[~has_variance] = 1

        def compute_r2(targets: Array, outputs: Array) -> float:
            errors = sum_squares(y - outputs)
            return float(np.where(has_variance, 1 - errors / total_squares, errors == 0).sum()) / len(errors)

        return compute_r2


def _count_targets(y: Array) -> int:
    return int(y.shape[1]) if y.ndim == 2 else 1
