"""Costs with per-output weights, missing targets, or a predicted variance. `layers.loss` applies them to a batch."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import numpy as np
from numpy.typing import ArrayLike, NDArray

from deltaprop.formulas.activations import Activation, Identity, Softmax
from deltaprop.formulas.costs import COSTS, Cost
from deltaprop.formulas.math import Math, Value
from deltaprop.formulas.tracing import trace
from deltaprop.validation import validate_number


@final
@dataclass(frozen=True)
class GaussianNLL(Cost):
    """Gaussian negative log-likelihood with a learnt variance: C = Σ ½ [ln 2π + s + (y - μ)² exp(-s)].

    For k targets the network has 2k outputs, with `output="identity"`: the k means μ, then the k log-variances s.

    >>> GaussianNLL.split_outputs([[3.0, 0.0]])
    (array([[3.]]), array([[1.]]))
    """

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        """Return each target's term of C, where `a` is the pair (μ, s)."""
        mean, log_variance = a
        return 0.5 * (math.log(2 * math.pi) + log_variance + (y - mean) ** 2 * xp.exp(-log_variance))

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        """Return the pair (∂C/∂μ, ∂C/∂s)."""
        mean, log_variance = a
        mean_gradient = (mean - y) * xp.exp(-log_variance)
        return mean_gradient, 0.5 * (1 - (mean - y) * mean_gradient)

    def supports_output(self, output: Activation) -> bool:
        return type(output) is Identity

    @staticmethod
    def split_outputs(outputs: ArrayLike) -> tuple[NDArray[np.floating], NDArray[np.floating]]:
        """Convert a network's outputs to the parameters of its predictive distribution.

        Args:
            outputs: The result of `predict`, (rows, 2k).

        Returns:
            The means and the variances, each (rows, k).

        Raises:
            ValueError: If the number of columns is odd.
        """
        array = np.asarray(outputs)
        if array.ndim == 0 or array.shape[-1] % 2:
            raise ValueError(f"outputs has shape {array.shape}: expected k means and k log-variances in each row.")
        means, log_variances = np.split(array, 2, axis=-1)
        return means, np.exp(log_variances)


class CostWrapper(Cost):
    """Scales each target's term of another cost. `value` and `slope` are those of the unscaled terms."""

    cost: Cost

    def __init__(self, cost: str | Cost) -> None:
        wrapped = COSTS.get(cost) if isinstance(cost, str) else cost
        if not isinstance(wrapped, Cost):
            raise ValueError(f"cost must be one of {', '.join(map(repr, COSTS))}, or a Cost, not {cost!r}.")
        if not isinstance(wrapped, CostWrapper | GaussianNLL) and trace(wrapped.slope, 2).has_row_reduction:
            raise ValueError(
                f"{type(self).__name__} needs a cost with an independent term for each output, but "
                f"{type(wrapped).__name__}.slope reduces over the row."
            )
        object.__setattr__(self, "cost", copy.copy(wrapped))

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        return self.cost.value(xp, a, y)

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        return self.cost.slope(xp, a, y)

    def compute_from_logits(self, xp: Math, output: Activation, z: Value, y: Value) -> tuple[Value, Value] | None:
        return self.cost.compute_from_logits(xp, output, z, y)

    def supports_output(self, output: Activation) -> bool:
        return self.cost.supports_output(output)

    @property
    def target_range(self) -> tuple[float, float]:
        return self.cost.target_range


@final
@dataclass(frozen=True, init=False)
class WeightedCost(CostWrapper):
    """C = Σ_j v_j C_j, where C_j is the term of `cost` for target j. After a softmax, v holds class weights.

    Args:
        cost: A name or a `Cost`.
        output_weights: v, with one weight for each target column or class. It is not normalised.

    Raises:
        ValueError: If a weight is negative or not finite, or all are zero.

    >>> WeightedCost("quadratic", [1, 10])
    WeightedCost(cost=Quadratic(), output_weights=(1.0, 10.0))
    """

    cost: Cost
    output_weights: tuple[float, ...]

    def __init__(self, cost: str | Cost, output_weights: Sequence[float] | ArrayLike) -> None:
        super().__init__(cost)
        array = np.asanyarray(output_weights)
        if array.ndim != 1:
            raise ValueError(f"output_weights has shape {array.shape}: expected one number for each target.")
        weights = tuple(validate_number(f"output_weights[{j}]", value) for j, value in enumerate(array.tolist()))
        if not any(weights):
            raise ValueError(f"output_weights={list(weights)} is invalid: expected at least one positive weight.")
        object.__setattr__(self, "output_weights", weights)


@final
@dataclass(frozen=True, init=False)
class MaskedCost(CostWrapper):
    """C = Σ_j C_j over the observed targets. NaN in y, or a masked entry of a masked array, is a missing target.

    A missing target adds nothing to the cost or the gradient, and J remains the mean of C over all rows.

    Args:
        cost: A name or a `Cost`. The output must not be a softmax, whose row is a single target.

    >>> MaskedCost("huber")
    MaskedCost(cost=Huber(delta=1.0))
    """

    cost: Cost

    def __init__(self, cost: str | Cost = "quadratic") -> None:
        super().__init__(cost)

    def supports_output(self, output: Activation) -> bool:
        return not isinstance(output, Softmax) and self.cost.supports_output(output)


def list_cost_chain(cost: Cost) -> list[Cost]:
    """Return `cost` and each cost that it wraps, from the outermost to the innermost."""
    return [cost, *list_cost_chain(cost.cost)] if isinstance(cost, CostWrapper) else [cost]
