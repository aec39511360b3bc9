"""A model's layer tree, cost and dtype, without any parameter values."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np

from deltaprop.backends.ops import Array, Matrix, allocate_aligned_zeros
from deltaprop.formulas.activations import Activation, Softmax
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.naming import get_formula_name
from deltaprop.layers.base import Context, Deferred, Gradients, Layer, compute_signature
from deltaprop.layers.containers import Sequential, validate_layers
from deltaprop.layers.dense import Dense, OutputDelta
from deltaprop.layers.lookup import Embedding, find_input_embedding, validate_embedding_position
from deltaprop.layers.loss import Loss
from deltaprop.layers.parameters import Initializer, Parameter, ParameterAllocator
from deltaprop.layers.siren import create_siren_initializers
from deltaprop.layers.updates import RowSparseSpec

_DENSE_NAMES = "weights", "biases"


@dataclass(frozen=True)
class Architecture:
    """Equal architectures share compiled programs.

    Args:
        input_size: The number of input columns.
        layers: Unbuilt layers in forward order. The last is a `Dense`, whose activation the cost may fuse with.
        cost: The loss function.
        dtype: Of the parameters and of all arithmetic.
        scales_input: Whether rows are shifted and scaled as they are gathered.
        frozen: The names of the parameters that training does not change.

    Raises:
        ValueError: If the last layer is not a `Dense`.
    """

    input_size: int
    layers: Sequence[Layer] = field(compare=False)
    cost: Cost = field(compare=False)
    dtype: np.dtype[Any]
    scales_input: bool = False
    frozen: tuple[str, ...] = ()
    signature: Hashable = field(init=False, repr=False)
    loss: Loss = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", validate_layers(self.layers))
        if not isinstance(self.layers[-1], Dense):
            name = f"layers[{len(self.layers) - 1}] ({type(self.layers[-1]).__name__})"
            raise ValueError(f"{name} is invalid: expected a Dense as the last layer, with the output activation.")
        object.__setattr__(self, "loss", Loss(self.cost, self.layers[-1], self.dtype))
        object.__setattr__(self, "signature", (compute_signature(self.layers), get_formula_name(self.cost)))

    @classmethod
    def from_sizes(
        cls,
        sizes: Sequence[int],
        activations: Sequence[Activation],
        cost: Cost,
        dtype: np.dtype[Any],
        scales_input: bool,
        input_layers: Sequence[Layer] = (),
    ) -> Self:
        """Return a multilayer perceptron. `sizes` starts with the input size, which `input_layers` preserve."""
        return cls(sizes[0], (*input_layers, *map(Dense, sizes[1:], activations)), cost, dtype, scales_input)

    def backpropagate(
        self, context: Context, x: Matrix, y: Matrix, *sample_weights: Matrix
    ) -> tuple[Deferred, Gradients]:
        """Run both passes, store each sample's cost in "costs", and return ∂C/∂x and the parameters' gradients."""
        ops, output_layer = context.ops, self.dense_layers[-1]
        max_term = context.config.max_cost_term if context.config else math.inf

        _, saved = self.root.forward(context, x)
        z = context.intermediates["z", output_layer.index]
        costs, delta = self.loss.compute_costs_and_delta(ops, z, y, sample_weights, max_term)
        store_costs(context, costs)
        input_gradient, gradients = self.root.backward(context, saved, OutputDelta(ops, delta))
        return input_gradient, {p: gradient for p, gradient in gradients.items() if not p.is_frozen}

    @cached_property
    def root(self) -> Sequential:
        """The built layer tree."""
        root = Sequential(self.layers).build(self.input_size, ParameterAllocator(self.dtype, self.frozen))
        validate_embedding_position(root)
        return root

    @cached_property
    def input_embedding(self) -> Embedding | None:
        return find_input_embedding(self.root)

    @cached_property
    def dense_layers(self) -> list[Dense]:
        return [layer for layer in self.root.walk() if isinstance(layer, Dense)]

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        """The input size, then each dense layer's output size."""
        return self.input_size, *(layer.units for layer in self.dense_layers)

    @cached_property
    def activations(self) -> tuple[Activation, ...]:
        return tuple(layer.activation for layer in self.dense_layers)

    @cached_property
    def formula_names(self) -> tuple[str, ...]:
        """The names of the activations, then of the cost."""
        return *map(get_formula_name, self.activations), get_formula_name(self.cost)

    @cached_property
    def is_mlp(self) -> bool:
        """Whether this is a chain of dense layers with biases, none of them frozen."""
        return not self.frozen and all(type(layer) is Dense and layer.bias for layer in self.layers)

    @cached_property
    def supports_forward_mode(self) -> bool:
        """Whether all layers are dense, with activation Jacobians that are symmetric: diagonal, or the softmax's."""
        symmetric = Activation.backward, Softmax.backward
        return all(type(layer) is Dense and type(layer.activation).backward in symmetric for layer in self.layers)

    @cached_property
    def parameters(self) -> list[Parameter]:
        """Each dense layer's weights and biases, then all other parameters and state in forward order."""
        others = [p for layer in self.root.walk() for p in layer.parameters.values() if p not in self.dense_parameters]
        return self.dense_parameters + others

    @cached_property
    def dense_parameters(self) -> list[Parameter]:
        """Each dense layer's weights, and its biases if it has any."""
        return [p for layer in self.dense_layers for name, p in layer.parameters.items() if name in _DENSE_NAMES]

    @cached_property
    def parameters_by_name(self) -> dict[str, Parameter]:
        return {parameter.name: parameter for parameter in self.parameters}

    @cached_property
    def decayed_parameters(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.spec.decay]

    @cached_property
    def n_parameters(self) -> int:
        return sum(math.prod(parameter.spec.shape) for parameter in self.parameters)

    @cached_property
    def n_dense_parameters(self) -> int:
        """The parameter count without embedding tables, of which a step reads only a few rows."""
        return sum(math.prod(p.spec.shape) for p in self.parameters if not isinstance(p.spec, RowSparseSpec))

    @cached_property
    def packed_size(self) -> int:
        return sum(parameter.region.end for parameter in self.parameters)

    def allocate_parameters(self) -> dict[str, Array]:
        """Return a zeroed array for each parameter."""
        return {
            parameter.name: allocate_aligned_zeros(parameter.region.end, self.dtype) for parameter in self.parameters
        }

    def allocate_packed(self, *names: str) -> dict[str, Array]:
        """Return, for each name, a zeroed array that spans all parameters."""
        return {name: allocate_aligned_zeros(self.packed_size, self.dtype) for name in names}

    def initialize_parameters(
        self, random: np.random.Generator, initializer: Initializer | None = None
    ) -> dict[str, Array]:
        """Return arrays that are filled by each parameter's own initializer. `initializer` overrides dense layers'."""
        arrays = self.allocate_parameters()
        overrides = create_siren_initializers(self.dense_layers)
        overrides |= {p.name: initializer for p in self.dense_parameters if initializer}
        for parameter in self.parameters:
            overrides.get(parameter.name, parameter.spec.initializer)(random, parameter.view(arrays))
            if parameter.spec.unit_norm_rows:
                matrix = parameter.region.view_matrix(arrays[parameter.name])
                matrix /= np.linalg.norm(matrix, axis=1, keepdims=True)
        return arrays


def store_costs(context: Context, costs: Matrix) -> None:
    """Store each sample's cost plus the layers' penalties."""
    if context.penalties:
        (costs,) = context.ops.map(lambda xp, *terms: sum(terms), costs, *context.penalties)
    context.ops.store("costs", costs)
