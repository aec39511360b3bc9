"""These tests cover every registered activation and cost."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import deltaprop as dp
from deltaprop.formulas.activations import ACTIVATIONS
from deltaprop.formulas.costs import COSTS
from tests.cases import ANY_SIZES, EDGE_SIZES, HIDDEN_ACTIVATIONS, make_problem
from tests.oracle import assert_agrees_with_autograd

PAIRS = [(output, cost) for cost in COSTS for output in ACTIVATIONS if COSTS[cost].supports_output(ACTIVATIONS[output])]


@pytest.mark.parametrize("activation", HIDDEN_ACTIVATIONS)
@settings(max_examples=12)
@given(sizes=st.lists(EDGE_SIZES, min_size=3, max_size=5), rows=EDGE_SIZES)
def test_hidden_activation_agrees_with_autograd(device, activation, sizes, rows):
    assert_agrees_with_autograd(*make_problem(sizes, rows, activation, "identity", device=device), weight_decay=0.1)


@pytest.mark.parametrize(("output", "cost"), PAIRS)
@settings(max_examples=12)
@given(outputs=EDGE_SIZES, rows=EDGE_SIZES, labels=st.booleans())
def test_output_and_cost_agree_with_autograd(device, output, cost, outputs, rows, labels):
    assert_agrees_with_autograd(
        *make_problem([3, 5, outputs], rows, "tanh", output, cost, labels=labels, device=device)
    )


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_in_float32_is_near_autograd(device, name):
    case = make_problem([9, 33, 5], 20, name, "identity", dtype="float32", device=device)
    assert_agrees_with_autograd(*case, weight_decay=0.1, tolerance=1e-5)


@pytest.mark.parametrize("cost", COSTS)
def test_cost_in_float32_is_near_autograd(device, cost):
    output = next(output for output, pair_cost in PAIRS if pair_cost == cost)
    case = make_problem([9, 33, 5], 20, "tanh", output, cost, dtype="float32", device=device)
    assert_agrees_with_autograd(*case, tolerance=1e-5)


@settings(max_examples=40)
@given(sizes=st.lists(ANY_SIZES, min_size=2, max_size=4), rows=ANY_SIZES, density=st.sampled_from([0, 0.05, 0.3, 1]))
def test_any_shape_and_input_density_agrees_with_autograd(device, sizes, rows, density):
    assert_agrees_with_autograd(*make_problem(sizes, rows, density=density, labels=True, device=device))


@pytest.mark.parametrize("density", [0.05, 1])
@pytest.mark.parametrize(
    ("sizes", "rows"),
    [
        pytest.param([784, 30, 10], 10, id="few rows through many weights"),
        pytest.param([4200, 17, 3], 5, id="over 64 blocks of masks"),
        pytest.param([17000, 9, 2], 3, id="over 64 dense blocks"),
        pytest.param([6, 20, 3], 700, id="small gradient from a large batch"),
        pytest.param([6, 20, 3], 4097, id="a last block of one row"),
        pytest.param([300, 600, 130], 257, id="packed panels"),
        pytest.param([5, 3, 1100], 9, id="a wide softmax"),
    ],
)
def test_large_products_agree_with_autograd(device, sizes, rows, density):
    assert_agrees_with_autograd(
        *make_problem(sizes, rows, density=density, labels=True, device=device), weight_decay=0.01
    )


def test_each_hidden_layer_has_a_separate_activation(device):
    net, x, y = make_problem([4, 5, 6, 3], 7, ["sigmoid", "relu"], "identity", device=device)
    (w0, w1, w2), (b0, b1, b2) = net.weights, net.biases
    np.testing.assert_allclose(net.predict(x), np.maximum(1 / (1 + np.exp(-x @ w0.T - b0)) @ w1.T + b1, 0) @ w2.T + b2)
    assert_agrees_with_autograd(net, x, y)


def test_worked_example_matches_published_values(device):
    """Matt Mazur, "A Step by Step Backpropagation Example"."""
    net = dp.Network([2, 2, 2], "sigmoid", "sigmoid", "quadratic", dtype="float64", device=device)
    net.weights = [[[0.15, 0.20], [0.25, 0.30]], [[0.40, 0.45], [0.50, 0.55]]]
    net.biases = [[0.35, 0.35], [0.60, 0.60]]
    x, y = [[0.05, 0.10]], [[0.01, 0.99]]
    np.testing.assert_allclose(net.predict(x), [[0.75136507, 0.772928465]], atol=1e-8)
    assert net.cost(x, y) == pytest.approx(0.298371109, abs=1e-8)
    net.fit(x, y, optimizer=dp.SGD(0.5), epochs=1)
    np.testing.assert_allclose(net.weights[0], [[0.149780716, 0.19956143], [0.24975114, 0.29950229]], atol=1e-8)
    np.testing.assert_allclose(net.weights[1], [[0.35891648, 0.408666186], [0.511301270, 0.561370121]], atol=1e-8)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-6), ("float64", 1e-15)])
def test_gelu_derivative_is_accurate_at_zero_and_at_extreme_inputs(device, dtype, tolerance):
    net = dp.Network([1, 1], output="gelu", dtype=dtype, device=device)
    net.weights[0] = [[1]]
    z = np.array([0, 1e-38, -1e-30, 1e-19, -1e-8, 0.5, -3, 7, -40, 1e10, -1e10])
    expected = stats.norm.cdf(z) + z * stats.norm.pdf(z)
    np.testing.assert_allclose(net.jacobian(z[:, None]).ravel(), expected, rtol=0, atol=tolerance)
