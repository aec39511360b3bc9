"""Convert unbuilt layers to and from the JSON of a model file. docs/model-file.md has the format."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from deltaprop.formulas.activations import Activation
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.naming import get_formula_name, parse_formula_name
from deltaprop.layers import LAYERS
from deltaprop.layers.base import Layer, compute_signature


def encode_layers(value: Any) -> Any:
    """Return the JSON for a layer, a tuple of layers, or a field of a built-in layer."""
    if isinstance(value, tuple):
        return list(map(encode_layers, value))
    if isinstance(value, Activation):
        return {"formula": get_formula_name(value)}
    if type(value) in LAYERS.values():
        return {"layer": type(value).__name__} | {name: encode_layers(field) for name, field in vars(value).items()}
    return {"custom_layer": _describe_custom_layer(value)} if isinstance(value, Layer) else value


def decode_layers(value: Any, formulas: Sequence[Activation | Cost | Layer]) -> Any:
    """Invert `encode_layers`. `formulas` supplies custom activations and layers."""
    match value:
        case list():
            return tuple(decode_layers(entry, formulas) for entry in value)
        case {"formula": name}:
            return parse_formula_name(name, [formula for formula in formulas if not isinstance(formula, Layer)])
        case {"layer": name, **fields}:
            if name not in LAYERS:
                raise ValueError(f"The model has a layer {name!r}, which this version of deltaprop lacks. Upgrade it.")
            return LAYERS[name](**{str(key): decode_layers(field, formulas) for key, field in fields.items()})
        case {"custom_layer": description}:
            return _find_custom_layer(description, (formula for formula in formulas if isinstance(formula, Layer)))
    return value


def iterate_formulas(value: Any) -> Iterator[Activation | Layer]:
    """Yield the activations and custom layers that `decode_layers` may need for `value`."""
    if isinstance(value, tuple) or type(value) in LAYERS.values():
        for child in value if isinstance(value, tuple) else vars(value).values():
            yield from iterate_formulas(child)
    elif isinstance(value, Activation | Layer):
        yield value


def _describe_custom_layer(layer: Layer) -> str:
    fields = ", ".join(f"{name}={value!r}" for name, value in vars(layer).items())
    return re.sub(r" at 0x\w+", "", f"{type(layer).__name__}({fields})")


def _find_custom_layer(description: str, layers: Iterable[Layer]) -> Layer:
    matches = {compute_signature(layer): layer for layer in layers if _describe_custom_layer(layer) == description}
    if len(matches) > 1:
        raise ValueError(f"{len(matches)} different layers are described as {description}. Rename their classes.")
    if not matches:
        raise ValueError(f"The model uses a custom layer. Load it in Python with formulas=[{description}].")
    return matches.popitem()[1]
