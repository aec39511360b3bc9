"""Columns that determine the target are reported, and independent columns are not."""

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.estimators.tabular import TableWarning
from deltaprop.estimators.tabular.leaks import measure_leaks


def find_leaks(columns, target, are_classes):
    rows = np.random.default_rng(0).permutation(len(target))
    return np.flatnonzero(measure_leaks(columns, target[:, None].astype(float), rows, are_classes, np.inf)).tolist()


def test_fit_warns_of_a_function_of_the_target_and_of_its_missing_values(make_houses, fit_regressor):
    table, price = make_houses(300, 0)
    with pytest.warns(TableWarning, match="'tax' alone explains"):
        assert list(fit_regressor(table.assign(tax=np.exp(-price)), price).leaks_) == ["tax"]
    table = table.assign(refund=np.where(price > 6, table.area, np.nan), row=np.arange(300) % 2)
    with pytest.warns(TableWarning, match="'refund' alone explains"):
        model = dp.TabularClassifier(preset="fast").fit(table, price > 6)
    assert list(model.leaks_) == ["refund"]
    assert "it is a leak" in repr(model.summary_)


@pytest.mark.parametrize("are_classes", [True, False])
@pytest.mark.parametrize(("row_count", "positive_count"), [(100_000, 20), (20_000, 100), (2000, 4), (60, 30)])
def test_copy_of_the_target_is_found_at_any_class_balance(row_count, positive_count, are_classes):
    rng = np.random.default_rng(1)
    is_positive = rng.permutation(row_count) < positive_count
    target = is_positive * (1 if are_classes else rng.gamma(2, size=row_count))
    informative = rng.normal(size=row_count) + is_positive
    independent = [rng.normal(size=row_count), rng.permutation(target), *rng.integers(3, size=(20, row_count))]
    assert find_leaks([3 - target, informative, *independent], target, are_classes) == [0]


def test_status_whose_middle_level_marks_a_rare_class_is_found():
    rng = np.random.default_rng(0)
    target = rng.permutation(5000) < 12
    assert find_leaks([np.where(target, 1, rng.choice([0, 2], 5000))], target, True) == [0]


def test_copy_with_missing_values_of_a_target_with_thousands_of_classes_is_found():
    rng = np.random.default_rng(0)
    target = rng.integers(3000, size=20_000)
    copy = np.where(rng.random(20_000) < 0.1, np.nan, target)
    assert find_leaks([rng.normal(size=20_000), copy], target, True) == [1]


@pytest.mark.parametrize("are_classes", [True, False])
@pytest.mark.parametrize("positive_count", [1, 2, 3, 5])
def test_no_column_of_a_wide_table_is_a_leak_by_chance(positive_count, are_classes):
    columns = np.random.default_rng(0).normal(size=(5000, 40))
    assert find_leaks(columns, np.arange(40) < positive_count, are_classes) == []


def test_columns_that_are_not_reached_by_the_deadline_get_nan():
    columns = np.random.default_rng(0).normal(size=(200, 2000))
    fractions = measure_leaks(columns, columns[:1].T, np.arange(2000), False, 0.0)
    assert fractions[:2].tolist() == [1, 0]
    assert np.isnan(fractions[-1])


def test_copy_that_is_mostly_missing_is_found():
    rng = np.random.default_rng(0)
    target = rng.normal(size=2000)
    columns = [np.where(rng.random(2000) < 0.8, np.nan, values) for values in (rng.normal(size=2000), target)]
    assert find_leaks(columns, target, False) == [1]
