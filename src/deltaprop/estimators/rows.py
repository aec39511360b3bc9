"""The validation split and the shuffling, which consume the same random numbers as scikit-learn's."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import sklearn

from deltaprop.backends.ops import Array

_ROWS_BETWEEN_SNAPSHOTS = 1 << 16  # Copying the random state takes as long as shuffling thousands of rows.


@dataclass
class Rows:
    """The row indices, which persist across fits. Only `random` is mutated."""

    random: np.random.RandomState
    order: Array  # The training rows, in the last epoch's order.
    held_out: Array
    fraction: float | None = None

    @classmethod
    def create_empty(cls, random: np.random.RandomState) -> Self:
        return cls(random, np.arange(0), np.arange(0))

    def split_rows(self, n_rows: int, fraction: float | None = None, strata: Array | None = None) -> Self:
        """Return a new split, or `self` if `n_rows` and `fraction` are unchanged."""
        if (n_rows, fraction) == (len(self.order) + len(self.held_out), self.fraction):
            return self
        indices = np.arange(n_rows, dtype=np.min_scalar_type(n_rows))  # They are saved with the model.
        if fraction is None:
            return type(self)(self.random, indices, np.arange(0))
        order, held_out = sklearn.model_selection.train_test_split(
            indices, test_size=fraction, stratify=strata, random_state=self.random
        )
        if len(held_out) < 2:
            raise ValueError(
                "The validation set is too small. Increase 'validation_fraction' or the size of your dataset."
            )
        return type(self)(self.random, order, held_out, fraction)


class RowShuffler:
    """The `Shuffler` of one fit. Each epoch permutes the previous epoch's order."""

    def __init__(self, rows: Rows, shuffles: bool) -> None:
        self._rows, self._shuffles = rows, shuffles
        self._order, self._epoch_count = rows.order, 0
        self._snapshot: tuple[Any, Array, int] | None = None  # The random state, order and epoch count to replay from.

    def __len__(self) -> int:
        return len(self._order)

    def draw_orders(self, epochs: int) -> Array:
        random, orders = self._rows.random, np.empty((epochs, len(self)), np.int64)
        if not self._shuffles:
            orders[:] = self._order
            return orders
        if not self._snapshot or (self._epoch_count - self._snapshot[2]) * len(self) > _ROWS_BETWEEN_SNAPSHOTS:
            self._snapshot = random.get_state(legacy=False), self._order, self._epoch_count
        self._epoch_count += epochs
        for order in orders:
            order[:] = self._order
            random.shuffle(order)
            self._order = order
        return orders

    def get_rows_after(self, epochs: int) -> Rows:
        """Return the state after `epochs`, and roll back the shuffles of later epochs that did not complete."""
        rows = self._rows
        if self._snapshot and epochs < self._epoch_count:
            state, self._order, self._epoch_count = self._snapshot
            rows.random.set_state(state)
            self.draw_orders(epochs - self._epoch_count)
        if self._order is rows.order:
            return rows
        return Rows(rows.random, self._order.astype(rows.order.dtype), rows.held_out, rows.fraction)
