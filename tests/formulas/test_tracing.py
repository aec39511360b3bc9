"""Tracing of custom formulas."""

import math

import numpy as np
import pytest

import deltaprop as dp
from tests.cases import Softsign, make_problem
from tests.oracle import assert_agrees_with_autograd


class CustomActivation(dp.Activation):
    def __init__(self, function):
        self.function = function

    def value(self, xp, z):
        return self.function(xp, z)

    def slope(self, xp, z, a):
        return 1


@pytest.mark.parametrize(
    ("function", "hint"),
    [
        (lambda xp, z: np.exp(z), "Use xp.exp"),
        (lambda xp, z: np.abs(z), "Use xp.abs"),
        (lambda xp, z: np.maximum(z, 0), "Use xp.maximum"),
        (lambda xp, z: np.where(z > 0, z, 0), "Use xp.where"),
        (lambda xp, z: np.clip(z, 0, 1), "Use xp.minimum and xp.maximum"),
        (lambda xp, z: z / np.sum(z), "Use xp.row_sum"),
        (lambda xp, z: z if z > 0 else z / 10, "xp.where"),
        (lambda xp, z: max(z, 0), "xp.maximum"),
        (lambda xp, z: math.tanh(z), "xp.tanh"),
        (lambda xp, z: xp.arctan(z), "no xp.arctan.*xp.exp"),
        (lambda xp, z: z * np.ones(3), "or scalars"),
        (lambda xp, z: z / xp.row_sum(1), "a value for each unit"),
        (lambda xp, z: None, "NoneType"),
    ],
)
def test_formula_that_cannot_be_compiled_raises_an_error_with_a_hint(device, function, hint):
    with pytest.raises((TypeError, AttributeError), match=hint):
        dp.Network([2, 3, 2], CustomActivation(function), device=device)


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, z: z**5 - z**-2 + z**0 + z**1 + z**2.0,
        lambda xp, z: abs(z) ** 1.5 + 2**z + abs(z) ** z,
        lambda xp, z: np.float32(0.5) * z + (np.float64(0.5) < z) - (3 - z) / np.int64(7),
        lambda xp, z: xp.where((z >= -1) & ~(z > 1) | (z == 2), +z, -z) * (z != 0.5) * (z <= 2),
        lambda xp, z: 0 * z + 3,
    ],
)
def test_operators_have_numpy_semantics(device, function):
    z = np.array([[-2.5], [-1], [0.5], [1], [1.5], [2], [3]])
    net = dp.Network([1, 1], output=CustomActivation(function), dtype="float64", device=device)
    net.weights[0] = [[1]]
    np.testing.assert_allclose(net.predict(z), function(np, z), rtol=1e-14)


def test_custom_activations_with_different_fields_get_separate_constants(device):
    for half_saturation in 0.5, 3.0:
        assert_agrees_with_autograd(*make_problem([4, 17, 9, 3], 11, Softsign(half_saturation), device=device))


def test_mutating_an_activation_does_not_affect_the_network(device):
    activation = CustomActivation(lambda xp, z: z + 5)
    net = dp.Network([1, 1], output=activation, device=device)
    activation.function = lambda xp, z: z + 7
    assert net.predict([[0]]).tolist() == [[5]]


def test_cost_that_sums_its_terms_is_rejected():
    class Summed(dp.Quadratic):
        def value(self, xp, a, y):
            return xp.row_sum((a - y) ** 2) / 2

    with pytest.raises(TypeError, match="each output's term"):
        dp.Network([1, 3], output="identity", cost=Summed()).cost([[0]], [[1, 1, 1]])
