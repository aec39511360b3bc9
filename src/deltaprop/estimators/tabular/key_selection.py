"""Choose keys greedily, by how well their levels predict the residuals of rows in other folds."""

import heapq
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, zip_longest
from typing import NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.calendar import CALENDAR_FIELDS
from deltaprop.estimators.tabular.categories import UNSEEN
from deltaprop.estimators.tabular.columns import Category, Date, Number, UsedColumn
from deltaprop.estimators.tabular.keys import KeyPart, combine_levels, fit_key_part
from deltaprop.estimators.tabular.random_effects import LevelSums

SELECTION_FOLD_COUNT, MAX_KEY_COUNT = 4, 6

_MAX_PART_COUNT = 3
_MIN_ROWS_PER_LEVEL = 1.5
_MIN_CROSS_LEVELS = 24  # The networks learn a smaller cross from its columns.
_MIN_GAIN, _MIN_Z_SCORE = 0.004, 4.5
_DISCOUNT_PER_PART = 0.8  # The best of many crosses has an inflated gain, and new rows more often lack its level.
_MIN_SUBSET_GAIN = 0.5
_RESCORED_COUNT, _EXTENDED_COUNT = 24, 2
_MAX_DENSE_CODES_PER_ROW = 32


class _Candidate(NamedTuple):
    """`fields` are indices of the selector's parts. `gain` is the fraction of the squared residuals that it removes."""

    gain: float
    fields: tuple[int, ...]


def select_keys(
    columns: Sequence[UsedColumn],
    values: Sequence[Array],
    residuals: Array,
    weights: Array,
    fold_indices: Array,
    max_pair_count: int,
    deadline: float,
) -> list[list[tuple[int, str]]]:
    """Return the column indices and field names of each key that predicts `residuals` significantly, the best first.

    Args:
        columns: The used columns.
        values: Those of each column.
        residuals: (rows, encoded targets), of a model that has no keys.
        weights: Of each row, with a mean of 1.
        fold_indices: Of each row, below `SELECTION_FOLD_COUNT`. A row is never predicted from its own fold.
        max_pair_count: The number of pairs to score. Those of the fields with most levels come first.
        deadline: On the `time.monotonic` clock. No candidate is scored after it.
    """
    fields = _list_fields(columns, values, max_pair_count, deadline)
    selector = _KeySelector(fields, [part.find_levels(values) for part in fields], weights, fold_indices)
    pairs = ((first, second) for second in range(len(fields)) for first in range(second))
    candidates: list[tuple[int, ...]] = [*((index,) for index in range(len(fields))), *islice(pairs, max_pair_count)]
    keys: list[list[tuple[int, str]]] = []
    while len(keys) < MAX_KEY_COUNT and (ranked := selector.rank_candidates(candidates, residuals, deadline)):
        extensions = [
            tuple(sorted((*candidate.fields, index)))
            for candidate in ranked[:_EXTENDED_COUNT]
            for index in range(min(len(fields), math.isqrt(2 * max_pair_count)))
            if len(candidate.fields) < _MAX_PART_COUNT and index not in candidate.fields
        ]
        extended = selector.rank_candidates(dict.fromkeys(extensions), residuals, deadline)
        ranked = list(dict.fromkeys(sorted(ranked + extended, key=_get_priority)))
        best = _prefer_coarser_key(ranked)
        _, levels = selector.find_levels(best.fields)
        keys.append([selector.parts[index][:2] for index in best.fields])
        residuals = residuals - LevelSums(levels, residuals, weights, fold_indices).estimate_row_effects()
        candidates = [candidate.fields for candidate in ranked[:_RESCORED_COUNT] if candidate != best]
    return keys


def _get_priority(candidate: _Candidate) -> float:
    return -candidate.gain * _DISCOUNT_PER_PART ** len(candidate.fields)


def _prefer_coarser_key(ranked: list[_Candidate]) -> _Candidate:
    """Return the best candidate, or a subset of its fields with much of its gain, which also covers unseen crosses."""
    best = ranked[0]
    subsets = [other for other in ranked if set(other.fields) <= set(best.fields)]
    return min((other for other in subsets if other.gain >= _MIN_SUBSET_GAIN * best.gain), key=lambda c: len(c.fields))


def _list_fields(
    columns: Sequence[UsedColumn], values: Sequence[Array], max_count: int, deadline: float
) -> list[KeyPart]:
    """Return fields of categories, dates and numbers in turn, each type by falling level count."""
    parts_by_type = [
        heapq.nlargest(max_count, _iter_fields(columns, values, cls, deadline), lambda part: len(part.values))
        for cls in (Category, Date, Number)
    ]
    return [part for parts in zip_longest(*parts_by_type) for part in parts if part][:max_count]


def _iter_fields(
    columns: Sequence[UsedColumn], values: Sequence[Array], cls: type[UsedColumn], deadline: float
) -> Iterator[KeyPart]:
    """Yield each field whose values recur, of the columns of type `cls`."""
    for index, (column, column_values) in enumerate(zip(columns, values, strict=True)):
        if type(column) is not cls:
            continue
        for field in CALENDAR_FIELDS if isinstance(column, Date) else ("value",):
            if time.monotonic() > deadline:
                return
            part = fit_key_part(index, field, values)
            if 1 < len(part.values) <= len(column_values) / _MIN_ROWS_PER_LEVEL:
                yield part


@dataclass
class _KeySelector:
    parts: list[KeyPart]
    levels: list[Array]
    weights: Array
    fold_indices: Array

    def find_levels(self, fields: tuple[int, ...]) -> tuple[Array, Array]:
        """Return the distinct codes of the cross of `fields`, and each row's index in them or `UNSEEN`."""
        counts = [len(self.parts[index].values) for index in fields]
        codes = combine_levels([self.levels[index] for index in fields], counts)
        if (code_count := math.prod(counts)) > _MAX_DENSE_CODES_PER_ROW * len(codes):
            distinct, levels = np.unique(np.append(codes, UNSEEN), return_inverse=True)
            return distinct[1:], levels[:-1] - 1
        is_present, level_by_code = np.zeros(code_count + 1, bool), np.empty(code_count + 1, np.intp)
        is_present[codes] = True
        distinct = np.flatnonzero(is_present[:-1])
        level_by_code[distinct], level_by_code[UNSEEN] = np.arange(len(distinct)), UNSEEN
        return distinct, level_by_code[codes]

    def rank_candidates(
        self, candidates: Iterable[tuple[int, ...]], residuals: Array, deadline: float
    ) -> list[_Candidate]:
        """Return the candidates with a significant gain, the best first."""
        ranked, total = [], self.weights @ np.square(residuals).sum(axis=1)
        for fields in candidates:
            if time.monotonic() > deadline:
                break
            counts = [len(self.parts[index].values) for index in fields]
            is_calendar_field = len(fields) == 1 and self.parts[fields[0]].field != "value"
            if not (is_calendar_field or _MIN_CROSS_LEVELS <= math.prod(counts) < 1 << 53):
                continue
            codes, levels = self.find_levels(fields)
            if len(fields) > 1 and not max(counts) < len(codes) <= len(levels) / _MIN_ROWS_PER_LEVEL:
                continue
            gain, z_score = LevelSums(levels, residuals, self.weights, self.fold_indices).measure_gain()
            if gain > _MIN_GAIN * total and z_score > _MIN_Z_SCORE:
                ranked.append(_Candidate(float(gain / total), fields))
        return sorted(ranked, key=_get_priority)
