"""Validate a module, and trace a copy of it with `torch.fx` down to functional operations."""

import inspect
import operator
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import fx, nn

LAYER_ATTRIBUTE = "deltaprop_layer"
"""The exporter sets this attribute, to plain data, on the module of a built-in layer that PyTorch does not have."""

_TRACED_MODULES = {
    nn.Sequential, nn.Identity, nn.Flatten, nn.Unflatten, nn.Linear, nn.Embedding, nn.Dropout, nn.LayerNorm, nn.RMSNorm,
    nn.GLU, nn.ReLU, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Softplus, nn.Sigmoid, nn.Tanh,
    nn.Softmax, nn.LogSoftmax,
}  # fmt: skip
_MODULE_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_PARAMETER_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


def describe_module(path: str, module: Any) -> str:
    return f"{'.'.join(filter(None, ('module', path)))} ({type(module).__name__})"


def unwrap_module(module: Any) -> Any:
    """Remove the wrappers of `torch.compile` and of data parallelism."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap_module(module.module)
    return unwrap_module(module._orig_mod) if hasattr(module, "_orig_mod") else module


def validate_module(module: Any) -> None:
    """Raise `ValueError` for behavior that a trace of a copy would lose."""
    if not isinstance(module, nn.Module):
        raise ValueError(f"expected a torch.nn.Module, not {type(module).__name__}")
    for path, child in module.named_modules():
        name = describe_module(path, child)
        if nn.utils.parametrize.is_parametrized(child):
            raise ValueError(f"{name} has a parametrization of {', '.join(child.parametrizations)}")
        if any(map(nn.parameter.is_lazy, child.parameters(recurse=False))):
            raise ValueError(f"{name} has uninitialized parameters. Call the module once")
        if hooks := [hook for attribute in _MODULE_HOOKS for hook in getattr(child, attribute).values()]:
            raise ValueError(f"{name} has the hook {getattr(hooks[0], '__name__', type(hooks[0]).__name__)}")
    dtypes = {parameter.dtype for parameter in module.parameters()}
    if dtypes not in ({torch.float32}, {torch.float64}):
        found = ", ".join(sorted(map(str, dtypes))) or "no parameters"
        raise ValueError(f"expected parameters that are all torch.float32 or all torch.float64, but found {found}")
    for path, parameter in module.named_parameters():
        if any(getattr(parameter, attribute) for attribute in _PARAMETER_HOOKS):
            raise ValueError(f"module.{path} has a gradient hook")
        if parameter.is_meta:
            raise ValueError(f"module.{path} is on the meta device, so it has no values")
    extents = sorted((*_get_extent(parameter), path) for path, parameter in module.named_parameters())
    for (_, stop, first), (start, _, second) in pairwise(extents):
        if start < stop:
            raise ValueError(f"module.{first} and module.{second} share memory, and shared weights are not supported")


def _get_extent(tensor: Any) -> tuple[int, int]:
    """Return the address of the first byte, and of the byte after the last."""
    last_offset = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last_offset + 1) * tensor.element_size()


def copy_module(module: Any) -> Any:
    """Return a copy on the CPU, in training mode. If `module` is in that mode already, its submodules keep theirs."""
    attributes = (value for child in module.modules() for value in vars(child).values())
    # `deepcopy` rejects the results of an earlier forward pass that are stored as attributes.
    memo = {id(value): value.detach().clone() for value in attributes if torch.is_tensor(value) and not value.is_leaf}
    try:
        clone = deepcopy(module, memo).cpu()
    except (TypeError, RuntimeError) as error:
        raise ValueError(f"copy.deepcopy(module) failed: {error}") from error
    if not clone.training:
        clone.train()
    return clone


def list_argument_counts(module: Any) -> range:
    """Return the possible argument counts of `forward`: its required arguments, then those that default to None."""
    defaults = [
        p.default for p in inspect.signature(module.forward).parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD
    ]
    required_count = max(1, sum(default is inspect.Parameter.empty for default in defaults))
    return range(required_count, required_count + sum(default is None for default in defaults[required_count:]) + 1)


class ModuleTrace(NamedTuple):
    """A graph whose one input is the tuple of arguments. A node's `meta["location"]` names the submodule that made it.

    Attributes:
        root: The module that the graph's targets are relative to.
        is_complete: False if the graph's output is a value that the rest of the forward pass needs in Python.
    """

    graph: Any
    root: Any
    is_complete: bool


def trace_module(module: Any, argument_count: int, known_values: tuple[Any, ...]) -> ModuleTrace:
    """Trace the forward pass. `known_values` are the outputs of its incomplete traces, such as `x.dim() > 2`."""
    root, tracer = _Caller(module, argument_count), _Tracer(module, known_values)
    try:
        return ModuleTrace(tracer.trace(root), root, is_complete=True)
    except _UnknownValue:
        return ModuleTrace(tracer.graph, root, is_complete=False)
    except Exception as error:  # It comes from the user's `forward`, so it can have any type.
        raise ValueError(f"{tracer.locations[-1]} cannot be traced: {str(error).rstrip('.')}") from error


class _UnknownValue(BaseException):
    """Ends an incomplete trace. An `except Exception` in the user's `forward` does not catch it."""


class _Caller(nn.Module):  # type: ignore[misc]
    """Calls a module as a user would, so that its optional arguments keep their defaults."""

    def __init__(self, module: Any, argument_count: int) -> None:
        super().__init__()
        self.module, self.argument_count = module, argument_count

    def forward(self, arguments: Any) -> Any:
        return self.module(*(arguments[index] for index in range(self.argument_count)))


def _create_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda proxy, other: proxy.tracer.create_proxy("call_function", function, (proxy, other), {})


class _Proxy(fx.Proxy):  # type: ignore[misc]
    """Records augmented assignments as in-place operations, which also change other references to the tensor."""

    __iadd__, __isub__ = _create_method(operator.iadd), _create_method(operator.isub)
    __imul__, __itruediv__ = _create_method(operator.imul), _create_method(operator.itruediv)

    def __len__(self) -> int:
        return int(self.tracer.get_value(self.tracer.create_proxy("call_function", len, (self,), {})))

    def __index__(self) -> int:
        return int(self.tracer.get_value(self))


class _Tracer(fx.Tracer):  # type: ignore[misc]
    def __init__(self, module: Any, known_values: tuple[Any, ...]) -> None:
        super().__init__()
        self._known_values = list(known_values)
        self._paths = {child: path for path, child in module.named_modules()}
        self.locations = [describe_module("", module)]  # A stack, which an exception leaves as it was.

    def is_leaf_module(self, module: Any, path: str) -> bool:
        is_batch_norm = isinstance(module, nn.BatchNorm1d) and type(module).forward is nn.BatchNorm1d.forward
        return is_batch_norm or hasattr(module, LAYER_ATTRIBUTE)

    def call_module(self, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        self.locations.append(describe_module(self._paths.get(module, "<unregistered>"), module))
        is_built_in = type(module).__module__.startswith(("torch.nn.", "torch.ao."))
        if is_built_in and type(module) not in _TRACED_MODULES and not self.is_leaf_module(module, ""):
            raise ValueError("deltaprop has no equivalent layer")
        result = super().call_module(module, forward, args, kwargs)
        self.locations.pop()
        return result

    def create_node(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            raise ValueError("it disables gradients, with torch.no_grad or a custom autograd.Function")
        node = super().create_node(*args, **kwargs)
        node.meta["location"] = self.locations[-1]
        return node

    def proxy(self, node: Any) -> Any:
        return _Proxy(node, self)

    def get_value(self, proxy: Any) -> Any:
        if not self._known_values:
            self.create_node("output", "output", (proxy.node,), {})
            raise _UnknownValue
        return self._known_values.pop(0)

    def to_bool(self, proxy: Any) -> bool:
        return bool(self.get_value(proxy))

    def iter(self, proxy: Any) -> Iterator[Any]:
        return (proxy[index] for index in range(len(proxy)))
