"""Read inputs and labels from array files, with errors that name the file."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.files.arrays import read_array

_BLOCK_VALUES = 1 << 18


def iter_blocks(array: Array) -> Iterator[Array]:
    """Yield views of consecutive rows, so that no temporary is as large as the file."""
    row_count = max(1, _BLOCK_VALUES // array[:1].size)
    return (array[start : start + row_count] for start in range(0, len(array), row_count))


def read_inputs(path: Path, input_size: int | None = None, *, flatten: bool = True) -> Array:
    """Return finite numbers. With `flatten`, each sample is one row."""
    array = _read_samples(path, "biuf", "real numbers")
    if input_size not in (None, array[0].size):
        raise ValueError(f"{path} has shape {array.shape}, but the model takes {input_size} values for each sample.")
    return array.reshape(len(array), -1) if flatten else array


def read_labels(path: Path, row_count: int, *, allow_nan: bool = False) -> Array:
    """Return a vector of numbers or strings, or a matrix if each sample has several targets."""
    array = _read_samples(path, "biufSU", "real numbers or strings", allow_nan)
    if len(array) != row_count:
        raise ValueError(f"{path} has {len(array):,} rows of labels, but the data has {row_count:,} rows.")
    if array.dtype.kind == "S":
        try:
            array = np.strings.decode(array, "utf-8")
        except UnicodeDecodeError as error:
            raise ValueError(f"{path} has the label {error.object!r}, which is not UTF-8. Save it as str.") from None
    return array.reshape(row_count) if array.size == row_count else array.reshape(row_count, -1)


def _read_samples(path: Path, dtype_kinds: str, expected: str, allow_nan: bool = False) -> Array:
    array = np.asarray(read_array(path))
    if array.dtype.kind not in dtype_kinds:
        raise ValueError(f"{path} must contain {expected}, not {array.dtype}.")
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{path} contains no samples: its shape is {array.shape}.")
    start = 0
    for block in iter_blocks(array) if array.dtype.kind == "f" else ():
        if (is_invalid := np.isinf(block) if allow_nan else ~np.isfinite(block)).any():
            row = start + np.argwhere(is_invalid)[0, 0]
            raise ValueError(f"{path} has NaN or infinity in row {row}. Impute the value, or drop the row.")
        start += len(block)
    return array
