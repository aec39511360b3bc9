"""The importer's intermediate representation: each traced value is a chain of steps from the inputs.

A sum, a product or a concatenation of values becomes one step, according to where their chains diverge. Steps that have
parameters compare by identity, so a common prefix is a shared computation.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, takewhile
from typing import Any, NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.formulas.activations import Activation, Identity, Sigmoid, SiLU, Sine, Softmax
from deltaprop.layers import (
    ActivationLayer,
    Add,
    BatchNorm,
    Concatenate,
    Dense,
    Dropout,
    GatedDense,
    LayerNorm,
    Residual,
    RMSNorm,
    SelectColumns,
    Sequential,
)

_PERMUTATION_EQUIVARIANT_LAYERS = ActivationLayer, BatchNorm, Dropout, LayerNorm, RMSNorm


class Weight(NamedTuple):
    """The values of a parameter or of non-trainable state. `name` is the module's, for a parameter."""

    values: Array
    is_frozen: bool
    name: str = "a tensor"
    tensor_id: int = 0

    def take(self, indices: Any, axis: int) -> "Weight":
        return self._replace(values=self.values.take(indices, axis))


class Step:
    """A function of the previous step's outputs."""


type Chain = tuple[Step, ...]


@dataclass(frozen=True, eq=False)
class LayerStep(Step):
    """An unbuilt layer. `weights` has the keys of `Layer.parameters`, and `children` has the order of `Layer.walk`."""

    layer: Any
    weights: Mapping[str, Weight] = field(default_factory=dict)
    children: tuple["LayerStep", ...] = ()

    def walk(self) -> Iterator["LayerStep"]:
        yield self
        for child in self.children:
            yield from child.walk()


@dataclass(frozen=True)
class SelectStep(Step):
    """y = x[:, indices]."""

    indices: tuple[int, ...]
    input_size: int


@dataclass(frozen=True, eq=False)
class ScaleStep(Step):
    """y = factors ⊙ x + offsets, with constant vectors."""

    factors: Array
    offsets: Array


@dataclass(frozen=True)
class PowerStep(Step):
    """y = x ** exponent. Like `MeanStep`, it is valid only as part of an RMS normalization."""

    exponent: float


@dataclass(frozen=True)
class MeanStep(Step):
    """The mean of each row, as one column."""


class LogSoftmaxStep(Step):
    """y = ln softmax(x). It has no layer, so it is valid only as the last step."""


def create_dense_step(weights: Weight, biases: Weight | None = None) -> LayerStep:
    layer = Dense(len(weights.values), bias=biases is not None)
    return LayerStep(layer, {"weights": weights} | ({"biases": biases} if biases else {}))


def create_selection(indices: tuple[int, ...], input_size: int) -> Chain:
    """Return the steps that compute x[:, indices]: none if that is x."""
    return () if indices == tuple(range(input_size)) else (SelectStep(indices, input_size),)


def is_linear(step: Step) -> bool:
    """Return whether `step` is a dense layer without an activation."""
    return isinstance(step, LayerStep) and type(step.layer) is Dense and step.layer.activation == Identity()


def add_chains(left: Chain, right: Chain) -> Chain:
    """Return the chain of x + f(x) or of f(x) + g(x)."""
    prefix, (first, second) = _split_chains(left, right)
    if bool(first) == bool(second):
        return *prefix, _create_parallel_step(Add, (first, second))
    steps = lower_chain(first or second)
    return *prefix, LayerStep(Residual([step.layer for step in steps]), children=tuple(steps))


def concatenate_chains(chains: Sequence[Chain]) -> Chain:
    """Return the chain of [f₁(x), f₂(x), ...]. Adjacent operands that start with the same steps share them."""
    if len(chains) == 1:
        return chains[0]
    prefix, remainders = _split_chains(*chains)
    groups = (list(group) for _, group in groupby(remainders, key=lambda chain: chain[:1] or object()))
    return *prefix, _create_parallel_step(Concatenate, list(map(concatenate_chains, groups)))


def multiply_chains(left: Chain, right: Chain) -> Chain:
    """Return the chain of σ(w₁ x + b₁) ⊙ (w₂ x + b₂), x ⊙ sigmoid(x) or x · (mean(x²) + ε)^-½, in either order."""
    prefix, operands = _split_chains(left, right)
    match operands := sorted(operands, key=len):
        case [(), (PowerStep(2), MeanStep(), ScaleStep(factors, eps), PowerStep(-0.5))] if factors == 1 and eps > 0:
            return *prefix, LayerStep(RMSNorm(eps.item(), affine=False))
    if not operands[0] and [getattr(step, "layer", None) for step in operands[1]] == [ActivationLayer(Sigmoid())]:
        return *prefix, LayerStep(ActivationLayer(SiLU()))
    if prefix and is_linear(prefix[-1]) and all(o and isinstance(o[0], SelectStep) for o in operands):
        # The operands are chunks of one dense layer's outputs.
        prefix, operands = prefix[:-1], [(prefix[-1], *operand) for operand in operands]
    lowered = [_fuse_steps(operand) for operand in operands]
    steps = [s for (s, *rest) in filter(None, lowered) if not rest and isinstance(s, LayerStep)]
    if len(steps) < 2 or any(type(step.layer) is not Dense for step in steps) or not any(map(is_linear, steps)):
        raise ValueError("a product must have the form activation(linear(x)) * linear(x)")
    if _have_tied_weights(*operands):
        raise ValueError("its operands use the same weights, and shared weights are not supported")
    gate, linear = sorted(steps, key=is_linear)
    if has_bias := gate.layer.bias or linear.layer.bias:
        zeros = {"biases": Weight(np.zeros(gate.layer.units), is_frozen=True)}
        gate, linear = (replace(step, weights={**zeros, **step.weights}) for step in (gate, linear))
    return *prefix, LayerStep(GatedDense(gate.layer.units, gate.layer.activation, has_bias), children=(gate, linear))


def lower_chain(chain: Chain) -> list[LayerStep]:
    """Return equivalent layers. A step that has no layer and cannot be fused becomes a frozen dense layer."""
    return [_lower_step(step) for step in _fuse_steps(chain)]


def append_output_layer(steps: list[LayerStep], output: Activation | None, output_size: int) -> list[LayerStep]:
    """Return layers that end with a `Dense`, as `Network` requires. Apply `output` unless `steps` end with it."""
    if steps and type(steps[-1].layer) is ActivationLayer:
        steps = [*steps[:-1], *append_output_layer([], steps[-1].layer.activation, output_size)]
    if steps and type(steps[-1].layer) is Dense:
        if output in (None, Identity(), steps[-1].layer.activation):
            return steps
        if is_linear(steps[-1]):
            return [*steps[:-1], _replace_activation(steps[-1], output)]
    identity = create_dense_step(Weight(np.eye(output_size), is_frozen=True))
    return [*steps, _replace_activation(identity, output or Identity())]


def replace_log_softmax(chain: Chain, output: Activation | None) -> Chain:
    """Return the chain of the probabilities if `chain` ends with their logarithms and `output` is a softmax."""
    if isinstance(chain[-1], LogSoftmaxStep) and output == Softmax():
        return *chain[:-1], LayerStep(ActivationLayer(Softmax()))
    return chain


def _split_chains(*chains: Chain) -> tuple[Chain, list[Chain]]:
    """Return the common prefix, and each chain's remainder."""
    length = len(list(takewhile(lambda steps: len(set(steps)) == 1, zip(*chains, strict=False))))
    return chains[0][:length], [chain[length:] for chain in chains]


def _create_parallel_step(layer_class: type[Add | Concatenate], chains: Sequence[Chain]) -> LayerStep:
    """Raise `ValueError` if two branches contain one trainable or random layer, because copies of it would diverge."""
    branches, visited = [], set[int]()
    for steps in (lower_chain(chain) or [LayerStep(ActivationLayer(Identity()))] for chain in chains):
        branch = LayerStep(Sequential([step.layer for step in steps]), children=tuple(steps))
        names = {w.tensor_id: w.name for step in branch.walk() for w in step.weights.values() if not w.is_frozen}
        names |= {id(step.layer): "a Dropout" for step in branch.walk() if isinstance(step.layer, Dropout)}
        if shared := [name for key, name in names.items() if key in visited]:
            raise ValueError(f"{shared[0]} is in two of its operands. Branches may be nested, but may not overlap")
        visited.update(names)
        branches.append(branch if len(steps) > 1 else steps[0])
    return LayerStep(layer_class([branch.layer for branch in branches]), children=tuple(branches))


def _have_tied_weights(left: Chain, right: Chain) -> bool:
    """Return whether two chains that start with a dense layer read any of the same rows of its weights."""
    first, second = (vars(chain[0]).get("weights", {}).get("weights") for chain in (left, right))
    rows = [set(step.indices) for step in (*left[1:2], *right[1:2]) if isinstance(step, SelectStep)]
    return first is second and (len(rows) < 2 or not rows[0].isdisjoint(rows[1]))


def _fuse_steps(chain: Chain) -> list[Step]:
    steps: list[Step] = []
    for step in chain:
        steps = _append_step(steps, step)
    return steps


def _append_step(steps: list[Step], step: Step) -> list[Step]:
    """Return `steps` followed by `step`, which is fused with the last of them if possible."""
    match steps[-1:], step:
        case [ScaleStep(factors, offsets)], ScaleStep(next_factors, next_offsets):
            return [*steps[:-1], ScaleStep(factors * next_factors, offsets * next_factors + next_offsets)]
        case [ScaleStep(factors, offsets)], LayerStep(ActivationLayer(Sine(frequency))) if (
            factors.min() == factors.max() > 0 and not offsets.any()
        ):
            return _append_step(steps[:-1], LayerStep(ActivationLayer(Sine(frequency * float(factors[0])))))
        case [LayerStep() as last], LayerStep(ActivationLayer(activation)) if is_linear(last):
            return [*steps[:-1], _replace_activation(last, activation)]
        case [LayerStep() as last], SelectStep(indices) if is_linear(last) and len(set(indices)) == len(indices):
            return [*steps[:-1], create_dense_step(**{k: w.take(indices, 0) for k, w in last.weights.items()})]
        case [SelectStep(first_indices, size)], SelectStep(indices):
            return [*steps[:-1], *create_selection(tuple(first_indices[index] for index in indices), size)]
        case [SelectStep(indices, size) as last], LayerStep(layer) if sorted(indices) == list(range(size)):
            if isinstance(layer, Dense | GatedDense):
                return [*steps[:-1], _permute_inputs(step, np.argsort(indices))]
            if isinstance(layer, _PERMUTATION_EQUIVARIANT_LAYERS):
                return [*_append_step(steps[:-1], _permute_inputs(step, np.argsort(indices))), last]
    return [*steps, step]


def _replace_activation(step: LayerStep, activation: Any) -> LayerStep:
    return replace(step, layer=replace(step.layer, activation=activation))


def _permute_inputs(step: LayerStep, order: Array) -> LayerStep:
    weights = {key: weight if key == "biases" else weight.take(order, -1) for key, weight in step.weights.items()}
    return LayerStep(step.layer, weights, tuple(_permute_inputs(child, order) for child in step.children))


def _lower_step(step: Step) -> LayerStep:
    match step:
        case LayerStep():
            return step
        case PowerStep() | MeanStep():
            raise ValueError("pow, sqrt, rsqrt and mean are supported only in x * rsqrt(x.pow(2).mean(1, True) + eps)")
        case SelectStep(indices) if len(set(indices)) == len(indices):
            return LayerStep(SelectColumns(indices))
        case SelectStep(indices, input_size):
            return create_dense_step(Weight(np.equal.outer(indices, range(input_size)) * 1.0, is_frozen=True))
        case ScaleStep(factors, offsets):
            return create_dense_step(Weight(np.diag(factors), is_frozen=True), Weight(offsets, is_frozen=True))
    raise ValueError(
        'log_softmax is supported only as the last operation, with output="softmax". The network then predicts '
        "probabilities, and its cross-entropy cost equals NLLLoss"
    )
