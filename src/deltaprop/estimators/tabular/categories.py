"""Match text to the categories of a column, tolerating differences of format."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from sklearn.utils.murmurhash import murmurhash3_32

from deltaprop.files.tables.cells import BOOLEANS
from deltaprop.files.tables.names import fold_text
from deltaprop.files.tables.numbers import parse_duration
from deltaprop.files.tables.options import warn

UNSEEN = -1
MIN_ROWS_TO_STORE = 5
HASH_SEEDS = 0, 1

_NUMBER = re.compile(r"[+-]?(?:(\d{1,30})|(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)", re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_MAX_VARIANT_FRACTION = 0.15  # Of the rows of the most frequent spelling.
_MAX_SYMBOL_LENGTH = 2  # In so short a text, such as mW and MW, letter case often has a meaning.


class CategoryIndex:
    """An exact match wins, and then a unique match after `normalize_category`. Hashed keys follow the `keys`."""

    def __init__(self, keys: Sequence[str], hashed_keys: Sequence[Sequence[str]] = (), folds_text: bool = True) -> None:
        self._indices, self._folds_text = {key: index for index, key in enumerate(keys)}, folds_text
        self._keys, self._hashed_keys = keys, hashed_keys

    def find_index(self, text: str) -> int:
        """Return the index of the category of `text`, or `UNSEEN`."""
        if (index := self._indices.get(text)) is not None:
            return index
        exact, normalized = self._hashed_indices
        if (index := exact.get(_hash_text(text))) is not None:
            return index
        return normalized.get(_hash_text(normalize_category(text, self._folds_text)), UNSEEN)

    @cached_property
    def _hashed_indices(self) -> tuple[dict[str, int], dict[str, int]]:
        hashes = [*(hash_category(key, self._folds_text) for key in self._keys), *self._hashed_keys]
        counts = Counter(normalized for _, normalized in hashes)
        exact = {pair[0]: index for index, pair in enumerate(hashes)}
        return exact, {pair[1]: index for index, pair in enumerate(hashes) if counts[pair[1]] == 1}


def hash_category(text: str, folds_text: bool = True) -> list[str]:
    return [_hash_text(text), _hash_text(normalize_category(text, folds_text))]


def normalize_category(text: str, folds_text: bool = True) -> str:
    """Give numbers, booleans, dates and times one format. With `folds_text`, also ignore case, width and spaces.

    >>> [normalize_category(text) for text in ("007", "7.0", "TRUE", "New  York")]
    ['7', '7', '1', 'new york']
    """
    if _ISO_DATE.match(text):
        with suppress(ValueError, OverflowError):
            timestamp = datetime.fromisoformat(text)
            return str(timestamp.astimezone(UTC) if timestamp.tzinfo else timestamp.replace(tzinfo=UTC))
    text = fold_text(text) if folds_text else text
    if (match := _NUMBER.fullmatch(text)) and match[1]:
        return str(int(text))
    if math.isfinite(value := float(text) if match else parse_duration(text)[0]):
        return str(int(value) if value.is_integer() else value)
    return str(BOOLEANS.get(text.lower(), text))


def find_spelling_variants(name: str, counts: Mapping[str, int]) -> dict[str, str]:
    """Map each rare text that differs from a frequent one only in case, width or spaces to that one, and warn.

    If any such text is not rare, the differences have a meaning in this column, and nothing is mapped.
    """
    groups = defaultdict(list)
    for text in sort_by_frequency(counts):
        groups[fold_text(text)].append(text)
    variants = {variant: frequent for frequent, *others in groups.values() for variant in others}
    for variant, frequent in variants.items():
        is_symbol = len(variant) <= _MAX_SYMBOL_LENGTH and counts[variant] >= MIN_ROWS_TO_STORE
        if is_symbol or counts[variant] > _MAX_VARIANT_FRACTION * counts[frequent]:
            if counts[frequent] < MIN_ROWS_TO_STORE:  # Neither is frequent, so the pair is no evidence.
                variants[variant] = variant
                continue
            warn(
                f"Column {name!r} has both {frequent!r} and {variant!r}, which are used as different categories. "
                "If they are the same, use one spelling."
            )
            return {}
    variants = {variant: frequent for variant, frequent in variants.items() if variant != frequent}
    if variants:
        variant, frequent = next(iter(variants.items()))
        warn(
            f"Column {name!r} has rare spellings, such as {variant!r}, which is read as {frequent!r}. "
            f"If they are different, pass categorical=[{name!r}] in Python or --categorical {name!r} to train."
        )
    return variants


def sort_by_frequency(counts: Mapping[str, int]) -> list[str]:
    return sorted(counts, key=lambda text: (-counts[text], text))


def _hash_text(text: str) -> str:
    """Return 64 bits of MurmurHash3, the one hash of text that ONNX Runtime can compute."""
    data, (high_seed, low_seed) = text.encode(errors="surrogatepass"), HASH_SEEDS
    return f"{murmurhash3_32(data, high_seed, True) << 32 | murmurhash3_32(data, low_seed, True):016x}"
