import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.special import softmax
from sklearn import metrics

import deltaprop as dp
from deltaprop.estimators.autoencoder import SparseAutoencoder

X = np.random.default_rng(0).normal(size=(40, 2))
Y = np.arange(40) % 2
EVALUATE = "evaluate m x.npy --labels y.npy"


def save_network(shell, y, **options):
    """Save a network whose z is its input, and its data."""
    net = dp.Network([2, 2], **options)
    net.weights[0] = np.eye(2)
    net.save("m")
    shell.save_arrays(x=X, y=y)


def parse_scores(printed):
    return {name: [float(v.rstrip("%")) for v in values] for name, *values in map(str.split, printed.splitlines())}


@pytest.mark.parametrize(
    ("classes", "labels"),
    [(None, [0, 1]), (["owl", "cat"], ["owl", "cat"]), ([9, 4], [9.0, 4.0]), ([9.0, 4.0], ["9", "4"])],
)
def test_classification_scores_are_scikit_learns(shell, classes, labels):
    save_network(shell, np.array(labels)[Y], classes=classes)
    assert parse_scores(shell.expect_success(EVALUATE)) == {
        "samples": [40],
        "accuracy": pytest.approx([100 * metrics.accuracy_score(Y, X.argmax(axis=1))]),
        "cost": pytest.approx([metrics.log_loss(Y, softmax(X, axis=1))], rel=1e-3),
    }


def test_regression_scores_are_scikit_learns(shell):
    y = X * [1.2, 3] + 0.1
    save_network(shell, y, output="identity")
    assert parse_scores(shell.expect_success(EVALUATE)) == {
        "samples": [40],
        "RMSE": pytest.approx(metrics.root_mean_squared_error(y, X, multioutput="raw_values"), rel=1e-3),
        "R2": pytest.approx(metrics.r2_score(y, X, multioutput="raw_values"), abs=1e-4),
    }


def test_unknown_label_is_named_with_its_row(shell):
    save_network(shell, ["cat"] * 12 + ["eel"] * 28, classes=["owl", "cat"])
    assert "row 12, 'eel'" in shell.expect_failure(EVALUATE)


def test_wrong_number_of_targets_is_rejected(shell):
    save_network(shell, X[:, 0], output="identity")
    assert "the model has 2" in shell.expect_failure(EVALUATE)


def test_json_has_full_precision(shell):
    save_network(shell, Y)
    assert json.loads(shell.expect_success(f"{EVALUATE} --json")) == {
        "rows": 40,
        "accuracy": pytest.approx(metrics.accuracy_score(Y, X.argmax(axis=1))),
        "cost": pytest.approx(metrics.log_loss(Y, softmax(X, axis=1))),
    }


@pytest.mark.parametrize(
    ("options", "cause"), [("", "--labels"), ("--labels y.npy --sheet a", "--sheet does not apply")]
)
def test_network_takes_labels_and_no_option_of_a_table(shell, options, cause):
    save_network(shell, Y)
    assert cause in shell.expect_failure(f"evaluate m x.npy {options}")


def test_autoencoder_is_scored_on_its_inputs_and_predicts_nothing(shell):
    model = SparseAutoencoder(n_latents=64, max_iter=2, random_state=0).fit(X)
    model.save("m")
    shell.save_arrays(x=X)
    error = metrics.mean_squared_error(X, model.inverse_transform(model.transform(X)))
    assert json.loads(shell.expect_success("evaluate m x.npy --json"))["mse"] == pytest.approx(error, rel=1e-3)
    assert "explained_variance" in shell.expect_success("evaluate m x.npy")
    assert "--labels does not apply" in shell.expect_failure(EVALUATE)
    assert "is an autoencoder" in shell.expect_failure("predict m x.npy")


def test_exported_autoencoder_is_scored_on_the_rows_that_the_options_keep(shell):
    identity = SparseAutoencoder.from_weights(dp.TopK(2), np.eye(2), [0, 0], np.eye(2), [0, 0])
    dp.export(identity, "directory", format="saelens")
    x = np.array([[[-9, -9], [1, 2], [3, -4], [-9, -9]]], np.float32)
    Path("shards").mkdir()
    for name, rows in ("a", x), ("other", -x):
        save_file({"x": rows, "unused": -rows, "keep": np.array([[1, 1, 1, 0]])}, f"shards/{name}.safetensors")
    scores = json.loads(
        shell.expect_success("evaluate directory shards --pattern a* --key x --mask keep --skip 1 --json")
    )
    assert (scores["rows"], scores["mse"], scores["l0"]) == (2, 4**2 / 4, 1.5)

    shell.save_arrays(wide=np.eye(3))
    assert "wide.npy has rows of width 3, but the model takes 2" in shell.expect_failure("evaluate directory wide.npy")
    assert "must hold either sae_weights.safetensors" in shell.expect_failure("evaluate shards wide.npy")
    assert "is an autoencoder" in shell.expect_failure("predict directory wide.npy")
    dp.Network([3, 2]).save("m")
    assert "--skip does not apply: m is a network" in shell.expect_failure("evaluate m wide.npy --skip 0")


def test_gaussian_network_is_scored_by_its_means_on_the_observed_targets(shell):
    net, y = dp.Network([2, 4], output="identity", cost=dp.MaskedCost(dp.GaussianNLL())), X * [1.2, 3] + 0.1
    net.weights[0] = np.eye(4, 2)
    net.save("m")
    y[::2, 1] = np.nan
    shell.save_arrays(x=X, y=y)
    columns = (y[:, 0], X[:, 0]), (y[1::2, 1], X[1::2, 1])
    assert parse_scores(shell.expect_success(EVALUATE)) == {
        "samples": [40],
        "RMSE": pytest.approx([metrics.root_mean_squared_error(*column) for column in columns], rel=1e-3),
        "R2": pytest.approx([metrics.r2_score(*column) for column in columns], abs=1e-4),
    }
