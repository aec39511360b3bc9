"""Lower a traced formula to Triton."""

from collections.abc import Callable, Mapping

from deltaprop.backends.cuda.codegen.builder import TritonBuilder
from deltaprop.backends.cuda.codegen.source import MINUS_INFINITY, TritonValue
from deltaprop.formulas.math import REDUCTIONS
from deltaprop.formulas.tracing import LEAVES, Trace

# Triton's own division, square root and exp are approximate, and its default maximum ignores NaN.
_EXPRESSIONS = {
    "add": "{} + {}",
    "subtract": "{} - {}",
    "multiply": "{} * {}",
    "divide": "libdevice.div_rn({}, {})",
    "negative": "{} * -1",
    "abs": "tl.abs({})",
    "sign": "tl.where({0} > 0, 1, tl.where({0} < 0, -1, {0}))",
    "sqrt": "libdevice.sqrt_rn({})",
    "maximum": "tl.maximum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({}, {}, propagate_nan=tl.PropagateNan.ALL)",
    "where": "tl.where({} != 0, {}, {})",
    **{name: f"libdevice.{name}({{}})" for name in ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")},
}
_PREDICATES = {
    "less": "{} < {}",
    "less_equal": "{} <= {}",
    "greater": "{} > {}",
    "greater_equal": "{} >= {}",
    "equal": "{} == {}",
    "not_equal": "{} != {}",
    "and": "({} != 0) & ({} != 0)",
    "or": "({} != 0) | ({} != 0)",
}
REDUCTION_IDENTITIES = {"row_sum": 0, "row_max": MINUS_INFINITY}
REDUCTION_OPERATORS = {"row_sum": "add", "row_max": "maximum"}


def emit_primitive(builder: TritonBuilder, primitive: str, *operands: TritonValue) -> TritonValue:
    if primitive in _PREDICATES:
        return builder.emit_value(_PREDICATES[primitive].format(*operands)).to(builder.dtype)
    return builder.emit_value(_EXPRESSIONS[primitive].format(*operands))


def compute_reduction_depths(trace: Trace) -> list[int]:
    """Return for each node the maximum number of reductions on a path to it, including the node itself."""
    depths: list[int] = []
    for primitive, arguments in trace.nodes:
        input_depth = 0 if primitive in LEAVES else max(depths[node] for node in arguments)
        depths.append(input_depth + (primitive in REDUCTIONS))
    return depths


class TileEvaluator:
    """Emits the nodes of a formula for one tile. A reduction that is not in `values` is taken over `mask`."""

    def __init__(
        self,
        builder: TritonBuilder,
        trace: Trace,
        load_input: Callable[[int], TritonValue],
        mask: TritonValue,
        values: Mapping[int, TritonValue],
    ) -> None:
        self._builder, self._trace, self._load_input, self._mask = builder, trace, load_input, mask
        self._values, self._constants = dict(values), trace.constants and builder.add_constants(trace.constants)

    def evaluate_node(self, node: int) -> TritonValue:
        if node not in self._values:
            self._values[node] = self._emit_node(*self._trace.nodes[node])
        return self._values[node]

    def _emit_node(self, primitive: str, arguments: tuple[int, ...]) -> TritonValue:
        builder, tl = self._builder, self._builder.tl
        if primitive == "input":
            return self._load_input(arguments[0])
        if primitive == "integer":
            return builder.emit_full((), arguments[0])
        if primitive == "constant":
            return tl.load(f"{self._constants} + {arguments[0]}")
        operands = [self.evaluate_node(node) for node in arguments]
        if primitive not in REDUCTIONS:
            return emit_primitive(builder, primitive, *operands)
        x = tl.where(self._mask, operands[0], REDUCTION_IDENTITIES[primitive])
        if primitive == "row_sum":
            return builder.emit_row_sum(x)
        is_nan = x.ne(x)  # `tl.max` ignores NaN, so a sum propagates it.
        maximum = builder.intrinsics.reduce_max(tl.where(is_nan, MINUS_INFINITY, x), 1, keep_dims=True)
        return maximum + builder.emit_row_sum(tl.where(is_nan, x, 0))
