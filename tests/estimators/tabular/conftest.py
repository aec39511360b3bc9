from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import deltaprop as dp
from deltaprop.estimators.tabular.presets import PRESETS

NOISE_STD = 0.5


def make_houses(n_rows, seed):
    """Return a table with every type of column, and a price that depends on the first five."""
    random = np.random.default_rng(seed)
    area, street, day = (
        random.uniform(20, 200, n_rows),
        random.integers(40, size=n_rows),
        random.integers(700, size=n_rows),
    )
    town, garden = random.choice(["Ayr", "Bath", "Cork"], n_rows), random.random(n_rows) < 0.5
    sold = pd.Timestamp("2022-01-01") + pd.to_timedelta(day, "D")
    table = pd.DataFrame(
        {
            "area": area,
            "town": town,
            "garden": garden,
            "sold": sold,
            "street": [f"street {number}" for number in street],
            "noise": np.where(random.random(n_rows) < 0.2, np.nan, random.normal(size=n_rows)),
            "house_id": [f"{seed}-{row}" for row in range(n_rows)],
            "country": "X",
            "notes": np.nan,
        }
    )
    price = area / 25 + 2.0 * (town == "Bath") + garden + 1.5 * (sold.day_of_week >= 5) + np.sin(street)
    return table, price + random.normal(0, NOISE_STD, n_rows)


@pytest.fixture(scope="session", name="make_houses")
def get_house_factory():
    return make_houses


@pytest.fixture(scope="session")
def regressor():
    return dp.TabularRegressor(preset="fast", random_state=0).fit(*make_houses(1500, 0))


@pytest.fixture(scope="session")
def classifier():
    table, price = make_houses(1500, 0)
    return dp.TabularClassifier(preset="fast", random_state=0).fit(table, np.where(price > 6, "expensive", "cheap"))


@pytest.fixture(scope="session")
def blended_classifier():
    """A model of three classes whose members have several networks, as with the best preset."""
    table, price = make_houses(300, 0)
    with patch.dict(PRESETS, best=replace(PRESETS["best"], member_count=2, hidden=(24, 24), steps=300)):
        return dp.TabularClassifier(preset="best", random_state=0).fit(table, np.digitize(price, [5, 7]))


@pytest.fixture
def fit_regressor():
    """A function that fits a regressor with the fast preset."""

    def fit_with_options(table, y, *, sample_weight=None, groups=None, time=None, **parameters):
        model = dp.TabularRegressor(**{"preset": "fast", "random_state": 0} | parameters)
        return model.fit(table, y, sample_weight, groups, time)

    return fit_with_options
