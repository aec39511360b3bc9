"""Normalization layers, with PyTorch's conventions. Each computes y = γ ⊙ x̂ + β from its own x̂.

In the backward passes, h = ∂C/∂x̂ = ∂C/∂y ⊙ γ.
"""

from dataclasses import dataclass
from functools import partial

from deltaprop.backends.ops import Matrix, Ops
from deltaprop.formulas.math import Formula, Math, Value
from deltaprop.layers.base import Context, Deferred, Gradients, Materialized, SavedState, validate_flags
from deltaprop.layers.fusion import Epilogue, FusedLayer, FusedResult, Stage, run_operation
from deltaprop.layers.parameters import Constant, ParameterSpec
from deltaprop.validation import validate_field

_RUNNING_STATISTICS = "running_means", "running_variances"


class Normalization(FusedLayer):
    """The affine part of a normalization layer. γ is "gains" and β is "shifts", and either may be absent."""

    def _declare_affine_parameters(self, has_gains: bool, has_shifts: bool) -> dict[str, ParameterSpec]:
        values = {"gains": 1.0, "shifts": 0.0} if has_shifts else {"gains": 1.0}
        return {name: ParameterSpec((self.input_size,), Constant(v)) for name, v in values.items() if has_gains}

    def _bind_parameters(self, ops: Ops, *names: str) -> tuple[Matrix, ...]:
        return tuple(self.parameters[name].bind(ops) for name in names if name in self.parameters)

    def _apply_affine(self, ops: Ops, normalize: Formula, operands: list[Matrix], epilogue: Epilogue) -> list[Matrix]:
        """Return the results of `normalize`, of which the last is x̂, then y, then the results of `epilogue`."""

        def transform(xp: Math, normalized: Value, gain: Value = 1, shift: Value = 0) -> Value:
            return gain * normalized + shift

        affine = Stage(transform, self._bind_parameters(ops, "gains", "shifts"))
        return list(run_operation(ops.map, normalize, operands, (affine, *epilogue)))

    def _differentiate_affine(
        self, ops: Ops, output_gradient: Deferred, normalized: Matrix
    ) -> tuple[Matrix, Matrix, Gradients]:
        """Return ∂C/∂y, ∂C/∂y ⊙ x̂, and their sums over the rows, which are ∂C/∂β and ∂C/∂γ."""
        gradient, product = output_gradient.evaluate(lambda xp, g, normalized: (g, g * normalized), normalized)
        terms = {"gains": product, "shifts": gradient}
        sums = {p: Deferred(ops.column_sums, terms[name]) for name, p in self.parameters.items() if name in terms}
        return gradient, product, sums


@dataclass(frozen=True)
class LayerNorm(Normalization):
    """x̂ = (x - mean(x)) / s, where s = √(variance(x) + eps), over the columns of each row (Ba et al., 2016).

    Args:
        eps: Added to the variance.
        affine: Whether to learn γ and β.
        bias: False to learn γ only.
    """

    eps: float = 1e-5
    affine: bool = True
    bias: bool = True

    def __post_init__(self) -> None:
        validate_field(self, "eps", below=1, zero_allowed=False)
        validate_flags(self, "affine", "bias")

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        return self._declare_affine_parameters(self.affine, self.bias)

    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        ops, inverse_size = context.ops, 1 / self.input_size

        def normalize(xp: Math, x: Value) -> tuple[Value, Value]:
            centered = x - xp.row_sum(x) * inverse_size
            variance = xp.row_sum(centered * centered * inverse_size)
            return variance, centered * _invert_std(self.eps, xp, variance)

        variance, normalized, *results = self._apply_affine(ops, normalize, [inputs], epilogue)
        return results, (normalized, variance)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂x = (h - mean(h) - x̂ · mean(h ⊙ x̂)) / s."""
        ops, inverse_size, (normalized, variance) = context.ops, 1 / self.input_size, saved

        def differentiate(xp: Math, g: Value, normalized: Value, inverse_std: Value, gain: Value = 1) -> Value:
            h = g * gain
            mean, mean_product = xp.row_sum(h) * inverse_size, xp.row_sum(h * normalized) * inverse_size
            return (h - mean - normalized * mean_product) * inverse_std

        gradient, _, gradients = self._differentiate_affine(ops, output_gradient, normalized)
        (inverse_std,) = ops.map(partial(_invert_std, self.eps), variance)
        operands = normalized, inverse_std, *self._bind_parameters(ops, "gains")
        return Materialized(ops, gradient).compose(differentiate, *operands), gradients


@dataclass(frozen=True)
class RMSNorm(Normalization):
    """x̂ = x / s, where s = √(mean(x²) + eps), over the columns of each row (Zhang and Sennrich, 2019). It has no β.

    Args:
        eps: Added to the mean square.
        affine: Whether to learn γ.
    """

    eps: float = 1e-6
    affine: bool = True

    def __post_init__(self) -> None:
        validate_field(self, "eps", below=1, zero_allowed=False)
        validate_flags(self, "affine")

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        return self._declare_affine_parameters(self.affine, has_shifts=False)

    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        def normalize(xp: Math, x: Value) -> tuple[Value, Value]:
            mean_square = xp.row_sum(x * x * (1 / self.input_size))
            return mean_square, x * _invert_std(self.eps, xp, mean_square)

        mean_square, normalized, *results = self._apply_affine(context.ops, normalize, [inputs], epilogue)
        return results, (normalized, mean_square)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂x = (h - x̂ · mean(h ⊙ x̂)) / s."""
        ops, (normalized, mean_square) = context.ops, saved

        def differentiate(xp: Math, g: Value, normalized: Value, inverse_std: Value, gain: Value = 1) -> Value:
            h = g * gain
            return (h - normalized * (xp.row_sum(h * normalized) * (1 / self.input_size))) * inverse_std

        gradient, _, gradients = self._differentiate_affine(ops, output_gradient, normalized)
        (inverse_std,) = ops.map(partial(_invert_std, self.eps), mean_square)
        operands = normalized, inverse_std, *self._bind_parameters(ops, "gains")
        return Materialized(ops, gradient).compose(differentiate, *operands), gradients


@dataclass(frozen=True)
class BatchNorm(Normalization):
    """x̂ = (x - μ) / s, where s = √(σ² + eps), in each column (Ioffe and Szegedy, 2015).

    In `fit`, μ and σ² are the mean and the biased variance of the whole batch. Elsewhere, in a batch of one row, and if
    they are frozen, they are "running_means" and "running_variances": moving averages of μ and the unbiased variance.

    Args:
        eps: Added to the variance.
        momentum: The weight of each batch in the moving averages, from 0 to 1.
        affine: Whether to learn γ and β.
    """

    eps: float = 1e-5
    momentum: float = 0.1
    affine: bool = True

    def __post_init__(self) -> None:
        validate_field(self, "eps", below=1, zero_allowed=False)
        validate_field(self, "momentum")
        if self.momentum > 1:
            raise ValueError(f"momentum must be a number from 0 to 1, not {self.momentum!r}.")
        validate_flags(self, "affine")

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        return self._declare_affine_parameters(self.affine, has_shifts=True) | {
            name: ParameterSpec((self.input_size,), Constant(value), trainable=False)
            for name, value in zip(_RUNNING_STATISTICS, (0.0, 1.0), strict=True)
        }

    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        ops, uses_batch = context.ops, self._uses_batch_statistics(context)
        running = self._bind_parameters(ops, *_RUNNING_STATISTICS)
        mean, variance = self._compute_batch_statistics(context, inputs, *running) if uses_batch else running
        (inverse_std,) = ops.map(partial(_invert_std, self.eps), variance)
        normalized, *results = self._apply_affine(
            ops, lambda xp, x, mean, inverse_std: ((x - mean) * inverse_std,), [inputs, mean, inverse_std], epilogue
        )
        return results, (normalized, inverse_std) if uses_batch else (normalized,)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂x = (h - mean(h) - x̂ ⊙ mean(h ⊙ x̂)) / s, with means over the batch. If μ and s are constant, h / s."""
        ops, normalized, gains = context.ops, saved[0], self._bind_parameters(context.ops, "gains")
        gradient, product, gradients = self._differentiate_affine(ops, output_gradient, normalized)
        input_gradient: Deferred = Materialized(ops, gradient)
        if self._uses_batch_statistics(context):
            inverse_std, sums = saved[1], context.sum_batch(self, gradient, product)
            means = [total.evaluate(_divide_by_row_count, context.row_count)[0] for total in sums]
            input_gradient = input_gradient.compose(
                lambda xp, g, normalized, mean, mean_product: g - mean - normalized * mean_product, normalized, *means
            )
        else:
            (inverse_std,) = ops.map(partial(_invert_std, self.eps), self.parameters["running_variances"].bind(ops))
        return input_gradient.compose(lambda xp, g, s, gain=1: g * s * gain, inverse_std, *gains), gradients

    def _uses_batch_statistics(self, context: Context) -> bool:
        return context.is_training and not any(self.parameters[name].is_frozen for name in _RUNNING_STATISTICS)

    def _compute_batch_statistics(
        self, context: Context, x: Matrix, running_mean: Matrix, running_variance: Matrix
    ) -> tuple[Matrix, Matrix]:
        """Return μ and σ², and schedule the update of their moving averages. Two passes avoid cancellation."""
        ops, count = context.ops, context.row_count
        (total,) = context.sum_batch(self, x)
        (mean,) = total.evaluate(_divide_by_row_count, count, running_mean)
        (total,) = context.sum_batch(self, *ops.map(lambda xp, x, mean: (x - mean) ** 2, x, mean))
        (variance,) = total.evaluate(_divide_by_row_count, count, running_variance)

        def update_averages(xp: Math, n: Value, mean: Value, variance: Value, *averages: Value) -> tuple[Value, ...]:
            if context.config and context.config.is_full_batch:  # Predictions then match the minimized objective.
                return mean, variance
            unbiased = variance * (n / xp.maximum(n - 1, 1))
            return tuple(old + self.momentum * (new - old) for old, new in zip(averages, (mean, unbiased), strict=True))

        averages = running_mean, running_variance
        context.state_updates.append(lambda: ops.map(update_averages, count, mean, variance, *averages, out=averages))
        return mean, variance


def _invert_std(eps: float, xp: Math, variance: Value) -> Value:
    return 1 / xp.sqrt(variance + eps)


def _divide_by_row_count(xp: Math, total: Value, row_count: Value, single_row_value: Value = 0) -> Value:
    return xp.where(row_count > 1, total / row_count, single_row_value)
