"""Dropout, as a layer and as part of a dense layer's activation."""

from dataclasses import dataclass
from typing import Self

from deltaprop.formulas.activations import Activation, Identity
from deltaprop.formulas.math import Math, Value
from deltaprop.layers.base import Context, Deferred, Gradients, SavedState
from deltaprop.layers.fusion import Stage
from deltaprop.layers.parameters import ParameterAllocator
from deltaprop.layers.pointwise import PointwiseLayer
from deltaprop.validation import validate_field

_FIRST_STREAM = 1 << 16  # Lower random streams belong to dense layers.


@dataclass(frozen=True)
class Dropout(PointwiseLayer):
    """In `fit`, y = 0 with probability p, and otherwise x / (1 - p). Elsewhere y = x (Srivastava et al., 2014).

    Args:
        probability: p, from 0 to below 1.
    """

    probability: float = 0.5

    def __post_init__(self) -> None:
        validate_field(self, "probability", below=1)

    def create_stage(self, context: Context) -> Stage:
        if not (context.is_training and self.probability):
            return Stage(lambda xp, x: x)
        noise = context.ops.random_uniform(self.input_size, vars(self)["stream"])
        return Stage(DropoutActivation(Identity(), self.probability).value, (noise,))

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂x is ∂C/∂y under the same mask and scale. The mask is generated again, not stored."""
        stage = self.create_stage(context)
        return output_gradient.compose(stage.formula, *stage.operands), {}

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layer = super().build(input_size, allocator)
        vars(layer)["stream"] = _FIRST_STREAM + allocator.reserve_index("dropout stream")
        return layer


@dataclass(frozen=True)
class DropoutActivation:
    """0 with probability p = `probability` · scale, and otherwise σ(z) / (1 - p) (Srivastava et al., 2014)."""

    sigma: Activation
    probability: float

    def value(self, xp: Math, z: Value, noise: Value, scale: Value = 1) -> Value:
        p = self.probability * scale
        return xp.where(noise < p, 0, self.sigma.value(xp, z) * (1 / (1 - p)))

    def backward(self, xp: Math, gradient: Value, z: Value, a: Value, noise: Value, scale: Value = 1) -> Value:
        p = self.probability * scale
        return xp.where(noise < p, 0, self.sigma.backward(xp, gradient * (1 / (1 - p)), z, a * (1 - p)))
