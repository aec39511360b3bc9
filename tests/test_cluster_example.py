"""The search of examples/cluster_search.py on real Dask workers, each a process on this machine."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from joblib import parallel_config

distributed = pytest.importorskip("distributed")

SCRIPT = Path(__file__).parent.parent / "examples" / "cluster_search.py"


@pytest.fixture(scope="module")
def sequential_search():
    with parallel_config("sequential"):
        return runpy.run_path(str(SCRIPT))["run_search"]()


def assert_script_output_matches(expected, *arguments):
    result = subprocess.run(
        [sys.executable, SCRIPT, *arguments], capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr
    _, *rows, best = result.stdout.splitlines()
    # One different prediction would change an accuracy by 1 / 1797.
    accuracies = [float(row.split()[0]) for row in rows]
    assert accuracies == pytest.approx(expected.cv_results_["mean_test_score"], abs=1e-6)
    assert best == f"Best: {expected.best_params_}"
    assert max(accuracies) > 0.9


def test_search_on_its_own_cluster_equals_the_search_without_dask(sequential_search):
    assert_script_output_matches(sequential_search)


def test_search_runs_on_the_workers_of_an_external_scheduler(sequential_search):
    with distributed.Client(host="127.0.0.1", dashboard_address=None, n_workers=2, threads_per_worker=1) as client:
        assert_script_output_matches(sequential_search, client.scheduler.address)
        has_imported_deltaprop = client.run(lambda: "deltaprop.backends.cpu.program" in __import__("sys").modules)
    assert list(has_imported_deltaprop.values()) == [True, True]
