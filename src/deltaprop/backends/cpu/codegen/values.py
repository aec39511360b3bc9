"""Wrappers of LLVM values, whose Python operators emit instructions."""

from collections.abc import Callable, Sequence
from typing import Any, Self

from llvmlite import ir

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))


def get_float_type(itemsize: int) -> Any:
    return ir.FloatType() if itemsize == 4 else ir.DoubleType()


def _mangle_type(ir_type: Any) -> str:
    prefix = f"v{ir_type.count}" if isinstance(ir_type, ir.VectorType) else ""
    return f"{prefix}{getattr(ir_type, 'element', ir_type).intrinsic_name}"


def call_intrinsic(
    builder: Any, name: str, result_type: Any, arguments: Sequence[Any], overloads: Sequence[Any] = ()
) -> Any:
    name = ".".join(["llvm", name, *map(_mangle_type, overloads)])
    function_type = ir.FunctionType(result_type, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, function_type, name), arguments)


def _define_binary[V: LlvmValue](instruction: str, *, reflected: bool = False) -> Callable[[V, Any], V]:
    def method(self: V, other: Any) -> V:
        operands = self.ir, self.coerce(other).ir
        return self.wrap(getattr(self.llvm, instruction)(*(operands[::-1] if reflected else operands)))

    return method


def _define_comparison(predicate: str) -> Callable[["LlvmValue", Any], "Int"]:
    """Every floating-point comparison with NaN is false, except `!=`."""
    float_instruction = "fcmp_unordered" if predicate == "!=" else "fcmp_ordered"

    def method(self: LlvmValue, other: Any) -> Int:
        instruction = getattr(self.llvm, float_instruction if isinstance(self, Float) else "icmp_signed")
        return Int(self.llvm, instruction(predicate, self.ir, self.coerce(other).ir))

    return method


class LlvmValue:
    """A scalar or vector SSA value. A Python number used as its operand is converted to its type."""

    def __init__(self, llvm: Any, value: Any) -> None:
        self.llvm, self.ir = llvm, value

    @property
    def lanes(self) -> int:
        return int(self.ir.type.count)

    def wrap(self, value: Any) -> Self:
        return type(self)(self.llvm, value)

    def coerce(self, other: "LlvmValue | float") -> Self:
        if isinstance(other, LlvmValue):
            return other  # type: ignore[return-value]
        number = float(other) if isinstance(self, Float) else other
        return self.wrap(self.ir.type([number] * self.lanes if isinstance(self.ir.type, ir.VectorType) else number))

    def get_type_like(self, element: Any) -> Any:
        """Return the type with this value's lane count and the element type `element`."""
        return ir.VectorType(element, self.lanes) if isinstance(self.ir.type, ir.VectorType) else element

    def splat(self, lanes: int) -> Self:
        first = self.llvm.insert_element(ir.VectorType(self.ir.type, 1)(None), self.ir, I32(0))
        return self.wrap(first).shuffle([0] * lanes)

    def shuffle(self, lanes: Sequence[int], other: "LlvmValue | None" = None) -> Self:
        """Select `lanes` from the concatenation of this vector and `other`, like LLVM's shufflevector."""
        mask = ir.VectorType(I32, len(lanes))(list(lanes))
        return self.wrap(self.llvm.shuffle_vector(self.ir, (self if other is None else other).ir, mask))

    def where(self, condition: "Int", otherwise: "LlvmValue | float") -> Self:
        return self.wrap(self.llvm.select(condition.ir, self.ir, self.coerce(otherwise).ir))

    def apply_intrinsic(self, name: str, *others: Any) -> Self:
        return self.wrap(call_intrinsic(self.llvm, name, self.ir.type, [self.ir, *others], [self.ir.type]))

    def clamp_min(self, bound: "LlvmValue | float") -> Self:
        """Return max(self, bound), propagating NaN from `self`."""
        return self.coerce(bound).where(self < bound, self)

    def clamp_max(self, bound: "LlvmValue | float") -> Self:
        return self.coerce(bound).where(self > bound, self)

    def __bool__(self) -> bool:
        raise TypeError("An LLVM value has no truth value at compile time. Use `builder.if_then` or `where`.")

    __lt__, __le__, __gt__, __ge__ = map(_define_comparison, ("<", "<=", ">", ">="))
    equals, not_equals = map(_define_comparison, ("==", "!="))


class Int(LlvmValue):
    """A signed integer, an address or a predicate."""

    __add__ = __radd__ = _define_binary("add")
    __mul__ = __rmul__ = _define_binary("mul")
    __sub__, __rsub__ = _define_binary("sub"), _define_binary("sub", reflected=True)
    __floordiv__, __mod__ = _define_binary("udiv"), _define_binary("urem")  # Operands must be non-negative.
    __lshift__, __rshift__ = _define_binary("shl"), _define_binary("ashr")
    __and__, __or__, __xor__ = _define_binary("and_"), _define_binary("or_"), _define_binary("xor")

    def cast(self, instruction: str, element: Any) -> "Int":
        return self.wrap(getattr(self.llvm, instruction)(self.ir, self.get_type_like(element)))

    def to_float(self, itemsize: int, instruction: str = "sitofp") -> "Float":
        return Float(self.llvm, self.cast(instruction, get_float_type(itemsize)).ir)

    def to_bitmask(self) -> "Int":
        """Pack a vector of predicates into the low bits of a word."""
        return self.wrap(self.llvm.zext(self.llvm.bitcast(self.ir, ir.IntType(self.lanes)), I64))


class Float(LlvmValue):
    """A floating-point value. Only `__add__` contracts a * b + c to an FMA, so LLVM's passes never change rounding."""

    multiplicands: "tuple[Float, Float] | None" = None

    __truediv__, __rtruediv__ = _define_binary("fdiv"), _define_binary("fdiv", reflected=True)

    def __mul__(self, other: "Float | float") -> "Float":
        product = self.wrap(self.llvm.fmul(self.ir, self.coerce(other).ir))
        product.multiplicands = self, self.coerce(other)
        return product

    def __add__(self, other: "Float | float") -> "Float":
        other = self.coerce(other)
        for product, addend in ((self, other), (other, self)):
            if product.multiplicands:
                return product.multiplicands[0].apply_intrinsic("fmuladd", product.multiplicands[1].ir, addend.ir)
        return self.wrap(self.llvm.fadd(self.ir, other.ir))

    __rmul__, __radd__ = __mul__, __add__

    def __neg__(self) -> "Float":
        return (
            -self.multiplicands[0] * self.multiplicands[1] if self.multiplicands else self.wrap(self.llvm.fneg(self.ir))
        )

    def __sub__(self, other: "Float | float") -> "Float":
        return self + -other

    def __rsub__(self, other: float) -> "Float":
        return -self + other

    def __abs__(self) -> "Float":
        return self.apply_intrinsic("fabs")

    def reduce_lanes(self, combine: "Callable[[Float, Float], Float]", width: int) -> "Float":
        """Reduce each group of `width` adjacent lanes, and broadcast the result within the group."""
        x = self
        for bit in range(width.bit_length() - 1):
            x = combine(x.wrap(x.ir), x.shuffle([lane ^ (1 << bit) for lane in range(x.lanes)]))
        return x

    @property
    def itemsize(self) -> int:
        return 4 if isinstance(getattr(self.ir.type, "element", self.ir.type), ir.FloatType) else 8

    @property
    def bits(self) -> Int:
        return Int(self.llvm, self.llvm.bitcast(self.ir, self.get_type_like(ir.IntType(8 * self.itemsize))))

    def from_bits(self, bits: Int) -> "Float":
        return self.wrap(self.llvm.bitcast(bits.ir, self.ir.type))

    def to_int(self) -> Int:
        """Truncate to int32. The value must be in range."""
        return Int(self.llvm, self.llvm.fptosi(self.ir, self.get_type_like(I32)))

    def to_float(self, itemsize: int) -> "Float":
        convert = self.llvm.fpext if itemsize > self.itemsize else self.llvm.fptrunc
        return self.wrap(convert(self.ir, self.get_type_like(get_float_type(itemsize))))
