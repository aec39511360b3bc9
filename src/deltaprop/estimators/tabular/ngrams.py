"""Hash the words, word pairs and character n-grams of texts, with array operations on their code points."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array, vstack

from deltaprop.backends.ops import Array

HASH_COUNT = 1 << 22
FIRST_CHARACTER_HASH = HASH_COUNT // 2
"""Words and word pairs have the hashes below this one, and character n-grams the others."""

_NGRAM_LENGTH = 4
_MAX_TEXT_LENGTH, _CHARACTERS_PER_BLOCK = 100_000, 1 << 18
_MULTIPLIER = 0x9E3779B97F4A7C15
_UNSPACED_LETTER = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"  # Each counts as a word.
_TOKEN = rf"[{_UNSPACED_LETTER}]|[^\pL\pN\pM\s']"


def count_words(texts: Sequence[str]) -> Array:
    """Return the number of space-separated words of each text. Punctuation, as in a UUID, separates none."""
    pattern = rf"[{_UNSPACED_LETTER}]|[^\s{_UNSPACED_LETTER}]+"
    return np.asarray(pc.count_substring_regex(pa.array(texts, pa.large_string()), pattern))


def count_ngrams(texts: Sequence[str]) -> csr_array:
    """Return the (texts, `HASH_COUNT`) counts. Letter case and character width are ignored."""
    return vstack(list(map(_count_block, _iter_blocks(texts))), format="csr")


def _iter_blocks(texts: Sequence[str]) -> Iterator[list[str]]:
    block: list[str] = []
    length = 0
    for text in texts:
        if length > _CHARACTERS_PER_BLOCK:
            yield block
            block, length = [], 0
        block.append(text[:_MAX_TEXT_LENGTH])
        length += len(block[-1]) + 1
    yield block


def _count_block(texts: list[str]) -> csr_array:
    tokens = pc.utf8_lower(pc.utf8_normalize(pa.array(texts, pa.large_string()), "NFKC"))
    tokens = pc.replace_substring_regex(tokens, _TOKEN, r" \0 ")
    padded = [f" {' '.join(text.split())} " for text in tokens.to_pylist()]
    characters = np.frombuffer("".join(padded).encode("utf-32-le"), "<u4").astype(np.uint64)
    text_indices = np.repeat(np.arange(len(padded), dtype=np.int32), list(map(len, padded)))

    # A word's hash is the sum of its characters' hashes, each of which depends on its offset in the word.
    is_space = characters == ord(" ")
    spaces = np.flatnonzero(is_space)
    offsets = (np.arange(len(characters)) - spaces[is_space.cumsum() - 1]).astype(np.uint64)
    is_word = np.diff(spaces, append=len(characters)) > 1
    words = np.add.reduceat(_mix_bits(characters + (offsets << np.uint64(32))), spaces)[is_word]
    word_indices = text_indices[spaces[is_word]]

    rows, hashes = [], []
    for units, indices, length, first_hash in (
        (words, word_indices, 1, 0),
        (words, word_indices, 2, 0),
        (characters, text_indices, _NGRAM_LENGTH, FIRST_CHARACTER_HASH),
    ):
        count = max(len(units) - length + 1, 0)
        combined = np.zeros(count, np.uint64)
        for offset in range(length):
            combined = combined * np.uint64(_MULTIPLIER) + units[offset : offset + count]
        is_in_one_text = indices[:count] == indices[length - 1 :]
        rows.append(indices[:count][is_in_one_text])
        hashes.append(first_hash + (_mix_bits(combined[is_in_one_text]) % FIRST_CHARACTER_HASH).astype(np.int32))
    coordinates = np.concatenate(rows), np.concatenate(hashes)
    return csr_array((np.ones(len(coordinates[0]), np.float32), coordinates), shape=(len(texts), HASH_COUNT))


def _mix_bits(bits: Array) -> Array:
    for shift in 32, 29:
        bits = (bits ^ bits >> np.uint64(shift)) * np.uint64(_MULTIPLIER)
    return np.asarray(bits ^ bits >> np.uint64(32))
