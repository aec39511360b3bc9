"""Sine layers have the initialization of Sitzmann et al. (2020)."""

import numpy as np
import pytest

import deltaprop as dp


def test_weights_are_uniform_within_the_published_bounds():
    net = dp.Network([2, 256, 256, 64], "sine", "identity", seed=0)
    for weights, bound in zip(net.weights, [1 / 2, np.sqrt(6 / 256) / 30, np.sqrt(6 / 256) / 30], strict=True):
        assert abs(weights).max() == pytest.approx(bound, rel=0.02)
        assert weights.std() == pytest.approx(bound / np.sqrt(3), rel=0.05)


def test_deep_activations_keep_the_variance_of_the_arcsine_distribution():
    net = dp.Network([2, *[256] * 6, 1], "sine", "identity", seed=0, device="numpy")
    x = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    assert [net.predict(x, layer).var() for layer in range(6)] == pytest.approx([0.5] * 6, abs=0.06)


def test_sine_multiplies_the_pre_activation_by_its_frequency(device):
    net, x = dp.Network([1, 3], output="sine", dtype="float64", seed=0, device=device), np.array([[-2.0], [0.3]])
    np.testing.assert_allclose(net.predict(x), np.sin(30 * (x @ net.weights[0].T + net.biases[0])), atol=1e-13)
