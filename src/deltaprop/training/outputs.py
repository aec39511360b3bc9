"""Interpret a network's outputs as class scores, probabilities or regression values."""

from collections.abc import Sequence

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.formulas.activations import Sigmoid, Softmax
from deltaprop.training.network import Network


def has_probability_outputs(net: Network) -> bool:
    return isinstance(net.architecture.activations[-1], Sigmoid | Softmax)


def is_regression(net: Network) -> bool:
    return not net.classes and not has_probability_outputs(net)


def get_classes(net: Network) -> Sequence[object] | None:
    """Return the class names, or else the indices of a softmax's outputs."""
    return net.classes or (range(net.sizes[-1]) if isinstance(net.architecture.activations[-1], Softmax) else None)


def to_class_scores(outputs: Array) -> Array:
    """Return a column for each class. A single output is the probability of the second class."""
    return np.hstack([1 - outputs, outputs]) if outputs.shape[1] == 1 else outputs
