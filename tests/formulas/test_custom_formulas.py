"""Custom formulas have the same semantics on every back end."""

import numpy as np
import pytest

import deltaprop as dp
from tests.cases import make_problem


def test_assignment_operators_and_sums_of_comparisons_work_on_numbers(device):
    class StepFunction(dp.Identity):
        def value(self, xp, z):
            z *= 2
            return (z > 0) + (z > 3) - (z < 0)

    net = dp.Network([1, 1], output=StepFunction(), device=device)
    net.weights[0] = [[1]]
    step = net.backprop([[-1], [1], [2]], [0, 0, 0])
    assert (step.z[0].ravel().tolist(), step.a[0].ravel().tolist()) == ([-1, 1, 2], [-1, 1, 2])


def test_subclass_of_softmax_gets_the_categorical_cross_entropy(device):
    class CustomSoftmax(dp.Softmax):
        pass

    net, x, y = make_problem([4, 3], 5, "relu", CustomSoftmax(), labels=True, device=device)
    assert net.cost(x, y) == pytest.approx(-np.log(net.predict(x)[range(5), y]).mean())
    assert dp.check_gradients(net, x, y).passed


def test_activation_that_returns_a_row_reduction_is_rejected():
    class Total(dp.Identity):
        def value(self, xp, z):
            return xp.row_sum(z)

    with pytest.raises(TypeError, match="Total must return a value for each unit"):
        dp.Network([2, 3], output=Total())
