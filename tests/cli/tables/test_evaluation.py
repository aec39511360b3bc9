import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import deltaprop as dp
from deltaprop.estimators.tabular import TabularRegressor

pytestmark = pytest.mark.usefixtures("models")


def compute_expected_scores(y, predictions, **options):
    functions = {"rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score, "mae": metrics.mean_absolute_error}
    return {name: pytest.approx(score(y, predictions, **options), abs=1e-9) for name, score in functions.items()}


def test_regression_scores_are_scikit_learns_on_the_rows_that_have_a_target(run_command, homes):
    homes.with_columns(price=pl.when(pl.int_range(pl.len()) >= 3).then("price")).write_csv("new")
    out, err = run_command("evaluate price new --json")
    y = homes["price"][3:]
    assert "Left out 3 of 150 rows" in err
    assert json.loads(out) == {
        "targets": ["price"],
        "rows": 147,
        "rows_without_target": 3,
        **compute_expected_scores(y, dp.load("price").predict(homes[3:])),
        "baseline": compute_expected_scores(y, [y.mean()] * 147),
    }


def test_classification_scores_are_scikit_learns(shell, homes):
    actual, model, y = (
        json.loads(shell.expect_success("evaluate sale homes.csv --json")),
        dp.load("sale"),
        homes["sale"],
    )
    accuracy, majority_fraction = (
        metrics.accuracy_score(y, model.predict(homes)),
        y.value_counts()["count"].max() / len(y),
    )
    assert actual["accuracy"] == pytest.approx(accuracy)
    assert actual["log_loss"] == pytest.approx(metrics.log_loss(y, model.predict_proba(homes)))
    assert actual["auc"] == pytest.approx(metrics.roc_auc_score(y, model.predict_proba(homes)[:, 1]))
    rows = [line.split() for line in shell.expect_success("evaluate sale homes.csv").splitlines()]
    assert ["sale", "accuracy", f"{accuracy:.4g}", f"{majority_fraction:.4g}"] in rows


def test_weighted_regression_scores_are_scikit_learns(run_command, homes):
    weights, y = np.arange(len(homes)) % 5, homes["price"]
    homes.with_columns(sales=weights).write_csv("new")
    out, err = run_command("evaluate price new --weight SALES --json")
    assert "Rows of weight 0 left out: 30." in err
    assert json.loads(out) == {
        "targets": ["price"],
        "rows": 120,
        "rows_without_target": 0,
        **compute_expected_scores(y, dp.load("price").predict(homes), sample_weight=weights),
        "baseline": compute_expected_scores(y, [y.to_numpy() @ weights / weights.sum()] * 150, sample_weight=weights),
    }


def test_weights_count_as_repeated_rows_in_classification(shell, homes):
    counts = np.where(homes["sale"] == "slow", 7, np.arange(len(homes)) % 3 + 1)
    homes.with_columns(count=counts).write_csv("counted")
    homes[np.repeat(range(len(homes)), counts)].write_csv("repeated")
    weighted = json.loads(shell.expect_success("evaluate sale counted --weight count --json"))
    repeated = json.loads(shell.expect_success("evaluate sale repeated --json"))
    for name in "accuracy", "log_loss", "auc", "baseline":
        assert weighted[name] == pytest.approx(repeated[name])
    shell.expect_success("inspect sale counted --weight count --out page.html")
    assert "Weighted scores on 150 rows" in Path("page.html").read_text("utf-8")


def test_unknown_class_counts_as_an_error(run_command, homes):
    known = homes.filter(sale="slow")
    pl.concat([known, known[:1].with_columns(sale=pl.lit("never"))]).write_csv("new")
    out, err = run_command("evaluate sale new --json")
    assert f"'never' in row {len(known) + 2}" in err
    assert json.loads(out)["accuracy"] == (dp.load("sale").predict(known) == "slow").sum() / (len(known) + 1)
    assert json.loads(out)["auc"] is None


@pytest.mark.parametrize("labels", [("0", "1.0"), ("FALSE", "True"), ("0.5", "2"), ("01", "02")])
def test_labels_of_any_type_are_matched_to_the_classes(shell, homes, labels):
    homes.with_columns(pl.col("sale").replace(["slow", "quick"], list(labels))).write_csv("new")
    shell.expect_success("train new --target sale --task classification --preset fast --seed 0 --out m")
    assert json.loads(shell.expect_success("evaluate m new --json"))["accuracy"] > 0.85


def test_model_fitted_in_python_needs_the_target_option(shell, homes):
    y = homes.select("price", "tax")
    model = TabularRegressor(preset="fast", random_state=0).fit(homes.select("size", "town"), y)
    model.save("m")
    assert "Pass --target" in shell.expect_failure("evaluate m homes.csv")
    actual = json.loads(shell.expect_success("evaluate m homes.csv --target price,tax --json"))
    for name, expected in compute_expected_scores(y, model.predict(homes), multioutput="raw_values").items():
        assert actual[name] == expected


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("price unlabelled", "no column 'price'"),
        ("sale homes.csv --target id", "none of the model's classes. It has '00000' in row 2"),
        ("price homes.csv --target tax", "one of the model's inputs"),
        ("price homes.csv --target price,sale", "names 2 columns, but the model has 1"),
        ("price homes.csv --weight size", "a missing value in row 9, but every row needs a --weight"),
        ("price homes.csv --weight town", "the model reads 'town' as text"),
        ("price homes.csv --weight sale", "in row 2, which is not a number"),
        ("price weights --weight debt", "'-1' in row 2, but a --weight cannot be negative"),
        ("price weights --weight zero", "every row a --weight of 0"),
        ("price homes.csv --labels y.npy", "--labels does not apply"),
    ],
)
def test_failure_is_one_line(shell, homes, arguments, cause):
    homes.drop("price").write_csv("unlabelled")
    homes.with_columns(debt=-1, zero=0).write_csv("weights")
    assert cause in shell.expect_failure(f"evaluate {arguments}")


def test_class_codes_and_flags_score_the_same_as_floats(shell, homes):
    data = homes.select("size", high=homes["tax"] > 0.15, code=homes["sale"].replace({"slow": "01", "quick": "02"}))
    data.write_csv("data")
    data.cast(pl.Float64).write_csv("floats")
    shell.expect_success("train data --target code --out m --preset fast --seed 0")
    assert shell.expect_success("evaluate m floats --json") == shell.expect_success("evaluate m data --json")


def test_category_and_class_written_like_a_missing_value_keep_the_meaning_they_had_in_python(shell, homes):
    x, y = homes.select("size", homes["town"].replace("Bern", "NA")), homes["town"].replace("Bern", "?")
    with pytest.warns(UserWarning, match="leak"):
        model = dp.TabularClassifier(preset="fast", random_state=0).fit(x, y)
    model.save("m")
    x.with_columns(y=y).write_csv("data")
    scores = json.loads(shell.expect_success("evaluate m data --target y --json"))
    assert scores["rows"] == len(homes)
    assert scores["log_loss"] == pytest.approx(metrics.log_loss(y, model.predict_proba(x)))
