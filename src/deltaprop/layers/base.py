"""The `Layer` interface, and the deferred gradients that fuse a backward pass across layers."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

from deltaprop.backends.ops import CACHE_LINE_BYTES, Matrix, Ops, Region
from deltaprop.formulas.activations import Activation
from deltaprop.formulas.math import Formula, Math, Value
from deltaprop.formulas.naming import get_formula_name
from deltaprop.layers.parameters import Parameter, ParameterAllocator, ParameterSpec

BATCH_ROW_COUNT = "batch_row_count"
"""The array that holds the row count of a batch that is processed in parts."""


class Deferred:
    """A matrix whose operation is issued only when its consumer supplies the epilogue.

    Back ends do not fuse operations, so a layer returns its gradients in this form. The layer below then applies σ' in
    the same kernel, and the optimizer updates a parameter without storing its gradient.

    Args:
        operation: `ops.matmul` or `ops.column_sums`, or any callable with their trailing arguments.
        arguments: The operation's arguments before its formula.
    """

    def __init__(self, operation: Callable[..., tuple[Matrix, ...]], *arguments: Matrix) -> None:
        self._operation, self._arguments = operation, arguments

    def evaluate(self, formula: Formula, *operands: Matrix, out: Sequence[Matrix] = ()) -> tuple[Matrix, ...]:
        """Issue the operation and return `formula(xp, matrix, *operands)`."""
        return self._operation(*self._arguments, formula, *operands, out=out)

    def materialize(self) -> Matrix:
        """Issue the operation and return the matrix."""
        return self.evaluate(lambda xp, matrix: matrix)[0]

    def compose(self, formula: Formula, *operands: Matrix) -> "Deferred":
        """Return `formula(xp, matrix, *operands)`, still deferred."""

        def evaluate(outer: Formula, *outer_operands: Matrix, out: Sequence[Matrix]) -> tuple[Matrix, ...]:
            def apply_both(xp: Math, matrix: Value, *values: Value) -> Value:
                return outer(xp, formula(xp, matrix, *values[: len(operands)]), *values[len(operands) :])

            return self.evaluate(apply_both, *operands, *outer_operands, out=out)

        return Deferred(evaluate)

    def __add__(self, other: "Deferred") -> "Deferred":
        def evaluate(formula: Formula, *operands: Matrix, out: Sequence[Matrix]) -> tuple[Matrix, ...]:
            return self.compose(lambda xp, x, y: x + y, other.materialize()).evaluate(formula, *operands, out=out)

        return Deferred(evaluate)


class Materialized(Deferred):
    """An existing matrix, where a `Deferred` is expected."""

    def __init__(self, ops: Ops, matrix: Matrix) -> None:
        super().__init__(lambda formula, *operands, out: ops.map(formula, matrix, *operands, out=out))
        self._matrix = matrix

    def materialize(self) -> Matrix:
        return self._matrix


type Gradients = dict[Parameter, Deferred]
"""Each parameter's gradient, summed over the batch. Updates run between evaluations, so none may read a parameter."""

type SavedState = tuple[Any, ...]
"""What `forward` passes to `backward`: matrices with one row per sample, in nested tuples."""


class StepConfig(NamedTuple):
    """The options of a training step that change its program."""

    dropout: float = 0.0
    max_cost_term: float = math.inf  # Clips each output's term in the reported cost.
    scheduled: bool = False  # Whether the step has coefficients, including REGULARIZATION_SCALE.
    is_partial_batch: bool = False  # Whether other steps or ranks process more rows of the same batch.
    is_training: bool = False  # Whether `Dropout` is active and `BatchNorm` uses the batch's statistics.
    is_full_batch: bool = False  # Whether the batch's statistics replace their moving averages, as under L-BFGS.


class BatchSum(NamedTuple):
    """A call of `Context.sum_batch`. If the batch is processed in parts, the array named `array` holds the sums."""

    array: str
    layer: "Layer"
    matrices: tuple[Matrix, ...]

    def get_region(self, index: int) -> Region:
        """Return the layout of the sums of `matrices[index]`. The stride is aligned in every dtype."""
        stride = -(-self.layer.output_size // CACHE_LINE_BYTES) * CACHE_LINE_BYTES
        return Region(index * stride, 1, self.layer.output_size, stride)


@dataclass
class Context:
    """The state of one forward and backward pass.

    Attributes:
        ops: The back end's operations.
        config: None outside training.
        regularization_scale: One operand that multiplies dropout probabilities and penalties, or none.
        dropout: The dropout probability of each `Dense.index`.
        penalties: Terms that layers add to each sample's cost.
        intermediates: ("z" | "a" | "delta", `Dense.index`) to that matrix.
        batch_sums: The calls of `sum_batch` so far.
        state_updates: Functions that overwrite non-trainable state. They run once per batch, after the backward pass.
    """

    ops: Ops
    config: StepConfig | None = None
    regularization_scale: Sequence[Matrix] = ()
    dropout: Mapping[int, float] = field(default_factory=dict)
    penalties: list[Matrix] = field(default_factory=list)
    intermediates: dict[tuple[str, int], Matrix] = field(default_factory=dict)
    batch_sums: list[BatchSum] = field(default_factory=list)
    state_updates: list[Callable[[], object]] = field(default_factory=list)

    @property
    def is_training(self) -> bool:
        """Whether this pass is part of `fit`."""
        return self.config is not None and self.config.is_training

    @property
    def is_partial_batch(self) -> bool:
        """Whether other steps or ranks process more rows of the same batch."""
        return self.config is not None and self.config.is_partial_batch

    @cached_property
    def row_count(self) -> Matrix:
        """The number of rows in the whole batch, as a scalar."""
        if self.is_partial_batch:
            return self.ops.bind_matrix(BATCH_ROW_COUNT, Region(0, 1, 1, CACHE_LINE_BYTES))
        (ones,) = self.ops.map(lambda xp, column: 1 + 0 * column, self.ops.random_uniform(1, 0))
        return Deferred(self.ops.column_sums, ones).materialize()

    def sum_batch(self, layer: "Layer", *matrices: Matrix) -> list[Deferred]:
        """Return the column sums over the whole batch, on all ranks, of matrices with `layer.output_size` columns.

        If the batch is processed in parts, each call costs one more pass over it.
        """
        ops, call = self.ops, BatchSum(f"batch_sums.{len(self.batch_sums)}", layer, matrices)
        self.batch_sums.append(call)
        if not self.is_partial_batch:
            return [Deferred(ops.column_sums, matrix) for matrix in matrices]
        return [Materialized(ops, ops.bind_matrix(call.array, call.get_region(i))) for i in range(len(matrices))]


class Layer(ABC):
    """An immutable description of a differentiable function. Subclass it as a frozen dataclass with hashable fields.

    Attributes:
        input_size: The number of input columns. `build` sets it.
        parameters: The allocated parameters, by the names of `declare_parameters`. `build` sets them.
        qualified_name: The path and the class, such as `layers[1][0] (LayerNorm)`. `build` sets it.
    """

    input_size: int
    parameters: Mapping[str, Parameter]
    qualified_name: str

    @property
    def accepts_sparse_inputs(self) -> bool:
        """Whether the inputs are used only as the left operand of a matmul."""
        return False

    @property
    def output_size(self) -> int:
        """The number of output columns."""
        return self.input_size

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        """Return the layer's parameters and state, given `self.input_size`."""
        return {}

    @abstractmethod
    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        """Return the outputs, (batch_size, output_size), and what `backward` needs."""

    @abstractmethod
    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """Given ∂C/∂outputs, return ∂C/∂inputs and the gradient of each trainable parameter."""

    def update_state(self, ops: Ops, sums: Gradients) -> None:  # noqa: B027
        """Update non-trainable state after a batch that was processed in parts, from the sums over those parts."""

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        """Return a copy that has `input_size` and `parameters`."""
        layer = object.__new__(type(self))
        qualified_name = f"{allocator.scope} ({type(self).__name__})"
        vars(layer).update(vars(self), input_size=input_size, qualified_name=qualified_name)
        specs = layer.declare_parameters()
        vars(layer)["parameters"] = {name: allocator.allocate(name, spec) for name, spec in specs.items()}
        return layer

    def walk(self) -> Iterator["Layer"]:
        """Yield this layer and its descendants in forward order."""
        yield self


def validate_flags(layer: Layer, *names: str) -> None:
    """Raise `ValueError` unless each of these fields is a bool."""
    for name in names:
        if not isinstance(value := getattr(layer, name), bool):
            raise ValueError(f"{name} must be True or False, not {value!r}.")


def compute_signature(value: object) -> Hashable:
    """Return a key that is equal for two unbuilt layer trees only if they compute the same function."""
    if isinstance(value, (tuple, list)):
        return tuple(map(compute_signature, value))
    if isinstance(value, Layer):
        return type(value), *map(compute_signature, vars(value).values())
    return get_formula_name(value) if isinstance(value, Activation) else value
