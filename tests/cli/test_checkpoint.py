import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import deltaprop as dp

FILES = "train x.npy --labels y.npy --out m.safetensors"
TRAIN = f"{FILES} --hidden 16 --epochs 200 --learning-rate 0.01 --validation 0.2 --seed 0"
CHECKPOINT = Path("m.checkpoint.safetensors")


@pytest.fixture
def run_interrupted(shell, clusters, monkeypatch):
    """Runs TRAIN with a Ctrl-C after 100 epochs of the final fit. Only the weight decay search passes `progress`."""
    fit = dp.Network.fit

    def interrupted_fit(net, *data, epochs, **options):
        if "progress" in options:
            return fit(net, *data, epochs=epochs, **options)
        fit(net, *data, epochs=100, **options)
        raise KeyboardInterrupt

    def run_interrupted():
        with monkeypatch.context() as patch:
            patch.setattr(dp.Network, "fit", interrupted_fit)
            return shell.expect_failure(TRAIN)

    return run_interrupted


@pytest.mark.parametrize("targets", [[0, 1, 2], [1000.5, 2000.5, 4000.5]], ids=["classes", "real"])
@pytest.mark.parametrize("command", [FILES, TRAIN], ids=["bare", "options repeated"])
def test_resumed_run_equals_uninterrupted_run(shell, clusters, run_interrupted, targets, command):
    shell.save_arrays(y=np.array(targets)[clusters])
    shell.expect_success(f"{TRAIN} --out uninterrupted")
    assert "after 100 of 200 epochs" in run_interrupted()
    shell.expect_success(f"{command} --resume")
    assert Path("m.safetensors").read_bytes() == Path("uninterrupted").read_bytes()
    assert not CHECKPOINT.exists()


def test_checkpoint_predicts_in_the_labels_units(shell, clusters, run_interrupted):
    shell.save_arrays(y=1000.5 + 100 * clusters)
    run_interrupted()
    np.testing.assert_allclose(dp.load(CHECKPOINT).predict(np.load("x.npy"))[:, 0], np.load("y.npy"), atol=50)


def test_resume_takes_a_new_number_of_epochs(shell, run_interrupted):
    run_interrupted()
    shell.expect_success(f"{FILES} --resume --epochs 120")
    assert len(dp.load("m.safetensors").history.cost) == 120


@pytest.mark.parametrize("option", ["--hidden 8", "--activation tanh", "--task regression", "--seed 1"])
def test_resume_rejects_another_network(shell, run_interrupted, option):
    run_interrupted()
    assert f"another {option.split()[0]}" in shell.expect_failure(f"{FILES} --resume {option}")
    assert CHECKPOINT.exists()


@pytest.mark.parametrize("name", ["x", "y"])
def test_resume_rejects_other_data(shell, run_interrupted, name):
    run_interrupted()
    shell.save_arrays(**{name: np.load(f"{name}.npy")[::-1]})
    assert "other data" in shell.expect_failure(f"{FILES} --resume")


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_signal_leaves_a_checkpoint_and_the_old_model(clusters, stop_signal):
    Path("m.safetensors").write_text("old")
    with subprocess.Popen(
        [sys.executable, "-m", "deltaprop", *TRAIN.split(), "--epochs", "100000000"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # noqa: PLW1509 (A background job ignores it.)
    ) as process:
        try:
            assert process.stdout.readline().startswith("Task")
            process.send_signal(stop_signal)
            _, error = process.communicate(timeout=120)
        finally:
            process.kill()
    assert process.returncode == 130
    (line,) = error.splitlines()
    assert "--resume" in line
    assert dp.load(CHECKPOINT).sizes == (3, 16, 3)
    assert Path("m.safetensors").read_text() == "old"
