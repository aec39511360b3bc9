import errno
import io
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import deltaprop as dp
from deltaprop.estimators.tabular import TabularClassifier, TabularRegressor

pytestmark = pytest.mark.usefixtures("models")


def parse_output(text):
    return pl.read_csv(io.StringIO(text), schema_overrides={"id": pl.String} if text.startswith("id,") else None)


@pytest.fixture
def small_blocks(monkeypatch):
    for name, size in {"text.CHUNK_BYTES": 2000, "layout._RETAINED_CELLS": 1}.items():
        monkeypatch.setattr(f"deltaprop.files.tables.{name}", size)


@pytest.mark.parametrize("out", ["p.csv", "p.parquet"])
def test_blocks_give_pythons_predictions_in_order_with_their_ids(shell, homes, small_blocks, out):
    homes.drop("price").with_columns(extra=1).select(pl.all().name.to_uppercase())[:, ::-1].write_csv("new")
    assert shell.expect_success(f"predict price new --keep id --interval 0.8 --out {out}") == ""
    actual = (
        pl.read_parquet(out)
        if out.endswith("parquet")
        else parse_output(Path(out).read_text().lower()).rename({"id": "ID"})
    )
    model = dp.load("price")
    assert actual.columns == ["ID", "predicted_price", "low_price", "high_price"]
    assert actual["ID"].to_list() == homes["id"].to_list()
    expected = np.column_stack([model.predict(homes), *model.predict_interval(homes, 0.8)])
    np.testing.assert_allclose(actual.drop("ID").to_numpy(), expected, rtol=1e-6)


def test_probabilities_follow_the_predicted_class(shell, homes):
    actual, model = parse_output(shell.expect_success("predict sale homes.csv --probabilities")), dp.load("sale")
    assert actual.columns == ["predicted_sale", "probability_quick", "probability_slow"]
    assert actual["predicted_sale"].to_list() == model.predict(homes).tolist()
    np.testing.assert_allclose(actual[:, 1:].to_numpy(), model.predict_proba(homes), rtol=1e-6)


def test_single_row_is_read_with_the_day_first_as_in_training(shell, homes):
    homes.write_csv("dates", date_format="%d/%m/%Y")
    shell.expect_success("train dates --target price --target tax --ignore sale --preset fast --out m")
    printed = []
    for day in "01/02/2024", "2024-02-01", "2024-01-02":
        Path("new").write_text(f"size,town,listed\n900,Bern,{day}\n")
        printed.append(shell.expect_success("predict m new"))
    assert printed[0] == printed[1] != printed[2]
    assert printed[0].startswith("predicted_price,predicted_tax\n")


def test_unseen_categories_get_one_warning_for_all_blocks(run_command, homes, small_blocks):
    homes.with_columns(town="id").write_csv("new")
    out, err = run_command("predict price new")
    assert len(parse_output(out)) == len(homes)
    (line,) = err.splitlines()
    assert line.startswith("Warning: Column 'town'")


def test_model_fitted_in_python_reads_a_file(shell, homes):
    homes = homes.with_columns(new=pl.col("tax") > 0.1, sale=pl.col("sale") == "quick")
    homes.write_csv("new")
    model = TabularClassifier(preset="fast", random_state=0).fit(homes.drop("sale"), homes["sale"])
    model.save("m")
    assert (
        parse_output(shell.expect_success("predict m new"))["predicted_target"].to_list()
        == model.predict(homes).tolist()
    )


def test_model_that_uses_no_column_still_predicts_each_row(shell, homes):
    with pytest.warns(UserWarning, match="No column"):
        TabularRegressor(preset="fast").fit(homes.select("id"), homes["price"]).save("m")
    assert len(parse_output(shell.expect_success("predict m homes.csv"))) == len(homes)


def test_bad_cell_in_a_late_block_leaves_the_old_output(shell, small_blocks):
    Path("new").write_text(Path("homes.csv").read_text("utf-8") + "x,big,Bern,0.1,2024-01-01,1,slow\n", "utf-8")
    Path("p.csv").write_text("old")
    assert "'size' of new has 'big' in row 152" in shell.expect_failure("predict price new --out p.csv")
    assert Path("p.csv").read_text() == "old"
    assert len(parse_output(shell.expect_success("predict price new --missing big"))) == 151


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("price renamed", "renamed has no column 'town'. Nearest: 'towns'"),
        ("price homes.csv --keep key", "no column 'key'"),
        ("price conflict --keep predicted_price", "name of a column of predictions"),
        ("price homes.csv --probabilities", "is for a classifier"),
        ("sale homes.csv --interval 0.9", "is for a regressor"),
        ("price homes.csv --interval 90", "between 0 and 1"),
        ("price homes.csv --out p.xlsx", "cannot be written as .xlsx"),
        ("price x.npy", "is an array"),
        ("network x.npy --keep id", "--keep does not apply"),
        ("network x.npy --out p.parquet", "CSV or .npy"),
    ],
)
def test_failure_is_one_line(shell, homes, arguments, cause):
    homes.rename({"town": "towns"}).write_csv("renamed")
    homes.with_columns(predicted_price=1).write_csv("conflict")
    shell.save_arrays(x=np.eye(2))
    dp.Network([2, 2]).save("network")
    assert cause in shell.expect_failure(f"predict {arguments}")


def test_model_trained_on_a_file_predicts_the_same_from_pandas(shell, homes):
    local = homes.with_columns(
        size=pl.col("size").map_elements("${:,.2f}".format, pl.String),
        town=pl.col("town").replace({"Zürich": "007", "Köln": "012", "Bern": "?"}),
        tax=pl.col("tax").map_elements("{:.0%}".format, pl.String),
    )
    local.write_csv("local", date_format="%d/%m/%y")
    shell.expect_success("train local --target price --ignore sale --preset fast --out m")
    expected, model = parse_output(shell.expect_success("predict m local"))["predicted_price"], dp.load("m")
    assert model.metadata is None
    for x in (
        pd.read_csv("local"),
        pl.read_csv("local"),
        dp.read_table("local"),
        pd.read_csv("local").to_dict("records"),
    ):
        np.testing.assert_allclose(model.predict(x), expected, rtol=1e-6)


def test_full_disk_is_a_one_line_error(shell, monkeypatch):
    class FullDisk(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("deltaprop.files.tables.writing.open_atomic", lambda path: FullDisk())
    assert "No space left" in shell.expect_failure("predict price homes.csv --out p.parquet")


def test_explain_adds_contributions_that_sum_to_the_prediction(shell):
    output = parse_output(shell.expect_success("predict price homes.csv --explain"))
    assert output.columns[1:] == [*(f"contribution_{name}" for name in dp.load("price").columns_), "baseline"]
    np.testing.assert_allclose(output[:, 1:].sum_horizontal(), output["predicted_price"], rtol=1e-4)


@pytest.mark.parametrize("rare_class", ["alarm", "warning"])
def test_threshold_and_explain_refer_to_the_rare_class(run_command, homes, rare_class):
    y = np.where(homes["price"].to_numpy() > 3000, rare_class, "normal")
    TabularClassifier(preset="fast", random_state=0).fit(homes["size", "town"], y).save("m")
    printed = run_command("predict m homes.csv --threshold 0.05 --probabilities --explain")
    output = parse_output(printed.out)
    probabilities = output[f"probability_{rare_class}"].to_numpy()
    assert output["predicted_target"].to_list() == np.where(probabilities >= 0.05, rare_class, "normal").tolist()
    assert ((probabilities >= 0.05) & (probabilities < 0.5)).any()
    np.testing.assert_allclose(1 / (1 + np.exp(-output[:, 3:].sum_horizontal().to_numpy())), probabilities, atol=1e-5)
    assert f"The positive class is '{rare_class}'." in printed.err


def test_explain_refers_to_the_predicted_one_of_several_classes(shell, homes):
    TabularClassifier(preset="fast", random_state=0).fit(homes["size", "price"], homes["town"]).save("m")
    output = parse_output(shell.expect_success("predict m homes.csv --probabilities --explain"))
    np.testing.assert_allclose(output[:, 4:].sum_horizontal().exp(), output[:, 1:4].max_horizontal(), atol=1e-5)
    assert "two classes" in shell.expect_failure("predict m homes.csv --threshold 0.5")


def test_threshold_must_be_a_probability(shell):
    assert "from 0 to 1, not 50" in shell.expect_failure("predict sale homes.csv --threshold 50")
