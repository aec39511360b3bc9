"""Crosses, calendar fields and embeddings, on simulated tables with known effects."""

import warnings
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

import deltaprop as dp
from deltaprop.estimators.tabular import adaptation, fitting, random_effects
from deltaprop.estimators.tabular.calendar import CALENDAR_FIELDS, extract_calendar_field
from deltaprop.estimators.tabular.keys import fit_key
from deltaprop.estimators.tabular.presets import PRESETS


def make_pairs(row_count, seed):
    """Each of 20 x 20 pairs has its own effect, of variance 1, and neither column has any by itself."""
    effects, rng = np.random.default_rng(0).normal(size=(20, 20)), np.random.default_rng([1, seed])
    shops, products = rng.integers(20, size=(2, row_count))
    table = pd.DataFrame({"shop": [f"s{shop}" for shop in shops], "product": products, "x": rng.normal(size=row_count)})
    return table, effects[shops, products] + table.x.to_numpy() + rng.normal(0, 0.2, row_count)


def list_keys(model):
    encoding = model._fitted.ensemble.encoding
    return [{(encoding.used[part.column].name, part.field) for part in key.parts} for key in encoding.keys]


@pytest.fixture(scope="module")
def pair_model():
    return dp.TabularRegressor(preset="fast", random_state=0).fit(*make_pairs(2400, 0))


def test_pair_of_columns_that_identifies_an_entity_is_crossed(pair_model):
    score = pair_model.score(*make_pairs(3000, 1))
    assert list_keys(pair_model) == [{("shop", "value"), ("product", "value")}]
    assert score > 0.94  # The noise allows 0.98, and x alone 0.49.
    assert score - 0.04 < pair_model.oof_score_ < score + 0.01
    assert min(pair_model.importances_.values()) > 0.5


def test_unseen_pair_gets_no_effect(pair_model):
    table = pd.DataFrame({"shop": ["new", "s1"], "product": [3, np.nan], "x": [1.0, -1.0]})
    assert_allclose(pair_model.predict(table), table.x, atol=0.5)


def test_keys_survive_saving(pair_model, tmp_path):
    pair_model.save(tmp_path / "model.safetensors")
    table, _ = make_pairs(100, 1)
    assert_array_equal(dp.load(tmp_path / "model.safetensors").predict(table), pair_model.predict(table))


def test_independent_target_gets_no_key(fit_regressor):
    table, y = make_pairs(1000, 0)
    assert list_keys(fit_regressor(table, np.random.default_rng(2).permutation(y))) == []


def test_key_that_is_constant_within_groups_is_not_chosen(fit_regressor):
    table, y = make_pairs(2400, 0)
    model = fit_regressor(table, y, groups=table.shop + " " + table["product"].astype(str))
    assert list_keys(model) == []
    assert model.oof_score_ < 0.55


def test_holidays_are_predicted_in_a_later_year_in_local_time(fit_regressor):
    times = pd.Series(pd.date_range("2010-01-01 23:30", "2020-12-31 23:30", tz="America/New_York"))
    is_holiday = (100 * times.dt.month + times.dt.day).isin([101, 214, 317, 501, 704, 1031, 1111, 1225]).to_numpy()
    y = 3 * is_holiday + (times.dt.day_of_week >= 5) + np.random.default_rng(0).normal(0, 0.3, len(times))
    is_training = (times.dt.year < 2020).to_numpy()  # 2020 is a leap year, so its days of the year differ.
    model = fit_regressor(times[is_training].to_frame("time"), y[is_training])
    errors = model.predict(times[~is_training].dt.tz_convert("UTC").to_frame("time")) - y[~is_training]
    assert np.abs(errors[is_holiday[~is_training]]).mean() < 0.6


def test_embedding_learns_a_slope_for_each_level_in_each_network_of_a_member(monkeypatch):
    (configs,) = PRESETS["fast"].configs_per_fold
    monkeypatch.setitem(PRESETS, "fast", replace(PRESETS["fast"], member_count=3, configs_per_fold=(2 * configs,)))
    rng = np.random.default_rng(0)
    (intercepts, slopes), people, x = rng.normal(size=(2, 200)), rng.integers(200, size=5000), rng.normal(size=5000)
    table, y = pd.DataFrame({"person": 1000 + people, "x": x}), intercepts[people] + slopes[people] * x
    model = dp.TabularRegressor(preset="fast", random_state=0).fit(table[:4000], y[:4000])
    assert model.score(table[4000:], y[4000:]) > 0.85  # The intercepts alone explain 0.5.


@given(st.datetimes(timezones=st.just(UTC)))
def test_calendar_fields_agree_with_datetime(moment):
    moment = moment.replace(microsecond=0)
    expected = {
        "hour": moment.hour,
        "day": (moment - datetime(1970, 1, 1, tzinfo=UTC)).days,
        "weekday": moment.weekday(),
        "month": moment.month,
        "day_of_month": moment.day,
        "month_day": int(f"{moment:%m%d}"),
        "month_weekday": int(f"{moment.month}{len(range(moment.day, 0, -7))}{moment.weekday()}"),
    }
    for field in CALENDAR_FIELDS:
        assert_array_equal(
            extract_calendar_field(field, np.array([moment.timestamp(), np.nan])), [expected[field], np.nan]
        )


def test_rows_have_equal_levels_only_if_all_their_fields_are_equal():
    training, test = np.random.default_rng(0).choice([0, 1.5, 2, 7, np.nan], (2, 3, 60))
    test[0, :5] = 3
    key = fit_key([(0, "value"), (1, "value"), (2, "value")], list(training), 1)
    known = sorted({tuple(row) for row in training.T if not np.isnan(row).any()})
    expected = [known.index(row) if row in known else -1 for row in map(tuple, test.T)]
    assert key.find_levels(list(test)).tolist() == expected


def test_prior_row_count_estimates_the_ratio_of_variances():
    rng = np.random.default_rng(0)
    levels, folds = rng.integers(3000, size=20_000), rng.integers(4, size=20_000)
    residuals = (rng.normal(size=3000)[levels] + rng.normal(0, 2, 20_000))[:, None]
    assert random_effects.LevelSums(levels, residuals, np.ones(20_000), folds).prior_row_count == pytest.approx(4, 0.15)


def test_effects_are_those_of_ridge_regression_on_the_other_folds(monkeypatch):
    monkeypatch.setattr(random_effects, "_PRIOR_ROW_COUNT_RANGE", (3, 3))
    monkeypatch.setattr(random_effects, "_BACKFITTING_PASSES", 60)
    rng = np.random.default_rng(0)
    levels, folds = rng.integers(-1, 10, size=(2, 200)), np.arange(200) % 3
    residuals, weights = rng.normal(size=(200, 2)), rng.uniform(0.5, 1.5, 200)
    one_hot = np.hstack([key_levels[:, None] == np.arange(10) for key_levels in levels]).astype(float)

    def fit_ridge(rows):
        centered = residuals[rows] - np.average(residuals[rows], axis=0, weights=weights[rows])
        return Ridge(3, fit_intercept=False).fit(one_hot[rows], centered, weights[rows])

    tables, row_effects = zip(*random_effects.fit_key_effects(levels, [10, 10], residuals, weights, folds), strict=True)
    assert_allclose(np.vstack([table[:-1] for table in tables]), fit_ridge(folds >= 0).coef_.T, atol=1e-5)
    assert_allclose(sum(row_effects)[folds == 1], fit_ridge(folds != 1).predict(one_hot[folds == 1]), atol=1e-5)


@pytest.mark.parametrize(
    ("noise", "time_limit", "expected_width", "expected_step_factor"),
    [(0, None, 128, 2.5), (10, None, 24, 1 / 3), (0, 1e-9, 24, 1)],
)
def test_schedule_adapts_to_the_signal_if_there_is_time(
    monkeypatch, noise, time_limit, expected_width, expected_step_factor
):
    monkeypatch.setitem(PRESETS, "default", replace(PRESETS["default"], member_count=2, hidden=(24, 24), steps=400))
    monkeypatch.setattr(adaptation, "_MIN_ROWS_FOR_SCHEDULE", 200)
    step_factors = []

    def record_adaptation(data, *arguments):
        adapted = adaptation.adapt_to_table(data, *arguments)
        step_factors.append(adapted.preset.steps / data.preset.steps)
        return adapted

    monkeypatch.setattr(fitting, "adapt_to_table", record_adaptation)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 2))
    y = x[:, 0] + np.sin(2 * x[:, 0] * x[:, 1]) / 2 + rng.normal(0, noise, 1500)
    with warnings.catch_warnings(action="ignore", category=dp.TableWarning):  # Of the time limit.
        model = dp.TabularRegressor(time_limit=time_limit, random_state=0).fit(x, y)
    assert tuple(model.state()[0]["hidden"]) == (expected_width, expected_width)
    assert step_factors == [pytest.approx(expected_step_factor, rel=0.02)]
