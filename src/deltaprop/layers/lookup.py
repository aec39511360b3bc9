"""The embedding layer: a table lookup for each integer column."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, Self, cast

import numpy as np

from deltaprop.backends.ops import Matrix, Ops
from deltaprop.formulas.math import Formula
from deltaprop.layers.base import Context, Deferred, Gradients, Layer, SavedState
from deltaprop.layers.columns import (
    join_ranges,
    replace_columns,
    select_columns,
    validate_columns,
    validate_input_size,
    validate_integers,
)
from deltaprop.layers.containers import Sequential
from deltaprop.layers.parameters import Normal, Parameter, ParameterAllocator, ParameterSpec
from deltaprop.layers.updates import RowSparseGradient, RowSparseSpec
from deltaprop.validation import validate_integer

_MAX_LEVEL_COUNT = 1 << 24  # Indices have the network's dtype, and float32 represents every integer up to this.


@dataclass(frozen=True)
class Embedding(Layer):
    """Replace each integer column x_c by row x_c of its table, y_c = E_c[x_c], and copy the other columns.

    It must be the first layer. As with `torch.optim.SparseAdam`, a step changes only the rows that its batch reads and
    their moments, whatever the optimizer. Weight decay and clipping also apply only to those rows.

    Args:
        level_counts: The number of rows of each table. Its column holds integers from 0 to one less than that.
        dimensions: The number of values in a row, for all tables or for each.
        columns: The input column of each table. By default, the first `len(level_counts)` columns.
        padding_indices: For each table, an index whose vector is always zero, or None.

    Raises:
        ValueError: If a size is not a positive integer, or the arguments differ in length.

    >>> Embedding([7, 50_000], dimensions=[4, 16]).columns
    (0, 1)
    """

    level_counts: Sequence[int]
    dimensions: int | Sequence[int] = 16
    columns: Sequence[int] | None = None
    padding_indices: Sequence[int | None] | None = None

    def forward(self, context: Context, inputs: Matrix) -> tuple[Matrix, SavedState]:
        ops, indices = context.ops, tuple(select_columns(context.ops, inputs, [c]) for c in self.index_columns)
        vectors = {
            column: (
                self._mask_padding(ops, column, index, ops.take_rows(table.bind(ops), index)),
                0,
                table.spec.shape[1],
            )
            for column, table, index in zip(self.index_columns, self.tables, indices, strict=True)
        }
        return replace_columns(ops, inputs, self.input_size, vectors), indices

    def backward(self, context: Context, saved: SavedState, output_gradient: Deferred) -> tuple[Deferred, Gradients]:
        """∂C/∂E_c[i] = Σ ∂C/∂y_c over the samples with x_c = i. ∂C/∂x is 0 for an index, and ∂C/∂y elsewhere."""
        ops, gradient, starts = context.ops, output_gradient.materialize(), self._list_output_starts()

        def sum_rows(column: int, index: Matrix) -> tuple[Matrix, Matrix]:
            vector_gradient = ops.concatenate_columns((gradient, starts[column], starts[column + 1]))
            return ops.sum_duplicate_rows(index, self._mask_padding(ops, column, index, vector_gradient))

        def copy_gradient(formula: Formula, *operands: Matrix, out: Sequence[Matrix]) -> tuple[Matrix, ...]:
            (zeros,) = ops.map(lambda xp, index: 0 * index, saved[0])
            ranges = (
                (zeros, 0, 1) if column in self.index_columns else (gradient, starts[column], starts[column + 1])
                for column in range(self.input_size)
            )
            return ops.map(formula, join_ranges(ops, ranges), *operands, out=out)

        return Deferred(copy_gradient), {
            table: RowSparseGradient(ops, partial(sum_rows, column, index), context.is_partial_batch)
            for column, table, index in zip(self.index_columns, self.tables, saved, strict=True)
        }

    def __post_init__(self) -> None:
        level_counts = validate_integers("level_counts", self.level_counts, 1)
        if max(level_counts) > _MAX_LEVEL_COUNT:
            raise ValueError(f"level_counts contains {max(level_counts)}: expected at most {_MAX_LEVEL_COUNT}.")
        if np.ndim(self.dimensions):
            dimensions = validate_integers("dimensions", self.dimensions, 1)
        else:
            dimensions = (validate_integer("dimensions", self.dimensions, 1),) * len(level_counts)
        columns = validate_columns(range(len(level_counts)) if self.columns is None else self.columns)
        for name, values in ("dimensions", dimensions), ("columns", columns):
            if len(values) != len(level_counts):
                raise ValueError(f"{name}={values} is invalid: expected {len(level_counts)} values, as level_counts.")
        vars(self).update(level_counts=level_counts, dimensions=dimensions, columns=columns)
        vars(self).update(padding_indices=_validate_padding_indices(self.padding_indices, level_counts))

    def build(self, input_size: int, allocator: ParameterAllocator) -> Self:
        layer = super().build(input_size, allocator)
        validate_input_size(layer, self.index_columns)
        return layer

    def declare_parameters(self) -> dict[str, ParameterSpec]:
        shapes = zip(self.level_counts, cast(Sequence[int], self.dimensions), strict=True)
        return {
            f"embeddings.{index}": RowSparseSpec(shape, Normal(1.0), decay=True, transposed_layout=True, indexed=False)
            for index, shape in enumerate(shapes)
        }

    @property
    def output_size(self) -> int:
        return self._list_output_starts()[-1]

    @property
    def index_columns(self) -> list[int]:
        return list(cast(Sequence[int], self.columns))

    @property
    def tables(self) -> list[Parameter]:
        """Each has the shape (level_count, dimension)."""
        return list(self.parameters.values())

    def get_padding_index(self, column: int) -> int | None:
        return self.padding_indices[self.index_columns.index(column)] if self.padding_indices else None

    def _mask_padding(self, ops: Ops, column: int, indices: Matrix, vectors: Matrix) -> Matrix:
        if (padding_index := self.get_padding_index(column)) is None:
            return vectors
        return ops.map(lambda xp, vector, index: xp.where(index == padding_index, 0, vector), vectors, indices)[0]

    def _list_output_starts(self) -> list[int]:
        """Return the first output column of each input column, followed by the output size."""
        widths = dict(zip(self.index_columns, cast(Sequence[int], self.dimensions), strict=True))
        return list(accumulate((widths.get(column, 1) for column in range(self.input_size)), initial=0))


def _validate_padding_indices(indices: Any, level_counts: Sequence[int]) -> tuple[int | None, ...] | None:
    """Return None if no table has a padding index."""
    if indices is None:
        return None
    if np.shape(indices) != (len(level_counts),) or any(
        index is not None and index not in range(count) for index, count in zip(indices, level_counts, strict=True)
    ):
        raise ValueError(
            f"padding_indices={indices!r} is invalid: expected None or an index below each of {level_counts}."
        )
    return tuple(None if index is None else int(index) for index in indices) if set(indices) != {None} else None


def find_input_embedding(root: Layer) -> Embedding | None:
    """Return the `Embedding` that reads the inputs of the tree `root`, if there is one."""
    while isinstance(root, Sequential):
        root = root.layers[0]
    return root if isinstance(root, Embedding) else None


def validate_embedding_position(root: Layer) -> None:
    """Raise `ValueError` if an `Embedding` reads computed values, which cannot be validated before a step."""
    for layer in root.walk():
        if isinstance(layer, Embedding) and layer is not find_input_embedding(root):
            raise ValueError(f"{layer.qualified_name} must be the first layer: it reads indices from the inputs.")
