"""Layers without parameters that map each row to one of the same size. They become stages of an epilogue."""

from abc import abstractmethod
from copy import copy
from dataclasses import dataclass

from deltaprop.backends.ops import Matrix
from deltaprop.formulas.activations import ACTIVATIONS, Activation
from deltaprop.formulas.naming import resolve_formula
from deltaprop.layers.base import Context, Deferred, Gradients, SavedState
from deltaprop.layers.fusion import Epilogue, FusedLayer, FusedResult, Stage, run_operation


class PointwiseLayer(FusedLayer):
    """A layer whose forward pass is one `Stage`. Its saved state is (inputs, outputs)."""

    @abstractmethod
    def create_stage(self, context: Context) -> Stage:
        """Return the forward pass."""

    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        stages = self.create_stage(context), *epilogue
        _, *results = run_operation(context.ops.map, lambda xp, x: (x,), [inputs], stages)
        return results, (inputs, results[0])


@dataclass(frozen=True)
class ActivationLayer(PointwiseLayer):
    """y = σ(x), for use after a normalization layer or a residual block.

    Args:
        activation: σ: a name or an `Activation`.
    """

    activation: Activation

    def __init__(self, activation: str | Activation) -> None:
        vars(self).update(activation=resolve_activation(activation))

    def create_stage(self, context: Context) -> Stage:
        return Stage(self.activation.value)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂x = ∂C/∂y ⊙ σ'(x)."""
        return output_gradient.compose(self.activation.backward, *saved), {}


def resolve_activation(activation: str | Activation) -> Activation:
    """Return a copy, so that a later change to the caller's object does not reach compiled programs."""
    return copy(resolve_formula("activation", activation, Activation, ACTIVATIONS))
