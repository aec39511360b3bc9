"""The dense layer, and the four equations of backpropagation.

Rows are samples, so each equation is the transpose of the textbook's. x is (batch_size, fan_in), w is
(fan_in, fan_out), and z, a and delta are (batch_size, fan_out).
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Self

from deltaprop.backends.ops import Matrix
from deltaprop.formulas.activations import GELU, Activation, Identity, LeakyReLU, Mish, ReLU, SiLU, TanhGELU
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.math import Math, Value
from deltaprop.layers.base import Context, Deferred, Gradients, Materialized, SavedState, validate_flags
from deltaprop.layers.dropout import DropoutActivation
from deltaprop.layers.fusion import Epilogue, FusedLayer, FusedResult, run_operation
from deltaprop.layers.parameters import Normal, Parameter, ParameterAllocator, ParameterSpec
from deltaprop.layers.pointwise import resolve_activation
from deltaprop.validation import validate_integer

_RECTIFIERS = ReLU, LeakyReLU, GELU, TanhGELU, SiLU, Mish


class OutputDelta(Materialized):
    """δ^L, from `compute_output_delta`. It already includes the output layer's σ'."""


def compute_output_delta(cost: Cost, sigma: Activation, xp: Math, z: Value, y: Value) -> tuple[Value, Value]:
    """Return the terms of C, and BP1: δ^L = ∇_a C ⊙ σ'(z^L)."""
    if fused := cost.compute_from_logits(xp, sigma, z, y):
        return fused
    a = sigma.value(xp, z)
    return cost.value(xp, a, y), sigma.backward(xp, cost.slope(xp, a, y), z, a)


@dataclass(frozen=True)
class Dense(FusedLayer):
    """Fully connected layer: a = σ(z), where z = w x + b.

    Args:
        units: The number of outputs.
        activation: σ: a name or an `Activation`.
        bias: Whether to learn b.
    """

    units: int
    activation: Activation = Identity()  # noqa: RUF009
    bias: bool = True

    def __init__(self, units: int, activation: str | Activation = "identity", bias: bool = True) -> None:
        units, activation = validate_integer("units", units, 1), resolve_activation(activation)
        vars(self).update(units=units, activation=activation, bias=bias)
        validate_flags(self, "bias")

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        ops, sigma, (x, z, a, dropout_operands) = context.ops, self._get_activation(context), saved
        if isinstance(output_gradient, OutputDelta):
            delta = output_gradient.materialize()  # BP1
        elif isinstance(output_gradient, Materialized) and type(sigma) is Identity:
            delta = output_gradient.materialize()  # BP2 with σ' = 1 needs no operation.
        else:  # BP2: δ^l = ((w^(l+1))ᵀ δ^(l+1)) ⊙ σ'(z^l). The layer above returned the first factor.
            (delta,) = output_gradient.evaluate(sigma.backward, z, a, *dropout_operands)
        context.intermediates["delta", self.index] = delta
        gradients = {self.biases: Deferred(ops.column_sums, delta)} if self.bias else {}  # BP3: ∂C/∂b_j = δ_j
        gradients[self.weights] = Deferred(ops.matmul, x.T, delta)  # BP4: ∂C/∂w_jk = x_k δ_j
        return Deferred(ops.matmul, delta, self.weights.bind(ops).T), gradients

    def forward_fused(self, context: Context, inputs: Matrix, epilogue: Epilogue) -> FusedResult:
        ops, sigma = context.ops, self._get_activation(context)

        def activate(xp: Math, product: Value, *operands: Value) -> tuple[Value, Value]:
            z = product + operands[0] if self.bias else product
            return z, sigma.value(xp, z, *operands[self.bias :])

        has_dropout = sigma is not self.activation
        dropout_operands = (
            (ops.random_uniform(self.units, self.index), *context.regularization_scale) if has_dropout else ()
        )
        matmul, biases = (
            partial(ops.matmul, inputs, self.weights.bind(ops)),
            [self.biases.bind(ops)] if self.bias else [],
        )
        z, a, *results = run_operation(matmul, activate, [*biases, *dropout_operands], epilogue)
        context.intermediates |= {("z", self.index): z, ("a", self.index): a}
        return (a, *results), (inputs, z, a, dropout_operands)

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        gain = 2 if isinstance(self.activation, _RECTIFIERS) else 1  # He initialization.
        initializer = Normal(math.sqrt(gain / self.input_size))
        specs = {"weights": ParameterSpec((self.units, self.input_size), initializer, decay=True)}
        if self.bias:
            specs["biases"] = ParameterSpec((self.units,), Normal(0.0))  # Zeros. Seeded runs depend on the draws.
        return specs

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        if not self.bias:  # "biases.l" then still belongs to the layer of "weights.l".
            allocator.reserve_index("biases")
        return super().build(input_size, allocator)

    @property
    def accepts_sparse_inputs(self) -> bool:
        return True

    @property
    def output_size(self) -> int:
        return self.units

    @property
    def weights(self) -> Parameter:
        return self.parameters["weights"]

    @property
    def biases(self) -> Parameter:
        return self.parameters["biases"]

    @property
    def index(self) -> int:
        """The l of "weights.l", which is unique in the tree."""
        return int(self.weights.name.rpartition(".")[2])

    def _get_activation(self, context: Context) -> Activation | DropoutActivation:
        probability = context.dropout.get(self.index)
        return DropoutActivation(self.activation, probability) if probability else self.activation
