"""Compare an analytic gradient, the network's or the caller's, with central differences in float64."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.analysis import gradient_hints
from deltaprop.analysis.layer_check import measure_custom_layer_errors
from deltaprop.analysis.probes import GradientProbe, compute_relative_distance
from deltaprop.analysis.validation import validate_network, validate_targets
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.formulas.costs import Absolute, Huber, Quadratic, Quantile
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.parameters import Parameter
from deltaprop.training.engine import Engine
from deltaprop.training.network import Network
from deltaprop.training.samples import Samples, to_real_array
from deltaprop.validation import validate_number

_MAX_ROWS = 256
_BIAS_JITTER, _MAX_FAILED_ATTEMPTS = 1e-3, 4
_WEIGHT_SCALE_RATIO, _MIN_WEIGHT_SCALE = 0.25, 1e-6
_TOLERANCE, _FLOAT32_TOLERANCE = 1e-6, 1e-4


class LayerCheckResult(NamedTuple):
    """The relative error of one parameter array's gradient, and its likely cause if that is recognised."""

    layer: int
    parameter: str  # Such as "weights[0]".
    error: float
    hint: str = ""


Verdict = LayerCheckResult  # Version-1 pickles refer to the class by this name.


@dataclass(frozen=True, repr=False)
class GradientCheck(Printable):
    """The result of a gradient check. It is truthy if the check passed.

    Attributes:
        verdicts: One result per parameter array. An error is ‖numerical - analytic‖ / (‖numerical‖ + ‖analytic‖).
        tolerance: The largest error that passes.
        layer_errors: The name and the error of each custom layer, which is also checked in isolation.
    """

    verdicts: tuple[LayerCheckResult, ...]
    tolerance: float
    layer_errors: tuple[tuple[str, float], ...] = ()

    @property
    def max_error(self) -> float:
        """The largest error of any parameter array or custom layer."""
        return max([*(result.error for result in self.verdicts), *(error for _, error in self.layer_errors)])

    @property
    def failed_layers(self) -> list[str]:
        """The names of the custom layers whose backward pass is wrong, such as "layers[1][0] (PReLU)"."""
        return [name for name, error in self.layer_errors if error > self.tolerance]

    @property
    def passed(self) -> bool:
        """Whether every error is within the tolerance."""
        return self.max_error <= self.tolerance

    @property
    def layer(self) -> int | None:
        """The failing layer nearest the output, counting those with parameters. BP2 propagates its error downwards."""
        return max((result.layer for result in self.verdicts if result.error > self.tolerance), default=None)

    def __bool__(self) -> bool:
        return self.passed

    def table(self) -> DisplayTable:
        status = "passed" if self.passed else f"FAILED, first at layer {self.layer} in the backward pass"
        if self.failed_layers:
            status = f"FAILED in the backward pass of {' and '.join(self.failed_layers)}"
        rows = [
            (result.layer, result.parameter, f"{result.error:.1e}", "ok" if result.error <= self.tolerance else "wrong")
            for result in self.verdicts
        ]
        notes = [f"The gradient of {name} {hint}." for _, name, _, hint in reversed(self.verdicts) if hint]
        title = f"Gradient check {status} (tolerance {self.tolerance:g})"
        return DisplayTable(title, ("layer", "gradient of", "error", "result"), rows, notes)


def check_gradients(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    weight_decay: float = 0.0,
    *,
    gradients: tuple[Sequence[ArrayLike], Sequence[ArrayLike]] | None = None,
    tolerance: float | None = None,
) -> GradientCheck:
    """Check backpropagation against central differences, on a float64 copy of the network and on its own back end.

    Small arrays are checked element by element, and large ones along random directions. The step adapts to the cost's
    curvature. The check uses at most 256 rows, and perturbs the biases by about 0.001 so that no unit is at a
    non-differentiable point. If no float64 step resolves the cost, it is repeated with smaller weights.

    Args:
        net: The network to check. It is not modified.
        x: Inputs, (rows, inputs).
        y: Target rows or class indices.
        weight_decay: λ in J = mean(C) + (λ / 2) Σ w².
        gradients: `(grad_weights, grad_biases)` to check instead of the network's own, on all rows and at the current
            weights. Biases may be column vectors.
        tolerance: The largest relative error that passes. By default 1e-6, or 1e-4 for `gradients` if they or the
            network are float32.

    Returns:
        A printable result with `passed`, `max_error`, `layer`, `failed_layers` and `verdicts`.

    Raises:
        ValueError: If `net` is not a `Network`, or the data or an option is invalid.

    >>> check_gradients(Network([3, 4, 2], seed=0), [[1, 2, 3], [0, 0, 0]], [0, 1]).passed
    True
    """
    validate_network("net", net)
    net.cost(x, y, weight_decay)  # Validates every row.
    x, is_float32 = to_real_array("x", x), net.dtype != np.float64
    clone, y = _remove_target_offset(net, x, validate_targets(net, y))
    clone.frozen = () if gradients is None else clone.frozen  # Frozen layers are checked too.
    tolerance = None if tolerance is None else validate_number("tolerance", tolerance, zero_allowed=False)
    if gradients is None:
        check = _check_network_gradients(clone, x, y, weight_decay, tolerance or _TOLERANCE)
        check = replace(check, layer_errors=tuple(measure_custom_layer_errors(clone, x, check.tolerance).items()))
        return _add_derivative_hints(check, gradient_hints.find_omitting_activations(net.architecture))
    supplied = _validate_gradients(net, gradients)
    is_float32 = is_float32 or any(gradient.dtype == np.float32 for gradient in supplied.values())
    tolerance = tolerance or (_FLOAT32_TOLERANCE if is_float32 else _TOLERANCE)
    return _check_supplied_gradients(clone, x, y, weight_decay, supplied, tolerance, net.get_host_state().parameters)


def check_engine_gradients(
    engine: Engine,
    parameters: Mapping[str, Array],
    samples: Samples,
    weight_decay: float,
    tolerance: float = _TOLERANCE,
) -> GradientCheck:
    """Check an engine's gradient in float64, at points near `parameters`.

    A unit may lie within a step of a non-differentiable point by chance, so a failure is retried with other biases.
    A cost can also vary faster than float64 resolves, so an inconclusive attempt is retried with smaller weights.
    A wrong derivative fails at every point.
    """
    clone = replace(engine, net=replace(engine.net, dtype=np.dtype(np.float64)))
    checks: list[GradientCheck] = []
    checked, random, weight_scale = _list_differentiable_parameters(clone.net), np.random.default_rng(0), 1.0
    while len(checks) < _MAX_FAILED_ATTEMPTS and not any(checks):
        arrays = clone.net.allocate_parameters()
        for source, target in zip(engine.net.parameters, clone.net.parameters, strict=True):
            values = source.view(parameters).astype(np.float64)
            if source.is_vector and source.spec.trainable:
                values += random.normal(0, _BIAS_JITTER, values.shape)
            target.view(arrays)[...] = values * weight_scale if source.spec.decay else values
        probe = GradientProbe(partial(clone.compute_cost, arrays, samples, weight_decay), random, tolerance)
        means = clone.compute_mean_gradients(arrays, samples, clone.sum_gradients(arrays, samples)[1], weight_decay)
        gradients = dict(zip(clone.net.parameters, means, strict=True))
        errors = [probe.measure_error(parameter.view(arrays), gradients[parameter]) for _, parameter in checked]
        if weight_scale > _MIN_WEIGHT_SCALE and not all(error.conclusive for error in errors):
            weight_scale *= _WEIGHT_SCALE_RATIO
            continue
        results = (_create_result(*entry, error.value) for entry, error in zip(checked, errors, strict=True))
        checks.append(GradientCheck(tuple(results), tolerance))
    return min(checks, key=lambda check: check.max_error)


def _list_differentiable_parameters(net: Architecture) -> list[tuple[int, Parameter]]:
    """Return each parameter that has an exact gradient, with its layer's index among the layers with parameters."""
    return [
        (index, parameter)
        for index, layer in enumerate(layer for layer in net.root.walk() if layer.parameters)
        for parameter in layer.parameters.values()
        if parameter.spec.trainable and not parameter.spec.straight_through
    ]


def _create_result(layer: int, parameter: Parameter, error: float, hint: str = "") -> LayerCheckResult:
    name, _, index = parameter.name.partition(".")
    return LayerCheckResult(layer, f"{name}[{index}]" if index else name, error, hint)


def _check_network_gradients(net: Network, x: Array, y: Array, weight_decay: float, tolerance: float) -> GradientCheck:
    samples = net.samples(x, y).subsample_rows(_MAX_ROWS)
    return check_engine_gradients(net.engine, net.train_state.parameters, samples, weight_decay, tolerance)


def _remove_target_offset(net: Network, x: Array, y: Array) -> tuple[Network, Array]:
    """Return a float64 clone. If the cost depends only on a - y, move the output biases into y to keep precision."""
    clone, uses_residual = net.copy("float64"), type(net.architecture.cost) in (Quadratic, Absolute, Huber, Quantile)
    if uses_residual and net.architecture.formula_names[-2] == "identity" and not net.samples(x, y).has_class_indices:
        y, clone.biases[-1] = y - clone.biases[-1], np.zeros(net.sizes[-1])
    return clone, y


def _validate_gradients(net: Network, gradients: tuple[Sequence[ArrayLike], Sequence[ArrayLike]]) -> dict[str, Array]:
    """Return the gradients by parameter name. The entry for the biases of a layer without any is ignored."""
    layer_count = len(net.weights)
    if (
        not isinstance(gradients, tuple | list)
        or len(gradients) != 2
        or any(len(arrays) != layer_count for arrays in gradients)
    ):
        raise ValueError(f"gradients must be (grad_weights, grad_biases), each a list of {layer_count} arrays.")
    weights, biases = ([to_real_array("gradients", array) for array in arrays] for arrays in gradients)
    biases = [b.ravel() if b.ndim == 2 and 1 in b.shape else b for b in biases]
    return {
        layer.parameters[key].name: arrays[index]
        for index, layer in enumerate(net.architecture.dense_layers)
        for key, arrays in (("weights", weights), ("biases", biases))
        if key in layer.parameters
    }


def _check_supplied_gradients(
    net: Network,
    x: Array,
    y: Array,
    weight_decay: float,
    supplied: dict[str, Array],
    tolerance: float,
    original_parameters: Mapping[str, Array],
) -> GradientCheck:
    """`original_parameters` still has the output biases that `_remove_target_offset` moved into `y`."""
    probe = GradientProbe(partial(net.cost, x, y, weight_decay), np.random.default_rng(0), tolerance)
    references = net.gradient(x, y, weight_decay).grad_parameters
    is_reference_verified = _check_network_gradients(net, x, y, weight_decay, tolerance).passed
    results = []
    for layer, parameter in _list_differentiable_parameters(net.architecture):
        if parameter.name not in supplied:
            continue
        array, reference = supplied[parameter.name], references[parameter.name]
        values, gradient, error = parameter.view(net.train_state.parameters), array.astype(np.float64), float("inf")
        if gradient.shape == reference.shape:
            # A verified reference covers every element, and non-differentiable points, where differences fail.
            error = compute_relative_distance(gradient, reference) if is_reference_verified else error
            error = error if error <= tolerance else probe.measure_error(values, gradient).value
        hint = ""
        if error > tolerance:
            hint = gradient_hints.describe_wrong_decay(
                gradient, reference, parameter.view(original_parameters), parameter.spec.decay, weight_decay, tolerance
            ) or gradient_hints.describe_mismatch(gradient, reference, len(x), tolerance)
        results.append(_create_result(layer, parameter, error, hint))
    check = GradientCheck(tuple(results), tolerance)
    if check.passed or not net.architecture.is_mlp:
        return check
    return _add_derivative_hints(
        check, gradient_hints.find_missing_derivatives(net, x, y, weight_decay, supplied, tolerance)
    )


def _add_derivative_hints(check: GradientCheck, parameters: Iterable[Parameter]) -> GradientCheck:
    """Attribute the failure of any of `parameters` to a missing σ'."""
    names = {_create_result(0, parameter, 0.0).parameter for parameter in parameters}
    results = (
        result._replace(hint=gradient_hints.MISSING_DERIVATIVE)
        if result.parameter in names and result.error > check.tolerance
        else result
        for result in check.verdicts
    )
    return replace(check, verdicts=tuple(results))
