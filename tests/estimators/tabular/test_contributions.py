import copy
import math

import numpy as np
import pandas as pd
import pytest

import deltaprop as dp


def make_table(row_count=600):
    rng = np.random.default_rng(0)
    a, b, noise = rng.normal(size=(3, row_count))
    table = pd.DataFrame({"a": a, "constant": 1, "b": b + 0.5 * a, "shop": rng.integers(15, size=row_count)})
    table["noise"] = np.where(rng.random(row_count) < 0.1, np.nan, noise)
    signal = a + 0.5 * a * table["b"] + np.sin(table["shop"]) + rng.normal(0, 0.5, row_count)
    return table.assign(shop=[f"shop {number}" for number in table["shop"]]), signal.to_numpy()


TABLE, SIGNAL = make_table()
CASES = {  # The estimator, its parameters, the target, and the function that the contributions sum to.
    "regression": (dp.TabularRegressor, {}, SIGNAL, lambda model, X: model.predict(X)),
    "two_targets": (
        dp.TabularRegressor,
        {},
        np.c_[SIGNAL, 100 * (TABLE["b"] - SIGNAL)],
        lambda model, X: model.predict(X),
    ),
    "clipped": (dp.TabularRegressor, {}, SIGNAL.clip(0), lambda model, X: model.predict(X)),
    "poisson": (dp.TabularRegressor, {"loss": "poisson"}, np.exp(SIGNAL / 2).round(), lambda m, X: m.predict(X)),
    "quantile": (dp.TabularRegressor, {"loss": "quantile", "quantiles": [0.1, 0.9]}, SIGNAL, lambda m, X: m.predict(X)),
    "binary": (dp.TabularClassifier, {}, SIGNAL > 1, lambda m, X: np.diff(np.log(m.predict_proba(X)))[:, 0]),
    "multiclass": (dp.TabularClassifier, {}, np.digitize(SIGNAL, [-0.5, 1]), lambda m, X: np.log(m.predict_proba(X))),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    estimator_class, parameters, y, compute_output = CASES[request.param]
    model = estimator_class(preset="fast", random_state=0, **parameters).fit(TABLE, y)
    return model, lambda X: compute_output(model, X)


def compute_shapley_values(compute_output, rows, background):
    """Enumerate all coalitions of columns. An absent column takes its value from each background row in turn."""
    count, pair_count = rows.shape[1], len(rows) * len(background)
    masks = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)
    present = rows.iloc[np.tile(np.arange(len(rows)).repeat(len(background)), len(masks))].reset_index(drop=True)
    absent = background.iloc[np.tile(np.arange(len(background)), len(masks) * len(rows))].reset_index(drop=True)
    outputs = compute_output(present.where(masks.repeat(pair_count, axis=0), absent))
    payoffs = outputs.reshape(len(masks), len(rows), len(background), *outputs.shape[1:]).mean(axis=2)
    weights = np.array([*(1 / (count * math.comb(count - 1, size)) for size in range(count)), 0])
    sizes = masks.sum(axis=1, keepdims=True)
    return np.einsum("s...,sc->...c", payoffs, np.where(masks, weights[sizes - 1], -weights[sizes]))


def test_contributions_sum_to_the_prediction(case):
    model, compute_output = case
    rows = pd.concat([TABLE, TABLE[:2].assign(a=[np.nan, -1e9], shop="unseen")])
    contributions, expected = model.predict_contributions(rows), compute_output(rows)
    assert contributions.shape == (*expected.shape, TABLE.shape[1] + 1)
    np.testing.assert_allclose(contributions.sum(axis=-1), expected, atol=1e-5 * abs(expected).max())
    assert not contributions[..., 1].any()
    assert not np.ptp(contributions[..., -1], axis=0).any()


@pytest.mark.filterwarnings("ignore:Column 'noise' is missing")
def test_contributions_approximate_exact_shapley_values(case):
    (model, compute_output), rows, background = case, TABLE[:12], TABLE[100:140]
    contributions = model.predict_contributions(rows, background)
    expected = compute_shapley_values(compute_output, rows, background)
    assert np.linalg.norm(contributions[..., :-1] - expected) < 0.2 * np.linalg.norm(expected)
    np.testing.assert_allclose(contributions[0, ..., -1], compute_output(background).mean(axis=0), atol=1e-4)


def test_only_column_that_differs_from_the_background_gets_the_whole_difference(case):
    (model, compute_output), background = case, TABLE[:1]
    row = background.assign(b=2.0)
    contributions, expected = model.predict_contributions(row, background), compute_output(row)
    np.testing.assert_allclose(contributions[..., 2], expected - compute_output(background), rtol=1e-4, atol=1e-4)


def test_stored_background_gives_nearly_the_contributions_of_the_training_rows(regressor, make_houses):
    table = make_houses(1500, 0)[0]
    actual, expected = (regressor.predict_contributions(table[:20], background) for background in (None, table[:640]))
    assert np.linalg.norm(actual[:, :-1] - expected[:, :-1]) < 0.15 * np.linalg.norm(expected[:, :-1])
    assert actual[0, -1] == pytest.approx(regressor.predict(table).mean(), abs=0.1 * regressor.predict(table).std())


def test_background_is_saved_and_has_no_training_row(regressor, make_houses, tmp_path):
    table = make_houses(1500, 0)[0]
    regressor.save(tmp_path / "model")
    actual = dp.load(tmp_path / "model").predict_contributions(table[:5])
    np.testing.assert_array_equal(actual, regressor.predict_contributions(table[:5]))
    area, *_, noise = regressor.state()[1]["background"]
    assert np.isin(area, table["area"]).all()
    assert (
        len(set(zip(area, noise, strict=True)) & set(zip(table["area"], table["noise"], strict=True))) < len(area) / 4
    )


def test_blend_of_several_networks_is_decomposed_exactly(blended_classifier, make_houses):
    table = make_houses(10, 1)[0]
    totals = blended_classifier.predict_contributions(table).sum(axis=-1)
    np.testing.assert_allclose(totals, np.log(blended_classifier.predict_proba(table)), atol=1e-5)


def test_numpy_device_agrees(regressor, make_houses):
    table = make_houses(3, 1)[0]
    actual = copy.copy(regressor).set_params(device="numpy").predict_contributions(table)
    np.testing.assert_allclose(actual, regressor.predict_contributions(table), atol=1e-4)


def test_model_without_usable_columns_has_only_a_baseline():
    with pytest.warns(dp.TableWarning, match="No column"):
        model = dp.TabularRegressor(preset="fast", random_state=0).fit(np.ones((20, 1)), np.arange(20))
    np.testing.assert_allclose(model.predict_contributions([[1]]), [[0, model.predict([[1]])[0]]], rtol=1e-6)


def test_cross_is_divided_among_its_columns_by_their_shapley_values():
    rng = np.random.default_rng(0)
    shops, items = rng.integers(14, size=2500), rng.integers(25, size=2500)
    table = pd.DataFrame({"constant": 1, "shop": shops, "item": items, "x": rng.normal(size=2500)})
    y = rng.normal(size=(14, 25))[shops, items] + 0.3 * table["x"] + rng.normal(0, 0.5, 2500)
    model = dp.TabularRegressor(preset="fast", categorical=["shop", "item"], random_state=0).fit(table, y)
    assert [0, 1] in [key.columns for key in model._fitted.ensemble.encoding.keys]
    row, background = table[:1], table[:14].assign(shop=range(14), item=items[0], x=table["x"][0])
    difference = model.predict(row)[0] - model.predict(background).mean()
    np.testing.assert_allclose(model.predict_contributions(row, background)[0, :-1], [0, difference, 0, 0], atol=1e-5)
    rows, background = table[:12].assign(shop=[*shops[:11], 99]), table[100:110]
    contributions = model.predict_contributions(rows, background)
    expected = compute_shapley_values(model.predict, rows, background)
    assert np.linalg.norm(contributions[:, :-1] - expected) < 0.2 * np.linalg.norm(expected)
    np.testing.assert_allclose(contributions.sum(axis=1), model.predict(rows), atol=1e-5)
