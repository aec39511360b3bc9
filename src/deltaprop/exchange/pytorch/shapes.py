"""Interpret a module for known argument shapes, or search for shapes that fit its layers."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate, pairwise, permutations
from operator import attrgetter
from typing import Any, NamedTuple, cast

import torch

from deltaprop.exchange.pytorch import tracing
from deltaprop.exchange.pytorch.inputs import InputStep
from deltaprop.exchange.pytorch.interpreter import Interpreter
from deltaprop.exchange.pytorch.steps import Chain
from deltaprop.exchange.pytorch.symbols import Shape, ShapeError

_MAX_CORRECTIONS = 3  # For each initial width, in addition to one per argument.


class Interpretation(NamedTuple):
    """A module's function, for arguments with rows of these `shapes`."""

    shapes: Sequence[Shape]
    inputs: InputStep
    chain: Chain  # It starts with `inputs`.
    output_size: int
    integer_sources: set[int]
    unused_parameter_count: int
    has_control_flow: bool

    @property
    def input_size(self) -> int:
        return sum(map(math.prod, self.shapes))


class _Failure(NamedTuple):
    completed_node_count: int
    message: str
    error: Exception

    @property
    def priority(self) -> tuple[bool, int]:
        """A wrong guess causes early failures and size mismatches in the first layer, so other failures come first."""
        is_mismatch = (
            isinstance(self.error, ShapeError) and self.error.is_first_layer and bool(self.error.missing_count)
        )
        return not is_mismatch, self.completed_node_count


type _Tracer = Callable[[tuple[Any, ...]], tracing.ModuleTrace]
"""`trace_module`, for one module and argument count."""


def interpret_module(module: Any, shapes: Sequence[Shape] | None) -> Interpretation:
    """If `shapes` is None, infer them, with as few of the optional arguments as possible."""
    failures: list[_Failure] = []
    for argument_count in [len(shapes)] if shapes else tracing.list_argument_counts(module):
        trace = cache(partial(tracing.trace_module, module, argument_count))
        result = _try_shapes(trace, shapes) if shapes else _infer_shapes(trace, module, argument_count)
        if isinstance(result, Interpretation):
            return result
        failures.append(result)
    failure = max(failures, key=attrgetter("priority"))
    hint = ". If the inferred input shapes are the cause, pass example_inputs"
    is_shape_error = not shapes and isinstance(failure.error, ShapeError | IndexError | RuntimeError)
    raise ValueError(failure.message + hint * is_shape_error) from failure.error


def list_argument_columns(shapes: Sequence[Shape]) -> list[range]:
    """Return each argument's columns in the network's inputs."""
    return [range(*bounds) for bounds in pairwise(accumulate(map(math.prod, shapes), initial=0))]


def _infer_shapes(trace: _Tracer, module: Any, argument_count: int) -> Interpretation | _Failure:
    """Try each size in the module as the width. Prefer the interpretation that uses the most parameters."""
    attributes = (value for child in module.modules() for value in vars(child).values())
    tensors = *module.parameters(), *module.buffers(), *filter(torch.is_tensor, attributes)
    widths = {size for tensor in tensors for size in tensor.shape}
    widths.add(sum(tensor.shape[-1] for tensor in tensors if tensor.ndim))  # For branches that read different columns.
    widths |= {len(child) for child in module.modules() if isinstance(child, torch.nn.ModuleList)}
    failures: list[_Failure] = []
    interpretations: list[Interpretation] = []
    for width in (*sorted(widths - {0, 1}), 1):  # One column would broadcast against any constant, so it is last.
        candidate: list[Shape] | None = [(width,)] * argument_count
        for _ in range(_MAX_CORRECTIONS + argument_count):
            result = _try_shapes(trace, cast(list[Shape], candidate))
            if isinstance(result, Interpretation):
                interpretations.append(result)
                break
            failures.append(result)
            if not (candidate := _correct_shapes(cast(list[Shape], candidate), result.error)):
                break
        if interpretations and not interpretations[-1].unused_parameter_count:
            break
    if not interpretations:
        return max(failures, key=attrgetter("priority"))
    best = min(interpretations, key=attrgetter("unused_parameter_count"))
    trimmed = _trim_shapes(best.shapes, {column.source for column in best.inputs.columns})
    if trimmed != best.shapes and isinstance(retried := _try_shapes(trace, trimmed), Interpretation):
        best = retried
    _validate_argument_split(trace, best)
    return best


def _validate_argument_split(trace: _Tracer, function: Interpretation) -> None:
    """Raise `ValueError` if moving a column from one argument to another gives a valid, different function."""

    def list_columns(interpretation: Interpretation) -> list[tuple[Any, ...]]:
        return [column._replace(table=None) for column in interpretation.inputs.columns]

    for source, target in permutations([index for index, shape in enumerate(function.shapes) if shape], 2):
        shapes = list(function.shapes)
        shapes[source], shapes[target] = (shapes[source][0] - 1,), (shapes[target][0] + 1,)
        if not shapes[source][0] or not isinstance(other := _try_shapes(trace, shapes), Interpretation):
            continue
        is_different = list_columns(other) != list_columns(function) or len(function.chain) != len(other.chain)
        if is_different and other.unused_parameter_count <= function.unused_parameter_count:
            raise ValueError(
                f"its arguments could have rows of shapes {function.shapes} or {shapes}. Pass example_inputs"
            )


def _try_shapes(trace: _Tracer, shapes: Sequence[Shape]) -> Interpretation | _Failure:
    """Control flow that depends on a shape takes one more trace for each value that it reads."""
    known_values: tuple[Any, ...] = ()
    completed_node_count = 0
    while True:
        try:
            graph, root, is_complete = trace(known_values)
        except ValueError as error:
            return _Failure(completed_node_count, str(error), error)
        interpreter = Interpreter(graph, root, shapes)
        try:
            if is_complete:
                output = interpreter.join_outputs(interpreter.run())
                chain = interpreter.symbols.get_chain(output)
                break
            known_values += (_validate_known_value(interpreter.run()),)
        except (ValueError, TypeError, IndexError, RuntimeError, AttributeError) as error:
            message = f"{interpreter.location}: {str(error).rstrip('.')}"
            if not is_complete and not isinstance(error, ShapeError):
                message += ". Control flow may depend on shapes, but not on the values of a tensor"
            return _Failure(len(interpreter.results), message, error)
        completed_node_count = len(interpreter.results)
    symbols, inputs = interpreter.symbols, cast(InputStep, chain[0])
    return Interpretation(
        shapes, inputs, chain, math.prod(output.shape), symbols.integer_sources, symbols.count_unused_parameters(),
        has_control_flow=bool(known_values),
    )  # fmt: skip


def _validate_known_value(value: Any) -> Any:
    if not isinstance(value, int | tuple):
        raise ValueError("it reads the value of a tensor")
    return value


def _trim_shapes(shapes: Sequence[Shape], sources: set[int]) -> list[Shape]:
    """Remove each argument's trailing columns that are not in `sources`."""
    return [
        shape and (max(sources.intersection(columns), default=columns.start) + 1 - columns.start,)
        for shape, columns in zip(shapes, list_argument_columns(shapes), strict=True)
    ]


def _correct_shapes(shapes: list[Shape], error: Exception) -> list[Shape] | None:
    """Return other shapes, if `error` depends on the width of an argument: the last whose last column is read."""
    if not isinstance(error, ShapeError):
        return None
    all_columns = list_argument_columns(shapes)
    indices = [index for index, columns in enumerate(all_columns) if shapes[index] and columns[-1] in error.sources]
    if not indices:
        return None
    index = indices[-1]
    if error.missing_count is None:  # An embedding of a whole argument suggests a vector of indices.
        return [*shapes[:index], (), *shapes[index + 1 :]] if error.sources == set(all_columns[index]) else None
    width = shapes[index][0] + error.missing_count
    return [*shapes[:index], (width,), *shapes[index + 1 :]] if width > 0 else None
