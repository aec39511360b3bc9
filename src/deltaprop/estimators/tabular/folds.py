"""Split the rows into each member's training and validation sets."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from deltaprop.backends.ops import Array


class Fold(NamedTuple):
    """Row indices. Early stopping watches `validation`, and the fold is scored on `test`, or else on `validation`."""

    training: Array
    validation: Array
    test: Array | None = None


def merge_groups(first_occurrences: Array, groups: Array) -> Array:
    """Return a group id for each row, equal for the rows that duplicates or `groups` connect."""
    row_count = len(groups)
    node_count = row_count + groups.max() + 1
    edges = coo_array((np.ones(row_count), (first_occurrences, row_count + groups)), shape=(node_count, node_count))
    return np.asarray(connected_components(edges, directed=False)[1][first_occurrences])


def assign_fold_indices(group_ids: Array, strata: Array, fold_count: int, rng: np.random.Generator) -> Array:
    """Return an index below `fold_count` for each row, equal within a group, with balanced sizes and strata."""
    _, first_rows, row_groups, sizes = np.unique(group_ids, return_index=True, return_inverse=True, return_counts=True)
    fold_count, group_count = min(fold_count, len(sizes)), len(sizes)
    shuffled = rng.permutation(group_count)
    order = shuffled[np.lexsort((strata[first_rows[shuffled]], -sizes[shuffled]))]
    assignments = rng.permuted(np.tile(np.arange(fold_count), (-(-group_count // fold_count), 1)), axis=1)
    group_folds = np.empty(group_count, np.intp)
    group_folds[order] = assignments.ravel()[:group_count]
    return np.asarray(group_folds[row_groups])


def sample_stratified(strata: Array, count: int, rng: np.random.Generator) -> Array:
    """Return up to `count` indices in random order, evenly spaced in the sorted `strata` to keep their distribution."""
    shuffled = rng.permutation(len(strata))
    if count >= len(strata):
        return shuffled
    positions = ((np.arange(count) + rng.random()) * (len(strata) / count)).astype(np.intp)
    return rng.permutation(shuffled[np.argsort(strata[shuffled], kind="stable")[positions]])


def make_stratified_group_folds(
    group_ids: Array, strata: Array, fold_count: int, rng: np.random.Generator
) -> list[Fold]:
    """Return `fold_count` folds, or one for each group if there are fewer groups."""
    indices = assign_fold_indices(group_ids, strata, fold_count, rng)
    if not indices.any():
        raise ValueError("Cross-validation needs at least two groups of rows, but all rows are in one.")
    return [Fold(np.flatnonzero(indices != fold), np.flatnonzero(indices == fold)) for fold in range(indices.max() + 1)]


def make_forward_folds(
    time: Array, fold_count: int, rng: np.random.Generator, groups: Array | None = None
) -> list[Fold]:
    """Return folds that train on the rows before a cutoff, with the cutoffs spread over the later half of the rows.

    Errors grow with the forecast horizon, and a model is used long after its last training row. So each row of the
    later half is held out by a random one of the folds whose cutoff it follows, not by the nearest. With `groups`, that
    fold is drawn for each group. It holds out the group's rows from its cutoff on, and trains on none of the group.
    """
    sorted_times = np.sort(time)
    later_times = sorted_times[sorted_times > sorted_times[0]]
    if not len(later_times):
        raise ValueError("time is the same in every row, so no rows come after others.")
    positions = len(time) * (fold_count + np.arange(fold_count)) // (2 * fold_count)
    cutoffs = sorted_times[positions].clip(later_times[0])
    if groups is None:
        cutoffs, end_times, draws = np.unique(cutoffs), time, 1 - rng.random(len(time))
    else:
        group_ends, group_indices = np.full(groups.max() + 1, -np.inf), np.unique(groups, return_inverse=True)[1]
        np.maximum.at(group_ends, groups, time)
        ranks = rng.permutation(group_indices.max() + 1)  # Evenly spaced draws put few groups in different folds.
        end_times, draws = group_ends[groups], ((ranks + 0.5) / len(ranks))[group_indices]
    fold_indices = np.ceil(draws * np.searchsorted(cutoffs, end_times, side="right")) - 1
    folds = [
        Fold(
            np.flatnonzero((time < cutoffs[index]) & (fold_indices != index)),
            np.flatnonzero((time >= cutoffs[index]) & (fold_indices == index)),
        )
        for index in np.unique(fold_indices[fold_indices >= 0]).astype(np.intp)
    ]
    if not (folds := [fold for fold in folds if len(fold.training)]):
        raise ValueError("groups and time leave no fold: no group has rows that are later than those of another group.")
    return folds


def convert_splits(splits: Iterable[tuple[Array, Array]], is_kept: Array) -> list[Fold]:
    """Return the folds of a scikit-learn splitter, which indexes all input rows, as indices among the kept rows."""
    all_rows, kept_indices, folds = np.arange(len(is_kept)), np.cumsum(is_kept) - 1, []
    for split in splits:
        training, validation = (kept_indices[rows[is_kept[rows]]] for rows in map(all_rows.__getitem__, split))
        if np.isin(training, validation).any():
            raise ValueError("cv gave a fold that trains on rows which it also holds out.")
        folds.append(Fold(training, validation))
    if not folds or not all(len(fold.training) and len(fold.validation) for fold in folds):
        raise ValueError("cv must give at least one fold, and each needs rows to train on and rows to hold out.")
    return folds


def remove_duplicates(fold: Fold, first_occurrences: Array) -> Fold:
    """Remove the duplicates of validation rows from the training rows."""
    training = fold.training[~np.isin(first_occurrences[fold.training], first_occurrences[fold.validation])]
    if not len(training):
        raise ValueError("A fold has nothing to train on but duplicates of its held-out rows. Drop the repeated rows.")
    return Fold(training, fold.validation)


def nest_validation(fold: Fold, group_ids: Array, strata: Array, fold_count: int, rng: np.random.Generator) -> Fold:
    """Make the held-out rows a test set, and validate on a part of the training rows, as a k-fold member does."""
    indices = assign_fold_indices(group_ids[fold.training], strata[fold.training], fold_count, rng)
    training = fold.training[indices > 0] if indices.any() else fold.training
    return Fold(training, fold.training[indices == 0], fold.validation)
