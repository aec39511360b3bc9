"""Export a model as an ONNX graph. docs/onnx.md lists its inputs and outputs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.files.atomic import open_atomic
from deltaprop.formulas.sparsity import SparseActivation
from deltaprop.training.engine import Engine
from deltaprop.training.network import Network
from deltaprop.training.outputs import get_classes

try:
    from deltaprop.exchange.onnx_graph import Graph, Name
    from deltaprop.exchange.onnx_ops import add_label, add_layers
except ModuleNotFoundError as error:
    raise ValueError(f"Exporting to ONNX needs the `onnx` package: pip install onnx. ({error}.)") from None

_MAX_BYTES = (1 << 31) - (1 << 24)  # A protocol buffer is limited to 2 GB.
_MAX_FLOAT32_SHIFT = 100  # As a multiple of the scale. Beyond it, rounding the input would affect the outputs.


def write(model: Any, path: Path) -> None:
    if hasattr(type(model), "predict_contributions"):
        from deltaprop.exchange.onnx_tabular import build_tabular_model  # Deferred, because it imports scikit-learn.

        onnx_model = build_tabular_model(model._get_ensemble())
    else:
        onnx_model = _build_network_model(model)
    with open_atomic(path) as file:
        file.write(onnx_model.SerializeToString())


def _build_network_model(model: Any) -> Any:
    add_outputs: Callable[[Graph, Any, list[Name]], dict[str, Name]]
    if isinstance(model, Network):
        engine, parameters, add_outputs = model.engine, model.train_state.parameters, _add_network_outputs
    elif hasattr(type(model), "coefs_") and hasattr(model, "_get_network"):
        network = model._get_network()
        engine, parameters, add_outputs = network.engine, network.train_state.parameters, _add_mlp_outputs
    elif hasattr(type(model), "encoder_"):
        engine, parameters, add_outputs = model._get_engine(), model._parameters, _add_autoencoder_outputs
    else:
        raise ValueError(f"ONNX export supports deltaprop's networks and estimators, not a {type(model).__name__}.")
    net = engine.net
    if net.n_parameters * net.dtype.itemsize > _MAX_BYTES:
        raise ValueError(f"ONNX is limited to 2 GB, and the model has {net.n_parameters:,} parameters in {net.dtype}.")
    graph = Graph(net.dtype)
    outputs = add_outputs(graph, model, add_layers(graph, engine, parameters, "X"))
    return graph.build_model({"X": (_select_input_dtype(engine), (net.input_size,))}, outputs)


def _select_input_dtype(engine: Engine) -> np.dtype[Any]:
    shifts = abs(engine.scaling["input_shift"] * engine.scaling["input_factor"]) if engine.scaling else 0
    return np.dtype(np.float64) if np.any(shifts > _MAX_FLOAT32_SHIFT) else engine.net.dtype


def _add_class_scores(graph: Graph, outputs: Name, output_count: int) -> Name:
    """A single output is the probability of the second of two classes."""
    if output_count > 1:
        return outputs
    return graph.add_node("Concat", graph.add_formula(lambda xp, p: 1 - p, outputs), outputs, axis=1)


def _add_network_outputs(graph: Graph, net: Any, activations: list[Name]) -> dict[str, Name]:
    outputs, n_outputs = activations[-1], net.sizes[-1]
    if (classes := get_classes(net)) is None:
        return {"outputs": outputs}
    return {"outputs": outputs, "label": add_label(graph, _add_class_scores(graph, outputs, n_outputs), classes)}


def _add_mlp_outputs(graph: Graph, model: Any, activations: list[Name]) -> dict[str, Name]:
    outputs, n_outputs = activations[-1], model.n_outputs_
    if not hasattr(model, "classes_"):
        if n_outputs == 1:
            outputs = graph.add_node("Squeeze", outputs, graph.add_constant([1], np.int64))
        return {"predictions": outputs}
    if model._labels.multilabel:
        labels = graph.add_cast(graph.add_formula(lambda xp, p: p > 0.5, outputs), np.int64)
        return {"label": labels, "probabilities": outputs}
    probabilities = _add_class_scores(graph, outputs, n_outputs)
    classes = np.resize(model.classes_, max(n_outputs, 2))  # The training set may have had only one class.
    return {"label": add_label(graph, probabilities, classes), "probabilities": probabilities}


def _add_autoencoder_outputs(graph: Graph, model: Any, activations: list[Name]) -> dict[str, Name]:
    """Undo the scaling, as `transform`, `inverse_transform` and a transcoder's `predict` do."""
    engine, (latents, outputs) = model._get_engine(), activations
    prefix, output_name = ("target", "predictions") if engine.net.has_targets else ("input", "reconstruction")
    scale, mean = float(engine.scaling[f"{prefix}_scale"][0]), graph.add_constant(engine.scaling[f"{prefix}_shift"])
    if isinstance(engine.net.sparsity, SparseActivation):
        latents = graph.add_formula(lambda xp, a: a * scale, latents)
    return {"latents": latents, output_name: graph.add_formula(lambda xp, a, mean: a * scale + mean, outputs, mean)}
