"""The cost of a batch and its δ^L, with sample weights, per-output weights and missing targets."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from deltaprop.backends.numpy import evaluate_formula
from deltaprop.backends.ops import Array, Matrix, Ops, Region, allocate_aligned_zeros
from deltaprop.formulas.activations import Activation, Softmax
from deltaprop.formulas.composite_costs import GaussianNLL, MaskedCost, WeightedCost, list_cost_chain
from deltaprop.formulas.costs import Cost, CrossEntropy
from deltaprop.formulas.math import Math, Value
from deltaprop.formulas.regression_costs import MultiQuantile
from deltaprop.formulas.tracing import trace
from deltaprop.layers.dense import Dense, compute_output_delta

MISSING_TARGET = -0x9E3779 * 2.0**104
"""Replaces NaN in y, because back ends reject non-finite data. It is exact in float32, and not a common fill value."""

_OUTPUT_WEIGHTS = "output_weights"


def is_elementwise(activation: Activation) -> bool:
    """Return whether the activation's Jacobian is diagonal."""
    return not trace(activation.backward, 3).has_row_reduction


class Loss:
    """A cost that is bound to an output layer.

    Attributes:
        base_cost: The cost without its wrappers.
        is_masked: Whether y may contain MISSING_TARGET.
        target_size: The number of columns of y.
        arrays: The constant arrays that a step binds.

    Raises:
        ValueError: If the cost does not match the layer's size.
    """

    def __init__(self, cost: Cost, output_layer: Dense, dtype: np.dtype[Any]) -> None:
        sigma, output_size = output_layer.activation, output_layer.units
        *wrappers, self.base_cost = list_cost_chain(cost)
        self.is_masked = any(isinstance(wrapper, MaskedCost) for wrapper in wrappers)
        self._sigma, self._is_gaussian = sigma, isinstance(self.base_cost, GaussianNLL)
        if self._is_gaussian and output_size % 2:
            raise ValueError(
                f"GaussianNLL needs a mean and a log-variance for each target, but the output size {output_size} is "
                f"odd. For {output_size} targets, use {2 * output_size} outputs."
            )
        self.target_size = output_size // 2 if self._is_gaussian else output_size
        self._weight_region = Region.create_padded(0, 1, self.target_size, dtype)
        factors = [wrapper.output_weights for wrapper in wrappers if isinstance(wrapper, WeightedCost)]
        self.arrays = {_OUTPUT_WEIGHTS: self._allocate_weights(factors, dtype)} if factors else {}

    def compute_costs_and_delta(
        self, ops: Ops, z: Matrix, y: Matrix, sample_weights: Sequence[Matrix], max_term: float
    ) -> tuple[Matrix, Matrix]:
        """Return each sample's cost, with each term clipped to `max_term`, and δ^L. Both include any sample weight."""
        size = self.target_size
        parts = [ops.concatenate_columns((z, start, start + size)) for start in (0, size)] if self._is_gaussian else [z]
        output_weights = [ops.bind_matrix(name, self._weight_region) for name in self.arrays]
        indices = [ops.column_indices(size)] if isinstance(self.base_cost, MultiQuantile) else []

        def compute_cost(xp: Math, *values: Value) -> tuple[Value, ...]:
            z_parts, (y, *weights), cost = values[: len(parts)], values[len(parts) :], self.base_cost
            if isinstance(cost, MultiQuantile):
                cost = cost.bind_indices(weights.pop(0))
            terms, *deltas = self._compute_terms(xp, cost, z_parts, y, weights[: len(output_weights)])
            if max_term < math.inf:
                terms = xp.minimum(terms, max_term)
            if sample_weights:
                terms, *deltas = (value * weights[-1] for value in (terms, *deltas))
            return xp.row_sum(terms), *deltas

        costs, *deltas = ops.map(compute_cost, *parts, y, *indices, *output_weights, *sample_weights)
        return costs, ops.concatenate_columns(*((part, 0, size) for part in deltas)) if self._is_gaussian else deltas[0]

    def compute_output_gradient(self, a: Array, y: Array) -> Array:
        """Return ∇_a C in NumPy. `y` holds target rows, or one column of class indices."""
        parts = np.split(a, 2, axis=1) if self._is_gaussian else [a]
        output_weights = [self._weight_region.view_matrix(array) for array in self.arrays.values()]

        def compute_slopes(xp: Math, y: Value, *values: Value) -> tuple[Value, ...]:
            cost, observed = self.base_cost, self._zero_missing(xp, y, y)
            if self._is_gaussian:
                slopes = cost.slope(xp, values[:2], observed)
            elif categorical := self._categorical_cost:
                slopes = [-xp.where((smoothed := categorical.smooth_distribution(xp, y)) > 0, smoothed / values[0], 0)]
            else:
                slopes = [cost.slope(xp, values[0], observed)]
            return tuple(self._scale_terms(xp, slope, y, values[len(parts) :]) for slope in slopes)

        targets = (y if y.shape[1] == self.target_size else y == np.arange(self.target_size)).astype(a.dtype)
        with np.errstate(all="ignore"):
            slopes = evaluate_formula(compute_slopes, targets, *parts, *output_weights)
        return np.hstack([np.broadcast_to(slope, targets.shape) for slope in slopes])

    @cached_property
    def _categorical_cost(self) -> CrossEntropy | None:
        """The cost, if it is -Σ y ln a. Its `value` and `slope` are then not used: they are the binary form."""
        cost = self.base_cost
        return cost if isinstance(cost, CrossEntropy) and isinstance(self._sigma, Softmax) else None

    def _compute_terms(
        self, xp: Math, cost: Cost, parts: Sequence[Value], y: Value, weights: Sequence[Value]
    ) -> Sequence[Value]:
        """Return the terms of C, then δ^L for each of `parts`, which are the column blocks of z."""
        sigma, z, observed = self._sigma, parts[0], self._zero_missing(xp, y, y)
        if self._is_gaussian:
            results = cost.value(xp, parts, observed), *cost.slope(xp, parts, observed)
        elif not (self.is_masked or weights) or is_elementwise(sigma):
            results = compute_output_delta(cost, sigma, xp, z, observed)
        elif categorical := self._categorical_cost:  # It is linear in y, so class weights scale the targets.
            weighted = self._scale_terms(xp, categorical.smooth_distribution(xp, y), y, weights)
            return compute_output_delta(CrossEntropy(), sigma, xp, z, weighted)
        else:  # The activation mixes the outputs, so the scale applies to ∇_a C and not to δ.
            a = sigma.value(xp, z)
            terms, slope = (self._scale_terms(xp, f(xp, a, observed), y, weights) for f in (cost.value, cost.slope))
            return terms, sigma.backward(xp, slope, z, a)
        return [self._scale_terms(xp, result, y, weights) for result in results]

    def _scale_terms(self, xp: Math, terms: Value, y: Value, weights: Sequence[Value]) -> Value:
        return self._zero_missing(xp, terms * weights[0] if weights else terms, y)

    def _zero_missing(self, xp: Math, values: Value, y: Value) -> Value:
        return xp.where(y == MISSING_TARGET, 0, values) if self.is_masked else values

    def _allocate_weights(self, factors: Sequence[Sequence[float]], dtype: np.dtype[Any]) -> Array:
        for weights in factors:
            if len(weights) != self.target_size:
                raise ValueError(
                    f"output_weights has {len(weights)} entries, but the network has {self.target_size} targets."
                )
        array = allocate_aligned_zeros(self._weight_region.end, dtype)
        with np.errstate(over="ignore"):
            array[: self.target_size] = np.prod(factors, axis=0)
        if not np.isfinite(array).all():
            raise ValueError(f"output_weights overflows {dtype}. Scale the weights down, or use dtype='float64'.")
        array.flags.writeable = False
        return array
