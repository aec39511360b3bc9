"""The section on how well a tabular classifier ranks rows, and on the choice of a threshold."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from deltaprop import plots
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable
from deltaprop.estimators.tabular import TabularClassifier
from deltaprop.reports.blocks import Block, Plot
from deltaprop.workflows.tables.inputs import LabelledPredictions
from deltaprop.workflows.tables.prediction import get_positive_index

_THRESHOLDS = 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99
_MAX_CLASSES = 6


def describe_thresholds(model: TabularClassifier, data: LabelledPredictions) -> Iterator[Block]:
    """With more than two classes, each of the most frequent ones is compared with the rest."""
    is_known, classes = data.targets >= 0, model.classes_.tolist()
    y, outputs, weights = data.targets[is_known], data.outputs[is_known], data.weights[is_known]
    counts = np.bincount(y, minlength=len(classes))
    if np.count_nonzero(counts) < 2:
        yield "The curves need rows of at least two classes."
        return
    frequent = np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), _MAX_CLASSES)]
    if len(frequent) < np.count_nonzero(counts):
        yield f"The {len(frequent)} most frequent of {len(classes):,} classes."
    for index in [get_positive_index(model)] if len(classes) == 2 else frequent:
        arguments = y == index, outputs[:, index]
        yield f"The positive class is {classes[index]}, with {np.average(y == index, weights=weights):.2%} of the rows."
        for name, draw in ("ROC", plots.roc_curve), ("precision-recall", plots.precision_recall_curve):
            yield Plot(f"The {name} curve", partial(draw, *arguments, sample_weight=weights), (4.4, 4.2))
        if len(classes) == 2:
            yield _tabulate_thresholds(*arguments, weights)


def _tabulate_thresholds(is_positive: Array, probabilities: Array, weights: Array) -> DisplayTable:
    positive_weight, negative_weight, rows = weights[is_positive].sum(), weights[~is_positive].sum(), []
    for threshold in _THRESHOLDS:
        is_flagged = probabilities >= threshold
        if threshold < positive_weight / weights.sum() / 10 or not is_flagged.any():
            continue
        true, false = weights[is_flagged & is_positive].sum(), weights[is_flagged & ~is_positive].sum()
        rates = (
            (true + false) / weights.sum(), true / (true + false), true / positive_weight,
            2 * true / (true + false + positive_weight), false / negative_weight,
        )  # fmt: skip
        rows.append((f"{threshold:g}", *(f"{rate:.3f}" for rate in rates)))
    header = "threshold", "predicted positive", "precision", "recall", "F1", "false positive rate"
    return DisplayTable("Thresholds, as in deltaprop predict --threshold", header, rows)
