"""How a table's columns are read, in training and later."""

import datetime
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import deltaprop as dp
from deltaprop.estimators.tabular import TableWarning
from deltaprop.estimators.tabular.columns import RANKS_BY_KNOT_COUNT, Date, fit_scale, scale_smoothly
from deltaprop.estimators.tabular.encoding import fit_encoding
from deltaprop.estimators.tabular.frames import Frame

N = 60
COUNT = np.arange(N)


def encode_column(values, name="column", categorical=()):
    return fit_encoding(
        Frame(pd.DataFrame({name: values, "other": range(len(values))})).read_table(),
        dict.fromkeys(categorical, "category"),
    )[0]


def infer_usage(values, name="column"):
    return encode_column(values, name).columns[0].usage


def read_levels(encoding, values):
    return encoding.read_values(
        [*Frame({"column": values, "other": range(len(values))}).read_table().columns.values()]
    )[0]


def compute_ranks(values, scale):
    return np.interp(values, scale.knots, RANKS_BY_KNOT_COUNT[len(scale.knots)])


def test_each_column_says_how_it_is_used(regressor):
    assert regressor.columns_ == {
        "area": "number",
        "town": "category",
        "garden": "number",
        "sold": "date",
        "street": "category",
        "noise": "number",
        "house_id": "ignored: identifier",
        "country": "ignored: constant",
        "notes": "ignored: empty",
    }


@pytest.mark.parametrize(
    ("values", "usage"),
    [
        ([f" {n / 4} " for n in COUNT[1:]] + ["n/a"], "number"),
        (["true", "False", None] * 20, "number"),
        (pd.array([True, None, False] * 20), "number"),
        (pd.array([1, None, 3] * 20), "number"),
        (pd.to_timedelta(COUNT, "h"), "number"),
        ([datetime.time(n % 24) for n in COUNT], "number"),
        ([1.0, np.nan] * 30, "number"),
        (COUNT, "number"),
        ([f"2024-01-{1 + n % 28:02}" for n in COUNT], "date"),
        ([datetime.date(2024, 1, 1 + n % 28) for n in COUNT], "date"),
        (pd.date_range("2024-01-01", periods=N, tz="Asia/Tokyo"), "date"),
        (pd.period_range("2024-01", periods=N, freq="M"), "date"),
        ([f"2021-{1 + n % 12}-{1 + n % 7}" for n in COUNT], "date"),
        ([str(datetime.timedelta(seconds=99 * n)) for n in range(N)], "number"),
        (["05"] + [f"{n}.5" for n in COUNT[1:]], "number"),
        (["02134", "10001"] * 30, "category"),
        (pd.Categorical(COUNT % 5), "category"),
        (["NA", "DE"] * 30, "category"),
        ([[1], [2]] * 30, "category"),
        ([f"{n:05}" for n in COUNT], "ignored: identifier"),
        ([None] * N, "ignored: empty"),
        ([7] * N, "ignored: constant"),
    ],
)
def test_type_is_inferred(values, usage):
    assert infer_usage(values) == usage


@pytest.mark.parametrize("name", ["id", "customer_id", "PassengerId", "Unnamed: 0", "ID"])
def test_distinct_integers_are_an_identifier_by_their_name(name):
    assert (infer_usage(COUNT, name), infer_usage(COUNT % 9, name), infer_usage(COUNT, "paid")) == (
        "ignored: identifier",
        "number",
        "number",
    )


@pytest.mark.parametrize("library", ["polars", "pyarrow", "object array", "dict", "records"])
def test_any_frame_gives_the_same_model(library, make_houses, fit_regressor):
    table, price = make_houses(200, 0)
    table.loc[::7, "town"] = table.loc[::9, "sold"] = None
    if library == "object array":
        other = table.to_numpy()
    elif library in ("dict", "records"):
        other = table.to_dict("list" if library == "dict" else "records")
    else:
        module = pytest.importorskip(library)
        other = module.from_pandas(table) if library == "polars" else module.table(table)
    assert_array_equal(fit_regressor(other, price).predict(other), fit_regressor(table, price).predict(table))


def test_unparsable_word_among_numbers_is_named_and_read_as_missing(make_houses, fit_regressor):
    table, price = make_houses(200, 0)
    with_missing = table.assign(area=table.area.mask(table.index == 81))
    price[:3] = np.nan
    with pytest.warns(TableWarning) as caught:
        model, expected = (
            fit_regressor(with_missing.assign(area=with_missing.area.map(repr).replace("nan", "big")), price),
            fit_regressor(with_missing, price),
        )
    assert any("'area' of X has 'big' in row 81" in str(each.message) for each in caught)
    assert_array_equal(model.predict(table), expected.predict(table))


def test_ambiguous_numbers_are_text_with_a_warning():
    with pytest.warns(TableWarning, match="'1,014' in row 39, which may be thousands .* read as text"):
        infer_usage([f"{n:,}" for n in 26 * COUNT])


def test_columns_are_matched_by_name_and_others_ignored(regressor, make_houses):
    table, _ = make_houses(20, 1)
    other = table[table.columns[::-1]].drop(columns="house_id").assign(extra=np.inf)
    assert_array_equal(regressor.predict(other), regressor.predict(table))


def test_array_after_a_frame_is_matched_by_index_with_a_warning(regressor, make_houses):
    table, _ = make_houses(20, 1)
    with pytest.warns(TableWarning, match="no column names"):
        assert_array_equal(regressor.predict(table.to_numpy()), regressor.predict(table))


def test_category_code_predicts_the_same_as_any_type_alone_or_in_a_batch(fit_regressor):
    random = np.random.default_rng(0)
    codes = random.integers(1, 15, 300)
    model = fit_regressor(pd.DataFrame({"code": codes}), codes % 2 + random.normal(0, 0.2, 300), categorical=["code"])
    batch = model.predict(pd.DataFrame({"code": [2, 1, 3]}))
    assert batch == pytest.approx([0, 1, 1], abs=0.2)
    for code in 1, 1.0, "1", "1.0", " 1", np.float32(1):
        assert model.predict(pd.DataFrame({"code": [code]})) == batch[1]


def test_dates_predict_the_same_as_text_and_in_another_zone(regressor, make_houses):
    table, _ = make_houses(20, 1)
    for sold in (
        table.sold.astype(str),
        table.sold.dt.date,
        table.sold.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"),
    ):
        assert_array_equal(regressor.predict(table.assign(sold=sold)), regressor.predict(table))


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [("town", "Derby", "unseen in training"), ("town", None, "missing"), ("area", None, "missing in 100% of rows")],
)
def test_new_category_or_missing_value_predicts_sensibly_and_warns_if_common(
    regressor, make_houses, column, value, message
):
    table, price = make_houses(300, 1)
    with pytest.warns(TableWarning, match=f"'{column}'.*{message}"):
        predictions = regressor.predict(table.assign(**{column: value}))
    assert abs(predictions.mean() - price.mean()) < 0.3 * price.std()
    table.loc[:5, column] = value
    with warnings.catch_warnings(action="error"):
        regressor.predict(table)


@pytest.mark.parametrize("fill", [1e37, -1.7e308])
def test_epoch_seconds_and_fill_values_keep_their_detail(fit_regressor, fill):
    random = np.random.default_rng(0)
    offsets, filled = random.uniform(0, 60, 600), random.random(600) < 0.1
    x = np.where(filled, fill, 1.7e9 + offsets)[:, None]  # float32 steps by 128 there.
    y = np.where(filled, 2, np.sin(offsets / 10)) + random.normal(0, 0.25, 600)
    assert fit_regressor(x, y).predict([[1.7e9 + 15.7], [1.7e9 + 47.1], [fill]]) == pytest.approx([1, -1, 2], abs=0.2)


@settings(max_examples=50)
@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=3, max_size=90, unique=True))
def test_scaling_keeps_order_and_bounds_for_any_numbers(numbers):
    values = np.sort(numbers)
    scale = fit_scale(values)
    scaled, ranks = scale_smoothly(values, scale.median, scale.spread), compute_ranks(values, scale)
    assert np.all(np.abs(scaled) <= 3)
    assert np.all(np.diff(scaled) >= -1e-12)
    assert np.all(np.diff(ranks) >= 0)
    assert (ranks[0], ranks[-1]) == (0, 1)


def test_ranks_follow_the_distribution():
    values = np.random.default_rng(0).exponential(size=20_000)
    assert_allclose(compute_ranks(values, fit_scale(np.sort(values))), 1 - np.exp(-values), atol=0.03)


@settings(max_examples=30)
@given(st.datetimes(datetime.datetime(1700, 1, 1), datetime.datetime(2300, 1, 1)))
def test_parts_of_a_date_agree_with_the_calendar(timestamp):
    timestamp = timestamp.replace(microsecond=0)
    _, in_year, weekday, in_day = np.ravel(Date.extract_features(np.array(timestamp, "M8[s]").astype(float)))
    assert (weekday, in_day) == (timestamp.weekday(), 3600 * timestamp.hour + 60 * timestamp.minute + timestamp.second)
    assert abs((in_year - timestamp.timetuple().tm_yday + 181) % 365.2425 - 180) < 2


@pytest.mark.parametrize(
    "values",
    [
        [f"${1000.5 * n:,.2f}" for n in COUNT],
        [f"{n},5" for n in COUNT],
        [f"{n % 20}%" for n in COUNT],
        *(pd.date_range("2024-01-01", periods=N).strftime(f) for f in ("%d/%m/%Y", "%d %b %Y %H:%M", "%B %d, %Y")),
    ],
)
def test_numbers_and_dates_in_a_local_format_are_parsed(values):
    assert infer_usage(values) in ("number", "date")


def test_categorical_may_be_a_mask(fit_regressor):
    table = pd.DataFrame({"a": COUNT % 5, "b": COUNT % 4, "c": COUNT % 3})
    model = fit_regressor(table, COUNT % 7, categorical=[False, False, True])
    assert model.columns_ == {"a": "number", "b": "number", "c": "category"}
    with pytest.raises(ValueError, match="a boolean for each of the 3 columns"):
        fit_regressor(table, COUNT % 7, categorical=[True])


def test_columns_with_numbers_as_labels_are_matched_by_label(fit_regressor):
    table = pd.DataFrame({1: COUNT % 5, 0: COUNT % 4})
    model = fit_regressor(table, table[0] + 2 * table[1])
    assert_array_equal(model.predict(table.to_numpy()), model.predict(table))
    with pytest.warns(TableWarning, match="matched by label"):
        assert_array_equal(model.predict(table[[0, 1]]), model.predict(table))


@pytest.mark.parametrize("table", [COUNT, "data.csv"])
def test_what_is_no_table_raises_a_one_line_error(table, fit_regressor):
    with pytest.raises(ValueError, match=r"\AX must be a data frame, .* or a 2D array.*\Z"):
        fit_regressor(table, COUNT)


def test_fill_value_in_the_target_is_named(fit_regressor):
    with pytest.warns(TableWarning, match=r"y has 1e\+37, so far"):
        fit_regressor(pd.DataFrame({"a": COUNT % 7}), np.where(COUNT % 5, COUNT, 1e37))


def test_copy_of_the_target_is_a_leak_even_with_missing_values(fit_regressor):
    y = np.random.default_rng(0).normal(size=200)
    is_missing = np.arange(200) % 10 == 0
    table = pd.DataFrame(
        {"copy": np.where(is_missing, np.nan, y), "noise": np.where(is_missing, np.nan, np.roll(y, 1))}
    )
    with pytest.warns(TableWarning, match="'copy' alone explains"):
        assert list(fit_regressor(table, y).leaks_) == ["copy"]


@pytest.mark.parametrize("dtype", ["Int64", "Int128"])
def test_long_codes_stay_apart_beside_a_missing_value(dtype):
    pl = pytest.importorskip("polars")
    codes = pl.Series("code", [2**60, 2**60 + 1, None], getattr(pl, dtype))
    assert Frame(codes.to_frame()).read_column(0, "code").text.to_pylist() == [str(2**60), str(2**60 + 1), ""]


def test_arrow_record_batch_keeps_its_names():
    assert Frame(pytest.importorskip("pyarrow").record_batch({"a": [1], "b": ["x"]})).names == ["a", "b"]


def test_a_warning_names_the_callers_file():
    with pytest.warns(TableWarning, match="having no target") as caught:
        dp.TabularRegressor(preset="fast").fit(COUNT[:, None] % 7, np.where(COUNT, COUNT % 5, np.nan))
    assert caught[0].filename == __file__


def test_exact_category_wins_and_then_a_unique_normalized_one():
    encoding = encode_column(["0417"] * 9 + ["417"] * 8 + ["New York"] * 7 + ["093"] * 6 + ["rare"] * 2)
    cells = ["0417", "417", "417.0", "ｎｅｗ  YORK", "93", "Rare"]
    assert read_levels(encoding, cells).tolist() == [0, 1, -1, 2, 3, 4]


def test_rare_spelling_joins_the_frequent_category():
    with pytest.warns(TableWarning, match="'SEATTLE', which is read as 'Seattle'"):
        encoding = encode_column(["Seattle"] * 50 + ["SEATTLE"] * 3 + ["Ayr"] * 20)
    assert encoding.columns[0] == encode_column(["Seattle"] * 53 + ["Ayr"] * 20).columns[0]
    assert read_levels(encoding, ["SEATTLE"]).tolist() == [0]


@pytest.mark.parametrize("counts", [{"Polish": 30, "polish": 20}, {"MW": 90, "mW": 6}])
def test_spellings_that_may_be_different_values_stay_distinct(counts):
    with pytest.warns(TableWarning, match="used as different categories"):
        assert encode_column(np.repeat(list(counts), list(counts.values()))).columns[0].keys == list(counts)


def test_rare_text_is_not_stored_but_still_predicts(fit_regressor, tmp_path):
    emails = np.repeat([f"user{index}@example.com" for index in range(40)], 4)
    y = np.arange(160) // 4 % 2 + np.random.default_rng(0).normal(0, 0.2, 160)
    fit_regressor(pd.DataFrame({"email": emails}), y).save(tmp_path / "model")
    assert b"example.com" not in (tmp_path / "model").read_bytes()
    predictions = dp.load(tmp_path / "model").predict({"email": ["user0@example.com", "USER1@example.com"]})
    assert predictions == pytest.approx([0, 1], abs=0.35)


@pytest.mark.parametrize(
    ("missing_count", "row_count", "is_significant"),
    [(1, 1, False), (4, 20, False), (110, 900, False), (300, 900, True)],
)
def test_missing_values_warn_only_if_significantly_more_frequent(missing_count, row_count, is_significant):
    encoding = encode_column(np.where(np.arange(900) % 10, np.arange(900), np.nan))
    with warnings.catch_warnings(record=True, action="always") as caught:
        read_levels(encoding, [None] * missing_count + [1.5] * (row_count - missing_count))
    assert len(caught) == is_significant


@pytest.mark.parametrize("zone", ["America/New_York", "+05:30"])
def test_calendar_features_and_naive_input_use_the_training_time_zone(zone):
    encoding = encode_column(pd.date_range("2023-01-01", periods=N, freq="h", tz=zone))
    naive = pd.to_datetime(["2023-06-06 10:30"])
    for values in naive, naive.tz_localize(zone).tz_convert("Asia/Tokyo"), [naive.tz_localize(zone)[0].isoformat()]:
        assert read_levels(encoding, values) % 86_400 == 10.5 * 3600


def test_one_record_is_one_row(regressor, make_houses):
    table, _ = make_houses(1, 1)
    assert_array_equal(regressor.predict(table.iloc[0].to_dict()), regressor.predict(table))


def test_no_break_space_does_not_split_a_category():
    encoding = encode_column(["New York", "New\u00a0York", "Rome"] * 20)
    assert encoding.columns[0].keys == ["New York", "Rome"]
    assert_array_equal(read_levels(encoding, ["New\u00a0York", "New York", "Rome"]), [0, 0, 1])


@pytest.mark.parametrize("convert", [pd.DataFrame.to_dict, pd.DataFrame.to_records])
def test_nested_dictionary_and_record_array_predict_like_their_frame(regressor, make_houses, convert):
    table = make_houses(20, 1)[0]
    assert_array_equal(regressor.predict(convert(table)), regressor.predict(table))


def test_masked_target_is_missing_and_masked_weight_is_an_error(fit_regressor):
    x, is_masked = COUNT[:, None], COUNT < 5
    with pytest.warns(TableWarning, match="Left out 5 of 60 rows"):
        model = fit_regressor(x, np.ma.array(np.where(is_masked, 1e9, COUNT % 7), mask=is_masked))
    assert_array_equal(np.sort(model.oof_rows_), COUNT[5:])
    with pytest.raises(ValueError, match="sample_weight has a missing value in row 0"):
        fit_regressor(x, COUNT % 7, sample_weight=np.ma.array(np.ones(N), mask=is_masked))
