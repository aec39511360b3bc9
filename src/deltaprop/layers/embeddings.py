"""The input layers of the tabular network."""

from dataclasses import dataclass

from deltaprop.backends.ops import Matrix
from deltaprop.layers.base import Context, Deferred, Gradients, Layer, Materialized, SavedState
from deltaprop.layers.parameters import Constant, ParameterSpec
from deltaprop.layers.piecewise import PiecewiseLinear


@dataclass(frozen=True)
class ColumnScale(Layer):
    """y = s ⊙ x, with a learned scale per column."""

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        return {"scales": ParameterSpec((self.input_size, 1), Constant(1.0), decay=True, indexed=False)}

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        (outputs,) = context.ops.map(lambda xp, x, s: x * s, inputs, self.parameters["scales"].bind(context.ops))
        return outputs, (inputs,)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂s = Σ ∂C/∂y ⊙ x, and ∂C/∂x = ∂C/∂y ⊙ s."""
        ops, (x,), scales = context.ops, saved, self.parameters["scales"]
        scale_terms, input_gradient = output_gradient.evaluate(lambda xp, g, x, s: (g * x, g * s), x, scales.bind(ops))
        return Materialized(ops, input_gradient), {scales: Deferred(ops.column_sums, scale_terms)}


def create_tabular_embedding(column_count: int, bin_count: int = 24) -> tuple[Layer, ...]:
    """Return the layers that embed the first `column_count` columns, which are in [0, 1], then scale all."""
    return (PiecewiseLinear(bin_count, 0, 1, range(column_count)), ColumnScale()) if column_count else (ColumnScale(),)
