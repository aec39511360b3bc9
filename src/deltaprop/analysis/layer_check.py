"""Check each custom layer's backward pass in isolation, so that a wrong gradient is attributed to its layer."""

from collections.abc import Iterator, Mapping
from typing import Any, cast

import numpy as np

from deltaprop.analysis.probes import GradientProbe
from deltaprop.backends.numpy import NumpyOps
from deltaprop.backends.ops import Array, Ops
from deltaprop.formulas.activations import ACTIVATIONS
from deltaprop.layers import LAYERS, ActivationLayer, Context, Layer, Materialized, Sequential
from deltaprop.layers.base import StepConfig
from deltaprop.layers.branches import Parallel
from deltaprop.training.network import Network

_MAX_ROWS, _JITTER = 8, 1e-3


def measure_custom_layer_errors(net: Network, x: Array, tolerance: float) -> dict[str, float]:
    """Return each custom layer's largest relative error, by its qualified name. `net` must be float64.

    A container that fails because a layer in it does is omitted.
    """
    root, random, errors = net.architecture.root, np.random.default_rng(0), dict[str, float]()
    if not any(map(_is_custom, root.walk())):
        return errors
    arrays = net.copy().get_host_state().parameters
    for parameter in net.architecture.parameters:
        if parameter.is_vector and parameter.spec.trainable:
            parameter.view(arrays)[...] += random.normal(0, _JITTER, parameter.spec.shape)
    x = np.array(x[:: -(-len(x) // _MAX_ROWS)], np.float64)
    if scaling := net.engine.scaling:
        x = (x - scaling["input_shift"]) * scaling["input_factor"]
    ops = cast(Ops, NumpyOps(arrays, x.dtype, slice(0, len(x)), slice(0, len(x)), np.empty(0), 0))
    with np.errstate(all="ignore"):
        for layer, inputs in _iterate_layer_inputs(ops, root, x):
            if _is_custom(layer) and all(errors.get(child.qualified_name, 0) <= tolerance for child in layer.walk()):
                # A positive jitter moves inputs off a kink at 0. The network's own inputs may be indices.
                point = x if inputs is x else inputs + random.uniform(0, _JITTER, inputs.shape)
                errors[layer.qualified_name] = max(
                    _measure_error(ops, config, layer, arrays, point, inputs is not x, tolerance)
                    for config in (None, StepConfig(is_training=True))
                )
    return errors


def _is_custom(layer: Layer) -> bool:
    if isinstance(layer, ActivationLayer) and type(layer.activation) not in map(type, ACTIVATIONS.values()):
        return True
    return type(layer) not in LAYERS.values()


def _iterate_layer_inputs(ops: Ops, layer: Layer, inputs: Any) -> Iterator[tuple[Layer, Array]]:
    """Yield each layer with its inputs in inference, children before their container."""
    child_inputs = inputs
    for child in layer.layers if isinstance(layer, Sequential) else ():
        yield from _iterate_layer_inputs(ops, child, child_inputs)
        child_inputs, _ = child.forward(Context(ops), child_inputs)
    for branch in layer.branches if isinstance(layer, Parallel) else ():
        yield from _iterate_layer_inputs(ops, branch, inputs)
    yield layer, inputs


def _measure_error(
    ops: Ops, config: StepConfig | None, layer: Layer, arrays: Mapping[str, Array],
    inputs: Any, checks_inputs: bool, tolerance: float,
) -> float:  # fmt: skip
    """Compare the backward pass with central differences of C = Σ r ⊙ outputs, for a random r."""
    random, context = np.random.default_rng(0), Context(ops, config)
    r: Any = random.normal(size=(len(inputs), layer.output_size))
    probe = GradientProbe(lambda: float((r * layer.forward(Context(ops, config), inputs)[0]).sum()), random, tolerance)
    input_gradient, gradients = layer.backward(context, layer.forward(context, inputs)[1], Materialized(ops, r))
    pairs = [(inputs, np.array(input_gradient.materialize()))] if checks_inputs else []
    for parameter in (p for child in layer.walk() for p in child.parameters.values()):
        if parameter.spec.trainable and not parameter.spec.straight_through:
            values = parameter.region.view_matrix(arrays[parameter.name])
            gradient = gradients[parameter].materialize() if parameter in gradients else np.zeros_like(values)
            pairs.append((values, np.array(gradient)))
    errors = [probe.measure_error(values, gradient) for values, gradient in pairs]
    return max((error.value for error in errors if error.conclusive), default=0.0)
