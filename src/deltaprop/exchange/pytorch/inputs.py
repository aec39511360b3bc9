"""Convert what a module does before its first layer into input scaling, an `Embedding` and a column selection."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, cast

import numpy as np

from deltaprop.exchange.pytorch.steps import Chain, LayerStep, ScaleStep, Step, Weight, create_selection
from deltaprop.layers import Embedding


@dataclass(frozen=True, eq=False)
class EmbeddingTable:
    """An embedding table. It compares by identity."""

    weight: Weight
    padding_index: int | None = None


class InputColumn(NamedTuple):
    """(x[:, source] - shift) / scale, or table[x[:, source], component]."""

    source: int
    shift: float = 0.0
    scale: float = 1.0
    table: EmbeddingTable | None = None
    component: int = 0

    @property
    def is_raw(self) -> bool:
        return self == InputColumn(self.source)


@dataclass(frozen=True)
class InputStep(Step):
    """The first step of every chain."""

    columns: tuple[InputColumn, ...]

    def list_encodings(self, input_size: int) -> list[InputColumn]:
        """Return the scaling or the table of each input column. One that is scaled in several ways is left unscaled."""
        encodings: dict[int, InputColumn] = {}
        for column in (column._replace(component=0) for column in self.columns):
            if (previous := encodings.setdefault(column.source, column)) != column:
                if previous.table or column.table:
                    raise ValueError(f"input column {column.source} is scaled or embedded in more than one way")
                encodings[column.source] = InputColumn(column.source)
        return [encodings.get(source, InputColumn(source)) for source in range(input_size)]

    def get_scaling(self, input_size: int) -> dict[str, Any]:
        """Return the arguments `input_shift` and `input_scale` of `Network`, unless they would have no effect."""
        _, shifts, scales, *_ = zip(*self.list_encodings(input_size), strict=True)
        return {"input_shift": shifts, "input_scale": scales} if set(shifts) != {0} or set(scales) != {1} else {}

    def create_chain(self, input_size: int) -> Chain:
        """Return the steps that compute `columns` from the scaled inputs."""
        encodings = self.list_encodings(input_size)
        tables = {column.source: column.table for column in encodings if column.table}
        widths = (tables[source].weight.values.shape[1] if source in tables else 1 for source in range(input_size))
        starts = list(accumulate(widths, initial=0))
        selection = create_selection(tuple(starts[c.source] + c.component for c in self.columns), starts[-1])
        unapplied = [InputColumn(0) if c.table or c == encodings[c.source] else c for c in self.columns]
        shifts, scales = np.array([(column.shift, column.scale) for column in unapplied]).T
        if shifts.any() or (scales != 1).any():
            selection += (ScaleStep(1 / scales, -shifts / scales),)
        if not tables:
            return selection
        level_counts, dimensions = zip(*(table.weight.values.shape for table in tables.values()), strict=True)
        weights = {f"embeddings.{index}": table.weight for index, table in enumerate(tables.values())}
        padding_indices = [table.padding_index for table in tables.values()]
        return LayerStep(Embedding(level_counts, dimensions, list(tables), padding_indices), weights), *selection


def unify_inputs(chains: Sequence[Chain]) -> list[Chain]:
    """Return equivalent chains that start with the same `InputStep`, from which each selects its own columns."""
    column_lists = [cast(InputStep, chain[0]).columns for chain in chains]
    if len(set(column_lists)) == 1:
        return list(chains)
    indices = {column: index for index, column in enumerate(dict.fromkeys(sum(column_lists, ())))}
    return [
        (
            InputStep(tuple(indices)),
            *create_selection(tuple(map(indices.__getitem__, columns)), len(indices)),
            *chain[1:],
        )
        for columns, chain in zip(column_lists, chains, strict=True)
    ]
