"""A tabular model's predictions beside CatBoost's, and its contributions beside `shap.KernelExplainer`."""

import warnings
from argparse import Namespace
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Speedup
from benchmarks.harness.runner import run_benchmarks
from benchmarks.harness.workload import Variant, Workload
from benchmarks.suites.tables.catalogue import TWELVE

TABLES = {spec.name: spec for spec in TWELVE if spec.name in ("credit_data", "mlc_churn", "diamonds", "concrete")}
SPEEDUPS_BY_ROW_COUNT = {1: 2, 100: 2, 100_000: 1}
EXPLAINED_ROW_COUNT, BACKGROUND_ROW_COUNT, CONTRIBUTIONS_SPEEDUP = 20, 32, 100


def run_suite(options: Namespace) -> dict[str, Any]:
    def define_benchmark(label: str, builder: str, peer: str, speedup: float, **keywords: Any) -> Benchmark:
        subject, other = (
            Implementation(name, f"{__name__}:{builder}", {"library": name, **keywords}) for name in (DELTAPROP, peer)
        )
        return Benchmark(label, subject, (other,), (Speedup(speedup),), early_stop_ratio=2 * speedup + 10)

    predictions = [
        define_benchmark(
            f"{table}, {count:,} row{'s' * (count > 1)}",
            "build_prediction",
            "catboost",
            speedup,
            table=table,
            count=count,
        )
        for table in TABLES
        for count, speedup in SPEEDUPS_BY_ROW_COUNT.items()
    ]
    contributions = [
        define_benchmark(table, "build_explanation", "shap", CONTRIBUTIONS_SPEEDUP, table=table)
        for table in ("concrete", "diamonds")  # KernelExplainer takes a second a row on the wider tables.
    ]
    return run_benchmarks({"predict": predictions, "contributions": contributions}, options)


@cache
def _fit_model(library: str, table: str) -> tuple[Any, Any]:
    """Return a model with default settings, and its test rows. CatBoost needs missing text to be filled in."""
    from benchmarks.suites.tables.evaluation import create_estimator, load_split

    warnings.simplefilter("ignore")
    split = load_split(TABLES[table])
    x_train, x_test, model = split.x_train, split.x_test, create_estimator("default", split)
    if library == "catboost":
        import catboost

        fills = dict.fromkeys(x_train.select_dtypes(exclude="number"), "(missing)")
        x_train, x_test = x_train.fillna(fills), x_test.fillna(fills)
        model_class = catboost.CatBoostClassifier if split.is_classification else catboost.CatBoostRegressor
        model = model_class(cat_features=list(fills), verbose=0, random_seed=0, allow_writing_files=False)
    return model.fit(x_train, split.y_train), x_test


def build_prediction(library: str, table: str, count: int) -> Workload:
    """Each library gets a pandas frame, with its text columns as strings. The checksum is the mean prediction."""
    model, x_test = _fit_model(library, table)
    rows = x_test.sample(count, replace=True, random_state=0).reset_index(drop=True)
    predict = partial(getattr(model, "predict_proba", model.predict), rows)
    return Workload([Variant(predict)], lambda outputs: outputs.reshape(count, -1)[:, -1].mean())


def build_explanation(library: str, table: str) -> Workload:
    """Both explain one model against the same background rows. The checksum is the mean absolute contribution."""
    model, x_test = _fit_model(DELTAPROP, table)
    frame = x_test[: BACKGROUND_ROW_COUNT + EXPLAINED_ROW_COUNT]
    if library == DELTAPROP:
        explain = partial(model.predict_contributions, frame[BACKGROUND_ROW_COUNT:], frame[:BACKGROUND_ROW_COUNT])
        return Workload([Variant(explain)], lambda contributions: np.abs(contributions[:, :-1]).mean())
    import shap

    # KernelExplainer takes numbers, so each cell is replaced by its index among the distinct values of its column.
    codes, distinct = zip(*(frame[name].factorize(use_na_sentinel=False) for name in frame), strict=True)

    def compute_outputs(indices: np.ndarray) -> np.ndarray:
        rows = type(frame)({name: distinct[i][indices[:, i].astype(int)] for i, name in enumerate(frame)})
        return np.diff(np.log(model.predict_proba(rows)))[:, 0] if hasattr(model, "classes_") else model.predict(rows)

    background, rows = np.split(np.column_stack(codes).astype(float), [BACKGROUND_ROW_COUNT])
    explain = partial(shap.KernelExplainer(compute_outputs, background).shap_values, rows, l1_reg=False, silent=True)
    return Workload([Variant(explain)], lambda values: np.abs(values).mean())
