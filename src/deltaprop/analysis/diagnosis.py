"""Detect vanishing and exploding gradients, saturated activations, and dead or identical units."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.analysis.validation import validate_network
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.formulas.activations import Identity
from deltaprop.layers.base import Layer
from deltaprop.layers.containers import Residual
from deltaprop.layers.dense import Dense
from deltaprop.layers.pointwise import ActivationLayer
from deltaprop.training.history import History
from deltaprop.training.network import Network
from deltaprop.training.statistics import LayerStatistics, measure_layers

_MAX_ROWS = 2048
_MAX_DELTA_RATIO = 100
_MAX_SATURATED_OUTPUTS, _MAX_DEAD = 0.05, 0.8
# Trained units often saturate, so a moderate fraction is reported only where it also halves δ.
_MODERATE_SATURATION, _SEVERE_SATURATION, _ATTENUATED_RATIO = 0.5, 0.9, 0.5
_IDENTICAL_TOLERANCE, _MAX_LISTED_UNITS = 1e-5, 6


class Finding(NamedTuple):
    kind: str  # "vanishing", "exploding", "saturated", "dead" or "identical"
    layer: int
    message: str


@dataclass(frozen=True, repr=False)
class Diagnosis(Printable):
    """The result of `diagnose`.

    Attributes:
        findings: Each problem's `kind`, `layer` and `message`.
        statistics: The per-layer statistics that the findings are based on.
        skipped_layers: The names of the layers whose units were not examined.
    """

    findings: tuple[Finding, ...]
    statistics: LayerStatistics
    skipped_layers: tuple[str, ...] = ()

    @property
    def healthy(self) -> bool:
        """Whether there are no findings."""
        return not self.findings

    def table(self) -> DisplayTable:
        notes = [finding.message for finding in self.findings]
        notes += [f"{name} was not examined for saturated or dead units." for name in self.skipped_layers]
        return DisplayTable("Diagnosis" if self.findings else "Nothing to report.", (), (), notes)


def layer_statistics(net: Network, x: ArrayLike, y: ArrayLike) -> LayerStatistics:
    """Measure each layer on up to 2,048 of the rows.

    Args:
        net: The network to measure. It is not modified.
        x: Inputs, (rows, inputs).
        y: Target rows or class indices.

    Returns:
        Per layer, the norms `delta_norm` and `gradient_norm`, and the fractions `saturated` and `dead`.

    Raises:
        ValueError: If `net` is not a `Network`, or the data is invalid.

    >>> net = Network([2, 3, 2], seed=0)
    >>> net.biases[0] = [-9, -9, -9]
    >>> layer_statistics(net, [[1, 0], [0, 1]], [0, 1]).dead
    [1.0, 0.0]
    """
    validate_network("net", net)
    samples = net.samples(x, y)
    samples.validate_finite(net.architecture, net.engine.scaling)
    return measure_layers(net.engine, net.train_state.parameters, samples.subsample_rows(_MAX_ROWS))


def diagnose(subject: Network | History, x: ArrayLike | None = None, y: ArrayLike | None = None) -> Diagnosis:
    """Detect vanishing or exploding gradients, saturation, dead layers and identical hidden units.

    A linear output layer's weights carry the scale of the targets, so `diagnose(net, x, y)` divides it out.
    A history has no weights, so it cannot reveal identical units.

    Args:
        subject: A network, or the history of a fit with `record_layers=True`, whose last epoch is used.
        x: Inputs on which to measure the network at its current weights.
        y: Their target rows or class indices.

    Returns:
        A printable result with `healthy`, `findings`, `statistics` and `skipped_layers`.

    Raises:
        TypeError: If `subject` is neither a `Network` nor a `History`.
        ValueError: If there is neither data nor a recorded epoch.

    >>> deep = Network([4, 8, 8, 8, 8, 8, 2], activation="sigmoid", seed=0)
    >>> [finding.kind for finding in diagnose(deep, [[1, 2, 3, 4], [0, 1, 0, 1]], [0, 1]).findings]
    ['vanishing']
    """
    diagnosis = _diagnose_statistics(subject, x, y)
    if not isinstance(subject, Network):
        return diagnosis
    skipped = (layer.qualified_name for layer in subject.architecture.root.walk() if _has_unmeasured_units(layer))
    return replace(
        diagnosis, findings=(*diagnosis.findings, *_find_identical_units(subject)), skipped_layers=(*skipped,)
    )


def _diagnose_statistics(subject: Network | History, x: ArrayLike | None, y: ArrayLike | None) -> Diagnosis:
    if isinstance(subject, Network) and x is not None and y is not None:
        if not isinstance(subject.architecture.activations[-1], Identity):
            return _create_diagnosis(layer_statistics(subject, x, y))
        clone = subject.copy("float64")  # A hidden δ scales with the targets squared, which can overflow float32.
        return _create_diagnosis(
            layer_statistics(clone, x, y), target_scale=float(np.hypot.reduce(clone.weights[-1], axis=1).max())
        )
    history = subject.history if isinstance(subject, Network) else subject
    if not isinstance(history, History):
        raise TypeError(
            f"diagnose takes a Network or a History, not {type(subject).__name__}. For an estimator, pass its network_."
        )
    if (epoch := find_last_recorded_epoch(history)) is None or x is not None or y is not None:
        raise ValueError("diagnose takes a network with x and y, or the history of a fit with record_layers=True.")
    series = history.delta_norm, history.gradient_norm, history.saturated, history.dead
    return _create_diagnosis(LayerStatistics(*(values[epoch] for values in series)))


def find_last_recorded_epoch(history: History) -> int | None:
    """Return the index of the last epoch that has layer statistics."""
    return max((epoch for epoch, fractions in enumerate(history.dead) if not math.isnan(fractions[0])), default=None)


def _create_diagnosis(layers: LayerStatistics, target_scale: float = 1.0) -> Diagnosis:
    """`target_scale` is the factor by which the scale of the targets alone multiplies every hidden δ."""
    for layer, size in reversed(list(enumerate(layers.delta_norm))):
        if not math.isfinite(size):
            hint = "Look for NaN in the weights, or use smaller ones."
            return Diagnosis((Finding("exploding", layer, f"Layer {layer}'s errors are not finite. {hint}"),), layers)
    *hidden, output = layers.delta_norm
    ratios = [*(size / output / (target_scale or 1) if output else 1.0 for size in hidden), 1.0]
    reference = "the output's" if target_scale in (0, 1) else "the output's, adjusted for the last layer's weights"
    ratio_findings = _check_delta_ratios(ratios, reference, has_dead_layer=max(layers.dead) == 1)
    return Diagnosis((*_find_inactive_units(layers, ratios), *ratio_findings), layers)


def _find_inactive_units(layers: LayerStatistics, ratios: list[float]) -> Iterator[Finding]:
    last = len(layers.dead) - 1
    for layer, (saturated, dead) in enumerate(zip(layers.saturated, layers.dead, strict=True)):
        if layer == last and saturated > _MAX_SATURATED_OUTPUTS:
            hint = "Use the cross-entropy cost, which cancels the activation's derivative."
            yield Finding("saturated", layer, f"{saturated:.1%} of the rows have a saturated, wrong output. {hint}")
        elif saturated > (_MODERATE_SATURATION if ratios[layer] < _ATTENUATED_RATIO else _SEVERE_SATURATION):
            hint = "Scale the inputs, or use smaller weights or a smaller learning rate."
            yield Finding(
                "saturated", layer, f"Layer {layer} is saturated in {saturated:.0%} of its activations. {hint}"
            )
        elif dead > _MAX_DEAD:
            hint = "Use a smaller learning rate, or an activation whose derivative is never zero."
            yield Finding("dead", layer, f"Layer {layer} is dead: {dead:.0%} of its units have zero gradient. {hint}")


def _check_delta_ratios(ratios: list[float], reference: str, *, has_dead_layer: bool) -> Iterator[Finding]:
    """`ratios` are ‖δ^l‖ / ‖δ^L‖. Below a fully dead layer they are zero, which needs no second finding."""
    if (largest := max(ratios)) > _MAX_DELTA_RATIO:
        layer, hint = ratios.index(largest), "Use smaller weights, or clip the gradient."
        yield Finding(
            "exploding", layer, f"Errors are exploding: layer {layer}'s are {largest:.3g} times {reference}. {hint}"
        )
    elif (smallest := min(ratios)) < 1 / _MAX_DELTA_RATIO and not has_dead_layer:
        layer, hint = ratios.index(smallest), "Use ReLU, weights scaled by fan-in, or fewer layers."
        yield Finding(
            "vanishing", layer, f"Errors are vanishing: layer {layer}'s are {smallest:.2g} of {reference}. {hint}"
        )


def _has_unmeasured_units(layer: Layer) -> bool:
    """Return whether the layer may have a nonlinearity of its own. Layer statistics cover only dense layers."""
    is_custom = not type(layer).__module__.startswith("deltaprop.")
    is_nonlinear = isinstance(layer, ActivationLayer) and layer.activation != Identity()
    return is_nonlinear or (is_custom and not isinstance(layer, Dense))


def _find_identical_units(net: Network) -> Iterator[Finding]:
    # A residual branch may end in zeros by design: each of those units has its own δ, so they separate in one step.
    branches = (list(layer.walk()) for layer in net.architecture.root.walk() if isinstance(layer, Residual))
    branch_ends = {max((d.index for d in branch if isinstance(d, Dense)), default=-1) for branch in branches}
    for l in range(len(net.weights) - 1):
        rows = np.column_stack([net.weights[l], net.biases[l]])
        if not np.isfinite(rows).all() or (l in branch_ends and not rows.any()):
            continue
        if groups := _group_identical_rows(rows.astype(np.float64)):
            largest = max(groups, key=len)
            listed = ", ".join(map(str, largest[:_MAX_LISTED_UNITS])) + ", ..." * (len(largest) > _MAX_LISTED_UNITS)
            message = (
                f"Layer {l} has identical units: {sum(map(len, groups))} of {len(rows)} have the same weights and bias "
                f"as another, such as units {listed}. They compute the same feature. Initialize the weights at random."
            )
            yield Finding("identical", l, message)


def _group_identical_rows(rows: Array) -> list[Array]:
    """Return the indices of each set of almost equal rows, which sorting by a random projection makes adjacent."""
    order = np.argsort((rows * np.random.default_rng(0).normal(size=rows.shape[1])).sum(axis=1))
    ordered = rows[order]
    differs = abs(np.diff(ordered, axis=0)).max(axis=1) > _IDENTICAL_TOLERANCE * abs(ordered[1:]).max(axis=1)
    return [np.sort(group) for group in np.split(order, np.flatnonzero(differs) + 1) if len(group) > 1]
