"""From the cells of a table to the input matrix of the networks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, starmap
from typing import Any, Literal, Self, cast

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.bags import Bag, SparseBlock, Text, fit_sparse_block, fit_text, is_free_text
from deltaprop.estimators.tabular.categories import UNSEEN
from deltaprop.estimators.tabular.columns import (
    RANKS_BY_KNOT_COUNT,
    Category,
    Column,
    Date,
    Ignored,
    Number,
    Scale,
    UsedColumn,
    fit_category,
    fit_number,
    scale_smoothly,
)
from deltaprop.estimators.tabular.keys import Key
from deltaprop.estimators.tabular.sparse import SparseCells
from deltaprop.files.tables.cells import NA_TOKENS, Cells, Table
from deltaprop.files.tables.inference import infer_schema
from deltaprop.files.tables.options import warn
from deltaprop.files.tables.parsing import parse_categories, parse_floats, record_conventions
from deltaprop.files.tables.schema import Schema

_BLOCK_CELLS, _MIN_BLOCK_ROWS, _CACHED_CELLS = 1 << 19, 1024, 1 << 15
_MAX_ONE_HOT_CELLS, _ONE_HOT_COUNT_RANGE = 100_000_000, (8, 100)
_CELLS_PER_CATEGORY, _CELLS_PER_CHARACTER, _SAMPLED_ROW_COUNT = 5, 4, 200
_MIN_DRIFT_ROWS, _MIN_RATE_INCREASE, _DRIFT_SIGNIFICANCE = 3, 0.05, 1e-3
_COLUMN_CLASSES: dict[str, Any] = {
    cls.__name__.lower(): cls for cls in (Number, Date, Category, Text, SparseBlock, Ignored)
}

type DeclaredUsage = Literal["category", "text"]


@dataclass(frozen=True)
class Encoding:
    """The input layout is | ranks, repeated | scaled values and indicators | rows of each member's own tables |.

    A member has a table for each of `target_encoded_indices`, then for each of `keys`, and then for each of `bags`.
    """

    schema: Schema
    columns: list[Column]
    training_row_count: int
    curves: int = 1
    encoded_target_count: int = 0
    bag_width: int = 0
    keys: tuple[Key, ...] = ()

    @cached_property
    def used(self) -> list[UsedColumn]:
        return [column for column in self.columns if not isinstance(column, Ignored)]

    @cached_property
    def target_encoded_indices(self) -> list[int]:
        """The indices in `used` of the columns that have target encodings."""
        return [index for index, column in enumerate(self.used) if column.has_target_encoding]

    @cached_property
    def bags(self) -> list[int]:
        """The indices in `used` of the columns whose values are sparse matrices."""
        return [index for index, column in enumerate(self.used) if isinstance(column, Bag)]

    @property
    def sparse_block(self) -> SparseBlock | None:
        """The last column, if X was a wide sparse matrix. The others are then only some of its columns."""
        return self.columns[-1] if isinstance(self.columns[-1], SparseBlock) else None

    @property
    def feature_count(self) -> int:
        """The number of columns of X."""
        return self.sparse_block.column_count if self.sparse_block else len(self.columns)

    @cached_property
    def table_widths(self) -> list[int]:
        key_widths = [key.width for key in self.keys]
        return (
            [self.encoded_target_count] * len(self.target_encoded_indices)
            + key_widths
            + [self.bag_width] * len(self.bags)
        )

    @cached_property
    def table_columns(self) -> list[list[int]]:
        """For each table, the indices in `used` of the columns that select its rows."""
        return [
            *([i] for i in self.target_encoded_indices),
            *(key.columns for key in self.keys),
            *([i] for i in self.bags),
        ]

    @cached_property
    def table_starts(self) -> list[int]:
        """The first input of each table, followed by the end of the last."""
        return list(accumulate(self.table_widths, initial=self.target_encoding_start))

    @property
    def rank_count(self) -> int:
        return self._rank_starts[-1]

    @property
    def embedding_count(self) -> int:
        return self.curves * self.rank_count

    @property
    def target_encoding_start(self) -> int:
        return self._direct_starts[-1]

    @property
    def width(self) -> int:
        """A table with no usable column has one input of zeros."""
        return self.table_starts[-1] or 1

    @property
    def block_rows(self) -> int:
        return max(_BLOCK_CELLS // self.width, _MIN_BLOCK_ROWS)

    @cached_property
    def inputs_by_column(self) -> list[Array]:
        """For each of `used`, the indices of its inputs. Those of a cross are listed for each of its columns."""
        indices = np.arange(len(self.used))
        owners = np.concatenate([
            np.tile(indices.repeat(np.diff(self._rank_starts)), self.curves),
            indices.repeat(np.diff(self._direct_starts)),
        ])  # fmt: skip
        inputs = np.split(owners.argsort(kind="stable"), np.bincount(owners, minlength=len(indices)).cumsum())[:-1]
        for columns, (start, stop) in zip(self.table_columns, pairwise(self.table_starts), strict=True):
            for index in columns:
                inputs[index] = np.append(inputs[index], np.arange(start, stop))
        return inputs

    def read_values(self, columns: Sequence[Cells | Array]) -> list[Array]:
        """Parse the cells of the `used` columns to floats, levels or vectors. Warn of new missing or unseen values.

        An array in `columns` is already parsed.
        """
        record_conventions([cells for cells in columns if isinstance(cells, Cells)], self.schema)
        values = []
        for column, cells in zip(self.used, columns, strict=True):
            if not isinstance(cells, Cells):
                values.append(cells)
                continue
            if isinstance(column, Category):
                values.append(self._read_levels(column, cells))
                continue
            if isinstance(column, Bag):
                values.append(self._read_vectors(column, cells))
                continue
            values.append(parse_floats(cells, self.schema.columns[column.name], self.schema))
            if len(cells) >= _MIN_DRIFT_ROWS:
                self._check_rate(cells, np.isnan(values[-1]), column.missing_rate, "missing")
        return values

    def find_levels(self, values: Sequence[Array]) -> list[Array]:
        """For each table, return each row's index in it, or for a bag the sparse weights of all its rows."""
        return [
            *(
                cast(Number | Category, self.used[index]).find_levels(values[index])
                for index in self.target_encoded_indices
            ),
            *(key.find_levels(values) for key in self.keys),
            *(values[index] for index in self.bags),
        ]

    def build_matrix(self, values: Sequence[Array], row_count: int) -> Array:
        """Return the inputs for the result of `read_values`, with zeros for the target encodings."""
        x = np.empty((row_count, self.width), np.float32)
        for start in range(0, row_count, self.block_rows):
            rows = slice(start, start + self.block_rows)
            block = np.zeros(x[rows].shape[::-1], np.float32)  # Transposed, so that each input is contiguous.
            self._write_block(block, values if row_count <= self.block_rows else [column[rows] for column in values])
            x[rows] = block.T
        return x

    def to_json(self) -> dict[str, Any]:
        columns = list(map(_serialize_column, self.columns))
        counts = {
            "training_row_count": self.training_row_count,
            "embeddings_per_column": self.curves,
            "target_encodings": self.encoded_target_count,
            "bag_width": self.bag_width,
        }
        return {
            "schema": self.schema.to_json(),
            "columns": columns,
            "keys": [key.to_json() for key in self.keys],
            **counts,
        }

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        schema, columns = Schema.from_json(config["schema"]), list(map(_deserialize_column, config["columns"]))
        names = "training_row_count", "embeddings_per_column", "target_encodings", "bag_width"
        encoding = cls(schema, columns, *(config[name] for name in names))
        return replace(encoding, keys=tuple(map(Key.from_json, config["keys"])))

    @cached_property
    def _rank_starts(self) -> list[int]:
        return list(accumulate((column.rank_count for column in self.used), initial=0))

    @cached_property
    def _direct_starts(self) -> list[int]:
        return list(accumulate((column.direct_input_count for column in self.used), initial=self.embedding_count))

    def _write_block(self, block: Array, values: Sequence[Array]) -> None:
        features: list[tuple[int, Scale, Array]] = []
        for column, column_values, start in zip(self.used, values, self._direct_starts, strict=False):
            if isinstance(column, Category):
                block[start : start + column.one_hot_count] = column_values == np.arange(column.one_hot_count)[:, None]
            if not isinstance(column, Number):
                continue
            index = start
            for scale, feature in zip(column.scales, column.extract_features(column_values), strict=True):
                if scale:
                    features.append((index, scale, feature))
                    index += 1
            if column.missing_rate:
                block[index] = np.isnan(column_values)
        ranks, group_size = iter(block), _CACHED_CELLS // block.shape[1] + 1
        for first in range(0, len(features), group_size):
            indices, scales, arrays = zip(*features[first : first + group_size], strict=True)
            medians, spreads = np.array([scale[:2] for scale in scales]).T[:, :, None]
            imputed = np.array(arrays)
            np.copyto(imputed, medians, where=np.isnan(imputed))
            block[list(indices)] = scale_smoothly(imputed, medians, spreads)
            for scale, feature in zip(scales, imputed, strict=True):
                if scale.has_rank:
                    next(ranks)[:] = np.interp(feature, scale.knots, RANKS_BY_KNOT_COUNT[len(scale.knots)])
        block[: self.embedding_count].reshape(self.curves, self.rank_count, block.shape[1])[1:] = block[
            : self.rank_count
        ]

    def _read_vectors(self, column: Bag, cells: Cells) -> Any:
        if isinstance(column, SparseBlock):
            return column.scale_matrix(cells.values)
        return cast(Text, column).vectorize_texts(*parse_categories(cells, self.schema.columns[column.name]))

    def _read_levels(self, column: Category, cells: Cells) -> Array:
        texts, codes = parse_categories(cells, self.schema.columns[column.name])
        if cells.source.has_na_tokens:  # A text file may write a missing value as NA, unless that is a category.
            texts = ["" if text in NA_TOKENS and column.index.find_index(text) == UNSEEN else text for text in texts]
        levels = np.array(list(map(column.index.find_index, texts)))[codes]
        if len(cells) >= _MIN_DRIFT_ROWS:
            is_missing = np.array([not text for text in texts])[codes]
            self._check_rate(cells, is_missing, column.missing_rate, "missing")
            self._check_rate(cells, (levels == UNSEEN) & ~is_missing, column.unseen_rate, "unseen in training")
        return np.asarray(levels)

    def _check_rate(self, cells: Cells, mask: Array, training_rate: float, description: str) -> None:
        """Warn if `mask` is true more often than in training, by Fisher's exact test with Bonferroni's correction."""
        count, row_count = np.count_nonzero(mask), len(mask)
        if count < _MIN_DRIFT_ROWS or count / row_count < training_rate + _MIN_RATE_INCREASE:
            return
        from scipy.stats import hypergeom

        total_count = count + round(training_rate * self.training_row_count)
        p_value = hypergeom.sf(count - 1, row_count + self.training_row_count, total_count, row_count)
        if p_value < _DRIFT_SIGNIFICANCE / len(self.used):
            warn(
                f"Column {cells.name!r} is {description} in {count / row_count:.0%} of rows, where {training_rate:.0%} "
                f"is expected. The first is {cells.describe_first(mask)}."
            )


def estimate_cells_per_row(cells: Cells) -> float:
    """Return the time to encode one row of a column, in units of the time for one number."""
    if isinstance(cells, SparseCells):
        return float(cells.values.nnz / len(cells))
    if cells.dtype_kind != "U":
        return 1
    sample = cells.take_rows(np.arange(0, len(cells), len(cells) // _SAMPLED_ROW_COUNT or 1))
    is_text = is_free_text(*sample.dictionary)
    return _CELLS_PER_CHARACTER * sample.values.nbytes / len(sample) if is_text else _CELLS_PER_CATEGORY


def fit_encoding(
    table: Table, declared_usages: Mapping[str, DeclaredUsage], max_one_hot_cells: float = np.inf, bag_width: int = 1
) -> tuple[Encoding, list[Array]]:
    """Return the encoding of a training table, and the values of its used columns."""
    cells_list = [cells for cells in table.columns.values() if not isinstance(cells, SparseCells)]
    schema = table.schema or infer_schema(cells_list, dict.fromkeys(declared_usages, "text"))
    text_count = sum(schema.columns[cells.name].type == "text" for cells in cells_list)
    one_hot_cells = min(max_one_hot_cells, _MAX_ONE_HOT_CELLS)
    max_one_hot_count = int(np.clip(one_hot_cells // (len(table) * (text_count or 1)), *_ONE_HOT_COUNT_RANGE))

    def fit_column(name: str, cells: Cells) -> tuple[Column, Any]:
        if isinstance(cells, SparseCells):
            return fit_sparse_block(name, cells.values, bag_width)
        if (column_type := schema.columns[name].type) != "text":
            floats = parse_floats(cells, schema.columns[name], schema)
            return fit_number(Date if column_type == "date" else Number, name, floats), floats
        (texts, codes), usage = parse_categories(cells, schema.columns[name]), declared_usages.get(name)
        if usage == "text" or (usage is None and is_free_text(texts, codes)):
            return fit_text(name, texts, codes, bag_width) or (Ignored(name, "no recurring text"), None)
        column = fit_category(name, texts, codes, max_one_hot_count, usage == "category")
        if not isinstance(column, Category):
            return column, None
        return column, np.array(list(map(column.index.find_index, texts)))[codes]

    fitted = list(starmap(fit_column, table.columns.items()))
    if not (values := [values for column, values in fitted if not isinstance(column, Ignored)]):
        warn("No column of X distinguishes its rows, so the model predicts the same for all of them.")
    return Encoding(schema, [column for column, _ in fitted], len(table), bag_width=bag_width), values


def _serialize_column(column: Column) -> dict[str, Any]:
    entry = {"type": type(column).__name__.lower()} | {name: getattr(column, name) for name in column.__match_args__}
    if isinstance(column, Number):
        entry["scales"] = [scale and scale._asdict() | {"knots": scale.knots.tolist()} for scale in column.scales]
    return entry


def _deserialize_column(entry: Mapping[str, Any]) -> Column:
    fields = {name: value for name, value in entry.items() if name != "type"}
    if issubclass(cls := _COLUMN_CLASSES[entry["type"]], Number):
        fields["scales"] = [
            scale and Scale(**scale | {"knots": np.array(scale["knots"])}) for scale in fields["scales"]
        ]
    column: Column = cls(**fields)
    return column
