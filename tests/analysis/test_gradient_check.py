import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deltaprop as dp
from deltaprop.formulas.activations import ACTIVATIONS
from deltaprop.training.engine import Engine
from tests.cases import get_state_bytes, make_problem
from tests.oracle import compute_reference_backprop


class SteepTanh(dp.Tanh):
    def slope(self, xp, z, a):
        return 1.01 * (1 - a * a)


class SteepQuadratic(dp.Quadratic):
    def slope(self, xp, a, y):
        return 1.01 * (a - y)


def compute_reference_gradients(net, x, y, weight_decay=0.0):
    step = compute_reference_backprop(net, x, y, weight_decay)
    return step["grad_weights"], step["grad_biases"]


@settings(max_examples=80)
@given(
    sizes=st.lists(st.sampled_from([1, 2, 5, 17, 40]), min_size=2, max_size=5),
    rows=st.sampled_from([1, 7, 300]),
    activation=st.sampled_from(list(ACTIVATIONS)),
    output=st.sampled_from(["identity", "sigmoid", "softmax"]),
    init=st.sampled_from(["fan_in", "normal", "small"]),
    weight_decay=st.sampled_from([0, 0.1]),
    seed=st.integers(0, 1000),
)
def test_correct_gradient_passes(sizes, rows, activation, output, init, weight_decay, seed):
    check = dp.check_gradients(*make_problem(sizes, rows, activation, output, init=init, seed=seed), weight_decay)
    assert check.passed, check


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_check_passes_where_relu_is_not_differentiable_and_leaves_the_network_unchanged(device, dtype):
    net = dp.Network([3, 5, 5, 2], dtype=dtype, seed=0, device=device)
    before = get_state_bytes(net)
    assert dp.check_gradients(net, np.zeros((4, 3)), [0, 1, 1, 1]).passed  # Every z is 0.
    assert get_state_bytes(net) == before


@pytest.mark.parametrize("seed", [30, 48, 51])
def test_many_preactivations_near_zero_pass(seed):
    net, x, y = make_problem([4, 100, 100, 2], 256, labels=True, seed=seed)
    net.biases = [0 * bias for bias in net.biases]
    assert dp.check_gradients(net, x / 1000, y).passed


@pytest.mark.parametrize("activation", ["sigmoid", "tanh", "relu"])
@pytest.mark.parametrize(("sizes", "scale"), [([20, 30, 4], 255), ([10] * 21, 1)], ids=["saturated", "deep"])
def test_tiny_gradients_pass(activation, sizes, scale):
    net, x, y = make_problem(sizes, 16, activation, labels=True, init="normal")
    check = dp.check_gradients(net, scale * x, y)
    assert check.passed, check


@pytest.mark.parametrize("width", [4, 50])
@pytest.mark.parametrize("layer", range(3))
def test_derivative_that_is_one_percent_off_fails_and_its_layer_is_named(device, width, layer):
    activations = [SteepTanh() if l == layer else "tanh" for l in range(3)]
    check = dp.check_gradients(*make_problem([width] * 4, 9, activations[:2], activations[2], device=device))
    assert (check.passed, bool(check), check.layer) == (False, False, layer)
    assert f"layer {layer}" in repr(check)


def test_cost_derivative_that_is_one_percent_off_fails_at_the_output():
    check = dp.check_gradients(*make_problem([3, 4, 2], 9, "tanh", "identity", SteepQuadratic()))
    assert (check.layer, check.max_error) == (1, pytest.approx(0.01 / 2.01, rel=0.03))


def test_custom_tolerance_is_used():
    assert dp.check_gradients(*make_problem([3, 4, 2], 9, SteepTanh()), tolerance=0.02).passed


@pytest.mark.parametrize(("activation", "layer"), [("relu", None), (SteepTanh(), 0)])
def test_million_weights_are_checked_in_under_a_thousand_passes(monkeypatch, activation, layer):
    passes, cost = [], Engine.compute_cost
    monkeypatch.setattr(Engine, "compute_cost", lambda *arguments: passes.append(1) or cost(*arguments))
    assert dp.check_gradients(*make_problem([1000, 1000, 10], 16, activation, labels=True)).layer == layer
    assert 0 < len(passes) < 1000


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_correct_supplied_gradient_passes_with_biases_as_columns(dtype):
    net, x, y = make_problem([30, 20, 4], 300, labels=True)
    weights, biases = compute_reference_gradients(net, x, y, 0.1)
    gradients = [w.astype(dtype) for w in weights], [b[:, None].astype(dtype) for b in biases]
    assert dp.check_gradients(net, x, y, 0.1, gradients=gradients).passed


def test_correct_supplied_gradient_passes_where_the_network_gradient_is_wrong():
    net, x, y = make_problem([3, 4, 2], 9, SteepTanh())
    assert dp.check_gradients(net, x, y, gradients=compute_reference_gradients(net, x, y)).passed
    step = net.backprop(x, y)
    assert dp.check_gradients(net, x, y, gradients=(step.grad_weights, step.grad_biases)).layer == 0


@pytest.mark.parametrize(
    ("layer", "corrupt_gradient", "hint"),
    [
        (0, lambda g: 2 * g, "factor of 2."),
        (0, lambda g: -g, "factor of -1."),
        (0, lambda g: 9 * g, "a sum where J takes a mean"),
        (0, lambda g: g.T, "is transposed."),
        (1, lambda g: g.T, "is transposed."),
        (1, lambda g: g.T / 2, "transposed and off by a constant factor of 0.5."),
        (2, lambda g: g[1:], "must have (3, 20)"),
        (2, lambda g: g * np.nan, "NaN"),
        (1, lambda g: 0 * g, "FAILED"),
        (1, lambda g: np.where(g == g.max(), 1.01 * g, g), "FAILED"),
    ],
)
def test_wrong_supplied_gradient_is_found_and_described(layer, corrupt_gradient, hint):
    net, x, y = make_problem([5, 20, 20, 3], 9, "sigmoid", labels=True)
    weights, biases = compute_reference_gradients(net, x, y)
    weights[layer] = corrupt_gradient(weights[layer])
    check = dp.check_gradients(net, x, y, gradients=(weights, biases))
    assert [v.parameter for v in check.verdicts if v.error > check.tolerance] == [f"weights[{layer}]"]
    assert hint in repr(check)


def test_supplied_gradient_without_weight_decay_fails():
    net, x, y = make_problem([3, 4, 2], 9)
    assert not dp.check_gradients(net, x, y, 0.01, gradients=compute_reference_gradients(net, x, y)).passed


def test_gradients_for_too_few_layers_are_rejected():
    net, x, y = make_problem([3, 4, 2], 9)
    with pytest.raises(ValueError, match="gradients.*2 arrays"):
        dp.check_gradients(net, x, y, gradients=([np.zeros((4, 3))], [np.zeros(4)]))


def test_invalid_row_is_reported_by_its_original_index():
    net, x, y = make_problem([3, 2], 1000)
    x[912, 1] = np.nan
    with pytest.raises(ValueError, match="row 912"):
        dp.check_gradients(net, x, y)


@pytest.mark.parametrize("confidence", [10, 20, 50])
def test_confident_and_correct_network_passes(confidence):
    net = dp.Network([2, 2])
    net.weights[0] = confidence * np.eye(2)
    assert dp.check_gradients(net, np.eye(2), [0, 1]).passed


@pytest.mark.parametrize("offset", [1e6, 1.7e9])
def test_targets_with_a_large_offset_pass_and_a_wrong_gradient_still_fails(offset):
    x = np.random.default_rng(0).normal(size=(50, 4))
    net, y = dp.Network([4, 8, 1], output="identity", dtype="float64", seed=0), offset + x[:, 0]
    net.biases[1] = [offset]
    _, grad_weights, grad_biases = net.gradient(x, y)
    assert dp.check_gradients(net, x, y).passed
    assert dp.check_gradients(net, x, y, gradients=([1.01 * grad_weights[0], grad_weights[1]], grad_biases)).layer == 0
