"""The preprocessing of a tabular model as ONNX nodes: `Encoding`, from one input for each column.

Every value here is a vector with an entry for each row. Numbers are float64, and levels are int64.
"""

import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from deltaprop.estimators.tabular.calendar import DAYS_PER_CYCLE, SECONDS_PER_HOUR, extract_calendar_field
from deltaprop.estimators.tabular.categories import HASH_SEEDS, UNSEEN
from deltaprop.estimators.tabular.columns import (
    DAYS_PER_YEAR,
    MAX_DEVIATION,
    SECONDS_PER_DAY,
    Category,
    Date,
    Number,
    Scale,
)
from deltaprop.estimators.tabular.encoding import Encoding
from deltaprop.estimators.tabular.keys import Key
from deltaprop.exchange.onnx_graph import Graph, Name
from deltaprop.files.tables.cells import NA_TOKENS, Cells, Source
from deltaprop.files.tables.numbers import parse_sentinels
from deltaprop.files.tables.options import ReadOptions
from deltaprop.files.tables.parsing import parse_categories


def add_values(graph: Graph, encoding: Encoding, inputs: Sequence[Name]) -> list[Name]:
    """The counterpart of `Encoding.read_values`. `inputs` are those of the used columns."""
    values = []
    for column, value in zip(encoding.used, inputs, strict=True):
        if isinstance(column, Category):
            values.append(_add_category_levels(graph, encoding, column, value))
        elif not isinstance(column, Date) and (sentinels := parse_sentinels(encoding.schema.missing)):
            indices, nan = graph.add_lookup(value, np.unique(sentinels)), graph.add_constant(np.nan)
            is_value = graph.add_node("Equal", indices, graph.add_constant(UNSEEN, np.int64))
            values.append(graph.add_node("Where", is_value, value, nan))
        else:
            values.append(value)
    return values


def add_shared_inputs(graph: Graph, encoding: Encoding, values: Sequence[Name]) -> list[Name]:
    """The counterpart of `Encoding.build_matrix`: float32 matrices to concatenate, without the members' tables."""
    ranks, direct_inputs = [], []
    for column, value in zip(encoding.used, values, strict=True):
        if isinstance(column, Category):
            one_hot_levels = graph.add_constant(np.arange(column.one_hot_count), np.int64)
            direct_inputs.append(graph.add_node("Equal", _add_column_axis(graph, value), one_hot_levels))
        elif isinstance(column, Number):
            is_missing = graph.add_node("IsNaN", matrix := _add_column_axis(graph, value))
            for scale, feature in zip(column.scales, _add_features(graph, column, matrix), strict=True):
                if scale:
                    imputed = graph.add_node("Where", is_missing, graph.add_constant(scale.median), feature)
                    direct_inputs.append(_add_smooth_scaling(graph, scale, imputed))
                    ranks += [_add_rank(graph, scale, imputed)] if scale.has_rank else []
            direct_inputs += [is_missing] if column.missing_rate else []
    ranks, direct_inputs = ([graph.add_cast(x, np.float32) for x in each] for each in (ranks, direct_inputs))
    return ranks * encoding.curves + direct_inputs


def add_levels(graph: Graph, encoding: Encoding, values: Sequence[Name]) -> list[Name]:
    """The counterpart of `Encoding.find_levels`. `UNSEEN` is -1, with which Gather also selects a table's last row."""
    columns = ((encoding.used[index], values[index]) for index in encoding.target_encoded_indices)
    levels = [graph.add_lookup(value, np.array(c.codes)) if isinstance(c, Number) else value for c, value in columns]
    return levels + [_add_key_levels(graph, key, values) for key in encoding.keys]


def _add_key_levels(graph: Graph, key: Key, values: Sequence[Name]) -> Name:
    unseen = graph.add_constant(UNSEEN, np.int64)
    code = graph.add_constant(0, np.int64)
    for part in key.parts:
        digit = graph.add_lookup(_add_field(graph, part.field, graph.add_cast(values[part.column], float)), part.values)
        shifted = graph.add_node("Mul", code, graph.add_constant(len(part.values), np.int64))
        is_unseen = graph.add_node("Or", *(graph.add_node("Equal", each, unseen) for each in (code, digit)))
        code = graph.add_node("Where", is_unseen, unseen, graph.add_node("Add", shifted, digit))
    return graph.add_lookup(code, key.codes.astype(np.int64))


def _add_field(graph: Graph, field: str, value: Name) -> Name:
    """The counterpart of `extract_field`. A field that depends on the calendar is tabulated over its 400-year cycle."""
    if field == "value":
        return value
    days, seconds = _add_floor_division(graph, value, SECONDS_PER_DAY)
    if field in ("day", "hour"):
        return days if field == "day" else _add_floor_division(graph, seconds, SECONDS_PER_HOUR)[0]
    table = extract_calendar_field(field, np.arange(DAYS_PER_CYCLE, dtype=float) * SECONDS_PER_DAY)
    _, cycle_day = _add_floor_division(graph, days, DAYS_PER_CYCLE)
    index = graph.add_formula(lambda xp, day: xp.where((day >= 0) & (day < DAYS_PER_CYCLE), day, 0), cycle_day)
    entry = graph.add_node("Gather", graph.add_constant(table, np.int16), graph.add_cast(index, np.int64))
    return graph.add_node("Where", graph.add_node("IsNaN", value), value, graph.add_cast(entry, float))


def _add_floor_division(graph: Graph, x: Name, divisor: float) -> tuple[Name, Name]:
    """Return `np.divmod(x, divisor)`."""
    quotient = graph.add_node("Floor", graph.add_formula(lambda xp, x: x / float(divisor), x))
    return quotient, graph.add_formula(lambda xp, x, quotient: x - quotient * float(divisor), x, quotient)


def _add_column_axis(graph: Graph, vector: Name) -> Name:
    return graph.add_node("Unsqueeze", vector, graph.add_constant([1], np.int64))


def _add_features(graph: Graph, column: Number, value: Name) -> list[Name]:
    """The counterpart of `extract_features`."""
    if not isinstance(column, Date):
        return [value]
    days, seconds = _add_floor_division(graph, value, SECONDS_PER_DAY)
    _, weekday = _add_floor_division(graph, graph.add_formula(lambda xp, days: days + 3, days), 7)
    return [value, _add_floor_division(graph, days, DAYS_PER_YEAR)[1], weekday, seconds]


def _add_smooth_scaling(graph: Graph, scale: Scale, x: Name) -> Name:
    z = graph.add_formula(
        lambda xp, x, median, spread: xp.minimum(xp.maximum((x - median) / spread, -MAX_DEVIATION), MAX_DEVIATION),
        x, graph.add_constant(scale.median), graph.add_constant(scale.spread),
    )  # fmt: skip
    return graph.add_formula(lambda xp, z: z / xp.sqrt(1 + z * z / 9), z)


def _add_rank(graph: Graph, scale: Scale, x: Name) -> Name:
    """The rank is the mean of a ramp from 0 to 1 between each two knots."""
    bin_count = len(scale.knots) - 1
    return graph.add_formula(
        lambda xp, x, left, width: xp.row_sum(xp.minimum(xp.maximum((x - left) / width, 0), 1)) / bin_count,
        x, graph.add_constant(scale.knots[:-1]), graph.add_constant(np.diff(scale.knots)),
    )  # fmt: skip


def _add_category_levels(graph: Graph, encoding: Encoding, column: Category, texts: Name) -> Name:
    """ONNX can only trim text, so the usual spellings are listed. A rare category is found by its hash."""
    texts = _add_trimming(graph, texts)
    schema = encoding.schema.columns[column.name]
    spellings = sorted({"", *NA_TOKENS, *schema.missing_tokens, *encoding.schema.missing, *_list_spellings(column)})
    source = Source(options=ReadOptions(missing=encoding.schema.missing, interface="estimator"))
    parsed, codes = parse_categories(Cells(column.name, pa.array(spellings, pa.large_string()), source), schema)
    indices = np.array(list(map(column.index.find_index, parsed)))[codes]
    levels = graph.add_lookup(texts, np.array(spellings, object), indices)
    if not column.hashed_keys:
        return levels
    halves = (graph.add_node("MurmurHash3", texts, domain="com.microsoft", seed=s, positive=1) for s in HASH_SEEDS)
    high, low = (graph.declare_vector(half, np.uint32) for half in halves)
    shifted = graph.add_node(
        "BitShift", graph.add_cast(high, np.uint64), graph.add_constant(32, np.uint64), direction="LEFT"
    )
    hashes = graph.add_node("BitwiseOr", graph.add_cast(shifted, np.int64), graph.add_cast(low, np.int64))
    keys = np.array([int(exact, 16) for exact, _ in column.hashed_keys], np.uint64).view(np.int64)
    hashed_levels = graph.add_lookup(hashes, keys, len(column.keys) + np.arange(len(keys)))
    is_unlisted = graph.add_node("Equal", levels, graph.add_constant(UNSEEN, np.int64))
    return graph.add_node("Where", is_unlisted, hashed_levels, levels)


def _add_trimming(graph: Graph, texts: Name) -> Name:
    """A split into at most one substring removes the outer spaces. It has no column if all `texts` are blank."""
    substrings, _ = graph.add_multi_output_node("StringSplit", 2, texts, maxsplit=0)
    shape = graph.add_node("Shape", _add_column_axis(graph, texts))
    padded = graph.add_node(
        "Concat", substrings, graph.add_node("Expand", graph.add_constant("", object), shape), axis=1
    )
    return graph.add_node("Gather", padded, graph.add_constant(0, np.int64), axis=1)


def _list_spellings(column: Category) -> Iterator[str]:
    for key in column.keys:
        yield from (key, key.lower(), key.upper(), key.title(), key.capitalize(), unicodedata.normalize("NFD", key))
        if key.lstrip("-").isdecimal():
            yield f"{key}.0"
