"""One file or batch of activations, and the selection of its rows."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from deltaprop.files.tensors import upcast_bfloat16

Array = NDArray[Any]

_CHUNK_BYTES = 1 << 20  # Small enough to stay in the CPU cache while it is validated and copied.


class ShardLayout:
    """The locations of a shard's selected rows, run-length encoded so that memory is proportional to sequences."""

    def __init__(self, name: str, shape: tuple[int, ...], mask: Array | None, skip: int) -> None:
        self.name, self.has_positions, self.shape = name, len(shape) == 3, shape[:-1]
        self.n_positions = shape[1] if self.has_positions else 1
        self.first_position = 0  # The lowest position that is selected in any sequence.
        if mask is None and not skip:
            edges = np.array([0, shape[0] * self.n_positions])
        else:
            selected = (np.ones(shape[:-1], bool) if mask is None else mask != 0).reshape(shape[0], self.n_positions)
            selected[:, :skip] = False
            self.first_position = int(selected.any(axis=0).argmax()) if selected.size else 0
            edges = np.flatnonzero(np.diff(selected.ravel(), prepend=False, append=False))
        self._stops = edges[1::2]
        self._selected_counts = np.cumsum(self._stops - edges[::2])
        self.n_rows = int(self._selected_counts[-1]) if len(edges) else 0

    def drop_first_rows(self, n_rows: int) -> None:
        self._selected_counts, self.n_rows = self._selected_counts - n_rows, self.n_rows - n_rows

    def locate_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the sequence and position of each selected-row index. A 2-D shard has one position per sequence."""
        run = np.searchsorted(self._selected_counts, rows, side="right")
        flat_index = self._stops[run] - (self._selected_counts[run] - rows)
        return flat_index // self.n_positions, flat_index % self.n_positions

    def selects_same_rows(self, other: "ShardLayout") -> bool:
        return np.array_equal(self._stops, other._stops) and np.array_equal(
            self._selected_counts, other._selected_counts
        )

    def describe_row(self, row: int) -> str:
        (sequence,), (position,) = self.locate_rows(np.array([row]))
        return f"sequence {sequence}, position {position}" if self.has_positions else f"row {sequence}"


class Shard:
    """An array of (rows, width) or (sequences, positions, width)."""

    target_width = 0  # The number of trailing columns that are targets.

    def __init__(self, name: str, array: Array, mask: Array | None, skip: int, *, owns_array: bool = False) -> None:
        if array.ndim not in (2, 3) or not array.shape[-1]:
            raise ValueError(f"{name} has shape {array.shape}, not (rows, width) or (sequences, positions, width).")
        if skip and array.ndim == 2:
            raise ValueError(f"skip needs (sequences, positions, width), but {name} has shape {array.shape}.")
        if mask is not None:
            _validate_mask(name, mask, array.shape)
        self.name, self.shape, self.layout = name, array.shape, ShardLayout(name, array.shape, mask, skip)
        self.dtype = upcast_bfloat16(np.empty(0, array.dtype)).dtype.newbyteorder("=")  # That of `read_rows`.
        self._array: Array | _LazyMemmap = array
        self._owns_array = owns_array
        # A slice (whose offset is unknown), a writable map and a map of a deleted file cannot be reopened.
        is_reopenable = isinstance(array.base, mmap.mmap) and getattr(array, "mode", None) == "r"
        if is_reopenable and isinstance(array, np.memmap) and Path(array.filename or "").is_file():
            self._array = _LazyMemmap(array)

    def copy_array(self) -> None:
        """Copy the array, because its producer may overwrite it."""
        if not (self._owns_array or isinstance(self._array, _LazyMemmap)):
            self._array, self._owns_array = np.array(self._array), True

    def validate_rows(self) -> None:
        """Raise `ValueError` if a selected row contains NaN or infinity."""
        for _ in self.read_rows(np.arange(self.layout.n_rows)):
            pass

    def get_ndarray(self) -> Array | None:
        """Return the array if it is in memory and needs no selection or conversion, and otherwise None."""
        array = self._array
        is_unconverted = type(array) is np.ndarray and array.shape == (self.layout.n_rows, self.shape[-1])
        return array if is_unconverted and isinstance(array, np.ndarray) and array.dtype == self.dtype else None

    def read_rows(self, rows: Array) -> Iterator[Array]:
        """Yield copies of the selected rows with these indices in chunks. Raise `ValueError` for NaN or infinity."""
        for start in range(0, len(rows), self._rows_per_chunk):
            indices = rows[start : start + self._rows_per_chunk]
            index = self.layout.locate_rows(indices)[: len(self.shape) - 1]
            chunk = upcast_bfloat16(self._open_array()[index]).astype(self.dtype, copy=False)
            if not _is_finite(chunk):
                row, column = np.argwhere(~np.isfinite(chunk))[0]
                description = "NaN" if np.isnan(chunk[row, column]) else "infinity"
                raise ValueError(
                    f"{self.name} has {description} in {self.layout.describe_row(indices[row])}, column {column}."
                )
            yield chunk

    @property
    def _rows_per_chunk(self) -> int:
        return max(1, _CHUNK_BYTES // (self.shape[-1] * self.dtype.itemsize))

    def _open_array(self) -> Array:
        return self._array.open_map() if isinstance(self._array, _LazyMemmap) else np.asarray(self._array)


class _LazyMemmap:
    """An array that is mapped only while it is read, which bounds open files and resident pages."""

    def __init__(self, array: np.memmap[Any, Any]) -> None:
        self._path = Path(str(array.filename))
        self._arguments = array.shape, array.dtype, array.offset, array.strides
        self._file_version = self._read_file_version()

    def open_map(self) -> Array:
        if self._read_file_version() != self._file_version:
            raise ValueError(f"{self._path} has changed since it was opened.")
        with self._path.open("rb", buffering=0) as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        shape, dtype, offset, strides = self._arguments
        return np.ndarray(shape, dtype, content, offset, strides)

    def _read_file_version(self) -> tuple[int, int]:
        status = self._path.stat()
        return status.st_size, status.st_mtime_ns


def _validate_mask(name: str, mask: Array, shape: tuple[int, ...]) -> None:
    if mask.shape != shape[:-1]:
        raise ValueError(f"The mask of {name} has shape {mask.shape}, but its rows need {shape[:-1]}.")
    invalid = mask[(mask != 0) & (mask != 1)]
    if invalid.size:
        raise ValueError(f"The mask of {name} contains {invalid[0]}. Use 1 or True to keep a row, and 0 to drop it.")


def _is_finite(chunk: Array) -> bool:
    if chunk.dtype != np.float16:
        return chunk.dtype.kind != "f" or bool(np.isfinite(chunk).all())
    # NumPy does not vectorise float16. As integers, infinities and NaNs are the largest values of either sign.
    return bool(chunk.view(np.int16).max() < 0x7C00 and chunk.view(np.uint16).max() < 0xFC00)
