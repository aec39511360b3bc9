"""The options of a fit, invalid inputs, and interrupts."""

import _thread
import itertools
import threading

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deltaprop as dp
from deltaprop.estimators.tabular import TableWarning
from deltaprop.estimators.tabular.best_weights import BestWeightsTracker
from deltaprop.estimators.tabular.presets import PRESETS


def test_result_does_not_depend_on_the_thread_count(make_houses, fit_regressor):
    table, price = make_houses(300, 0)
    single_threaded, multi_threaded = (fit_regressor(table, price, n_jobs=n_jobs) for n_jobs in (1, 3))
    assert_array_equal(single_threaded.predict(table), multi_threaded.predict(table))
    assert single_threaded.summary_ == multi_threaded.summary_
    assert not np.array_equal(
        single_threaded.predict(table), fit_regressor(table, price, random_state=1).predict(table)
    )


def test_numpy_back_end_predicts_the_same(regressor, make_houses):
    table, _ = make_houses(50, 1)
    reference = dp.TabularRegressor.from_state(*regressor.state(), device="numpy")
    assert_allclose(reference.predict(table), regressor.predict(table), atol=1e-4)


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_learns_a_hundred_rows(make_houses, fit_regressor, preset):
    assert fit_regressor(*make_houses(100, 0), preset=preset).score(*make_houses(1000, 1)) > 0.6


def test_category_of_thousands_of_levels_is_learnt(fit_regressor):
    random = np.random.default_rng(0)
    effects, shops = random.normal(size=2000), random.integers(2000, size=20_000)
    table = pd.DataFrame({"shop": [f"s{shop}" for shop in shops], "noise": random.normal(size=20_000)})
    model = fit_regressor(table, effects[shops] + random.normal(0, 0.5, 20_000))
    assert model.score(table, effects[shops]) > 0.9


def test_several_targets_keep_their_own_scales(make_houses, fit_regressor):
    (table, price), (test_table, expected) = make_houses(600, 0), make_houses(1000, 1)
    model = fit_regressor(table, pd.DataFrame({"small": price * 1e-6, "large": 1e200 - price * 1e199}))
    expected = np.column_stack([expected * 1e-6, 1e200 - expected * 1e199])
    assert np.all(np.abs(model.predict(test_table) - expected).mean(axis=0) < [1e-6, 1e199])
    lower, upper = model.predict_interval(test_table)
    assert ((lower <= expected) & (expected <= upper)).mean(axis=0) == pytest.approx([0.9, 0.9], abs=0.06)


def test_sample_weights_give_the_weighted_mean(fit_regressor):
    x, y = np.random.default_rng(0).normal(size=(800, 2)), np.arange(800) % 2
    assert fit_regressor(x, y, sample_weight=1 + 3 * y).predict(x).mean() == pytest.approx(0.8, abs=0.03)


def test_zero_weight_rows_do_not_affect_the_model(make_houses, fit_regressor):
    table, price = make_houses(300, 0)
    weighted = fit_regressor(table, price, sample_weight=np.arange(300) < 200)
    assert_array_equal(weighted.predict(table), fit_regressor(table[:200], price[:200]).predict(table))


@pytest.mark.parametrize(("class_weight", "expected"), [(None, 0.1), ("balanced", 0.5), ({"rare": 3}, 0.25)])
def test_class_weights_shift_the_probabilities(class_weight, expected):
    x, y = np.random.default_rng(0).normal(size=(1000, 2)), np.where(np.arange(1000) % 10, "common", "rare")
    model = dp.TabularClassifier(preset="fast", class_weight=class_weight, random_state=0).fit(x, y)
    assert model.predict_proba(x)[:, 1].mean() == pytest.approx(expected, abs=0.06)


def test_training_work_is_sublinear_in_the_row_count():
    small, large = (PRESETS["default"].scale_to_table(rows, 10) for rows in (10_000, 1_000_000))
    assert 5 < large.steps * large.batch_size / (small.steps * small.batch_size) < 50


def test_ctrl_c_stops_the_members_and_leaves_a_model(make_houses, monkeypatch):
    table, price = make_houses(1500, 0)
    calls, update = itertools.count(), BestWeightsTracker.update

    def interrupt_and_update(self, *arguments):
        if next(calls) == 6:
            _thread.interrupt_main()
            threading.Event().wait(0.5)
        return update(self, *arguments)

    monkeypatch.setattr(BestWeightsTracker, "update", interrupt_and_update)
    model = dp.TabularRegressor(n_jobs=1, random_state=0)
    with pytest.raises(KeyboardInterrupt):
        model.fit(table, price)
    assert model.summary_.n_members < PRESETS["default"].member_count
    assert model.score(table, price) > 0.8
    assert np.isfinite(list(model.importances_.values())).all()
    assert not [thread for thread in threading.enumerate() if "member" in thread.name]


def test_progress_is_shown_on_request(make_houses, fit_regressor, capsys):
    fit_regressor(*make_houses(100, 0), progress=True)
    assert "[################]" in capsys.readouterr().err


def test_target_with_one_value_is_predicted(make_houses, fit_regressor):
    table, _ = make_houses(50, 0)
    with pytest.warns(TableWarning, match="y has one value, 0.1,"):
        model = fit_regressor(table, np.full(50, 0.1))
    assert_array_equal([model.predict(table), *model.predict_interval(table)], 0.1)


def test_table_with_no_usable_column_gives_the_mean(fit_regressor):
    with pytest.warns(TableWarning, match="No column"):
        assert fit_regressor(np.ones((40, 2)), np.arange(40)).predict([[1, 1]]) == pytest.approx(19.5, abs=1)


def test_singleton_class_and_missing_labels_warn(make_houses):
    table, price = make_houses(200, 0)
    labels = pd.Series(np.where(price > 6, "some", "none"))
    labels[0], labels[5], labels[6] = "odd", None, ""
    with pytest.warns(TableWarning) as caught:
        model = dp.TabularClassifier(preset="fast", random_state=0).fit(table, labels)
    assert [str(warning.message)[:24] for warning in caught] == ["Left out 2 of 200 rows f", "Class 'odd' has only one"]
    assert model.classes_.tolist() == ["none", "odd", "some"]
    assert model.oof_score_ > 0.75


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda X, y: {"X": X[:0], "y": y[:0]}, "X has no rows"),
        (lambda X, y: {"X": X.rename(columns={"noise": "area"})}, "more than one column called 'area'"),
        (lambda X, y: {"X": X.assign(area=X.area.mask(X.index == 7, np.inf))}, "'area' of X has inf in row 7"),
        (lambda X, y: {"y": y[1:]}, "y has 29 values, but X has 30 rows"),
        (lambda X, y: {"y": [*y[:4], "text", *y[5:]]}, "y has 'text' in row 4"),
        (lambda X, y: {"y": y * np.nan}, "y is empty or NaN in every row"),
        (lambda X, y: {"sample_weight": 2 - np.arange(30)}, "sample_weight has -1 in row 3"),
        (lambda X, y: {"groups": ["a"] * 30}, "at least two groups"),
        (lambda X, y: {"groups": ["a", "b", None] * 10}, "groups has a missing value in row 2"),
        (lambda X, y: {"time": ["soon"] * 30}, "time has 'soon' in row 0"),
        (lambda X, y: {"categorical": ["towns"]}, "no column 'towns'. Nearest: 'town'"),
        (lambda X, y: {"cv": [(range(20), range(10, 30))]}, "trains on rows which it also holds out"),
        (lambda X, y: {"metadata": {1, 2}}, "metadata is saved as JSON"),
        (lambda X, y: {"device": "abacus"}, "device"),
    ],
)
def test_invalid_fit_raises_a_one_line_error_and_leaves_the_model_unchanged(regressor, make_houses, modify, message):
    table, price = make_houses(30, 0)
    model, arguments = (
        dp.TabularRegressor.from_state(*regressor.state()),
        {"X": table, "y": price} | modify(table, price),
    )
    parameters = {name: arguments.pop(name) for name in model.get_params() if name in arguments}
    with pytest.raises(ValueError, match=message) as caught:
        model.set_params(**parameters).fit(**arguments)
    assert "\n" not in str(caught.value)
    assert_array_equal(model.set_params(device="cpu").predict(table), regressor.predict(table))


@pytest.mark.parametrize(
    ("labels", "message"),
    [(["a"] * 200, "one class, 'a'"), (np.arange(200), "200 classes in 200 rows"), (["a", 1] * 100, "mixes text")],
)
def test_invalid_class_labels_raise(make_houses, labels, message):
    with pytest.raises(ValueError, match=message):
        dp.TabularClassifier().fit(make_houses(200, 0)[0], labels)


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda X: X.rename(columns={"area": "areas"}), "no column 'area'. Nearest: 'areas'"),
        (lambda X: X.assign(sold=1.7e9), "'sold' of X has 1700000000 in row 0, which is not a date"),
        (lambda X: X.to_numpy()[:, 1:], "X has 8 features"),
    ],
)
def test_invalid_prediction_table_raises(regressor, make_houses, modify, message):
    with pytest.raises(ValueError, match=message):
        regressor.predict(modify(make_houses(5, 1)[0]))
