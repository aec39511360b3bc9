"""Find columns that determine the target by themselves."""

import math
import time
from collections.abc import Sequence

import numpy as np
import scipy

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.duplicates import iter_column_blocks

_MAX_ROWS, _MIN_ROWS = 2000, 30
_MIN_EXPLAINED_FRACTION = 0.98
_MIN_PRESENT_FRACTION = 0.1
_FALSE_ALARM_PROBABILITY = 1e-3  # For a whole table of independent columns.


def measure_leaks(columns: Sequence[Array], targets: Array, rows: Array, are_classes: bool, deadline: float) -> Array:
    """Return for each column the fraction of a target that it explains if that is a leak, and otherwise 0.

    When the rows are sorted by a leaking column, each has nearly the target of the previous row. That holds for any
    function of the target, categorical ones included, and needs no model. Numeric targets are compared by rank.

    Args:
        columns: The values of each column, with NaN for a missing one.
        targets: (rows, targets): class indices or numbers.
        rows: The indices of distinct rows, in random order.
        are_classes: Whether `targets` holds class indices.
        deadline: On the `time.monotonic` clock. A column that has not been checked by then gets NaN.
    """
    fractions = np.zeros((targets.shape[1], len(columns)))
    min_evidence = math.log(max(len(columns), 1) / _FALSE_ALARM_PROBABILITY)
    for target, target_fractions in zip(targets.T, fractions, strict=True):
        sample, start = rows[_sample_rare_values_first(target[rows], are_classes)], 0
        for block in iter_column_blocks([column[sample] for column in columns], len(sample)):
            if start and time.monotonic() > deadline:
                target_fractions[start:] = np.nan
                break
            explained = _compute_explained_fractions(block, target[sample], are_classes, min_evidence)
            # A copy of the target is still a leak if some of its values are missing.
            is_present = ~np.isnan(block)
            present_fractions = is_present.mean(axis=1)
            for index in np.flatnonzero((present_fractions >= _MIN_PRESENT_FRACTION) & (present_fractions < 1)):
                values, present_target = block[None, index, is_present[index]], target[sample[is_present[index]]]
                (fraction,) = _compute_explained_fractions(values, present_target, are_classes, min_evidence)
                explained[index] = max(explained[index], fraction)
            target_fractions[start : start + len(block)] = explained * (explained >= _MIN_EXPLAINED_FRACTION)
            start += len(block)
    return np.asarray(np.where(fractions.any(axis=0, where=fractions > 0), np.fmax.reduce(fractions), fractions.max(0)))


def _sample_rare_values_first(target: Array, are_classes: bool) -> Array:
    """Return the sorted indices of up to `_MAX_ROWS` rows, in which rare values of `target` are well represented."""
    values, inverse, counts = np.unique(target, return_inverse=True, return_counts=True)
    strata = inverse if are_classes else (target == values[counts.argmax()]).astype(np.intp)
    order = np.argsort(strata, kind="stable")
    ranks_in_stratum = np.empty_like(order)
    ranks_in_stratum[order] = np.arange(len(order)) - np.searchsorted(strata[order], strata[order])
    # Of very many classes, some are taken with ten rows each rather than all with one.
    return np.sort(np.lexsort((strata, ranks_in_stratum // 10))[:_MAX_ROWS])


def _compute_explained_fractions(block: Array, target: Array, are_classes: bool, min_evidence: float) -> Array:
    """Return 1 for a row of `block` that sorts `target` perfectly, and about 0 for an independent one.

    `min_evidence` is the negative log of the probability below which an order is not attributed to chance.
    """
    _, value_indices, counts = np.unique(target, return_inverse=True, return_counts=True)
    row_count, value_count = len(target), len(counts)
    log_permutation_count = scipy.special.gammaln(row_count + 1) - scipy.special.gammaln(counts + 1).sum()
    if row_count < _MIN_ROWS or log_permutation_count < min_evidence or (are_classes and 2 * value_count >= row_count):
        return np.zeros(len(block))
    orders = np.argsort(block, kind="stable")
    if not are_classes:
        ranks = counts.cumsum() - counts / 2
        roughness = np.square(np.diff(ranks[value_indices][orders])).sum(axis=1)
        min_roughness, random_roughness = np.square(np.diff(ranks)).sum(), 2 * row_count * ranks[value_indices].var()
        return np.asarray(1 - (roughness - min_roughness) / (random_roughness - min_roughness))
    # A perfect column changes class `value_count - 1` times, or once more if one class lies on both sides of others.
    extra_changes = np.count_nonzero(np.diff(value_indices[orders]), axis=1) - (value_count - 1)
    random_extra_changes = row_count - np.square(counts).sum() / row_count - (value_count - 1)
    log_sequence_count = value_count * math.log(value_count) + math.log(row_count * value_count) * (extra_changes > 0)
    fractions = 1 - (extra_changes - 1).clip(0) / max(random_extra_changes - 1, 1e-9)
    return np.asarray(fractions * (log_permutation_count - log_sequence_count >= min_evidence))
