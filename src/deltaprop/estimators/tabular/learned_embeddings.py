"""Train a network together with the embeddings of its keys, and then move those into the member's tables.

For training, an embedding's inputs are replaced by one column of levels. The result is a network of the ensemble's
architecture, so prediction treats an embedding as any other table.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.encoding import Encoding
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.lookup import Embedding

_UNSEEN_FRACTION = 0.03


@dataclass(frozen=True)
class EmbeddingLayout:
    """Each of a member's `network_count` networks has its own equal part of each embedding's inputs."""

    encoding: Encoding
    network_count: int

    @property
    def table_indices(self) -> list[int]:
        keys = enumerate(self.encoding.keys, len(self.encoding.target_encoded_indices))
        return [index for index, key in keys if key.is_embedding]

    def build_training_inputs(
        self, x: Array, levels: Sequence[Array], training_rows: Array, rng: np.random.Generator
    ) -> Array:
        """Return `x` without the embeddings' inputs, followed by their levels. `levels` has those of all tables.

        A few of `training_rows` get the unseen level instead, so that the networks learn what to predict for it.
        """
        if not self.table_indices:
            return x
        indices = [levels[index] % self._count_rows(index) for index in self.table_indices]
        for index, rows in zip(self.table_indices, indices, strict=True):
            rows[training_rows[rng.random(len(training_rows)) < _UNSEEN_FRACTION]] = self._count_rows(index) - 1
        other_inputs = x.take(self._list_other_inputs(), axis=1)  # Unlike indexing, `take` keeps rows contiguous.
        return np.concatenate([other_inputs, np.column_stack(indices)], axis=1, dtype=np.float32)

    def build_training_architecture(self, net: Architecture) -> Architecture:
        if not self.table_indices:
            return net
        first, table_count = len(self._list_other_inputs()), len(self.table_indices)
        embedding = Embedding(
            [self._count_rows(index) for index in self.table_indices],
            [self.encoding.table_widths[index] // self.network_count for index in self.table_indices],
            range(first, first + table_count),
        )
        return replace(net, input_size=first + table_count, layers=(embedding, *net.layers))

    def export_weights(
        self, weights: dict[str, Array], net: Architecture, network_index: int, tables: Sequence[Array]
    ) -> dict[str, Array]:
        """Convert trained `weights` to those of `net`, and write this network's embeddings into `tables`."""
        if not self.table_indices:
            return weights
        trained = {p.name: p.view(weights) for p in self.build_training_architecture(net).parameters}
        inputs = self._list_other_inputs()
        for number, index in enumerate(self.table_indices):
            width = self.encoding.table_widths[index] // self.network_count
            columns = network_index * width + np.arange(width)
            tables[index][:, columns] = trained[f"embeddings.{number}"]
            inputs = np.append(inputs, self.encoding.table_starts[index] + columns)
        exported = net.allocate_parameters()
        for parameter in net.parameters:
            entries: Any = {"scales": np.s_[inputs], "weights.0": np.s_[:, inputs]}.get(parameter.name, ...)
            parameter.view(exported)[entries] = trained[parameter.name]
        return exported

    def _count_rows(self, table_index: int) -> int:
        return len(self.encoding.keys[table_index - len(self.encoding.target_encoded_indices)].codes) + 1

    def _list_other_inputs(self) -> Array:
        starts, is_other = self.encoding.table_starts, np.ones(self.encoding.width, bool)
        for index in self.table_indices:
            is_other[starts[index] : starts[index + 1]] = False
        return np.flatnonzero(is_other)
