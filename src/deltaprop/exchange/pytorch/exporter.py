"""Export a model as `torch.nn` modules. What PyTorch has no class for becomes a small `torch.fx.GraphModule`."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial, reduce
from typing import Any, cast

import torch
from torch import nn

from deltaprop import layers
from deltaprop.backends.ops import Array, Ops
from deltaprop.estimators.autoencoder import SparseDictionary
from deltaprop.estimators.classifier import MLPClassifier
from deltaprop.estimators.regressor import MLPRegressor
from deltaprop.exchange.pytorch.dictionary import DictionaryModule
from deltaprop.exchange.pytorch.graph_ops import Proxy, TorchOps, apply_formula, create_graph_module
from deltaprop.exchange.pytorch.tracing import LAYER_ATTRIBUTE
from deltaprop.formulas import activations
from deltaprop.formulas.activations import ACTIVATIONS, Activation
from deltaprop.layers.branches import Parallel
from deltaprop.layers.parameters import Parameter
from deltaprop.training.network import Network

_ACTIVATION_MODULES: dict[type, Callable[[Any], Any]] = {
    activations.ReLU: lambda _: nn.ReLU(),
    activations.LeakyReLU: lambda sigma: nn.LeakyReLU(sigma.leak),
    activations.GELU: lambda _: nn.GELU(),
    activations.TanhGELU: lambda _: nn.GELU("tanh"),
    activations.SiLU: lambda _: nn.SiLU(),
    activations.Mish: lambda _: nn.Mish(),
    activations.Softplus: lambda _: nn.Softplus(threshold=40),  # The default of 20 is inexact in float64.
    activations.Sigmoid: lambda _: nn.Sigmoid(),
    activations.Tanh: lambda _: nn.Tanh(),
    activations.Softmax: lambda _: nn.Softmax(dim=1),
    activations.Exp: lambda _: create_graph_module("Exp", lambda _, x: torch.exp(x)),
    activations.Sine: lambda sigma: create_graph_module("Sine", lambda _, x: torch.sin(sigma.frequency * x)),
}
_TENSOR_NAMES = {
    "weights": "weight", "biases": "bias", "gains": "weight", "shifts": "bias",
    "running_means": "running_mean", "running_variances": "running_var",
}  # fmt: skip


def export_model(model: Any) -> Any:
    """Implement `to_torch`."""
    with torch.inference_mode(False):
        if isinstance(model, Network):
            return _export_network(model).eval()
        if isinstance(model, MLPClassifier | MLPRegressor):
            return _export_network(model._get_network()).eval()
        if isinstance(model, SparseDictionary):
            return DictionaryModule(model).eval()
    raise ValueError(
        f"to_torch supports Network, the MLPs, SparseAutoencoder and Transcoder, not {type(model).__name__}."
    )


def _export_network(network: Network) -> Any:
    modules = _LayerExporter(network.parameters).export_layer(network.architecture.root.layers)
    if network.input_scale is not None:
        scaling = create_graph_module(
            "InputScaling",
            lambda self, x: ((x - self.shift) / self.scale).type_as(self.reference),
            shift=torch.tensor(network.input_shift),  # float64, as in the network.
            scale=torch.tensor(network.input_scale),
            reference=torch.empty(0, dtype=getattr(torch, network.dtype.name)),  # It follows `module.to(dtype)`.
        )
        modules.insert(0, scaling)
    return nn.Sequential(*modules)


def _export_activation(sigma: Activation) -> list[Any]:
    if type(sigma) is activations.Identity:
        return []
    if sigma == ACTIVATIONS["selu"]:
        return [nn.SELU()]
    if type(sigma) in (activations.ELU, activations.SELU):
        alpha, scale = vars(sigma)["alpha"], vars(sigma)["scale"]
        return [nn.ELU(alpha), *([create_graph_module("Scale", lambda _, x: scale * x)] if scale != 1 else [])]
    if type(sigma) in _ACTIVATION_MODULES:
        return [_ACTIVATION_MODULES[type(sigma)](sigma)]
    return [create_graph_module(type(sigma).__name__, lambda _, x: apply_formula(sigma.value, x)[0])]


def _create_parameter(values: Array, requires_grad: bool = True) -> Any:
    return nn.Parameter(torch.tensor(values).contiguous(), requires_grad)


def _assign_tensors(module: Any, tensors: Mapping[str, Any]) -> Any:
    """Fill a module that was created on the meta device, where initialization draws no random numbers."""
    for name, tensor in tensors.items():
        setattr(module, name, tensor)
    return module


class _InferenceContext(layers.Context):
    @property
    def is_training(self) -> bool:
        raise ValueError("its forward pass reads context.is_training, and only its inference pass could be exported")


class _LayerExporter:
    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self._exporters: dict[type, Callable[[Any], list[Any]]] = {  # A subclass may override the forward pass.
            tuple: lambda children: [module for child in children for module in self.export_layer(child)],
            layers.Sequential: lambda layer: [nn.Sequential(*self.export_layer(layer.layers))],
            layers.ActivationLayer: lambda layer: _export_activation(layer.activation),
            layers.Dropout: lambda layer: [nn.Dropout(layer.probability)],
            layers.Dense: self._export_dense,
            layers.GatedDense: self._export_gated_dense,
            layers.Residual: self._export_residual,
            layers.Add: partial(self._export_branches, lambda outputs: reduce(operator.add, outputs)),
            layers.Concatenate: partial(self._export_branches, lambda outputs: torch.cat(outputs, 1)),
            layers.SelectColumns: lambda layer: [
                create_graph_module("SelectColumns", lambda _, x: x[:, list(layer.columns)])
            ],
            layers.LayerNorm: self._export_layer_norm,
            layers.RMSNorm: self._export_rms_norm,
            layers.BatchNorm: self._export_batch_norm,
            layers.Embedding: self._export_embedding,
        }

    def export_layer(self, layer: Any) -> list[Any]:
        """Return the modules of a built layer, or of a tuple of them, in forward order."""
        return self._exporters.get(type(layer), self._export_forward_pass)(layer)

    def _export_parameter(self, parameter: Parameter) -> Any:
        return _create_parameter(self._arrays[parameter.name], parameter.spec.trainable)

    def _export_tensors(self, layer: layers.Layer) -> dict[str, Any]:
        tensors = {_TENSOR_NAMES[key]: self._export_parameter(p) for key, p in layer.parameters.items()}
        return {name: tensor.detach() if name.startswith("running") else tensor for name, tensor in tensors.items()}

    def _export_dense(self, layer: layers.Dense) -> list[Any]:
        linear = nn.Linear(layer.input_size, layer.units, layer.bias, device="meta")
        return [_assign_tensors(linear, self._export_tensors(layer)), *_export_activation(layer.activation)]

    def _export_gated_dense(self, layer: layers.GatedDense) -> list[Any]:
        gate, (linear,) = nn.Sequential(*self._export_dense(layer.gate)), self._export_dense(layer.linear)
        return [
            create_graph_module("GatedDense", lambda self, x: self.gate(x) * self.linear(x), gate=gate, linear=linear)
        ]

    def _export_residual(self, layer: layers.Residual) -> list[Any]:
        branch = nn.Sequential(*self.export_layer(layer.layers))
        return [create_graph_module("Residual", lambda self, x: x + self.branch(x), branch=branch)]

    def _export_branches(self, combine: Callable[[list[Proxy]], Proxy], layer: Parallel) -> list[Any]:
        def run_branches(self: Any, x: Proxy) -> Proxy:
            return combine([branch(x) for branch in vars(self).values()])

        branches = {f"branch_{i}": nn.Sequential(*self.export_layer(branch)) for i, branch in enumerate(layer.branches)}
        return [create_graph_module(type(layer).__name__, run_branches, **branches)]

    def _export_layer_norm(self, layer: layers.LayerNorm) -> list[Any]:
        module = nn.LayerNorm(layer.input_size, layer.eps, layer.affine, layer.bias)
        return [_assign_tensors(module, self._export_tensors(layer))]

    def _export_rms_norm(self, layer: layers.RMSNorm) -> list[Any]:
        return [_assign_tensors(nn.RMSNorm(layer.input_size, layer.eps, layer.affine), self._export_tensors(layer))]

    def _export_batch_norm(self, layer: layers.BatchNorm) -> list[Any]:
        def normalize(self: Any, x: Proxy) -> Proxy:
            return nn.functional.batch_norm(x, **vars(self), momentum=layer.momentum, eps=layer.eps)

        tensors = self._export_tensors(layer)
        if any(layer.parameters[key].is_frozen for key in ("running_means", "running_variances")):
            return [
                create_graph_module("FrozenBatchNorm", normalize, **tensors)
            ]  # `module.train()` does not affect it.
        return [_assign_tensors(nn.BatchNorm1d(layer.input_size, layer.eps, layer.momentum, layer.affine), tensors)]

    def _export_embedding(self, layer: layers.Embedding) -> list[Any]:
        def embed_columns(self: Any, x: Proxy) -> Proxy:
            parts, start = [], 0
            for column in sorted(layer.index_columns):
                parts += [x[:, start:column]] if start < column else []
                parts.append(getattr(self, f"column_{column}")(x[:, column].long()))
                start = column + 1
            return torch.cat(parts + ([x[:, start:]] if start < layer.input_size else []), 1)

        tables = {
            f"column_{column}": self._export_table(table, layer.get_padding_index(column))
            for column, table in zip(layer.index_columns, layer.tables, strict=True)
        }
        return [create_graph_module("Embedding", embed_columns, **tables)]

    def _export_table(self, table: Parameter, padding_index: int | None) -> Any:
        weight = torch.tensor(self._arrays[table.name]).contiguous()
        if padding_index is not None:
            weight[padding_index] = 0
        return nn.Embedding.from_pretrained(weight, not table.spec.trainable, padding_index)

    def _export_forward_pass(self, layer: Any) -> list[Any]:
        """State becomes frozen parameters: unpickling a `GraphModule` would fold operations on buffers into copies."""

        def run_forward_pass(self: Any, x: Proxy) -> Proxy:
            ops = TorchOps({p.name: (p, getattr(self, name)) for name, p in parameters.items()}, x)
            return layer.forward(_InferenceContext(cast(Ops, ops)), x)[0]

        def get_attribute_name(parameter: Parameter) -> str:
            return parameter.name.replace(".", "_")

        class_name = type(layer).__name__
        parameters = {get_attribute_name(p): p for child in layer.walk() for p in child.parameters.values()}
        tensors = {name: self._export_parameter(parameter) for name, parameter in parameters.items()}
        try:
            module = create_graph_module(class_name, run_forward_pass, **tensors)
        except ValueError as error:
            raise ValueError(f"Cannot export {layer.qualified_name} to PyTorch: {error}.") from error
        if layers.LAYERS.get(class_name) is not type(layer):
            return [module]
        wrapper, specs = nn.Sequential(module), layer.declare_parameters()  # Copies of `module` lose attributes.
        description = {
            "class": class_name,
            "fields": asdict(cast(Any, layer)),
            "input_size": layer.input_size,
            "output_size": layer.output_size,
            "parameters": {key: f"0.{get_attribute_name(p)}" for key, p in layer.parameters.items()},
            "state": [key for key, spec in specs.items() if not spec.trainable],
        }
        setattr(wrapper, LAYER_ATTRIBUTE, description)
        return [wrapper]
