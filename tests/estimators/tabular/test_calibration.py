"""Predicted probabilities, on simulated rows whose true probabilities are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.calibration import calibration_curve

import deltaprop as dp
from deltaprop.estimators.tabular.calibration import CalibrationSet, apply_calibration


def draw_classes(logits, rng):
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


@pytest.mark.parametrize(
    ("intercepts", "row_count"), [([0, -7], 20_000), ([0, -4], 3000), ([0, -1, -3, -5.5], 10_000), ([0] * 30, 6000)]
)
def test_mean_probability_of_each_class_is_within_5_percent_of_its_frequency(intercepts, row_count):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(row_count + 30_000, 4))
    y = draw_classes(x[:row_count] @ rng.normal(0, 0.4, (4, len(intercepts))) + intercepts, rng)
    model = dp.TabularClassifier(preset="fast", random_state=0).fit(x[:row_count], y)
    assert_allclose(model.predict_proba(x[row_count:]).mean(axis=0), np.bincount(y) / row_count, rtol=0.05)


def test_balanced_class_weights_give_a_rare_class_the_recall_of_the_bayes_classifier():
    rng = np.random.default_rng(0)
    y = np.arange(20_000) % 200 == 0
    model = dp.TabularClassifier(preset="fast", class_weight="balanced", random_state=0)
    model.fit(rng.normal(size=(20_000, 2)) + 1.5 * y[:, None] * [1, 0], y)
    negatives = rng.normal(size=(5000, 2))
    recalls = model.predict(negatives + np.array([1.5, 0])).mean(), 1 - model.predict(negatives).mean()
    assert np.mean(recalls) == pytest.approx(0.773, abs=0.04)  # The normal distribution function at 0.75.
    assert min(recalls) > 0.6


def test_probabilities_are_calibrated_over_their_full_range():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(23_000, 6))
    y = rng.random(len(x)) < expit(2 * x[:, 0] + x[:, 1] * x[:, 2])
    model = dp.TabularClassifier(preset="fast", random_state=0).fit(x[:3000], y[:3000])
    actual, predicted = calibration_curve(y[3000:], model.predict_proba(x[3000:])[:, 1], n_bins=8, strategy="quantile")
    assert_allclose(actual, predicted, atol=0.04)


def test_calibration_recovers_the_true_probabilities_from_scaled_and_shifted_logits():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (40_000, 3)) + np.array([0, -1, -3])
    y, distorted = draw_classes(logits, rng), softmax(2 * logits + [0, 1, -1], axis=1).astype(np.float32)
    calibration_set = CalibrationSet(distorted, y, np.ones(len(y)), np.bincount(y) / len(y), 1)
    inverse_temperature = calibration_set.fit_inverse_temperature(distorted[None, :100])
    calibrated = apply_calibration(distorted, inverse_temperature, calibration_set.fit_biases(inverse_temperature))
    assert_allclose(calibrated, softmax(logits, axis=1), atol=0.025)


def test_temperature_is_fitted_to_the_mean_of_noisy_members_and_not_to_one():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (20_000, 2))
    y, members = draw_classes(logits, rng), softmax(logits + rng.normal(0, 1.2, (8, 20_000, 2)), axis=2)
    calibration_set = CalibrationSet(members[0].astype(np.float32), y, np.ones(len(y)), np.bincount(y) / len(y), 1)

    def compute_overconfidence(inverse_temperature):
        mean = apply_calibration(members, inverse_temperature, np.zeros(2)).mean(axis=0)
        return mean.max(axis=1).mean() - np.mean(mean.argmax(axis=1) == y)

    assert compute_overconfidence(calibration_set.fit_inverse_temperature(members[:1])) < -0.04
    assert abs(compute_overconfidence(calibration_set.fit_inverse_temperature(members))) < 0.025
