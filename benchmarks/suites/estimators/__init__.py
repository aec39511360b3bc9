"""Public calls of MLPClassifier and MLPRegressor, including input validation, in float32 and float64."""

from argparse import Namespace
from dataclasses import replace
from statistics import geometric_mean
from typing import Any

from benchmarks.cases import DEFAULT, TABLE, Case
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, MaxOverhead, Speedup, Target
from benchmarks.harness.report import format_status, print_table
from benchmarks.harness.runner import run_benchmarks
from benchmarks.suites.estimators.softsign import Softsign

CALLS, ONNX = f"{__name__}.calls", f"{__name__}.with_onnx"
DTYPES = "float32", "float64"
MEAN_TARGET, WORST_TARGET = 4.0, 1.5

# Batches are of scikit-learn's default size: 200 rows, or all if there are fewer.
TINY = Case("tiny", (4, 100, 3), 150, 150, "dense")
MODEST = Case("modest", (64, 100, 10), 200, 2000, "dense")
MEDIUM = Case("medium", (20, 64, 64, 4), 200, 20_000, "dense")
REGRESSION = Case("regression", (8, 100, 1), 200, 20_000, "dense")
MILLION = Case("million", (20, 100, 2), 200, 1_000_000, "dense")
TEXT = Case("text", (50_000, 100, 20), 200, 3000, "text")

FITS = {
    "fit_tiny": (TINY, {"solver": "adam", "max_iter": 200}),
    "fit_modest": (MODEST, {"solver": "sgd", "max_iter": 50}),
    "fit_stopping": (MEDIUM, {"solver": "adam", "max_iter": 8, "early_stopping": True}),
    "fit_regressor": (REGRESSION, {"solver": "adam", "max_iter": 10}),
    "fit_mnist": (DEFAULT, {"solver": "adam", "max_iter": 2}),
    "fit_million": (MILLION, {"solver": "sgd", "max_iter": 1}),
}
TABLE_FIT = {"max_iter": 2}


def _define_call(name: str, call: str, library: str = DELTAPROP, **parameters: Any) -> Implementation:
    return Implementation(name, f"{CALLS}:build_{call}", {"library": library, **parameters})


def _define_benchmarks(
    call: str, case: Case, parameters: dict[str, Any], peer: Implementation, target: Target, round_count: int = 4
) -> list[Benchmark]:
    """Return one benchmark for each dtype."""
    benchmarks, settings = [], [f"{name}={value}" for name, value in parameters.items()]
    for dtype in DTYPES:
        subject = _define_call(DELTAPROP, call, dtype=dtype, **parameters)
        peers = (replace(peer, keywords=peer.keywords | {"dtype": dtype}),)
        label = ", ".join([case.shape_label, *settings, dtype])
        benchmarks.append(Benchmark(label, subject, peers, (target,), case, round_count))
    return benchmarks


def _compare_with_sklearn(call: str, case: Case, factor: float, **parameters: Any) -> list[Benchmark]:
    peer = _define_call("sklearn", call, "sklearn", **parameters)
    return _define_benchmarks(call, case, parameters, peer, Speedup(factor), round_count=3)


def _compare_with_network(case: Case, parameters: dict[str, Any]) -> list[Benchmark]:
    peer = Implementation("Network.fit", f"{CALLS}:build_network_fit", parameters)
    return _define_benchmarks("fit", case, parameters, peer, MaxOverhead(0.10))


def _compare_with_onnx(case: Case) -> list[Benchmark]:
    return _define_benchmarks("predict", case, {}, Implementation("onnxruntime", f"{ONNX}:build_predict"), Speedup(1))


def _compare_with_default_fit(**parameters: Any) -> list[Benchmark]:
    peer = _define_call("default fit", "fit", **TABLE_FIT)
    return _define_benchmarks("fit", TABLE, TABLE_FIT | parameters, peer, MaxOverhead(0.15))


CASES = {
    **{
        name: _compare_with_sklearn("fit", case, WORST_TARGET, **parameters)
        for name, (case, parameters) in FITS.items()
    },
    "network_fit": _compare_with_network(*FITS["fit_mnist"]) + _compare_with_network(*FITS["fit_million"]),
    "lbfgs_evaluation": _compare_with_sklearn("lbfgs_evaluation", MEDIUM, 2, max_iter=15),
    "sparse_text": _compare_with_sklearn("fit", TEXT, 4, solver="adam", max_iter=1),
    "partial_fit": _compare_with_sklearn("partial_fit", replace(MODEST, row_count=32, batch_size=32), 3),
    "predict_one": _compare_with_sklearn("predict", replace(MODEST, row_count=1), 3),
    "predict_many": _compare_with_sklearn("predict", TABLE, 2) + _compare_with_onnx(TABLE),
    "grid_search": _compare_with_sklearn("grid_search", MODEST, 3, max_iter=20),
    "dropout": _compare_with_default_fit(dropout=0.2),
    "own_activation": _compare_with_default_fit(activation=Softsign()),
}


def run_suite(options: Namespace) -> dict[str, Any]:
    results, rows = run_benchmarks(CASES, options), []
    for dtype in DTYPES if options.peers else ():
        fits = [result for name in FITS for result in results.get(name, []) if result.benchmark.label.endswith(dtype)]
        if fits:
            mean = geometric_mean(result.compute_ratio() for result in fits)
            row = {"dtype": dtype, "fits": f"{len(fits)} of {len(FITS)}", "geometric mean": mean, "target": MEAN_TARGET}
            rows.append(row | {"status": format_status(mean >= MEAN_TARGET)})
    print()
    print_table(rows)
    return {"cases": results, "summary": rows}
