"""The default preset's out-of-fold estimates, probabilities and intervals, compared with the test set."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.harness.report import print_table
from benchmarks.suites.tables.catalogue import HELD_OUT, TWELVE
from benchmarks.suites.tables.evaluation import Split, compute_test_error, create_estimator, load_split

_BIN_COUNT = 10


def measure_calibration() -> list[dict[str, Any]]:
    """Print and return the mean and standard deviation of each metric over the twelve and the held-out tables."""
    splits = [load_split(spec) for spec in TWELVE + HELD_OUT]
    cases = {
        "unmodified": splits,
        "each row three times": map(_triplicate_rows, splits),
        "shuffled target": map(_shuffle_target, splits),
    }
    rows = []
    with warnings.catch_warnings(action="ignore"):
        for name, case_splits in cases.items():
            metrics = pd.DataFrame([dict(_compute_metrics(split)) for split in case_splits])
            rows += [{"case": name, "metric": metric, "mean": v.mean(), "sd": v.std()} for metric, v in metrics.items()]
    print_table(rows)
    return rows


def _compute_metrics(split: Split) -> Iterator[tuple[str, float]]:
    model = create_estimator("default", split).fit(split.x_train, split.y_train)
    scores = model.summary_.scores
    out_of_fold_error = scores["Brier score"] if split.is_classification else np.sqrt(1 - scores["R2"])
    yield "out-of-fold error / test error", out_of_fold_error / compute_test_error(model, split)
    yield "out-of-fold score - test score", model.oof_score_ - model.score(split.x_test, split.y_test)
    if split.is_classification:
        confidence = model.predict_proba(split.x_test).max(axis=1)
        overconfidence = confidence - (model.predict(split.x_test) == split.y_test)
        yield "confidence - accuracy", overconfidence.mean()
        bins = np.array_split(np.argsort(confidence), _BIN_COUNT)
        yield "expected calibration error", np.mean([abs(overconfidence[indices].mean()) for indices in bins])
    else:
        lower, upper = model.predict_interval(split.x_test, 0.9)
        yield "coverage of 90% intervals", ((lower <= split.y_test) & (split.y_test <= upper)).mean()


def _triplicate_rows(split: Split) -> Split:
    indices = np.tile(np.arange(len(split.y_train) // 3), 3)
    return split._replace(x_train=split.x_train.iloc[indices], y_train=split.y_train[indices])


def _shuffle_target(split: Split) -> Split:
    rng, row_count = np.random.default_rng(0), len(split.y_train) // 3
    y_train, y_test = rng.permutation(split.y_train)[:row_count], rng.permutation(split.y_test)
    return split._replace(x_train=split.x_train[:row_count], y_train=y_train, y_test=y_test)
