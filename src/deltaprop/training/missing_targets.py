"""Convert between the missing targets that users write, NaN or masked entries, and the sentinel that kernels read."""

from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.layers.loss import MISSING_TARGET

_SENTINEL = np.float32(MISSING_TARGET)


def fill_masked_entries(y: Any) -> Any:
    """Return a masked array of real numbers, or a list with such rows, with NaN for its masked entries."""
    if isinstance(y, list | tuple) and any(map(np.ma.isMaskedArray, y)):
        return list(map(fill_masked_entries, y))
    return np.where(y.mask, np.nan, y.data) if np.ma.is_masked(y) and y.dtype.kind in "biuf" else y


def encode_missing_targets(name: str, targets: Array) -> Array:
    """Return `targets`, or a copy with MISSING_TARGET for NaN."""
    with np.errstate(over="ignore"):
        is_reserved = targets.astype(np.float32, copy=False) == _SENTINEL
    if is_reserved.any():
        row_index = np.argwhere(is_reserved)[0, 0]
        raise ValueError(f"{name} has {_SENTINEL} in row {row_index}, a value that MaskedCost reserves. Scale {name}.")
    is_missing = np.isnan(targets)
    return np.where(is_missing, _SENTINEL, targets) if is_missing.any() else targets


def decode_missing_targets(targets: Array) -> Array:
    """Invert `encode_missing_targets`."""
    is_missing = targets == _SENTINEL
    return np.where(is_missing, np.nan, targets) if is_missing.any() else targets
