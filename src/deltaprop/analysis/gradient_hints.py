"""Recognise the common mistakes that cause a wrong gradient."""

from collections.abc import Iterator, Mapping

import numpy as np

from deltaprop.analysis.probes import compute_relative_distance
from deltaprop.backends.numpy import evaluate_formula
from deltaprop.backends.ops import Array
from deltaprop.formulas.activations import Activation
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.parameters import Parameter
from deltaprop.training.network import Network

MISSING_DERIVATIVE = "lacks the factor sigma'(z), the derivative of this layer's activation"


def describe_mismatch(gradient: Array, expected: Array, row_count: int, tolerance: float) -> str:
    """Recognise non-finite values, a transpose, a constant factor or a wrong shape."""
    if not np.isfinite(gradient).all():
        return "contains NaN or infinity"
    for candidate, causes in ((gradient, []), (gradient.T, ["transposed"])):
        if candidate.shape == expected.shape and expected.any() and candidate.any():
            factor = float((candidate * expected).sum() / np.square(expected).sum())
            if compute_relative_distance(candidate, factor * expected) <= tolerance:
                if abs(factor - 1) > 2 * tolerance:
                    note = " (the number of rows: a sum where J takes a mean)" * (abs(factor / row_count - 1) < 1e-3)
                    causes.append(f"off by a constant factor of {factor:.4g}{note}")
                return f"is {' and '.join(causes)}" if causes else ""
    return "" if gradient.shape == expected.shape else f"has shape {gradient.shape}, but must have {expected.shape}"


def describe_wrong_decay(
    gradient: Array, expected: Array, values: Array, is_decayed: bool, weight_decay: float, tolerance: float
) -> str:
    """Recognise a gradient that is correct except for its multiple of the parameter's `values`."""
    if gradient.shape != expected.shape or not np.isfinite(gradient).all() or not values.any():
        return ""
    values = values.astype(np.float64)
    undecayed = expected - is_decayed * weight_decay * values
    candidates = [0.0, weight_decay]
    if values.size > 2:  # Any error in one or two elements may fit some multiple by chance.
        candidates.append(float(((gradient - undecayed) * values).sum() / np.square(values).sum()))
    for decay in candidates:
        if compute_relative_distance(gradient, undecayed + decay * values) <= tolerance:
            if not is_decayed:
                return f"includes weight decay of {decay:.4g}, but only weights decay, not biases"
            if decay == 0:
                return f"lacks the weight decay term, {weight_decay:g} * w"
            return f"includes weight decay of {decay:.4g}, but weight_decay={weight_decay:g}"
    return ""


def find_omitting_activations(net: Architecture) -> Iterator[Parameter]:
    """Yield the parameters of each dense layer whose own activation omits σ' from its backward pass."""
    for layer in net.dense_layers:
        if _omits_derivative(layer.activation):
            yield from layer.parameters.values()


def _omits_derivative(activation: Activation) -> bool:
    """Return whether `backward` passes its gradient through unchanged, although the activation's slope is not 1."""
    z = np.linspace(-4, 4, 32)[None]
    with np.errstate(all="ignore"):
        (a,) = evaluate_formula(activation.value, z)
        (result,) = evaluate_formula(activation.backward, z, z, a)
        return np.array_equal(result, z) and not np.allclose(np.diff(a), np.diff(z))


def find_missing_derivatives(
    net: Network, x: Array, y: Array, weight_decay: float, supplied: Mapping[str, Array], tolerance: float
) -> list[Parameter]:
    """Return the parameters whose `supplied` gradient equals that of a backward pass without their layer's σ'.

    The pass keeps each omission that it finds, so σ' may be missing from any set of layers. `net` must be an MLP.
    """
    step, parameters = net.backprop(x, y), []
    if net.input_shift is not None and net.input_scale is not None:
        x = (x - net.input_shift) / net.input_scale
    inputs, gradient = [x, *step.a], step.grad_output
    with np.errstate(all="ignore"):
        for l, layer in reversed(list(enumerate(net.architecture.dense_layers))):
            undecayed = gradient.T @ inputs[l] / len(x)
            candidates = [(layer.weights, undecayed + decay * net.weights[l]) for decay in (0, weight_decay)]
            candidates.append((layer.biases, gradient.mean(axis=0)))
            matches = [
                parameter
                for parameter, candidate in candidates
                if np.shape(supplied.get(parameter.name, ())) == candidate.shape
                and compute_relative_distance(supplied[parameter.name], candidate) <= tolerance
            ]
            if matches:
                delta = gradient
            elif l == len(step.z) - 1:
                delta = step.delta[l]  # Finite even where `grad_output` is not.
            else:
                (delta,) = evaluate_formula(layer.activation.backward, gradient, step.z[l], step.a[l])
            if not (step.sigma_prime[l] == 1).all():
                parameters += matches
            gradient = delta @ net.weights[l]
    return parameters
