"""Scale inputs and targets to unit magnitude, which the initial weights and the default learning rate assume."""

from typing import NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.workflows.arrays.inputs import iter_blocks

_MIN_PIXEL_COUNT, _MIN_ZERO_FRACTION = 64, 0.25


class ColumnScaling(NamedTuple):
    """Maps a value to (value - shift) / scale, with one shift and one scale for each column."""

    shift: Array
    scale: Array

    @property
    def needs_float64(self) -> bool:
        """Whether float32 would overflow, or round away a column's variation, as for Unix timestamps."""
        return bool(np.any((np.abs(self.shift) > 1e4 * self.scale) | (np.abs(np.log10(self.scale)) > 30)))


def fit_input_scaling(x: Array) -> ColumnScaling:
    """Standardise each column, but divide pixels by their maximum, which preserves the zeros that kernels skip."""
    maximum = x.max(axis=0).astype(np.float64)
    # Pixel columns have a common range, unlike the indicators and amounts of a sparse table.
    if x.shape[1] >= _MIN_PIXEL_COUNT and x.min() == 0 and 0 < maximum.max() <= 2 * np.median(maximum):
        nonzero_count = sum(map(np.count_nonzero, iter_blocks(x)))
        if nonzero_count <= (1 - _MIN_ZERO_FRACTION) * x.size:
            return ColumnScaling(np.zeros_like(maximum), np.full_like(maximum, maximum.max()))
    return fit_standardization(x)


def fit_standardization(x: Array) -> ColumnScaling:
    """Return each column's mean and standard deviation. A constant column is only shifted."""
    minimum, maximum = x.min(axis=0).astype(np.float64), x.max(axis=0).astype(np.float64)
    varies = minimum < maximum
    magnitude = np.where(varies, np.maximum(maximum, -minimum), 1)  # Divided by this, no square overflows.
    mean = sum((block / magnitude).sum(axis=0) for block in iter_blocks(x)) / len(x)
    variance = sum(np.square(block / magnitude - mean).sum(axis=0) for block in iter_blocks(x)) / len(x)
    return ColumnScaling(np.where(varies, mean * magnitude, minimum), np.where(varies, variance**0.5 * magnitude, 1))
