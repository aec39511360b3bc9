"""Layers with hand-derived forward and backward passes, for `Network.from_layers`."""

from deltaprop.layers.base import Context, Deferred, Layer, Materialized
from deltaprop.layers.branches import Add, Concatenate, SelectColumns
from deltaprop.layers.containers import Residual, Sequential
from deltaprop.layers.dense import Dense
from deltaprop.layers.dropout import Dropout
from deltaprop.layers.fourier import FourierFeatures
from deltaprop.layers.gated import GatedDense
from deltaprop.layers.lookup import Embedding
from deltaprop.layers.normalization import BatchNorm, LayerNorm, RMSNorm
from deltaprop.layers.parameters import Constant, Normal, ParameterSpec, Uniform
from deltaprop.layers.piecewise import PiecewiseLinear
from deltaprop.layers.pointwise import ActivationLayer

__all__ = [
    "ActivationLayer",
    "Add",
    "BatchNorm",
    "Concatenate",
    "Constant",
    "Context",
    "Deferred",
    "Dense",
    "Dropout",
    "Embedding",
    "FourierFeatures",
    "GatedDense",
    "Layer",
    "LayerNorm",
    "Materialized",
    "Normal",
    "ParameterSpec",
    "PiecewiseLinear",
    "RMSNorm",
    "Residual",
    "SelectColumns",
    "Sequential",
    "Uniform",
]

LAYERS: dict[str, type[Layer]] = {
    name: cls for name in __all__ if issubclass(cls := globals()[name], Layer) and cls is not Layer
}
"""The built-in layers, by the names that model files store."""
