"""`train` with a loss, a metric or a validation file, and the other commands on such a model."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import deltaprop as dp

TRAIN = "train data --out m --preset fast --seed 0"
PRICE = f"{TRAIN} --target price --ignore sale"


@pytest.fixture(autouse=True)
def write_files(shell, homes):
    homes = homes.with_columns(price=homes["price"] + 1000, visits=(homes["tax"] * 10).round().cast(int))
    homes[:100].write_csv("data")
    homes[100:].write_csv("later")


def test_quantile_model_is_trained_applied_evaluated_and_reported(run_command):
    assert "pinball loss" in run_command(f"{PRICE} --loss quantile --quantiles 0.2,0.8 --oof-out oof.csv").out
    run_command("predict m later --out p.csv --interval 0.8")
    predictions, y = pl.read_csv("p.csv"), pl.read_csv("later")["price"]
    losses = [metrics.mean_pinball_loss(y, predictions[f"quantile_{q}_price"], alpha=q) for q in (0.2, 0.8)]
    scores = json.loads(run_command("evaluate m later --json").out)
    assert scores["pinball_loss"] == pytest.approx(np.mean(losses))
    assert scores["pinball_loss"] < scores["baseline"]["pinball_loss"]
    assert scores["mae"] == pytest.approx(metrics.mean_absolute_error(y, predictions["predicted_price"]))
    assert_allclose(pl.read_csv("oof.csv")["quantile_0.8_price"], dp.load("m").oof_quantiles_[:, 1])
    assert pl.read_csv("oof.csv")["true_price"].to_list() == pl.read_csv("data")["price"].to_list()
    run_command("inspect m later --out report.html")
    coverage = y.is_between(predictions["low_price"], predictions["high_price"]).mean()
    assert f"{coverage:.1%}" in Path("report.html").read_text(encoding="utf-8")


def test_loss_makes_small_counts_a_regression_and_evaluate_gives_the_deviance(run_command, shell):
    assert "Task: regression" in run_command(f"{TRAIN} --target visits --ignore tax --loss poisson").out
    later = pl.read_csv("later")
    expected = metrics.mean_poisson_deviance(later["visits"], dp.load("m").predict(later))
    assert json.loads(run_command("evaluate m later --json").out)["poisson_deviance"] == pytest.approx(expected)
    later.with_columns(visits=later["visits"].scatter(3, -2)).write_csv("later")
    assert "has -2 in row 5" in shell.expect_failure("evaluate m later")


def test_validation_file_is_scored_under_its_own_row_numbers(run_command):
    options = "--validation-data later --eval-metric roc_auc --weight size --oof-out oof.csv"
    for name in "data", "later":
        pl.read_csv(name).drop_nulls().write_csv(name)
    assert "validation set" in run_command(f"{TRAIN} --target sale --ignore visits {options}").out
    held_out, later = pl.read_csv("oof.csv"), pl.read_csv("later")
    assert held_out["row"].to_list() == list(range(2, len(later) + 2))
    assert held_out["true_sale"].to_list() == later["sale"].to_list()
    expected = metrics.roc_auc_score(later["sale"], held_out["probability_slow"], sample_weight=later["size"])
    assert dp.load("m").oof_score_ == pytest.approx(expected)


def test_text_option_makes_short_unique_texts_an_input_that_is_explained(run_command):
    rng = np.random.default_rng(0)
    is_urgent, x = rng.random(200) < 0.5, rng.normal(size=200)
    subjects = [f"{'urgent' if flag else 'routine'} {row}" for row, flag in enumerate(is_urgent)]
    pl.DataFrame({"subject": subjects, "x": x, "delay": 5 * is_urgent + x + rng.normal(size=200)}).write_csv("data")
    assert "'subject' was ignored: identifier" in run_command(f"{TRAIN} --target delay").out
    assert "'subject' was used as free text" in run_command(f"{TRAIN} --target delay --text subject").out
    run_command("predict m data --explain --out p.csv")
    assert np.corrcoef(pl.read_csv("p.csv")["contribution_subject"], is_urgent)[0, 1] > 0.9
    run_command("inspect m data --out report.html")
    values = re.findall(r"x = (\S+)", Path("report.html").read_text(encoding="utf-8"))
    assert len(values) == 16
    assert set(values) <= {f"{value:.7g}" for value in x}


def test_group_and_time_combine(run_command):
    run_command(f"{PRICE} --group town --time listed")
    listed = pl.read_csv("data")["listed"]
    assert listed.gather(dp.load("m").oof_rows_).min() >= listed.sort()[50]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--target visits --loss gamma", "Column 'visits' of data has '0' in row"),
        ("--target price --text price", "'price' is passed both to --target and to --text"),
        ("--target price --text town --categorical town", "'town' is passed both to --categorical and to --text"),
        ("--target price --quantiles 0.5", "--quantiles needs --loss quantile"),
        ("--target price --loss quantile --quantiles 0.9,0.1", "--quantiles=[0.9, 0.1] is invalid"),
        ("--target price --loss quantile --quantiles low", "'low' is not a list"),
        ("--target price --loss tweedie --tweedie-power 3", "--tweedie-power must be above 1 and below 2"),
        ("--target price,size --loss quantile", "--loss quantile takes one --target"),
        ("--target price --eval-metric roc_auc", "--eval-metric for regression must be one of r2, rmse, mae"),
        ("--target price --validation-data later --folds 3", "--folds does not apply"),
        ("--target price --validation-data later --oof-out later", "is also an input"),
        ("--target price --oof-out oof.xlsx", "cannot be written as .xlsx"),
    ],
)
def test_invalid_option_fails_before_training(shell, options, message):
    assert message in shell.expect_failure(f"{TRAIN} {options}")
    assert not Path("m").exists()
