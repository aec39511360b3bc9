"""The numerical gradient, computed from the cost alone."""

from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.analysis.probes import GradientProbe
from deltaprop.analysis.validation import validate_network, validate_targets
from deltaprop.backends.ops import Array
from deltaprop.training.network import Network
from deltaprop.training.samples import to_real_array
from deltaprop.validation import validate_choice, validate_number

# In float64, these balance truncation and rounding error for a cost of moderate curvature.
_INITIAL_STEPS = {"forward": 1e-8, "central": 1e-5}
_STEP_TOLERANCE = 1e-7


class Gradients(NamedTuple):
    """Arrays with the shapes of `Network.weights` and `Network.biases`."""

    grad_weights: list[Array]
    grad_biases: list[Array]


def finite_differences(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    weight_decay: float = 0.0,
    *,
    method: Literal["forward", "central"] = "central",
    epsilon: float | None = None,
) -> Gradients:
    """Estimate ∂J/∂w in float64 by perturbing one parameter at a time. The network is not modified.

    Args:
        net: The network to differentiate.
        x: Inputs, (rows, inputs).
        y: Target rows or class indices.
        weight_decay: λ in J = mean(C) + (λ / 2) Σ w².
        method: "forward" is (J(w + ε) - J(w)) / ε, with one pass over the data per parameter. "central" is
            (J(w + ε) - J(w - ε)) / 2ε, with two.
        epsilon: A fixed step ε. By default it starts at 1e-8 ("forward") or 1e-5 ("central"), and is reduced for
            each parameter array until the differences converge.

    Returns:
        `grad_weights` and `grad_biases`, each a list with one array per layer.

    Raises:
        ValueError: If `net` is not a `Network`, or the data or an option is invalid.

    >>> net = Network([1, 1], output="identity", dtype="float64")
    >>> net.weights[0] = [[2.0]]
    >>> finite_differences(net, [[3.0]], [1.0]).grad_weights[0].round(6)  # (2 * 3 - 1) * 3
    array([[15.]])
    """
    validate_network("net", net)
    central = validate_choice("method", method, _INITIAL_STEPS) == "central"
    fixed_step = None if epsilon is None else validate_number("epsilon", epsilon, zero_allowed=False)
    clone = net.copy("float64")
    compute_cost = partial(clone.cost, to_real_array("x", x), validate_targets(net, y), weight_decay)
    cost, probe = compute_cost(), GradientProbe(compute_cost, np.random.default_rng(0), _STEP_TOLERANCE)

    def estimate_gradient(parameter: Array) -> Array:
        if not parameter.flags.writeable:  # The zero biases of a layer with bias=False.
            return np.zeros(parameter.shape)
        step = fixed_step or probe.select_step(parameter, _INITIAL_STEPS[method], central)
        gradient = np.empty(parameter.shape)
        for index, value in np.ndenumerate(parameter):
            upper, lower = value + step, value - step if central else value
            parameter[index] = upper
            upper_cost = compute_cost()
            parameter[index] = lower
            # `upper - lower` is the step after rounding. It is 0 if the step is below the parameter's resolution.
            gradient[index] = (upper_cost - (compute_cost() if central else cost)) / (upper - lower or step)
            parameter[index] = value
        return gradient

    layers = zip(clone.architecture.dense_layers, clone.biases, strict=True)
    grad_biases = (estimate_gradient(biases) if layer.bias else np.zeros(layer.units) for layer, biases in layers)
    return Gradients(list(map(estimate_gradient, clone.weights)), list(grad_biases))
