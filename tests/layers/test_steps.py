"""Training steps, compared with the reference loop."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deltaprop as dp
from tests.cases import ANY_SIZES, HIDDEN_ACTIVATIONS, make_problem
from tests.oracle import assert_matches_reference_fit

MOMENTUM = dp.SGD(0.01, momentum=0.9)
OPTIMIZERS = [dp.SGD(0.1), MOMENTUM, dp.SGD(0.05, 0.8, nesterov=True), dp.Adam(0.01), dp.Adam(0.01, 0, 0.5, 1e-3)]


@pytest.mark.parametrize("optimizer", OPTIMIZERS, ids=repr)
@pytest.mark.parametrize(("rows", "batch_size"), [(5, 1), (21, 10), (5, 64), (4201, 2100)])
def test_optimizer_matches_the_reference_loop(device, optimizer, rows, batch_size):
    case = make_problem([5, 9, 3], rows, labels=True, device=device)
    assert_matches_reference_fit(*case, optimizer=optimizer, batch_size=batch_size, epochs=3, weight_decay=0.1)


@pytest.mark.parametrize("optimizer", [MOMENTUM, dp.Adam(0.01)], ids=repr)
def test_float32_stays_near_the_reference_loop(device, optimizer):
    case = make_problem([5, 19, 3], 21, labels=True, dtype="float32", device=device)
    assert_matches_reference_fit(*case, 1e-5, optimizer=optimizer, batch_size=10, epochs=3, weight_decay=0.1)


@pytest.mark.parametrize("activation", HIDDEN_ACTIVATIONS)
def test_activation_matches_the_reference_loop(device, activation):
    case = make_problem([5, 9, 17, 3], 21, activation, "identity", device=device)
    assert_matches_reference_fit(*case, optimizer=MOMENTUM, batch_size=10, epochs=2)


@settings(max_examples=40)
@given(
    hidden=st.lists(ANY_SIZES, min_size=1, max_size=3),
    outputs=ANY_SIZES.filter(lambda size: size > 1),
    batch_size=ANY_SIZES,
    last_batch=st.integers(0, 3),
    density=st.sampled_from([0.05, 1]),
)
def test_any_shape_matches_the_reference_loop(hidden, outputs, batch_size, last_batch, density):
    case = make_problem([*hidden, outputs], batch_size + last_batch, density=density, labels=True)
    assert_matches_reference_fit(*case, optimizer=MOMENTUM, batch_size=batch_size, epochs=2, weight_decay=0.01)


@pytest.mark.parametrize("density", [0.05, 1])
@pytest.mark.parametrize(("sizes", "batch_size"), [([784, 30, 10], 10), ([6, 20, 3], 256), ([300, 600, 130], 200)])
def test_last_batch_of_one_row_ignores_stale_rows_of_the_previous_batch(sizes, batch_size, density):
    case = make_problem(sizes, batch_size + 1, density=density, labels=True)
    assert_matches_reference_fit(*case, optimizer=MOMENTUM, batch_size=batch_size, epochs=2)


def test_decay_shrinks_weights_and_never_biases(device):
    net = dp.Network([2, 2], output="identity", dtype="float64", device=device)
    net.weights, net.biases = [[[1, 2], [3, 4]]], [[5, 6]]
    net.fit([[0, 0]], [[5, 6]], optimizer=dp.SGD(0.5), weight_decay=0.5, epochs=2)  # The gradient of C is 0.
    np.testing.assert_array_equal(net.weights[0], 0.75**2 * np.array([[1, 2], [3, 4]]))
    np.testing.assert_array_equal(net.biases[0], [5, 6])
