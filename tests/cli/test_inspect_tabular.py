from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.metrics import precision_recall_fscore_support

import deltaprop as dp
from deltaprop.estimators.tabular import TableWarning
from deltaprop.reports.tabular_explanations import describe_effects
from tests.cli.pages import parse_rows, run_inspect


def create_houses(row_count, seed):
    size, noise, error = np.random.default_rng(seed).normal(size=(3, row_count))
    return pd.DataFrame({"noise": noise, "size": size, "town": "Leeds", "price": 100 + 10 * size + 5 * error})


def fit_and_save(estimator_class, table, y):
    model = estimator_class(preset="fast", random_state=0).fit(table.drop(columns="price"), y)
    model.save("m")
    return model


def test_regressor_without_data_shows_its_score_columns_and_intervals(shell):
    create_houses(300, 0).to_csv("train.csv", index=False)
    shell.expect_success("train train.csv --target price --out m --preset fast --seed 0")
    sections = run_inspect(shell, "")
    name, score, baseline = parse_rows(sections["Scores"])[0]
    assert (name, float(score), float(baseline)) == ("R2", pytest.approx(0.8, abs=0.08), pytest.approx(0, abs=0.03))
    assert [row[0] for row in parse_rows(sections["Columns"])] == ["size", "noise", "town"]
    assert parse_rows(sections["Columns"])[2][1].startswith("ignored")
    assert "No column" in sections["Leaks"]
    target, coverage, offsets = parse_rows(sections["Prediction intervals"])[2]
    assert (target, coverage) == ("price", "90%")
    assert [*map(float, offsets.split(" to "))] == pytest.approx([-1.645 * 5, 1.645 * 5], abs=1.5)
    assert "Metadata" not in sections


def test_intervals_and_worst_rows_are_those_of_the_data(shell):
    table, new_rows = create_houses(300, 0), create_houses(100, 1).rename(columns={"price": "sold"})
    fit_and_save(dp.TabularRegressor, table, table.price)
    new_rows.loc[50:, "sold"] += 1000
    new_rows.loc[60, "sold"] = 5000
    new_rows.to_csv("new.csv", index=False, sep=";", decimal=",")
    sections = run_inspect(shell, "new.csv --target sold")
    assert 40 < float(parse_rows(sections["Prediction intervals"])[-1][-1].rstrip("%")) <= 50
    assert parse_rows(sections["Worst-predicted rows"])[0][:2] == ["62", "5000"]  # The header is row 1.


def test_each_of_two_targets_gets_only_the_intervals_that_few_rows_support(shell):
    table = create_houses(12, 0)
    fit_and_save(dp.TabularRegressor, table, table[["price", "noise"]])
    sections = run_inspect(shell, "")
    assert sections["Residuals"].count("<img") == 2
    expected = [[f"target_{n}", coverage] for n in (1, 2) for coverage in ("50%", "80%")]
    assert [row[:2] for row in parse_rows(sections["Prediction intervals"])] == expected


def test_classifier_flags_its_leak_and_counts_unknown_classes_as_errors(shell):
    table = create_houses(100, 0)
    table["price"] = np.where(table["size"] > 0, "expensive", "cheap")
    with pytest.warns(TableWarning, match="leak"):
        fit_and_save(dp.TabularClassifier, table, table.price)
    pd.DataFrame({"noise": 0, "size": [2, 2, -2], "price": ["free", "cheap", "cheap"]}).to_csv("new.csv", index=False)
    sections = run_inspect(shell, "new.csv --target price")
    assert "&#x27;size&#x27; alone explains" in sections["Leaks"]
    assert [(row[0], row[3]) for row in parse_rows(sections["Columns"])] == [
        ("size", "leak"),
        ("noise", ""),
        ("town", ""),
    ]
    assert "a class that the model does not know" in sections["Scores"]
    assert ["price", "accuracy", "0.3333", "0.6667"] in parse_rows(sections["Scores"])
    assert "The accuracy is 0.3333." in sections["Errors"]
    assert "Misclassified: 2 of 3. The matrix omits the 1 of an unknown class." in sections["Errors"]
    assert [row[0] for row in parse_rows(sections["Worst-predicted rows"])] == ["3", "4"]


def test_model_with_no_useful_column_has_a_page_and_bad_data_leaves_it(shell):
    table = create_houses(30, 0)[["town", "price"]]
    with pytest.warns(TableWarning, match="No column"):
        fit_and_save(dp.TabularRegressor, table, table.price)
    assert "<img" not in run_inspect(shell, "")["Columns"]
    page = Path("r.html").read_bytes()
    table.to_csv("new.csv", index=False)
    assert "--target" in shell.expect_failure("inspect m new.csv --out r.html")
    assert "--key does not apply: m is a tabular model" in shell.expect_failure(
        "inspect m new.csv --key x --out r.html"
    )
    assert Path("r.html").read_bytes() == page


def test_classifier_report_has_thresholds_effects_and_explained_rows(shell):
    table = create_houses(300, 0)
    table["price"] = np.where(table.price > 110, "high", "normal")
    model = fit_and_save(dp.TabularClassifier, table, table.price)
    table.loc[0, ["size", "price"]] = -2.5, "high"
    table.to_csv("new.csv", index=False)
    sections = run_inspect(shell, "new.csv --target price")
    assert (sections["Effects"].count("<img"), sections["Ranking and thresholds"].count("<img")) == (2, 2)
    rates = {row[0]: row[2:5] for row in parse_rows(sections["Ranking and thresholds"])}["0.2"]
    is_flagged = model.predict_proba(table)[:, 0] >= 0.2
    expected = precision_recall_fscore_support(table.price == "high", is_flagged, average="binary")[:3]
    assert [*map(float, rates)] == pytest.approx(expected, abs=6e-4)
    row_number, _, _, largest, *_ = parse_rows(sections["Worst-predicted rows"])[0]
    assert (row_number, largest) == ("2", f"size = -2.5 ({-model.predict_contributions(table[:1])[0, 1]:+.4g})")


def test_effect_of_a_column_is_its_true_slope():
    table = create_houses(600, 0)
    model = dp.TabularRegressor(preset="fast", random_state=0).fit(table.drop(columns="price"), table.price)
    _, size_plot, _ = describe_effects(model)
    size, price = size_plot.draw(ax=Figure().add_subplot()).lines[0].get_xydata().T
    assert np.polyfit(size, price, 1) == pytest.approx([10, 100], abs=1)
