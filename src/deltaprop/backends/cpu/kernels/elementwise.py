"""The map kernel: it evaluates a traced formula on a block of a matrix, standalone or as a matmul epilogue."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

from deltaprop.backends.cpu.codegen import elementary
from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, KernelInvocation, MatrixPointer, sizeof
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.values import I32, Float, Int
from deltaprop.backends.noise import NOISE_BITS, generate_noise_bits
from deltaprop.formulas.math import REDUCTIONS
from deltaprop.formulas.tracing import LEAVES, Trace

type InputType = Literal["matrix", "column", "coefficient", "noise", "unused"]

_SHORT_ROW_UNROLL = 4  # A reduction over one short row is latency-bound, so several rows are interleaved.


def _cast_predicate(predicate: Callable[[Float, Float], Int]) -> Callable[[Float, Float], Float]:
    # LLVM folds the 1.0 or 0.0 back into a mask when `where` consumes it.
    return lambda x, y: x.coerce(1).where(predicate(x, y), 0)


_LOWERINGS: dict[str, Callable[..., Float]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": abs,
    "less": _cast_predicate(operator.lt),
    "less_equal": _cast_predicate(operator.le),
    "greater": _cast_predicate(operator.gt),
    "greater_equal": _cast_predicate(operator.ge),
    "equal": _cast_predicate(Float.equals),
    "not_equal": _cast_predicate(Float.not_equals),
    "and": _cast_predicate(lambda x, y: x.not_equals(0) & y.not_equals(0)),
    "or": _cast_predicate(lambda x, y: x.not_equals(0) | y.not_equals(0)),
    "where": lambda condition, x, y: x.where(condition.not_equals(0), y),
    "maximum": lambda x, y: x.clamp_min(y).where(y.equals(y), y),
    "minimum": lambda x, y: x.clamp_max(y).where(y.equals(y), y),
    "sign": lambda x: x.coerce(1).apply_intrinsic("copysign", x.ir).where(abs(x) > 0, x),
    "sqrt": lambda x: x.apply_intrinsic("sqrt"),
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")},
}
_REDUCERS: dict[str, tuple[Callable[[Float, Float], Float], float]] = {
    "row_sum": (operator.add, 0),
    "row_max": (_LOWERINGS["maximum"], -math.inf),
}


class _VectorSlice(NamedTuple):
    """The elements in one vector: `width` columns from each of `rows`, concatenated. `mask` marks the valid lanes."""

    rows: list[Int]
    width: int
    column: Int
    mask: Int | None


def emit_map(
    trace: Trace, input_types: tuple[InputType, ...], builder: FunctionBuilder, call: KernelInvocation
) -> None:
    """Arguments: a `MatrixPointer` per input and output, then one word per constant.

    A null first input denotes the accumulators of the calling matmul.
    """
    emitter = _MapEmitter(builder, call, trace, input_types)
    rows, column_count, previous_width = (call.row_start, call.row_stop), call.column_stop, -1
    for width in (max(builder.lanes // _SHORT_ROW_UNROLL, 1), builder.lanes) if trace.has_row_reduction else ():
        has_width = (column_count > previous_width) & (column_count <= width)
        with builder.if_then(has_width), builder.for_range(*rows, _SHORT_ROW_UNROLL) as row:
            group = [(row + i).clamp_max(call.row_stop - 1) for i in range(_SHORT_ROW_UNROLL)]  # The last may repeat.
            mask = builder.mask_first_lanes(column_count).shuffle([*range(width)] * len(group))
            emitter.store_outputs({}, group, width, call.column_start, mask)
        previous_width = width
    with builder.if_then(column_count > previous_width), builder.for_range(*rows) as row:
        store_outputs = partial(emitter.store_outputs, emitter.reduce_row(row, column_count), [row], builder.lanes)
        builder.for_each_vector(call.column_start, column_count, store_outputs)


class _MapEmitter:
    """Emits a formula for one vector at a time. `values` maps the nodes already emitted to their LLVM values."""

    def __init__(
        self, builder: FunctionBuilder, call: KernelInvocation, trace: Trace, input_types: tuple[InputType, ...]
    ) -> None:
        self.builder, self.trace, self.input_types = builder, trace, input_types
        self.context = context = builder.load_context(call)
        matrices, _ = builder.load_arguments(call, len(input_types) + len(trace.outputs))
        self.inputs, self.outputs = matrices[: len(input_types)], matrices[len(input_types) :]
        constants = call.arguments + sizeof(MatrixPointer) * len(matrices)
        self.scalars: dict[int, Float] = {}
        for node, (operation, (index, *_)) in enumerate(trace.nodes):
            if operation == "integer":
                self.scalars[node] = builder.zeros.coerce(index)
            elif operation == "constant":
                self.scalars[node] = builder.load_splat(constants, WORD_BYTES * index)
            elif operation == "input" and input_types[index] == "coefficient":
                self.scalars[node] = builder.load_splat(context.coefficients, self.inputs[index].address)
        if input_types[0] == "matrix":  # Selected at run time, so that an epilogue and a standalone map are one kernel.
            (address, stride), is_standalone = self.inputs[0], self.inputs[0].address.not_equals(0)
            address = address.where(is_standalone, context.accumulators)
            self.inputs[0] = MatrixPointer(address, stride.where(is_standalone, context.accumulator_stride))

    def store_outputs(
        self, row_invariants: dict[int, Float], rows: list[Int], width: int, column: Int, mask: Int | None
    ) -> None:
        """Store the outputs with zero padding. All are computed before any store, as an output may alias an input."""
        builder, elements, values = self.builder, _VectorSlice(rows, width, column, mask), dict(row_invariants)
        results = [self._evaluate_node(node, elements, values) for node in self.trace.outputs]
        for node, result, output in zip(self.trace.outputs, results, self.outputs, strict=True):
            is_column = self.trace.nodes[node][0] in REDUCTIONS
            output_width, offset = (1, 0) if is_column else (width, column * builder.itemsize)
            padded = result if is_column or mask is None else result.where(mask, 0)
            for i, row in enumerate(rows):
                lanes = [i * width + lane if lane < output_width else padded.lanes for lane in range(builder.lanes)]
                builder.store(padded.shuffle(lanes, padded.coerce(0)), output.locate_row(row), offset)

    def reduce_row(self, row: Int, column_count: Int) -> dict[int, Float]:
        """Emit one pass over a multi-vector row per reduction. Return the nodes that are constant along the row."""
        values = dict(self.scalars)
        for node, (operation, arguments) in enumerate(self.trace.nodes):
            if operation in REDUCTIONS:
                values[node] = self._emit_reduction_loop(node, row, column_count, values)
            elif operation not in LEAVES and all(argument in values for argument in arguments):
                values[node] = _LOWERINGS[operation](*(values[argument] for argument in arguments))
        return values

    def _emit_reduction_loop(self, node: int, row: Int, column_count: Int, values: dict[int, Float]) -> Float:
        (combine, identity), lanes = _REDUCERS[self.trace.nodes[node][0]], self.builder.lanes
        total = StackVariable(self.builder.zeros.coerce(identity))

        def accumulate_vector(column: Int, mask: Int | None) -> None:
            elements = _VectorSlice([row], lanes, column, mask)
            total.value = combine(total.value, self._evaluate_reduction_input(node, elements, dict(values)))

        self.builder.for_each_vector(0, column_count, accumulate_vector)
        return total.value.reduce_lanes(combine, lanes)

    def _evaluate_node(self, node: int, elements: _VectorSlice, values: dict[int, Float]) -> Float:
        if node not in values:
            operation, arguments = self.trace.nodes[node]
            if node in self.scalars:
                values[node] = self.scalars[node].shuffle([0] * elements.width * len(elements.rows))
            elif operation == "input":
                values[node] = self._load_input(arguments[0], elements)
            elif operation in REDUCTIONS:  # The vector holds complete rows.
                terms = self._evaluate_reduction_input(node, elements, values)
                values[node] = terms.reduce_lanes(_REDUCERS[operation][0], elements.width)
            else:
                values[node] = _LOWERINGS[operation](*(self._evaluate_node(n, elements, values) for n in arguments))
        return values[node]

    def _evaluate_reduction_input(self, node: int, elements: _VectorSlice, values: dict[int, Float]) -> Float:
        operation, (argument,) = self.trace.nodes[node]
        terms = self._evaluate_node(argument, elements, values)
        return terms if elements.mask is None else terms.where(elements.mask, _REDUCERS[operation][1])

    def _load_input(self, index: int, elements: _VectorSlice) -> Float:
        builder, (address, stride), (rows, width, column, _) = self.builder, self.inputs[index], elements
        if self.input_types[index] == "column":
            vectors = [builder.load_splat(address, row * stride) for row in rows]
        elif self.input_types[index] == "noise":
            vectors = [self._generate_noise(row, column, stream=address) for row in rows]
        else:
            vectors = [builder.load_vector(address + row * stride, column * builder.itemsize) for row in rows]
        vectors = [vector.shuffle(range(width)) for vector in vectors]
        while len(vectors) > 1:
            vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(vectors[::2], vectors[1::2], strict=True)]
        return vectors[0]

    def _generate_noise(self, row: Int, column: Int, stream: Int) -> Float:
        builder, counter = self.builder, self.context.rng_offset + self.context.batch_start + row
        counters, columns, streams = (x.cast("trunc", I32).splat(builder.lanes) for x in (counter, column, stream))
        bits: Int = generate_noise_bits(counters, columns + builder.lane_indices, streams)
        return bits.to_float(builder.itemsize) * 2.0**-NOISE_BITS
