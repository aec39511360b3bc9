"""The finite-difference step adapts to costs of high curvature."""

from dataclasses import dataclass

import numpy as np
import pytest

import deltaprop as dp
from tests.cases import make_problem
from tests.oracle import compute_reference_backprop


@dataclass(frozen=True)
class Sine(dp.Activation):
    frequency: float
    derivative_factor: float = 1.0

    def value(self, xp, z):
        return xp.sin(self.frequency * z)

    def slope(self, xp, z, a):
        return self.derivative_factor * self.frequency * xp.cos(self.frequency * z)


CASES = pytest.mark.parametrize(
    ("frequency", "depth", "width"), [(30.0, 5, 6), (30.0, 5, 32), (1000.0, 2, 16), (100.0, 6, 9), (30.0, 12, 9)]
)


@CASES
def test_correct_derivative_of_a_high_frequency_sine_passes(frequency, depth, width):
    check = dp.check_gradients(*make_problem([2, *[width] * depth, 1], 20, Sine(frequency), "identity"))
    assert check.passed, check


@CASES
@pytest.mark.parametrize("factor", [1.001, 1 / 30])
def test_wrong_derivative_of_a_high_frequency_sine_fails_at_its_layer(frequency, depth, width, factor):
    activations = [Sine(frequency, factor if index == 1 else 1.0) for index in range(depth)]
    assert dp.check_gradients(*make_problem([2, *[width] * depth, 1], 20, activations, "identity")).layer == 1


def test_supplied_gradient_of_a_high_frequency_network_passes_only_if_correct():
    net, x, y = make_problem([2, *[8] * 5, 1], 20, Sine(30.0), "identity")
    expected = compute_reference_backprop(net, x, y)
    weights, biases = expected["grad_weights"], expected["grad_biases"]
    assert dp.check_gradients(net, x, y, gradients=(weights, biases)).passed
    assert dp.check_gradients(net, x, y, gradients=([1.001 * weights[0], *weights[1:]], biases)).layer == 0


@pytest.mark.parametrize(("method", "tolerance"), [("central", 1e-4), ("forward", 1e-2)])
def test_finite_differences_of_a_high_frequency_network_match_autograd(method, tolerance):
    net, x, y = make_problem([2, *[6] * 5, 1], 20, Sine(30.0), "identity")
    actual = dp.finite_differences(net, x, y, method=method).grad_weights
    for gradient, expected in zip(actual, compute_reference_backprop(net, x, y)["grad_weights"], strict=True):
        assert np.linalg.norm(gradient - expected) < tolerance * np.linalg.norm(expected)


def test_autoencoder_with_large_inputs_passes():
    random = np.random.default_rng(0)
    encoder = 1e-5 * random.normal(size=(4, 6))
    model = dp.SparseAutoencoder.from_weights(dp.KL(), encoder, np.zeros(4), 1e10 * encoder, np.zeros(6))
    check = model.check_gradients(1e5 * random.normal(size=(30, 6)))
    assert check.passed, check
