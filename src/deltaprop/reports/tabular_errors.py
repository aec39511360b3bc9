"""The sections on a tabular model's errors, on the caller's data or on the stored out-of-fold predictions."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from deltaprop import plots
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable
from deltaprop.estimators.tabular import TabularClassifier, TabularModel, TabularRegressor
from deltaprop.estimators.tabular.intervals import compute_bounds, get_max_coverage
from deltaprop.metrics import compute_accuracy
from deltaprop.reports.blocks import Block, Plot, Section
from deltaprop.reports.predictions import describe_misclassifications, find_largest, format_class_columns, format_values
from deltaprop.reports.tabular_explanations import explain_rows
from deltaprop.reports.tabular_thresholds import describe_thresholds
from deltaprop.workflows.tables.inputs import LabelledPredictions
from deltaprop.workflows.tables.prediction import get_positive_index

_COVERAGES = 0.5, 0.8, 0.9, 0.95
_MAX_TARGETS = 6


def create_error_sections(model: TabularModel, data: LabelledPredictions, numbering: str | None) -> list[Section]:
    """`numbering` describes the row numbers of `data`, and is None for out-of-fold predictions."""
    source = f"On the {len(data.outputs):,} rows of the data. Any training rows among them make the results optimistic."
    if is_out_of_fold := numbering is None:
        source = _describe_stored_predictions(model)
        numbering = (
            f"by 0-based index among the {'validation' if model.summary_.uses_validation_set else 'training'} rows"
        )
    if isinstance(model, TabularClassifier):
        return _create_classifier_sections(model, data, source, numbering)
    errors = abs(data.targets - data.outputs)
    mean_errors = errors.mean(axis=0)  # Dividing by them makes the targets' units irrelevant.
    worst = _find_worst_rows(data, (errors / np.where(mean_errors > 0, mean_errors, 1)).sum(axis=1))
    rows = [(data.row_numbers[i], format_values(data.targets[i]), format_values(data.outputs[i])) for i in worst]
    table = DisplayTable(f"The {len(rows)} with the largest error, {numbering}", ("row", "true", "predicted"), rows)
    return [
        Section("Residuals", [source, *_plot_residuals(data)]),
        Section("Prediction intervals", [*_describe_intervals(model, data, None if is_out_of_fold else source)]),
        Section("Worst-predicted rows", [*explain_rows(model, data, worst, table)]),
    ]


def _describe_stored_predictions(model: TabularModel) -> str:
    summary, count = model.summary_, len(model.oof_rows_)
    name = "validation rows" if summary.uses_validation_set else "out-of-fold predictions"
    if count < summary.prediction_count:
        return f"On the stored sample of {count:,} of the {summary.prediction_count:,} {name}."
    return f"On {count:,} {name}{f' for {len(np.unique(model.oof_rows_)):,} rows' * (not summary.uses_validation_set)}."


def _find_worst_rows(data: LabelledPredictions, errors: Array) -> Array:
    """Repeated cross-validation predicts a row several times, and only its worst prediction is listed."""
    order = find_largest(errors, len(errors))
    order = order[np.sort(np.unique(data.row_numbers[order], return_index=True)[1])]
    return np.asarray(order[find_largest(errors[order])])


def _create_classifier_sections(
    model: TabularClassifier, data: LabelledPredictions, source: str, numbering: str
) -> list[Section]:
    classes, y, outputs = model.classes_.tolist(), data.targets, data.outputs
    predicted, is_known = np.asarray(outputs.argmax(axis=1)), y >= 0
    worst = _find_worst_rows(data, np.where(is_known, -outputs[np.arange(len(y)), y], -np.inf))
    worst = worst[is_known[worst]]
    columns = format_class_columns(classes, outputs[worst], true=y[worst], predicted=predicted[worst])
    title = f"The {len(worst)} with the lowest probability of the true class, {numbering}"
    table = DisplayTable(title, ("row", *columns), [*zip(data.row_numbers[worst], *columns.values(), strict=True)])
    labels, weights = model.classes_[y[is_known]], data.weights[is_known]
    order = slice(None, None, -1 if len(classes) == 2 and get_positive_index(model) == 0 else 1)  # It plots the second.
    draw = partial(plots.calibration, labels, outputs[is_known, order], model.classes_[order], sample_weight=weights)
    legend = "On the diagonal, the predicted probability equals the observed frequency."
    accuracy = f"The accuracy is {compute_accuracy(outputs, y, data.weights):.4g}"
    if np.ptp(data.weights):
        accuracy += (
            f" with the sample weights. The counts below are unweighted, and give {compute_accuracy(outputs, y):.4g}"
        )
    return [
        Section("Ranking and thresholds", [source, *describe_thresholds(model, data)]),
        Section("Calibration", [f"{source} {legend}", Plot("The calibration curve", draw, (5.2, 4.4))]),
        Section("Errors", [f"{source} {accuracy}.", *describe_misclassifications(y, predicted, classes)]),
        Section("Worst-predicted rows", [*explain_rows(model, data, worst, table)]),
    ]


def _plot_residuals(data: LabelledPredictions) -> Iterator[Block]:
    if (target_count := len(data.target_names)) > _MAX_TARGETS:
        yield f"The first {_MAX_TARGETS} of {target_count:,} targets."
    for name, targets, outputs in zip(data.target_names[:_MAX_TARGETS], data.targets.T, data.outputs.T, strict=False):
        if target_count > 1:
            yield f"{name}:"
        draw = partial(plots.residuals, targets, outputs, sample_weight=data.weights)
        yield Plot(f"The residuals of {name}", draw, (6.4, 3.8))


def _describe_intervals(model: TabularRegressor, data: LabelledPredictions, source: str | None) -> Iterator[Block]:
    """Without a `source`, `data` is the out-of-fold predictions. They defined the intervals, so cannot test them."""
    task, out_of_fold = model._task, model._fitted.out_of_fold
    if not (coverages := [coverage for coverage in _COVERAGES if coverage <= get_max_coverage(task) + 1e-9]):
        yield "The model has too few held-out rows for an interval."
        return
    outputs = out_of_fold.outputs if data.network_outputs is None else data.network_outputs
    bounds = {c: np.reshape(compute_bounds(task, out_of_fold, outputs, c), (2, *data.outputs.shape)) for c in coverages}
    header, rows = ("target", "nominal coverage", "median offsets", "measured coverage")[: 4 if source else 3], []
    for index, name in enumerate(data.target_names[:_MAX_TARGETS]):
        y, predictions = data.targets[:, index], data.outputs[:, index]
        for coverage in coverages:
            lower, upper = bounds[coverage][..., index]
            offsets = f"{np.median(lower - predictions):+.3g} to {np.median(upper - predictions):+.3g}"
            measured = np.average((lower <= y) & (y <= upper), weights=data.weights)
            rows.append((name, f"{coverage:.0%}", offsets, f"{measured:.1%}")[: len(header)])
    yield source or "The intervals are fitted to the held-out rows' residuals. Pass data to measure their coverage."
    yield DisplayTable("The bounds of predict_interval, relative to the prediction", header, rows)
