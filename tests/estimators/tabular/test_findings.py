"""The scores and importances that a model reports are valid on new rows."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import deltaprop as dp
from deltaprop.estimators.tabular.best_weights import PARTITION_COUNT, BestWeightsTracker
from deltaprop.estimators.tabular.blending import fit_blend_weights
from deltaprop.estimators.tabular.importances import compute_permutation_importances
from deltaprop.estimators.tabular.tasks import ClassificationTask, RegressionTask
from deltaprop.training.samples import Samples

TASK = RegressionTask.from_targets(np.array([[-1.0], [1.0]]), np.ones(2), is_vector=True)


def test_regressor_approaches_the_noise_level_and_oof_score_matches_test_score(regressor, make_houses):
    table, price = make_houses(5000, 1)
    assert metrics.root_mean_squared_error(price, regressor.predict(table)) < 0.6
    assert regressor.oof_score_ == pytest.approx(regressor.score(table, price), abs=0.01)
    assert regressor.baseline_score_ == pytest.approx(0, abs=0.01)


def test_classifier_oof_score_matches_test_score(classifier, make_houses):
    table, price = make_houses(5000, 1)
    labels = np.where(price > 6, "expensive", "cheap")
    assert classifier.oof_score_ == pytest.approx(classifier.score(table, labels), abs=0.02)
    assert classifier.baseline_score_ == pytest.approx(max(np.mean(price > 6), np.mean(price <= 6)), abs=0.03)
    assert "always the class frequencies" in repr(classifier.summary_)


@pytest.mark.parametrize("repeat_count", [1, 4])
def test_score_on_pure_noise_is_near_zero(fit_regressor, repeat_count):
    def compute_oof_score(seed):
        random = np.random.default_rng(seed)
        table = pd.DataFrame(random.normal(size=(200, 6))).assign(code=[f"c{n}" for n in random.integers(70, size=200)])
        rows = np.tile(np.arange(200), repeat_count)
        model = fit_regressor(table.iloc[rows], random.normal(size=200)[rows])
        assert model.summary_.n_copies == 200 * (repeat_count - 1)
        return model.oof_score_

    assert -0.12 < np.mean([compute_oof_score(seed) for seed in range(5)]) < 0.02


def test_selecting_among_random_outputs_does_not_bias_the_unbiased_outputs():
    rng, correlations = np.random.default_rng(0), []
    for _ in range(60):
        targets, partitions = rng.normal(size=(40, 1)), np.arange(40) % PARTITION_COUNT
        tracker = BestWeightsTracker(
            lambda weights: weights["outputs"][:, None], TASK, targets, np.ones(40), partitions, 99
        )
        for outputs in rng.normal(size=(30, 40)):
            tracker.update({"outputs": outputs}, 0)
        correlations.append([np.mean(outputs * targets) for outputs in (tracker.outputs, tracker.unbiased_outputs)])
    selected, unbiased = np.mean(correlations, axis=0)
    assert selected > 0.2
    assert abs(unbiased) < 0.05


def test_blend_weights_are_inverse_to_the_variances_of_independent_errors_and_not_negative():
    errors = np.random.default_rng(0).normal(size=(3, 50_000, 1)) * np.reshape([1, 2, 1], (3, 1, 1))
    errors[2] += 2 * errors[0]
    assert fit_blend_weights(TASK, errors, np.zeros((50_000, 1)), np.ones(50_000)) == pytest.approx(
        [0.8, 0.2, 0], abs=0.01
    )


def test_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    weights, classes, probabilities = rng.random(50), rng.integers(3, size=50), rng.dirichlet(np.ones(3), 50)
    actual = ClassificationTask(np.arange(3), np.zeros(3)).compute_scores(probabilities, classes[:, None], weights)
    expected = (
        metrics.accuracy_score(classes, probabilities.argmax(1), sample_weight=weights),
        metrics.log_loss(classes, probabilities, sample_weight=weights),
        metrics.brier_score_loss(classes, probabilities, sample_weight=weights),
        metrics.roc_auc_score(classes, probabilities, sample_weight=weights, multi_class="ovr"),
        metrics.average_precision_score(classes, probabilities, sample_weight=weights),
    )
    assert_allclose(list(actual.values()), expected)
    y, predictions = rng.normal(0, [1, 30], (2, 50, 2))
    task = RegressionTask.from_targets(y, weights, is_vector=False)
    actual = task.compute_scores(task.standardize(predictions), task.standardize(y), weights)
    scorers = metrics.r2_score, metrics.root_mean_squared_error, metrics.mean_absolute_error
    assert_allclose(list(actual.values()), [s(y, predictions, sample_weight=weights) for s in scorers], rtol=1e-5)


def test_reported_scores_are_those_of_the_out_of_fold_predictions(fit_regressor):
    rng = np.random.default_rng(0)
    x, weights = rng.normal(size=(6000, 3)), rng.uniform(0.5, 2, 6000)
    counts = rng.poisson(np.exp(x[:, 0] - 1))
    model = fit_regressor(x, counts, sample_weight=weights)
    assert sorted(model.oof_rows_) == list(range(6000))
    rows = model.oof_rows_
    assert model.oof_score_ == pytest.approx(
        metrics.r2_score(counts[rows], model.oof_predictions_, sample_weight=weights[rows]), rel=1e-5
    )
    model = dp.TabularClassifier(preset="fast", random_state=0).fit(x, counts > 0)
    labels = counts[model.oof_rows_] > 0
    assert model.oof_score_ == pytest.approx(metrics.accuracy_score(labels, model.oof_predictions_.argmax(axis=1)))
    assert model.summary_.scores["log loss"] == pytest.approx(metrics.log_loss(labels, model.oof_predictions_), 1e-5)
    assert "out of fold" in repr(model.summary_)


def test_adjusted_scores_of_a_version_1_model_are_labelled_as_estimates():
    assert "estimated" in repr(dp.load(Path(__file__).parent / "saved" / "classifier-1.safetensors").summary_)


def test_importance_is_twice_a_columns_fraction_of_the_variance(regressor, make_houses):
    table, price = make_houses(1500, 0)
    variances = {"area": np.var(table.area / 25), "town": 8 / 9, "garden": 1 / 4, "sold": 2.25 * 10 / 49, "street": 0.5}
    expected = [2 * variances.get(name, 0) / price.var() for name in table]
    assert_allclose(regressor.feature_importances_, expected, rtol=0.25, atol=0.01)
    assert next(iter(regressor.importances_)) == "area"


def test_importances_equal_those_of_permuting_each_column_and_predicting_again(regressor):
    ensemble, rng = regressor._fitted.ensemble, np.random.default_rng(0)
    activation, weights = ensemble.members[0].networks[0]
    engine, columns = ensemble.get_engine(activation), ensemble.encoding.inputs_by_column
    x, targets = rng.random((70, ensemble.encoding.width), np.float32), rng.normal(size=(70, 1)).astype(np.float32)
    row_weights = rng.random(70)

    def compute_error(inputs):
        permuted = x.copy()
        permuted[:, inputs] = np.roll(x, 1, axis=0)[:, inputs]
        return metrics.mean_squared_error(
            targets, engine.predict(weights, Samples(permuted)), sample_weight=row_weights
        )

    actual = compute_permutation_importances(engine, weights, x, TASK, targets, row_weights, columns, lambda: False)
    assert_allclose(actual, [compute_error(inputs) - compute_error([]) for inputs in columns], atol=1e-5)
