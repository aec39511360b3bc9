"""A validation set, groups together with time, `eval_metric`, and the scores of imbalanced classes."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import metrics

import deltaprop as dp
from deltaprop.estimators.tabular import TableWarning, fitting, folds
from deltaprop.estimators.tabular.best_weights import PARTITION_COUNT, BestWeightsTracker
from deltaprop.estimators.tabular.tasks import ClassificationTask


def create_classifier(**parameters):
    return dp.TabularClassifier(preset="fast", random_state=0, **parameters)


def simulate_rare_class(row_count, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, 2))
    return x, np.where(rng.random(row_count) < 1 / (1 + np.exp(4 - x[:, 0])), "fraud", "ok")


def test_validation_set_is_scored_by_the_ensemble_and_not_trained_on(make_houses, tmp_path):
    (table, price), (table_val, price_val) = make_houses(600, 0), make_houses(300, 1)
    table_val.loc[:99, "town"], price_val[:100], price_val[150] = "Derry", -50, np.nan
    weights = np.where(np.arange(300) < 100, 1e-6, 1.0)
    model = dp.TabularRegressor(preset="fast", random_state=0)
    with pytest.warns(TableWarning, match="unseen in training|no target"):
        model.fit(table, price, X_val=table_val[table_val.columns[::-1]], y_val=price_val, sample_weight_val=weights)
    rows = np.delete(np.arange(300), 150)
    assert_array_equal(model.oof_rows_, rows)
    assert_allclose(model.oof_targets_, price_val[rows], atol=1e-5)
    assert "Derry" not in model.categories_["town"]
    assert model.summary_.n_rows == 600
    assert model.oof_score_ == pytest.approx(
        metrics.r2_score(price_val[rows], model.oof_predictions_, sample_weight=weights[rows]), abs=1e-5
    )
    assert model.oof_score_ > 0.85
    assert np.abs(model.predict(table_val[151:]) - model.oof_predictions_[150:]).mean() < 0.1
    model.save(tmp_path / "model")
    assert "validation set" in repr(dp.load(tmp_path / "model").summary_)


def test_validation_set_with_the_opposite_relation_stops_training_at_the_start():
    x = np.random.default_rng(0).normal(size=(500, 1))
    model = dp.TabularRegressor(preset="fast", random_state=0)
    with pytest.warns(TableWarning, match="leak"):
        model.fit(x[:400], x[:400, 0], X_val=x[400:], y_val=-x[400:, 0])
    assert np.ptp(model.predict(x)) < 1e-3


def test_classifier_scores_its_validation_set_and_warns_of_training_rows_in_it():
    x, y = simulate_rare_class(1500, 0)
    with pytest.warns(TableWarning, match="50 of 550 validation rows duplicate training rows"):
        model = create_classifier(class_weight="balanced").fit(x[:1000], y[:1000], X_val=x[950:], y_val=y[950:])
    assert_array_equal(model.oof_targets_, y[950:])
    assert model.summary_.scores["ROC AUC"] == pytest.approx(
        metrics.roc_auc_score(y[950:], model.oof_predictions_[:, 1])
    )
    class_means = [model.oof_predictions_[y[950:] == label, 0].mean() for label in model.classes_]
    assert np.mean(class_means) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y_val": None}, "needs both X_val and y_val"),
        ({"groups": np.arange(20)}, "groups must be None"),
        ({"y_val": ["a", "c"]}, "validation set .* 'c' in row 1, but no training row has that class"),
        ({"y_val": ["a"]}, "validation set .* has 1 values, but X has 2 rows"),
        ({"X_val": {"other": [1, 2]}}, "validation set .* no column 'size'"),
    ],
)
def test_invalid_validation_set_is_named(arguments, message):
    arguments = {"X_val": {"size": [1, 2]}, "y_val": ["a", "b"]} | arguments
    with pytest.raises(ValueError, match=message):
        create_classifier().fit({"size": np.arange(20) / 2}, ["a", "b"] * 10, **arguments)


@pytest.mark.parametrize(("group_count", "time_count"), [(2, 2), (3, 50), (40, 2), (40, 50)])
def test_forward_folds_with_groups_train_on_earlier_rows_of_other_groups(group_count, time_count):
    rng = np.random.default_rng(0)
    groups, time = 3 * rng.integers(group_count, size=300), rng.integers(time_count, size=300).astype(float)
    splits = folds.make_forward_folds(time, 4, rng, groups)
    for training, validation, _ in splits:
        assert time[training].max() < time[validation].min()
        assert not np.isin(groups[training], groups[validation]).any()
    held_out_groups = np.concatenate([np.unique(groups[fold.validation]) for fold in splits])
    assert sorted(held_out_groups) == sorted(set(groups[time >= max(np.sort(time)[150], 1)]))


def test_groups_with_time_score_new_groups_in_later_rows(fit_regressor):
    rng = np.random.default_rng(0)
    groups, time = rng.integers(30, size=600), np.arange(600)
    x = {"patient": [f"p{group}" for group in groups]}
    y = rng.normal(size=30)[groups] + rng.normal(0, 0.4, 600)
    model = fit_regressor(x, y, groups=groups, time=time)
    assert model.oof_rows_.min() >= 300
    assert model.oof_score_ < 0.1 < 0.7 < fit_regressor(x, y, time=time).oof_score_


def test_rare_class_is_headlined_by_ranking_scores_of_all_rows(monkeypatch):
    monkeypatch.setattr(fitting, "_MAX_HELD_OUT_ROWS", 1000)
    x, y = simulate_rare_class(3000, 0)
    model = create_classifier().fit(x, y)
    assert_array_equal(model.oof_rows_, np.arange(3000))
    assert_array_equal(model.oof_targets_, y)
    scores, baseline, probabilities = (
        model.summary_.scores,
        model.summary_.baseline_scores,
        model.oof_predictions_[:, 0],
    )
    assert [*scores][:2] == ["ROC AUC", "average precision"]
    assert scores["ROC AUC"] == pytest.approx(metrics.roc_auc_score(y == "fraud", probabilities), abs=1e-4)
    assert scores["ROC AUC"] == pytest.approx(metrics.roc_auc_score(y == "fraud", x[:, 0]), abs=0.06)
    assert scores["average precision"] == pytest.approx(metrics.average_precision_score(y == "fraud", probabilities))
    assert (baseline["ROC AUC"], baseline["average precision"]) == pytest.approx((0.5, np.mean(y == "fraud")))
    assert model.oof_score_ == scores["accuracy"]
    assert "class 'fraud'" in repr(model.summary_)


def test_informative_accuracy_is_the_first_score(classifier):
    assert next(iter(classifier.summary_.scores)) == "accuracy"


def test_eval_metric_selects_the_oof_score():
    model = create_classifier(eval_metric="average_precision").fit(*simulate_rare_class(500, 0))
    assert next(iter(model.summary_.scores.items())) == ("average precision", model.oof_score_)


@pytest.mark.parametrize(
    ("eval_metric", "expected"), [(None, 0), ("log_loss", 0), ("roc_auc", 1), ("average_precision", 1)]
)
def test_eval_metric_selects_the_best_weights(eval_metric, expected):
    y = np.arange(40) % 5 == 0
    candidates = np.array([np.full(40, 0.2), 0.8 + 0.1 * y])  # Calibrated without ranking, and the reverse.
    outputs, task = (
        np.stack([1 - candidates, candidates], -1),
        ClassificationTask(np.arange(2), np.zeros(2), 1, 1, eval_metric),
    )
    partitions = np.arange(40) % PARTITION_COUNT
    tracker = BestWeightsTracker(
        lambda w: w["outputs"].reshape(-1, 2), task, task.encode_targets(y[:, None]), np.ones(40), partitions, 1
    )
    for each in outputs:
        tracker.update({"outputs": each.ravel()}, 0)
    assert_array_equal(tracker.outputs, outputs[expected])


def test_class_that_the_validation_set_lacks_gives_a_warning():
    x, y = np.random.default_rng(0).normal(size=(90, 2)), np.resize(["a", "b", "c"], 60)
    with pytest.warns(dp.TableWarning, match="y_val has no row of class 'b'"):
        dp.TabularClassifier(preset="fast", random_state=0).fit(x[:60], y, X_val=x[60:], y_val=["a", "c"] * 15)
