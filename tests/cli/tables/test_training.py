import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import deltaprop as dp
from deltaprop.estimators.tabular import TabularClassifier, TabularRegressor

TRAIN = "train data --out m --preset fast --seed 0"
PRICE = f"{TRAIN} --target price --ignore sale"


@pytest.fixture
def write_data(shell, homes):
    """Writes the homes, with these columns added or replaced."""

    def write_data(**columns):
        homes.with_columns(**columns).write_csv("data")

    write_data()
    return write_data


@pytest.fixture
def capture_fit(monkeypatch, run_command):
    """Runs a command up to the fit, and returns the estimator and the arguments of `fit`."""

    class FitCalled(Exception):
        pass

    def raise_arguments(model, x, y, **row_arguments):
        raise FitCalled({"model": model, "x": x, "y": y, **row_arguments})

    def capture_fit(command):
        for estimator in TabularClassifier, TabularRegressor:
            monkeypatch.setattr(estimator, "fit", raise_arguments)
        with pytest.raises(FitCalled) as raised:
            run_command(command)
        return raised.value.args[0]

    return capture_fit


def format_german_csv(homes):
    def format_number(value, pattern):
        return "-" if value is None else format(value, pattern).translate(str.maketrans(",.", ".,"))

    rows = [
        f"{key}; {format_number(size, ',.2f')} ;{town};{format_number(tax, '.0%')};"
        f"{listed:%d/%m/%Y};{format_number(price, ',.1f')} €;{sale}"
        for key, size, town, tax, listed, price, sale in homes.rows()
    ]
    return "\r\n".join(["Homes;;;;;;", "", ";".join(homes.columns).title(), *rows[:9], ";;;;;;", *rows[9:]])


WRITERS = {
    "windows-1252": lambda homes: Path("data").write_bytes(format_german_csv(homes).encode("cp1252")),
    "utf-16": lambda homes: Path("data").write_bytes(format_german_csv(homes).replace(";", "\t").encode("utf-16")),
    "parquet": lambda homes: homes.write_parquet("data"),
    "xlsx": lambda homes: (homes.write_excel("data.xlsx", position="B3"), Path("data.xlsx").rename("data")),
}


@pytest.mark.parametrize("save", WRITERS.values(), ids=WRITERS)
def test_file_in_any_form_gives_the_clean_files_model(shell, run_command, models, homes, save):
    save(homes)
    run_command(PRICE)
    expected = run_command("predict price homes.csv").out
    for command in "predict m homes.csv", "predict m data", "predict price data":
        assert run_command(command).out.lower() == expected


def test_model_is_the_one_that_python_fits(models, homes):
    x = homes.drop("price", "sale")
    fitted = TabularRegressor(preset="fast", random_state=0).fit(x, homes["price"])
    np.testing.assert_array_equal(dp.load("price").predict(x), fitted.predict(x))
    assert fitted.oof_score_ > 0.8


def test_summary_shows_the_column_types_and_the_results(shell, homes):
    homes = homes.with_columns(price=pl.when(pl.int_range(pl.len()) >= 4).then("price"))
    Path("data").write_text(format_german_csv(homes).replace("- €", ""), "utf-8")
    report = shell.expect_success(PRICE)
    for line in (
        r"Read 150 rows of utf-8 text",
        r"The header is row 3",
        r"Size +number, decimal comma +5 +input",
        r"Town +text, 3 different +0 +input",
        r"Tax +number, percent ",
        r"Listed +date, day-first ",
        r"Price +number, decimal comma, in € +4 +target",
        r"Left out 4 of 150 rows for having no target. The first is row 4\.",
        r"Task: regression of 'Price' \(inferred",
        r"Column 'Id' was ignored: identifier",
        re.escape(str(dp.load("m").summary_)),
    ):
        assert re.search(line, report), line


def test_leak_is_reported_once(run_command, write_data):
    write_data(paid=pl.col("price") * 1.1)
    assert "".join(run_command(PRICE)).count("Column 'paid' alone explains") == 1


def test_mixed_column_is_used_as_the_warning_says(run_command, write_data):
    write_data(rooms=pl.Series((["1", "2", "3"] * 4 + ["4+"]) * 12)[:150])
    assert run_command(PRICE).err.startswith("Warning: Column 'rooms' is read as text")
    assert dp.load("m").columns_["rooms"] == "category"


@pytest.mark.parametrize(
    ("values", "option", "estimator"),
    [
        (["a", "b"], "", TabularClassifier),
        (["TRUE", "false"], "", TabularClassifier),
        (["1", "2.0", "3"], "", TabularClassifier),
        (["1", "2", "3"], "--task regression", TabularRegressor),
        (["$1", "$2", "$3"], "", TabularRegressor),
        (["0.5", "1.5"], "", TabularRegressor),
        (["0.5", "1.5"], "--task classification", TabularClassifier),
        (list(map(str, range(25))), "", TabularRegressor),
    ],
)
def test_task_follows_from_the_target_or_the_option(write_data, capture_fit, values, option, estimator):
    write_data(y=pl.Series(values * 150)[:150])
    assert type(capture_fit(f"{TRAIN} --target y {option}")["model"]) is estimator


def test_few_rows_of_integer_prices_are_a_regression(shell, capture_fit):
    Path("data").write_text("x,y\n" + "".join(f"{n},{100 * n}\n" for n in range(12)))
    assert type(capture_fit(f"{TRAIN} --target y")["model"]) is TabularRegressor


def test_options_reach_the_estimator(write_data, capture_fit, homes):
    call = capture_fit(
        f"{TRAIN} --target sale --ignore id,listed --group town --weight tax --categorical SIZE "
        "--folds 3 --time-limit 9 --class-weight balanced --jobs 1"
    )
    expected = {"preset": "fast", "random_state": 0, "cv": 3, "time_limit": 9, "class_weight": "balanced", "n_jobs": 1}
    assert call["model"].get_params().items() >= (expected | {"categorical": ["size"]}).items()
    assert list(call["x"].columns) == ["size", "price"]
    for argument, name in {"y": "sale", "groups": "town", "sample_weight": "tax"}.items():
        assert list(call[argument]) == homes[name].to_list()


def test_time_defines_the_folds_and_stays_an_input(write_data, capture_fit, homes):
    call = capture_fit(f"{PRICE} --time listed")
    assert call["time"].tolist() == homes["listed"].dt.epoch("s").to_list()
    assert "listed" in call["x"].columns


def test_defaults_are_the_librarys(write_data, capture_fit):
    actual, defaults = (
        capture_fit("train data --target price --out m")["model"].get_params(),
        TabularRegressor().get_params(),
    )
    assert {name for name in actual if actual[name] != defaults[name]} == {"random_state"}


def test_index_without_a_name_is_no_input(shell, capture_fit, homes):
    homes.sort("price").select("tax", "price", "sale").with_row_index("").write_csv("data")
    assert capture_fit(PRICE)["x"].columns.keys() == {"tax"}


def test_interrupt_keeps_the_old_model_and_saves_the_new_one_as_a_checkpoint(shell, write_data, homes, monkeypatch):
    def fit_until_interrupted(model, *arguments, fit=TabularRegressor.fit):
        fit(model, *arguments)
        raise KeyboardInterrupt

    monkeypatch.setattr(TabularRegressor, "fit", fit_until_interrupted)
    Path("m").write_text("old")
    assert "m.checkpoint" in shell.expect_failure(PRICE)
    assert Path("m").read_text() == "old"
    assert dp.load("m.checkpoint").predict(homes).shape == (150,)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("", "--target COLUMN for a table"),
        ("--target prise", "no column 'prise'. Nearest: 'price'"),
        ("--target same", "'same' is '7' in every row"),
        ("--target empty", "No row of data has a value for 'empty'"),
        ("--target listed", "contains dates"),
        ("--target id", "150 different values in 150 rows"),
        ("--target tax --task classification", "'tax' is continuous"),
        ("--target town --task regression", "in row 2, but regression needs numbers"),
        ("--target town --target sale --task classification", "one --target"),
        ("--target price --ignore price", "both to --target and to --ignore"),
        ("--target price --time town", "in row 2, but --time needs dates or numbers"),
        ("--target price --weight size", "a missing value in row 9, but every row needs a --weight"),
        ("--target price --weight debt", "cannot be negative"),
        ("--target price --class-weight balanced", "is for classification"),
        ("--target price --time-limit 0", "--time-limit must be above 0"),
        ("--target price --ignore id,size,town,tax,listed,sale,same,empty,debt", "no column to predict 'price' from"),
        ("--target price --epochs 3", "--epochs does not apply"),
        ("--target price --resume", "--resume does not apply"),
        ("--target price --labels y", "--labels does not apply"),
        ("--labels y", "--preset does not apply"),
        ("--target price --out data", "overwrite the input"),
    ],
)
def test_failure_is_one_line_and_saves_nothing(shell, write_data, options, cause):
    write_data(same=7, empty=None, debt=-pl.col("tax"))
    assert cause in shell.expect_failure(f"{TRAIN} {options}")
    assert not Path("m").exists()


def test_category_passed_as_the_target_does_not_make_its_row_the_header(shell, write_data):
    assert "has no column 'Bern'" in shell.expect_failure(f"{TRAIN} --target Bern")


def test_title_that_is_the_name_of_the_target_is_not_the_header(shell, homes):
    Path("data").write_text("Price\n" + homes.select("price", "size", "tax").write_csv())
    assert "The header is row 2." in shell.expect_success(f"{TRAIN} --target price")
