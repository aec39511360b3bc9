"""Pair shards of inputs with shards of targets. A pair is read as one shard, so one shuffle applies to both."""

from collections.abc import Iterator
from copy import copy

import numpy as np

from deltaprop.files.activations.shard import Array, Shard


class PairedShard(Shard):
    """Each row is a row of `inputs` followed by the same row of `targets`.

    Targets that have the leading axes of the inputs, and no mask or skip of their own, use those of the inputs.
    """

    def __init__(self, inputs: Shard, targets: Shard) -> None:
        has_same_axes = inputs.shape[:-1] == targets.shape[:-1]
        if has_same_axes and targets.layout.n_rows == np.prod(targets.shape[:-1]):
            targets = copy(targets)
            targets.layout = inputs.layout
        if inputs.layout.n_rows != targets.layout.n_rows:
            raise ValueError(
                f"{inputs.name} has {inputs.layout.n_rows:,} rows, but its targets, {targets.name}, "
                f"have {targets.layout.n_rows:,}."
            )
        if has_same_axes and not inputs.layout.selects_same_rows(targets.layout):
            raise ValueError(f"mask and skip select different rows of {inputs.name} and its targets, {targets.name}.")
        self.inputs, self.targets, self.target_width = inputs, targets, targets.shape[-1]
        self.name, self.layout = inputs.name, copy(inputs.layout)
        self.shape = (*inputs.shape[:-1], inputs.shape[-1] + self.target_width)
        self.dtype = np.result_type(inputs.dtype, targets.dtype)

    def copy_array(self) -> None:
        self.inputs.copy_array()
        self.targets.copy_array()

    def get_ndarray(self) -> None:
        return None

    def read_rows(self, rows: Array) -> Iterator[Array]:
        rows = rows + (self.inputs.layout.n_rows - self.layout.n_rows)  # A stream drops the rows that it has read.
        for start in range(0, len(rows), self._rows_per_chunk):
            indices = rows[start : start + self._rows_per_chunk]
            # Each side has narrower rows than the pair, so it yields one chunk.
            yield np.concatenate([*self.inputs.read_rows(indices), *self.targets.read_rows(indices)], axis=1)


class PairedShardIterator(Iterator[Shard]):
    """Pairs the shards of two sources. They stay aligned after an exception, which drops both shards or neither."""

    def __init__(self, inputs: Iterator[Shard], targets: Iterator[Shard]) -> None:
        self._sources = inputs, targets
        self._pending: list[Shard | ValueError | TypeError | None] = []

    def __next__(self) -> Shard:
        for source in self._sources[len(self._pending) :]:
            try:
                self._pending.append(next(source, None))
            except (ValueError, TypeError) as error:
                self._pending.append(error)
        (inputs, targets), self._pending = self._pending, []
        if isinstance(inputs, Exception):
            raise inputs
        if isinstance(targets, Exception):
            raise targets
        if inputs and targets:
            return PairedShard(inputs, targets)
        if unpaired := inputs or targets:
            missing = "targets" if inputs else "inputs"
            raise ValueError(f"{unpaired.name} has no {missing}: the {missing} have fewer shards or batches.")
        raise StopIteration


def pair_stored_shards(inputs: list[Shard], targets: list[Shard]) -> list[Shard]:
    """Pair the shards in order. A single shard, such as an array, is split to match the other side's shards."""
    if len(inputs) == 1 < len(targets):
        inputs = _split_shard(inputs[0], targets)
    elif len(targets) == 1 < len(inputs):
        targets = _split_shard(targets[0], inputs)
    return list(PairedShardIterator(iter(inputs), iter(targets)))


def _split_shard(shard: Shard, others: list[Shard]) -> list[Shard]:
    starts = np.cumsum([0, *(other.layout.n_rows for other in others)])
    if shard.layout.n_rows != starts[-1]:
        raise ValueError(
            f"{shard.name} has {shard.layout.n_rows:,} rows, but is paired with {starts[-1]:,}, "
            f"in the {len(others)} shards from {others[0].name} to {others[-1].name}."
        )
    parts = [copy(shard) for _ in others]
    for part, other, start in zip(parts, others, starts, strict=False):
        part.layout = copy(shard.layout)
        part.layout.drop_first_rows(int(start))
        part.layout.n_rows = other.layout.n_rows
    for part in parts[:-1]:  # The parts index the same sequences, which must be counted once.
        part.layout.shape = (0, *shard.layout.shape[1:])
    return list(parts)
