import csv
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import deltaprop as dp

X = np.array([[2, 0], [0, 0.1], [-1, 3]])


@pytest.fixture
def save_model(shell):
    """Saves X, and a network whose z is its input."""

    def save_model(output_size=2, **options):
        net = dp.Network([2, output_size], **options)
        net.weights[0] = np.eye(output_size, 2)
        net.save("m")
        shell.save_arrays(x=X)

    return save_model


@pytest.mark.parametrize(
    ("options", "lines"),
    [
        ({}, ["0", "1", "1"]),
        ({"classes": ["a, b", "c"]}, ['"a, b"', "c", "c"]),
        ({"classes": ["=A1", "-1"]}, ["'=A1", "-1", "-1"]),
        ({"classes": [False, True]}, ["False", "True", "True"]),
        ({"classes": [10**20, 1]}, ["100000000000000000000", "1", "1"]),
        ({"output_size": 1, "output": "sigmoid", "classes": ["no", "yes"]}, ["yes", "no", "no"]),
        ({"output": "identity"}, ["2.0,0.0", "0.0,0.1", "-1.0,3.0"]),
    ],
)
def test_one_line_is_printed_for_each_sample(shell, save_model, options, lines):
    save_model(**options)
    assert shell.expect_success("predict m x.npy").splitlines() == lines


def test_probabilities_have_the_classes_as_header(shell, save_model):
    save_model(classes=["猫", "dog"])
    assert shell.expect_success("predict m x.npy --probabilities --out p.csv") == ""
    header, *rows = csv.reader(Path("p.csv").read_text("utf-8").splitlines())
    assert header == ["猫", "dog"]
    np.testing.assert_allclose(np.array(rows, float), softmax(X, axis=1), rtol=1e-5)


def test_npy_output_contains_the_labels(shell, save_model):
    save_model(classes=[-5, 70])
    shell.expect_success("predict m x.npy --out p.npy")
    assert np.load("p.npy").tolist() == [-5, 70, 70]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("m wide.npy", "wide.npy has shape (3, 3), but the model takes 2"),
        ("m x.npy --probabilities", "has no classes"),
        ("m x.npy --out m", "overwrite the input"),
        ("x.npy m", "x.npy is not a deltaprop model"),
        ("half x.npy", "half is truncated"),
    ],
)
def test_failure_is_one_line(shell, save_model, arguments, cause):
    save_model(output="identity")
    shell.save_arrays(wide=np.eye(3))
    Path("half").write_bytes(Path("m").read_bytes()[:300])
    assert cause in shell.expect_failure(f"predict {arguments}")
