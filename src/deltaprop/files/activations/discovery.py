"""Find the files of a data set, and open one."""

import re
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from deltaprop.files.activations.shard import Array
from deltaprop.files.arrays import read_array
from deltaprop.files.tensors import map_tensors

_SUFFIXES = (".npy", ".safetensors")


def sort_naturally(paths: Iterable[Path]) -> list[Path]:
    """Sort by name, with 2 before 10."""

    def split_name(path: Path) -> tuple[list[str | int], Path]:
        return [int(part) if i % 2 else part for i, part in enumerate(re.split("([0-9]+)", str(path)))], path

    return sorted(paths, key=split_name)


def find_files(directory: Path, pattern: str) -> list[Path]:
    """Return the files in `directory` that match `pattern`. Hidden files, such as temporary ones, are excluded."""
    if Path(pattern).is_absolute():
        directory, pattern = Path(Path(pattern).anchor), str(Path(*Path(pattern).parts[1:]))
    return sort_naturally(path for path in directory.glob(pattern) if path.is_file() and not path.name.startswith("."))


def find_shards(directory: Path, pattern: str | None, exclude: Collection[Path]) -> list[Path]:
    """Return the files that match `pattern`. If any are .npy or safetensors files, return only those."""
    excluded = {path.resolve() for path in exclude}
    found = [path for path in find_files(directory, pattern or "*") if path.resolve() not in excluded]
    paths = [path for path in found if path.suffix in _SUFFIXES] or (found if pattern else [])
    if not paths:
        expected = f"file that matches {pattern!r}" if pattern else ".npy or .safetensors file"
        raise ValueError(f"{directory} contains no {expected}.")
    return paths


def open_file(path: Path) -> Array | dict[str, Array]:
    """Return a file's array, or its tensors by name."""
    if path.suffix == ".safetensors":
        return map_tensors(path)
    array = read_array(path)
    is_image_stack = array.ndim > 2 and not isinstance(array, np.memmap)  # Only IDX files are not mapped.
    return array.reshape(len(array), np.prod(array.shape[1:])) if is_image_stack else array
