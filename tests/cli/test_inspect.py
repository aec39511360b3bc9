import re
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.special import log_softmax

import deltaprop as dp
from tests.cli.pages import parse_rows, run_inspect

X = np.random.default_rng(0).normal(size=(40, 2))
Y = np.arange(40) % 2
NO_DATA, UNLABELLED, LABELLED = "", "x.npy", "x.npy --labels y.npy"


def save_network(shell, y=Y, **options):
    """Save an untrained network whose z is its input, and its data."""
    net = dp.Network([2, 2], **options)
    net.weights[0] = np.eye(2)
    net.save("m")
    shell.save_arrays(x=X, y=y)


@pytest.mark.parametrize(
    ("files", "last"),
    [(NO_DATA, "Predictions"), (UNLABELLED, "Least certain samples"), (LABELLED, "Worst-predicted samples")],
)
def test_trained_model_shows_its_curves_check_and_layers(shell, clusters, files, last):
    shell.expect_success("train x.npy --labels y.npy --out m --hidden 8 --epochs 5 --validation 0.2 --seed 0")
    sections = run_inspect(shell, files)
    assert parse_rows(sections["Architecture"]) == [["0", "3", "8", "relu", "32"], ["1", "8", "3", "softmax", "27"]]
    assert "validation accuracy at each epoch" in sections["Training"]
    assert "Gradient check passed" in sections["Gradient check"]
    assert "error at each epoch" in sections["Layer diagnosis"]
    assert len(parse_rows(sections["Layer diagnosis"])) == 2
    assert [*sections][-1] == last


def test_untrained_model_without_data_says_what_is_missing(shell):
    save_network(shell)
    sections = run_inspect(shell, NO_DATA)
    assert "no training history" in sections["Training"]
    assert "random inputs, with synthetic targets" in sections["Gradient check"]
    assert "record_layers=True" in sections["Layer diagnosis"]


@pytest.mark.parametrize("y", [Y, np.eye(2)[Y]], ids=["numbers", "one-hot"])
def test_worst_samples_have_the_highest_cross_entropy(shell, y):
    save_network(shell, y)
    sections, costs = run_inspect(shell, LABELLED), -log_softmax(X, axis=1)[range(40), Y]
    worst = parse_rows(sections["Worst-predicted samples"])
    assert [int(row[0]) for row in worst] == np.argsort(-costs)[:16].tolist()
    assert [float(row[3]) for row in worst] == pytest.approx(np.sort(costs)[::-1][:16], rel=1e-3)
    assert ["0", "1", str(np.sum((Y == 0) & (X[:, 1] > X[:, 0])))] in parse_rows(sections["Predictions"])


def test_least_certain_samples_are_nearest_the_boundary(shell):
    save_network(shell)
    indices = [int(row[0]) for row in parse_rows(run_inspect(shell, UNLABELLED)["Least certain samples"])]
    assert indices == np.argsort(abs(X[:, 0] - X[:, 1]))[:16].tolist()


def test_worst_regression_sample_shows_its_target(shell):
    y = X.copy()
    y[17] = [250, -3]
    save_network(shell, y, output="identity")
    assert parse_rows(run_inspect(shell, LABELLED)["Worst-predicted samples"])[0][:2] == ["17", "250, -3"]
    assert float(parse_rows(run_inspect(shell, UNLABELLED)["Predictions"])[1][3]) == pytest.approx(
        X[:, 1].max(), rel=1e-3
    )


@pytest.mark.parametrize("files", [NO_DATA, UNLABELLED, LABELLED])
def test_large_targets_cause_no_finding(shell, files):
    shell.save_arrays(x=X, y=3e6 + 1e6 * X[:, 0])
    shell.expect_success("train x.npy --labels y.npy --out m --hidden 8 --epochs 5 --seed 0")
    sections = run_inspect(shell, files)
    assert "Gradient check passed" in sections["Gradient check"]
    assert "No vanishing or exploding" in sections["Layer diagnosis"]


@pytest.mark.parametrize("unit", [1e-6, 1e6])
def test_measured_regression_is_diagnosed_in_its_own_units(shell, unit):
    net = dp.Network([2, 8, 1], output="identity", seed=0)
    net.weights[1] = net.weights[1] * unit
    net.save("m")
    shell.save_arrays(x=X, y=unit * X[:, 0])
    assert "No vanishing or exploding" in run_inspect(shell, LABELLED)["Layer diagnosis"]


def test_perfect_fit_passes_the_gradient_check(shell):
    save_network(shell)
    shell.save_arrays(x=20 * np.eye(2)[Y])
    assert "Gradient check passed" in run_inspect(shell, LABELLED)["Gradient check"]


def test_confident_outputs_are_reported_as_saturated_only_if_labels_show_them_wrong(shell):
    save_network(shell, output="sigmoid", cost="quadratic")
    shell.save_arrays(x=20 * np.eye(2)[1 - Y] - 10)
    assert "a saturated, wrong output" in run_inspect(shell, LABELLED)["Layer diagnosis"]
    assert "a saturated, wrong output" not in run_inspect(shell, UNLABELLED)["Layer diagnosis"]


def test_single_sigmoid_output_has_two_classes(shell):
    net = dp.Network([2, 1], output="sigmoid", classes=["no", "yes"])
    net.weights[0] = [[1, 0]]
    net.save("m")
    shell.save_arrays(x=[[-1, 0], [2, 0], [3, 0]], y=["no", "no", "yes"])
    assert parse_rows(run_inspect(shell, LABELLED)["Worst-predicted samples"])[0][:3] == [
        "1",
        "no (0.12)",
        "yes (0.88)",
    ]


@pytest.mark.parametrize("files", [UNLABELLED, LABELLED])
def test_dead_layer_is_named(shell, files):
    net = dp.Network([2, 4, 4, 2], seed=0)
    net.biases[1] = np.full(4, -100)
    net.save("m")
    shell.save_arrays(x=X, y=Y)
    assert "Layer 1 is dead" in run_inspect(shell, files)["Layer diagnosis"]


@pytest.mark.parametrize(
    ("shape", "drawn"), [((5, 7), "5 × 7"), ((1, 5, 7), "5 × 7"), ((4, 6, 3), "4 × 6"), ((64,), "8 × 8"), ((16,), None)]
)
def test_images_are_drawn_in_their_own_shape_and_a_table_is_not(shell, shape, drawn):
    dp.Network([np.prod(shape), 2], seed=0).save("m")
    shell.save_arrays(x=np.random.default_rng(0).integers(-99, 99, size=(3, *shape)), y=[0, 1, 1])
    sections = run_inspect(shell, f"{LABELLED} --device numpy")
    assert re.findall(r"\d+ × \d+", sections["Weights"]) == ([drawn] if drawn else [])
    assert sections["Worst-predicted samples"].count("<figure>") == (3 if drawn else 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs bytes as file names")
def test_file_name_that_is_not_unicode_is_shown(shell):
    save_network(shell)
    Path("x.npy").rename("caf\udce9.npy")
    run_inspect(shell, "caf\udce9.npy")
    assert r"caf\udce9.npy" in Path("r.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--labels y.npy --out r.html", "--labels does not apply: no DATA"),
        ("x.npy --skip 1 --out r.html", "--skip does not apply: m is a network"),
        ("x.npy x.npy --out r.html", "DATA is one file"),
        ("y.npy --out r.html", "the model takes 2 values"),
        ("x.npy --labels y.npy --out r.html", "row 1"),
        ("x.npy --out m", "would overwrite"),
    ],
)
def test_failure_is_one_line_and_leaves_the_old_page(shell, arguments, cause):
    save_network(shell, 5 * Y)
    Path("r.html").write_text("old")
    assert cause in shell.expect_failure(f"inspect m {arguments}")
    assert Path("r.html").read_text() == "old"
