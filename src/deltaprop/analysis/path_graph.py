"""The Jacobians between the dense layers of a layer tree, at one sample. They are the edges of its paths."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from deltaprop.backends.numpy import NumpyMath, NumpyOps, evaluate_formula
from deltaprop.backends.ops import Array
from deltaprop.layers.base import Context, Layer, Materialized
from deltaprop.layers.branches import Add, Concatenate
from deltaprop.layers.containers import Residual, Sequential
from deltaprop.layers.dense import Dense
from deltaprop.layers.dropout import Dropout
from deltaprop.layers.gated import GatedDense
from deltaprop.layers.loss import is_elementwise
from deltaprop.training.network import Network
from deltaprop.training.results import Backprop

type _Sources = dict[int, Array | None]
"""A value's Jacobian with respect to each node that reaches it without passing another. None is the identity."""


class ParameterIndex(NamedTuple):
    """`weights[layer][j, k]`, or `biases[layer][j]` if `k` is None."""

    layer: int
    j: int
    k: int | None

    @property
    def symbol(self) -> str:
        return "b" if self.k is None else "w"

    def __str__(self) -> str:
        return f"biases[{self.layer}][{self.j}]" if self.k is None else f"weights[{self.layer}][{self.j}, {self.k}]"


class PathGraph:
    """A directed acyclic graph. Node l is the a, or the z, of dense layer l, and the last node is the cost.

    Any other layer, such as a normalization, is part of the edges that cross it.

    Attributes:
        uses_z: Whether each dense layer's node is its z.
        parameter_input: The value that the parameter multiplies, which is 1 for a bias.
        first_factor: The derivative of unit j's node with respect to the parameter.
        edges: (source, target) to the Jacobian, (target units, source units), for all that the parameter reaches.
    """

    def __init__(self, net: Network, step: Backprop, x: Array, parameter: ParameterIndex) -> None:
        """`net` is in float64, and `step` is its `backprop` of the one row `x`."""
        self._net, self._step, self._parameter = net, step, parameter
        activations, cost_node = net.architecture.activations, len(step.z)
        self.uses_z = [not is_elementwise(sigma) for sigma in activations]
        self.edges: dict[tuple[int, int], Array] = {}
        self._z_jacobians: dict[tuple[int, int], Array] = {}  # The edges without their target's σ'.
        if net.input_shift is not None and net.input_scale is not None:
            x = (x - net.input_shift) / net.input_scale
        with np.errstate(all="ignore"):
            fused = net.architecture.cost.compute_from_logits(NumpyMath(), activations[-1], step.z[-1], step.a[-1])
            self.uses_z[-1] |= fused is not None
            self._visit(net.architecture.root, x.astype(np.float64), {})
            self.first_factor = self.parameter_input * float(self._get_slopes(parameter.layer)[parameter.j])
        self.edges[cost_node - 1, cost_node] = step.delta[-1] if self.uses_z[-1] else step.grad_output

    def count_paths(self) -> int:
        counts = {self._parameter.layer: 1}  # The paths that end in each node, at any of its units.
        for (source, target), jacobian in self.edges.items():
            counts[target] = counts.get(target, 0) + counts[source] * len(jacobian)
        return counts[len(self.uses_z)]

    def list_factor_names(self) -> tuple[str, ...]:
        names = [*(f"{'z' if is_z else 'a'}{l}" for l, is_z in enumerate(self.uses_z)), "C"]
        factor_names = [f"d{names[self._parameter.layer]}/d{self._parameter.symbol}"]
        for node in range(self._parameter.layer + 1, len(names)):
            sources = [names[source] for source, target in self.edges if target == node]
            factor_names.append(f"d{names[node]}/d{sources[0] if len(sources) == 1 else f'({"|".join(sources)})'}")
        return tuple(factor_names)

    def find_zero_reason(self) -> str:
        """Return why each path has a zero factor, or "" if some path has none."""
        layer, j, k = self._parameter
        if self.parameter_input == 0:
            return f"the weight multiplies input {k} of layer {layer}, which is 0 at this sample"
        if self.first_factor == 0:
            z = self._step.z[layer][0, j]
            return f"unit {j} of layer {layer} is inactive or saturated: sigma'(z) = 0 at z = {z:.4g}"
        reached = {layer: np.arange(self._step.z[layer].shape[1]) == j}  # The units that a nonzero prefix ends at.
        for (source, target), jacobian in self.edges.items():
            reached[target] = reached.get(target, np.False_) | jacobian[:, reached[source]].any(axis=1)
        if reached[len(self.uses_z)].any():
            return ""
        blocked = {target for source, target in self.edges if reached[source].any() and not reached[target].any()}
        return ", and ".join(self._describe_blocked_nodes(sorted(blocked), reached))

    def _describe_blocked_nodes(self, nodes: list[int], reached: dict[int, Array]) -> Iterator[str]:
        for node in nodes:
            if node == len(self.uses_z):
                yield "the cost's derivative is 0 at every output that they reach"
            elif not self._get_slopes(node).any():
                yield f"every unit of layer {node} is inactive or saturated: sigma'(z) = 0"
            elif any(t == node and self._z_jacobians[s, t][:, reached[s]].any() for s, t in self.edges):
                yield f"sigma'(z) = 0 at every unit of layer {node} that they reach"
            else:
                yield f"every weight, or other factor, on their way into layer {node} is 0"

    def _visit(self, layer: Layer, inputs: Array, sources: _Sources) -> tuple[Array, _Sources]:
        """Add the edges into the layer's nodes. Return its outputs and their sources."""
        if type(layer) is Dense:
            return self._visit_dense(layer, inputs, sources)
        if type(layer) is Dropout:
            return inputs, sources
        if type(layer) is GatedDense:
            gate, gate_sources = self._visit_dense(layer.gate, inputs, sources)
            linear, linear_sources = self._visit_dense(layer.linear, inputs, sources)
            return gate * linear, _chain(np.diag(linear[0]), gate_sources) | _chain(np.diag(gate[0]), linear_sources)
        if isinstance(layer, Sequential) and type(layer) in (Sequential, Residual):
            outputs, output_sources = inputs, sources
            for child in layer.layers:
                outputs, output_sources = self._visit(child, outputs, output_sources)
            if type(layer) is Sequential:
                return outputs, output_sources
            return inputs + outputs, _add(sources, output_sources, layer.input_size)
        if isinstance(layer, Add | Concatenate) and type(layer) in (Add, Concatenate):
            return self._visit_branches(layer, inputs, sources)
        return self._visit_opaque(layer, inputs, sources)

    def _visit_branches(self, layer: Add | Concatenate, inputs: Array, sources: _Sources) -> tuple[Array, _Sources]:
        outputs, output_sources, start = np.zeros((1, layer.output_size)), dict[int, Array | None](), 0
        for branch in layer.branches:
            branch_outputs, branch_sources = self._visit(branch, inputs, sources)
            jacobian = np.eye(layer.output_size, branch.output_size, -start)
            outputs += branch_outputs @ jacobian.T
            output_sources = _add(output_sources, _chain(jacobian, branch_sources), layer.output_size)
            start += branch.output_size if isinstance(layer, Concatenate) else 0
        return outputs, output_sources

    def _visit_dense(self, layer: Dense, inputs: Array, sources: _Sources) -> tuple[Array, _Sources]:
        l, (first_layer, _, k) = layer.index, self._parameter
        z, a = self._step.z[l], self._step.a[l]
        if l == first_layer:
            self.parameter_input = 1.0 if k is None else float(inputs[0, k])
        elif not sources:
            return a, {}
        for source, jacobian in _chain(self._net.weights[l], sources).items():
            assert jacobian is not None
            self._z_jacobians[source, l], self.edges[source, l] = jacobian, self._get_slopes(l)[:, None] * jacobian
        is_hidden_z = self.uses_z[l] and l < len(self.uses_z) - 1
        return a, {
            l: evaluate_formula(layer.activation.backward, np.eye(layer.units), z, a)[0] if is_hidden_z else None
        }

    def _visit_opaque(self, layer: Layer, inputs: Array, sources: _Sources) -> tuple[Array, _Sources]:
        """Differentiate a layer by its own backward pass, with one copy of the row for each output."""
        if any(isinstance(child, Dense) and child.index >= self._parameter.layer for child in layer.walk()):
            raise ValueError(f"explain cannot follow paths through the Dense layers inside {layer.qualified_name}.")
        row_count = layer.output_size if sources else 1
        rows, parameters = slice(0, row_count), self._net.get_host_state().parameters
        context = Context(ops := NumpyOps(parameters, inputs.dtype, rows, rows, np.empty(0), 0))
        outputs, saved = layer.forward(context, inputs.repeat(row_count, axis=0))
        if sources:
            jacobian = layer.backward(context, saved, Materialized(ops, np.eye(row_count)))[0].materialize()
            sources = _chain(np.asarray(jacobian), sources)
        return np.asarray(outputs)[:1], sources

    def _get_slopes(self, l: int) -> Array:
        """Return the derivative of each unit's node with respect to its z."""
        z, a = self._step.z[l], self._step.a[l]
        if self.uses_z[l]:
            return np.ones(z.shape[1])
        return np.asarray(evaluate_formula(self._net.architecture.activations[l].backward, np.ones_like(z), z, a)[0][0])


def _chain(outer: Array, sources: _Sources) -> _Sources:
    return {node: outer if inner is None else outer @ inner for node, inner in sources.items()}


def _add(first: _Sources, second: _Sources, size: int) -> _Sources:
    def sum_jacobians(*jacobians: Array | None) -> Array:
        return np.asarray(sum(np.eye(size) if jacobian is None else jacobian for jacobian in jacobians))

    return first | second | {node: sum_jacobians(first[node], second[node]) for node in first if node in second}
