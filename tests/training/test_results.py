import copy
import pickle
from pathlib import Path

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from scipy import sparse, special

import deltaprop as dp
from tests.cases import make_problem
from tests.oracle import XP, assert_close, compute_reference_backprop

FUNCTIONS = {
    "identity": lambda z: z,
    "ln": np.log,
    "relu": lambda z: max(z, 0),
    "relu_prime": lambda z: float(z > 0),
    "identity_prime": lambda z: 1,
    "sigmoid": special.expit,
    "softmax": special.softmax,
    "tanh": np.tanh,
}


@pytest.mark.parametrize(
    ("output", "cost", "compute_terms"),
    [
        ("sigmoid", "quadratic", lambda a, y: (a - y) ** 2 / 2),
        ("sigmoid", "cross_entropy", lambda a, y: -y * anp.log(a) - (1 - y) * anp.log(1 - a)),
        ("softmax", "cross_entropy", lambda a, y: -y * anp.log(a)),
        ("softmax", dp.CrossEntropy(0.3), lambda a, y: -(0.7 * y + 0.1) * anp.log(a)),
        ("exp", "poisson", lambda a, y: a - y * anp.log(a)),
    ],
)
def test_factors_of_bp1_and_bp2_match_autograd(device, output, cost, compute_terms):
    net, x, labels = make_problem([4, 5, 6, 3], 7, ["gelu", "tanh"], output, cost, labels=True, device=device)
    step, y, activations = net.backprop(x, labels), np.eye(3)[labels], net.architecture.activations

    def compute_cost(a, layer):
        for l in range(layer + 1, 3):
            a = activations[l].value(XP, anp.dot(a, net.weights[l].T) + net.biases[l])
        return anp.sum(compute_terms(a, y))

    for l, factor in enumerate([*step.weighted_delta, step.grad_output]):
        assert_close(factor, autograd.grad(compute_cost)(step.a[l], l))
        jacobian = autograd.jacobian(lambda z, l=l: activations[l].value(XP, z))(step.z[l])
        assert_close(step.sigma_prime[l], np.einsum("ijij->ij", jacobian))


@pytest.mark.parametrize("row_count", [1, 5])
def test_factors_are_those_of_the_call_after_weights_and_data_are_edited_in_place(row_count):
    net, x, y = make_problem([2, 3, 2], row_count, "tanh", "identity")
    weights, expected, step = list(net.weights), copy.deepcopy(net.backprop(x, y)), net.backprop(x, y)
    for array in *weights, net.biases[0], x, y:
        array[...] += 1
    np.testing.assert_array_equal(step.weighted_delta[0], expected.weighted_delta[0])
    np.testing.assert_array_equal(step.grad_output, expected.grad_output)
    assert repr(step) == repr(expected)


@pytest.mark.parametrize("weight_decay", [0, 0.1])
@pytest.mark.parametrize(
    "formulas",
    [
        ("sigmoid", "sigmoid", "quadratic"),
        ("tanh", "sigmoid", "cross_entropy"),
        ("relu", "softmax", "cross_entropy"),
        ("softmax", "identity", "quadratic"),
        ("tanh", "softmax", "quadratic"),
    ],
)
def test_each_worked_line_evaluates_to_its_result_and_matches_autograd(formulas, weight_decay):
    net, x, y = make_problem([2, 3, 3, 2], 1, *formulas, device="numpy")
    step, expected = net.backprop(x, y, weight_decay), compute_reference_backprop(net, x, y, weight_decay)
    expected |= {name: getattr(step, name) for name in ("sigma_prime", "grad_output", "weighted_delta")}
    lines = step.worked_example.lines
    for _, quantity, working, result in lines:
        assert eval(quantity, dict(expected)) == pytest.approx(result, abs=1e-12), quantity
        assert eval(working.replace("'", "_prime"), dict(FUNCTIONS)) == pytest.approx(result, abs=2e-3), quantity
    assert sum(line.equation in ("BP3", "BP4") for line in lines) == 29
    assert len(str(step).splitlines()) == len(lines) + 2
    assert str(step).isascii()


@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_worked_example_shows_the_scaled_inputs(convert):
    net = dp.Network([2, 1], output="identity", input_scale=4, device="numpy")
    net.weights = [[[3, -5]]]
    assert net.backprop(convert([[0, 2]]), [1]).worked_example.lines[0][2:] == ("3 * 0 - 5 * 0.5 + 0", -2.5)


@pytest.mark.parametrize(("sizes", "row_count", "message"), [([2, 2], 3, "not 3 and 6"), ([50, 2], 1, "not 1 and 102")])
def test_batch_or_large_network_prints_a_summary(sizes, row_count, message):
    net, x, y = make_problem(sizes, row_count, device="numpy")
    step = net.backprop(x, y)
    assert "root mean square" in str(step)
    with pytest.raises(ValueError, match=f"1 row and at most 100 parameters, {message}"):
        _ = step.worked_example


def test_pickle_keeps_the_factors_even_for_a_local_activation_class():
    class LocalTanh(dp.Tanh):
        pass

    net, x, y = make_problem([2, 3, 2], 1, LocalTanh(), device="numpy")
    step = net.backprop(x, y)
    restored = pickle.loads(pickle.dumps(step))
    assert_close(restored.weighted_delta[0] * restored.sigma_prime[0], step.delta[0])
    assert repr(restored) == repr(step)


def test_released_pickle_raises_an_error_for_factors_that_it_did_not_store():
    objects = pickle.loads((Path(__file__).parents[1] / "serialization/saved/version-1/objects.pkl").read_bytes())
    (step,) = (value for value in objects.values() if type(value).__name__ == "Backprop")
    with pytest.raises(ValueError, match="no sigma_prime. Call Network.backprop again"):
        _ = step.sigma_prime
