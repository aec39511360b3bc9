"""Layers that are composed of other layers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from deltaprop.backends.ops import Matrix
from deltaprop.layers.base import Context, Deferred, Gradients, Layer, Materialized, SavedState
from deltaprop.layers.fusion import Epilogue, FusedLayer, FusedResult, Stage, run_forward
from deltaprop.layers.parameters import ParameterAllocator
from deltaprop.layers.pointwise import PointwiseLayer


@dataclass(frozen=True)
class Sequential(FusedLayer):
    """Function composition.

    Args:
        layers: At least one layer, in forward order.
    """

    layers: Sequence[Layer]

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", validate_layers(self.layers))

    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        """Each run of pointwise layers is the epilogue of the layer before it."""
        saved: list[SavedState] = []
        results: Sequence[Matrix] = [inputs]
        groups: list[tuple[Layer, list[Stage]]] = []
        for layer in self.layers:
            if groups and isinstance(layer, PointwiseLayer) and type(layer).forward is FusedLayer.forward:
                groups[-1][1].append(layer.create_stage(context))
            else:
                groups.append((layer, []))
        for index, (layer, stages) in enumerate(groups, 1):
            outer_stages = epilogue if index == len(groups) else ()
            results, state = run_forward(layer, context, results[0], (*stages, *outer_stages))
            saved += [state, *pairwise(results[: len(stages) + 1])]
            results = results[len(stages) :]
        return results, tuple(saved)

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        gradients: Gradients = {}
        for layer, state in zip(reversed(self.layers), reversed(saved), strict=True):
            output_gradient, layer_gradients = layer.backward(context, state, output_gradient)
            gradients = layer_gradients | gradients
        return output_gradient, gradients

    @property
    def output_size(self) -> int:
        return self.layers[-1].output_size

    @property
    def accepts_sparse_inputs(self) -> bool:
        return self.layers[0].accepts_sparse_inputs

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layers: list[Layer] = []
        container = super().build(input_size, allocator)
        for index, layer in enumerate(self.layers):
            with allocator.enter_scope(f"[{index}]"):
                layers.append(layer.build(layers[-1].output_size if layers else input_size, allocator))
        vars(container)["layers"] = tuple(layers)
        return container

    def walk(self) -> Iterator[Layer]:
        yield self
        for layer in self.layers:
            yield from layer.walk()


@dataclass(frozen=True)
class Residual(Sequential):
    """Skip connection: y = x + f(x) (He et al., 2016).

    Args:
        layers: The branch f, in forward order. Its output size must equal its input size.
    """

    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        addition = Stage(lambda xp, branch, x: x + branch, (inputs,))
        results, saved = super().forward_fused(context, inputs, (addition, *epilogue))
        return results[1:], saved

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂x = ∂C/∂y + f.backward(∂C/∂y)."""
        skip_gradient = Materialized(context.ops, output_gradient.materialize())
        branch_gradient, gradients = super().backward(context, saved, skip_gradient)
        return branch_gradient + skip_gradient, gradients

    @property
    def accepts_sparse_inputs(self) -> bool:
        return False

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layer = super().build(input_size, allocator)
        if layer.output_size != input_size:
            raise ValueError(
                f"{layer.qualified_name} has {input_size} inputs, but its branch has {layer.output_size} outputs. "
                f"The sizes must be equal: end the branch with Dense({input_size})."
            )
        return layer


def validate_layers(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    """Return `layers` as a tuple. Raise `ValueError` unless it is a non-empty list or tuple of layers."""
    if not isinstance(layers, list | tuple) or not layers:
        raise ValueError(f"layers must be a list of at least one Layer, not {layers!r}.")
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            raise ValueError(f"layers[{index}] must be an instance of Layer, such as Dense(8), not {layer!r}.")
    return tuple(layers)
