"""Import a module: trace it, interpret the graph, verify the result against the module, and build the network."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import fx

from deltaprop.backends.ops import Array
from deltaprop.exchange.pytorch import tracing
from deltaprop.exchange.pytorch.shapes import Interpretation, interpret_module, list_argument_columns
from deltaprop.exchange.pytorch.steps import LayerStep, append_output_layer, lower_chain, replace_log_softmax
from deltaprop.exchange.pytorch.symbols import ROW_COUNT, Shape
from deltaprop.formulas.activations import Activation
from deltaprop.layers.pointwise import resolve_activation
from deltaprop.training.network import Network

_VERIFIED_ROW_COUNT = 2 * ROW_COUNT + 2  # Unequal to ROW_COUNT, to detect a function that depends on the batch size.
_EXTREME_ROW_COUNTS = 1, 1025  # They take the other branch of a condition on the batch size.
_TOLERANCE = 1e-7  # In float64, relative to the largest output.


def import_module(
    module: Any, output: str | Activation | None, example_inputs: Any, options: dict[str, Any]
) -> Network:
    """Implement `from_torch`. `options` are keyword arguments of `Network.from_layers`."""
    activation = None if output is None else resolve_activation(output)
    shapes = None if example_inputs is None else _list_row_shapes(example_inputs)
    module = tracing.unwrap_module(module)
    try:
        tracing.validate_module(module)
        with torch.inference_mode(False), torch.enable_grad(), torch.random.fork_rng(devices=[]):
            clone = tracing.copy_module(module)
            function = interpret_module(clone, shapes)
            chain = replace_log_softmax(function.chain, activation)
            steps = lower_chain((*function.inputs.create_chain(function.input_size), *chain[1:]))
            for row_count in (_VERIFIED_ROW_COUNT, *_EXTREME_ROW_COUNTS * function.has_control_flow):
                _verify_outputs(clone, function, steps, row_count, returns_logarithms=chain != function.chain)
    except ValueError as error:
        raise ValueError(f"Cannot import {type(module).__name__}: {str(error).rstrip('.')}.") from error
    dtype = str(next(module.parameters()).dtype).removeprefix("torch.")
    return _create_network(function, steps, activation, dtype=dtype, **options)


def _list_row_shapes(example_inputs: Any) -> list[Shape]:
    tensors = example_inputs if isinstance(example_inputs, tuple) else (example_inputs,)
    if not tensors or not all(torch.is_tensor(tensor) and tensor.ndim for tensor in tensors):
        raise ValueError("example_inputs must be a tensor with a batch dimension, or a tuple of such tensors.")
    return [tuple(tensor.shape[1:]) for tensor in tensors]


def _create_network(
    function: Interpretation, steps: list[LayerStep], output: Activation | None, **options: Any
) -> Network:
    steps, scaling = append_output_layer(steps, output, function.output_size), function.inputs.get_scaling
    layers, input_size = [step.layer for step in steps], function.input_size
    network = Network.from_layers(layers, input_size, init="zeros", **scaling(input_size), **options)
    _, *built_layers = network.architecture.root.walk()
    weights = {
        parameter.name: step.weights[key]
        for layer, step in zip(built_layers, (child for step in steps for child in step.walk()), strict=True)
        for key, parameter in layer.parameters.items()
    }
    network.parameters.update({name: weight.values for name, weight in weights.items()})
    network.frozen = [name for name, weight in weights.items() if weight.is_frozen]
    return network


def _verify_outputs(
    module: Any, function: Interpretation, steps: list[LayerStep], row_count: int, returns_logarithms: bool
) -> None:
    """Compare the layers with the module in evaluation mode, on random rows. Both run in float64."""
    x, arguments = _generate_inputs(function, row_count)
    try:
        with torch.no_grad(), _Float64Mode(next(module.parameters()).dtype):
            module.eval()
            outputs = module(*arguments)
            if isinstance(outputs, tuple | list):
                outputs = torch.cat([tensor.reshape(row_count, -1) for tensor in outputs], 1)
            expected = (outputs.exp() if returns_logarithms else outputs).reshape(len(x), function.output_size).numpy()
    except Exception as error:  # It comes from the user's `forward`, so it can have any type.
        shapes = [tuple(argument.shape) for argument in arguments]
        raise ValueError(f"it failed on inputs of shapes {shapes} in evaluation mode: {error}") from error
    actual = _create_network(function, steps, None, dtype="float64", device="numpy").predict(x)
    if not (difference := abs(actual - expected).max()) <= _TOLERANCE * max(abs(expected).max(), 1e-6):
        raise ValueError(
            f"its outputs in evaluation mode differ from those of its traced graph by {difference:.3g}. Its forward "
            "pass may be random or stateful, depend on the mode or the batch size, or modify a view in place"
        )


def _generate_inputs(function: Interpretation, row_count: int) -> tuple[Array, list[Any]]:
    """Return rows that are standard normal after input scaling, for the network and as arguments of `forward`."""
    random, arguments = np.random.default_rng(0), []
    x = random.normal(size=(row_count, function.input_size))
    for source, shift, scale, table, _ in function.inputs.list_encodings(function.input_size):
        values = x[:, source]
        values[:] = random.integers(len(table.weight.values), size=len(x)) if table else shift + scale * values
    for shape, columns in zip(function.shapes, list_argument_columns(function.shapes), strict=True):
        is_integer = not function.integer_sources.isdisjoint(columns)
        if is_integer:
            x[:, columns] = x[:, columns].round()
        tensor = torch.tensor(x[:, columns], dtype=torch.int64 if is_integer else torch.float64)
        arguments.append(tensor.contiguous().reshape(len(x), *shape))
    return x, arguments


class _Float64Mode(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Promotes float32 to float64 in every operation. `module.double()` would miss constants and explicit casts."""

    def __init__(self, dtype: Any) -> None:
        super().__init__()
        self._default_eps = torch.finfo(dtype).eps

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        def promote(value: Any) -> Any:
            if torch.is_tensor(value) and value.dtype == torch.float32:
                return value.double()
            return torch.float64 if value is torch.float32 else value

        keywords = {name: promote(value) for name, value in (kwargs or {}).items()}
        if function is torch.nn.functional.rms_norm and keywords.get("eps") is None:  # It defaults to the dtype's.
            keywords["eps"] = self._default_eps
        promoted = (value if isinstance(value, torch.Size) else fx.node.map_aggregate(value, promote) for value in args)
        return (torch.Tensor.double if function is torch.Tensor.float else function)(*promoted, **keywords)
