"""How a parsed column of each type becomes network inputs. Nothing here depends on the target."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import ClassVar, NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.bags import Bag
from deltaprop.estimators.tabular.categories import (
    MIN_ROWS_TO_STORE,
    CategoryIndex,
    find_spelling_variants,
    hash_category,
    sort_by_frequency,
)
from deltaprop.estimators.tabular.keys import find_sorted

BINS = 48
RANKS_BY_KNOT_COUNT = [np.linspace(0, 1, count) for count in range(BINS + 2)]

_MIN_ROWS_FOR_ONE_HOT, _MIN_LEVELS_FOR_TARGET_ENCODING, _MIN_MEAN_ROWS_PER_CODE = 3, 12, 4
_MIN_IDENTIFIER_ROWS, _MIN_IDENTIFIER_FRACTION = 20, 0.95  # Of the rows, those with a unique value.
_IDENTIFIER_NAME = re.compile(
    r"(?i:(^|[\W_])(id|uid|key)([\W_]|$)|^(index|rownames?|row_?(id|num(ber)?)|unnamed: 0|)$)|[a-z]I[dD]$"
)
SECONDS_PER_DAY, DAYS_PER_YEAR = 86_400, 365.2425
MAX_DEVIATION = 1e6  # In spreads. The smooth clip is flat long before, and the square cannot overflow.


class Scale(NamedTuple):
    """A feature's median and interquartile range, and the knots between which its rank rises evenly from 0 to 1."""

    median: float
    spread: float
    knots: Array

    @property
    def has_rank(self) -> bool:
        """With two knots, the rank would be a linear function of the scaled value."""
        return len(self.knots) > 2


@dataclass(frozen=True)
class Number:
    """A scaled value and a rank for each non-constant feature, and an indicator if training had missing values.

    `codes` are recurring integers, too many for the rank to separate, that may identify shops or people.
    """

    name: str
    scales: list[Scale | None]
    missing_rate: float
    codes: Sequence[float] = ()

    usage: ClassVar[str] = "number"

    @staticmethod
    def extract_features(values: Array) -> list[Array]:
        return [values]

    @property
    def rank_count(self) -> int:
        return sum(scale.has_rank for scale in self.scales if scale)

    @property
    def direct_input_count(self) -> int:
        return sum(map(bool, self.scales)) + bool(self.missing_rate)

    @property
    def has_target_encoding(self) -> bool:
        return bool(self.codes)

    @cached_property
    def _code_array(self) -> Array:
        return np.array(self.codes)

    def find_levels(self, values: Array) -> Array:
        """Return each row's index in `codes`, or `UNSEEN`."""
        return find_sorted(self._code_array, values)


class Date(Number):
    """Its values are seconds since 1970 on the clock of the column's time zone."""

    usage = "date"

    @staticmethod
    def extract_features(values: Array) -> list[Array]:
        """Return the time itself, and its position in the year, the week and the day."""
        days, seconds = np.divmod(values, SECONDS_PER_DAY)
        return [values, days % DAYS_PER_YEAR, (days + 3) % 7, seconds]  # 1970 began on a Thursday.


@dataclass(frozen=True)
class Category:
    """The levels are `keys` and then `hashed_keys`, by falling frequency. The first `one_hot_count` are one-hot."""

    name: str
    keys: list[str]
    hashed_keys: list[list[str]]  # Rare values may be personal data, so their text is not stored.
    one_hot_count: int
    missing_rate: float
    unseen_rate: float  # The Good-Turing estimate: the fraction of rows whose level occurs once.
    folds_text: bool = True

    usage: ClassVar[str] = "category"
    rank_count: ClassVar[int] = 0

    @property
    def direct_input_count(self) -> int:
        return self.one_hot_count

    @property
    def has_target_encoding(self) -> bool:
        return len(self.keys) + len(self.hashed_keys) >= _MIN_LEVELS_FOR_TARGET_ENCODING

    @cached_property
    def index(self) -> CategoryIndex:
        return CategoryIndex(self.keys, self.hashed_keys, self.folds_text)

    def find_levels(self, values: Array) -> Array:
        return values


@dataclass(frozen=True)
class Ignored:
    name: str
    reason: str

    @property
    def usage(self) -> str:
        return f"ignored: {self.reason}"


type UsedColumn = Number | Category | Bag
type Column = UsedColumn | Ignored


def fit_number(cls: type[Number], name: str, values: Array) -> Column:
    """`values` are finite, or NaN where they are missing."""
    ordered = np.sort(values)
    if not len(ordered := ordered[: ordered.searchsorted(np.nan)]):
        return Ignored(name, "empty")
    codes: list[float] = []
    if cls is Number and float(ordered[len(ordered) // 2]).is_integer() and (ordered == np.rint(ordered)).all():
        distinct = ordered[_find_run_starts(ordered)]
        is_unique = len(ordered) == len(values) and len(distinct) >= _MIN_IDENTIFIER_FRACTION * len(values)
        if is_unique and len(values) >= _MIN_IDENTIFIER_ROWS and _IDENTIFIER_NAME.search(name):
            return Ignored(name, "identifier")
        if BINS + 1 < len(distinct) <= len(ordered) / _MIN_MEAN_ROWS_PER_CODE:
            codes = distinct.tolist()
    first, *others = cls.extract_features(ordered)
    scales = list(map(fit_scale, [first, *map(np.sort, others)]))
    missing_rate = 1 - len(ordered) / len(values)
    return cls(name, scales, missing_rate, codes) if missing_rate or any(scales) else Ignored(name, "constant")


def fit_category(name: str, texts: list[str], codes: Array, max_one_hot_count: int, is_declared: bool) -> Column:
    """`codes` has each row's index into `texts`. A declared column is never an identifier, and keeps every spelling."""
    counts = count_texts(texts, codes)
    singleton_rate = sum(count == 1 for count in counts.values()) / len(codes)
    if not is_declared:
        if len(codes) >= _MIN_IDENTIFIER_ROWS and singleton_rate >= _MIN_IDENTIFIER_FRACTION:
            return Ignored(name, "identifier")
        for variant, frequent in find_spelling_variants(name, counts).items():
            counts[frequent] += counts.pop(variant)
    if len(counts) == 1:
        return Ignored(name, "empty" if "" in counts else "constant")
    levels = sort_by_frequency(counts)
    keys = [text for text in levels if counts[text] >= MIN_ROWS_TO_STORE]
    one_hot_count = min(max(sum(count >= _MIN_ROWS_FOR_ONE_HOT for count in counts.values()), 1), max_one_hot_count)
    hashed_keys = list(map(hash_category, levels[len(keys) :]))
    return Category(name, keys, hashed_keys, one_hot_count, counts[""] / len(codes), singleton_rate)


def count_texts(texts: list[str], codes: Array) -> Counter[str]:
    counts = Counter[str]()
    for text, count in zip(texts, np.bincount(codes).tolist(), strict=False):
        if count:
            counts[text] += count
    return counts


def fit_scale(ordered: Array) -> Scale | None:
    """Return the scale of sorted values, or `None` if they are all equal."""
    count, starts = len(ordered), _find_run_starts(ordered)
    if len(starts) == 1:
        return None
    if len(starts) == count > BINS + 1:
        starts = _get_uniform_knot_indices(count)
    elif len(starts) > BINS + 1:
        starts = starts[_select_knots(np.diff(starts, append=count))]
    low, median, high = ordered.item(count // 4), ordered.item(count // 2), ordered.item(3 * count // 4)
    if not (spread := high - low):
        with np.errstate(over="ignore"):
            spread = float(np.median(np.abs(ordered[ordered != median] - median)))
    return Scale(median, min(spread, sys.float_info.max), ordered[starts])


def scale_smoothly(values: Array, medians: Array, spreads: Array) -> Array:
    """Apply robust scaling and RealMLP's smooth clip, z / √(1 + (z / 3)²)."""
    with np.errstate(over="ignore"):
        z = ((values - medians) / spreads).clip(-MAX_DEVIATION, MAX_DEVIATION)
    return np.asarray(z / np.sqrt(1 + z * z / 9))


def _find_run_starts(ordered: Array) -> Array:
    is_start = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_start[1:])
    return is_start.nonzero()[0]


def _select_knots(counts: Array) -> Array:
    """A value that fills many bins counts as one bin, so that a column of mostly zeros has knots among the rest."""
    cumulative = np.minimum(counts, counts.sum() / BINS).cumsum()
    indices = cumulative.searchsorted(np.linspace(cumulative[0], cumulative[-1], BINS + 1))
    return np.asarray(indices[_find_run_starts(indices)])


@lru_cache(maxsize=256)
def _get_uniform_knot_indices(count: int) -> Array:
    return _select_knots(np.ones(count))
