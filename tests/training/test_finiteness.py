"""Non-finite weights, overflow and invalid softmax targets raise errors that name the cause."""

import pickle

import numpy as np
import pytest
import scipy.sparse

import deltaprop as dp
from deltaprop.cli.app import run
from deltaprop.training import finiteness
from tests.cases import get_state_bytes, make_problem

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

METHODS = "predict", "jacobian", "evaluate", "cost", "costs", "input_gradient", "gradient", "backprop", "fit"


def call_method(net, name, x, y):
    return getattr(net, name)(*((x,) if name in METHODS[:2] else (x, y)))


@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
@pytest.mark.parametrize("method", METHODS)
def test_non_finite_weight_of_a_zero_input_raises(method, value, description):
    net, x, y = make_problem([70, 40, 3], 30, density=0.05, labels=True)
    x[:, 5] = 0
    net.predict(x)
    net.weights[0][3, 5] = value
    with pytest.raises(ValueError, match=rf"weights\[0\] contains {description}"):
        call_method(net, method, scipy.sparse.csr_array(x), y)


def test_edit_through_a_view_that_outlives_predictions_is_detected_and_can_be_undone():
    net, x, _ = make_problem([4, 6, 3], 5, "tanh")
    view = net.biases[0].reshape(2, 3).T[1]
    expected = [net.predict(x) for _ in range(3)][-1]
    original, view[0] = view[0], np.inf  # tanh maps it to 1.
    for model in net, net.copy(), pickle.loads(pickle.dumps(net)):
        with pytest.raises(ValueError, match=r"biases\[0\] contains infinity"):
            model.predict(x)
    view[0] = original
    np.testing.assert_array_equal(net.predict(x), expected)


def test_weights_are_not_rescanned_once_their_views_are_released(monkeypatch):
    net, x, _ = make_problem([4, 6, 3], 1)
    scans = []
    monkeypatch.setattr(finiteness, "validate_parameters", lambda *arguments: scans.append(arguments))
    net.weights[0][0, 0] = 1
    for _ in range(5):
        net.predict(x)
    assert len(scans) == 1


@pytest.mark.parametrize("method", METHODS[:6])
def test_finite_input_that_overflows_raises_with_its_row(device, method):
    net, x, y = make_problem([4, 6, 3], 20, labels=True, dtype="float32", device=device)
    net.weights[0], x[13] = np.ones((6, 4)), 3e38
    with pytest.raises(ValueError, match="row 13 is not finite: the computation overflowed float32"):
        call_method(net, method, x, y)


def test_mlp_overflow_in_a_later_block_names_the_absolute_row():
    model = dp.MLPRegressor(hidden_layer_sizes=(), max_iter=1).fit(np.eye(2), np.ones((2, 200)))
    model.coefs_[0], x = np.ones((2, 200)), np.zeros((5000, 2))
    x[4500] = 1e308
    with pytest.raises(ValueError, match="row 4500 is not finite"):
        model.predict(x)


def test_classifier_with_a_nan_weight_raises_in_every_interface(tmp_path, capsys):
    _, x, y = make_problem([4, 3], 30, labels=True)
    model = dp.MLPClassifier(5, max_iter=1).fit(x, y)
    model.coefs_[1][2, 0] = np.nan
    for call in model.predict, model.predict_proba, model.hidden_activations, lambda x: model.score(x, y):
        with pytest.raises(ValueError, match=r"weights\[1\] contains NaN"):
            call(x)
    model.save(tmp_path / "model")
    np.save(tmp_path / "x.npy", x)
    assert run(["predict", str(tmp_path / "model"), str(tmp_path / "x.npy")]) != 0
    assert "weights[1] contains NaN" in capsys.readouterr().err


@pytest.mark.parametrize("row", [[1, 1, 0], [0, 0, 0], [0.3, 0.3, 0.3]])
@pytest.mark.parametrize("cost", ["cross_entropy", "quadratic"])
def test_softmax_target_row_that_is_not_a_distribution_raises(row, cost):
    net, x, y = make_problem([4, 3], 20, "relu", "softmax", cost)
    y[0] = 0.33
    invalid_y, expected = y.copy(), get_state_bytes(net)
    invalid_y[17] = row
    for call in net.fit, net.evaluate, lambda *validation: net.fit(x, y, validation=validation):
        with pytest.raises(ValueError, match=r"Row 17 of .*y sums to .*output='sigmoid'"):
            call(x, invalid_y)
    assert get_state_bytes(net) == expected
