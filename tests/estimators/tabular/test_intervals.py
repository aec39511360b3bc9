"""Prediction intervals and the target's sign, on simulated rows."""

import numpy as np
import pytest

from deltaprop.estimators.tabular import TableWarning
from deltaprop.estimators.tabular.intervals import estimate_residual_scale

TARGETS = {
    "nearly deterministic": lambda signal, rng: signal + rng.normal(0, 0.05, len(signal)),
    "step": lambda signal, rng: 100 * (signal > 1) + rng.normal(size=len(signal)),
    "heavy tails": lambda signal, rng: signal + rng.standard_t(2, len(signal)),
    "log-normal": lambda signal, rng: rng.lognormal(signal / 2, 0.5),
}


@pytest.mark.parametrize("name", TARGETS)
def test_ninety_percent_intervals_cover_88_to_93_percent_of_a_continuous_target(fit_regressor, name):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(14_000, 5))
    y = TARGETS[name](x[:, 0] + np.sin(2 * x[:, 1]) + x[:, 2] * x[:, 3], rng)
    lower, upper = fit_regressor(x[:4000], y[:4000]).predict_interval(x[4000:])
    assert 0.88 <= np.mean((lower <= y[4000:]) & (y[4000:] <= upper)) <= 0.93


@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_intervals_cover_where_noise_is_small_and_where_it_is_large(fit_regressor, coverage):
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, (13_000, 2))
    y = x[:, 0] * (1 + 0.3 * (rng.exponential(size=len(x)) - 1))
    lower, upper = fit_regressor(x[:3000], y[:3000]).predict_interval(x[3000:], coverage)
    covered, is_small = (lower <= y[3000:]) & (y[3000:] <= upper), x[3000:, 0] < 4
    assert [covered[is_small].mean(), covered[~is_small].mean()] == pytest.approx([coverage] * 2, abs=0.06)


def test_intervals_cover_the_weighted_distribution(fit_regressor):
    rng = np.random.default_rng(0)
    x, is_noisy = rng.normal(size=(13_000, 3)), rng.random(13_000) < 0.2
    y, weights = x[:, 0] + rng.normal(0, np.where(is_noisy, 2, 0.2)), np.where(is_noisy, 10, 1)
    lower, upper = fit_regressor(x[:3000], y[:3000], sample_weight=weights[:3000]).predict_interval(x[3000:])
    assert 0.88 <= np.average((lower <= y[3000:]) & (y[3000:] <= upper), weights=weights[3000:]) <= 0.93


def test_zero_inflated_targets_keep_their_signs_and_their_coverage(fit_regressor):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 3))
    claims = (x[:, 0] + rng.normal(0, 0.3, 8000) > 0.5) * rng.gamma(2, 500, 8000)
    y = np.column_stack([claims, -claims, claims + 1, claims - 1])
    model = fit_regressor(x[:2000], y[:2000])
    lower, upper = model.predict_interval(x[2000:])
    for values in model.predict(5 * x), lower, upper, model.oof_predictions_:
        assert values[:, 0].min() >= 0 >= values[:, 1].max()
        assert values[:, 2].min() > 0
    assert lower[:, 3].min() < -1
    assert ((lower <= y[2000:]) & (y[2000:] <= upper)).mean(axis=0).min() >= 0.88


@pytest.mark.parametrize("seed", range(2))
def test_mean_prediction_of_a_mostly_zero_target_equals_its_mean(fit_regressor, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(3000, 4))
    y = (rng.random(3000) < 1 / (1 + np.exp(4.5 - x[:, 0]))) * rng.lognormal(5, 1, 3000)
    assert fit_regressor(x, y).predict(x).mean() == pytest.approx(y.mean(), rel=0.05)


def test_residual_scale_is_slightly_above_the_ratio_of_the_means_error_to_a_members():
    rng = np.random.default_rng(0)
    targets, outputs = rng.normal(size=(20_000, 1)), rng.normal(0, 0.5, (5, 20_000, 1))
    expected = np.std(outputs.mean(axis=0) - targets) / np.std(outputs[0] - targets)
    actual = estimate_residual_scale(outputs, np.arange(20_000) % 5, targets, np.ones(20_000))
    assert expected - 0.005 < actual < expected + 0.03


def test_coverage_that_the_rows_cannot_support_gives_a_warning(regressor, make_houses):
    with pytest.warns(TableWarning, match="1500 out-of-fold rows support a coverage of at most 99.87%"):
        regressor.predict_interval(make_houses(5, 1)[0], 0.9999)


def test_time_keeps_the_predictions_and_widens_the_intervals_to_cover_a_drifting_future(fit_regressor):
    rng = np.random.default_rng(0)
    day = np.arange(3000)
    x = np.column_stack([day, rng.normal(size=3000)])
    y = x[:, 1] + day / 500 + rng.normal(0, 0.3, 3000)
    shuffled, forward = (fit_regressor(x[:2400], y[:2400], time=time) for time in (None, day[:2400]))
    np.testing.assert_array_equal(forward.predict(x), shuffled.predict(x))
    coverages = [
        np.mean((lower <= y[2400:]) & (y[2400:] <= upper))
        for lower, upper in (model.predict_interval(x[2400:]) for model in (shuffled, forward))
    ]
    assert coverages[0] < 0.8 < 0.88 <= coverages[1]
