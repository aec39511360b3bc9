"""Symbolic tensors. A shape operation runs on a real tensor of element indices, so PyTorch defines its meaning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, cast

import torch

from deltaprop.exchange.pytorch.inputs import InputColumn, InputStep, unify_inputs
from deltaprop.exchange.pytorch.steps import Chain, Step, Weight, concatenate_chains, create_selection

ROW_COUNT = 7
"""The batch size of symbolic tensors."""

type Shape = tuple[int, ...]
"""The shape of one row of a tensor."""


@dataclass(eq=False)
class SymbolicTensor:
    """A tensor whose elements are columns of the outputs of `chain`. An in-place operation overwrites the fields.

    Attributes:
        chain: Empty before the first layer. The columns are then those of `SymbolTable.input_columns`.
        column_count: The number of outputs of `chain`, or 0 if it is empty.
        elements: Has the tensor's shape. Each element is column · ROW_COUNT + row.
        is_integer: Whether it was cast to an integer dtype.
    """

    chain: Chain
    column_count: int
    elements: Any
    is_integer: bool = False

    @property
    def shape(self) -> Shape:
        return tuple(self.elements.shape[1:])

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple((self.elements[0].flatten() // ROW_COUNT).tolist())


class ShapeError(ValueError):
    """A layer does not fit the arguments' shapes. Shape inference uses the attributes.

    Attributes:
        sources: The numeric input columns that the layer reads, or the indices that an embedding does.
        missing_count: The number of columns that it lacks. It is negative for an excess, and None if the layer is an
            embedding of a whole argument.
        is_first_layer: Whether it reads the inputs directly.
    """

    def __init__(self, message: str, sources: set[int], missing_count: int | None, is_first_layer: bool = True) -> None:
        super().__init__(message)
        self.sources, self.missing_count, self.is_first_layer = sources, missing_count, is_first_layer


class SymbolTable:
    """The state of one interpretation of a graph.

    Attributes:
        input_columns: The input columns, followed by each scaled or embedded column that was derived from them.
        arguments: The arguments of `forward`.
        integer_sources: The input columns that are embedded without a cast, so their arguments must be integers.
    """

    def __init__(self, shapes: Sequence[Shape], parameter_names: dict[int, str]) -> None:
        self.input_columns: list[InputColumn] = []
        self.integer_sources: set[int] = set()
        self.arguments: list[SymbolicTensor] = []
        for shape in shapes:
            sources = range(len(self.input_columns), len(self.input_columns) + math.prod(shape))
            self.arguments.append(self.create_input_symbol(list(map(InputColumn, sources)), shape))
        self._parameter_names, self._used_tensors = parameter_names, dict[int, Any]()

    def create_input_symbol(self, columns: Sequence[InputColumn], shape: Shape) -> SymbolicTensor:
        self.input_columns += columns
        return SymbolicTensor((), 0, _create_elements(shape) + (len(self.input_columns) - len(columns)) * ROW_COUNT)

    def list_input_columns(self, x: SymbolicTensor) -> list[InputColumn]:
        """Return the columns of `x`, or none if it follows a layer."""
        return [] if x.chain else [self.input_columns[column] for column in x.columns]

    def get_chain(self, x: SymbolicTensor) -> Chain:
        """Return the steps whose outputs are exactly the flattened rows of `x`."""
        if x.is_integer:
            raise ValueError("its input was cast to an integer dtype, which is supported only for an embedding")
        if x.chain:
            return *x.chain, *create_selection(x.columns, x.column_count)
        return (InputStep(tuple(self.list_input_columns(x))),)

    def append_step(self, x: SymbolicTensor, step: Step, shape: Shape | None = None) -> SymbolicTensor:
        return create_symbol((*self.get_chain(x), step), x.shape if shape is None else shape)

    def join_symbols(self, symbols: Sequence[SymbolicTensor]) -> list[SymbolicTensor]:
        """Return equal tensors that are columns of one chain, which concatenates the chains of `symbols`."""
        if len({(symbol.chain, symbol.is_integer) for symbol in symbols}) == 1:
            return list(symbols)
        chain = concatenate_chains(unify_inputs([self.get_chain(symbol) for symbol in symbols]))
        *starts, column_count = accumulate((math.prod(symbol.shape) for symbol in symbols), initial=0)
        return [
            SymbolicTensor(chain, column_count, _create_elements(symbol.shape) + start * ROW_COUNT)
            for symbol, start in zip(symbols, starts, strict=True)
        ]

    def _list_preserved_columns(self, x: SymbolicTensor) -> Sequence[InputColumn]:
        """Return the input columns whose number may determine the size of `x`."""
        return cast(InputStep, x.chain[0]).columns if x.chain else self.list_input_columns(x)

    def count_unused_parameters(self) -> int:
        return len(self._parameter_names.keys() - self._used_tensors)

    def validate_shape(self, x: SymbolicTensor, shape: Sequence[int]) -> None:
        """Raise `ShapeError` unless `x` is a matrix whose rows have this shape."""
        if len(shape) != 1 or x.shape != tuple(shape):
            message = f"expected a matrix with rows of shape {tuple(shape)}, but its input has rows of shape {x.shape}"
            columns = self._list_preserved_columns(x)
            sources, size = {column.source for column in columns if not column.table}, math.prod(x.shape)
            missing_count = math.prod(shape) - size
            if len(columns) > len(sources) > 0 and not any(column.table for column in columns):
                missing_count = missing_count * len(sources) // size  # A positional encoding multiplies the size.
            raise ShapeError(message, sources, missing_count, is_first_layer=not x.chain)

    def claim_weight(self, tensor: Any) -> Weight:
        """Return the values of a constant, a parameter or its transpose. Each may be claimed once."""
        if not torch.is_tensor(tensor):
            raise ValueError("its weights are computed from the inputs")
        base = tensor if tensor._base is None or id(tensor) in self._parameter_names else tensor._base
        if tensor.requires_grad and not (base.is_leaf and base.numel() == tensor.numel()):
            raise ValueError("its weights are computed from a parameter, and parametrizations are not supported")
        name = self._parameter_names.get(id(base), "a tensor")
        if id(base) in self._used_tensors:
            raise ValueError(f"{name} is used more than once, and shared weights are not supported")
        self._used_tensors[id(base)] = base  # The reference keeps the id unique.
        return Weight(tensor.numpy(force=True), not tensor.requires_grad, name, id(base))


def create_symbol(chain: Chain, shape: Shape) -> SymbolicTensor:
    return SymbolicTensor(chain, math.prod(shape), _create_elements(shape))


def preserves_rows(elements: Any) -> bool:
    """Return whether each row of `elements` has the same columns, taken from that row."""
    if elements.shape[:1] != (ROW_COUNT,) or elements.dtype != torch.int64:
        return False
    matrix = elements.reshape(ROW_COUNT, elements[0].numel())
    return bool(torch.equal(matrix, matrix[0] // ROW_COUNT * ROW_COUNT + torch.arange(ROW_COUNT)[:, None]))


def _create_elements(shape: Shape) -> Any:
    return (torch.arange(math.prod(shape)) * ROW_COUNT + torch.arange(ROW_COUNT)[:, None]).reshape(ROW_COUNT, *shape)
