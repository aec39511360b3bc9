"""A fit keeps its parameters and optimizer state on the device."""

import numpy as np
import pytest

import deltaprop as dp

X, Y = np.random.default_rng(0).normal(size=(4, 48)), np.arange(4) % 2
WEIGHT_BYTES = 48 * 64 * 4


@pytest.mark.parametrize("options", [{}, {"validation": (X, Y), "stopping": dp.EarlyStopping(), "callbacks": [id]}])
def test_parameters_are_uploaded_once_and_downloaded_only_when_they_are_read(cuda, transferred_bytes, options):
    net, expected = (dp.Network([48, 64, 2], seed=0, device=device) for device in (cuda, "numpy"))
    for model in net, expected:
        model.fit(X, Y, epochs=3, **options)
    assert transferred_bytes["to_host"] < WEIGHT_BYTES / 4
    assert WEIGHT_BYTES < transferred_bytes["to_device"] < 3 * WEIGHT_BYTES
    np.testing.assert_allclose(net.weights[0], expected.weights[0], atol=1e-5)


def test_weights_that_a_callback_edits_reach_the_next_epoch(cuda):
    def halve_weights(network):
        network.weights[0][...] *= 0.5

    net, expected = (dp.Network([48, 4, 2], seed=0, device=device) for device in (cuda, "numpy"))
    for model in net, expected:
        model.fit(X, Y, optimizer=dp.SGD(0.1, momentum=0.9), epochs=2, callbacks=[halve_weights])
    np.testing.assert_allclose(net.weights[0], expected.weights[0], atol=1e-5)
