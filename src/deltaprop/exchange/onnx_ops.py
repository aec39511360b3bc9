"""The inference subset of `Ops`, as ONNX nodes. A layer's own forward pass exports it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn, cast

import numpy as np

from deltaprop.backends.ops import Array, Ops, Region
from deltaprop.exchange.onnx_graph import Graph, Name
from deltaprop.exchange.onnx_input_ops import OnnxInputOps
from deltaprop.formulas.math import REDUCTIONS, Formula
from deltaprop.formulas.tracing import trace
from deltaprop.layers.autoencoder import SparseCodeAutoencoder
from deltaprop.layers.base import Context
from deltaprop.training.engine import Engine


@dataclass(frozen=True)
class Tensor:
    """A matrix in the graph. `shape` is before transposition, with -1 for the batch size."""

    name: Name
    shape: tuple[int, int]
    transposed: bool = False

    @property
    def T(self) -> "Tensor":
        return replace(self, transposed=not self.transposed)


@dataclass(frozen=True)
class OnnxOps(OnnxInputOps):
    """Sparse matrices are exported as dense ones."""

    graph: Graph
    parameters: Mapping[str, Array]

    def bind_matrix(self, name: str, region: Region) -> Tensor:
        return Tensor(self.graph.add_constant(region.view_matrix(self.parameters[name])), (region.rows, region.columns))

    def column_indices(self, columns: int) -> Tensor:
        return Tensor(self.graph.add_constant([np.arange(columns)]), (1, columns))

    def map(self, formula: Formula, *operands: Tensor) -> tuple[Tensor, ...]:
        traced = trace(formula, len(operands))
        rows, columns = (max(sizes, key=lambda n: n != 1) for sizes in zip(*(m.shape for m in operands), strict=True))
        names = self.graph.add_trace(traced, *(operand.name for operand in operands))
        widths = (1 if traced.nodes[node][0] in REDUCTIONS else columns for node in traced.outputs)
        return tuple(Tensor(name, (rows, width)) for name, width in zip(names, widths, strict=True))

    def matmul(self, left: Tensor, right: Tensor, formula: Formula, *operands: Tensor) -> tuple[Tensor, ...]:
        factors = (self.graph.add_node("Transpose", m.name) if m.transposed else m.name for m in (left, right))
        shape = left.shape[left.transposed], right.shape[not right.transposed]
        return self.map(formula, Tensor(self.graph.add_node("MatMul", *factors), shape), *operands)

    def top_k(self, matrix: Tensor, floors: Tensor, k: int) -> Tensor:
        if k >= matrix.shape[1]:
            return self.map(lambda xp, x, floor: xp.where(x > floor, x, 0), matrix, floors)[0]
        graph = self.graph
        candidates, zeros = self.map(lambda xp, x, floor: (xp.where(x > floor, x, -math.inf), 0 * x), matrix, floors)
        top, indices = graph.add_multi_output_node("TopK", 2, candidates.name, graph.add_constant([k], np.int64))
        values = graph.add_formula(lambda xp, top: xp.where(top > -math.inf, top, 0), top)
        return Tensor(graph.add_node("ScatterElements", zeros.name, indices, values, axis=1), matrix.shape)

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError(f"A layer's forward pass calls ops.{name}, which ONNX export does not support.")


def add_layers(graph: Graph, engine: Engine, parameters: Mapping[str, Array], x: Name) -> list[Name]:
    """Run the forward pass on the input `x`, and return each top-level layer's outputs."""
    context, outputs = Context(cast(Ops, OnnxOps(graph, parameters))), []
    if engine.scaling:
        shift, factor = (graph.add_constant(engine.scaling[key], np.float64) for key in ("input_shift", "input_factor"))
        scaled = graph.add_formula(lambda xp, x, s, f: (x - s) * f, graph.add_cast(x, np.float64), shift, factor)
        x = graph.add_cast(scaled, graph.dtype)
    inputs: Any = Tensor(x, (-1, engine.net.input_size))
    tensor: Any = inputs
    for layer in engine.net.root.layers:
        tensor, _ = layer.forward(context, tensor)
        outputs.append(tensor.name)
    if isinstance(engine.net, SparseCodeAutoencoder):
        outputs[-1] = cast(Tensor, engine.net.decoder.add_skip_term(context.ops, inputs, tensor)).name
    return outputs


def add_label(graph: Graph, scores: Name, classes: Any) -> Name:
    names = np.asarray(list(classes))
    names = names if names.dtype.kind in "biuf" else names.astype(str).astype(object)
    indices = graph.add_node("ArgMax", scores, axis=1, keepdims=0)
    return graph.add_node("Gather", graph.add_constant(names, names.dtype), indices)
