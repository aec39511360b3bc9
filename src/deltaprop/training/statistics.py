"""Per-layer statistics: the size of the errors and gradients, and the saturated and dead units."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from deltaprop.backends.numpy import NumpyMath, evaluate_formula
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.formulas.activations import Activation
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.updates import GRADIENT
from deltaprop.training.engine import Engine, compute_squared_norm
from deltaprop.training.history import History
from deltaprop.training.missing_targets import decode_missing_targets
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel, TrainState
from deltaprop.training.trainer import TrainerCallback

_SATURATED_DERIVATIVE, _DEAD_DERIVATIVE = 0.02, 1e-4  # As fractions of the activation's maximum derivative.
_MIN_RECORDED_ROWS, _MAX_RECORDED_ROWS = 64, 256


@dataclass(frozen=True, repr=False)
class LayerStatistics(Printable):
    """One entry for each layer, over a set of rows.

    Attributes:
        delta_norm: The root mean square of each row's ‖δ‖.
        gradient_norm: ‖∂C/∂w‖, of the mean cost.
        saturated: The fraction of sigmoidal activations with a near-zero derivative. For the last layer, the
            fraction of rows with such an output whose error exceeds ½, under a cost that does not cancel σ'.
        dead: The fraction of hidden units whose derivative is almost zero on every row.
    """

    delta_norm: list[float]
    gradient_norm: list[float]
    saturated: list[float]
    dead: list[float]

    def table(self) -> DisplayTable:
        """Return one row for each layer."""
        rows = [
            (layer, delta, gradient, f"{saturated:.0%}", f"{dead:.0%}")
            for layer, (delta, gradient, saturated, dead) in enumerate(zip(*vars(self).values(), strict=True))
        ]
        return DisplayTable("Layers", ("layer", "|delta|", "|gradient|", "saturated", "dead"), rows)


def measure_layers(engine: Engine, parameters: Mapping[str, Array], samples: Samples) -> LayerStatistics:
    net, (_, (z, a, delta), sums) = engine.net, engine.compute_intermediates(parameters, samples)
    statistics = LayerStatistics([], [], [], [])
    with np.errstate(all="ignore"):
        for l, layer in enumerate(net.dense_layers):
            max_derivative, is_sigmoidal = _profile_activations(net)[l]
            statistics.delta_norm.append((compute_squared_norm(delta[l]) / len(samples)) ** 0.5)
            statistics.gradient_norm.append(
                compute_squared_norm(layer.weights.view(sums, GRADIENT).T) ** 0.5 / len(samples)
            )
            derivatives, is_hidden = _compute_derivatives(layer.activation, z[l], a[l]), l < len(net.dense_layers) - 1
            is_saturated: Any = derivatives < _SATURATED_DERIVATIVE * max_derivative
            if is_sigmoidal and not is_hidden:  # By row: one unlearnt class in ten is 1% of the outputs.
                is_saturated = (is_saturated & _find_uncorrected_errors(net, samples, z[l], a[l])).any(axis=1)
            statistics.saturated.append(float(is_sigmoidal * np.count_nonzero(is_saturated) / is_saturated.size))
            is_dead = derivatives.max(axis=0) < _DEAD_DERIVATIVE * max_derivative
            statistics.dead.append(float(np.mean(is_dead)) if is_hidden else 0.0)
    return statistics


class LayerRecorder(TrainerCallback):
    """Measures the layers after each epoch on a fixed sample of rows, which takes a small part of the epoch's time."""

    def __init__(self, samples: Samples) -> None:
        self._samples = samples.subsample_rows(min(max(len(samples) // 100, _MIN_RECORDED_ROWS), _MAX_RECORDED_ROWS))

    def before_commit(self, model: TrainableModel, state: TrainState, entries: History) -> None:
        for name, values in vars(measure_layers(model.engine, state.parameters, self._samples)).items():
            getattr(entries, name).append(values)


def _compute_derivatives(activation: Activation, z: Array, a: Array) -> Array:
    return abs(evaluate_formula(activation.slope, z, a)[0])


@lru_cache(maxsize=16)
def _profile_activations(net: Architecture) -> list[tuple[float, bool]]:
    """Return each activation's maximum derivative, and whether it saturates at both ends."""
    z = np.stack([np.linspace(-30, 30, 241), np.zeros(241)], axis=1)  # A softmax needs a second unit.
    curves = [_compute_derivatives(sigma, z, *evaluate_formula(sigma.value, z))[:, 0] for sigma in net.activations]
    return [(float(np.nanmax(c)), bool(max(c[[0, -1]]) < _SATURATED_DERIVATIVE * np.nanmax(c))) for c in curves]


def _find_uncorrected_errors(net: Architecture, samples: Samples, z: Array, a: Array) -> Array | bool:
    assert samples.y is not None
    y = (samples.y == np.arange(net.sizes[-1]) if samples.has_class_indices else samples.y).astype(a.dtype)
    cancelled = net.cost.compute_from_logits(NumpyMath(), net.activations[-1], z[:1].copy(), y[:1].copy())
    return cancelled is None and abs(a - decode_missing_targets(y)) > 0.5
