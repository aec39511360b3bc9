"""Run a traced graph on symbolic tensors."""

import inspect
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from deltaprop import layers
from deltaprop.exchange.pytorch.operations import Operations
from deltaprop.exchange.pytorch.steps import LayerStep
from deltaprop.exchange.pytorch.symbols import ROW_COUNT, Shape, SymbolicTensor, SymbolTable, preserves_rows
from deltaprop.exchange.pytorch.tracing import LAYER_ATTRIBUTE

_QUERIES = {"size", "dim", "numel", "len"}
_CASTS = {"to", "type", "type_as", "long", "int", "float", "double"}
_CONCATENATIONS = {"cat", "concat", "concatenate", "hstack", "stack", "column_stack"}
_SHAPE_OPERATIONS = {
    "getitem", "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous", "clone", "chunk",
    "split", "tensor_split", "unbind", "narrow", "select", "index_select", "transpose", "permute", "expand", "repeat",
}  # fmt: skip
_AUGMENTED_ASSIGNMENTS = {"iadd": "add_", "isub": "sub_", "imul": "mul_", "itruediv": "div_"}


class Interpreter:
    """Interprets a graph once, for arguments with rows of the given shapes.

    Attributes:
        symbols: The arguments, and the columns that were derived from them.
        results: The value of each node that has run.
        location: Names the current node, for error messages.
    """

    def __init__(self, graph: Any, root: Any, shapes: Sequence[Shape]) -> None:
        self._graph, self._root, self._dtype = graph, root, next(root.parameters()).dtype
        self.symbols = SymbolTable(shapes, {id(parameter): name for name, parameter in root.named_parameters()})
        self._operations = Operations(self.symbols, self._dtype)
        self.results: dict[Any, Any] = {}
        self.location = ""

    def run(self) -> Any:
        """Return the graph's output. PyTorch's own errors propagate, if a shape operation or a constant fails."""
        for node in self._graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.results.__getitem__)
            name = getattr(node.target, "__name__", node.target)
            self.location = ("" if node.op == "call_module" else f"{name} in ") + node.meta["location"]
            self.results[node] = self._run_node(node, name, args, dict(kwargs))
        return self.results[node]

    def join_outputs(self, outputs: Any) -> SymbolicTensor:
        """Return the flattened rows of a tensor, or of a tuple or list of tensors, concatenated in order."""
        tensors = outputs if isinstance(outputs, tuple | list) and outputs else [outputs]
        for tensor in tensors:
            if not isinstance(tensor, SymbolicTensor):
                raise ValueError(f"expected tensors that depend on the inputs, not {_describe_type(tensor)}")
        first, *_ = symbols = self.symbols.join_symbols(tensors)
        return replace(first, elements=torch.cat([symbol.elements.reshape(ROW_COUNT, -1) for symbol in symbols], 1))

    def _run_node(self, node: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        match node.op:
            case "placeholder":
                return self.symbols.arguments
            case "output":
                return args[0]
            case "get_attr":
                return operator.attrgetter(name)(self._root)
            case "call_module":
                return self._call_leaf_module(self._root.get_submodule(name), *args, *kwargs.values())

        def call_target(*args: Any, **kwargs: Any) -> Any:
            function, args = (getattr(args[0], name), args[1:]) if node.op == "call_method" else (node.target, args)
            return function(*args, **kwargs)

        if name in ("getitem", "len") and isinstance(args[0], list | tuple):
            return call_target(*args)
        if not _find_symbols((args, kwargs)):
            return _compute_constant(call_target, args, kwargs)
        namespaces = torch, torch.nn.functional, operator
        if node.op == "call_function" and node.target not in (
            getattr,
            len,
            *(getattr(n, name, None) for n in namespaces),
        ):
            raise ValueError(f"{node.target.__module__}.{name} is not supported")
        return self._call_function(name, call_target, args, kwargs)

    def _call_function(self, name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if name in _QUERIES or (name == "getattr" and args[1] in ("shape", "ndim", "device")):
            return function(args[0].elements, *args[1:], **kwargs)
        if name == "getattr":
            if args[1] != "dtype":
                raise ValueError(f"the attribute {args[1]} is not supported")
            return self._create_empty_tensor(args[0]).dtype
        if name in _CASTS and isinstance(args[0], SymbolicTensor):
            return self._cast(args[0], _call_with(function, self._create_empty_tensor, args, kwargs).dtype)
        if name in _CONCATENATIONS:
            joined = iter(self.symbols.join_symbols(_find_symbols((args, kwargs))))
            args, kwargs = _call_with(lambda *args, **kwargs: (args, kwargs), lambda _: next(joined), args, kwargs)
        if name in _SHAPE_OPERATIONS | _CONCATENATIONS:
            return _rearrange_columns(name, function, args, kwargs)
        name = _AUGMENTED_ASSIGNMENTS.get(name, name)
        is_inplace = kwargs.pop("inplace", False) or name.endswith("_")
        if name.startswith("_") or not (method := getattr(self._operations, name.removesuffix("_"), None)):
            raise ValueError("deltaprop has no equivalent operation")
        inspect.signature(method).bind(*args, **kwargs)  # Its TypeError names only the unsupported argument.
        result = method(*args, **kwargs)
        if not is_inplace:
            return result
        if not isinstance(args[0], SymbolicTensor):
            raise ValueError("it modifies a constant or a parameter in place")
        vars(args[0]).update(vars(result))
        return args[0]

    def _call_leaf_module(self, module: Any, x: SymbolicTensor) -> SymbolicTensor:
        if not hasattr(module, LAYER_ATTRIBUTE):
            tensors = module.running_mean, module.running_var, module.weight, module.bias
            return self._operations.batch_norm(x, *tensors, module.training, module.momentum, module.eps)
        description = getattr(module, LAYER_ATTRIBUTE)
        self.symbols.validate_shape(x, [description["input_size"]])
        weights = {k: self.symbols.claim_weight(module.get_parameter(v)) for k, v in description["parameters"].items()}
        weights |= {key: weights[key]._replace(is_frozen=False) for key in description["state"]}
        step = LayerStep(layers.LAYERS[description["class"]](**description["fields"]), weights)
        return self.symbols.append_step(x, step, (description["output_size"],))

    def _create_empty_tensor(self, x: SymbolicTensor) -> Any:
        return torch.empty(0, dtype=torch.int64 if x.is_integer else self._dtype)

    def _cast(self, x: SymbolicTensor, dtype: Any) -> SymbolicTensor:
        if dtype in (torch.int64, torch.int32):
            return replace(x, is_integer=True)
        if dtype not in (self._dtype, torch.float64):
            raise ValueError(f"a cast to {dtype} is not supported in a module with {self._dtype} parameters")
        return x


def _compute_constant(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Run an operation that does not depend on the inputs."""
    result = function(*args, **kwargs)
    is_detached = isinstance(result, float | list) or (torch.is_tensor(result) and not result.requires_grad)
    if is_detached and args and getattr(args[0], "requires_grad", False):
        raise ValueError("it detaches a trainable parameter, so the result would not follow its updates")
    return result


def _rearrange_columns(name: str, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Apply a shape operation or a concatenation."""
    symbols, first_argument = _find_symbols((args, kwargs)), (*args, *kwargs.values())[0]
    operands = list(first_argument) if name in _CONCATENATIONS else [first_argument]
    if len(operands) != len(symbols) or not all(isinstance(operand, SymbolicTensor) for operand in operands):
        raise ValueError("expected constant indices, and tensors that depend on the inputs")
    first = symbols[0]
    if name == "getitem" and (args[1] if isinstance(args[1], tuple) else (args[1],))[0] not in (slice(None), ...):
        raise ValueError("it indexes the batch dimension")

    def create_view(elements: Any) -> SymbolicTensor:
        if not preserves_rows(elements):
            raise ValueError("it changes the batch dimension")
        is_alias = elements.data_ptr() == first.elements.data_ptr() and torch.equal(elements, first.elements)
        return first if is_alias else replace(first, elements=elements)

    result = _call_with(function, lambda symbol: symbol.elements, args, kwargs)
    return create_view(result) if torch.is_tensor(result) else tuple(map(create_view, result))


def _call_with(function: Callable[..., Any], convert: Callable[[SymbolicTensor], Any], args: Any, kwargs: Any) -> Any:
    """Call `function` with `convert(symbol)` in place of each symbol."""
    args, kwargs = fx.node.map_aggregate((args, kwargs), lambda v: convert(v) if isinstance(v, SymbolicTensor) else v)
    return function(*args, **kwargs)


def _find_symbols(values: Any) -> list[SymbolicTensor]:
    leaves: list[Any] = []
    fx.node.map_aggregate(values, leaves.append)
    return [leaf for leaf in leaves if isinstance(leaf, SymbolicTensor)]


def _describe_type(value: Any) -> str:
    return "a constant" if torch.is_tensor(value) else f"a {type(value).__name__.removeprefix('immutable_')}"
