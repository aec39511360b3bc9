"""The phases of a tabular fit: encoding, folds, members, calibration and the summary."""

import copy
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import sklearn

from deltaprop.backends.ops import Array
from deltaprop.backends.parallelism import resolve_thread_count
from deltaprop.estimators.tabular import folds
from deltaprop.estimators.tabular.adaptation import adapt_to_table
from deltaprop.estimators.tabular.background import synthesize_background
from deltaprop.estimators.tabular.bags import MAX_BAG_WIDTH, reduce_to_scalars
from deltaprop.estimators.tabular.duplicates import find_first_occurrences
from deltaprop.estimators.tabular.encoding import DeclaredUsage, Encoding, estimate_cells_per_row, fit_encoding
from deltaprop.estimators.tabular.ensemble import Ensemble
from deltaprop.estimators.tabular.executor import MemberExecutor, ResourceBudget
from deltaprop.estimators.tabular.findings import OutOfFold, Summary, format_leak_message
from deltaprop.estimators.tabular.leaks import measure_leaks
from deltaprop.estimators.tabular.member import FoldResult, fit_member
from deltaprop.estimators.tabular.out_of_fold import ScoringOptions, assemble_ensemble, summarize_results
from deltaprop.estimators.tabular.presets import Preset
from deltaprop.estimators.tabular.rows import Rows, normalize_weights
from deltaprop.estimators.tabular.target_encoding import MAX_ENCODED_TARGETS
from deltaprop.estimators.tabular.tasks import ClassificationTask, Task
from deltaprop.estimators.tabular.training_data import TrainingData
from deltaprop.estimators.tabular.validation_set import ValidationSet, warn_of_overlap
from deltaprop.files.tables.cells import Table
from deltaprop.files.tables.options import warn

MAX_COLUMNS, MAX_CLASSES = 100_000, 20_000

_MAX_HELD_OUT_ROWS, _MAX_HELD_OUT_CELLS = 100_000, 4_000_000  # Over all folds. A cell is one output of one row.
_MAX_SCORED_CELLS, _SCORED_CELLS_PER_SECOND = 20_000_000, 1e5  # Up to these, rows outside that sample are scored too.
_MIN_TRAINED_FRACTION = 0.99
_MIN_USEFUL_STEPS = 30
# A phase that cannot be interrupted gets as much data as takes a small part of the time limit.
_INPUT_CELLS_PER_SECOND, _ONE_HOT_CELLS_PER_SECOND, _HELD_OUT_CELLS_PER_SECOND = 2e6, 5e6, 2e5
_ROW_OVERHEAD_CELLS, _MIN_ROW_LIMIT = 8, 256
# Of the time that remains when the phase starts.
_LEAK_TIME_FRACTION, _PILOT_TIME_FRACTION, _TRAINING_TIME_FRACTION = 0.25, 0.15, 0.9


class FitResult(NamedTuple):
    ensemble: Ensemble
    summary: Summary
    out_of_fold: OutOfFold


@dataclass
class EnsembleFitter:
    """One call of `fit`. After Ctrl-C, `fit` finishes with the members as they are, and sets `interruption`."""

    preset: Preset
    cv: Any
    start_time: float
    time_limit: float
    rng: np.random.Generator
    device: str
    n_jobs: int | None
    progress: bool | None
    interruption: KeyboardInterrupt | None = None
    _limitations: list[str] = field(default_factory=list)

    def fit(
        self,
        table: Table,
        usages: Mapping[str, DeclaredUsage],
        rows: Rows,
        task: Task,
        targets: Array,
        validation: ValidationSet | None,
    ) -> FitResult:
        # Slow reading of the input does not take more than half of the time limit from the other phases.
        self._deadline = max(self.start_time + self.time_limit, time.monotonic() + self.time_limit / 2)
        rows, targets = self._subsample_rows(rows, targets, table, task)
        encoding, values, preset = self._fit_encoding(table, usages, rows, task)
        training_count, first_scored_row = len(targets), 0
        if validation:
            first_scored_row = len(rows.kept)
            own_rows, own_targets = self._subsample_rows(validation.rows, validation.targets, table, task)
            validation = validation._replace(rows=own_rows, targets=own_targets)
            values, rows, targets = validation.append_to(encoding, values, rows, targets)
        scalars = reduce_to_scalars(values)
        first_occurrences = find_first_occurrences(scalars, targets)
        group_ids = first_occurrences if rows.groups is None else folds.merge_groups(first_occurrences, rows.groups)
        if validation:
            warn_of_overlap(first_occurrences, training_count)
            member_folds = [folds.Fold(np.arange(training_count), np.arange(training_count, len(targets)))]
            member_folds, test_folds = member_folds * self.preset.member_count, list[folds.Fold]()
        else:
            member_folds, test_folds = self._make_folds(rows, targets[:, 0], first_occurrences, group_ids)
        is_distinct = first_occurrences[:training_count] == np.arange(training_count)
        distinct_rows = self.rng.permutation(np.flatnonzero(is_distinct))
        leaks = self._find_leaks(encoding, scalars, targets, distinct_rows, task)

        max_cells = min(_MAX_HELD_OUT_CELLS, _HELD_OUT_CELLS_PER_SECOND * self.time_limit)
        max_held_out_rows = int(min(max(max_cells / task.output_count, _MIN_ROW_LIMIT), _MAX_HELD_OUT_ROWS))
        data = TrainingData(
            encoding, preset.hidden, task, preset, self.device, values,
            encoding.build_matrix(values, len(targets)), targets,
            rows.weights, rows.score_weights, group_ids, max_held_out_rows // len(member_folds) or 1, self._deadline,
        )  # fmt: skip
        data = self._adapt_to_table(data, member_folds)
        member_results, test_results = self._train_members(data, member_folds, test_folds)
        max_scored_cells = min(_MAX_SCORED_CELLS, _SCORED_CELLS_PER_SECOND * self.time_limit)
        options = ScoringOptions(max_scored_cells, bool(validation), self.n_jobs)
        ensemble, out_of_fold, baselines = assemble_ensemble(data, member_results, test_results, options)
        ensemble = replace(ensemble, background=synthesize_background(data.values, data.x, data.score_weights))
        summary = summarize_results(data, ensemble, test_results, out_of_fold, baselines)
        self._check_training_length(member_results, len(summary.importances) < len(encoding.used))
        summary = replace(
            summary, n_rows=training_count, n_copies=0 if validation else training_count - len(distinct_rows),
            leaks=leaks, limitations=self._limitations, uses_validation_set=bool(validation),
        )  # fmt: skip
        return FitResult(
            ensemble, summary, replace(out_of_fold, rows=rows.indices[out_of_fold.rows] - first_scored_row)
        )

    def _report_limitation(self, consequence: str) -> None:
        self._limitations.append(f"The time limit of {self.time_limit:g} s {consequence}.")
        warn(self._limitations[-1])

    def _subsample_rows(self, rows: Rows, targets: Array, table: Table, task: Task) -> tuple[Rows, Array]:
        """Keep as many rows as can be encoded well within the time limit, and a row of every class."""
        row_cells = sum(map(estimate_cells_per_row, table.columns.values()))
        max_rows = max(_INPUT_CELLS_PER_SECOND * self.time_limit / (row_cells + _ROW_OVERHEAD_CELLS), _MIN_ROW_LIMIT)
        if len(targets) <= max_rows:
            return rows, targets
        indices = np.sort(folds.sample_stratified(targets[:, 0], int(max_rows), self.rng))
        if isinstance(task, ClassificationTask):
            indices = np.union1d(indices, np.unique(targets, return_index=True)[1])
        self._report_limitation(f"allows only {len(indices):,} of the {len(targets):,} rows to be used")
        kept = np.zeros_like(rows.kept)
        kept[rows.indices[indices]] = True
        return replace(
            rows,
            kept=kept,
            score_weights=normalize_weights(rows.score_weights[indices]),
            weights=normalize_weights(rows.weights[indices]),
            time=None if rows.time is None else rows.time[indices],
            strata=None if rows.strata is None else rows.strata[indices],
        ), targets[indices]

    def _fit_encoding(
        self, table: Table, usages: Mapping[str, DeclaredUsage], rows: Rows, task: Task
    ) -> tuple[Encoding, list[Array], Preset]:
        max_one_hot_cells = _ONE_HOT_CELLS_PER_SECOND * self.time_limit
        bag_width = task.count_encoded_targets(MAX_BAG_WIDTH)
        encoding, values = fit_encoding(table.take_rows(rows.indices), usages, max_one_hot_cells, bag_width)
        preset = self.preset.scale_to_table(len(rows.indices), encoding.rank_count)
        encoded_target_count = task.count_encoded_targets(MAX_ENCODED_TARGETS)
        return replace(encoding, curves=preset.curves, encoded_target_count=encoded_target_count), values, preset

    def _make_folds(
        self, rows: Rows, strata: Array, first_occurrences: Array, group_ids: Array
    ) -> tuple[list[folds.Fold], list[folds.Fold]]:
        """Return the folds of the ensemble's members, and those of any further members that only measure it.

        Folds in time order never train on the latest rows. They measure, and the ensemble is that of shuffled folds.
        """
        member_count, test_folds = self.preset.member_count, []
        has_splitter = not isinstance(self.cv, Integral | None)
        fold_count = member_count if has_splitter else int(self.cv or member_count)
        test_rng = self.rng.spawn(1)[0]  # With its own generator, `time` does not change the ensemble.
        if has_splitter:
            test_folds = self._apply_splitter(rows)
        elif rows.time is not None:
            test_folds = folds.make_forward_folds(rows.time, fold_count, test_rng, rows.groups)
        test_folds = [folds.remove_duplicates(fold, first_occurrences) for fold in test_folds]
        if has_splitter:
            trained_row_count = len(np.unique(np.concatenate([fold.training for fold in test_folds])))
            if trained_row_count >= _MIN_TRAINED_FRACTION * len(strata):
                return test_folds, []
        # Repeated k-fold: with few folds, independent splits are drawn until there are enough members.
        member_folds = [
            fold
            for _ in range(max(member_count // fold_count, 1))
            for fold in folds.make_stratified_group_folds(group_ids, strata, fold_count, self.rng)
        ]
        return member_folds, [folds.nest_validation(f, group_ids, strata, fold_count, test_rng) for f in test_folds]

    def _apply_splitter(self, rows: Rows) -> list[folds.Fold]:
        if rows.time is not None:
            raise ValueError("time defines the folds, so with it cv must be an integer or None.")
        splits = folds.convert_splits(rows.split_with(sklearn.model_selection.check_cv(self.cv)), rows.kept)
        groups = rows.groups
        if groups is not None and any(np.isin(groups[f.training], groups[f.validation]).any() for f in splits):
            warn("cv trains on groups that it also holds out, which biases the score. Try cv=None or GroupKFold.")
        return splits

    def _find_leaks(
        self, encoding: Encoding, values: list[Array], targets: Array, rows: Array, task: Task
    ) -> dict[str, float]:
        deadline = self._get_phase_deadline(_LEAK_TIME_FRACTION)
        fractions = measure_leaks(values, targets, rows, isinstance(task, ClassificationTask), deadline)
        leaks = {encoding.used[index].name: float(fractions[index]) for index in np.flatnonzero(fractions > 0)}
        for name, fraction in leaks.items():
            warn(format_leak_message(name, fraction))
        if unchecked_count := np.isnan(fractions).sum():
            self._report_limitation(f"left {unchecked_count:,} of {len(values):,} columns unchecked for leaks")
        return leaks

    def _get_phase_deadline(self, fraction: float) -> float:
        now = time.monotonic()
        return now + fraction * (self._deadline - now)

    def _adapt_to_table(self, data: TrainingData, member_folds: list[folds.Fold]) -> TrainingData:
        deadline = self._get_phase_deadline(_PILOT_TIME_FRACTION)
        budget = ResourceBudget(resolve_thread_count(self.n_jobs), deadline, deadline, lambda _: False)
        rng = np.random.default_rng(copy.deepcopy(self.rng).integers(1 << 63))  # The members' seeds stay the same.
        return adapt_to_table(data, member_folds, rng, budget)

    def _train_members(
        self, data: TrainingData, member_folds: list[folds.Fold], test_folds: list[folds.Fold]
    ) -> tuple[list[FoldResult], list[FoldResult]]:
        """Return the results of the ensemble's members, and those that measure it, which may be the same."""
        executor = MemberExecutor(self.n_jobs, data.x.nbytes * bool(data.encoding.table_widths), self.progress)
        epochs = data.preset.steps * data.preset.batch_size / len(data.x)

        def train_folds(
            fold_list: list[folds.Fold], rng: np.random.Generator, time_fraction: float
        ) -> list[FoldResult]:
            arguments = zip(fold_list, cycle(data.preset.configs_per_fold), rng.spawn(len(fold_list)))
            deadline = self._get_phase_deadline(time_fraction * _TRAINING_TIME_FRACTION)
            results = executor.run_jobs([partial(fit_member, data, *each) for each in arguments], deadline, epochs)
            self.interruption = executor.interruption
            return results

        test_rng, member_rng = self.rng.spawn(2)
        test_results = train_folds(test_folds, test_rng, 0.4) if test_folds else []
        member_results = [] if self.interruption else train_folds(member_folds, member_rng, 1)
        if self.interruption and not (member_results := test_results or member_results):
            raise self.interruption
        return member_results, test_results or member_results

    def _check_training_length(self, results: list[FoldResult], lacks_importances: bool) -> None:
        if self.interruption:
            return
        if (steps := max(result.steps for result in results)) < min(_MIN_USEFUL_STEPS, self.preset.steps):
            self._report_limitation(f"left the model almost untrained, after {steps} steps. Raise the limit")
        elif lacks_importances:
            self._report_limitation("left some columns without an importance")
