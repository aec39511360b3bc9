"""Convert a training state and history to and from JSON and named arrays. docs/model-file.md has the format."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.formulas.activations import Activation
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.naming import parse_formula_name
from deltaprop.layers import Layer
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.encoding import decode_layers
from deltaprop.layers.updates import list_moment_names
from deltaprop.training import arguments
from deltaprop.training.history import History
from deltaprop.training.state import DataCursor, EarlyStoppingState, TrainState

_STOPPING_WEIGHTS = "best", "latest"
_STOPPING_KEYS = "uses_validation", "stale_epochs", "learning_rate_divisor", "data_fingerprint"


def serialize_state(net: Architecture, state: TrainState, history: History) -> tuple[dict[str, Any], dict[str, Array]]:
    """`state` must be on the host."""
    stopping, series = state.early_stopping, history.series
    config = {
        "optimizer": {"type": state.optimizer, "moments": len(state.moments), "steps": state.steps},
        "schedule": {"type": state.schedule, "epochs": state.scheduled_epochs, "rows": state.scheduled_rows},
        "early_stopping": {name: getattr(stopping, name) for name in _STOPPING_KEYS},
        "outcome": {name: value for name, value in vars(history).items() if name not in series},
        "random_state": state.random_state,
        "dropout_counter": state.dropout_counter,
        "cursor": asdict(state.cursor),
    }
    arrays = {f"history.{name}": np.array(values) for name, values in series.items() if values}
    arrays["best_score"] = np.array([stopping.best_score])  # JSON has no infinity.
    for p in net.parameters:
        arrays[p.name] = p.copy_values(state.parameters)
        arrays |= {f"{p.name}.{name}": p.copy_values(state.moments, name) for name in state.moments}
        arrays |= {f"{p.name}.{name}": p.copy_values(w) for name in _STOPPING_WEIGHTS if (w := getattr(stopping, name))}
    return config, arrays


def validate_stored_shape(arrays: Mapping[str, Array], name: str, shape: tuple[int, ...]) -> None:
    """Call this before allocating, so that a corrupt config cannot cause a huge allocation."""
    if name not in arrays or arrays[name].shape != shape:
        raise ValueError(f"The model is corrupt: its config requires an array {name!r} of shape {shape}.")


def load_parameters(net: Architecture, arrays: Mapping[str, Array], pattern: str = "{}") -> dict[str, Array]:
    """Return aligned buffers for the parameters. `pattern` formats a parameter's name as its key in `arrays`."""
    _validate_parameter_shapes(net, arrays, pattern)
    parameters = net.allocate_parameters()
    for p in net.parameters:
        p.fill(parameters, arrays[pattern.format(p.name)])
    return parameters


def _validate_parameter_shapes(net: Architecture, arrays: Mapping[str, Array], pattern: str) -> None:
    for p in net.parameters:
        validate_stored_shape(arrays, pattern.format(p.name), p.spec.shape)


def deserialize_architecture(
    config: Mapping[str, Any], arrays: Mapping[str, Array], formulas: Sequence[Activation | Cost | Layer]
) -> Architecture:
    """Return a network's architecture. A config without "layers" describes a multilayer perceptron."""
    functions = [formula for formula in formulas if not isinstance(formula, Layer)]
    sizes, scales_input = config["sizes"], "input_shift" in arrays or "input_scale" in arrays
    if "layers" in config:
        layers = decode_layers(config["layers"], formulas)
        cost: Any = parse_formula_name(config["cost"], functions)
        return arguments.create_layered_architecture(layers, sizes[0], cost, config["dtype"], scales_input)
    names = *config["activations"], config["cost"]
    parsed: list[Any] = [parse_formula_name(name, functions) for name in names]
    for l, (fan_in, fan_out) in enumerate(pairwise(sizes)):
        validate_stored_shape(arrays, f"weights.{l}", (fan_out, fan_in))
    return arguments.create_architecture(sizes, parsed[:-2], parsed[-2], parsed[-1], config["dtype"], scales_input)


def deserialize_state(
    net: Architecture, config: Mapping[str, Any], arrays: Mapping[str, Array]
) -> tuple[TrainState, History]:
    optimizer, schedule, parameters = config["optimizer"], config["schedule"], load_parameters(net, arrays)
    moments: dict[str, Array] = {}
    for name in list_moment_names(min(optimizer["moments"], len(arrays))):  # A corrupt count fails at a missing array.
        _validate_parameter_shapes(net, arrays, "{}." + name)
        moments |= net.allocate_packed(name)
        for p in net.parameters:
            p.fill(moments, arrays[f"{p.name}.{name}"], name)
    weights = {n: load_parameters(net, arrays, "{}." + n) for n in _STOPPING_WEIGHTS if f"weights.0.{n}" in arrays}
    stopping = {**config["early_stopping"], **weights, "best_score": float(arrays["best_score"][0])}
    state = TrainState(
        parameters, config["random_state"], config["dropout_counter"],
        optimizer["type"], moments, optimizer["steps"],
        schedule["type"], schedule["epochs"], schedule["rows"],
        EarlyStoppingState(**stopping), DataCursor(**config["cursor"]),
    )  # fmt: skip
    series = {name.removeprefix("history."): a.tolist() for name, a in arrays.items() if name.startswith("history.")}
    return state, History(**series, **config["outcome"])
