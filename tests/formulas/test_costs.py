import numpy as np
import pytest
from scipy import special

import deltaprop as dp
from tests.cases import make_problem
from tests.oracle import assert_agrees_with_autograd


def compute_binary_cross_entropy(a, y):
    return -special.xlogy(y, a) - special.xlogy(1 - y, 1 - a)


class Probit(dp.Activation):
    def value(self, xp, z):
        return (1 + xp.erf(z / np.sqrt(2))) / 2

    def slope(self, xp, z, a):
        return xp.exp(-z * z / 2) / np.sqrt(2 * np.pi)


class LogCosh(dp.Cost):
    def value(self, xp, a, y):
        return xp.log((xp.exp(a - y) + xp.exp(y - a)) / 2)

    def slope(self, xp, a, y):
        return xp.tanh(a - y)


@pytest.mark.parametrize(
    ("output", "cost", "terms"),
    [
        ("identity", None, lambda a, y: (a - y) ** 2 / 2),
        ("sigmoid", "quadratic", lambda a, y: (a - y) ** 2 / 2),
        ("sigmoid", None, compute_binary_cross_entropy),
        ("softmax", None, lambda a, y: -y * np.log(a)),
        (Probit(), "cross_entropy", compute_binary_cross_entropy),
        ("identity", "absolute", lambda a, y: abs(a - y)),
        ("identity", dp.Huber(0.7), lambda a, y: special.huber(0.7, a - y)),
        ("identity", dp.Quantile(0.9), lambda a, y: np.maximum(0.9 * (y - a), 0.1 * (a - y))),
        ("exp", "poisson", lambda a, y: special.kl_div(y, a)),
        ("softplus", "poisson", lambda a, y: special.kl_div(y, a)),
        ("identity", LogCosh(), lambda a, y: np.log(np.cosh(a - y))),
    ],
)
def test_cost_is_its_definitions_mean_over_rows_plus_decay(device, output, cost, terms):
    net, x, y = make_problem([4, 3], 6, "relu", output, cost, device=device)
    expected = terms(net.predict(x), y).sum() / 6 + 0.3 / 2 * (net.weights[0] ** 2).sum()
    assert net.cost(x, y, weight_decay=0.3) == pytest.approx(expected, rel=1e-12)
    assert_agrees_with_autograd(net, x, y)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_cross_entropy_of_a_confident_misclassification_is_finite(device, dtype, output):
    net = dp.Network([1, 2], output=output, dtype=dtype, device=device)
    net.weights[0] = [[1000], [-1000]]
    step = net.backprop([[1]], [1])
    assert (step.cost, step.delta[0].tolist()) == (2000, [[1, -1]])


@pytest.mark.parametrize("output", ["identity", "relu", "tanh"])
def test_cross_entropy_rejects_outputs_that_are_not_probabilities(output):
    with pytest.raises(ValueError, match=f"cross_entropy.*{output}"):
        dp.Network([2, 2], output=output, cost="cross_entropy")
