"""`fit_networks`, against separate calls of `Network.fit`."""

import signal
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import deltaprop as dp

X = np.random.default_rng(0).normal(size=(200, 5))
Y = X[:, :1] * X[:, 1:2]


def create_networks(count, **options):
    return [dp.Network([5, 9, 1], output="identity", seed=seed, **options) for seed in range(count)]


def assert_same_weights(actual, expected):
    for name, values in expected.parameters.items():
        assert_array_equal(actual.parameters[name], values)


@pytest.mark.parametrize("n_jobs", [1, 2, 16])
def test_each_network_ends_as_after_its_own_fit(n_jobs):
    optimizers, decays = [dp.Adam(0.001), dp.Adam(0.01), dp.SGD(0.05)], np.array([0, 0.01, 0.1])
    options = {"epochs": 3, "batch_size": 16, "dropout": 0.1, "validation": (X[:50], Y[:50])}
    networks = create_networks(3, n_jobs=3)
    histories = dp.fit_networks(networks, X, Y, optimizer=optimizers, weight_decay=decays, n_jobs=n_jobs, **options)
    for index, expected in enumerate(create_networks(3)):
        history = expected.fit(X, Y, optimizer=optimizers[index], weight_decay=decays[index], **options)
        assert_same_weights(networks[index], expected)
        assert histories[index].series["validation_cost"] == history.series["validation_cost"]
        assert networks[index].n_jobs == 3


def test_divergence_of_one_network_leaves_the_others_trained():
    networks = create_networks(3)
    with pytest.raises(dp.DivergenceError, match=r"indices \[1\] diverged"):
        dp.fit_networks(networks, X, Y, optimizer=[dp.SGD(0.01), dp.SGD(1e9), dp.SGD(0.01)], epochs=5, n_jobs=1)
    assert len(networks[0].history) == len(networks[2].history) == 5
    assert all(np.isfinite(values).all() for values in networks[1].parameters.values())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dropout": [0.1, 0.2]}, "dropout has 2 entries, but there are 3 networks"),
        ({"dropout": [0.1, 0.2, 1.5]}, "dropout"),
        ({"epochs": -1}, "epochs"),
        ({"callbacks": [print]}, "callbacks"),
        ({"y": np.full((200, 1), np.nan)}, "NaN"),
    ],
)
def test_invalid_argument_changes_no_network(options, message):
    networks = create_networks(3)
    with pytest.raises(ValueError, match=message):
        dp.fit_networks(networks, **{"x": X, "y": Y} | options)
    for actual, expected in zip(networks, create_networks(3), strict=True):
        assert_same_weights(actual, expected)


def test_repeated_or_different_networks_are_rejected():
    (net,) = create_networks(1)
    with pytest.raises(ValueError, match=r"networks\[1\] is networks\[0\]"):
        dp.fit_networks([net] * 2, X, Y)
    with pytest.raises(ValueError, match=r"networks\[1\] differs"):
        dp.fit_networks([net, dp.Network([5, 10, 1], output="identity")], X, Y)


def test_interrupt_stops_every_network_and_keeps_its_epochs():
    networks, once = create_networks(2), threading.Lock()

    def interrupt_once(y, outputs):
        if all(len(net.history) > 20 for net in networks) and once.acquire(blocking=False):
            signal.raise_signal(signal.SIGINT)
        return 0.0

    with pytest.raises(KeyboardInterrupt):
        dp.fit_networks(networks, X, Y, epochs=10**6, validation=(X, Y), scorer=interrupt_once, n_jobs=2)
    assert 0 < len(networks[0].history) < 10**6
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("deltaprop-network")]


def test_progress_function_receives_increasing_fractions():
    fractions = []
    create_networks(1)[0].fit(X, Y, epochs=4, validation=(X, Y), progress=fractions.append)
    assert fractions == pytest.approx([0.25, 0.5, 0.75, 1])
