"""Raise an error that names the cause when parameters or results are NaN or infinite."""

from collections.abc import Mapping
from weakref import WeakValueDictionary

import numpy as np

from deltaprop.backends import HOST
from deltaprop.backends.device import Buffer, Device
from deltaprop.backends.ops import Array
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.parameters import Parameter


def format_parameter_name(parameter: Parameter) -> str:
    """Return "weights[0]" for "weights.0"."""
    name, _, index = parameter.name.partition(".")
    return f"{name}[{index}]" if index else name


def validate_parameters(net: Architecture, parameters: Mapping[str, Buffer], device: Device = HOST) -> None:
    """Raise `ValueError` if any parameter has a NaN or infinite entry."""
    for parameter in net.parameters:
        if not np.isfinite(values := device.to_host(parameters[parameter.name])).all():
            name, value = format_parameter_name(parameter), "NaN" if np.isnan(values).any() else "infinity"
            raise ValueError(f"The model's {name} contains {value}. Replace those values, or train a new model.")


def validate_results(
    net: Architecture, parameters: Mapping[str, Buffer], results: Array, result_name: str, device: Device = HOST
) -> Array:
    """Return `results`, whose first axis is the input row, if all are finite."""
    is_finite = np.isfinite(results)
    if np.count_nonzero(is_finite) == is_finite.size:  # On one row, three times as fast as all().
        return results
    validate_parameters(net, parameters, device)
    row_index = np.argmin(is_finite.reshape(len(results), -1).all(axis=1))
    raise ValueError(
        f"The {result_name} of row {row_index} is not finite: the computation overflowed {net.dtype} or left the "
        "domain of a formula. Scale the data as it was scaled in training."
    )


class ParameterValidator:
    """Validates a network's parameters only when they may have changed, since a scan costs more than a prediction.

    Results alone cannot reveal a bad weight: matmuls skip zero inputs, and tanh maps infinity to 1. Users edit
    weights in place through views, so a scan is repeated for as long as a view from `create_view` is alive.
    """

    def __init__(self) -> None:
        self._view_bases: WeakValueDictionary[int, Array] = WeakValueDictionary()  # By the id of the flat array.
        self._validated_parameters: Mapping[str, Array] | None = None

    def create_view(self, parameter: Parameter, parameters: Mapping[str, Array]) -> Array:
        """Return a writable view of `parameter`, and track its lifetime."""
        flat = parameters[parameter.name]
        # An array over a memoryview is the `base` of every view derived from it, so it lives as long as any of them.
        base = self._view_bases.setdefault(id(flat), np.frombuffer(flat.data, flat.dtype))
        self._validated_parameters = None
        return parameter.view({parameter.name: base})

    def validate(self, net: Architecture, parameters: Mapping[str, Array]) -> None:
        if parameters is not self._validated_parameters:
            has_views = any(id(flat) in self._view_bases for flat in parameters.values())
            validate_parameters(net, parameters)
            self._validated_parameters = None if has_views else parameters
