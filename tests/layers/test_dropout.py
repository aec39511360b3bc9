import numpy as np
import pytest

import deltaprop as dp
from tests.cases import get_state_bytes, make_problem
from tests.oracle import assert_close


def sample_masks(device, rate, steps=1):
    """All 4,000 hidden units are 1, so the update of the output weights equals the dropout mask."""
    net = dp.Network([1, 4000, 1], "identity", "identity", dtype="float64", seed=0, device=device)
    masks = []
    for _ in range(steps):
        net.weights, net.biases = [np.ones((4000, 1)), np.zeros((1, 4000))], [np.zeros(4000), [0]]
        net.fit([[1]], [1], optimizer=dp.SGD(1), epochs=1, dropout=rate)
        masks.append(net.weights[1][0])
    return np.array(masks)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_units_drop_at_the_rate_and_independently_and_the_rest_are_scaled_up(device, rate):
    masks = sample_masks(device, rate, steps=20)
    assert_close(np.unique(masks), [0, 1 / (1 - rate)])
    assert abs((masks == 0).mean() - rate) < 0.006
    for first, second in (masks[1:], masks[:-1]), (masks[:, 1:], masks[:, :-1]):
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.012


@pytest.mark.parametrize("activation", ["tanh", "relu", "silu"])
def test_step_is_the_gradient_of_the_cost_under_the_same_mask(device, activation):
    net, x, y = make_problem([3, 6, 5, 2], 7, activation, device=device)

    def compute_cost(change):
        clone = net.copy()
        clone.weights[0] = net.weights[0] + change
        return clone.fit(x, y, optimizer=dp.SGD(0), epochs=1, dropout=0.4).cost[0]

    stepped, direction = net.copy(), np.random.default_rng(0).normal(size=(6, 3))
    stepped.fit(x, y, optimizer=dp.SGD(1), epochs=1, dropout=0.4)
    derivative = (compute_cost(1e-6 * direction) - compute_cost(-1e-6 * direction)) / 2e-6
    assert ((net.weights[0] - stepped.weights[0]) * direction).sum() == pytest.approx(derivative, rel=1e-6)
    assert compute_cost(0) != net.cost(x, y)


@pytest.mark.parametrize("batch_size", [50, 2500])
def test_masks_are_the_same_on_every_back_end_and_thread_count_and_across_fits(forced_workers, batch_size):
    options = {"dropout": 0.3, "batch_size": batch_size, "optimizer": dp.SGD(0.1)}
    (serial, x, y), (threaded, *_), (reference, *_) = (
        make_problem([5, 40, 20, 3], 2600, **device_options)
        for device_options in ({"n_jobs": 1}, {"n_jobs": 3}, {"device": "numpy"})
    )
    for net, fits in (serial, [2]), (threaded, [1, 1]), (reference, [2]):
        for epochs in fits:
            net.fit(x, y, epochs=epochs, **options)
    assert get_state_bytes(serial) == get_state_bytes(threaded)
    assert_close(serial.weights[0], reference.weights[0])
