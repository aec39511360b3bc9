"""The layers of sparse autoencoders and transcoders."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

from deltaprop.backends.ops import Matrix, Ops
from deltaprop.formulas.math import Math, Value
from deltaprop.formulas.sparsity import KL, SparseActivation
from deltaprop.layers.base import Context, Deferred, Gradients, Materialized, SavedState
from deltaprop.layers.dense import Dense
from deltaprop.layers.parameters import Constant, ParameterSpec
from deltaprop.layers.updates import INVERSE_BATCH_WEIGHT, REGULARIZATION_SCALE, STEP_SIZE

MEAN_ACTIVATION = "mean_activation"
"""The array that holds ρ̂ for a batch that is processed in parts."""

FLOOR, CUTOFF = "floor", "cutoff"
"""For such a batch under BatchTopK: the arrays that hold the value that z must exceed, and the largest rejected z."""

SKIP_WEIGHTS = "skip_weights"
"""The parameter of a transcoder's skip connection, (outputs, inputs)."""

OFFSETS = "selection_offsets"
"""The state that balances the latents' firing rates: a term of each latent's score in training, which is at least 0."""

LOG_PENALTY_FACTOR = "log_penalty_factor"
"""The state that adapts the penalty to `target_l0`: the logarithm of a factor on its weight."""

_THRESHOLD_MOMENTUM = 0.95
_OFFSET_GAIN = 0.5  # Relative to √width times the step size, by which a step of the weights changes z.
_THRESHOLD_GAIN = 0.7  # The fraction of L0's error that one step's scaling of the thresholds removes, if z is normal.
_PENALTY_GAIN = 0.2  # One step's change of the penalty's log factor, per relative error of L0.
# The L0 of few rows or few activations is noisy. Either of these counts alone would halve the gains.
_HALF_GAIN_ROWS, _HALF_GAIN_ACTIVATIONS = 16, 150
_MIN_EFFECTIVE_THRESHOLD = 0.1  # Below it, lowering θ activates few more latents.
_MAX_LOG_PENALTY_FACTOR = 10.0  # Bounds the integrator while `target_l0` is out of reach.


@dataclass(frozen=True)
class KLEncoder(Dense):
    """A dense layer with UFLDL's penalty on its mean activation ρ̂. Each sample's cost includes the full penalty."""

    sparsity: KL = field(kw_only=True)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """BP2 with one more term: δ = (wᵀ δ^(l+1) + ∂penalty/∂ρ̂) ⊙ σ'(z)."""
        *dense_saved, penalty_gradient = saved
        gradient = output_gradient.compose(lambda xp, gradient, extra: gradient + extra, penalty_gradient)
        return super().backward(context, tuple(dense_saved), gradient)

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        def compute_penalty(xp: Math, total: Value, scale: Value = 1, inverse_count: Value = 1) -> tuple[Value, Value]:
            terms, gradient = self.sparsity.compute_penalty(xp, total * inverse_count)
            return xp.row_sum(scale * terms), scale * gradient

        ops, scale, (a, saved) = context.ops, context.regularization_scale, super().forward(context, inputs)
        if context.config is None:
            return a, saved
        if context.config.scheduled and not context.config.is_partial_batch:
            penalty, gradient = ops.column_sums(a, compute_penalty, *scale, ops.load_coefficient(INVERSE_BATCH_WEIGHT))
        else:
            penalty, gradient = ops.map(compute_penalty, ops.bind_matrix(MEAN_ACTIVATION, self.biases.region), *scale)
        context.penalties.append(penalty)
        return a, (*saved, gradient)


@dataclass(frozen=True)
class SparseEncoder(Dense):
    """a = z where z exceeds a threshold θ, and 0 elsewhere. Only z is dense; later operations use the active latents.

    A sparsity with a `k` makes latents compete. An untrained latent lowers the error by shrinking its encoder row, so
    it is selected ever less often and never learns. Training therefore ranks the score z + offset, and raises the
    offset of a latent that is active too rarely. The offset does not enter a, so no gradient works against it.

    Args:
        sparsity: Selects the active latents, and defines their penalty.
    """

    sparsity: SparseActivation = field(kw_only=True)

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        sparsity, shape = self.sparsity, (self.units,)
        thresholds = ParameterSpec(shape, Constant(sparsity.initial_threshold), straight_through=True, indexed=False)
        specs = {  # Both weight matrices store one row per latent, so a sparse code reads contiguous rows.
            "weights": super().declare_parameters()["weights"]._replace(transposed_layout=True),
            "biases": ParameterSpec(shape, Constant(sparsity.initial_bias)),
            "thresholds": thresholds._replace(trainable=sparsity.learns_thresholds),
            "rows_since_active": ParameterSpec(shape, trainable=False, indexed=False),
        }
        if sparsity.k:
            specs[OFFSETS] = ParameterSpec(shape, trainable=False, indexed=False)
        if sparsity.target_l0:
            specs[LOG_PENALTY_FACTOR] = ParameterSpec((1,), trainable=False, indexed=False)
        return specs

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        """In training, `context.regularization_scale` is required. In inference each row is encoded independently."""

        def activate(xp: Math, score: Value, theta: Value, scale: Value, offset: Value = 0) -> tuple[Value, Value]:
            a = xp.where(score > theta, score - offset, 0)
            return a, xp.row_sum(scale * self.sparsity.compute_penalty(xp, a))

        ops, offsets = context.ops, self.bind_offsets(context.ops) if context.is_training else ()
        dense_scores = self.compute_scores(ops, inputs, *offsets)
        if context.config is None:
            (floors,) = ops.map(lambda xp, theta: xp.maximum(theta, 0), self.parameters["thresholds"].bind(ops))
            return ops.top_k(dense_scores, floors, self.max_active_count), ()
        scores, theta = self._select_candidates(ops, dense_scores, context.config.is_partial_batch, *offsets)
        a, penalties = ops.map(activate, scores, theta, *context.regularization_scale, *offsets)
        context.penalties.append(penalties)
        return a, (inputs, dense_scores, scores, theta)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        ops, (x, _, scores, theta), scale = context.ops, saved, context.regularization_scale
        delta, theta_terms = output_gradient.evaluate(self.sparsity.backward, scores, theta, *scale)
        gradients = self.compute_gradients(ops, x, delta)
        if self.sparsity.learns_thresholds:
            gradients[self.parameters["thresholds"]] = Deferred(ops.column_sums, theta_terms)
        return Deferred(ops.matmul, delta, self.weights.bind(ops)), gradients

    def compute_gradients(self, ops: Ops, x: Matrix, delta: Matrix) -> Gradients:
        """BP3 and BP4, for the transposed layout."""
        return {self.biases: Deferred(ops.column_sums, delta), self.weights: Deferred(ops.matmul, delta.T, x)}

    def bind_offsets(self, ops: Ops) -> tuple[Matrix, ...]:
        """Return the selection offsets as one optional operand."""
        return (self.parameters[OFFSETS].bind(ops),) if OFFSETS in self.parameters else ()

    def compute_scores(self, ops: Ops, x: Matrix, *offsets: Matrix) -> Matrix:
        """Return z plus the offsets."""
        (biases,) = (
            ops.map(lambda xp, b, o: b + o, self.biases.bind(ops), *offsets) if offsets else [self.biases.bind(ops)]
        )
        return ops.matmul(x, self.weights.bind(ops).T, lambda xp, product, b: product + b, biases)[0]

    @property
    def max_active_count(self) -> int:
        """The most latents that can be active in one row in inference."""
        return self.units if self.sparsity.is_batch_level else self.sparsity.k or self.units

    def adapt_penalty_scale(self, ops: Ops, scale: Matrix) -> Matrix:
        """Return `scale` times the factor that `target_l0` has adapted."""
        if not self.sparsity.target_l0:
            return scale
        log_factor = self.parameters[LOG_PENALTY_FACTOR].bind(ops)
        return ops.map(lambda xp, scale, log_factor: scale * xp.exp(log_factor), scale, log_factor)[0]

    def update_state(self, ops: Ops, sums: Gradients) -> None:
        cutoff = ops.bind_matrix(CUTOFF, self.biases.region) if self.sparsity.is_batch_level else None
        self.update_statistics(ops, sums[self.parameters["rows_since_active"]], cutoff)

    def update_statistics(self, ops: Ops, activation_counts: Deferred, batch_threshold: Matrix | None) -> None:
        """Update each latent's count of inactive rows, its offset, and the thresholds of BatchTopK or `target_l0`."""

        def count_inactive_rows(xp: Math, total: Value, count: Value, inverse_batch_size: Value) -> Value:
            return xp.where(total > 0, 0, count + 1 / inverse_batch_size)

        def update_average(xp: Math, mean: Value, cutoff: Value, offset: Value) -> Value:
            value = xp.maximum(cutoff - offset, 0)  # What z had to exceed.
            return xp.where(mean > 0, _THRESHOLD_MOMENTUM * mean + (1 - _THRESHOLD_MOMENTUM) * value, value)

        counts, thresholds = self.parameters["rows_since_active"].bind(ops), self.parameters["thresholds"].bind(ops)
        activation_counts.evaluate(
            count_inactive_rows, counts, ops.load_coefficient(INVERSE_BATCH_WEIGHT), out=[counts]
        )
        if self.sparsity.is_batch_level:
            assert batch_threshold is not None
            ops.map(update_average, thresholds, batch_threshold, *self.bind_offsets(ops), out=[thresholds])
        if self.sparsity.k:
            self._balance_load(ops, activation_counts, self.sparsity.k / self.units)
        if self.sparsity.target_l0:
            self._steer_l0(ops, activation_counts, self.sparsity.target_l0)

    def _balance_load(self, ops: Ops, activation_counts: Deferred, mean_rate: float) -> None:
        """Integrate each latent's shortfall from a minimum firing rate: REGULARIZATION_SCALE times `mean_rate`."""

        def update_offset(
            xp: Math, count: Value, offset: Value, fraction: Value, step_size: Value, inverse_batch_size: Value
        ) -> Value:
            # Relative to the mean count, or to 1, so that one activation in a small batch is not a large step.
            mean_count = mean_rate / inverse_batch_size
            shortfall = (fraction * mean_count - count) / xp.maximum(mean_count, 1)
            return xp.maximum(offset + gain * step_size * shortfall, 0)

        gain, offsets = _OFFSET_GAIN * math.sqrt(self.input_size), self.bind_offsets(ops)
        coefficients = map(ops.load_coefficient, (REGULARIZATION_SCALE, STEP_SIZE, INVERSE_BATCH_WEIGHT))
        activation_counts.evaluate(update_offset, *offsets, *coefficients, out=offsets)

    def _steer_l0(self, ops: Ops, activation_counts: Deferred, target: float) -> None:
        """A PI controller. The penalty's factor is the integral term, which removes the steady-state error.

        It acts through the optimizer, with a lag that alone would make L0 oscillate. Scaling the thresholds acts at
        once and at any learning rate, which damps the loop. If θ nears 0 and L0 is still too low, the bias rises.
        """

        def compute_error(xp: Math, total: Value, inverse_batch_size: Value) -> Value:
            noise = (_HALF_GAIN_ROWS + _HALF_GAIN_ACTIVATIONS / target) * inverse_batch_size
            return xp.minimum(total * inverse_batch_size / target - 1, 1) / (1 + noise)

        def update_factor(xp: Math, log_factor: Value, error: Value) -> Value:
            return xp.minimum(xp.maximum(log_factor + _PENALTY_GAIN * error, -limit), limit)

        def raise_bias(xp: Math, b: Value, theta: Value, error: Value, step_size: Value) -> Value:
            increment = 2 * math.sqrt(self.input_size) * step_size * xp.maximum(-error, 0)
            return b + xp.where(theta < _MIN_EFFECTIVE_THRESHOLD, increment, 0)

        rate, normal = target / self.units, NormalDist()
        quantile = normal.inv_cdf(1 - rate)
        gain = _THRESHOLD_GAIN / max(quantile * normal.pdf(quantile) / rate, 1)  # The divisor is -d log L0 / d log θ.
        biases, thresholds, log_factor = (
            self.parameters[name].bind(ops) for name in ("biases", "thresholds", LOG_PENALTY_FACTOR)
        )
        limit, (total,) = _MAX_LOG_PENALTY_FACTOR, activation_counts.evaluate(lambda xp, counts: xp.row_sum(counts))
        (error,) = ops.map(compute_error, total, ops.load_coefficient(INVERSE_BATCH_WEIGHT))
        ops.map(update_factor, log_factor, error, out=[log_factor])
        ops.map(lambda xp, theta, error: theta * xp.exp(gain * error), thresholds, error, out=[thresholds])
        ops.map(raise_bias, biases, thresholds, error, ops.load_coefficient(STEP_SIZE), out=[biases])

    def bind_floors(self, ops: Ops, *offsets: Matrix) -> Matrix:
        """Return what a score must exceed to exceed FLOOR, and to have a positive z."""
        return ops.map(
            lambda xp, floor, offset=0: xp.maximum(floor, offset), ops.bind_matrix(FLOOR, self.biases.region), *offsets
        )[0]

    def _select_candidates(
        self, ops: Ops, scores: Matrix, is_partial_batch: bool, *offsets: Matrix
    ) -> tuple[Matrix, Matrix]:
        """Return the scores that can have a gradient, and their thresholds."""

        def compute_floors(xp: Math, theta: Value, offset: Value = 0) -> tuple[Value, Value]:
            return xp.maximum(sparsity.compute_gradient_floor(xp, theta), 0) + offset, xp.maximum(theta, 0) + offset

        sparsity, thresholds = self.sparsity, self.parameters["thresholds"].bind(ops)
        if not sparsity.is_batch_level:
            floors, theta = ops.map(compute_floors, thresholds, *offsets)
            return ops.top_k(scores, floors, self.max_active_count), theta
        if is_partial_batch:
            floors = self.bind_floors(ops, *offsets)
            return ops.top_k(scores, floors, self.units), floors
        assert sparsity.k
        # The cutoff of a subset is a lower bound on the batch's, so each row's top 2k give a floor that few exceed.
        (floors,) = ops.map(lambda xp, theta, offset=0: 0 * theta + offset, thresholds, *offsets)
        for count in (2 * sparsity.k, self.units):
            candidates = ops.top_k(scores, floors, count)
            (floors,) = ops.map(
                lambda xp, old, new: xp.maximum(old, new), floors, ops.batch_top_k_threshold(candidates, sparsity.k)
            )
        return candidates, floors


class DecoderPass(NamedTuple):
    """The results of `UnitNormDecoder.backpropagate`. The costs of shorter prefixes are in `Context.penalties`."""

    costs: Matrix  # Of the whole code.
    delta: Matrix  # Of the whole code: weight · (ŷ - y).
    delta_sum: Matrix  # Over all prefixes.
    latent_gradient: Deferred
    weight_gradient: Deferred


@dataclass(frozen=True)
class UnitNormDecoder(Dense):
    """A linear layer in which each latent's direction has unit norm.

    Args:
        skip_input_size: If not 0, the layer also has the weights of a linear skip connection from this many inputs.
    """

    skip_input_size: int = field(default=0, kw_only=True)

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        specs = super().declare_parameters()
        specs["weights"] = specs["weights"]._replace(unit_norm_rows=True)
        if self.skip_input_size:
            specs[SKIP_WEIGHTS] = ParameterSpec((self.units, self.skip_input_size), decay=True, indexed=False)
        return specs

    def add_skip_term(self, ops: Ops, x: Matrix, y: Matrix, sign: int = 1) -> Matrix:
        """Return y + sign · x w_skip, or y if there is no skip connection."""
        if not self.skip_input_size:
            return y
        return ops.matmul(x, self.parameters[SKIP_WEIGHTS].bind(ops), lambda xp, skip, y: y + sign * skip, y)[0]

    def backpropagate(
        self, context: Context, a: Matrix, y: Matrix, row_weights: Matrix, widths: Sequence[int]
    ) -> DecoderPass:
        """Run both passes for the sum, over `widths`, of the squared error of that many leading latents."""
        ops, directions = context.ops, self.weights.bind(context.ops)
        delta, costs = self.compute_error(ops, a, y, row_weights)
        delta_sum = Materialized(ops, delta)
        latent_gradient, weight_gradient = Deferred(ops.matmul, delta, directions.T), Deferred(ops.matmul, a.T, delta)
        for width in widths[:-1]:

            def keep_prefix(xp: Math, value: Value, index: Value, *pattern: Value, width: int = width) -> Value:
                return xp.where(index < width, value, 0)

            indices = ops.column_indices(self.input_size)
            (prefix,) = ops.map(keep_prefix, a, indices)
            prefix_delta, prefix_costs = self.compute_error(ops, prefix, y, row_weights)
            context.penalties.append(prefix_costs)
            delta_sum = Materialized(ops, (delta_sum + Materialized(ops, prefix_delta)).materialize())
            latent_gradient += Deferred(ops.matmul, prefix_delta, directions.T).compose(keep_prefix, indices, a)
            weight_gradient += Deferred(ops.matmul, prefix.T, prefix_delta)
        return DecoderPass(costs, delta, delta_sum.materialize(), latent_gradient, weight_gradient)

    def compute_error(self, ops: Ops, a: Matrix, y: Matrix, *row_weights: Matrix) -> tuple[Matrix, ...]:
        """The forward pass fused with BP1: return δ = weight · (ŷ - y) and each row's cost, without storing ŷ."""

        def compute(xp: Math, product: Value, b: Value, y: Value, *weight: Value) -> tuple[Value, Value]:
            return compute_squared_error(xp, product + b - y, *weight)

        return ops.matmul(a, self.weights.bind(ops), compute, self.biases.bind(ops), y, *row_weights)


def compute_squared_error(xp: Math, residual: Value, weight: Value = 1) -> tuple[Value, Value]:
    """Return the gradient and the value of ½ weight ‖residual‖²."""
    return weight * residual, xp.row_sum(0.5 * weight * residual * residual)
