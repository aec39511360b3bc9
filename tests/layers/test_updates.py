"""One step with each option, against its definition on autograd's gradient."""

import numpy as np
import pytest

import deltaprop as dp
from tests.cases import get_state_bytes, make_problem
from tests.oracle import assert_close, compute_reference_backprop, copy_parameters

ROWS = pytest.mark.parametrize("rows", [9, 2500])  # In serial pass, and in blocks.


def flatten_parameters(weights, biases):
    return np.concatenate([array.ravel() for array in (*weights, *biases)])


def measure_update(net, x, y, **options):
    before = flatten_parameters(*copy_parameters(net))
    net.fit(x, y, optimizer=dp.SGD(0.5), batch_size=None, epochs=1, **options)
    return (before - flatten_parameters(*copy_parameters(net))) / 0.5


def compute_reference_gradient(net, x, y, weight_decay=0.0):
    expected = compute_reference_backprop(net, x, y, weight_decay)
    return flatten_parameters(expected["grad_weights"], expected["grad_biases"])


@ROWS
@pytest.mark.parametrize("clip_norm", [0.01, 100])
def test_clipping_rescales_only_a_gradient_above_clip_norm(device, rows, clip_norm):
    net, x, y = make_problem([70, 90, 3], rows, device=device)
    gradient = compute_reference_gradient(net, x, y, 0.1)
    expected = gradient * min(1, clip_norm / np.linalg.norm(gradient))
    assert_close(measure_update(net, x, y, weight_decay=0.1, clip_norm=clip_norm), expected)


def test_clipping_is_bitwise_equal_for_any_thread_count(forced_workers):
    (serial, x, y), (threaded, *_) = (make_problem([200, 300, 3], 90, n_jobs=n_jobs) for n_jobs in (1, 3))
    for net in serial, threaded:
        net.fit(x, y, batch_size=20, epochs=2, clip_norm=0.1)
    assert get_state_bytes(serial) == get_state_bytes(threaded)


def test_decoupled_decay_bypasses_adams_scaling_and_the_biases(device):
    (baseline, x, y), (decayed, *_) = (make_problem([4, 6, 3], 9, device=device) for _ in range(2))
    start = baseline.weights[0]
    for net, decay in (baseline, 0), (decayed, 0.3):
        net.fit(x, y, optimizer=dp.Adam(0.1), epochs=1, decoupled_weight_decay=decay)
    assert_close(baseline.weights[0] - decayed.weights[0], 0.1 * 0.3 * start)
    assert_close(baseline.biases[0], decayed.biases[0])


@ROWS
def test_integer_weights_act_as_repeated_rows(device, rows):
    net, x, y = make_problem([4, 6, 3], rows, labels=True, device=device)
    weights = np.arange(rows) % 3
    repeated = np.repeat(x, weights, axis=0), np.repeat(y, weights)
    cost, gradient = (
        compute_reference_backprop(net, *repeated, 0.1)["cost"],
        compute_reference_gradient(net, *repeated, 0.1),
    )
    assert net.cost(x, y, 0.1, weights) == pytest.approx(cost, rel=1e-12)
    assert net.evaluate(x, y, weights) == pytest.approx(net.evaluate(*repeated))
    assert_close(flatten_parameters(*net.gradient(x, y, 0.1, weights)[1:]), gradient)
    assert_close(measure_update(net, x, y, weight_decay=0.1, sample_weight=weights), gradient)


def test_batch_whose_weights_are_all_zero_changes_nothing(device):
    (net, x, y), (reference, *_) = (make_problem([4, 6, 3], 8, device=device) for _ in range(2))
    options = {"optimizer": dp.SGD(0.1), "batch_size": 4, "epochs": 2, "shuffle": False}
    history = net.fit(x, y, sample_weight=[0] * 4 + [1] * 4, **options)
    options["optimizer"] = dp.SGD(0.2)  # The other batch has twice the mean weight.
    assert_close(history.cost, reference.fit(x[4:], y[4:], **options).cost)
    assert_close(net.weights[0], reference.weights[0])


@pytest.mark.parametrize(("output", "smoothed"), [("softmax", [0.8, 0.1, 0.1]), ("sigmoid", [0.85, 0.15, 0.15])])
def test_label_smoothing_is_training_on_softer_targets(device, output, smoothed):
    (net, x, _), (baseline, *_) = (
        make_problem([4, 3], 1, "relu", output, c, device=device) for c in (dp.CrossEntropy(0.3), None)
    )
    assert_close(
        flatten_parameters(*net.gradient(x, [0])[1:]), compute_reference_gradient(baseline, x, np.array([smoothed]))
    )
    assert net.copy().architecture.cost == dp.CrossEntropy(0.3)
