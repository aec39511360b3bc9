"""Describe latents by their top contexts, their activations and their effect on the logits."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from deltaprop.backends.ops import Array
from deltaprop.language.activations import ModelActivations
from deltaprop.language.documents import PADDING_ID

_CONTEXT_COUNT, _LOGIT_COUNT = 8, 10
_TOKENS_BEFORE, _TOKENS_AFTER = 12, 5
_REPLACEMENT_CHARACTER = "\ufffd"  # What an incomplete UTF-8 sequence decodes to.


class Context(NamedTuple):
    sequence: int
    position: int
    spans: list[tuple[str, float]]  # The text and the activation of each token around `position`.


class Feature(NamedTuple):
    latent: int
    firing_rate: float
    activations: Array  # All that are nonzero.
    contexts: list[Context]
    promoted: list[tuple[str, float]]  # Tokens and their logits, the highest first.
    suppressed: list[tuple[str, float]]


def describe_features(model: Any, data: ModelActivations, latents: Array) -> Iterator[Feature]:
    """Encode `data` once, and keep only the columns `latents`."""
    blocks = [sparse.csr_array(block)[:, latents] for block in model._iter_latent_blocks(data)]
    codes = sparse.vstack(blocks, format="csc")
    codes.eliminate_zeros()
    logits = data._store.model.project_to_logits(model.components_[latents])
    for column, latent in enumerate(latents):
        entries = slice(codes.indptr[column], codes.indptr[column + 1])
        origins, values = data.origin(codes.indices[entries]), codes.data[entries]
        contexts = list(_iter_contexts(data, origins.sequence, origins.position, values))
        promoted, suppressed = ([], []) if logits is None else _rank_tokens(data.tokenizer, logits[column])
        yield Feature(int(latent), len(values) / codes.shape[0], values, contexts, promoted, suppressed)


def _iter_contexts(data: ModelActivations, sequences: Array, positions: Array, values: Array) -> Iterator[Context]:
    """Yield the maximum of each of the top sequences, so that adjacent tokens do not repeat one context."""
    order = np.argsort(-values, kind="stable")
    maxima = np.sort(np.unique(sequences[order], return_index=True)[1])
    for index in order[maxima[:_CONTEXT_COUNT]]:
        sequence, position = int(sequences[index]), int(positions[index])
        tokens, in_sequence = data.tokens[sequence], sequences == sequence
        activations = np.zeros(len(tokens))
        activations[positions[in_sequence]] = values[in_sequence]
        stop = min(position + _TOKENS_AFTER + 1, int((tokens != PADDING_ID).sum()))
        window = slice(max(0, position - _TOKENS_BEFORE), stop)
        spans = decode_spans(data.tokenizer, tokens[window].tolist(), activations[window].tolist())
        yield Context(sequence, position, spans)


def decode_spans(tokenizer: Any, ids: list[int], activations: list[float]) -> list[tuple[str, float]]:
    """Return the text that each token appends. The tokens of one character are merged, with their maximum activation.

    Decoding tokens separately would drop SentencePiece's spaces, and split multi-byte characters.
    """
    spans, start, decoded = [], 0, ""
    for stop in range(1, len(ids) + 1):
        text = _decode_ids(tokenizer, ids[:stop])
        if stop == len(ids) or (text != decoded and not text.endswith(_REPLACEMENT_CHARACTER)):
            spans.append((text[len(decoded) :], max(activations[start:stop])))
            start, decoded = stop, text
    return spans


def _rank_tokens(tokenizer: Any, logits: Array) -> tuple[list[tuple[str, float]], list[tuple[str, float]]]:
    prefix = tokenizer.encode("a", add_special_tokens=False)  # A token keeps its leading space only after another.
    prefix_length = len(_decode_ids(tokenizer, prefix))

    def describe_tokens(ids: Iterable[int]) -> list[tuple[str, float]]:
        texts = {i: _decode_ids(tokenizer, [*prefix, i])[prefix_length:] for i in ids}
        return [
            (text if text and _REPLACEMENT_CHARACTER not in text else f"<id:{i}>", float(logits[i]))
            for i, text in texts.items()
        ]

    order = np.argsort(logits).tolist()
    return describe_tokens(order[::-1][:_LOGIT_COUNT]), describe_tokens(order[:_LOGIT_COUNT])


def _decode_ids(tokenizer: Any, ids: list[int]) -> str:
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))
