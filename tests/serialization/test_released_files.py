"""Files and pickles that a release wrote must open in every later version. Add to `saved`, and never rewrite it."""

import gzip
import json
import pickle
import shutil
import subprocess
import sys
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import deltaprop as dp
from tests.serialization.observations import INPUTS, observe_model, to_json_value

SAVED = Path(__file__).parent / "saved" / "version-1"
EXPECTED = json.loads(gzip.decompress((SAVED / "expected.json.gz").read_bytes()))
MODEL_FILES = [name for name in EXPECTED if name != "objects.pkl"]


def assert_contains(actual, expected, path=""):
    """A later version may add dictionary keys, and another processor may round differently."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key}"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_contains(*pair, f"{path}[{index}]")
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, rel=1e-4, abs=1e-5, nan_ok=True), path
    else:
        assert actual == expected, path


def open_model(name):
    return pickle.loads((SAVED / name).read_bytes()) if name.endswith(".pickle") else dp.load(SAVED / name)


def run_command(*arguments):
    command = [sys.executable, "-m", "deltaprop", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True).stdout


@pytest.fixture(autouse=True)
def _run_in_temporary_directory(tmp_path, monkeypatch):
    """The pickled callbacks write checkpoints to a relative path."""
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", MODEL_FILES)
def test_released_model_predicts_and_resumes_as_it_did(name):
    assert_contains(observe_model(open_model(name)), EXPECTED[name])


@pytest.mark.parametrize("name", MODEL_FILES)
def test_released_model_is_unchanged_by_storing_it_in_the_current_format(name):
    model = open_model(name)
    if name.endswith(".pickle"):
        model = pickle.loads(pickle.dumps(model))
    else:
        model.save("model.safetensors")
        model = dp.load("model.safetensors")
    assert_contains(observe_model(model), EXPECTED[name])


@pytest.mark.parametrize("name", EXPECTED["objects.pkl"])
def test_released_formula_callback_or_result_keeps_its_attributes(name):
    stored, expected = pickle.loads((SAVED / "objects.pkl").read_bytes())[name], EXPECTED["objects.pkl"][name]
    assert_contains({key: to_json_value(getattr(stored, key)) for key in expected}, expected)
    assert repr(stored)


@pytest.mark.parametrize(("task", "option"), [("regressor", "--interval=0.8"), ("classifier", "--probabilities")])
def test_released_command_line_model_reads_a_local_format_as_it_did(task, option):
    output = run_command("predict", SAVED / f"command-{task}.safetensors", SAVED / "rows.csv", option)
    expected = pd.read_csv(SAVED / f"command-{task}.csv")
    pd.testing.assert_frame_equal(pd.read_csv(StringIO(output)), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("command", "options"), [("train", ["--labels", SAVED / "y.npy"]), ("autoencode", [])])
def test_released_checkpoint_resumes_to_the_same_model(command, options):
    shutil.copy(SAVED / f"{command}.checkpoint.safetensors", "model.checkpoint.safetensors")
    run_command(command, SAVED / "x.npy", *options, "--out", "model.safetensors", "--resume")
    actual, expected = (
        model.predict(INPUTS) if command == "train" else model.components_
        for model in (dp.load("model.safetensors"), dp.load(SAVED / f"{command}-resumed.safetensors"))
    )
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4)
