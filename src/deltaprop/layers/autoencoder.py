"""Autoencoder architectures and their objectives."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, cast

import numpy as np

from deltaprop.backends.ops import Matrix, Region
from deltaprop.formulas.activations import Activation
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.math import Math, Value
from deltaprop.formulas.sparsity import KL, SparseActivation
from deltaprop.layers.architecture import Architecture, store_costs
from deltaprop.layers.base import Context, Deferred, Gradients
from deltaprop.layers.dense import Dense
from deltaprop.layers.sparse_coding import (
    SKIP_WEIGHTS,
    KLEncoder,
    SparseEncoder,
    UnitNormDecoder,
    compute_squared_error,
)

_AUXK_WEIGHT = 1 / 32


@dataclass(frozen=True)
class Autoencoder(Architecture):
    """An encoder and a decoder, trained to predict the inputs or targets. `sizes` is (width, latents, output width).

    Args:
        dead_after: For a sparse code, the number of consecutive inactive rows after which a latent is dead.
        outlier_length: For a sparse code, a row with a larger norm has its cost scaled by (outlier_length / norm)².
            Targets have the same limit on their root mean square.
        has_targets: Whether this is a transcoder, whose targets are "y", scaled by "target_shift" and "target_factor".
    """

    dead_after: float = field(default=math.inf, kw_only=True)
    outlier_length: float = field(default=math.inf, kw_only=True)
    has_targets: bool = field(default=False, kw_only=True)

    @cached_property
    def encoder(self) -> KLEncoder | SparseEncoder:
        return cast(KLEncoder | SparseEncoder, self.root.layers[0])

    @property
    def sparsity(self) -> KL | SparseActivation:
        return self.encoder.sparsity

    @property
    def skip_connection(self) -> bool:
        return SKIP_WEIGHTS in self.parameters_by_name

    @property
    def latent_row(self) -> Region:
        """The layout of an array with one value per latent."""
        return self.encoder.biases.region

    def replace_sparsity(self, sparsity: KL | SparseActivation) -> Self:
        encoder: Any = self.layers[0]
        return replace(self, layers=(replace(encoder, sparsity=sparsity), *self.layers[1:]))

    def measure_reconstruction(self, context: Context, x: Matrix, y: Matrix) -> tuple[Matrix, Matrix]:
        """Return each row's cost without penalties, and each latent's activity in [0, 1]."""
        outputs, _ = self.root.forward(context, x)
        (costs,) = context.ops.map(lambda xp, a, y: xp.row_sum(self.cost.value(xp, a, y)), outputs, y)
        return costs, context.intermediates["a", self.encoder.index]


class SparseCodeAutoencoder(Autoencoder):
    """C = weight · (½ ‖ŷ - y‖² + penalty + AuxK loss), where the weight is below 1 only for outliers."""

    encoder: SparseEncoder

    @property
    def decoder(self) -> UnitNormDecoder:
        return cast(UnitNormDecoder, self.root.layers[1])

    def backpropagate(
        self, context: Context, x: Matrix, y: Matrix, *sample_weights: Matrix
    ) -> tuple[Deferred, Gradients]:
        """A partial batch returns its activation counts under "rows_since_active", for `SparseEncoder.update_state`."""
        ops, config, encoder, decoder = context.ops, context.config, self.encoder, self.decoder
        assert config is not None
        assert not sample_weights

        weights, scale = self._compute_row_weights(context, x, y)
        context.regularization_scale = [encoder.adapt_penalty_scale(ops, scale)]
        a, saved = encoder.forward(context, x)
        _, scores, _, theta = saved
        widths, targets = encoder.sparsity.resolve_widths(encoder.units), decoder.add_skip_term(ops, x, y, sign=-1)
        decoded = decoder.backpropagate(context, a, targets, weights, widths)
        input_gradient, encoder_gradients = encoder.backward(context, saved, decoded.latent_gradient)
        gradients = {
            decoder.biases: Deferred(ops.column_sums, decoded.delta_sum),
            **encoder_gradients,
            decoder.weights: decoded.weight_gradient,
        }
        if self.skip_connection:
            gradients[decoder.parameters[SKIP_WEIGHTS]] = Deferred(ops.matmul, x.T, decoded.delta_sum)
        if self.dead_after < math.inf:
            for parameter, gradient in self._backpropagate_auxk(context, x, scores, decoded.delta, weights).items():
                gradients[parameter] += gradient
        store_costs(context, decoded.costs)
        activation_counts = Deferred(ops.column_sums, *ops.map(lambda xp, a: a > 0, a))
        if config.is_partial_batch:
            return input_gradient, {encoder.parameters["rows_since_active"]: activation_counts} | gradients
        if config.scheduled:
            context.state_updates.append(lambda: encoder.update_statistics(ops, activation_counts, theta))
        return input_gradient, gradients

    def _compute_row_weights(self, context: Context, x: Matrix, y: Matrix) -> tuple[Matrix, ...]:
        """Return each row's weight, and its product with the regularization scale."""

        def compute_weights(xp: Math, squared_norm: Value, scale: Value = 1) -> tuple[Value, Value]:
            weight = xp.minimum(self.outlier_length**2 / squared_norm, 1)
            return weight, weight * scale

        ops, width_ratio = context.ops, self.sizes[0] / self.sizes[2]
        (squared_norms,) = ops.map(lambda xp, x: xp.row_sum(x * x), x)
        if self.has_targets:
            (target_norms,) = ops.map(lambda xp, y: xp.row_sum(width_ratio * y * y), y)
            (squared_norms,) = ops.map(lambda xp, *norms: xp.maximum(*norms), squared_norms, target_norms)
        return ops.map(compute_weights, squared_norms, *context.regularization_scale)

    def _backpropagate_auxk(
        self, context: Context, x: Matrix, scores: Matrix, delta: Matrix, weights: Matrix
    ) -> Gradients:
        """Each row's top k_aux dead latents fit the residual, which is treated as a constant (Gao et al., 2024)."""
        ops, encoder, k_aux = context.ops, self.encoder, max(self.sizes[2] // 2, 1)

        def find_dead_latents(xp: Math, inactive_rows: Value, offset: Value = 0) -> tuple[Value, Value]:
            dead, floor = inactive_rows >= self.dead_after, encoder.sparsity.auxk_floor + offset
            return xp.where(dead, floor, math.inf), xp.row_sum(xp.where(dead, 1 / k_aux, 0))

        def compute_error(xp: Math, product: Value, delta: Value, weight: Value, ratio: Value) -> tuple[Value, Value]:
            residual = product + delta * (1 / weight)
            return compute_squared_error(xp, residual, weight * _AUXK_WEIGHT * xp.minimum(ratio, 1))

        offsets = encoder.bind_offsets(ops) if context.is_training else ()
        floors, dead_ratio = ops.map(find_dead_latents, encoder.parameters["rows_since_active"].bind(ops), *offsets)
        a, directions = ops.top_k(scores, floors, k_aux), self.decoder.weights.bind(ops)
        if offsets:
            (a,) = ops.map(lambda xp, score, offset: score - offset, a, *offsets)
        auxk_delta, costs = ops.matmul(a, directions, compute_error, delta, weights, dead_ratio)
        (latent_delta,) = ops.matmul(auxk_delta, directions.T, lambda xp, gradient, a: gradient, a)
        context.penalties.append(costs)
        decoder_gradient = Deferred(ops.matmul, a.T, auxk_delta)
        return encoder.compute_gradients(ops, x, latent_delta) | {self.decoder.weights: decoder_gradient}

    def measure_reconstruction(self, context: Context, x: Matrix, y: Matrix) -> tuple[Matrix, Matrix]:
        a, _ = self.encoder.forward(context, x)
        _, costs = self.decoder.compute_error(context.ops, a, self.decoder.add_skip_term(context.ops, x, y, sign=-1))
        return costs, context.ops.map(lambda xp, a: a > 0, a)[0]


def create_autoencoder(
    sizes: Sequence[int],
    activations: Sequence[Activation],
    cost: Cost,
    dtype: np.dtype[Any],
    scales_input: bool,
    *,
    sparsity: KL | SparseActivation,
    outlier_length: float = math.inf,
    has_targets: bool = False,
    skip_connection: bool = False,
) -> Autoencoder:
    """Return the architecture for `sparsity`. `sizes` is (width, latents, output width)."""
    (width, latent_count, output_size), (hidden, output) = sizes, activations
    assert has_targets or (output_size == width and not skip_connection)
    if isinstance(sparsity, KL):
        if has_targets:
            raise ValueError(f"sparsity={sparsity} is invalid for a transcoder: expected any sparsity but KL.")
        layers = KLEncoder(latent_count, hidden, sparsity=sparsity), Dense(width, output)
        return Autoencoder(width, layers, cost, dtype, scales_input, outlier_length=outlier_length)
    sparsity.resolve_widths(latent_count)
    if (sparsity.target_l0 or 0) >= latent_count:
        raise ValueError(f"sparsity={sparsity} requires target_l0 < n_latents, but n_latents={latent_count}.")
    encoder = SparseEncoder(latent_count, hidden, sparsity=sparsity)
    decoder = UnitNormDecoder(output_size, skip_input_size=width if skip_connection else 0)
    return SparseCodeAutoencoder(
        width, (encoder, decoder), cost, dtype, scales_input, outlier_length=outlier_length, has_targets=has_targets
    )
