"""Apply a formula to tiles of its operands, either standalone or as the epilogue of a matmul."""

from collections.abc import Callable
from functools import partial

from deltaprop.backends.cuda.codegen import formulas
from deltaprop.backends.cuda.codegen.builder import ProgramTile
from deltaprop.backends.cuda.codegen.source import TritonValue
from deltaprop.backends.ir.operations import Map
from deltaprop.formulas.math import REDUCTIONS

type MainLoop = Callable[[ProgramTile, TritonValue], TritonValue]
"""Emits a matmul's loop over K for the tile's rows and the given columns, and returns the accumulator."""


def emit_map(operation: Map, emit_main_loop: MainLoop | None, tile: ProgramTile) -> None:
    """A row of several tiles takes one pass for each level of dependent reductions. Only the last pass stores."""
    builder, row, trace, spans = tile.builder, tile.row, operation.trace, operation.spans
    depths = formulas.compute_reduction_depths(trace)
    reductions = {node: name for node, (name, _) in enumerate(trace.nodes) if name in REDUCTIONS}
    pass_count = 1 if tile.column else max(depths[node] + (node not in reductions) for node in trace.outputs)
    results = list(zip(operation.results, trace.outputs, strict=True))
    lengths = builder.load_span(spans, row)[1] if spans else builder.add_argument(operation.columns)
    reduced: dict[int, TritonValue] = {}

    def load_input(column: TritonValue, index: int) -> TritonValue:
        if emit_main_loop and not index:
            return emit_main_loop(tile, column)
        operand = operation.operands[index - bool(emit_main_loop)]
        return builder.load_tile(operand, None if operand.rows == 1 else row, None if operand.columns == 1 else column)

    for depth in range(1, pass_count + 1):
        totals = {
            node: builder.emit_full((tile.config.block_m, 1), formulas.REDUCTION_IDENTITIES[name])
            for node, name in reductions.items()
            if depths[node] == depth and not tile.column
        }
        with tile.iterate_columns(builder.intrinsics.reduce_max(lengths) if spans else lengths) as column:
            evaluator = formulas.TileEvaluator(builder, trace, partial(load_input, column), column < lengths, reduced)
            for node, total in totals.items():
                operator = formulas.REDUCTION_OPERATORS[reductions[node]]
                total.assign(formulas.emit_primitive(builder, operator, total, evaluator.evaluate_node(node)))
            if depth == pass_count:
                values = [(result, evaluator.evaluate_node(node)) for result, node in results if node not in reductions]
                if tile.column:
                    totals = {node: evaluator.evaluate_node(node) for node in reductions}
                if not set(operation.results).isdisjoint(operation.operands):
                    builder.emit_barrier()  # In place: a thread may store an element that another has not yet loaded.
                for result, value in values:
                    builder.store_tile(result, row, column, value)
        reduced |= totals
    for result, node in results:
        if node in reductions:
            builder.store_tile(result, row, None, reduced[node])
