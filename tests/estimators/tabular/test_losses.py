"""The regressor's losses, against simulations with a known truth and scikit-learn's metrics."""

import pickle
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn import metrics

import deltaprop as dp
from deltaprop.backends.numpy import evaluate_formula
from deltaprop.estimators.tabular.blending import fit_blend_weights
from deltaprop.estimators.tabular.loss_tasks import DevianceTask, MedianTask, QuantileTask
from deltaprop.formulas.activations import Exp
from deltaprop.formulas.regression_costs import Tweedie

QUANTILES = [0.05, 0.25, 0.9]
LOSSES = ["absolute_error", "poisson", "gamma", "tweedie", "quantile"]


def simulate_rows(loss, row_count, seed):
    """Return X, y, and the true value of the statistic that `predict` estimates."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (row_count, 2))
    mean = np.exp(1.2 * x[:, 0])
    if loss == "poisson":
        return x, rng.poisson(mean), mean
    if loss == "gamma":
        return x, rng.gamma(2, 500 * mean), 1000 * mean
    if loss == "tweedie":  # Compound Poisson-gamma, with about 40% zeros.
        return x, rng.gamma(rng.poisson(np.sqrt(mean)), 100 * np.sqrt(mean)), 100 * mean
    if loss == "absolute_error":
        return (
            x,
            mean + rng.normal(0, 0.3, row_count) + rng.choice([-1e6, 0, 1e6], row_count, p=[0.05, 0.9, 0.05]),
            mean,
        )
    return x, mean * rng.normal(3, 1, row_count), 3 * mean


@cache
def fit_model(loss):
    """Return the model, and its training targets and weights."""
    x, y, _ = simulate_rows(loss, 2000, 0)
    weights = np.random.default_rng(0).uniform(0.5, 2, len(y))
    quantiles = QUANTILES if loss == "quantile" else None
    model = dp.TabularRegressor(loss=loss, quantiles=quantiles, preset="fast", random_state=0)
    return model.fit(x, y, weights), y, weights


@pytest.mark.parametrize("loss", LOSSES)
def test_predictions_recover_the_true_statistic(loss):
    x, _, truth = simulate_rows(loss, 2000, 1)
    model = fit_model(loss)[0]
    assert np.abs(model.predict(x) - truth).mean() < 0.1 * truth.mean()
    assert model.importances_["x0"] > 5 * abs(model.importances_["x1"])


@pytest.mark.parametrize("loss", ["poisson", "gamma", "tweedie"])
def test_log_link_predictions_sum_to_the_weighted_total(loss):
    model, y, weights = fit_model(loss)
    assert weights @ model.predict(simulate_rows(loss, len(y), 0)[0]) == pytest.approx(weights @ y, rel=0.005)


@pytest.mark.parametrize("loss", LOSSES)
def test_intervals_have_their_nominal_coverage(loss):
    x, y, _ = simulate_rows(loss, 5000, 1)
    lower, upper = fit_model(loss)[0].predict_interval(x, 0.8)
    assert np.mean((lower <= y) & (y <= upper)) == pytest.approx(0.8, abs=0.04)


@pytest.mark.parametrize("loss", ["absolute_error", "quantile"])
def test_intervals_of_a_noiseless_target_have_the_ensemble_width(loss):
    x = np.random.default_rng(0).normal(size=(7000, 4))
    y = np.sin(x[:, 0] * x[:, 1]) + np.tanh(x[:, 2]) + np.abs(x[:, 3])
    model = dp.TabularRegressor(preset="fast", loss=loss, random_state=0).fit(x[:2000], y[:2000])
    lower, upper = model.predict_interval(x[2000:], 0.9)
    assert 0.88 < np.mean((lower <= y[2000:]) & (y[2000:] <= upper)) < 0.94


@pytest.mark.parametrize(
    ("loss", "name", "metric"),
    [
        ("absolute_error", "MAE", metrics.mean_absolute_error),
        ("poisson", "Poisson deviance", metrics.mean_poisson_deviance),
        ("gamma", "gamma deviance", metrics.mean_gamma_deviance),
        ("tweedie", "Tweedie deviance", partial(metrics.mean_tweedie_deviance, power=1.5)),
    ],
)
def test_first_score_is_the_weighted_loss_of_scikit_learn(loss, name, metric):
    model, y, weights = fit_model(loss)
    assert next(iter(model.summary_.scores)) == name
    assert model.summary_.scores[name] == pytest.approx(metric(y, model.oof_predictions_, sample_weight=weights), 1e-5)
    constant = np.full(len(y), np.median(y) if name == "MAE" else np.average(y, weights=weights))
    assert model.summary_.baseline_scores[name] == pytest.approx(metric(y, constant, sample_weight=weights), 0.002)
    assert model.oof_score_ == pytest.approx(
        metrics.r2_score(y, model.oof_predictions_, sample_weight=weights), abs=1e-5
    )


def test_quantiles_recover_a_heteroscedastic_distribution():
    model, y, weights = fit_model("quantile")
    x, _, median = simulate_rows("quantile", 2000, 1)
    expected = stats.norm.ppf(QUANTILES, 3) * median[:, None] / 3
    assert (np.abs(model.predict_quantiles(x) - expected).mean(axis=0) < 0.05 * median.mean()).all()
    losses = [
        metrics.mean_pinball_loss(y, column, alpha=quantile, sample_weight=weights)
        for quantile, column in zip(QUANTILES, model.oof_quantiles_.T, strict=True)
    ]
    assert model.summary_.scores["pinball loss"] == pytest.approx(np.mean(losses), 1e-5)


def test_quantiles_do_not_cross_whatever_the_outputs():
    task = replace(
        QuantileTask.from_targets(np.array([[-1.0], [1.0]]), np.ones(2), True), quantiles=(0.1, 0.4, 0.5, 0.9)
    )
    outputs = np.random.default_rng(0).normal(size=(200, 4))
    quantiles = task.compute_quantiles(outputs)
    assert (np.diff(quantiles) >= 0).all()
    assert_array_equal(quantiles[:, 2], task.unstandardize(task.select_points(outputs)))


def test_single_quantile_follows_the_sample_weights(fit_regressor):
    rng = np.random.default_rng(0)
    x, y = rng.random((1000, 2)), rng.random(1000)
    model = fit_regressor(x, y, sample_weight=y, loss="quantile", quantiles=[0.25])  # The weighted CDF is y².
    assert model.predict(x).mean() == pytest.approx(0.5, abs=0.04)
    assert_array_equal(model.predict_quantiles(x)[:, 0], model.predict(x))


@pytest.mark.parametrize("loss", LOSSES)
def test_saved_and_pickled_models_predict_the_same(loss, tmp_path):
    model, x = fit_model(loss)[0], simulate_rows(loss, 20, 1)[0]
    model.save(tmp_path / "model")
    for restored in dp.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert restored.get_params() == model.get_params()
        assert_array_equal(restored.predict(x), model.predict(x))
        assert_array_equal(restored.predict_interval(x), model.predict_interval(x))
        if loss == "quantile":
            assert_array_equal(restored.predict_quantiles(x), model.predict_quantiles(x))


@pytest.mark.parametrize("power", [1.2, 1.9, 2.0])
def test_tweedie_cost_and_gradient_match_scikit_learns_deviance(power):
    z, y = np.array([[-2.0, 0.5, 3.0]]), np.array([[0.3 * (power == 2), 4.0, 0.1]])

    def compute_deviances(z):
        return np.array(
            [metrics.mean_tweedie_deviance([t], [a], power=power) for t, a in zip(y[0], np.exp(z[0]), strict=True)]
        )

    cost = Tweedie(power)
    terms, delta = evaluate_formula(lambda xp, z, y: cost.compute_from_logits(xp, Exp(), z, y), z, y)
    assert_allclose(2 * terms[0], compute_deviances(z))
    assert_allclose(2 * delta[0], (compute_deviances(z + 1e-6) - compute_deviances(z - 1e-6)) / 2e-6, rtol=1e-6)
    assert_allclose(evaluate_formula(cost.slope, np.exp(z), y)[0] * np.exp(z), delta)


@pytest.mark.parametrize(("task_class", "expected"), [(MedianTask, np.log(2)), (DevianceTask, 1.0)])
def test_blend_of_constants_is_the_statistic_that_the_loss_selects(task_class, expected):
    y, weights = np.random.default_rng(0).exponential(size=(20_000, 1)), np.ones(20_000)
    constants = np.array([0.2, 1.5])
    outputs = np.broadcast_to(constants[:, None, None], (2, *y.shape))
    blend_weights = fit_blend_weights(task_class.from_targets(y, weights, True), outputs, y, weights)
    assert constants @ blend_weights == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("parameters", "value", "message"),
    [
        ({"loss": "poisson"}, -1, "y has -1 in row 7, but the loss 'poisson' needs targets >= 0"),
        ({"loss": "tweedie"}, -0.5, "y has -0.5 in row 7"),
        ({"loss": "gamma"}, 0, "y has 0 in row 7, but the loss 'gamma' needs targets > 0"),
        ({"quantiles": [0.5]}, 1, "quantiles needs loss='quantile'"),
        ({"loss": "quantile", "quantiles": [0.9, 0.1]}, 1, "expected increasing numbers"),
        ({"loss": "quantile", "quantiles": [10, 90]}, 1, r"in \(0, 1\)"),
        ({"loss": "quantile", "quantiles": []}, 1, "expected increasing numbers"),
        ({"loss": "tweedie", "tweedie_power": 2.5}, 1, "tweedie_power"),
    ],
)
def test_invalid_target_or_parameter_is_named(fit_regressor, parameters, value, message):
    y, weights = np.arange(1.0, 21), np.ones(20)
    y[2], weights[2], y[7] = -5, 0, value  # A row of weight 0 is not checked, and does not shift the row numbers.
    with pytest.raises(ValueError, match=message):
        fit_regressor(np.arange(20)[:, None], y, sample_weight=weights, **parameters)


def test_predict_quantiles_names_the_loss_that_it_needs():
    with pytest.raises(ValueError, match="loss='quantile'"):
        fit_model("poisson")[0].predict_quantiles([[0, 0]])


def test_score_rejects_a_masked_target(regressor, classifier, make_houses):
    table, price = make_houses(20, 1)
    for model, y in (regressor, price), (classifier, np.where(price > 6, "expensive", "cheap")):
        with pytest.raises(ValueError, match="mask"):
            model.score(table, np.ma.array(y, mask=np.arange(20) == 3))
