import tracemalloc

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning

import deltaprop as dp
from tests.cases import get_state_bytes, make_problem
from tests.oracle import assert_close


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_linear_network_reaches_the_ridge_solution_on_several_outputs_of_any_scale(device, scale):
    net, x, y = make_problem([6, 3], 50, "identity", "identity", device=device)
    history = net.fit(x, scale * y, optimizer=dp.LBFGS(tolerance=1e-11), epochs=200, weight_decay=0.1)
    centred = x - x.mean(axis=0)
    ridge = np.linalg.solve(centred.T @ centred / 50 + 0.1 * np.eye(6), centred.T @ y / 50)
    assert_close(net.weights[0] / scale, ridge.T, 1e-7)
    assert history.converged
    assert history.stop_reason.startswith("Converged")


@pytest.mark.parametrize(
    ("optimizer", "epochs", "reason"),
    [(dp.LBFGS(), 5, "5 iterations"), (dp.LBFGS(max_evaluations=8), 99, "8 evaluations")],
)
def test_limit_is_the_recorded_reason_and_the_history_ends_at_the_networks_cost(optimizer, epochs, reason):
    net, x, y = make_problem([4, 9, 3], 60, "tanh", labels=True)
    history = net.fit(x, y, optimizer=optimizer, epochs=epochs, validation=(x, y))
    assert (reason in history.stop_reason, history.converged) == (True, False)
    assert history.cost == sorted(history.cost, reverse=True) == pytest.approx(history.validation_cost)
    assert history.cost[-1] == net.cost(x, y)


def test_line_search_backtracks_from_an_overflow():
    x = np.linspace(0, 300, 20)[:, None]
    net = dp.Network([1, 1], output="exp", cost="poisson", init="small", seed=0)
    net.weights[0] = [[0]]
    net.fit(x, np.exp(0.01 * x[:, 0]), optimizer=dp.LBFGS(), epochs=100)
    assert net.weights[0].item() == pytest.approx(0.01, rel=1e-2)


@pytest.mark.parametrize("options", [{"optimizer": dp.LBFGS()}, {"optimizer": dp.SGD(0.1), "batch_size": None}])
def test_full_batch_memory_does_not_grow_with_rows_times_units(options):
    net, x, y = make_problem([4, 500, 2], 40_000, labels=True)
    net.fit(x[:3000], y[:3000], epochs=1, **options)
    tracemalloc.start()
    net.fit(x, y, epochs=2, **options)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40_000 * 500 * 8 / 20


def test_invalid_row_or_option_leaves_the_network_unchanged():
    net, x, y = make_problem([4, 9, 3], 60)
    before = get_state_bytes(net)
    with pytest.raises(ValueError, match="takes no dropout"):
        net.fit(x, y, optimizer=dp.LBFGS(), dropout=0.1)
    x[59, 1] = np.inf
    with pytest.raises(ValueError, match="row 59"):
        net.fit(x, y, optimizer=dp.LBFGS())
    assert get_state_bytes(net) == before


class TanhWithWrongDerivative(dp.Activation):
    def value(self, xp, z):
        return xp.tanh(z)

    def slope(self, xp, z, a):
        return a - 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_failed_line_search_is_not_convergence(dtype):
    _, x, y = make_problem([4, 2], 60, "relu", "identity")
    model = dp.MLPRegressor(hidden_layer_sizes=5, activation=TanhWithWrongDerivative(), solver="lbfgs", random_state=1)
    with pytest.warns(ConvergenceWarning, match="line search failed"):
        model.fit(x.astype(dtype), x @ [[1, 0], [2, 1], [0, 3], [1, 1]] + y)
    assert not model.network_.history.converged


@pytest.mark.parametrize("scale", [1, 1e3, 1e6])
def test_least_squares_solution_at_the_float32_rounding_limit_is_convergence(scale):
    net, x, y = make_problem([6, 2], 80, "identity", "identity", dtype="float32")
    assert net.fit(x, scale * y, optimizer=dp.LBFGS(tolerance=1e-12), epochs=200).converged
    expected = np.linalg.lstsq(np.c_[x, np.ones(80)], y)[0][:-1]
    assert_close(net.weights[0] / scale, expected.T, 2e-3)
