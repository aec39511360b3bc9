"""Random Fourier features."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from deltaprop.backends.ops import Matrix
from deltaprop.formulas.math import Formula, Math, Value
from deltaprop.layers.base import Context, Deferred, Gradients, Layer, SavedState
from deltaprop.layers.parameters import Normal, ParameterSpec
from deltaprop.validation import validate_field, validate_integer


@dataclass(frozen=True)
class FourierFeatures(Layer):
    """y = [sin θ, cos θ], where θ = 2π B x and B is fixed, drawn from N(0, scale²) (Tancik et al., 2020).

    Args:
        frequency_count: The number of rows of B. The layer has twice as many outputs.
        scale: The standard deviation of the frequencies, in cycles per unit of x. A larger one fits finer detail.

    Raises:
        ValueError: If `frequency_count` is not an integer >= 1, or `scale` is not positive.

    >>> FourierFeatures(128, scale=10).output_size
    256
    """

    frequency_count: int
    scale: float = 1.0

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        def compute_features(xp: Math, cycles: Value) -> tuple[Value, Value]:
            return xp.sin(math.tau * cycles), xp.cos(math.tau * cycles)

        ops, count = context.ops, self.frequency_count
        sin, cos = ops.matmul(inputs, self.parameters["frequencies"].bind(ops), compute_features)
        return ops.concatenate_columns((sin, 0, count), (cos, 0, count)), (sin, cos)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂θ = ∂C/∂sin ⊙ cos θ - ∂C/∂cos ⊙ sin θ, and ∂C/∂x = 2π Bᵀ ∂C/∂θ."""

        def differentiate(xp: Math, sin_gradient: Value, cos_gradient: Value, sin: Value, cos: Value) -> Value:
            return math.tau * (sin_gradient * cos - cos_gradient * sin)

        def multiply(formula: Formula, *operands: Matrix, out: Sequence[Matrix]) -> tuple[Matrix, ...]:
            ops, count, gradient = context.ops, self.frequency_count, output_gradient.materialize()
            halves = (ops.concatenate_columns((gradient, start, start + count)) for start in (0, count))
            (delta,) = ops.map(differentiate, *halves, *saved)
            return ops.matmul(delta, self.parameters["frequencies"].bind(ops).T, formula, *operands, out=out)

        return Deferred(multiply), {}

    def __post_init__(self) -> None:
        object.__setattr__(self, "frequency_count", validate_integer("frequency_count", self.frequency_count, 1))
        validate_field(self, "scale", zero_allowed=False)

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        shape = self.frequency_count, self.input_size
        return {"frequencies": ParameterSpec(shape, Normal(self.scale), trainable=False)}

    @property
    def accepts_sparse_inputs(self) -> bool:
        return True

    @property
    def output_size(self) -> int:
        return 2 * self.frequency_count
