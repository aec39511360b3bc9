import runpy
import sys

import pytest
from matplotlib.image import imread


@pytest.fixture
def run_example(monkeypatch, capsys, pytestconfig):
    """A function that runs an example, and returns the number at the end of each line that it prints."""

    def run_and_parse(script, *arguments):
        monkeypatch.setattr(sys, "argv", [script, *map(str, arguments)])
        runpy.run_path(str(pytestconfig.rootpath / "examples" / script), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()
        return [float(line.rpartition(": ")[2]) for line in lines if line.startswith(("Accuracy", "PSNR"))]

    return run_and_parse


def test_residual_mlp_has_the_trained_accuracy_in_pytorch(run_example):
    pytest.importorskip("torch")
    untrained, trained, exported = run_example("pytorch_residual.py", "--epochs", 3)
    assert untrained < 0.3
    assert exported == trained > 0.9


def test_siren_fits_the_image_better_than_its_mean_color(run_example, tmp_path):
    baseline, fitted = run_example("siren.py", "--stride", 8, "--epochs", 40, "--plot", tmp_path / "siren.png")
    assert fitted > baseline + 10
    assert imread(tmp_path / "siren.png").shape[:2] == (54, 160)
