"""Blend, calibrate and score an ensemble on the rows that its members held out."""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.blending import blend_outputs, fit_blend_weights
from deltaprop.estimators.tabular.calibration import CalibrationSet, apply_calibration
from deltaprop.estimators.tabular.ensemble import Ensemble
from deltaprop.estimators.tabular.findings import MIN_ACCURACY_GAIN, OutOfFold, Summary, is_accuracy_informative
from deltaprop.estimators.tabular.intervals import estimate_residual_scale
from deltaprop.estimators.tabular.loss_tasks import DevianceTask
from deltaprop.estimators.tabular.mean_correction import estimate_output_shifts, shift_output_biases
from deltaprop.estimators.tabular.member import FoldResult
from deltaprop.estimators.tabular.tasks import ClassificationTask, RegressionTask, Task
from deltaprop.estimators.tabular.training_data import TrainingData
from deltaprop.formulas.costs import Quadratic

_MAX_CLASSIFICATION_ROWS, _MAX_REGRESSION_ROWS, _MAX_DISAGREEMENT_CELLS = 1000, 4000, 1_000_000


class ScoringOptions(NamedTuple):
    """All held-out rows are scored if they have at most `max_output_cells` outputs, and else a sample."""

    max_output_cells: float
    uses_validation_set: bool
    n_jobs: int | None


def assemble_ensemble(
    data: TrainingData, member_results: list[FoldResult], test_results: list[FoldResult], options: ScoringOptions
) -> tuple[Ensemble, OutOfFold, Array]:
    """Return the calibrated ensemble of `member_results`, and the held-out outputs and baselines of `test_results`."""
    rows = _concatenate_rows(member_results)
    outputs = np.hstack([result.unbiased_outputs for result in member_results])
    encoded_targets = data.task.encode_targets(data.targets[rows])
    blend_weights = fit_blend_weights(data.task, outputs, encoded_targets, data.weights[rows])
    members = [result.member for result in member_results]
    ensemble = Ensemble(data.encoding, data.hidden, data.task, members, blend_weights)

    test_rows, test_outputs, holder_indices = _predict_held_out_rows(data, ensemble, test_results, options)
    task: Task = data.task
    if isinstance(task, ClassificationTask):
        task, test_biases = _fit_calibration(data, task, ensemble, member_results, test_results, options.n_jobs)
        test_outputs = apply_calibration(test_outputs, task.inverse_temperature, test_biases).astype(np.float32)
    order = np.argsort(test_rows, kind="stable")
    test_rows, test_outputs, holder_indices = test_rows[order], test_outputs[order], holder_indices[order]
    if options.uses_validation_set:  # No member trained on these rows, so they measure the ensemble itself.
        test_rows, starts, counts = np.unique(test_rows, return_index=True, return_counts=True)
        test_outputs = (np.add.reduceat(test_outputs, starts) / counts[:, None]).astype(np.float32)
        holder_indices = holder_indices[starts]
    out_of_fold = OutOfFold(test_rows, test_outputs, data.targets[test_rows], data.score_weights[test_rows])

    if isinstance(task, RegressionTask):
        weights = out_of_fold.stored_sample.weights
        task = replace(task, effective_row_count=float(weights.sum() ** 2 / np.square(weights).sum()))
        task = replace(task, may_drift=test_results is not member_results)
        if not options.uses_validation_set:
            corrected_outputs, scale = _calibrate_regressor(
                data, ensemble, member_results, test_outputs, options.n_jobs
            )
            if not task.may_drift:
                task, out_of_fold = replace(task, residual_scale=scale), replace(out_of_fold, outputs=corrected_outputs)
    baselines = np.array([result.baseline for result in test_results])[holder_indices]
    return replace(ensemble, task=task), out_of_fold, baselines


def _predict_held_out_rows(
    data: TrainingData, ensemble: Ensemble, results: list[FoldResult], options: ScoringOptions
) -> tuple[Array, Array, Array]:
    """Return the rows, their uncalibrated outputs, and the index in `results` of the member that held out each.

    Early stopping sees a sample of a large fold. The other rows are predicted here, if `max_output_cells` allows it.
    """
    cell_count = sum(len(result.held_out_rows) for result in results) * data.task.output_count
    rows, outputs, row_counts = [], [], []
    is_complete = cell_count <= options.max_output_cells
    for result in results:
        remaining = np.setdiff1d(result.held_out_rows, result.rows) if is_complete else result.rows[:0]
        rows.append(result.rows)
        outputs.append(blend_outputs(result.unbiased_outputs, ensemble.blend_weights))
        for start in range(0, len(remaining), data.encoding.block_rows):
            rows.append(block := remaining[start : start + data.encoding.block_rows])
            x, values = data.x[block], [column[block] for column in data.values]
            block_outputs = ensemble.predict_member(result.member, x, values, data.device, options.n_jobs)
            outputs.append(block_outputs.astype(np.float32))
        row_counts.append(len(result.rows) + len(remaining))
    return np.concatenate(rows), np.concatenate(outputs), np.repeat(np.arange(len(results)), row_counts)


def _fit_calibration(
    data: TrainingData,
    task: ClassificationTask,
    ensemble: Ensemble,
    member_results: list[FoldResult],
    test_results: list[FoldResult],
    n_jobs: int | None,
) -> tuple[ClassificationTask, Array]:
    """Return the calibrated task, and the biases for the held-out outputs of `test_results`."""
    frequencies = task.compute_baseline(data.targets, data.weights)

    def create_set(results: list[FoldResult], outputs: list[Array]) -> CalibrationSet:
        rows, probabilities = _concatenate_rows(results), blend_outputs(np.hstack(outputs), ensemble.blend_weights)
        class_indices, distinct_count = data.targets[rows, 0].astype(np.intp), len(np.unique(rows))
        fractions = distinct_count / len(data.x), distinct_count / len(rows)
        return CalibrationSet(probabilities, class_indices, data.weights[rows], frequencies, *fractions)

    # The temperature needs outputs without selection bias. The biases need those of the weights that will predict.
    test_set = create_set(test_results, [result.unbiased_outputs for result in test_results])
    member_set = create_set(member_results, [result.outputs for result in member_results])
    member_probabilities = _predict_with_each_member(data, ensemble, member_results, n_jobs, _MAX_CLASSIFICATION_ROWS)[
        0
    ]
    inverse_temperature = test_set.fit_inverse_temperature(member_probabilities)
    task = replace(task, inverse_temperature=inverse_temperature, biases=member_set.fit_biases(inverse_temperature))
    if test_results is member_results:
        return task, test_set.fit_biases(inverse_temperature)
    # Rows that are held out in time order keep their drift: its biases would be unknown when they are predicted.
    return task, (1 - inverse_temperature) * np.log(frequencies)


def _calibrate_regressor(
    data: TrainingData, ensemble: Ensemble, results: list[FoldResult], test_outputs: Array, n_jobs: int | None
) -> tuple[Array, Array]:
    """Correct the ensemble's mean in place. Return `test_outputs` with that correction, and the residual scale."""
    task, rows = cast(RegressionTask, data.task), _concatenate_rows(results)
    outputs = blend_outputs(np.hstack([result.outputs for result in results]), ensemble.blend_weights)
    by_member, holders, sample_rows = _predict_with_each_member(data, ensemble, results, n_jobs, _MAX_REGRESSION_ROWS)
    held_out, mean_outputs = (outputs, data.targets[rows], data.weights[rows]), by_member.mean(axis=0)
    if isinstance(task.cost, Quadratic):
        sample = by_member[holders, np.arange(len(holders))], mean_outputs, data.weights[sample_rows]
        shift_output_biases(ensemble, shifts := estimate_output_shifts(task, held_out, sample))
        test_outputs = test_outputs + shifts.astype(np.float32)
    elif isinstance(task, DevianceTask):
        shift_output_biases(ensemble, np.log(factors := task.fit_factors(*held_out)))
        test_outputs = test_outputs * factors.astype(np.float32)
    if len(results) < 3:
        return test_outputs, task.residual_scale
    spreads = task.compute_spreads(mean_outputs)
    points, targets = by_member[:, :, task.point_outputs] / spreads, data.targets[sample_rows] / spreads
    return test_outputs, estimate_residual_scale(points, holders, targets, data.score_weights[sample_rows])


def _concatenate_rows(results: list[FoldResult]) -> Array:
    return np.concatenate([result.rows for result in results])


def _predict_with_each_member(
    data: TrainingData, ensemble: Ensemble, results: list[FoldResult], n_jobs: int | None, max_rows: int
) -> tuple[Array, Array, Array]:
    """Return (members, rows, outputs) for a sample of held-out rows, the member that held out each, and the rows."""
    total_limit = min(max_rows, _MAX_DISAGREEMENT_CELLS // data.x.shape[1], data.max_held_out_rows)
    held_out = [result.rows[: total_limit // len(results) or 1] for result in results]
    rows, holder_indices = np.concatenate(held_out), np.repeat(np.arange(len(results)), list(map(len, held_out)))
    x, values = data.x[rows], [column[rows] for column in data.values]
    outputs = [ensemble.predict_member(member, x, values, data.device, n_jobs) for member in ensemble.members]
    return np.array(outputs), holder_indices, rows


def summarize_results(
    data: TrainingData, ensemble: Ensemble, results: list[FoldResult], out_of_fold: OutOfFold, baselines: Array
) -> Summary:
    """Return the scores and importances. The caller adds the duplicates, leaks and limitations."""
    task, targets, weights = ensemble.task, out_of_fold.targets, out_of_fold.weights
    baseline_error = np.average(task.compute_errors(baselines, task.encode_targets(targets)), weights=weights)
    # A member that ran out of time or was interrupted has NaN for the columns that it did not reach.
    by_member = np.ma.masked_invalid([blend_outputs(result.importances, ensemble.blend_weights) for result in results])
    means = by_member.mean(axis=0).filled(np.nan) / (baseline_error or np.inf)
    importances = {data.encoding.used[i].name: float(means[i]) for i in np.argsort(-means) if not np.isnan(means[i])}
    scores = task.compute_scores(out_of_fold.outputs, targets, weights)
    baseline_scores = task.compute_baseline_scores(baselines, targets, weights)
    names, notes = _order_scores(task, scores, baseline_scores)
    return Summary(
        {name: scores[name] for name in names}, {name: baseline_scores[name] for name in names}, task.baseline_name,
        len(data.x), len(ensemble.members), 0, importances, {}, scores_are_estimates=False, score_notes=notes,
        prediction_count=len(targets),
    )  # fmt: skip


def _order_scores(task: Task, scores: dict[str, float], baseline: dict[str, float]) -> tuple[list[str], list[str]]:
    """Return the names of `scores`, the most informative first, and notes on how to read them."""
    first_names, notes = [task.score_name] if task.eval_metric else [], []
    if isinstance(task, RegressionTask):
        first_names += [] if isinstance(task.cost, Quadratic) else [task.loss_name]
    else:
        if not is_accuracy_informative(scores["accuracy"], baseline["accuracy"]):
            first_names += ["ROC AUC", "average precision", "log loss", "Brier score"]
            notes.append(f"Accuracy is under {MIN_ACCURACY_GAIN:g} above the baseline's, so compare the other scores.")
        if task.output_count == 2 and "average precision" in scores:
            notes.append(f"Average precision is that of class {task.labels.tolist()[task.positive_index]!r}.")
    return [name for name in dict.fromkeys([*first_names, *scores]) if name in scores], notes
