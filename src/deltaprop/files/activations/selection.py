"""Convert files and batches to shards: select the tensor, pair it with its mask, and validate shapes and dtypes."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.files.activations.discovery import open_file
from deltaprop.files.activations.pairing import PairedShard
from deltaprop.files.activations.shard import Array, Shard
from deltaprop.files.tensors import convert_to_array, upcast_bfloat16

DEFAULT_MASK_KEY = "deltaprop.mask"  # Of the batches and cached shards of `ModelActivations`.


class ShardIterator(Iterator[Shard]):
    """Converts each `(name, item)` to a shard. An item is a path, an array or named arrays.

    Unlike a generator, it continues with the next item after an exception.
    """

    def __init__(
        self,
        items: Iterable[tuple[str, Any]],
        key: str | int | None,
        mask: str | int | list[Any] | Array | None,  # A key, one mask for each shard, or one for all of them.
        skip: int,
        target_key: str | int | None = None,
    ) -> None:
        self._items, self.key, self.mask, self.skip = enumerate(items), key, mask, skip
        self.target_key = target_key
        self._first_shards: dict[str, Shard] = {}
        self._shard_count = self._sequence_count = 0

    def __next__(self) -> Shard:
        if (entry := next(self._items, None)) is None:
            self._validate_mask_length()
            raise StopIteration
        index, (name, item) = entry
        self._shard_count = index + 1
        content = open_file(item) if isinstance(item, Path) else item
        array, first_sequence = self._select_array(name, content), self._sequence_count
        self._sequence_count += len(array) if array.ndim else 0
        shard = Shard(name, array, self._select_mask(name, content, index, first_sequence, array), self.skip)
        in_files = isinstance(item, Path)
        _validate_compatible(self._first_shards.setdefault("inputs", shard), shard, in_files=in_files)
        if self.target_key is None:
            return shard
        targets = Shard(f"{self.target_key!r} of {name}", _get_tensor(name, content, self.target_key), None, 0)
        _validate_compatible(self._first_shards.setdefault("targets", targets), targets, in_files=in_files)
        return PairedShard(shard, targets)

    def _validate_mask_length(self) -> None:
        if isinstance(self.mask, list) and len(self.mask) != self._shard_count:
            raise ValueError(f"There are {len(self.mask)} masks for {self._shard_count} shards.")
        if isinstance(self.mask, np.ndarray) and len(self.mask) != self._sequence_count:
            raise ValueError(f"The mask has length {len(self.mask)}, but the data has {self._sequence_count}.")

    def _select_array(self, name: str, content: Any) -> Array:
        tensors = _get_named_tensors(content)
        if tensors is None and self.key is None:
            return convert_to_array(name, content)
        return _get_tensor(name, content, self._infer_key(name, tensors or {}) if self.key is None else self.key)

    def _infer_key(self, name: str, tensors: Mapping[Any, Any]) -> Any:
        """Return the key of the activations: tokens, masks and labels are integers, or have fewer axes."""
        other_keys = self.target_key, self.mask if isinstance(self.mask, str | int) else None
        keys = [key for key in tensors if key not in other_keys]
        if len(keys) > 1:
            keys = [key for key in keys if getattr(tensors[key], "ndim", 0) > 1 and _is_floating(tensors[key])]
        if len(keys) != 1:
            raise ValueError(f"{name} contains {_format_keys(tensors)}. Set key to the name of the activations.")
        return keys[0]

    def _select_mask(self, name: str, content: Any, index: int, first_sequence: int, array: Array) -> Array | None:
        if not array.ndim:
            return None
        if self.mask is None:
            has_mask = isinstance(content, Mapping) and DEFAULT_MASK_KEY in content
            return _get_tensor(name, content, DEFAULT_MASK_KEY) if has_mask else None
        if isinstance(self.mask, str | int):
            return upcast_bfloat16(_get_tensor(name, content, self.mask))
        if not isinstance(self.mask, list):
            return self.mask[first_sequence : first_sequence + len(array)]
        if index >= len(self.mask):
            raise ValueError(f"There are {len(self.mask)} masks, which leaves none for {name}.")
        return read_mask(self.mask[index])


def read_mask(mask: Any) -> Array:
    """Convert an array, a tensor or the path of a single-tensor file to a mask."""
    if not isinstance(mask, Path):
        return np.atleast_1d(upcast_bfloat16(convert_to_array("mask", mask)))
    content = open_file(mask)
    arrays = list(content.values()) if isinstance(content, dict) else [content]
    if len(arrays) != 1:
        raise ValueError(f"{mask} contains {len(arrays)} tensors, but a file of masks must contain one.")
    return np.atleast_1d(upcast_bfloat16(convert_to_array(str(mask), arrays[0])))


def _get_named_tensors(content: Any) -> Mapping[Any, Any] | None:
    if isinstance(content, tuple | list) and any(getattr(item, "ndim", 0) > 1 for item in content):
        return dict(enumerate(content))  # A DataLoader's batch.
    return content if isinstance(content, Mapping) else None


def _get_tensor(name: str, content: Any, key: str | int) -> Array:
    tensors = _get_named_tensors(content)
    if tensors is None or key not in tensors:
        raise ValueError(
            f"{name} has no tensor {key!r}. It contains {_format_keys(tensors) if tensors else 'one array'}."
        )
    return convert_to_array(f"{key!r} of {name}", tensors[key])


def _is_floating(tensor: Any) -> bool:
    return not any(word in str(tensor.dtype) for word in ("int", "bool"))  # By name, to support any array library.


def _format_keys(tensors: Mapping[Any, Any]) -> str:
    return ", ".join(map(repr, tensors)) or "no tensor"


def _validate_compatible(first: Shard, shard: Shard, *, in_files: bool) -> None:
    hint = " If it is not a shard, exclude it with pattern." * in_files
    if shard.shape[-1] != first.shape[-1]:
        raise ValueError(f"{shard.name} has width {shard.shape[-1]}, but {first.name} has {first.shape[-1]}.{hint}")
    if in_files and (shard.dtype.kind == "f") != (first.dtype.kind == "f"):  # Tokens or masks of the same width.
        raise ValueError(f"{shard.name} contains {shard.dtype}, but {first.name} contains {first.dtype}.{hint}")
