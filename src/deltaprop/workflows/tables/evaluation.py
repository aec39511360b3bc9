"""Score a tabular model's predictions against their targets."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from deltaprop import metrics
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.estimators.tabular import TabularClassifier, TabularModel, TabularRegressor
from deltaprop.estimators.tabular.findings import is_accuracy_informative
from deltaprop.estimators.tabular.loss_tasks import DevianceTask, QuantileTask, find_invalid_targets
from deltaprop.estimators.tabular.tasks import ClassificationTask
from deltaprop.workflows.tables.inputs import LabelledPredictions

type _Scores = dict[str, Array]

_REGRESSION_METRICS = {"RMSE": metrics.compute_rmse, "R2": metrics.compute_r2, "MAE": metrics.compute_mae}


@dataclass(frozen=True, repr=False)
class TableScores(Printable):
    """Each score has one value for each target. The baseline is the best constant prediction for `data`."""

    data: LabelledPredictions
    scores: dict[str, Array]
    baseline: dict[str, Array]

    def table(self) -> DisplayTable:
        rows = [
            (target, name, float(values[index]), float(self.baseline[name][index]))
            for index, target in enumerate(self.data.target_names)
            for name, values in self.scores.items()
        ]
        title = f"{'Weighted scores' if np.ptp(self.data.weights) else 'Scores'} on {len(self.data.outputs):,} rows"
        return DisplayTable(title, ("target", "score", "model", "baseline"), rows)

    def to_json(self) -> dict[str, Any]:
        counts = {"rows": len(self.data.outputs), "rows_without_target": self.data.unlabelled_count}
        scores, baseline = map(metrics.to_json_scores, (self.scores, self.baseline))
        return {"targets": self.data.target_names, **counts, **scores, "baseline": baseline}


def score_predictions(model: TabularModel, data: LabelledPredictions) -> TableScores:
    """The most informative score is the first."""
    if isinstance(model, TabularClassifier):
        scores, baseline = _score_classifier(model, data)
    else:
        scores, baseline = _score_regressor(model, data)
    return TableScores(data, scores, baseline)


def _score_classifier(model: TabularClassifier, data: LabelledPredictions) -> tuple[_Scores, _Scores]:
    y, weights, task = data.targets, data.weights, model._fitted.ensemble.task
    assert isinstance(task, ClassificationTask)
    totals = np.bincount(y[y >= 0], weights[y >= 0], minlength=len(model.classes_))
    scores, baseline = (
        _score_classes(probabilities, y, weights, task.positive_index)
        for probabilities in (data.outputs, np.broadcast_to(totals / totals.sum(), data.outputs.shape))
    )
    if not is_accuracy_informative(scores["accuracy"][0], baseline["accuracy"][0]):
        scores = {name: scores[name] for name in ("AUC", "average precision", "log loss", "accuracy")}
    return scores, baseline


def _score_classes(probabilities: Array, y: Array, weights: Array, positive_index: int) -> _Scores:
    known_rows = probabilities[y >= 0], y[y >= 0], weights[y >= 0]
    scores = {
        "accuracy": metrics.compute_accuracy(probabilities, y, weights),
        "log loss": metrics.compute_log_loss(*known_rows),
        "AUC": metrics.compute_auc(*known_rows),
        "average precision": metrics.compute_average_precision(*known_rows, positive_index),
    }
    return {name: np.atleast_1d(value) for name, value in scores.items()}


def _score_regressor(model: TabularRegressor, data: LabelledPredictions) -> tuple[_Scores, _Scores]:
    y, weights, task = data.targets, data.weights, model._task
    is_invalid, rule = find_invalid_targets(model.loss, y)
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        name = data.target_names[column]
        raise ValueError(f"The target {name!r} has {y[row, column]:g} in row {data.row_numbers[row]}, but {rule}.")

    def score_outputs(points: Array, outputs: Array) -> _Scores:
        scores = {name: metric(points, y, weights) for name, metric in _REGRESSION_METRICS.items()}
        if isinstance(task, QuantileTask):
            return {task.loss_name: np.atleast_1d(task.compute_pinball_loss(outputs, y, weights))} | scores
        if isinstance(task, DevianceTask):
            return {task.loss_name: np.average(task.compute_loss_terms(points, y), axis=0, weights=weights)} | scores
        return {task.loss_name: scores[task.loss_name]} | scores

    constants = task.compute_baseline(y, weights)[None]
    outputs, baseline_outputs = data.outputs, constants
    if isinstance(task, QuantileTask):
        assert data.network_outputs is not None
        outputs, baseline_outputs = task.compute_quantiles(data.network_outputs), constants[:, task.requested_indices]
    return score_outputs(data.outputs, outputs), score_outputs(task.select_points(constants), baseline_outputs)
