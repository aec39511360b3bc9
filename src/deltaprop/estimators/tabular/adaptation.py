"""Adapt the features and the networks' size to a table, with pilot networks, before the members train."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.columns import BINS, Category, Date, Number, UsedColumn
from deltaprop.estimators.tabular.executor import ResourceBudget
from deltaprop.estimators.tabular.folds import Fold
from deltaprop.estimators.tabular.key_selection import MAX_KEY_COUNT, SELECTION_FOLD_COUNT, select_keys
from deltaprop.estimators.tabular.keys import Key, fit_key
from deltaprop.estimators.tabular.member import fit_member
from deltaprop.estimators.tabular.presets import LONG_PILOT, SHORT_PILOT, Preset
from deltaprop.estimators.tabular.residuals import compute_pilot_residuals
from deltaprop.estimators.tabular.training_data import TrainingData

_MIN_ROWS_FOR_KEYS, _MAX_SELECTION_ROWS = 500, 100_000
_EMBEDDING_SIZE, _MIN_ROWS_PER_EMBEDDED_LEVEL = 8, 8
_MIN_ROWS_FOR_SCHEDULE = 8000  # On smaller tables, the pilots' errors are too noisy to compare.
_STEP_DIVISOR, _MAX_GAIN_FOR_SHORTENING, _MIN_GAIN_FOR_GROWTH = 4, 0.01, 0.25


def adapt_to_table(
    data: TrainingData, member_folds: Sequence[Fold], rng: np.random.Generator, budget: ResourceBudget
) -> TrainingData:
    """Return `data` with the keys that predict other rows, and with the networks and schedule that its table needs."""
    is_trained = np.zeros(len(data.x), bool)
    for fold in member_folds:
        is_trained[fold.training] = True
    rows = np.flatnonzero(is_trained)
    if len(rows) >= _MIN_ROWS_FOR_KEYS and (keys := _choose_keys(data, rows, rng, budget)):
        encoding = replace(data.encoding, keys=tuple(keys))
        data = replace(data, encoding=encoding, x=encoding.build_matrix(data.values, len(data.x)))
    if len(rows) >= _MIN_ROWS_FOR_SCHEDULE and data.preset.step_growth:
        preset = _choose_preset(data, member_folds[0], rng, budget)
        data = replace(data, preset=preset, hidden=preset.hidden)
    return data


def _choose_keys(data: TrainingData, rows: Array, rng: np.random.Generator, budget: ResourceBudget) -> list[Key]:
    encoding, sample = data.encoding, np.sort(rng.permutation(rows)[:_MAX_SELECTION_ROWS])
    sample_values = [column[sample] for column in data.values]
    fold_indices = data.partition_rows(sample, SELECTION_FOLD_COUNT, rng)

    def select_with_pilot(pilot: Preset) -> list[list[tuple[int, str]]]:
        return select_keys(
            encoding.used, sample_values, compute_pilot_residuals(data, pilot, sample, rng, budget),
            data.weights[sample], fold_indices, data.preset.max_pair_count, budget.soft_deadline,
        )  # fmt: skip

    def crosses_number(fields: list[tuple[int, str]]) -> bool:
        return len(fields) > 1 and any(type(encoding.used[column]) is Number for column, _ in fields)

    # A cross of numbers may only model what the short pilot underfits, and then it makes the members worse. The long
    # pilot cannot choose all keys, because it memorises the entities of a small table.
    if any(map(crosses_number, selected := select_with_pilot(SHORT_PILOT))):
        selected = [fields for fields in selected if not crosses_number(fields)]
        selected += [fields for fields in select_with_pilot(LONG_PILOT) if fields not in selected]
    values = [column[rows] for column in data.values] if selected else []
    keys = [fit_key(fields, values, encoding.encoded_target_count) for fields in selected[:MAX_KEY_COUNT]]
    width = _EMBEDDING_SIZE * len(data.preset.configs_per_fold[0])
    return keys + [
        replace(key, width=width, is_embedding=True)
        for key in keys
        if _needs_embedding(encoding.used[key.columns[0]], key, len(rows))
    ]


def _needs_embedding(column: UsedColumn, key: Key, row_count: int) -> bool:
    """Return whether `key` has codes that its column's inputs cannot separate, with enough rows to learn from."""
    if len(key.parts) > 1 or isinstance(column, Date) or (key.parts[0].values % 1).any():
        return False
    separated_count = column.one_hot_count if isinstance(column, Category) else BINS + 1
    return separated_count < len(key.codes) <= row_count / _MIN_ROWS_PER_EMBEDDED_LEVEL


def _choose_preset(data: TrainingData, fold: Fold, rng: np.random.Generator, budget: ResourceBudget) -> Preset:
    """Grow the preset if a member's error falls steeply with the length of training, and shorten it if that is flat."""
    task, preset, seed = data.task, data.preset, rng.integers(1 << 63)

    def measure_pilot_error(steps: int) -> float:
        """With equal seeds, the pilots have the same tables, validation rows and initial weights."""
        if time.monotonic() > budget.hard_deadline:
            return math.nan
        pilot_data = replace(data, preset=replace(preset, steps=steps), deadline=0.0)  # Skips the importances.
        result = fit_member(pilot_data, fold, [preset.pilot_config], np.random.default_rng(seed), budget)
        errors = task.compute_errors(result.outputs[0], task.encode_targets(data.targets[result.rows]))
        return float(errors @ data.weights[result.rows]) if result.steps >= steps else math.nan

    # If the deadline skips or shortens a pilot, both comparisons with its NaN are false.
    short_error, start_time = measure_pilot_error(preset.steps // _STEP_DIVISOR), time.monotonic()
    full_error, grown = measure_pilot_error(preset.steps), preset.grow_networks()
    if full_error >= (1 - _MAX_GAIN_FOR_SHORTENING) * short_error:
        return preset.shorten_schedule()
    grown_seconds = (time.monotonic() - start_time) * grown.ensemble_work / preset.network_work
    has_time = grown_seconds < data.deadline - time.monotonic()
    return grown if has_time and full_error < (1 - _MIN_GAIN_FOR_GROWTH) * short_error else preset
