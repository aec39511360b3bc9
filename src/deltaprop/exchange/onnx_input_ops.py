"""The operations of the input layers, as ONNX nodes."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from deltaprop.exchange.onnx_graph import Graph, Name

if TYPE_CHECKING:
    from deltaprop.exchange.onnx_ops import Tensor


class OnnxInputOps:
    """A base class of `OnnxOps`."""

    graph: Graph

    def concatenate_columns(self, *ranges: tuple["Tensor", int, int]) -> "Tensor":
        slices = (self._add_slice(matrix.name, start, stop) for matrix, start, stop in ranges)
        (first, _, _), column_count = ranges[0], sum(stop - start for _, start, stop in ranges)
        return replace(first, name=self.graph.add_node("Concat", *slices, axis=1), shape=(first.shape[0], column_count))

    def take_rows(self, table: "Tensor", indices: "Tensor") -> "Tensor":
        """ONNX would wrap a negative index and truncate a fraction. Both become out of range, which is an error."""
        graph, row_count = self.graph, float(table.shape[0])
        checked = graph.add_formula(
            lambda xp, index, floor: xp.where((index == floor) & (index >= 0) & (index < row_count), index, row_count),
            indices.name,
            graph.add_node("Floor", indices.name),
        )
        vector = graph.add_node("Squeeze", graph.add_cast(checked, np.int64), graph.add_constant([1], np.int64))
        return replace(indices, name=graph.add_node("Gather", table.name, vector), shape=(-1, table.shape[1]))

    def piecewise_linear(self, x: "Tensor", bin_weights: "Tensor") -> "Tensor":
        graph, (bins, columns), bin_axis = self.graph, bin_weights.shape, self.graph.add_constant([1], np.int64)
        terms = graph.add_formula(  # (rows, bins, columns)
            lambda xp, x, b, w: (xp.minimum(xp.maximum(x * bins - b, 0), 1) - (1 - (b + 0.5) / bins)) * w,
            graph.add_node("Unsqueeze", self._add_slice(x.name, 0, columns), bin_axis),
            graph.add_constant(np.arange(bins)[:, None]),
            bin_weights.name,
        )
        sums = graph.add_node("ReduceSum", terms, bin_axis, keepdims=0)
        return replace(x, name=graph.add_node("Concat", sums, self._add_slice(x.name, columns, x.shape[1]), axis=1))

    def _add_slice(self, matrix: Name, start: int, stop: int) -> Name:
        return self.graph.add_node("Slice", matrix, *(self.graph.add_constant([n], np.int64) for n in (start, stop, 1)))
