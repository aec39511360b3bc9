import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn import metrics

import deltaprop as dp
from tests.cli.pages import parse_rows, read_sections

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = np.random.default_rng(0).normal(size=(80, 3))
FRAME = pd.DataFrame(X, columns=["a", "b", "c"])
Y = X[:, 0] + np.random.default_rng(1).normal(size=80)
LABELS = pd.Series(np.where(Y > 0, "yes", "no"))
SAVED = Path(__file__).parents[1] / "serialization" / "saved" / "version-1"


@pytest.fixture
def write_sections(tmp_path):
    def write_sections(model, *data):
        dp.write_report(model, tmp_path / "report.html", *data)
        return read_sections(tmp_path / "report.html")

    return write_sections


@pytest.mark.parametrize("x", [X.tolist(), sparse.coo_array(X), X.reshape(80, 1, 3)], ids=["list", "sparse", "3-D"])
def test_network_takes_class_indices_even_if_its_classes_are_numbers(write_sections, x):
    net, y = dp.Network([3, 2], classes=[1, 0], seed=0), (Y > 0).astype(int)
    expected = metrics.accuracy_score(y, net.predict(X).argmax(axis=1))
    assert parse_rows(write_sections(net, x, y)["Predictions"])[0][:2] == ["80", f"{expected:.2%}"]


@pytest.mark.parametrize("y", [LABELS, (Y > 0) * 7, np.digitize(Y, [-1, 1]), Y > 0], ids=["text", "7", "3", "bool"])
@pytest.mark.parametrize("x", [FRAME, sparse.csr_matrix(X)], ids=["frame", "sparse"])
def test_mlp_classifier_takes_its_labels(write_sections, x, y):
    model = dp.MLPClassifier((4,), max_iter=3, random_state=0).fit(x, y)
    assert f"Misclassified: {np.sum(model.predict(x) != y)} of 80." in write_sections(model, x, y)["Predictions"]


def test_multilabel_mlp_lists_its_target_rows(write_sections):
    model = dp.MLPClassifier((4,), max_iter=3, random_state=0).fit(X, X > 0)
    row, true, *_ = parse_rows(write_sections(model, X, X > 0)["Worst-predicted samples"])[0]
    assert true == ", ".join(str(int(value > 0)) for value in X[int(row)])


def test_mlp_regressor_shows_its_score(write_sections):
    model = dp.MLPRegressor(hidden_layer_sizes=(4,), max_iter=3, random_state=0).fit(FRAME, Y)
    expected = metrics.r2_score(Y, model.predict(FRAME))
    assert parse_rows(write_sections(model, FRAME, Y)["Predictions"])[0][2] == f"{expected:.4f}"
    with pytest.raises(ValueError, match="feature names"):
        write_sections(model, FRAME[["c", "b", "a"]], Y)


@pytest.mark.parametrize("x", [X, FRAME], ids=["array", "frame"])
def test_autoencoder_lists_the_rows_with_the_largest_latents(write_sections, x):
    model = dp.SparseAutoencoder(6, dp.TopK(2), max_iter=2, random_state=0).fit(x)
    latent, _, top_cell, *_ = parse_rows(write_sections(model, x)["Top activations"])[0]
    assert top_cell.endswith(f"[{model.transform(x).toarray()[:, int(latent)].argmax()}, 0]")
    with pytest.raises(ValueError, match="cannot be an iterator"):
        write_sections(model, iter([X]))
    with pytest.raises(ValueError, match="y must be None"):
        write_sections(model, x, Y)


def test_tabular_regressor_skips_rows_without_a_target(write_sections):
    model, y = dp.TabularRegressor(preset="fast", random_state=0).fit(FRAME, Y), np.r_[np.nan, 99, Y[2:]]
    sections = write_sections(model, FRAME, y)
    expected = metrics.mean_absolute_error(y[1:], model.predict(FRAME)[1:])
    assert ["target", "MAE", f"{expected:.4g}"] in [row[:3] for row in parse_rows(sections["Scores"])]
    assert parse_rows(sections["Worst-predicted rows"])[0][:2] == ["1", "99"]
    for data, message in ((FRAME,), "X needs y"), ((FRAME, X), "y has 3 targets"), ((FRAME, Y[1:]), "79 values"):
        with pytest.raises(ValueError, match=message):
            write_sections(model, *data)


@pytest.mark.parametrize("version", [1, 2])
def test_out_of_fold_accuracy_agrees_with_the_error_count(write_sections, version):
    if version == 1:
        model = dp.load(SAVED / "command-classifier.safetensors")
    else:
        model = dp.TabularClassifier(cv=2, random_state=0).fit(FRAME, LABELS)
    sections = write_sections(model)
    error_count, total = map(int, re.search(r"Misclassified: (\d+) of (\d+)", sections["Errors"]).groups())
    assert parse_rows(sections["Scores"])[0][:2] == ["accuracy", f"{1 - error_count / total:.4g}"]
    assert ("estimated" in sections["Scores"]) == (version == 1)
    rows = [row[0] for row in parse_rows(sections["Worst-predicted rows"])]
    assert len(set(rows)) == len(rows) == 16


def test_stored_sample_has_scores_of_its_own_that_agree_with_the_error_count(write_sections, tmp_path, monkeypatch):
    monkeypatch.setattr("deltaprop.estimators.tabular.findings.MAX_STORED_ROWS", 50)
    model = dp.TabularClassifier(preset="fast", random_state=0).fit(FRAME, LABELS)
    model.save(tmp_path / "model")
    sections = write_sections(dp.load(tmp_path / "model"))
    assert "stored sample of 50 of the 80 out-of-fold predictions" in sections["Errors"]
    error_count = int(re.search(r"Misclassified: (\d+) of 50", sections["Errors"])[1])
    assert parse_rows(sections["Scores"])[0][:3] == [
        "accuracy",
        f"{1 - error_count / 50:.4g}",
        f"{model.oof_score_:.4g}",
    ]


def test_validation_rows_are_not_called_out_of_fold_and_calibration_is_of_the_rare_class(write_sections, monkeypatch):
    y, axes, draw = np.where(Y > 1, "fraud", "normal"), [], dp.plots.calibration
    monkeypatch.setattr(dp.plots, "calibration", lambda *args, **kwargs: axes.append(draw(*args, **kwargs)))
    model = dp.TabularClassifier(preset="fast", random_state=0).fit(FRAME[:50], y[:50], X_val=FRAME[50:], y_val=y[50:])
    sections = write_sections(model)
    assert not any(re.search("out.of.fold|training rows", text) for text in sections.values())
    assert "On 30 validation rows" in sections["Errors"]
    assert "among the validation rows" in sections["Worst-predicted rows"]
    assert axes[0].get_xlabel() == "probability of class fraud"


@pytest.mark.filterwarnings("error::deltaprop.TableWarning")
def test_worst_rows_do_not_warn_of_their_own_rate_of_missing_values(write_sections):
    x, noise = np.random.default_rng(0).normal(size=(2, 400))
    table, y = pd.DataFrame({"x": np.where(np.arange(400) % 10, x, np.nan)}), x + 0.2 * noise
    model = dp.TabularRegressor(preset="fast", random_state=0).fit(table, y)
    assert write_sections(model, table, y)["Worst-predicted rows"].count("x = (missing)") > 10


def test_effect_of_a_date_is_the_mean_prediction_over_its_week(write_sections, monkeypatch):
    rng, calls = np.random.default_rng(0), []
    dates = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(364, size=400), "D")
    table = pd.DataFrame({"date": dates, "size": rng.lognormal(size=400)})
    model = dp.TabularRegressor(preset="fast", random_state=0).fit(table, table["size"] * (dates.day_of_week > 4))
    monkeypatch.setattr("deltaprop.reports.tabular_explanations.draw_effect", lambda *args, ax: calls.append(args))
    write_sections(model)
    _, points, curves, _ = next(call for call in calls if call[0] == "date")
    week, sizes = points[9] + np.arange(-3, 4).astype("m8[D]"), model.state()[1]["background"][1]
    expected = model.predict({"date": week.repeat(len(sizes)), "size": np.tile(sizes, 7)}).mean()
    assert curves[9, 0] == pytest.approx(expected, abs=1e-5)


def test_weighted_accuracy_is_distinguished_from_the_counts(write_sections):
    model = dp.TabularClassifier(preset="fast", random_state=0).fit(FRAME, LABELS, sample_weight=np.arange(1, 81))
    is_correct = model.classes_[model.oof_predictions_.argmax(axis=1)] == model.oof_targets_
    text = write_sections(model)["Errors"]
    assert f"accuracy is {model.oof_score_:.4g} with the sample weights" in text
    assert f"give {is_correct.mean():.4g}." in text


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (dp.MLPClassifier(), (), "this MLPClassifier is not"),
        (dp.TabularRegressor(), (), "this TabularRegressor is not"),
        (dp.SparseAutoencoder(), (), "this SparseAutoencoder is not"),
        ("model.safetensors", (), "this str is not"),
        (dp.Network([3, 2]), (None, Y), "y needs X"),
        (dp.Network([4, 2]), (X,), r"takes \(rows, 4\)"),
        (dp.Network([3, 2]), (X, [0, 1]), "y has shape"),
    ],
)
def test_invalid_arguments_write_nothing(write_sections, tmp_path, model, data, message):
    with pytest.raises(ValueError, match=message):
        write_sections(model, *data)
    assert not list(tmp_path.iterdir())


def test_network_with_missing_targets_is_scored_on_the_observed_ones(write_sections):
    net, y = dp.Network([3, 1], output="identity", cost=dp.MaskedCost("quadratic"), device="numpy"), Y.copy()
    y[::2] = np.nan
    expected = metrics.root_mean_squared_error(Y[1::2], net.predict(X[1::2]))
    assert parse_rows(write_sections(net, X, y)["Predictions"])[0][:2] == ["80", f"{expected:.4g}"]


def test_layered_network_without_data_lists_its_layers(write_sections):
    layers = [dp.layers.Embedding([5], 2), dp.layers.LayerNorm(), dp.layers.Dense(2)]
    sections = write_sections(dp.Network.from_layers(layers, 64, seed=0, device="numpy"))  # 64 suggests an image.
    assert "LayerNorm()" in sections["Architecture"]
    assert "passed" in sections["Gradient check"]
