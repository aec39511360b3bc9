"""`ModelActivations`: the rows that a language model computes from a corpus."""

import copy
import itertools
import math
import os
from collections.abc import Iterator, Sequence, Sized
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.backends.ops import Array
from deltaprop.files.activations import Activations
from deltaprop.files.activations.selection import DEFAULT_MASK_KEY
from deltaprop.language.documents import iter_documents, normalize_corpus
from deltaprop.language.evaluation import evaluate_splice
from deltaprop.language.sequences import SequenceStore, pack_sequences
from deltaprop.language.store import ActivationStore, Batch
from deltaprop.training.progress import is_progress_shown
from deltaprop.validation import validate_integer

_LOOKAHEAD_TOKENS = 1 << 18  # An iterable without a length is treated as a stream only if it is longer than this.
_TOKENS_PER_BATCH = 1024


class ModelActivations(Activations):
    """The activations of a Hugging Face causal language model, as rows for an autoencoder or a transcoder.

    Each token is a row, except padding, the BOS, EOS and pad tokens, and the first position of each sequence. The
    activations are computed once if they are cached or fit in `buffer_bytes`, and otherwise in each pass. `fit` copies
    `metadata` to the dictionary, and `evaluate` also splices the dictionary into the model. Needs the `transformers`
    extra.

    Args:
        model: A model name, a directory, or a loaded module.
        texts: An iterable of strings, a `datasets` object, or the path of a text or JSON Lines file, or a list of
            paths. Texts are packed into sequences. Rows of token ids are only split and padded.
        hook: The module whose output is read, such as "transformer.h.2". With a list, one forward pass computes them
            all: the rows are those of the first, and `select` gives the others.
        target_hook: The module whose output a transcoder predicts. If it equals `hook`, the rows are its input.
        context_size: The tokens per sequence.
        tokenizer: A tokenizer or its name. By default, the model's.
        text_column: The column of a data set or JSON Lines file. By default "text", "input_ids" or "tokens".
        max_tokens: Limits the corpus to its first `max_tokens // context_size` sequences, and at least one.
        cache_directory: Where the activations are stored with their tokens. Existing shards are checked and reused.
        batch_size: The sequences per forward pass. By default, 1,024 tokens.
        buffer_bytes: The maximum size of the shuffle buffer, and of activations that are kept in memory.
        device: The PyTorch device of a model that is loaded by name. By default, the CPU.
        progress: Whether to show progress bars on standard error. By default, only in a terminal.

    Attributes:
        metadata: The "model", "hook", "target_hook" and "context_size" that an export needs.

    Raises:
        ValueError: If a hook is unknown, `texts` has no tokens, or the cache is of another model or corpus.
        OSError: If the model or a file cannot be read.
    """

    def __init__(
        self,
        model: Any,
        texts: Any,
        hook: str | Sequence[str],
        target_hook: str | None = None,
        context_size: int = 128,
        *,
        tokenizer: Any = None,
        text_column: str | None = None,
        max_tokens: int | None = None,
        cache_directory: str | os.PathLike[str] | None = None,
        batch_size: int | None = None,
        buffer_bytes: int = 512 << 20,
        device: str | None = None,
        progress: bool | None = None,
    ) -> None:
        context_size, items = validate_integer("context_size", context_size, 2), normalize_corpus(texts)
        self._buffer_bytes = validate_integer("buffer_bytes", buffer_bytes, 1)
        batch_size = math.ceil(_TOKENS_PER_BATCH / context_size) if batch_size is None else batch_size
        batch_size = validate_integer("batch_size", batch_size, 1)
        max_count = None if max_tokens is None else validate_integer("max_tokens", max_tokens, 1) // context_size or 1
        if not (hooks := [hook] if isinstance(hook, str) else list(hook or ())):
            raise ValueError(f"hook must be the path of a module or a list of paths, not {hook!r}.")
        if not (find_spec("torch") and find_spec("transformers")):
            raise ModuleNotFoundError("A language model needs: pip install 'deltaprop[transformers]'")
        from deltaprop.language.hooks import HookedModel

        hooked = HookedModel(model, tokenizer, device)
        if context_size > hooked.max_context_size:
            raise ValueError(f"context_size={context_size} exceeds the model's {hooked.max_context_size} positions.")
        pair = _resolve_hook_pair(hooked, hooks[0], target_hook)
        all_hooks = {*filter(None, pair), *map(hooked.resolve_hook, hooks[1:])}

        tokenizer = hooked.tokenizer
        special_ids = sorted({tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id} - {None})
        packed = itertools.islice(
            pack_sequences(iter_documents(items, text_column), tokenizer, context_size), max_count
        )
        sequences = SequenceStore(packed, context_size, hooked.vocabulary_size, special_ids)
        self._store = ActivationStore(hooked, sequences, all_hooks, batch_size, is_progress_shown(progress))
        self._validate_hook_pair(*pair)
        is_finite = isinstance(items, Sized) or max_count or cache_directory is not None
        sequences.read_ahead(math.inf if is_finite else math.ceil(_LOOKAHEAD_TOKENS / context_size))
        if not sequences.sequence_count or not sequences.count_rows().any():
            raise ValueError("texts has no tokens other than special tokens and the first of each sequence.")
        self._store.store_shards(None if cache_directory is None else Path(cache_directory), buffer_bytes)
        self._open_view(*pair)

    def _validate_hook_pair(self, hook: str, target_hook: str | None) -> None:
        hooks = self._store.hooks
        if missing := {hook, target_hook or hook} - {*hooks}:
            raise ValueError(f"{min(missing)} is not among the hooks that were collected: {', '.join(hooks)}.")
        if target_hook and hooks.index(hook) > hooks.index(target_hook):
            raise ValueError(f"target_hook must follow hook, but the model computes {target_hook} before {hook}.")

    def _open_view(self, hook: str, target_hook: str | None) -> None:
        store, self.hook, self.target_hook = self._store, hook, target_hook
        super().__init__(store.shards or store.stream_batches(store.batch_size), **self._get_reader_options())
        self._random_order_reader: Activations | None = None
        if not store.shards and store.sequences.is_complete:  # A shuffle buffer alone would not mix a sorted corpus.
            batches = store.stream_batches(store.batch_size, seed=0)
            self._random_order_reader = Activations(batches, **self._get_reader_options())
        self.n_rows = int(store.sequences.count_rows().sum()) if store.sequences.is_complete else None
        self.first_position = 1
        metadata = {"model": store.model.name, "hook": hook, "target_hook": target_hook}
        self.metadata = {key: value for key, value in metadata.items() if value}
        self.metadata |= {"context_size": store.sequences.context_size}
        self.activation_settings = {
            "prepend_bos": bool(self.tokens[0, 0] == self.tokenizer.bos_token_id),
            "seqpos_slice": [1, None],
            "exclude_special_tokens": store.sequences.excluded_ids,
        }

    def _get_reader_options(self) -> dict[str, Any]:
        return {"key": self.hook, "target_key": self.target_hook, "buffer_bytes": self._buffer_bytes}

    @property
    def model(self) -> Any:
        """The language model, a PyTorch module."""
        return self._store.model.module

    @property
    def tokenizer(self) -> Any:
        """The tokenizer."""
        return self._store.model.tokenizer

    @property
    def tokens(self) -> Array:
        """The token ids, (sequences, context_size), padded with -1. For a stream, those that have been read."""
        return self._store.sequences.map_tokens()

    @property
    def is_stored(self) -> bool:
        """Whether the activations are cached or in memory. If not, each pass runs the model."""
        return self._store.shards is not None

    def select(self, hook: str, target_hook: str | None = None) -> Self:
        """Select other rows of the same forward passes.

        Args:
            hook: One of the hooks that this object was created with.
            target_hook: Another of them, for a transcoder.

        Returns:
            A view that shares the tokens and the stored activations.

        Raises:
            ValueError: If a hook was not collected.
        """
        pair, view = _resolve_hook_pair(self._store.model, hook, target_hook), copy.copy(self)
        self._validate_hook_pair(*pair)
        view._open_view(*pair)
        return view

    def attach_targets(self, targets: Any) -> Activations:
        """As `Activations.attach_targets`. A view of a later hook keeps the metadata and the splice."""
        hooks, is_view = self._store.hooks, getattr(targets, "_store", None) is self._store
        if (
            is_view
            and not (self.target_hook or targets.target_hook)
            and targets.hook in hooks[hooks.index(self.hook) + 1 :]
        ):
            return self.select(self.hook, targets.hook)
        return super().attach_targets(targets)

    def fit_dictionaries(self, *pairs: tuple[Any, "ModelActivations"], epochs: int = 1) -> None:
        """Train several dictionaries on each forward pass, for activations that are too large to store.

        Each dictionary gets `partial_fit` on every buffer of shuffled sequences, so a fitted one continues. Stored
        activations are read instead of computed.

        Args:
            *pairs: A dictionary and its rows, which are this object or a result of its `select`.
            epochs: The passes over the corpus. A dictionary stops earlier at its own `max_rows`.

        Raises:
            ValueError: If a view belongs to another object, or the length of the corpus is unknown.
        """
        store, epochs = self._store, validate_integer("epochs", epochs, 1)
        if any(getattr(view, "_store", None) is not store for _, view in pairs):
            raise ValueError("Each pair must be a dictionary and either this object or a result of its select.")
        if self.n_rows is None:
            raise ValueError("The learning rate decays over the corpus, whose length is unknown. Set max_tokens.")
        limits = [model.max_rows or _count_trained_rows(model) + epochs * self.n_rows for model, _ in pairs]
        size = max(1, self._buffer_bytes // (store.token_bytes * store.sequences.context_size))
        batches = (batch for seed in range(epochs) for batch in store.stream_batches(size, seed))
        buffers = ([batch] for batch in batches if batch[DEFAULT_MASK_KEY].any())
        for shards in [store.shards] * epochs if store.shards else buffers:
            for (model, view), max_rows in zip(pairs, limits, strict=True):
                if _count_trained_rows(model) < max_rows:
                    view._fit_shards(model, shards, max_rows)
            if all(_count_trained_rows(model) >= limit for (model, _), limit in zip(pairs, limits, strict=True)):
                return

    def _fit_shards(self, model: Any, shards: Sequence[Path | Batch], max_rows: int) -> None:
        rows, original_max_rows = Activations(shards, **self._get_reader_options()), model.max_rows
        rows.metadata, rows.activation_settings = self.metadata, self.activation_settings
        try:
            model.set_params(max_rows=max_rows).partial_fit(rows)
        finally:
            model.set_params(max_rows=original_max_rows)

    def shuffled(
        self, seed: int, pass_number: int, batch_size: int, first_row: int = 0, max_rows: float = math.inf
    ) -> Iterator[tuple[Array, Array]]:
        """As `Activations.shuffled`. If the activations are not stored, the sequences are shuffled too."""
        return Activations.shuffled(
            self._random_order_reader or self, seed, pass_number, batch_size, first_row, max_rows
        )

    def requeue_unused_rows(self, used_row_count: int) -> None:
        """As `Activations.requeue_unused_rows`."""
        Activations.requeue_unused_rows(self._random_order_reader or self, used_row_count)

    def sample(self, n: int) -> Array:
        """As `Activations.sample`. If the activations are not stored, the rows are from random sequences."""
        return Activations.sample(self._random_order_reader or self, n)

    def origin(self, rows: ArrayLike) -> np.recarray[Any, Any]:
        """Locate rows in `tokens`.

        Args:
            rows: Row indices, in the order of `blocks`. -1, the padding of `top_rows`, gives (None, -1, -1).

        Returns:
            Records of `file`, which is "tokens", `sequence` and `position`, in the shape of `rows`.

        Raises:
            IndexError: If an index is out of range.
        """
        indices = np.asarray(rows, np.int64)
        origins, is_row = super().origin(np.full(indices.shape, -1)), indices != -1
        origins.file[is_row] = "tokens"
        origins.sequence[is_row], origins.position[is_row] = self._store.sequences.locate_rows(indices[is_row])
        return origins

    def extend_evaluation(self, model: Any, result: Any) -> Any:
        """Add the effect of splicing a dictionary into the language model. The dictionary's `evaluate` calls this.

        Args:
            model: A fitted autoencoder or transcoder.
            result: Its reconstruction metrics on these rows.

        Returns:
            A `SplicedReconstruction`.
        """
        if model._has_targets:
            return evaluate_splice(self._store, self.hook, self.target_hook or self.hook, model.predict, result)
        return evaluate_splice(
            self._store, self.hook, self.hook, lambda rows: model.inverse_transform(model.transform(rows)), result
        )

    def sample_sequences(self, n: int) -> "ModelActivations":
        """Draw a fixed sample of the sequences, for a quicker evaluation.

        Args:
            n: The maximum number of sequences.

        Returns:
            The activations of the same hooks on the sample.
        """
        store, candidates = self._store, np.flatnonzero(self._store.sequences.count_rows())
        indices = np.sort(np.random.default_rng(0).permutation(candidates)[: validate_integer("n", n, 1)])
        return ModelActivations(
            self.model, self.tokens[indices], self.hook, self.target_hook, store.sequences.context_size,
            tokenizer=self.tokenizer, batch_size=store.batch_size, buffer_bytes=self._buffer_bytes,
        )  # fmt: skip


def _resolve_hook_pair(model: Any, hook: str, target_hook: str | None) -> tuple[str, str | None]:
    hook, target_hook = model.resolve_hook(hook), None if target_hook is None else model.resolve_hook(target_hook)
    return model.find_input_hook(hook) if hook == target_hook else hook, target_hook


def _count_trained_rows(model: Any) -> int:
    return model._cursor.rows if model.__sklearn_is_fitted__() else 0
