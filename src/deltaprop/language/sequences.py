"""Tokenize documents, pack them into sequences of equal length, and store those in a temporary file."""

import itertools
import math
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.language.documents import PADDING_ID, Document

_DOCUMENTS_PER_CALL = 16
_SEQUENCES_PER_BLOCK = 4096


def pack_sequences(documents: Iterable[Document], tokenizer: Any, context_size: int) -> Iterator[Array]:
    """Yield sequences of `context_size` token ids.

    Texts are concatenated. The BOS token, or the EOS token if there is none, separates them and starts each sequence.
    Rows of token ids are only split and padded.
    """
    separator = np.array([i for i in (tokenizer.bos_token_id, tokenizer.eos_token_id) if i is not None][:1], np.int64)
    pending, capacity = separator[:0], context_size - len(separator)

    def pad_sequence(*parts: Array) -> Array:
        return np.concatenate([*parts, np.full(context_size - sum(map(len, parts)), PADDING_ID)])

    for batch in itertools.batched(documents, _DOCUMENTS_PER_CALL):
        texts = [document for document in batch if isinstance(document, str)]
        encoded = iter(tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else ())
        for document in batch:
            if not isinstance(document, str):
                yield from (pad_sequence(document[i : i + context_size]) for i in range(0, len(document), context_size))
            elif ids := next(encoded):
                pending = np.concatenate([pending, separator[: len(pending)], ids])
                while len(pending) >= capacity:
                    yield pad_sequence(separator, pending[:capacity])
                    pending = pending[capacity:]
    if len(pending):
        yield pad_sequence(separator, pending)


class SequenceStore:
    """Reads `sequences` once, on demand, and keeps them on disk.

    Attributes:
        is_complete: Whether the source has ended.
    """

    def __init__(
        self, sequences: Iterator[Array], context_size: int, vocabulary_size: int, excluded_ids: list[int]
    ) -> None:
        self._source, self._vocabulary_size, self.excluded_ids = sequences, vocabulary_size, excluded_ids
        self.context_size, self.sequence_count, self.is_complete, self._is_reading = context_size, 0, False, False
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def read_ahead(self, sequence_count: float = math.inf) -> None:
        """Store at least `sequence_count` sequences, or all of them if there are fewer."""
        if self.is_complete or self.sequence_count >= sequence_count:
            return
        if self._is_reading:  # An exception ends a generator, which would then look like the end of the corpus.
            raise ValueError("An earlier error interrupted the reading of texts. Create a new ModelActivations.")
        self._is_reading = True
        for sequence in self._source:
            if (invalid := sequence[(sequence < PADDING_ID) | (sequence >= self._vocabulary_size)]).size:
                raise ValueError(f"texts has the token id {invalid[0]}, but the model has {self._vocabulary_size:,}.")
            self._file.write(sequence.astype(np.int32).tobytes())
            self.sequence_count += 1
            if self.sequence_count >= sequence_count:
                break
        else:
            self.is_complete = True
        self._is_reading = False

    def map_tokens(self) -> Array:
        """Return the stored sequences, (sequences, context_size), as a read-only memory map."""
        self._file.flush()
        return np.asarray(np.memmap(self._file, np.int32, "r", shape=(self.sequence_count, self.context_size)))

    def iter_batches(self, size: int, order: Array | None = None) -> Iterator[Array]:
        """Yield all sequences, `size` at a time. `order` is a permutation of a complete store."""
        for start in itertools.count(0, size):
            self.read_ahead(start + size)
            if start >= self.sequence_count:
                return
            yield np.array(self.map_tokens()[slice(start, start + size) if order is None else order[start:][:size]])

    def compute_mask(self, tokens: Array) -> Array:
        """Return True at the positions that are rows: not the first, not padding, and not an excluded token."""
        mask = ~np.isin(tokens, [PADDING_ID, *self.excluded_ids])
        mask[:, 0] = False
        return mask

    def count_rows(self) -> Array:
        """Return the number of rows in each stored sequence."""
        blocks = np.split(self.map_tokens(), range(_SEQUENCES_PER_BLOCK, self.sequence_count, _SEQUENCES_PER_BLOCK))
        return np.concatenate([self.compute_mask(block).sum(axis=1) for block in blocks])

    def locate_rows(self, rows: Array) -> tuple[Array, Array]:
        """Return the sequence and the position of each index in the vector `rows`."""
        starts = np.cumsum(np.append(0, self.count_rows()))
        if (invalid := rows[(rows < 0) | (rows >= starts[-1])]).size:
            raise IndexError(f"There is no row {invalid[0]} among the {starts[-1]} that are known.")
        sequences = np.searchsorted(starts, rows, side="right") - 1
        row_counts = self.compute_mask(self.map_tokens()[sequences]).cumsum(axis=1)
        return sequences, (row_counts > (rows - starts[sequences])[:, None]).argmax(axis=1)
