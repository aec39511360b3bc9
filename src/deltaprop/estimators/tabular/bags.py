"""Columns whose values are sparse vectors: free text, and a sparse matrix. An embedding bag makes inputs of them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from scipy.sparse import csr_array, issparse

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.ngrams import FIRST_CHARACTER_HASH, HASH_COUNT, count_ngrams, count_words

MAX_BAG_WIDTH = 128
"""With more classes than this, the most frequent ones are encoded."""

BAG_FOLD_COUNT = 4
_MIN_UNIQUE_TEXTS, _MIN_UNIQUE_FRACTION, _MIN_MEAN_WORD_COUNT, _MAX_SAMPLED_TEXTS = 20, 0.25, 2.5, 500
_MIN_ROWS_PER_ENTRY, _MAX_TABLE_ROWS, _MAX_TABLE_CELLS = 2, 1 << 17, 1 << 21
_MAX_VALUE = 1e3
_RIDGE_PENALTY, _MAX_ITERATIONS, _MIN_IMPROVEMENT, _MAX_STALE_ITERATIONS = 0.5, 50, 2e-3, 3


@dataclass(frozen=True)
class Bag:
    """A row's inputs are the sum of a table's rows, weighted by the row's sparse vector."""

    name: str

    usage: ClassVar[str]
    rank_count: ClassVar[int] = 0
    direct_input_count: ClassVar[int] = 0
    has_target_encoding: ClassVar[bool] = False


@dataclass(frozen=True)
class Text(Bag):
    """The vector is the TF-IDF of the n-grams with the sorted `hashes`. No text is stored.

    `text_counts` has, for each hash, the number of training rows with it, of `row_count`.
    """

    hashes: list[int]
    text_counts: list[int]
    row_count: int

    usage: ClassVar[str] = "text"

    def vectorize_texts(self, texts: Sequence[str], codes: Array) -> csr_array:
        """Return the vector of each row. `codes` has its index in `texts`."""
        return self.weight_counts(count_ngrams(texts))[codes]

    def weight_counts(self, counts: csr_array) -> csr_array:
        """Return sublinear TF-IDF, in which the words and the character n-grams each have a norm of 1."""
        columns, text_count = self._column_by_hash[counts.indices], counts.shape[0]
        rows = np.repeat(np.arange(text_count, dtype=np.int32), np.diff(counts.indptr))
        values = (1 + np.log(counts.data)) * self._inverse_frequencies[columns]
        # Unknown n-grams count in the norm. Otherwise a new text would have larger values than a training text.
        parts = 2 * rows + (counts.indices >= FIRST_CHARACTER_HASH)
        values /= np.sqrt(np.bincount(parts, np.square(values)))[parts]
        is_known = columns >= 0
        return csr_array((values[is_known], (rows[is_known], columns[is_known])), (text_count, len(self.hashes)))

    @cached_property
    def _column_by_hash(self) -> Array:
        columns = np.full(HASH_COUNT, -1, np.int32)
        columns[self.hashes] = np.arange(len(self.hashes))
        return columns

    @cached_property
    def _inverse_frequencies(self) -> Array:
        """The last is for unknown n-grams."""
        return np.asarray(1 + np.log((1 + self.row_count) / (1 + np.append(self.text_counts, 1))), np.float32)


@dataclass(frozen=True)
class SparseBlock(Bag):
    """The vector is a row of a sparse X of `column_count` columns: those at `indices`, divided by `scales`."""

    column_count: int
    indices: list[int]
    scales: list[float]

    usage: ClassVar[str] = "sparse"

    def scale_matrix(self, matrix: csr_array) -> csr_array:
        """A missing value counts as 0."""
        indices, scales = self._arrays
        vectors = matrix[:, indices]
        with np.errstate(over="ignore"):
            values = np.nan_to_num(vectors.data / scales[vectors.indices]).clip(-_MAX_VALUE, _MAX_VALUE)
        return csr_array((values.astype(np.float32), vectors.indices, vectors.indptr), vectors.shape)

    @cached_property
    def _arrays(self) -> tuple[Array, Array]:
        return np.array(self.indices), np.array(self.scales)


def is_free_text(texts: Sequence[str], codes: Array) -> bool:
    """Return whether the rows' texts have several words on average, and are too often unique to be categories."""
    counts = np.bincount(codes, minlength=len(texts)) * np.array(list(map(bool, texts)))
    if np.count_nonzero(counts == 1) < max(_MIN_UNIQUE_TEXTS, _MIN_UNIQUE_FRACTION * counts.sum()):
        return False
    sample = np.flatnonzero(counts)[:: len(texts) // _MAX_SAMPLED_TEXTS or 1].tolist()
    return bool(count_words([texts[index] for index in sample]).mean() >= _MIN_MEAN_WORD_COUNT)


def fit_text(name: str, texts: Sequence[str], codes: Array, bag_width: int) -> tuple[Text, csr_array] | None:
    """Return the column and its rows' vectors, or `None` if no n-gram recurs."""
    counts = count_ngrams(texts)
    row_counts = np.repeat(np.bincount(codes, minlength=len(texts)), np.diff(counts.indptr))
    text_counts = np.bincount(counts.indices, row_counts).astype(int)
    if not len(hashes := _select_frequent_entries(text_counts, bag_width)):
        return None
    column = Text(name, hashes.tolist(), text_counts[hashes].tolist(), len(codes))
    return column, column.weight_counts(counts)[codes]


def fit_sparse_block(name: str, matrix: csr_array, bag_width: int) -> tuple[SparseBlock, csr_array]:
    """Return the column and its rows' vectors.

    Only columns with values above 1 get a scale of their own, so that TF-IDF and indicators keep their proportions.
    """
    indices = np.union1d(_select_frequent_entries(np.bincount(matrix.indices), bag_width), 0)  # Never empty.
    vectors = matrix[:, indices]
    magnitudes, scales = np.nan_to_num(np.abs(vectors.data)), np.zeros(len(indices))
    np.maximum.at(scales, vectors.indices, magnitudes)
    scales = scales.clip(min(scales.max(), 1) or 1)
    row_norm = np.sqrt(np.square(magnitudes / scales[vectors.indices]).sum() / matrix.shape[0]) or 1
    with np.errstate(over="ignore"):
        column = SparseBlock(name, matrix.shape[1], indices.tolist(), np.nan_to_num(scales * row_norm).tolist())
    return column, column.scale_matrix(matrix)


def _select_frequent_entries(row_counts: Array, bag_width: int) -> Array:
    """Return the sorted indices of the vectors' most frequent entries, as many as a table may have rows."""
    indices = np.flatnonzero(row_counts >= _MIN_ROWS_PER_ENTRY)
    max_count = min(_MAX_TABLE_ROWS, _MAX_TABLE_CELLS // bag_width)
    return np.sort(indices[np.argsort(-row_counts[indices], kind="stable")[:max_count]])


def reduce_to_scalars(values: Sequence[Any]) -> list[Array]:
    """Replace each sparse column by a random projection, which is equal only for equal rows."""
    rng = np.random.default_rng(0)
    return [csr_array(column) @ rng.random(column.shape[1]) if issparse(column) else column for column in values]


def fit_bag_table(
    vectors: csr_array, targets: Array, weights: Array, fold_indices: Array, deadline: float
) -> tuple[Array, Array]:
    """Return a table, (vector size, encoded targets), and these rows' own inputs, which come from the other folds.

    The table is the mean of a ridge regression for each fold. Conjugate gradients solve all of them at once, and stop
    when the out-of-fold error does not fall, which regularises a noisy target further. Each iterate is shrunk by the
    factor that minimises that error, because with a weak signal even the first one is worse than a constant.

    Args:
        vectors: One for each row.
        targets: (rows, encoded targets), standardised.
        weights: Of each row, with a mean of 1.
        fold_indices: Of each row, below `BAG_FOLD_COUNT`.
        deadline: On the `time.monotonic` clock. No iteration but the first starts after it.
    """
    (row_count, width), vector_size = targets.shape, vectors.shape[1]
    # Arrays have a column for each pair of a fold and a target.
    fold_weights = (weights[:, None] * (fold_indices[:, None] != np.arange(BAG_FOLD_COUNT))).astype(np.float32)
    row_weights, fold_targets = fold_weights.repeat(width, axis=1), np.tile(targets, BAG_FOLD_COUNT).astype(np.float32)

    def sum_products(first: Array, second: Array) -> Array:
        return np.asarray(np.einsum("ij,ij->j", first, second))

    fold_targets -= sum_products(row_weights, fold_targets) / row_weights.sum(axis=0).clip(1e-9)
    residuals = vectors.T @ (row_weights * fold_targets)
    solution, direction, predictions = np.zeros_like(residuals), residuals.copy(), np.zeros_like(fold_targets)
    squared_norms = sum_products(residuals, residuals)
    table, row_inputs = np.zeros((vector_size, width), np.float32), np.zeros((row_count, width), np.float32)
    total_error = weights @ np.square(targets).sum(axis=1)
    min_error, stale_count = total_error, 0
    for _ in range(_MAX_ITERATIONS):
        projected = vectors @ direction
        product = vectors.T @ (row_weights * projected) + _RIDGE_PENALTY * direction
        step_sizes = squared_norms / sum_products(direction, product).clip(1e-30)
        solution += step_sizes * direction
        predictions += step_sizes * projected
        residuals -= step_sizes * product
        previous_norms, squared_norms = squared_norms, sum_products(residuals, residuals)
        direction = residuals + squared_norms / previous_norms.clip(1e-30) * direction

        held_out = predictions.reshape(row_count, BAG_FOLD_COUNT, width)[np.arange(row_count), fold_indices]
        covariance, variance = (weights @ (held_out * each).sum(axis=1) for each in (targets, held_out))
        factor = np.float32(np.clip(covariance / max(variance, 1e-30), 0, 1))
        error = total_error - 2 * factor * covariance + factor**2 * variance
        stale_count = 0 if error < (1 - _MIN_IMPROVEMENT) * min_error else stale_count + 1
        if error < min_error:
            min_error, row_inputs = error, factor * held_out
            table = factor * solution.reshape(vector_size, BAG_FOLD_COUNT, width).mean(axis=1)
        if stale_count == _MAX_STALE_ITERATIONS or time.monotonic() > deadline:
            break
    return table, row_inputs
