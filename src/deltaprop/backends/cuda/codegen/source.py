"""Emit the source of a Triton function line by line, through overloaded Python operators."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

INFINITY, MINUS_INFINITY = 'float("inf")', 'float("-inf")'


def _overload(template: str) -> Callable[["TritonValue", Any], "TritonValue"]:
    return lambda value, other: value.writer.emit_value(template.format(value, other))


class TritonValue:
    """A variable of the generated function. A Python number or string used as an operand is emitted verbatim."""

    def __init__(self, writer: "TritonWriter", name: str) -> None:
        self.writer, self.name = writer, name

    __add__, __sub__, __mul__ = _overload("{} + {}"), _overload("{} - {}"), _overload("{} * {}")
    __floordiv__, __mod__, __rshift__ = _overload("{} // {}"), _overload("{} % {}"), _overload("{} >> {}")
    __and__, __or__, __xor__ = _overload("{} & {}"), _overload("{} | {}"), _overload("{} ^ {}")
    __lt__, __le__ = _overload("{} < {}"), _overload("{} <= {}")
    __gt__, __ge__ = _overload("{} > {}"), _overload("{} >= {}")
    eq, ne = _overload("{} == {}"), _overload("{} != {}")
    to, bitcast = _overload("{}.to({})"), _overload("{}.to({}, bitcast=True)")

    def __getitem__(self, index: tuple[slice | None, ...]) -> "TritonValue":
        return self.writer.emit_value(f"{self}[{', '.join(':' if axis else 'None' for axis in index)}]")

    def __str__(self) -> str:
        return self.name

    def assign(self, value: "TritonValue") -> None:
        """Update a loop-carried variable. The shape and dtype must stay the same."""
        self.writer.emit_line(f"{self} = {value}")


class TritonNamespace:
    """Each attribute is a function that emits a call to `prefix` + the attribute's name."""

    def __init__(self, writer: "TritonWriter", prefix: str) -> None:
        self._writer, self._prefix = writer, prefix

    def __getattr__(self, name: str) -> Callable[..., TritonValue]:
        return partial(self._writer.emit_call, self._prefix + name)


class TritonWriter:
    """`arguments` are passed at launch, so their values are not in the source and cause no recompilation."""

    def __init__(self, *parameters: str) -> None:
        self.tl = TritonNamespace(self, "tl.")
        self.intrinsics = TritonNamespace(self, "")  # `DeviceContext.kernel_globals`, which the interpreter replaces.
        self.arguments: dict[Hashable, int] = {}
        self._parameters, self._argument_variables = parameters, dict[Hashable, TritonValue]()
        self._lines: list[str] = []
        self._scopes: list[dict[str, TritonValue]] = [{}]  # The cached expressions of each open block.

    @property
    def source(self) -> str:
        parameters = ", ".join([*self._parameters, *map(str, self._argument_variables.values())])
        return "\n".join([f"def kernel({parameters}):", *self._lines, ""])

    def add_argument(self, value: int, key: Hashable = None) -> TritonValue:
        """Add an integer kernel argument, or reuse the one with the same `key`."""
        key = len(self.arguments) if key is None else key
        self.arguments[key] = value
        return self._argument_variables.setdefault(key, TritonValue(self, f"n{len(self._argument_variables)}"))

    def emit_line(self, text: str) -> None:
        self._lines.append("    " * len(self._scopes) + text)

    def emit_value(self, expression: object) -> TritonValue:
        """Assign to a new variable. No name is reused, because Triton binds a name to one type."""
        value = TritonValue(self, f"v{len(self._lines)}")
        self.emit_line(f"{value} = {expression}")
        return value

    def emit_invariant(self, expression: str) -> TritonValue:
        """`emit_value` with common subexpression elimination, for an expression whose value never changes."""
        cached = next((scope[expression] for scope in self._scopes if expression in scope), None)
        return cached or self._scopes[-1].setdefault(expression, self.emit_value(expression))

    def emit_call(self, function: str, *arguments: object, **keywords: object) -> TritonValue:
        argument_list = [*map(str, arguments), *(f"{name}={value}" for name, value in keywords.items())]
        return self.emit_value(f"{function}({', '.join(argument_list)})")

    def emit_store(self, pointer: TritonValue, value: object, mask: TritonValue | None = None) -> None:
        self.emit_line(f"tl.store({pointer}, {value}, {mask})")

    def emit_barrier(self) -> None:
        """`__syncthreads()`: afterwards each thread of the block sees the stores of the others."""
        self.emit_line("tl.debug_barrier()")

    def emit_if(self, condition: TritonValue) -> AbstractContextManager[None]:
        return self._emit_block(f"if {condition}:")

    @contextmanager
    def emit_for(self, start: TritonValue | int, stop: TritonValue | int, step: int = 1) -> Iterator[TritonValue]:
        counter = f"i{len(self._lines)}"
        with self._emit_block(f"for {counter} in range({start}, {stop}, {step}):"):
            yield self.emit_value(counter)  # In the interpreter the counter is a Python int until it is assigned.

    @contextmanager
    def _emit_block(self, header: str) -> Iterator[None]:
        self.emit_line(header)
        self._scopes.append({})
        yield
        self._scopes.pop()
