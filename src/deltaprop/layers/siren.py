"""SIREN's initialization (Sitzmann et al., 2020), which keeps each sine layer's pre-activations standard normal."""

import math
from collections.abc import Sequence

from deltaprop.formulas.activations import Identity, Sine
from deltaprop.layers.dense import Dense
from deltaprop.layers.parameters import Initializer, Uniform


def create_siren_initializers(layers: Sequence[Dense]) -> dict[str, Initializer]:
    """Return, by parameter name, the initializers of each sine layer and of a linear layer that follows one."""
    initializers: dict[str, Initializer] = {}
    for index, layer in enumerate(layers):
        sine = layers[index - 1].activation if index and isinstance(layer.activation, Identity) else layer.activation
        if isinstance(sine, Sine):
            bound = math.sqrt(6 / layer.input_size) / sine.frequency if index else 1 / layer.input_size
            initializers[layer.weights.name] = Uniform(bound)
            if layer.bias:
                initializers[layer.biases.name] = Uniform(1 / math.sqrt(layer.input_size))
    return initializers
