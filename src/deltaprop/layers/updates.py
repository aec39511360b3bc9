"""Consume a batch's gradients: apply the optimizer, or accumulate them."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

from deltaprop.backends.ops import Matrix, Ops
from deltaprop.formulas.math import Formula, Math, Value
from deltaprop.formulas.optimizers import Optimizer
from deltaprop.layers.base import Deferred, Gradients, Materialized
from deltaprop.layers.parameters import Parameter, ParameterSpec

GRADIENT = "gradient"
"""The packed array in which gradients accumulate over several steps."""

STEP_SIZE, INVERSE_BATCH_WEIGHT, WEIGHT_DECAY, DECOUPLED_DECAY, REGULARIZATION_SCALE, ZERO = COEFFICIENTS = range(6)
"""The columns of a training step's coefficients.

INVERSE_BATCH_WEIGHT is 1 / the sum of the batch's sample weights. DECOUPLED_DECAY is the fraction by which each weight
shrinks. REGULARIZATION_SCALE multiplies the dropout probability, the sparsity penalty, and the minimum firing rate of
a top-k code.
"""

# Replaces the zeros of a table row in GRADIENT that the batch read, so that its moments advance as in a fused step.
_ROW_MARKER = 2.0**-100


class RowSparseSpec(ParameterSpec):
    """Declares a table. A step updates, decays and clips only the rows that its batch read."""

    __slots__ = ()


class RowSparseGradient(Deferred):
    """The gradient of a table, as a batch: row i of the deferred matrix belongs to table row `indices[i]`.

    Args:
        ops: The back end's operations.
        sum_rows: Returns the result of `Ops.sum_duplicate_rows`. It is called on first use.
        is_partial_batch: Whether the gradient is accumulated for a later update.
    """

    def __init__(self, ops: Ops, sum_rows: Callable[[], tuple[Matrix, Matrix]], is_partial_batch: bool = False) -> None:
        self._sum_rows = get_rows = cache(sum_rows)
        self.is_partial_batch = is_partial_batch
        super().__init__(lambda formula, *operands, out: ops.map(formula, get_rows()[1], *operands, out=out))

    @property
    def indices(self) -> Matrix:
        return self._sum_rows()[0]


class ParameterGroup(NamedTuple):
    """Optimizer settings for the parameter named `parameter`."""

    parameter: str
    rate_factor: float = 1.0  # Multiplies the learning rate.
    lasso: float = 0.0  # Adds lasso · Σ|w| to the objective, but not to the reported cost.


class UpdateConfig(NamedTuple):
    optimizer: Optimizer
    clip_norm: float | None = None
    parameter_groups: tuple[ParameterGroup, ...] = ()


def list_moment_names(count: int) -> list[str]:
    return [f"moment.{index}" for index in range(count)]


def compute_mean_gradient(total: Value, w: Value, inverse_batch_weight: Value, decay: Value) -> Value:
    """Return ∂J/∂w, given the sum of the samples' gradients."""
    return total * inverse_batch_weight + decay * w


def accumulate_gradients(ops: Ops, gradients: Gradients) -> None:
    for parameter, gradient in gradients.items():
        marks_rows = isinstance(gradient, RowSparseGradient) and gradient.is_partial_batch
        add = _add_and_mark if marks_rows else lambda xp, block, total: total + block
        _update_inplace(ops, gradient, add, (), [parameter.bind(ops, GRADIENT)])


def apply_gradients(ops: Ops, gradients: Gradients, config: UpdateConfig) -> None:
    """Without clipping, the update is the epilogue of each gradient's operation, so no gradient is stored."""

    def bind_coefficients(parameter: Parameter, scale: int, decay: int) -> tuple[Matrix, Matrix]:
        return ops.load_coefficient(scale), ops.load_coefficient(decay if parameter.spec.decay else ZERO)

    def update(parameter: Parameter, gradient: Deferred, *operands: Matrix) -> None:
        state = [parameter.bind(ops, name) for name in ("", *list_moment_names(config.optimizer.n_moments))]
        formula = _update_marked_rows if _has_marked_rows(parameter, gradient) else _update_parameter
        operands = *operands, *bind_coefficients(parameter, STEP_SIZE, DECOUPLED_DECAY)
        _update_inplace(ops, gradient, partial(formula, config, parameter), operands, state)

    for_mean = partial(bind_coefficients, scale=INVERSE_BATCH_WEIGHT, decay=WEIGHT_DECAY)
    if config.clip_norm is None:
        for p, gradient in gradients.items():
            update(p, gradient, *for_mean(p))
        return
    means = {p: _materialize_mean(ops, p, gradient, *for_mean(p)) for p, gradient in gradients.items()}
    squared_norm = ops.squared_norm([_reduce_to_fixed_size(ops, mean) for mean in means.values()])
    (factor,) = ops.map(lambda xp, squared: xp.minimum(config.clip_norm / xp.sqrt(squared), 1), squared_norm)
    for p, mean in means.items():
        update(p, mean, factor, ops.load_coefficient(ZERO))


def _update_inplace(
    ops: Ops, gradient: Deferred, formula: Formula, operands: Sequence[Matrix], targets: Sequence[Matrix]
) -> None:
    """Set `targets` to formula(xp, gradient, *operands, *targets), in the rows that `gradient` has."""
    if not isinstance(gradient, RowSparseGradient):
        gradient.evaluate(formula, *operands, *targets, out=targets)
        return
    rows = [ops.take_rows(target, gradient.indices) for target in targets]
    for target, values in zip(targets, gradient.evaluate(formula, *operands, *rows, out=rows), strict=True):
        ops.put_rows(target, gradient.indices, values)


def _materialize_mean(ops: Ops, parameter: Parameter, gradient: Deferred, *coefficients: Matrix) -> Deferred:
    """Return ∂J/∂w, in the rows that `gradient` has."""

    def compute_mean(xp: Math, total: Value, *values: Value) -> Value:
        mean = compute_mean_gradient(total, *values)
        return xp.where(_is_marked(xp, total), _mark(xp, mean), 0) if _has_marked_rows(parameter, gradient) else mean

    if not isinstance(gradient, RowSparseGradient):
        return Materialized(ops, *gradient.evaluate(compute_mean, parameter.bind(ops), *coefficients))
    (mean,) = gradient.evaluate(compute_mean, ops.take_rows(parameter.bind(ops), gradient.indices), *coefficients)
    return RowSparseGradient(ops, lambda: (gradient.indices, mean))


def _reduce_to_fixed_size(ops: Ops, gradient: Deferred) -> Matrix:
    """Return a matrix with the norm of `gradient` that is not a batch, which `Ops.squared_norm` does not accept."""
    if not isinstance(gradient, RowSparseGradient):
        return gradient.materialize()
    (squares,) = gradient.evaluate(lambda xp, g: g * g)
    return ops.column_sums(squares, lambda xp, total: xp.sqrt(total))[0]


def _has_marked_rows(parameter: Parameter, gradient: Deferred) -> bool:
    """Return whether `gradient` is a table's sum in GRADIENT, in which the rows that the batch read are nonzero."""
    return isinstance(parameter.spec, RowSparseSpec) and not isinstance(gradient, RowSparseGradient)


def _mark(xp: Math, gradient: Value) -> Value:
    return xp.where(gradient == 0, _ROW_MARKER, gradient)


def _is_marked(xp: Math, gradient: Value) -> Value:
    return xp.row_max(xp.abs(gradient)) != 0


def _add_and_mark(xp: Math, block: Value, total: Value) -> Value:
    return _mark(xp, total + block)


def _update_marked_rows(
    config: UpdateConfig, parameter: Parameter, xp: Math, total: Value, *values: Value
) -> tuple[Value, ...]:
    results, is_marked = _update_parameter(config, parameter, xp, total, *values), _is_marked(xp, total)
    return tuple(xp.where(is_marked, new, old) for new, old in zip(results, values[-len(results) :], strict=True))


def _update_parameter(
    config: UpdateConfig, parameter: Parameter, xp: Math,
    total: Value, scale: Value, decay: Value, step_size: Value, decoupled_decay: Value, w: Value, *moments: Value,
) -> tuple[Value, ...]:  # fmt: skip
    gradient = compute_mean_gradient(total, w, scale, decay)
    for name, rate_factor, lasso in config.parameter_groups:
        if name == parameter.name:
            step_size, gradient = step_size * rate_factor, gradient + lasso * xp.sign(w) if lasso else gradient
    if not parameter.spec.unit_norm_rows:
        return config.optimizer.update(xp, step_size, gradient, w - decoupled_decay * w, *moments)
    # Project the gradient onto the unit sphere's tangent space, and renormalize after the update.
    w, *new_moments = config.optimizer.update(xp, step_size, gradient - xp.row_sum(gradient * w) * w, w, *moments)
    return w * (1 / xp.sqrt(xp.row_sum(w * w))), *new_moments
