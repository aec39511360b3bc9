"""The report on a `Network`: the order of its sections, and those on the network itself."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from deltaprop import plots
from deltaprop.analysis.diagnosis import Diagnosis, diagnose, find_last_recorded_epoch
from deltaprop.analysis.gradient_check import check_gradients
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable
from deltaprop.formulas.activations import Softmax
from deltaprop.layers.summary import create_layer_table
from deltaprop.reports.blocks import Block, Plot, Section
from deltaprop.reports.dataset import Dataset, draw_samples, infer_image_shape
from deltaprop.reports.predictions import create_prediction_sections
from deltaprop.training.network import Network
from deltaprop.training.outputs import is_regression

_CHECKED_ROWS, _DIAGNOSED_ROWS = 32, 2000
_MAX_TILES, _MAX_LISTED_CLASSES = 144, 30


def create_network_sections(net: Network, data: Dataset | None) -> list[Section]:
    return [
        Section("Architecture", [*_describe_architecture(net)]),
        Section("Training", [*_describe_training(net)]),
        Section("Gradient check", [*_run_gradient_check(net, data)]),
        Section("Layer diagnosis", [*_diagnose_layers(net, data), *_plot_layer_statistics(net)]),
        Section("Weights", [*_describe_weights(net, data)]),
        *create_prediction_sections(net, data),
    ]


def _describe_architecture(net: Network) -> Iterator[Block]:
    *activations, cost = net.architecture.formula_names
    rows = [(l, w.shape[1], len(w), activations[l], f"{w.size + len(w):,}") for l, w in enumerate(net.weights)]
    title = f"{'-'.join(map(str, net.sizes))}, with {net.architecture.n_parameters:,} parameters in {net.dtype}"
    scaling = " The model shifts and scales its inputs." * net.architecture.scales_input
    if net.architecture.is_mlp:
        yield DisplayTable(
            title, ("layer", "inputs", "units", "activation", "parameters"), rows, [f"Cost: {cost}.{scaling}"]
        )
    else:
        yield create_layer_table(net.architecture)
        yield f"Below, layer l is the dense layer with weights.l.{scaling}"
    if net.classes:
        suffix = f", and {len(net.classes) - _MAX_LISTED_CLASSES:,} more" * (len(net.classes) > _MAX_LISTED_CLASSES)
        yield f"Classes: {', '.join(map(str, net.classes[:_MAX_LISTED_CLASSES]))}{suffix}."


def _describe_training(net: Network) -> Iterator[Block]:
    history = net.history
    if not history.cost:
        yield "The model has no training history."
        return
    units = " If deltaprop train trained it, the costs are those of standardised targets." * is_regression(net)
    yield f"At the last epoch, {len(history):,}, the training cost was {history.cost[-1]:.4g}.{units}"
    yield Plot("The cost at each epoch", partial(plots.learning_curves, history))
    if np.isfinite(history.validation_accuracy).any():
        yield Plot("The validation accuracy at each epoch", partial(plots.learning_curves, history, "accuracy"))


def _run_gradient_check(net: Network, data: Dataset | None) -> Iterator[Block]:
    # Targets that the model fits well would leave almost no gradient to check.
    x, y, description = draw_samples(net, data and data._replace(y=None), _CHECKED_ROWS)
    yield f"Backpropagation is compared with central differences in float64, on {description}."
    yield check_gradients(net, x, y).table()


def _diagnose_layers(net: Network, data: Dataset | None) -> Iterator[Block]:
    epoch = find_last_recorded_epoch(net.history)
    # `train` records a regression in standardised units, and only its record agrees with the curves.
    if epoch is not None and (data is None or data.y is None or is_regression(net)):
        yield f"As recorded in training, at epoch {epoch + 1:,}."
        yield from _describe_diagnosis(diagnose(net.history))
    elif data is not None:
        x, y, description = draw_samples(net, data, _DIAGNOSED_ROWS)
        if data.y is None and not is_regression(net):
            y = _predict_targets(net, x)  # With random classes, confident outputs would seem saturated and wrong.
        yield f"Measured on {description}."
        yield from _describe_diagnosis(diagnose(net, x, y))
    else:
        yield "The history has no layer statistics. Pass data to measure them, or fit with record_layers=True."


def _predict_targets(net: Network, x: Array) -> Array:
    outputs = net.predict(x)
    return outputs.argmax(axis=1) if isinstance(net.architecture.activations[-1], Softmax) else outputs > 0.5


def _describe_diagnosis(diagnosis: Diagnosis) -> Iterator[Block]:
    yield diagnosis.statistics.table()
    messages = [finding.message for finding in diagnosis.findings]
    yield from messages or ["No vanishing or exploding errors, no saturation and no dead layers."]
    if diagnosis.skipped_layers:
        yield f"Not examined for saturated or dead units: {', '.join(diagnosis.skipped_layers)}."


def _plot_layer_statistics(net: Network) -> Iterator[Block]:
    history = net.history
    if history.delta_norm:
        yield Plot("The norm of each layer's error at each epoch", partial(plots.learning_speed, history))
    for name in "saturated", "dead":
        if (np.array(getattr(history, name)) > 0).any():
            yield Plot(f"The fraction of {name} units at each epoch", partial(plots.learning_speed, history, name))


def _describe_weights(net: Network, data: Dataset | None) -> Iterator[Block]:
    weights, shape = net.weights[0], infer_image_shape(net, data)
    if shape is None or weights.shape[1] != net.sizes[0]:
        yield "Layer 0. Red is positive and blue negative."
        yield Plot("The first layer's weights", partial(plots.weight_matrix, weights), (5.2, 4.4))
    else:
        units = f"The first {_MAX_TILES} of the {len(weights):,} units" if len(weights) > _MAX_TILES else "The units"
        legend = " Red is positive and blue negative." * (len(shape) == 2)
        yield f"{units} of layer 0, as images of {shape[0]} × {shape[1]}, each on its own scale.{legend}"
        yield Plot("The first layer's weights", partial(plots.weight_tiles, weights[:_MAX_TILES], shape), (6, 6.2))
    rows = [
        (l, float(w.mean(dtype=np.float64)), float(w.std(dtype=np.float64)), float(np.abs(w).max()))
        for l, w in enumerate(net.weights)
    ]
    yield DisplayTable("Each layer's weights", ("layer", "mean", "standard deviation", "maximum magnitude"), rows)
