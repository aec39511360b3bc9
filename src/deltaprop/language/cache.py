"""A directory of safetensors shards, each with its tokens, its mask and one tensor per hook."""

import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from deltaprop.backends.ops import Array
from deltaprop.files.activations.selection import DEFAULT_MASK_KEY
from deltaprop.files.atomic import open_atomic
from deltaprop.files.tensors import map_tensors, upcast_bfloat16

_TOLERANCE_BY_ITEM_SIZE = {2: 0.05, 4: 0.01, 8: 0.01}  # Relative. Another device or batch size rounds differently.


@dataclass(frozen=True)
class ShardCache:
    """Has one shard for each batch of tokens, and never overwrites a file."""

    directory: Path
    hooks: Collection[str]
    model_checksum: int
    compute_mask: Callable[[Array], Array]
    compute_shard: Callable[[Array], dict[str, Array]]

    def validate_shards(self, token_batches: Iterable[Array]) -> None:
        """Raise `ValueError` unless every existing shard is what `compute_shard` would give."""
        has_compared_outputs = False
        for path, tokens in self._assign_paths(token_batches):
            if path.exists():
                self._validate_header(path, tokens)
                stored, mask = map_tensors(path), self.compute_mask(tokens)
                if not np.array_equal(stored[DEFAULT_MASK_KEY], mask):
                    _raise_mismatch(path, "is from a tokenizer with other special tokens")
                if mask.any() and not has_compared_outputs:
                    self._compare_outputs(path, stored, int(mask.sum(axis=1).argmax()))
                    has_compared_outputs = True

    def write_missing_shards(self, token_batches: Iterable[Array]) -> list[Path]:
        """Return the paths of all shards. Processes may share the directory, as the ranks of torchrun do."""
        from filelock import FileLock  # Part of the `transformers` extra.

        self.directory.mkdir(parents=True, exist_ok=True)
        paths = []
        for path, tokens in self._assign_paths(token_batches):
            paths.append(path)
            if not path.exists():  # A complete cache needs no lock, so it may be read-only.
                with FileLock(self.directory / ".lock"):
                    if not path.exists():
                        _write_shard(path, self.compute_shard(tokens), self._compute_checksums(tokens))
            self._validate_header(path, tokens)  # Another process may have written it since `validate_shards`.
        return paths

    def _assign_paths(self, token_batches: Iterable[Array]) -> Iterator[tuple[Path, Array]]:
        return ((self.directory / f"shard-{i:05}.safetensors", tokens) for i, tokens in enumerate(token_batches))

    def _compute_checksums(self, tokens: Array) -> dict[str, str]:
        return {"model": str(self.model_checksum), "tokens": f"{tokens.shape} {zlib.crc32(tokens.tobytes())}"}

    def _validate_header(self, path: Path, tokens: Array) -> None:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                stored_checksums, keys = file.metadata() or {}, file.keys()
        except safetensors.SafetensorError as error:
            raise ValueError(f"{path} is corrupt: {error}. Delete it to have it computed again.") from None
        checksums = self._compute_checksums(tokens)
        if not set(self.hooks) <= set(keys):
            _raise_mismatch(path, "has other hooks")
        if stored_checksums.get("model") != checksums["model"]:
            _raise_mismatch(path, "is from another model")
        if stored_checksums.get("tokens") != checksums["tokens"]:
            _raise_mismatch(path, "has other tokens")

    def _compare_outputs(self, path: Path, stored: dict[str, Array], sequence: int) -> None:
        """Equal weights give other outputs under another config, a disabled adapter or a steering hook."""
        computed = self.compute_shard(stored["tokens"][sequence : sequence + 1])
        (mask,) = computed[DEFAULT_MASK_KEY]
        for hook in self.hooks:
            expected = upcast_bfloat16(computed[hook][0, mask]).astype(np.float64)
            error = np.linalg.norm(upcast_bfloat16(stored[hook][sequence, mask]) - expected)
            if error > _TOLERANCE_BY_ITEM_SIZE[computed[hook].itemsize] * np.linalg.norm(expected):
                _raise_mismatch(path, f"has other outputs of {hook}, so the model's config, adapters or hooks differ")


def _write_shard(path: Path, arrays: dict[str, Array], checksums: dict[str, str]) -> None:
    """A bfloat16 tensor arrives as raw bytes, because NumPy has no such dtype."""
    tensors = {
        key: array.view(ml_dtypes.bfloat16) if array.dtype.kind == "V" else array for key, array in arrays.items()
    }
    with open_atomic(path) as file:
        file.write(safetensors.numpy.save(tensors, checksums))


def _raise_mismatch(path: Path, description: str) -> NoReturn:
    raise ValueError(f"{path} {description}. Choose another cache directory, or delete {path.parent}'s shards.")
