"""The primitives of formulas."""

from collections.abc import Callable
from typing import Any, Protocol

type Value = Any
"""A matrix whose rows are samples, a symbol that represents one, or a scalar."""

type Formula = Callable[..., Value | tuple[Value, ...]]
"""`formula(xp, *values)` returns one value or a tuple of them."""


class Math(Protocol):
    """The namespace `xp` that every formula receives. Its element-wise functions have NumPy's semantics.

    Values also support `+ - * / **`, comparisons, and `& | ~` between comparisons.
    """

    def exp(self, x: Value, /) -> Value:
        """eˣ."""

    def expm1(self, x: Value, /) -> Value:
        """eˣ - 1, accurate near 0."""

    def log(self, x: Value, /) -> Value:
        """ln x."""

    def log1p(self, x: Value, /) -> Value:
        """ln(1 + x), accurate near 0."""

    def sqrt(self, x: Value, /) -> Value:
        """√x."""

    def tanh(self, x: Value, /) -> Value:
        """The hyperbolic tangent."""

    def erf(self, x: Value, /) -> Value:
        """The error function, as in SciPy."""

    def sin(self, x: Value, /) -> Value:
        """The sine, of radians."""

    def cos(self, x: Value, /) -> Value:
        """The cosine, of radians."""

    def abs(self, x: Value, /) -> Value:
        """|x|."""

    def sign(self, x: Value, /) -> Value:
        """-1, 0 or 1."""

    def maximum(self, x: Value, y: Value, /) -> Value:
        """The element-wise maximum."""

    def minimum(self, x: Value, y: Value, /) -> Value:
        """The element-wise minimum."""

    def where(self, condition: Value, x: Value, y: Value, /) -> Value:
        """x where the condition holds, and y elsewhere. Both are computed."""

    def row_sum(self, x: Value, /) -> Value:
        """Each sample's sum over the units, as a column."""

    def row_max(self, x: Value, /) -> Value:
        """Each sample's largest value, as a column."""


PRIMITIVES = tuple(name for name in vars(Math) if not name.startswith("_"))
REDUCTIONS = ("row_sum", "row_max")
