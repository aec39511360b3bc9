"""Stopping, schedules and callbacks, and that each resumes exactly in a second fit."""

import numpy as np
import pytest

import deltaprop as dp
from tests.cases import get_state_bytes, make_problem
from tests.oracle import assert_close


def make_overfitting_problem():
    net, x, y = make_problem([5, 40, 3], 90, labels=True)
    return net, x[:60], y[:60], (x[60:], y[60:])


def measure_learning_rates(epochs, **options):
    """The gradient is 1 and SGD has no momentum, so each step changes the bias by its learning rate."""
    net, biases = dp.Network([1, 1], output="identity", cost="absolute", dtype="float64"), [0.0]
    callbacks = [lambda net: biases.append(net.biases[0].item())]
    net.fit([[0]], [1e6], optimizer=dp.SGD(1), epochs=epochs, callbacks=callbacks, **options)
    return np.diff(biases)


def test_cosine_warms_up_decays_and_stays_at_the_final_rate():
    decay = [0.1 + 0.9 * np.cos(np.pi * t / 8) ** 2 for t in (0.5, 1.5, 2.5, 3.5)]
    assert_close(measure_learning_rates(8, schedule=dp.Cosine(6, warmup=2, final=0.1)), [0.25, 0.75, *decay, 0.1, 0.1])


def test_slow_down_divides_the_rate_until_the_minimum():
    rates = measure_learning_rates(99, stopping=dp.EarlyStopping(patience=1, tolerance=1e9, slow_down=1e4))
    assert_close(rates, [1, 1, 1, 1e-4, 1e-4, 1e-8, 1e-8])


def test_early_stopping_ends_after_the_stale_epochs_with_the_best_weights():
    net, x, y, validation = make_overfitting_problem()
    history = net.fit(x, y, optimizer=dp.Adam(0.01), epochs=500, validation=validation, stopping=dp.EarlyStopping(4, 0))
    assert len(history) == np.argmin(history.validation_cost) + 1 + 5
    assert net.cost(*validation) == min(history.validation_cost)
    assert history.converged


def test_scorer_selects_the_best_epoch():
    net, x, y, validation = make_overfitting_problem()
    scores = iter([1, 5, 2, 2, 2])
    history = net.fit(x, y, validation=validation, scorer=lambda y, a: next(scores), stopping=dp.EarlyStopping(2))
    assert history.validation_score == [1, 5, 2, 2, 2]
    assert net.cost(*validation) == history.validation_cost[1]


def test_training_cost_stops_a_fit_at_the_same_epoch_with_or_without_a_callback():
    (without_callback, x, y), (with_callback, *_) = (make_problem([5, 3], 50, labels=True) for _ in range(2))
    for net, callbacks in (without_callback, []), (with_callback, [lambda net: None]):
        net.fit(x, y, optimizer=dp.SGD(0.1), epochs=9999, stopping=dp.EarlyStopping(7, 1e-3), callbacks=callbacks)
    assert get_state_bytes(without_callback) == get_state_bytes(with_callback)
    improvements = -np.diff(without_callback.history.cost)
    assert improvements[-9] >= 1e-3 > improvements[-8:].max()


def test_fit_resumed_from_a_file_or_checkpoint_equals_uninterrupted_fit(tmp_path):
    (uninterrupted, x, y, validation), (split, *_), (checkpointed, *_) = (make_overfitting_problem() for _ in range(3))
    options = {"optimizer": dp.Adam(0.05), "batch_size": 16, "dropout": 0.2, "schedule": dp.Cosine(12, 1)}
    options |= {"validation": validation, "stopping": dp.EarlyStopping(99)}
    uninterrupted.fit(x, y, epochs=12, **options)
    split.fit(x, y, epochs=7, **options)
    assert np.argmin(split.history.validation_cost) < 6  # So the restored weights are not the latest.
    split.save(tmp_path / "split")
    checkpointed.fit(x, y, epochs=9, callbacks=[dp.Checkpoint(tmp_path / "checkpointed", every=7)], **options)
    for name in "split", "checkpointed":
        resumed = dp.load(tmp_path / name)
        resumed.fit(x, y, epochs=5, **options)
        assert get_state_bytes(resumed) == get_state_bytes(uninterrupted)


def test_next_fit_starts_from_weights_edited_after_early_stopping():
    net, x, y, validation = make_overfitting_problem()
    options = {"validation": validation, "stopping": dp.EarlyStopping(99), "epochs": 3}
    net.fit(x, y, **options)
    net.weights[0][0, 0] = 7
    net.fit(x, y, optimizer=dp.SGD(0), **options)
    assert net.weights[0][0, 0] == 7


def test_callback_runs_each_epoch_and_can_stop_the_fit():
    net, x, y, _ = make_overfitting_problem()
    history = net.fit(x, y, epochs=9, callbacks=[lambda net: np.size(net.history.cost) == np.int64(3)])
    assert (len(history), history.stop_reason) == (3, "Stopped by a callback.")


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_training_cost_of_earlier_data_does_not_stop_a_fit_on_new_data(is_reloaded):
    x = np.random.default_rng(0).normal(size=(600, 4))
    net, options = dp.Network([4, 16, 2], seed=0), {"optimizer": dp.Adam(0.01), "stopping": dp.EarlyStopping(2, 0.01)}
    assert net.fit(x, x[:, 0] > 0, epochs=200, **options).converged
    net = dp.Network.from_state(*net.state()) if is_reloaded else net
    net.fit(x, x[:, 1] * x[:, 2] > 0, epochs=200, **options)
    assert net.evaluate(x, x[:, 1] * x[:, 2] > 0).accuracy > 0.9
