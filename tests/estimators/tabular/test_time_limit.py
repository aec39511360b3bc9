"""The time limit, on a simulated clock, and the size limits."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import deltaprop as dp
from deltaprop.estimators.tabular import TableWarning, deadline, fitting


@pytest.mark.parametrize(
    ("soft_deadline", "hard_deadline", "expected_chunks"),
    [(np.inf, np.inf, 20), (50, 50, 20), (12.5, 50, 12), (3.5, 50, 8), (3.5, 5.5, 5), (0.5, 0.5, 1)],
)
def test_deadline_shortens_the_schedule_which_still_reaches_its_end(
    monkeypatch, soft_deadline, hard_deadline, expected_chunks
):
    monkeypatch.setattr(deadline, "monotonic", itertools.count(1).__next__)
    schedule, ends = deadline.DeadlineSchedule(20, soft_deadline, hard_deadline), []
    while schedule.progress < 1:
        ends.append(schedule.progress + schedule.increment)
        schedule.advance()
    assert len(ends) == expected_chunks
    assert expected_chunks == 1 or ends[-1] == pytest.approx(1)


def test_time_limit_that_expires_immediately_leaves_one_member_and_warns(make_houses, fit_regressor):
    table, price = make_houses(200, 0)
    with pytest.warns(TableWarning, match="time limit of 1e-09 s left the model almost untrained"):
        model = fit_regressor(table, price, time_limit=1e-9)
    assert model.summary_.n_members == 1
    assert "almost untrained" in repr(model.summary_)
    assert np.isfinite(model.predict(table)).all()


def test_time_limit_that_is_not_reached_changes_nothing(make_houses, fit_regressor):
    table, price = make_houses(300, 0)
    assert_array_equal(
        fit_regressor(table, price, time_limit=1e9).predict(table), fit_regressor(table, price).predict(table)
    )


def test_rows_that_cannot_be_encoded_in_time_are_dropped_with_a_warning(monkeypatch):
    monkeypatch.setattr(fitting, "_INPUT_CELLS_PER_SECOND", 5)
    x = np.random.default_rng(0).normal(size=(3000, 2))
    y = np.where(np.arange(3000) < 2, "rare", np.where(x[:, 0] + x[:, 1] > 0, "high", "low"))
    with pytest.warns(TableWarning, match=r"allows only 50\d of the 3,000 rows"):
        model = dp.TabularClassifier(preset="fast", time_limit=1000, random_state=0).fit(x, y, time=np.arange(3000))
    assert 500 <= model.summary_.n_rows <= 503
    assert_array_equal(model.oof_targets_, y[model.oof_rows_])
    assert model.classes_.tolist() == ["high", "low", "rare"]
    assert model.score(x, y) > 0.9


def test_too_many_columns_or_classes_raise():
    with pytest.raises(ValueError, match="100,001 columns, but the limit is 100,000"):
        dp.TabularRegressor().fit(np.zeros((2, 100_001)), [0, 1])
    with pytest.raises(ValueError, match="20,001 classes, but the limit is 20,000"):
        dp.TabularClassifier().fit(np.zeros((60_003, 1)), np.arange(60_003) // 3)
