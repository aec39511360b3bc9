"""The outputs of some hooks on a corpus: in a cache directory, in memory, or computed again for each pass."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from deltaprop.backends.ops import Array
from deltaprop.files.activations.selection import DEFAULT_MASK_KEY
from deltaprop.language.cache import ShardCache
from deltaprop.language.sequences import SequenceStore

if TYPE_CHECKING:
    from deltaprop.language.hooks import HookedModel

type Batch = dict[str, Array]  # "tokens" and the mask, (sequences, positions), and each hook's outputs.

_TOKENS_PER_SHARD = 1 << 14


@dataclass(frozen=True)
class _Reiterable:
    start_pass: Callable[[], Iterator[Batch]]

    def __iter__(self) -> Iterator[Batch]:
        return self.start_pass()


class ActivationStore:
    """Shared by all views of one `ModelActivations`.

    Attributes:
        hooks: The full module paths, in the order in which the model computes them.
        token_bytes: The size of one token's outputs at all hooks.
        shards: The stored files or batches, in corpus order, or None if each pass runs the model.
    """

    def __init__(
        self, model: "HookedModel", sequences: SequenceStore, hooks: set[str], batch_size: int, shows_progress: bool
    ) -> None:
        self.model, self.sequences, self.batch_size, self._shows_progress = model, sequences, batch_size, shows_progress
        bytes_by_hook = model.probe_hooks(sorted(hooks))
        self.hooks, self.token_bytes = list(bytes_by_hook), sum(bytes_by_hook.values())
        self.shards: list[Path] | list[Batch] | None = None

    def store_shards(self, directory: Path | None, max_bytes: int) -> None:
        """Store the activations in `directory`, or without one in memory if they fit in `max_bytes`."""
        sequences = self.sequences
        size = sequences.sequence_count * sequences.context_size * self.token_bytes
        if directory is not None:
            checksum, shard_size = self.model.compute_checksum(), max(1, _TOKENS_PER_SHARD // sequences.context_size)
            cache = ShardCache(directory, self.hooks, checksum, sequences.compute_mask, self._run_model)
            cache.validate_shards(sequences.iter_batches(shard_size))  # First, so that a mismatch adds no shard.
            self.shards = cache.write_missing_shards(self.iter_tokens("Caching", shard_size))
        elif sequences.is_complete and size <= max_bytes:
            self.shards = list(map(self._run_model, self.iter_tokens("Collecting", self.batch_size)))

    def stream_batches(self, size: int, seed: int | None = None) -> Iterable[Batch]:
        """Return an iterable that runs the model on `size` sequences at a time. `seed` shuffles a complete corpus."""
        is_shuffled = seed is not None and self.sequences.is_complete
        order = np.random.default_rng(seed).permutation(self.sequences.sequence_count) if is_shuffled else None
        return _Reiterable(lambda: map(self._run_model, self.sequences.iter_batches(size, order)))

    def iter_tokens(self, description: str, size: int) -> Iterator[Array]:
        """Yield `size` sequences at a time, in order, with a progress bar."""
        total = math.ceil(self.sequences.sequence_count / size) if self.sequences.is_complete else None
        batches = self.sequences.iter_batches(size)
        yield from tqdm(batches, description, total, leave=False) if self._shows_progress else batches

    def _run_model(self, tokens: Array) -> Batch:
        batch = {"tokens": tokens, DEFAULT_MASK_KEY: self.sequences.compute_mask(tokens)}
        for start in range(0, len(tokens), self.batch_size):
            for hook, outputs in self.model.read_outputs(tokens[start : start + self.batch_size], self.hooks).items():
                if not start:
                    batch[hook] = np.empty((*tokens.shape, outputs.shape[-1]), outputs.dtype)
                batch[hook][start : start + self.batch_size] = outputs
        return batch
