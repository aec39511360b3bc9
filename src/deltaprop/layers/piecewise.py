"""A learned piecewise-linear function of each column."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from deltaprop.backends.ops import Array, Matrix, Ops
from deltaprop.formulas.math import Formula, Math, Value
from deltaprop.layers.base import Context, Deferred, Gradients, Layer, SavedState
from deltaprop.layers.columns import replace_columns, select_columns, validate_columns, validate_input_size
from deltaprop.layers.parameters import Normal, ParameterAllocator, ParameterSpec
from deltaprop.validation import validate_integer


@dataclass(frozen=True)
class PiecewiseLinear(Layer):
    """Replace each column by y = Σ_b w_b · ramp_b(u), where u = (x - low) / (high - low).

    With B bins, ramp_b(u) = clip(B·u - b, 0, 1), shifted to have a mean of 0 on [0, 1]. So y is continuous, changes by
    w_b across bin b, and is constant outside [low, high].

    Args:
        bin_count: B, the number of equal-width bins.
        low: The left edge of the first bin, for all `columns` or for each. The default suits standardized data.
        high: The right edge of the last bin.
        columns: The columns to transform, by default all. The others are copied.

    Raises:
        ValueError: If `bin_count` or `columns` is invalid, or `low` is not below `high`.

    >>> PiecewiseLinear(16, low=0, high=[120, 250], columns=[1, 3]).high
    (120.0, 250.0)
    """

    bin_count: int = 24
    low: float | Sequence[float] = -3.0
    high: float | Sequence[float] = 3.0
    columns: Sequence[int] | None = None

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        ops, weights = context.ops, self.parameters["bin_weights"].bind(context.ops)
        if self._is_single_operation:
            return ops.piecewise_linear(inputs, weights), (inputs,)
        lows, widths = (self.parameters[name].bind(ops) for name in ("lows", "widths"))
        (u,) = ops.map(lambda xp, x, low, width: (x - low) / width, self._select_columns(ops, inputs), lows, widths)
        return self._replace_columns(ops, inputs, ops.piecewise_linear(u, weights)), (u,)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂w_b = Σ ramp_b(u) ⊙ ∂C/∂y. ∂C/∂x = ∂C/∂y ⊙ B w_b / (high - low) in bin b, and 0 outside the bins."""
        ops, (u,), gradient, weights = context.ops, saved, output_gradient.materialize(), self.parameters["bin_weights"]
        column_count, bin_count = weights.spec.shape

        def sum_bins(formula: Formula, *operands: Matrix, out: Sequence[Matrix]) -> tuple[Matrix, ...]:
            selected = gradient if self._is_single_operation else self._select_columns(ops, gradient)
            sums = ops.piecewise_linear_backward(u, selected, bin_count, column_count)
            return ops.map(formula, sums, *operands, out=out)

        def differentiate(xp: Math, g: Value, u: Value, left: Value, right: Value, width: Value = 1) -> Value:
            return xp.where((u >= 0) & (u < 1), g * float(bin_count) * (right - left) / width, 0)

        def multiply_slopes(formula: Formula, *operands: Matrix, out: Sequence[Matrix]) -> tuple[Matrix, ...]:
            positions = select_columns(ops, u, range(column_count))
            # w_b is the difference between the function's values at the edges of bin b.
            heights = [ops.piecewise_linear(e, weights.bind(ops)) for e in ops.map(self._find_bin_edges, positions)]
            widths = [] if self._is_single_operation else [self.parameters["widths"].bind(ops)]
            (products,) = ops.map(differentiate, self._select_columns(ops, gradient), positions, *heights, *widths)
            return ops.map(formula, self._replace_columns(ops, gradient, products), *operands, out=out)

        return Deferred(multiply_slopes), {weights: Deferred(sum_bins)}

    def __post_init__(self) -> None:
        vars(self).update(
            bin_count=validate_integer("bin_count", self.bin_count, 1),
            low=_validate_bound("low", self.low),
            high=_validate_bound("high", self.high),
            columns=None if self.columns is None else validate_columns(self.columns),
        )
        lengths = {len(values) for values in (self.low, self.high, self.columns) if isinstance(values, tuple)}
        if len(lengths) > 1 or not np.less(self.low, self.high).all():
            raise ValueError(
                f"low={self.low} and high={self.high} are invalid: expected low < high, each a number or a sequence "
                "with a number for each column."
            )

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layer = super().build(input_size, allocator)
        validate_input_size(layer, self.columns or [0])
        if not self.columns and np.subtract(self.high, self.low).shape not in ((), (input_size,)):
            raise ValueError(
                f"{layer.qualified_name} has low={self.low} and high={self.high}, but {input_size} inputs."
            )
        return layer

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        column_count, initializer = len(self.columns or range(self.input_size)), Normal(self.bin_count**-0.5)
        specs = {"bin_weights": ParameterSpec((column_count, self.bin_count), initializer, decay=True, indexed=False)}
        if not self._is_single_operation:
            for name, values in ("lows", np.array(self.low)), ("widths", np.subtract(self.high, self.low)):
                specs[name] = ParameterSpec((column_count,), _VectorInitializer(tuple(values.flat)), trainable=False)
        return specs

    @property
    def _is_single_operation(self) -> bool:
        """Whether the layer is `Ops.piecewise_linear` itself: it transforms the leading columns, on [0, 1]."""
        return (self.low, self.high) == (0, 1) and all(i == column for i, column in enumerate(self.columns or ()))

    def _select_columns(self, ops: Ops, matrix: Matrix) -> Matrix:
        return select_columns(ops, matrix, self.columns) if self.columns else matrix

    def _replace_columns(self, ops: Ops, matrix: Matrix, values: Matrix) -> Matrix:
        replacements = {column: (values, index, index + 1) for index, column in enumerate(self.columns or ())}
        return replace_columns(ops, matrix, self.input_size, replacements) if replacements else values

    def _find_bin_edges(self, xp: Math, u: Value) -> tuple[Value, Value]:
        """Return the edges of u's bin. Formulas have no floor function, so this is a binary search."""
        bin_count, bin_index = float(self.bin_count), 0 * u
        for bit in reversed(range(self.bin_count.bit_length())):
            candidate = bin_index + 2.0**bit
            bin_index = xp.where((candidate <= u * bin_count) & (candidate < bin_count), candidate, bin_index)
        return bin_index / bin_count, (bin_index + 1) / bin_count


@dataclass(frozen=True)
class _VectorInitializer:
    values: tuple[float, ...]

    def __call__(self, random: np.random.Generator, array: Array) -> None:
        array[...] = self.values


def _validate_bound(name: str, value: Any) -> float | tuple[float, ...]:
    values = np.asarray(value)
    if values.dtype.kind not in "iuf" or values.ndim > 1 or not values.size or not np.isfinite(values).all():
        raise ValueError(f"{name}={value!r} is invalid: expected a finite number, or a sequence of them.")
    return tuple(map(float, values)) if values.ndim else float(values)
