"""Find the rows that are far from the rest, such as the activations of a language model's first token."""

import math
from typing import NamedTuple, Self

import numpy as np

from deltaprop.backends.ops import Array

OUTLIER_FACTOR = 4
"""An outlier is more than this many times as far from the column medians as the median row."""

REFERENCE_ROW_COUNT = 2048
"""The size of the sample from which a boundary is estimated."""

_MEDIAN_ROW_COUNT = 256


class OutlierBoundary(NamedTuple):
    """A row is an outlier if its distance from `center` exceeds `radius`."""

    center: Array
    radius: float

    @classmethod
    def from_rows(cls, rows: Array) -> Self:
        # Random indices: a fixed stride could equal the sequence length, and select only first tokens.
        indices = np.random.default_rng(0).permutation(len(rows))[:_MEDIAN_ROW_COUNT]
        center = np.median(rows[indices].astype(np.float64), axis=0)
        distances = np.linalg.norm(rows - center, axis=1)
        if not distances.any():
            return cls(center, math.inf)
        # If most rows are identical, as unmasked padding is, the others set the scale.
        return cls(center, OUTLIER_FACTOR * float(np.median(distances) or np.median(distances[distances > 0])))
