"""Jacobians and gradients with respect to the inputs."""

import autograd
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.cases import EDGE_SIZES, Softsign, make_problem
from tests.oracle import XP, assert_close, copy_parameters

SHIFT, SCALE = np.array([1.0, -2, 0]), np.array([3, 0.5, 10])


def compute_reference_outputs(net, x):
    a = x if net.input_shift is None else (x - net.input_shift) / net.input_scale
    for w, b, sigma in zip(*copy_parameters(net), net.architecture.activations, strict=True):
        a = sigma.value(XP, a @ w.T + b)
    return a


def compute_reference_jacobian(net, x):
    """Rows are independent, so each one's Jacobian is that of the sum over rows."""
    return autograd.jacobian(lambda x: compute_reference_outputs(net, x).sum(axis=0))(x).transpose(1, 0, 2)


@pytest.mark.parametrize(("hidden", "output"), [("relu", "softmax"), ("tanh", "sigmoid"), (Softsign(), "identity")])
@settings(max_examples=15)
@given(sizes=st.lists(EDGE_SIZES, min_size=2, max_size=4), rows=EDGE_SIZES)
def test_jacobian_agrees_with_autograd(device, hidden, output, sizes, rows):
    net, x, _ = make_problem(sizes, rows, hidden, output, device=device)
    assert_close(net.jacobian(x), compute_reference_jacobian(net, x))


@pytest.mark.parametrize("n_outputs", [2, 7])
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_jacobian_of_many_rows_is_in_the_units_of_x(forced_workers, n_jobs, n_outputs):
    net, x, _ = make_problem([3, 300, n_outputs], 1001, "tanh", input_shift=SHIFT, input_scale=SCALE, n_jobs=n_jobs)
    assert_close(net.jacobian(x), compute_reference_jacobian(net, x))


def test_input_gradient_and_per_sample_costs_agree_with_autograd(device):
    net, x, y = make_problem([3, 9, 4], 5, "tanh", "sigmoid", "quadratic", input_scale=SCALE, device=device)
    assert_close(
        net.input_gradient(x, y), autograd.grad(lambda x: ((compute_reference_outputs(net, x) - y) ** 2).sum() / 2)(x)
    )
    assert_close(net.costs(x, y), ((compute_reference_outputs(net, x) - y) ** 2).sum(axis=1) / 2)
