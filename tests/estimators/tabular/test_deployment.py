import json
import runpy
import threading
from dataclasses import replace
from http.client import HTTPConnection
from pathlib import Path
from wsgiref.simple_server import make_server

import numpy as np
import onnx
import pandas as pd
import pytest
from scipy import sparse

import deltaprop as dp
from deltaprop.cli.app import run
from deltaprop.display import DisplayTable
from deltaprop.estimators.tabular.calendar import CALENDAR_FIELDS
from deltaprop.estimators.tabular.keys import fit_key
from deltaprop.reports.tabular_explanations import explain_rows
from deltaprop.workflows.tables.inputs import predict_labelled_table


def run_onnx(path, table):
    """Convert the columns as docs/deployment.md says."""
    onnx.checker.check_model(path, full_check=True)
    session = pytest.importorskip("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = {}
    for tensor in session.get_inputs():
        column = table[tensor.name]
        if tensor.type == "tensor(string)":
            inputs[tensor.name] = column.astype("string").fillna("").to_numpy(object)
        elif column.dtype.kind == "M":
            inputs[tensor.name] = (column.dt.tz_localize(None) - pd.Timestamp(0)).dt.total_seconds().to_numpy()
        else:
            inputs[tensor.name] = column.to_numpy(float, na_value=np.nan)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, inputs), strict=True))


@pytest.fixture
def export_and_run(tmp_path):
    def export_and_run(model, table):
        dp.export(model, tmp_path / "model.onnx", format="onnx")
        return run_onnx(tmp_path / "model.onnx", table)

    return export_and_run


@pytest.fixture(scope="module")
def new_houses(make_houses):
    table = make_houses(200, 1)[0]
    for row, name in enumerate(["area", "town", "sold", "street"]):
        table.loc[row, name] = None
    table.loc[4:6, "town"] = ["Unseen", "BATH", "cork"]
    table.loc[7, "street"], table.loc[8:9, "area"] = "unseen", [-1e30, 1e300]
    table.loc[10, "sold"] = pd.Timestamp("1950-03-04 17:30")
    return table


def test_onnx_regressor_agrees_on_missing_unseen_and_extreme_values(export_and_run, regressor, new_houses):
    outputs = export_and_run(regressor, new_houses)
    np.testing.assert_allclose(outputs["predictions"], regressor.predict(new_houses), rtol=0, atol=1e-5, strict=True)


def test_export_command_writes_a_classifier_with_one_input_for_each_used_column(classifier, new_houses, tmp_path):
    classifier.save(tmp_path / "model")
    assert run(["export", str(tmp_path / "model"), "--format", "onnx", "--out", str(tmp_path / "model.onnx")]) == 0
    assert [tensor.name for tensor in onnx.load(tmp_path / "model.onnx").graph.input] == list(new_houses)[:6]
    outputs = run_onnx(tmp_path / "model.onnx", new_houses)
    np.testing.assert_allclose(outputs["probabilities"], classifier.predict_proba(new_houses), rtol=0, atol=1e-5)
    assert outputs["label"].tolist() == classifier.predict(new_houses).tolist()


def test_onnx_blends_several_networks(export_and_run, blended_classifier, new_houses):
    actual = export_and_run(blended_classifier, new_houses)["probabilities"]
    np.testing.assert_allclose(actual, blended_classifier.predict_proba(new_houses), rtol=0, atol=1e-5)


def test_onnx_finds_rare_categories_by_their_hashes_and_integer_codes_by_value(export_and_run, fit_regressor, tmp_path):
    rng = np.random.default_rng(0)
    person, shop = rng.integers(300, size=900), rng.integers(60, size=900)
    table = pd.DataFrame({"person": [f"zoë.{number}@example.org" for number in person], "predictions": shop})
    model = fit_regressor(table, np.sin(person) + np.sin(shop**2))
    table.loc[0] = "unseen", 1000
    outputs = export_and_run(model, table)
    np.testing.assert_allclose(outputs["predictions_"], model.predict(table), rtol=0, atol=1e-5)
    rare = table["person"][1:].value_counts().index[-1]
    assert rare.encode() not in (tmp_path / "model.onnx").read_bytes()


@pytest.mark.parametrize(
    ("parameters", "target_count"),
    [({"loss": "gamma"}, 2), ({"loss": "quantile", "quantiles": [0.1, 0.49, 0.51, 0.9]}, 1)],
)
def test_onnx_agrees_under_other_losses(export_and_run, fit_regressor, make_houses, parameters, target_count):
    table, price = make_houses(200, 0)
    model = fit_regressor(table, np.c_[np.exp(price / 5), price**2][:, :target_count], **parameters)
    outputs = export_and_run(model, table)
    np.testing.assert_allclose(outputs["predictions"], model.predict(table), rtol=1e-5, strict=True)
    if "quantiles" in parameters:
        np.testing.assert_allclose(outputs["quantiles"], model.predict_quantiles(table), rtol=1e-5, strict=True)


def test_onnx_reads_categories_with_the_outer_spaces_and_decomposed_accents_of_training(export_and_run, fit_regressor):
    levels = np.array([" State gov", "Private     ", " Zu\u0308rich", "  ", " rare "])
    indices = np.append(np.arange(197) % 4, [4, 4, 4])
    table = pd.DataFrame({"employer": levels[indices]})
    model = fit_regressor(table, indices + np.random.default_rng(0).normal(0, 0.5, 200))
    for rows in table, table[3:4]:
        np.testing.assert_allclose(export_and_run(model, rows)["predictions"], model.predict(rows), rtol=0, atol=1e-5)


def test_onnx_reads_the_missing_value_tokens_of_training(export_and_run, tmp_path):
    x = np.random.default_rng(0).choice([-999, 1, 2, 3], 100)
    table = pd.DataFrame({"x": x, "color": np.resize(["red", "blue", "unknown"], 100), "y": x % 7 + np.arange(100) % 3})
    table.to_csv(tmp_path / "table.csv", index=False)
    options = ["--target", "y", "--task", "regression", "--missing", "-999", "--missing", "unknown", "--preset", "fast"]
    assert run(["train", str(tmp_path / "table.csv"), "--out", str(tmp_path / "model"), *options]) == 0
    model = dp.load(tmp_path / "model")
    np.testing.assert_allclose(export_and_run(model, table)["predictions"], model.predict(table), atol=1e-5)


def test_onnx_and_contributions_include_crosses_calendar_fields_and_embeddings(
    export_and_run, make_houses, monkeypatch
):
    def add_keys(data, *_, **__):
        crosses = [[(1, "value"), (2, "value"), (3, "weekday")], *([(3, field)] for field in CALENDAR_FIELDS)]
        keys = [fit_key(fields, data.values, 1) for fields in crosses]
        encoding = replace(
            data.encoding, keys=(*keys, replace(fit_key([(4, "value")], data.values, 2), is_embedding=True))
        )
        return replace(data, encoding=encoding, x=encoding.build_matrix(data.values, len(data.x)))

    monkeypatch.setattr("deltaprop.estimators.tabular.fitting.adapt_to_table", add_keys)
    table, price = make_houses(400, 0)
    table["sold"] += pd.to_timedelta(np.arange(400) % 3, "h")
    model = dp.TabularRegressor(preset="fast", random_state=0).fit(table, price + table["sold"].dt.hour)
    table.loc[0, "sold"], table.loc[1, "sold"], table.loc[2, "town"] = None, pd.Timestamp("1901-12-25 01:30"), "Unseen"
    expected = model.predict(table)
    np.testing.assert_allclose(export_and_run(model, table)["predictions"], expected, rtol=0, atol=1e-5)
    np.testing.assert_allclose(model.predict_contributions(table).sum(axis=1), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["review", "sparse"])
def test_text_and_sparse_columns_are_explained_but_refused_by_onnx(fit_regressor, tmp_path, name):
    rng = np.random.default_rng(0)
    words, noise = rng.integers(10, size=(200, 4)), rng.normal(0, 0.3, 200)
    X = pd.DataFrame({"x": noise, "review": [" ".join(f"word{n}" for n in row) for row in words]})
    if name == "sparse":
        X = sparse.csr_array(np.c_[noise, (words[..., None] == np.arange(300)).sum(axis=1)])
    y = (words < 3).sum(axis=1) + noise
    model = fit_regressor(X, y)
    contributions = model.predict_contributions(X)
    np.testing.assert_allclose(contributions.sum(axis=1), model.predict(X), atol=1e-4)
    assert np.corrcoef(contributions[:, 1:-1].sum(axis=1), y - noise)[0, 1] > 0.8
    data = predict_labelled_table(model, X, y)
    assert len(list(explain_rows(model, data, np.arange(1), DisplayTable("", ["row"], [[0]])))) == 3
    with pytest.raises(ValueError, match=f"column '{name}'"):
        dp.export(model, tmp_path / "model.onnx", format="onnx")
    assert not list(tmp_path.iterdir())


def test_onnx_model_without_usable_columns_is_a_constant(export_and_run, fit_regressor):
    with pytest.warns(dp.TableWarning, match="No column"):
        model = fit_regressor(np.ones((20, 1)), np.arange(20))
    session_inputs = pd.DataFrame({"rows": np.zeros(3)})
    np.testing.assert_allclose(export_and_run(model, session_inputs)["predictions"], model.predict([[1]] * 3), 1e-6)


@pytest.fixture
def post_request(classifier, tmp_path):
    """Runs the example on a free local port, and returns a function from a body to the status and the response."""
    classifier.save(tmp_path / "model")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "http_service.py"))

    def post_request(body):
        thread = threading.Thread(target=server.handle_request)
        thread.start()
        connection = HTTPConnection("127.0.0.1", server.server_port, timeout=60)
        connection.request("POST", "/", body)
        with connection.getresponse() as response:
            result = response.status, json.load(response)
        thread.join()
        return result

    with make_server("127.0.0.1", 0, example["create_app"](tmp_path / "model")) as server:
        yield post_request


def test_http_service_returns_the_models_predictions(post_request, classifier, new_houses):
    status, result = post_request(new_houses[:8].to_json(orient="records", date_format="iso"))
    assert (status, result["predictions"]) == (200, classifier.predict(new_houses[:8]).tolist())
    np.testing.assert_allclose(result["probabilities"], classifier.predict_proba(new_houses[:8]), atol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"), [("", "POST"), ("{", "Expecting"), ("[1]", "list of objects"), ('[{"area": 1}]', "'town'")]
)
def test_http_service_names_the_cause_of_a_bad_request(post_request, body, message):
    status, result = post_request(body)
    assert status == 400
    assert message in result["error"]


@pytest.mark.filterwarnings("ignore::deltaprop.TableWarning")
def test_version_1_model_is_exported_and_explained(export_and_run):
    directory = Path(__file__).parent / "saved"
    model = dp.load(directory / "regressor-1.safetensors")
    table = pd.DataFrame(json.loads((directory / "regressor-1.json").read_text())["table"])
    table = table.assign(
        **{name: pd.to_datetime(table[name]) for name, usage in model.columns_.items() if usage == "date"}
    )
    expected = model.predict(table)
    np.testing.assert_allclose(export_and_run(model, table)["predictions"], expected, rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(model.predict_contributions(table).sum(axis=-1), expected, rtol=1e-5, atol=1e-4)
