import copy
import pickle
import signal

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.backends import get_device
from tests.cases import get_state_bytes, make_problem
from tests.oracle import train_reference


def save_and_load(net, directory):
    net.save(directory / "net.safetensors")
    return dp.load(directory / "net.safetensors")


ROUND_TRIPS = {
    "none": lambda net, directory: net,
    "file": save_and_load,
    "pickle": lambda net, directory: pickle.loads(pickle.dumps(net)),
    "deepcopy": lambda net, directory: copy.deepcopy(net),
}


@pytest.mark.parametrize("round_trip", ROUND_TRIPS)
@pytest.mark.parametrize("optimizer", [dp.SGD(0.1), dp.SGD(0.05, 0.9, nesterov=True), dp.Adam(0.01)], ids=repr)
@pytest.mark.parametrize("validates", [False, True])
def test_resumed_fit_equals_uninterrupted_fit(device, tmp_path, round_trip, optimizer, validates):
    (uninterrupted, x, y), (net, *_) = (
        make_problem([5, 9, 3], 21, labels=True, input_scale=2, device=device) for _ in range(2)
    )
    options = {"optimizer": optimizer, "batch_size": 8, "validation": (x, y) if validates else None}
    uninterrupted.fit(x, y, epochs=10, **options)
    net.fit(x, y, epochs=5, **options)
    net = ROUND_TRIPS[round_trip](net, tmp_path)
    net.device = device
    assert net.fit(x, y, epochs=5, **options).cost == uninterrupted.history.cost[5:]
    assert get_state_bytes(net) == get_state_bytes(uninterrupted)


def test_second_fit_uses_its_own_rate_and_keeps_the_momentum(device):
    net = dp.Network([1, 1], output="identity", dtype="float64", device=device)
    net.fit([[0]], [1], optimizer=dp.SGD(0.5, momentum=0.5), epochs=1)  # v = b = 1/2
    net.fit([[0]], [1], optimizer=dp.SGD(0.25, momentum=0.5), epochs=1)  # v = 1/4 + 1/8
    assert net.biases[0].tolist() == [0.875]


def test_another_optimizer_type_starts_with_zero_moments():
    net, x, y = make_problem([5, 9, 3], 21)
    net.fit(x, y, optimizer=dp.SGD(0.1, momentum=0.9), epochs=2)
    expected, _ = train_reference(net, x, y, dp.Adam(0.01), 21, 2)
    net.fit(x, y, optimizer=dp.Adam(0.01), epochs=2)
    np.testing.assert_allclose(net.weights[0], expected[0], atol=1e-12)


def measure_row_order(net, **options):
    """Row i updates only weight i. Each earlier row halves that update through the bias."""
    net.weights[0], net.biases[0] = np.zeros((1, 12)), [0]
    net.fit(np.eye(12), np.ones(12), optimizer=dp.SGD(0.5), batch_size=1, epochs=1, **options)
    return (-np.log2(net.weights[0][0]) - 1).tolist()


def test_each_epoch_reads_every_row_once_in_a_new_order(device):
    net = dp.Network([12, 1], output="identity", seed=0, device=device)
    orders = [measure_row_order(net), measure_row_order(net), measure_row_order(net, shuffle=False)]
    assert sorted(orders[0]) == sorted(orders[1]) == orders[2] == list(range(12))
    assert len(set(map(tuple, orders))) == 3


def test_seed_determines_the_shuffle_on_every_back_end(device):
    def measure_order(seed, device):
        return measure_row_order(dp.Network([12, 1], output="identity", seed=seed, device=device))

    assert measure_order(1, device) == measure_order(1, "cpu") != measure_order(2, device)


def test_full_batch_epoch_is_one_gradient_step(device):
    net, x, y = make_problem([5, 9, 3], 2500, device=device)
    expected, costs = train_reference(net, x, y, dp.SGD(0.1), 2500, 1)
    assert net.fit(x, y, optimizer=dp.SGD(0.1), batch_size=None, epochs=1).cost == pytest.approx(costs, rel=1e-12)
    np.testing.assert_allclose(net.weights[0], expected[0], atol=1e-12)


def test_validation_runs_after_each_epoch_and_changes_no_weight():
    net, x, y = make_problem([5, 9, 3], 60, labels=True)
    clone, costs, accuracies = net.copy(), [], []
    history = net.fit(x[:40], y[:40], optimizer=dp.Adam(0.05), batch_size=8, epochs=3, validation=(x[40:], y[40:]))
    for _ in range(3):
        clone.fit(x[:40], y[:40], optimizer=dp.Adam(0.05), batch_size=8, epochs=1)
        outputs = clone.predict(x[40:])
        costs.append(-np.log(outputs[range(20), y[40:]]).mean())
        accuracies.append((outputs.argmax(axis=1) == y[40:]).mean())
    assert (history.validation_cost, history.validation_accuracy) == (pytest.approx(costs), accuracies)
    np.testing.assert_array_equal(net.weights[0], clone.weights[0])


def test_progress_shows_on_a_terminal_or_when_enabled(capsys, monkeypatch):
    def is_progress_shown(**options):
        net.fit(x, y, epochs=3, **options)
        out, err = capsys.readouterr()
        assert not out
        return "epoch 3/3" in err

    net, x, y = make_problem([5, 3], 9)
    assert (is_progress_shown(), is_progress_shown(progress=True)) == (False, True)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    assert (is_progress_shown(), is_progress_shown(progress=False)) == (True, False)


@pytest.mark.parametrize("optimizer", [dp.SGD(1000), dp.SGD(1000, momentum=0.9), dp.Adam(1e30)], ids=repr)
@pytest.mark.parametrize("batch_size", [100, None])
def test_divergence_names_the_rate_and_keeps_finite_weights(device, optimizer, batch_size):
    net, x, y = make_problem([5, 9, 3], 2100, "relu", "identity", dtype="float32", device=device)
    with pytest.raises(dp.DivergenceError, match=r"diverged.*learning_rate=(1000|1e\+30)\b") as error:
        net.fit(x, y, optimizer=optimizer, batch_size=batch_size, epochs=20)
    assert "row" not in str(error.value)
    assert all(np.isfinite(array).all() for array in [*net.weights, *net.biases, net.history.cost])


def test_divergence_keeps_the_last_weights_whose_cost_was_finite(device):
    """Each step takes the bias's error e to -2e, and e²/2 overflows float32 from |e| = 2^64."""
    net = dp.Network([1, 1], output="identity", device=device)
    net.biases[0] = [1]
    with pytest.raises(dp.DivergenceError, match="epoch 65"):
        net.fit([[0]], [0], optimizer=dp.SGD(3), epochs=1000)
    assert net.biases[0].tolist() == [-(2.0**63)]


@pytest.mark.parametrize(("hidden", "is_long"), [(9, False), (30_000, True)])
def test_ctrl_c_keeps_part_of_a_long_epoch_and_none_of_a_short_one(monkeypatch, hidden, is_long):
    def run_then_interrupt(*arguments):
        run(*arguments)
        signal.raise_signal(signal.SIGINT)

    net, x, _ = make_problem([5, hidden, 2], 8000)
    y, program = (x[:, 0] > 0).astype(int), get_device("cpu").compile_program
    run, before = program.run, net.cost(x[:99], y[:99])
    with monkeypatch.context() as patch:
        patch.setattr(program, "run", run_then_interrupt)
        with pytest.raises(KeyboardInterrupt):
            net.fit(x, y, optimizer=dp.SGD(1e-4), batch_size=50, epochs=1)
    after = net.cost(x[:99], y[:99])
    assert after < before if is_long else after == before


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_ctrl_c_ends_a_fit_of_a_billion_epochs(run_python, n_jobs):
    script = f"""
        import signal, threading
        import numpy as np
        from tests.cases import make_problem

        signal.signal(signal.SIGINT, signal.default_int_handler)
        net, x, y = make_problem([300, 200, 10], 600, labels=True, n_jobs={n_jobs})
        net.fit(x, y, epochs=1)
        try:
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            net.fit(x, y, epochs=10**9)
        except KeyboardInterrupt:
            print(np.allclose(net.predict(x).sum(axis=1), 1))
    """
    assert run_python(script) == "True\n"
