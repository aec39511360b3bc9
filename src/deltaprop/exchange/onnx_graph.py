"""Build an ONNX graph, and lower traced formulas to its nodes."""

from collections.abc import Callable, Mapping
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import ModelProto, helper, numpy_helper
from onnx.shape_inference import infer_shapes

from deltaprop.backends.ops import Array
from deltaprop.formulas.math import Formula
from deltaprop.formulas.tracing import Trace, trace

# The oldest versions with every required operator, for compatibility.
_OPSETS, _IR_VERSION = {"": 18, "ai.onnx.ml": 4, "com.microsoft": 1}, 8
_STRING_SPLIT_OPSET, _STRING_SPLIT_IR_VERSION = 20, 9
_PREFIX = "deltaprop/"  # Keeps internal names apart from those of a table's columns.

type Name = str

_OPERATORS = {
    "add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "negative": "Neg", "abs": "Abs",
    "maximum": "Max", "minimum": "Min", "sign": "Sign", "sqrt": "Sqrt", "exp": "Exp", "log": "Log", "tanh": "Tanh",
    "sin": "Sin",
}  # fmt: skip
_COMPARISONS = {
    "less": "Less", "less_equal": "LessOrEqual", "greater": "Greater", "greater_equal": "GreaterOrEqual",
    "equal": "Equal",
}  # fmt: skip
_REDUCTIONS = {"row_sum": "ReduceSum", "row_max": "ReduceMax"}

# Decompositions of primitives that ONNX lacks, or that ONNX Runtime lacks in float64.
_DECOMPOSITIONS: dict[str, Formula] = {
    "not_equal": lambda xp, x, y: 1 - (x == y),
    "and": lambda xp, x, y: xp.where(x, y != 0, 0),
    "or": lambda xp, x, y: xp.where(x, 1, y != 0),
    "cos": lambda xp, x: 1 - 2 * xp.sin(x / 2) ** 2,
    "expm1": lambda xp, x: xp.tanh(x / 2) * (xp.exp(x) + 1),
    "log1p": lambda xp, x: xp.where(xp.abs(x) < 1e-4, x - x * x / 2 + x**3 / 3, xp.log(1 + x)),
}


class Graph:
    """All values have one dtype, in which a comparison yields 1 or 0, as on every back end."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype
        self._nodes: list[Any] = []
        self._constants: list[Any] = []
        self._declarations: list[Any] = []

    def view_as(self, dtype: np.dtype[Any]) -> Self:
        """Return the same graph, for adding formulas and constants in another dtype."""
        view = copy(self)
        view.dtype = dtype
        return view

    def add_node(self, operator: str, *inputs: Name, **attributes: Any) -> Name:
        return self.add_multi_output_node(operator, 1, *inputs, **attributes)[0]

    def add_multi_output_node(self, operator: str, n_outputs: int, *inputs: Name, **attributes: Any) -> list[Name]:
        outputs = [f"{_PREFIX}{operator}_{len(self._nodes)}_{index}" for index in range(n_outputs)]
        self._nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return outputs

    def add_constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Name:
        array = np.asarray(value, self.dtype if dtype is None else dtype)
        self._constants.append(numpy_helper.from_array(array, f"{_PREFIX}constant_{len(self._constants)}"))
        return str(self._constants[-1].name)

    def add_cast(self, x: Name, dtype: DTypeLike) -> Name:
        return self.add_node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def add_lookup(self, x: Name, keys: Array, values: Array | None = None) -> Name:
        """Map each of `keys` to one of the integer `values`, by default its index, and anything else to -1."""
        tensors = keys, (np.arange(len(keys)) if values is None else values).astype(np.int64), np.array([-1], np.int64)
        names = "keys_tensor", "values_tensor", "default_tensor"
        attributes = dict(zip(names, map(numpy_helper.from_array, tensors), strict=True))
        return self.add_node("LabelEncoder", x, domain="ai.onnx.ml", **attributes)

    def declare_vector(self, name: Name, dtype: DTypeLike) -> Name:
        """State the type of the result of an operator that shape inference does not know."""
        self._declarations.append(_describe_tensor(name, dtype, ()))
        return name

    def add_formula(self, formula: Formula, *inputs: Name) -> Name:
        return self.add_trace(trace(formula, len(inputs)), *inputs)[0]

    def add_trace(self, traced: Trace, *inputs: Name) -> list[Name]:
        names: list[Name] = []
        leaves: dict[str, Callable[[int], Name]] = {
            "input": inputs.__getitem__,
            "integer": self.add_constant,
            "constant": lambda index: self.add_constant(traced.constants[index]),
        }
        for operation, arguments in traced.nodes:
            if operation in leaves:
                names.append(leaves[operation](*arguments))
            else:
                names.append(self._lower(operation, *(names[argument] for argument in arguments)))
        return [names[output] for output in traced.outputs]

    def _lower(self, operation: str, *inputs: Name) -> Name:
        if operation in _DECOMPOSITIONS:
            return self.add_formula(_DECOMPOSITIONS[operation], *inputs)
        if operation in _COMPARISONS:
            return self.add_cast(self.add_node(_COMPARISONS[operation], *inputs), self.dtype)
        if operation in _REDUCTIONS:
            return self.add_node(_REDUCTIONS[operation], *inputs, self.add_constant([1], np.int64))
        if operation == "where":
            return self.add_node("Where", self.add_cast(inputs[0], bool), *inputs[1:])
        if operation == "erf":  # ONNX Runtime implements it only in float32.
            return self.add_cast(self.add_node("Erf", self.add_cast(inputs[0], np.float32)), self.dtype)
        return self.add_node(_OPERATORS[operation], *inputs)

    def build_model(
        self, inputs: Mapping[str, tuple[DTypeLike, tuple[int, ...]]], outputs: Mapping[str, Name]
    ) -> ModelProto:
        """`inputs` maps each name to its dtype and the shape of one row. The outputs' types are inferred."""
        sources = [_describe_tensor(name, *description) for name, description in inputs.items()]
        nodes = [*self._nodes, *(helper.make_node("Identity", [inner], [name]) for name, inner in outputs.items())]
        results = list(map(helper.make_empty_tensor_value_info, outputs))
        # Shape inference copies the model several times, so the weights are placeholders until it has run.
        weights = [constant for constant in self._constants if len(constant.dims) == 2]
        others = [constant for constant in self._constants if len(constant.dims) != 2]
        placeholders = [helper.make_tensor_value_info(w.name, w.data_type, w.dims) for w in weights]
        graph = helper.make_graph(
            nodes, "deltaprop", sources + placeholders, results, others, value_info=self._declarations
        )
        versions, ir_version = _OPSETS, _IR_VERSION
        if any(node.op_type == "StringSplit" for node in nodes):
            versions, ir_version = _OPSETS | {"": _STRING_SPLIT_OPSET}, _STRING_SPLIT_IR_VERSION
        opsets = [helper.make_opsetid(domain, versions[domain]) for domain in sorted({node.domain for node in nodes})]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=ir_version, producer_name="deltaprop")
        model = infer_shapes(model, strict_mode=True)
        del model.graph.input[len(sources) :]
        model.graph.initializer.extend(weights)
        return model


def _describe_tensor(name: Name, dtype: DTypeLike, row_shape: tuple[int, ...]) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), ["rows", *row_shape])
