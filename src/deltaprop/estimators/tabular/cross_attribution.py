"""Divide the inputs of each cross among its columns, by their exact Shapley values.

A cross is a table lookup on two or three columns, so it has no derivative, but its few coalitions can be enumerated.
"""

import math
from collections.abc import Sequence

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.encoding import Encoding
from deltaprop.estimators.tabular.keys import Key, combine_levels, find_sorted


class CrossAttribution:
    """One cross, between each of a block's rows and each background row.

    Attributes:
        table_index: The index of its table among a member's.
        inputs: Its range of the networks' inputs.
        columns: Its columns, as indices in `Encoding.used`.
    """

    def __init__(self, encoding: Encoding, key_index: int, rows: Sequence[Array], background: Sequence[Array]) -> None:
        key, self.table_index = encoding.keys[key_index], len(encoding.target_encoded_indices) + key_index
        self.inputs, self.columns = slice(*encoding.table_starts[self.table_index :][:2]), key.columns
        count = len(self.columns)
        is_present = (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(bool)  # (coalitions, columns)
        self._levels = _find_coalition_levels(key, is_present, rows, background)
        weights = np.array([*(1 / (count * math.comb(count - 1, size)) for size in range(count)), 0], np.float32)
        sizes = is_present.sum(axis=1, keepdims=True)
        self._coefficients = np.where(is_present, weights[sizes - 1], -weights[sizes])

    def decompose_terms(self, table: Array, multipliers: Array) -> Array:
        """Return (rows, background rows, columns). `multipliers` is (rows, background rows, inputs of the cross)."""
        inputs = table[self._levels]
        # Relative to the background row, a column that changes no input gets exactly 0.
        payoffs = np.einsum("srbi,rbi->rbs", inputs - inputs[0], multipliers)
        return np.asarray(np.einsum("rbs,sc->rbc", payoffs, self._coefficients))


def list_cross_indices(encoding: Encoding) -> list[int]:
    """Return the indices in `encoding.keys` of the keys with several columns."""
    return [index for index, key in enumerate(encoding.keys) if len(key.columns) > 1]


def build_cross_mask(encoding: Encoding) -> Array:
    """Return whether each input belongs to a cross."""
    inputs = np.concatenate([np.empty(0, np.intp), *encoding.inputs_by_column])
    return np.bincount(inputs, minlength=encoding.width) > 1


def _find_coalition_levels(key: Key, is_present: Array, rows: Sequence[Array], background: Sequence[Array]) -> Array:
    """Return (coalitions, rows, background rows). A column that is not present has the background row's value."""
    levels = [
        np.where(
            is_present[:, key.columns.index(part.column), None, None],
            part.find_levels(rows)[:, None],
            part.find_levels(background),
        )
        for part in key.parts
    ]
    return find_sorted(key.codes, combine_levels(levels, [len(part.values) for part in key.parts]))
