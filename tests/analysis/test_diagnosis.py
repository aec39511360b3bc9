import numpy as np
import pytest
from sklearn.datasets import load_digits

import deltaprop as dp
from tests.cases import get_state_bytes, make_problem
from tests.oracle import assert_close, compute_reference_backprop

X, Y = load_digits(return_X_y=True)
X = X / 16


def get_finding_types(diagnosis):
    return {finding.kind for finding in diagnosis.findings}


def test_statistics_follow_their_definitions(device):
    net, x, y = make_problem([5, 8, 10, 3], 40, ["sigmoid", "relu"], labels=True, device=device)
    net.biases[0][:2], net.biases[1][:3] = [20, -20], -50
    net.weights[1][3:] = abs(net.weights[1][3:]) + 1
    expected, statistics = compute_reference_backprop(net, x, y), dp.layer_statistics(net, x, y)
    assert_close(statistics.delta_norm, [np.linalg.norm(delta) / 40**0.5 for delta in expected["delta"]])
    assert_close(statistics.gradient_norm, [np.linalg.norm(gradient) for gradient in expected["grad_weights"]])
    assert (statistics.saturated, statistics.dead) == ([0.25, 0, 0], [0.25, 0.3, 0])


def test_recording_changes_no_weight_and_marks_the_epochs_without_it():
    (baseline, x, y), (recorded, *_) = (make_problem([5, 8, 3], 40) for _ in range(2))
    baseline.fit(x, y, epochs=3)
    recorded.fit(x, y, epochs=1)
    recorded.fit(x, y, epochs=2, record_layers=True)
    np.testing.assert_array_equal(recorded.weights[0], baseline.weights[0])
    assert np.isnan(recorded.history.delta_norm).tolist() == [[True, True], [False, False], [False, False]]
    assert recorded.history.delta_norm[-1] == dp.layer_statistics(baseline, x, y).delta_norm
    assert get_state_bytes(recorded.copy()) == get_state_bytes(recorded)


@pytest.mark.parametrize("hidden", [[30], [100, 50], [64] * 5])
@pytest.mark.parametrize("activation", ["relu", "tanh", "gelu", "selu"])
def test_healthy_network_has_no_findings_before_or_after_training(hidden, activation):
    net = dp.Network([64, *hidden, 10], activation, seed=0)
    assert dp.diagnose(net, X, Y).healthy
    assert dp.diagnose(net.fit(X, Y, epochs=30, record_layers=True)).findings == ()
    assert dp.diagnose(net, X, Y).findings == ()


def test_each_failure_mode_is_reported():
    def diagnose_new_network(sizes, *formulas, x=X, **options):
        return get_finding_types(dp.diagnose(dp.Network([64, *sizes, 10], *formulas, seed=0, **options), x, Y))

    assert diagnose_new_network([30] * 4, "sigmoid") == {"vanishing"}
    assert diagnose_new_network([64] * 5, "relu", init="normal") == {"exploding"}
    assert diagnose_new_network([30], "tanh", x=X * 255) == {"saturated"}
    assert diagnose_new_network([], "relu", "sigmoid", "quadratic", x=2 * X, init="normal") == {"saturated"}
    assert diagnose_new_network([], "relu", "sigmoid", "cross_entropy", x=2 * X, init="normal") == set()


def test_dead_layer_after_a_large_learning_rate_is_reported_from_the_history():
    history = dp.Network([64, 30, 30, 10], seed=0).fit(X, Y, optimizer=dp.Adam(1), epochs=5, record_layers=True)
    diagnosis = dp.diagnose(history)
    assert "dead" in get_finding_types(diagnosis)
    assert "is dead" in repr(diagnosis)


def test_history_without_statistics_raises_an_error_that_names_record_layers():
    with pytest.raises(ValueError, match="record_layers=True"):
        dp.diagnose(dp.Network([64, 10]).fit(X, Y, epochs=1))


@pytest.mark.parametrize("target_scale", [1e-25, 1e-4, 1, 1e6, 1e25])
@pytest.mark.parametrize(
    ("hidden", "activation", "init", "expected"),
    [(1, "relu", "fan_in", set()), (5, "sigmoid", "fan_in", {"vanishing"}), (5, "relu", "normal", {"exploding"})],
)
def test_target_scale_changes_no_finding(target_scale, hidden, activation, init, expected):
    net = dp.Network([64, *[30] * hidden, 1], activation, "identity", init=init, seed=0)
    net.weights[-1], net.biases[-1] = net.weights[-1] * target_scale, net.biases[-1] * target_scale
    assert get_finding_types(dp.diagnose(net, X, Y * target_scale)) == expected


def test_one_class_in_ten_that_is_never_learned_is_reported():
    net = dp.Network([64, 30, 10], "sigmoid", "sigmoid", "quadratic", seed=0)
    net.fit(X, Y, optimizer=dp.SGD(3.0), batch_size=10)
    assert dp.diagnose(net, X, Y).healthy
    net.biases[1][7] = -50
    assert [finding[:2] for finding in dp.diagnose(net, X, Y).findings] == [("saturated", 1)]


@pytest.mark.parametrize(("delta", "expected"), [(0.7, set()), (0.3, {"saturated"})])
def test_moderate_saturation_counts_only_if_it_halves_the_errors(delta, expected):
    history = dp.History([1], delta_norm=[[delta, 1]], gradient_norm=[[1, 1]], saturated=[[0.7, 0]], dead=[[0, 0]])
    assert get_finding_types(dp.diagnose(history)) == expected


def test_nan_is_reported_as_not_finite():
    net = dp.Network([64, 30, 10], seed=0)
    net.weights[0][0, 0] = np.nan
    assert "errors are not finite" in repr(dp.diagnose(net, X, Y))


def test_estimator_raises_an_error_that_names_its_network():
    with pytest.raises(TypeError, match="network_"):
        dp.diagnose(dp.MLPClassifier(), X, Y)


@pytest.mark.parametrize("value", [0.0, 0.05])
def test_constant_initialization_gives_identical_units_before_and_after_training(device, value):
    net = dp.Network([64, 30, 10], "sigmoid", "sigmoid", init="zeros", seed=0, device=device)
    net.weights = [np.full_like(weights, value) for weights in net.weights]
    for _ in range(2):
        (finding,) = (finding for finding in dp.diagnose(net, X, Y).findings if finding.kind == "identical")
        assert finding.layer == 0
        assert "30 of 30" in finding.message
        net.fit(X, Y, optimizer=dp.SGD(0.1), epochs=2)


def test_one_duplicated_unit_is_named_only_if_its_bias_is_equal_too():
    net = dp.Network([64, 30, 20, 10], seed=0)
    net.weights[1][17] = net.weights[1][4]
    (finding,) = dp.diagnose(net, X, Y).findings
    assert finding[:2] == ("identical", 1)
    assert "2 of 20" in finding.message
    assert "units 4, 17." in finding.message
    net.biases[1][17] = 0.1
    assert dp.diagnose(net, X, Y).healthy
