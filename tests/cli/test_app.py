import os
import subprocess
import sys

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.cli.app import run


def run_interpreter(*arguments, **environment):
    return subprocess.run([sys.executable, *arguments], capture_output=True, env=os.environ | environment, check=True)


def test_help_imports_no_numerical_library():
    imports = run_interpreter("-X", "importtime", "-m", "deltaprop", "--help").stderr.decode().split()
    assert "typer" in imports
    assert not {"numpy", "polars", "llvmlite", "sklearn", "matplotlib"} & set(imports)


def test_no_arguments_lists_the_commands(shell):
    assert {"demo", "train", "predict", "evaluate", "inspect"} <= set(shell.expect_success("").split())


@pytest.mark.parametrize("command", ["demo", "train", "predict", "evaluate", "inspect", "autoencode", "export"])
def test_help_is_ascii(shell, command):
    assert shell.expect_success(f"{command} --help").isascii()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("trian", "trian"),
        ("train x.npy --out m", "--labels"),
        ("train x.npy --labels y.npy --out m --epochs many", "--epochs"),
        ("train x.npy --labels y.npy --out m --task guess", "--task"),
        ("predict missing.safetensors x.npy", "missing.safetensors: No such file"),
    ],
)
def test_usage_error_is_one_line(shell, command, cause):
    assert cause in shell.expect_failure(command)


@pytest.mark.parametrize(
    ("command", "code"),
    [
        ("train x.npy --labels y.npy --out m --momentum 0.9", 2),
        ("train x.csv --target y --out m --quantiles low", 2),
        ("autoencode x.npy --out m --sparsity l1 -k 2", 2),
        ("autoencode x.npy --out m --sparsity l2", 2),
        ("train x.npy --labels y.npy --out m --optimizer lion", 2),
        ("train x.npy --labels missing.npy --out m", 1),
    ],
)
def test_exit_code_distinguishes_usage_errors_from_invalid_data(clusters, command, code):
    assert run(command.split()) == code


def test_interrupt_outside_training_is_one_line(shell, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("deltaprop.workflows.models.load", interrupt)
    assert shell.expect_failure("predict m x.npy") == "deltaprop: Stopped."


def test_class_that_the_terminal_cannot_show_is_escaped(shell):
    net = dp.Network([2, 2], classes=["été", "猫"])
    net.weights[0] = np.eye(2)
    net.save("modèle 1")
    shell.save_arrays(x=np.eye(2))
    printed = run_interpreter("-m", "deltaprop", "predict", "modèle 1", "x.npy", PYTHONIOENCODING="cp1252").stdout
    assert printed.decode("cp1252").split() == ["été", r"\u732b"]
