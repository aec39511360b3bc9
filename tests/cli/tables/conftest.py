from datetime import date, timedelta

import numpy as np
import polars as pl
import pytest

from deltaprop.cli.app import run

ROW_COUNT = 150


@pytest.fixture(scope="session")
def homes():
    """`price` follows from the size, the town and the tax. `sale` follows from the tax."""
    rng = np.random.default_rng(0)
    size, tax = rng.uniform(500, 3000, ROW_COUNT).round(2), rng.uniform(0, 0.3, ROW_COUNT).round(2)
    town = rng.choice(["Zürich", "Köln", "Bern"], ROW_COUNT)
    price = size + 1500 * (town == "Zürich") - 3000 * tax + rng.normal(0, 150, ROW_COUNT)
    return pl.DataFrame(
        {
            "id": [f"{row:05}" for row in range(ROW_COUNT)],
            "size": [None if row % 30 == 7 else value for row, value in enumerate(size.tolist())],
            "town": town,
            "tax": tax,
            "listed": [date(2023, 1, 1) + timedelta(days) for days in rng.integers(0, 700, ROW_COUNT).tolist()],
            "price": price.round(1),
            "sale": np.where(tax + rng.normal(0, 0.04, ROW_COUNT) > 0.15, "slow", "quick"),
        }
    )


@pytest.fixture(scope="session")
def trained(homes, tmp_path_factory):
    """A directory with homes.csv, and a model of each target under its name."""
    directory = tmp_path_factory.mktemp("trained")
    homes.write_csv(directory / "homes.csv")
    for target, other in ("price", "sale"), ("sale", "price"):
        options = ["--target", target, "--ignore", other, "--preset", "fast", "--seed", "0"]
        assert run(["train", str(directory / "homes.csv"), "--out", str(directory / target), *options]) == 0
    return directory


@pytest.fixture
def models(trained, shell, tmp_path):
    """Copies the files of `trained` to the shell's directory."""
    for path in trained.iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())


@pytest.fixture
def run_command(shell):
    """Runs a command that succeeds, and returns its standard output and standard error."""

    def run_command(command):
        code = run(command.split())
        printed = shell.capture.readouterr()
        assert code == 0, printed.err
        return printed

    return run_command
