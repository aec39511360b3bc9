"""Cross-validation folds and target encodings leak no validation target into training."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, PredefinedSplit, TimeSeriesSplit

import deltaprop as dp
from deltaprop.estimators.tabular import TableWarning, folds
from deltaprop.estimators.tabular.duplicates import find_first_occurrences
from deltaprop.estimators.tabular.target_encoding import INNER_FOLD_COUNT, fit_category_encoding, fit_integer_encoding

LABELS = st.lists(st.integers(0, 12), min_size=2, max_size=60).map(np.array).filter(np.ptp)


@settings(max_examples=40)
@given(group_ids=LABELS, n_folds=st.integers(2, 8))
def test_each_row_is_held_out_once_and_with_its_entire_group(group_ids, n_folds):
    splits = folds.make_stratified_group_folds(group_ids, group_ids % 3, n_folds, np.random.default_rng(0))
    assert sorted(row for fold in splits for row in fold.validation) == list(range(len(group_ids)))
    for training, validation, _ in splits:
        assert len(validation) == len(group_ids) - len(training) > 0
        assert set(group_ids[training]).isdisjoint(group_ids[validation])


def test_folds_stratify_a_rare_class():
    classes = np.arange(400) % 50 == 0
    splits = folds.make_stratified_group_folds(np.arange(400), classes, 4, np.random.default_rng(0))
    assert [classes[fold.validation].sum() for fold in splits] == [2] * 4


@settings(max_examples=40)
@given(time=LABELS, n_folds=st.integers(2, 8))
def test_forward_folds_train_only_on_the_past(time, n_folds):
    splits = folds.make_forward_folds(time.astype(float), n_folds, np.random.default_rng(0))
    assert all(time[training].max() < time[validation].min() for training, validation, _ in splits)
    validation = np.concatenate([fold.validation for fold in splits])
    assert sorted(validation) == np.flatnonzero(time >= time[validation].min()).tolist()


def test_duplicates_merge_their_groups():
    group_ids = folds.merge_groups(np.array([0, 1, 1, 3, 4]), np.array([0, 0, 1, 1, 2]))
    assert len(set(group_ids[:4])) == 1
    assert group_ids[4] != group_ids[0]


def test_duplicates_are_found_and_chance_matches_are_not():
    random = np.random.default_rng(0)
    x, source = random.normal(size=(100, 3)), np.append(np.arange(100), random.integers(100, size=50))
    x[::4, 0] = np.nan
    assert_array_equal(find_first_occurrences(list(x[source].T), random.integers(2, size=(100, 1))[source]), source)
    binary_columns = random.integers(2, size=(5, 2000))
    assert_array_equal(
        find_first_occurrences(list(binary_columns), binary_columns.sum(axis=0)[:, None] % 2), np.arange(2000)
    )


def test_target_encodings_are_shrunk_group_means_that_ignore_a_rows_own_target():
    random = np.random.default_rng(0)
    levels, fold_indices, y = (
        random.integers(9, size=200),
        random.integers(INNER_FOLD_COUNT, size=200),
        random.normal(size=(200, 1)),
    )
    table, row_encodings = fit_category_encoding(levels, 9, y, np.ones(200), fold_indices)
    groups = pd.Series(y[:, 0]).groupby(levels)
    assert_allclose(table[:, 0], [*groups.sum() / (groups.size() + 5), 0], rtol=1e-6)
    y[0] += 100
    perturbed = fit_category_encoding(levels, 9, y, np.ones(200), fold_indices)[1]
    assert perturbed[0] == pytest.approx(row_encodings[0])
    assert not np.allclose(perturbed, row_encodings)


@pytest.mark.parametrize("cv", [None, 2, GroupKFold(3)], ids=str)
def test_score_with_groups_is_that_on_new_groups(fit_regressor, cv):
    random = np.random.default_rng(0)
    subject = np.arange(600) // 10
    x = random.normal(size=(60, 5))[subject] + random.normal(0, 0.01, (600, 5))
    y = random.normal(size=60)[subject] + random.normal(0, 0.4, 600)
    assert fit_regressor(x, y, groups=[f"p{number}" for number in subject], cv=cv).oof_score_ < 0.15
    assert fit_regressor(x, y).oof_score_ > 0.6


@pytest.mark.parametrize("split_method", ["time", "splitter"])
def test_forward_score_estimates_the_future_and_the_model_learns_the_latest_rows(fit_regressor, split_method):
    random = np.random.default_rng(0)
    day = np.arange(800)
    x = np.column_stack([day, random.normal(size=800)])
    y = x[:, 1] + 3 * (day >= 740) + random.normal(0, 0.3, 800)
    options = (
        {"time": np.datetime64("2020-01-01") + day.astype("m8[D]")}
        if split_method == "time"
        else {"cv": TimeSeriesSplit(4)}
    )
    model = fit_regressor(x, y, **options)
    assert model.oof_score_ < 0.6 < 0.85 < fit_regressor(x, y).oof_score_
    assert model.predict([[790, 0]]) > 2


def test_splitter_indices_refer_to_input_rows_when_some_are_dropped(make_houses, fit_regressor):
    table, price = make_houses(200, 0)
    price[:20] = np.nan
    with pytest.warns(TableWarning, match="Left out 20 of 200 rows"):
        model = fit_regressor(table, price, cv=PredefinedSplit(np.repeat([0, -1], [60, 140])))
    assert sorted(model.oof_rows_) == list(range(20, 60))
    assert_allclose(model.oof_targets_, price[model.oof_rows_], atol=1e-5)


def test_duplicates_with_distinct_ids_do_not_inflate_the_score(fit_regressor):
    random = np.random.default_rng(0)
    x, noise = np.tile(random.normal(size=(200, 3)), (3, 1)), np.tile(random.normal(size=200), 3)
    model = fit_regressor(np.column_stack([x, random.permutation(600)]), noise)
    assert model.summary_.n_copies == 400
    assert model.oof_score_ < 0.05


def test_split_that_divides_a_group_warns(fit_regressor):
    rows = np.arange(40)
    with pytest.warns(UserWarning, match="trains on groups that it also holds out"):
        fit_regressor(rows[:, None] % 7, rows % 3, groups=rows % 5, cv=[(rows[:20], rows[20:]), (rows[20:], rows[:20])])


def test_duplicates_at_other_times_do_not_inflate_the_score(fit_regressor):
    random = np.random.default_rng(0)
    x, noise = np.tile(random.normal(size=(200, 6)), (3, 1)), np.tile(random.normal(size=200), 3)
    assert fit_regressor(x, noise, time=np.arange(600)).oof_score_ < 0.05
    with pytest.raises(ValueError, match="nothing to train on but duplicates"):
        fit_regressor(x, noise, time=np.arange(600) // 200)


def test_integer_category_codes_are_learnt_to_the_noise_level(fit_regressor, tmp_path):
    random = np.random.default_rng(0)
    effects, shops = random.normal(size=200), random.integers(200, size=3000)
    model = fit_regressor(
        np.column_stack([7.0 * shops, random.normal(size=3000)]), effects[shops] + random.normal(0, 0.5, 3000)
    )
    model.save(tmp_path / "model")
    seen, unseen = (np.column_stack([7.0 * np.arange(200) + shift, np.zeros(200)]) for shift in (0, 3))
    assert np.std(dp.load(tmp_path / "model").predict(seen) - effects) < 0.25
    assert np.std(model.predict(unseen)) < 0.3
    assert model.oof_score_ == pytest.approx(effects.var() / (effects.var() + 0.25), abs=0.05)


def test_integer_quantity_gets_no_target_encoding():
    random = np.random.default_rng(0)
    ages, fold_indices = random.integers(80, size=2000), random.integers(INNER_FOLD_COUNT, size=2000)
    targets = (ages / 40 - 1 + random.normal(size=2000))[:, None]
    assert not any(
        encodings.any() for encodings in fit_integer_encoding(ages, 80, targets, np.ones(2000), fold_indices)
    )


def test_quantity_with_informative_missing_values_gets_no_target_encoding():
    random = np.random.default_rng(0)
    ages, fold_indices = random.integers(-5, 80, size=2000).clip(-1), random.integers(INNER_FOLD_COUNT, size=2000)
    targets = (ages / 40 + 4 * (ages < 0) + random.normal(size=2000))[:, None]
    assert not any(
        encodings.any() for encodings in fit_integer_encoding(ages, 80, targets, np.ones(2000), fold_indices)
    )


@pytest.mark.parametrize("fit_encoding", [fit_category_encoding, fit_integer_encoding])
def test_row_encoding_does_not_depend_on_the_targets_of_its_own_fold(fit_encoding):
    random = np.random.default_rng(0)
    shops, fold_indices = random.integers(-1, 60, size=1000), random.integers(INNER_FOLD_COUNT, size=1000)
    targets, weights = (random.normal(size=61)[shops] + random.normal(size=1000))[:, None], random.uniform(size=1000)
    perturbed = targets + (fold_indices == 0)[:, None] * random.normal(size=(1000, 1))
    before, after = (
        fit_encoding(shops, 60, y, weights, fold_indices)[1][fold_indices == 0] for y in (targets, perturbed)
    )
    assert before.std() > 0.1
    np.testing.assert_allclose(after, before, atol=1e-12)
