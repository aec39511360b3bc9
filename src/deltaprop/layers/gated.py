"""The gated linear unit and its variants (Dauphin et al., 2017; Shazeer, 2020)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from deltaprop.backends.ops import Matrix
from deltaprop.formulas.activations import Activation
from deltaprop.layers.base import Context, Deferred, Gradients, Layer, Materialized, SavedState
from deltaprop.layers.dense import Dense
from deltaprop.layers.fusion import Epilogue, FusedLayer, FusedResult, Stage
from deltaprop.layers.parameters import ParameterAllocator


class _GatedLayer(FusedLayer):
    """Declares the attributes that `build` sets, which are not dataclass fields."""

    gate: Dense
    linear: Dense


@dataclass(frozen=True)
class GatedDense(_GatedLayer):
    """y = u ⊙ v, where u = σ(w₁ x + b₁) and v = w₂ x + b₂. It counts as two dense layers: `gate`, then `linear`.

    Args:
        units: The number of outputs.
        activation: σ. "sigmoid" gives GLU, "silu" SwiGLU and "gelu" GEGLU.
        bias: Whether to learn b₁ and b₂.
    """

    units: int
    activation: Activation
    bias: bool

    def __init__(self, units: int, activation: str | Activation = "silu", bias: bool = True) -> None:
        vars(self).update(vars(Dense(units, activation, bias)))

    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        u, gate_saved = self.gate.forward(context, inputs)
        product = Stage(lambda xp, v, u: u * v, (u,))
        (v, *results), linear_saved = self.linear.forward_fused(context, inputs, (product, *epilogue))
        return results, (u, v, gate_saved, linear_saved)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂u = ∂C/∂y ⊙ v and ∂C/∂v = ∂C/∂y ⊙ u. ∂C/∂x is the sum over both dense layers."""
        ops, (u, v, gate_saved, linear_saved) = context.ops, saved
        u_gradient, v_gradient = output_gradient.evaluate(lambda xp, g, u, v: (g * v, g * u), u, v)
        gate_term, gate_gradients = self.gate.backward(context, gate_saved, Materialized(ops, u_gradient))
        linear_term, linear_gradients = self.linear.backward(context, linear_saved, Materialized(ops, v_gradient))
        return gate_term + linear_term, gate_gradients | linear_gradients

    @property
    def output_size(self) -> int:
        return self.units

    @property
    def accepts_sparse_inputs(self) -> bool:
        return True

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layer = super().build(input_size, allocator)
        for name, activation in (("gate", self.activation), ("linear", "identity")):
            with allocator.enter_scope(f".{name}"):
                vars(layer)[name] = Dense(self.units, activation, self.bias).build(input_size, allocator)
        return layer

    def walk(self) -> Iterator[Layer]:
        yield from (self, self.gate, self.linear)
