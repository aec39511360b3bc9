"""Trace a formula: call it with symbols and record its operations."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, NoReturn

import numpy as np

from deltaprop.formulas.math import PRIMITIVES, REDUCTIONS, Formula, Value

LEAVES = ("input", "constant", "integer")

type Node = tuple[str, tuple[int, ...]]
"""An operation and the node indices of its arguments.

A leaf has one argument: an input index, a constant index, or the integer itself.
"""


class Trace(NamedTuple):
    """A formula's expression graph. Floats are stored in `constants`, so changing one recompiles no kernel."""

    nodes: tuple[Node, ...]
    outputs: tuple[int, ...]
    constants: tuple[float, ...]

    def find_dependencies(self, indices: Iterable[int]) -> set[int]:
        """Return `indices` and the indices of all nodes that they depend on."""
        dependencies = set(indices)
        for index, (operation, arguments) in reversed(list(enumerate(self.nodes))):
            if index in dependencies and operation not in LEAVES:
                dependencies.update(arguments)
        return dependencies

    def select_outputs(self, outputs: Sequence[int]) -> "Trace":
        """Return the trace of only these outputs, without dead nodes."""
        output_nodes = [self.outputs[output] for output in outputs]
        new_indices = {old: new for new, old in enumerate(sorted(self.find_dependencies(output_nodes)))}
        nodes = tuple(
            (operation, arguments if operation in LEAVES else tuple(new_indices[index] for index in arguments))
            for operation, arguments in (self.nodes[old] for old in new_indices)
        )
        return Trace(nodes, tuple(new_indices[index] for index in output_nodes), self.constants)

    @property
    def used_inputs(self) -> set[int]:
        return {arguments[0] for operation, arguments in self.nodes if operation == "input"}

    @property
    def has_row_reduction(self) -> bool:
        """Whether one unit's result depends on other units of the same sample."""
        return any(operation in REDUCTIONS for operation, _ in self.nodes)


def trace(formula: Formula, n_inputs: int) -> Trace:
    """Trace `formula(xp, *inputs)`."""
    tracer = Tracer()
    results = formula(tracer, *(tracer.add_node("input", index) for index in range(n_inputs)))
    outputs = tuple(
        tracer.to_symbol(result).index for result in (results if isinstance(results, tuple) else (results,))
    )
    return Trace(tuple(tracer.node_indices), outputs, tuple(tracer.constants)).select_outputs(range(len(outputs)))


class Tracer:
    """The `xp` of a trace. It eliminates common subexpressions."""

    def __init__(self) -> None:
        self.node_indices: dict[Node, int] = {}
        self.constants: list[float] = []
        self._per_unit: set[int] = set()  # The nodes that can differ along a row.

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name not in PRIMITIVES:
            raise AttributeError(f"There is no xp.{name}. {_SUPPORTED_OPERATIONS}")
        return partial(self.apply, name)

    def apply(self, operation: str, *values: Value) -> "Symbol":
        return self.add_node(operation, *(self.to_symbol(value).index for value in values))

    def add_node(self, operation: str, *arguments: int) -> "Symbol":
        index = self.node_indices.setdefault((operation, arguments), len(self.node_indices))
        if operation in REDUCTIONS:
            if arguments[0] not in self._per_unit:  # A kernel would count it once for each unit, and NumPy once.
                raise TypeError(
                    f"xp.{operation} needs a value for each unit, not a scalar or a reduction. "
                    "A cost's `value` returns each output's term, and the engine sums them."
                )
        elif operation == "input" or (operation not in LEAVES and not self._per_unit.isdisjoint(arguments)):
            self._per_unit.add(index)
        return Symbol(self, index)

    def to_symbol(self, value: Value) -> "Symbol":
        if isinstance(value, Symbol):
            return value
        if not isinstance(value, Real):
            raise TypeError(f"A formula's operands must be its arguments or scalars, not {type(value).__name__}.")
        if isinstance(value, int) and abs(value) <= 2:
            return self.add_node("integer", int(value))
        self.constants.append(float(value))
        return self.add_node("constant", len(self.constants) - 1)


_SUPPORTED_OPERATIONS = f"A formula can use arithmetic, comparisons and xp.{', xp.'.join(PRIMITIVES)}."
_NUMPY_EQUIVALENTS = {name: name for name in PRIMITIVES} | {
    "absolute": "abs",
    "clip": "minimum and xp.maximum",
    "sum": "row_sum",
    "max": "row_max",
}
_OPERATORS = ("add", "subtract", "multiply", "divide", "less", "less_equal", "greater", "greater_equal", "equal")


def _raise_numpy_call(name: str) -> NoReturn:
    hint = f"Use xp.{_NUMPY_EQUIVALENTS[name]} instead." if name in _NUMPY_EQUIVALENTS else _SUPPORTED_OPERATIONS
    raise TypeError(f"A formula cannot call np.{name}, because it is compiled. {hint}")


def _create_operator(operation: str, *, reflected: bool = False) -> Callable[["Symbol", Value], Any]:
    def method(self: "Symbol", other: Value) -> "Symbol":
        return self.tracer.apply(operation, *((other, self) if reflected else (self, other)))

    return method


class Symbol:
    """Represents a matrix while a formula is traced."""

    def __init__(self, tracer: Tracer, index: int) -> None:
        self.tracer, self.index = tracer, index

    __add__, __radd__ = _create_operator("add"), _create_operator("add", reflected=True)
    __sub__, __rsub__ = _create_operator("subtract"), _create_operator("subtract", reflected=True)
    __mul__, __rmul__ = _create_operator("multiply"), _create_operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _create_operator("divide"), _create_operator("divide", reflected=True)
    __lt__, __le__ = _create_operator("less"), _create_operator("less_equal")
    __gt__, __ge__ = _create_operator("greater"), _create_operator("greater_equal")
    __eq__, __ne__ = _create_operator("equal"), _create_operator("not_equal")
    __and__, __or__ = _create_operator("and"), _create_operator("or")
    __hash__ = None  # type: ignore[assignment]

    def __pos__(self) -> "Symbol":
        return self

    def __neg__(self) -> "Symbol":
        return self.tracer.apply("negative", self)

    def __abs__(self) -> "Symbol":
        return self.tracer.apply("abs", self)

    def __invert__(self) -> "Symbol":
        return self.tracer.apply("equal", self, 0)

    def __pow__(self, exponent: Value) -> Value:
        # Integer powers expand to products, which is exact and allows a negative base.
        if isinstance(exponent, Symbol) or exponent != int(exponent):
            return self.tracer.exp(exponent * self.tracer.log(self))
        if exponent < 0:
            return 1 / self**-exponent
        if exponent < 2:
            return self if exponent else self.tracer.to_symbol(1)
        root = self ** (exponent // 2)
        return root * root * self if exponent % 2 else root * root

    def __rpow__(self, base: Value) -> "Symbol":
        return self.tracer.exp(self * self.tracer.log(base))

    def __bool__(self) -> NoReturn:
        raise TypeError(
            "A formula cannot branch on its values with if, and, or, min or max, because it is compiled. "
            "Use xp.where(condition, x, y), xp.minimum or xp.maximum instead."
        )

    def __float__(self) -> NoReturn:
        raise TypeError(f"A formula cannot call the math module, because it is compiled. {_SUPPORTED_OPERATIONS}")

    def __array_function__(self, function: Callable[..., Any], *_: object) -> NoReturn:
        _raise_numpy_call(function.__name__)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *values: Value, **_: object) -> "Symbol":
        if ufunc.__name__ not in _OPERATORS or method != "__call__":
            _raise_numpy_call(ufunc.__name__)
        # A NumPy scalar to the left of an operator arrives here, from a comparison as a 0-d array.
        return self.tracer.apply(ufunc.__name__, *(v[()] if isinstance(v, np.ndarray) else v for v in values))
