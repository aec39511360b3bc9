"""The metrics that an autoencoder reports, on simulated data for which they are known."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import r2_score

import deltaprop as dp
from deltaprop.cli.app import run

WIDTH, RETAINED_COLUMNS, DEAD_LATENTS = 20, 15, 10


def build_projection():
    """Reconstruct the first 15 of 20 columns exactly, with one active latent each. 10 of 40 latents are dead."""
    axes = np.eye(WIDTH)[:RETAINED_COLUMNS]
    weights = np.vstack([axes, -axes, np.zeros((DEAD_LATENTS, WIDTH))])
    return dp.SparseAutoencoder.from_weights(dp.L1(), weights, np.zeros(len(weights)), weights, np.zeros(WIDTH))


def compute_r2(model, rows):
    return r2_score(rows, model.inverse_transform(model.transform(rows)), multioutput="variance_weighted")


@pytest.mark.parametrize("degrees_of_freedom", [1000, 5, 3], ids=["normal", "t5", "t3"])
def test_metrics_of_a_projection_of_isotropic_rows_equal_their_population_values(degrees_of_freedom):
    """Multivariate t rows are isotropic at every radius, so the projection explains 15/20 with or without outliers."""
    random = np.random.default_rng(1)
    radial_scales = np.sqrt(degrees_of_freedom / random.chisquare(degrees_of_freedom, (60_000, 1)))
    rows = random.normal(size=(60_000, WIDTH)) * radial_scales
    result, norms = build_projection().evaluate(rows), np.linalg.norm(rows, axis=1)
    assert result.explained_variance == pytest.approx(0.75, abs=0.02)
    assert result.explained_variance_without_outliers == pytest.approx(0.75, abs=0.003)
    assert (result.l0, result.dead_fraction) == (pytest.approx(RETAINED_COLUMNS), 0.25)
    assert result.n_outlier_rows == pytest.approx((norms > 4 * np.median(norms)).sum(), rel=0.15)


def test_explained_variance_of_cauchy_rows_is_exact_and_stable_without_outliers():
    random, model = np.random.default_rng(2), build_projection()
    rows = random.normal(size=(30_000, WIDTH)) / random.normal(size=(30_000, 1))
    result = model.evaluate(rows)
    assert result.explained_variance == pytest.approx(compute_r2(model, rows), rel=1e-5)
    assert result.explained_variance_without_outliers == pytest.approx(0.75, abs=0.01)


@pytest.mark.parametrize(("sequences", "positions"), [(225, 8), (400, 5), (40, 300)])
@pytest.mark.parametrize("is_stream", [False, True])
def test_first_tokens_are_counted_and_excluded(sequences, positions, is_stream):
    model, batches = build_projection(), np.random.default_rng(3).normal(size=(sequences, positions, WIDTH))
    batches[:, 0, 2] -= 900
    result = model.evaluate(iter(np.split(batches, 5)) if is_stream else batches)
    assert result.explained_variance > 0.99
    assert result.n_outlier_rows == sequences
    expected = compute_r2(model, batches[:, 1:].reshape(-1, WIDTH))
    assert result.explained_variance_without_outliers == pytest.approx(expected, rel=1e-5)


def test_outliers_are_found_when_most_rows_are_identical():
    rows = np.zeros((1000, WIDTH))
    rows[:300] = np.random.default_rng(4).normal(size=(300, WIDTH))
    rows[:7, 0] = 500
    assert build_projection().evaluate(rows).n_outlier_rows == 7


@pytest.mark.parametrize("dead_after", [100_000, None])
def test_history_reports_dead_latents_with_or_without_the_auxk_loss(dead_after):
    model = build_projection().set_params(dead_after=dead_after, learning_rate=0.0, warm_start=True, max_iter=11)
    model.fit(np.random.default_rng(5).normal(size=(10_000, WIDTH)))
    assert model.history_.dead_fraction[-1] == 0.25


def test_commands_report_the_explained_variance_without_outliers(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    batches = np.random.default_rng(6).normal(size=(50, 12, 9))
    batches[:, 0] += 70
    np.save("x.npy", batches)
    assert run(["autoencode", "x.npy", "--latents", "18", "-k", "2", "--out", "m"]) == 0
    expected = compute_r2(dp.load("m"), batches[:, 1:].reshape(-1, 9))
    sentence = f"Without outlier rows (50 of 600), the explained variance is {expected:.1%}."
    assert sentence in capsys.readouterr().out
    assert run(["evaluate", "m", "x.npy"]) == 0
    assert sentence in capsys.readouterr().out
    assert run(["evaluate", "m", "x.npy", "--json"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["outlier_rows"] == 50
    assert scores["explained_variance_without_outliers"] == pytest.approx(expected, abs=1e-4)
    assert run(["inspect", "m", "x.npy", "--out", "report.html"]) == 0
    assert sentence in Path("report.html").read_text("utf-8")
