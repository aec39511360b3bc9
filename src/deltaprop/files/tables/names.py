"""Match a column or sheet name as a user types it to the names in a table."""

import unicodedata
from collections.abc import Collection
from difflib import get_close_matches
from itertools import islice

_MAX_LISTED_NAMES = 12


def normalize_name(name: str) -> str:
    """Compose accents and collapse whitespace."""
    return " ".join(unicodedata.normalize("NFC", name).split())


def fold_text(text: str) -> str:
    """Remove differences of letter case, character width and whitespace."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def match_names(name: str, names: Collection[str]) -> list[str]:
    """Return the exact match, or else all matches after `fold_text`."""
    return [name] if name in names else [other for other in names if fold_text(other) == fold_text(name)]


def find_name(name: str, names: Collection[str], error_prefix: str) -> str:
    """Return the only match of `name`, or raise an error that lists the nearest `names`."""
    if len(matches := match_names(name, names)) == 1:
        return matches[0]
    folded = {fold_text(other): other for other in names}
    if nearest := matches or [folded[other] for other in get_close_matches(fold_text(name), folded)]:
        raise ValueError(f"{error_prefix} {name!r}. Nearest: {', '.join(map(repr, nearest))}.")
    remainder = f" and {len(names) - _MAX_LISTED_NAMES:,} more" * (len(names) > _MAX_LISTED_NAMES)
    listed = ", ".join(map(repr, islice(names, _MAX_LISTED_NAMES)))
    raise ValueError(f"{error_prefix} {name!r}. It has {listed}{remainder}.")
