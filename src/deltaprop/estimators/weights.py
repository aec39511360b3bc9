"""Weights in scikit-learn's layout, (fan_in, fan_out), and its initialization."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.estimators.parameters import Activations
from deltaprop.formulas.activations import Sigmoid
from deltaprop.training.network import Network
from deltaprop.training.parameters import ParameterList


class LayerList(list[Array]):
    """`coefs_` or `intercepts_`. Assigning an entry, or writing into one, changes the network."""

    def __init__(self, name: str, parameters: ParameterList) -> None:
        super().__init__(array.T for array in parameters)
        self._name, self._parameters = name, parameters

    def __setitem__(self, layer: Any, value: Any) -> None:
        if isinstance(layer, slice):
            values = list(self)
            values[layer] = value
            self.assign_all(values)
        else:
            self._parameters[layer] = self._validate_and_transpose(layer, value)
            super().__setitem__(layer, self._parameters[layer].T)

    def assign_all(self, values: Iterable[ArrayLike]) -> None:
        values = list(values)
        if len(values) != len(self):
            raise ValueError(f"{self._name} must have {len(self)} entries, not {len(values)}.")
        self._parameters.assign_all([self._validate_and_transpose(l, value) for l, value in enumerate(values)])
        super().__setitem__(slice(None), [array.T for array in self._parameters])

    def _validate_and_transpose(self, layer: int, value: ArrayLike) -> Array:
        if np.shape(value) != self[layer].shape:
            raise ValueError(f"{self._name}[{layer}] must have shape {self[layer].shape}, not {np.shape(value)}.")
        return np.transpose(value)

    def __reduce_ex__(self, protocol: object) -> tuple[type[list[Array]], tuple[list[Array]]]:
        """A copy or a pickle is a plain list, detached from the network."""
        return list, (list(self),)


def initialize_parameters(network: Network, activation: Activations, random: np.random.RandomState) -> None:
    """Sample Glorot-uniform weights and biases. The output layer uses the last hidden activation's gain."""
    activations: Sequence[Any] = (activation or [None]) if isinstance(activation, list) else [activation]
    for l, (fan_in, fan_out) in enumerate(pairwise(network.sizes)):
        name = activations[min(l, len(activations) - 1)]
        bound = math.sqrt((2 if name in ("sigmoid", Sigmoid()) else 6) / (fan_in + fan_out))
        network.weights[l].T[...] = random.uniform(-bound, bound, (fan_in, fan_out))
        network.biases[l][...] = last = random.uniform(-bound, bound, fan_out)
    # Drawing a dropout seed would make every later shuffle differ from scikit-learn's.
    network.train_state.dropout_counter = int(abs(last[0]) / bound * (1 << 32))
