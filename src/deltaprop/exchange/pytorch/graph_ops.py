"""Build `torch.fx.GraphModule`s, which pickle as their source code and so need no class of ours.

`TorchOps` is the inference subset of `Ops`, so a layer's own forward pass exports it.
"""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import fx, nn

from deltaprop.backends.ops import Region
from deltaprop.formulas.math import Formula
from deltaprop.formulas.tracing import trace
from deltaprop.layers.parameters import Parameter

type Proxy = Any

# Other primitives have the same name in PyTorch.
_PREDICATES = {
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "equal": operator.eq, "not_equal": operator.ne, "and": torch.logical_and, "or": torch.logical_or,
}  # fmt: skip
_PRIMITIVES: dict[str, Callable[..., Proxy]] = {
    "row_sum": lambda x: x.sum(1, keepdim=True),
    "row_max": lambda x: x.amax(1, keepdim=True),
    "where": lambda condition, x, y: torch.where(condition != 0, x, y),
}


def create_graph_module(class_name: str, forward: Callable[[Any, Proxy], Proxy], /, **members: Any) -> Any:
    """Return a module that computes `forward(members, x)`. A member is a module, a parameter, or a buffer's tensor."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def call_module(name: str, x: Proxy) -> Proxy:
        return tracer.create_proxy("call_module", name, (x,), {})

    x = tracer.proxy(graph.placeholder("x"))
    proxies = {
        name: partial(call_module, name) if isinstance(member, nn.Module) else tracer.proxy(graph.get_attr(name))
        for name, member in members.items()
    }
    graph.output(forward(SimpleNamespace(**proxies), x).node)
    return fx.GraphModule(members, graph, class_name)


def apply_formula(formula: Formula, *operands: Proxy) -> tuple[Proxy, ...]:
    """Return `formula(xp, *operands)`. All values have one dtype, in which a comparison yields 1 or 0."""
    traced, reference = trace(formula, len(operands)), operands[0]
    values: list[Proxy] = []
    for operation, arguments in traced.nodes:
        if operation == "input":
            values.append(operands[arguments[0]])
        elif operation in ("integer", "constant"):
            number = traced.constants[arguments[0]] if operation == "constant" else arguments[0]
            values.append(reference.new_full((), number))
        elif operation in _PREDICATES:
            values.append(_PREDICATES[operation](*(values[index] for index in arguments)).type_as(reference))
        else:
            function = _PRIMITIVES.get(operation) or getattr(torch, operation)
            values.append(function(*(values[index] for index in arguments)))
    return tuple(values[index] for index in traced.outputs)


@dataclass(frozen=True)
class TorchOps:
    """Matrices are proxies of 2-D tensors.

    Args:
        parameters: Each parameter by its stored name, with its tensor of shape `spec.shape`.
        reference: A tensor with the dtype and device of new ones.
    """

    parameters: Mapping[str, tuple[Parameter, Proxy]]
    reference: Proxy

    def bind_matrix(self, name: str, region: Region) -> Proxy:
        parameter, tensor = self.parameters[name]
        return tensor.unsqueeze(0) if parameter.is_vector else tensor if parameter.spec.transposed_layout else tensor.T

    def column_indices(self, columns: int) -> Proxy:
        return self.reference.new_ones(1, columns).cumsum(1) - 1

    def map(self, formula: Formula, *operands: Proxy) -> tuple[Proxy, ...]:
        return apply_formula(formula, *operands)

    def matmul(self, left: Proxy, right: Proxy, epilogue: Formula, *operands: Proxy) -> tuple[Proxy, ...]:
        return apply_formula(epilogue, left @ right, *operands)

    def concatenate_columns(self, *ranges: tuple[Proxy, int, int]) -> Proxy:
        return torch.cat([matrix[:, start:stop] for matrix, start, stop in ranges], 1)

    def piecewise_linear(self, x: Proxy, bin_weights: Proxy) -> Proxy:
        bin_count, column_count = bin_weights.size(0), bin_weights.size(1)
        bins = self.column_indices(bin_count).T
        ramps = (x[:, None, :column_count] * bin_count - bins).clamp(0, 1) - (1 - (bins + 0.5) / bin_count)
        return torch.cat([(ramps * bin_weights).sum(1), x[:, column_count:]], 1)

    def __getattr__(self, name: str) -> NoReturn:
        raise ValueError(f"its forward pass calls ops.{name}")
