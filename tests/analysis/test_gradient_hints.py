import numpy as np
import pytest

import deltaprop as dp
from tests.cases import make_problem
from tests.oracle import compute_reference_backprop


class TanhWithoutDerivative(dp.Tanh):
    def slope(self, xp, z, a):
        return 1


def backpropagate_sigmoids(net, x, y, omitted_layers, weight_decay):
    """A student's implementation under the quadratic cost, without σ' at `omitted_layers`."""
    a = [x]
    for w, b in zip(net.weights, net.biases, strict=True):
        a.append(1 / (1 + np.exp(-a[-1] @ w.T - b)))
    gradient, grad_weights, grad_biases = a[-1] - y, [], []
    for l in reversed(range(len(net.weights))):
        delta = gradient if l in omitted_layers else gradient * a[l + 1] * (1 - a[l + 1])
        grad_weights.insert(0, delta.T @ a[l] / len(x) + weight_decay * net.weights[l])
        grad_biases.insert(0, delta.mean(axis=0))
        gradient = delta @ net.weights[l]
    return grad_weights, grad_biases


def find_parameters_with_hint(check, text):
    return [result.parameter for result in check.verdicts if text in result.hint]


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize("row_count", [1, 9])
@pytest.mark.parametrize("omitted_layers", [[], [0], [1], [2], [0, 1], [0, 2], [0, 1, 2]])
def test_missing_derivative_is_attributed_to_exactly_the_layers_that_omit_it(omitted_layers, row_count, weight_decay):
    net, x, y = make_problem([3, 5, 4, 1], row_count, "sigmoid", "sigmoid", "quadratic", device="numpy")
    gradients = backpropagate_sigmoids(net, x, y, omitted_layers, weight_decay)
    check = dp.check_gradients(net, x, y, weight_decay, gradients=gradients)
    assert check.layer == max(omitted_layers, default=None)
    expected = [f"{name}[{l}]" for l in omitted_layers for name in ("weights", "biases")]
    assert find_parameters_with_hint(check, "sigma'(z)") == expected


def test_missing_derivative_is_recognised_with_input_scaling():
    net, x, y = make_problem(
        [3, 5, 2], 9, "sigmoid", "sigmoid", "quadratic", input_shift=1, input_scale=2, device="numpy"
    )
    check = dp.check_gradients(net, x, y, gradients=backpropagate_sigmoids(net, (x - 1) / 2, y, [0], 0))
    assert find_parameters_with_hint(check, "sigma'(z)") == ["weights[0]", "biases[0]"]


def test_missing_derivative_of_a_custom_activation_is_recognised():
    check = dp.check_gradients(*make_problem([3, 4, 4, 2], 9, ["identity", TanhWithoutDerivative()], device="numpy"))
    assert find_parameters_with_hint(check, "sigma'(z)") == ["weights[1]", "biases[1]"]


@pytest.mark.parametrize(
    ("weight_factor", "bias_factor", "name", "hint"),
    [
        (0, 0, "weights", "lacks the weight decay term, 0.1 * w"),
        (0.2, 0, "weights", "includes weight decay of 0.2, but weight_decay=0.1"),
        (0.1, 0.1, "biases", "includes weight decay of 0.1, but only weights decay, not biases"),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_wrong_weight_decay_is_recognised(weight_factor, bias_factor, name, hint, dtype):
    net, x, y = make_problem([3, 4, 1], 9, "tanh", "identity", device="numpy")
    step = compute_reference_backprop(net, x, y, weight_factor)
    biases = [gradient + bias_factor * b for gradient, b in zip(step["grad_biases"], net.biases, strict=True)]
    gradients = [[gradient.astype(dtype) for gradient in arrays] for arrays in (step["grad_weights"], biases)]
    check = dp.check_gradients(net, x, y, 0.1, gradients=gradients)
    assert [(r.parameter, r.hint) for r in check.verdicts if r.hint] == [(f"{name}[{l}]", hint) for l in (0, 1)]


def test_unrecognised_error_has_no_hint():
    net, x, y = make_problem([3, 4, 2], 9, "sigmoid", "sigmoid", "quadratic", device="numpy")
    weights, biases = backpropagate_sigmoids(net, x, y, [], 0.1)
    check = dp.check_gradients(net, x, y, 0.1, gradients=([w + 0.01 for w in weights], [b + 0.01 for b in biases]))
    assert not check.passed
    assert not any(result.hint for result in check.verdicts)
