"""The benchmark harness, on workloads that report constants instead of measuring time."""

from argparse import Namespace
from importlib import import_module
from pathlib import Path

import pytest

WORKLOADS = """
import deltaprop
from benchmarks.harness.workload import Variant, Workload

def build_constants(values):
    scale = getattr(deltaprop, "SLOWDOWN", 1)
    variants = [Variant(lambda value=value: value, str(value)) for value in values]
    return Workload(variants, None, lambda _, value: {"time": scale * value}, 0)
"""


@pytest.fixture
def definitions(monkeypatch, tmp_path):
    (tmp_path / "constant_workloads.py").write_text(WORKLOADS)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)
    return import_module("benchmarks.harness.benchmark")


def run_constants(definitions, peer_values, targets, **options):
    subject, *peers = (
        definitions.Implementation(name, "constant_workloads:build_constants", {"values": values})
        for name, values in {"deltaprop": [2.0], **peer_values}.items()
    )
    cases = {"case": [definitions.Benchmark("constants", subject, tuple(peers), targets, round_count=2)]}
    defaults = {"only": None, "match": "", "peers": ["all"], "baseline": None, "rounds": None, "mnist": None}
    results = import_module("benchmarks.harness.runner").run_benchmarks(cases, Namespace(**defaults | options))
    return results["case"][0]


def test_target_is_checked_against_the_fastest_variant_of_the_fastest_matching_peer(definitions):
    targets = definitions.Speedup(2), definitions.MaxOverhead(0.1, "slow"), definitions.Limit(1)
    result = run_constants(definitions, {"slow": [9.0], "fast": [8.0, 3.0]}, targets)
    outcomes = {name: is_met for name, (_, is_met) in result.evaluate_targets().items()}
    assert outcomes == {"fast": False, "slow": True, "deltaprop": False}
    assert (result.compute_ratio(), result.measurements["fast"].variant) == (1.5, "3.0")


def test_baseline_imports_the_other_checkout_and_peers_can_be_omitted(definitions, tmp_path, capsys):
    package = tmp_path / "checkout" / "deltaprop"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("SLOWDOWN = 3")
    result = run_constants(definitions, {"peer": [1.0]}, (definitions.Speedup(2),), baseline=package.parent, peers=[])
    assert {name: measurement.value for name, measurement in result.measurements.items()} == {
        "deltaprop": 2,
        "baseline": 6,
    }
    assert "geometric mean 3.000x" in capsys.readouterr().out
