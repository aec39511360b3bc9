"""The table of layers that printing a network shows."""

import math
from dataclasses import fields, is_dataclass

from deltaprop.display import DisplayTable
from deltaprop.formulas.activations import Activation
from deltaprop.formulas.naming import get_formula_name
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.base import Layer
from deltaprop.layers.branches import Parallel
from deltaprop.layers.containers import Sequential
from deltaprop.layers.parameters import Parameter

_MAX_DESCRIPTION_LENGTH = 60


def create_layer_table(net: Architecture) -> DisplayTable:
    """Return one row for each layer, with its output size, the shapes of its arrays and their element count."""
    _, *layers = net.root.walk()
    labels = [
        (layer.qualified_name.partition(" ")[0].removeprefix("layers"), describe_layer(layer), _list_arrays(layer))
        for layer in layers
    ]
    header = "layer", "type", "arrays"
    widths = [max(map(len, column)) for column in zip(header, *labels, strict=True)]
    rows = [  # `DisplayTable` right-aligns cells, so text is padded to its column's width.
        (*map(str.ljust, texts, widths), layer.output_size, f"{_count_elements(*layer.parameters.values()):,}")
        for texts, layer in zip(labels, layers, strict=True)
    ]
    trainable_count = _count_elements(*(p for p in net.parameters if p.spec.trainable))
    title = f"Network: {net.input_size} inputs, {net.formula_names[-1].partition('#')[0]} cost, {net.dtype}"
    note = f"{trainable_count:,} trainable parameters, {net.n_parameters - trainable_count:,} not trainable"
    return DisplayTable(title, (*map(str.ljust, header, widths), "outputs", "parameters"), rows, [note])


def describe_layer(layer: Layer) -> str:
    """Return the constructor call with its required and non-default arguments, or the class name of a container."""
    if isinstance(layer, Sequential | Parallel) or not is_dataclass(layer):
        return type(layer).__name__
    arguments = []
    for field in fields(layer):
        if (value := getattr(layer, field.name)) == field.default:
            continue
        if isinstance(value, Activation):
            arguments.append(repr(get_formula_name(value).partition("#")[0]))
        else:
            arguments.append(repr(value) if field.name == "units" else f"{field.name}={value!r}")
    description = f"{type(layer).__name__}({', '.join(arguments)})"
    return description if len(description) <= _MAX_DESCRIPTION_LENGTH else f"{type(layer).__name__}(...)"


def _list_arrays(layer: Layer) -> str:
    texts = [f"{p.name} {p.spec.shape}" + " frozen" * p.is_frozen for p in layer.parameters.values()]
    return ", ".join(texts if len(texts) <= 2 else [*texts[:2], f"{len(texts) - 2} more"])


def _count_elements(*parameters: Parameter) -> int:
    return sum(math.prod(parameter.spec.shape) for parameter in parameters)
