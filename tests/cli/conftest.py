from typing import NamedTuple

import numpy as np
import pytest

from deltaprop.cli.app import run


class Shell(NamedTuple):
    """Runs commands in this process, in an empty directory."""

    capture: pytest.CaptureFixture

    def expect_success(self, command):
        """Return the command's standard output."""
        code = run(command.split())
        out, err = self.capture.readouterr()
        assert (code, err) == (0, "")
        return out

    def expect_failure(self, command):
        """Return the command's one-line error message."""
        code = run(command.split())
        (line,) = self.capture.readouterr().err.splitlines()
        assert code != 0
        return line

    def save_arrays(self, **arrays):
        for name, array in arrays.items():
            np.save(f"{name}.npy", array)


@pytest.fixture
def shell(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Shell(capsys)


@pytest.fixture
def clusters(shell):
    """Writes x.npy and y.npy, three well-separated clusters sorted by class, and returns the class indices."""
    y = np.repeat([0, 1, 2], 30)
    shell.save_arrays(x=8 * np.eye(3)[y] + np.random.default_rng(0).normal(size=(90, 3)), y=y)
    return y
