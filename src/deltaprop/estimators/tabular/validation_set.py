"""The caller's own validation rows, `X_val` and `y_val`, which replace cross-validation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import scipy

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.encoding import Encoding
from deltaprop.estimators.tabular.rows import Rows
from deltaprop.files.tables.cells import Cells
from deltaprop.files.tables.options import warn


class ValidationSet(NamedTuple):
    """`read_columns` returns the cells of an encoding's used columns, and `targets` has the kept `rows`."""

    read_columns: Callable[[Encoding], list[Cells]]
    rows: Rows
    targets: Array

    def append_to(
        self, encoding: Encoding, values: list[Array], rows: Rows, targets: Array
    ) -> tuple[list[Array], Rows, Array]:
        """Return the training `values`, `rows` and `targets`, each followed by those of this set."""
        with name_validation_errors():
            own_values = encoding.read_values(self.read_columns(encoding))
        pairs = [(first, second[self.rows.indices]) for first, second in zip(values, own_values, strict=True)]
        all_values = [scipy.sparse.vstack(p, "csr") if scipy.sparse.issparse(p[0]) else np.concat(p) for p in pairs]
        kept, score_weights, weights = (
            np.concatenate([getattr(rows, name), getattr(self.rows, name)])
            for name in ("kept", "score_weights", "weights")
        )
        return all_values, Rows(kept, score_weights, weights, None, None), np.concatenate([targets, self.targets])


@contextmanager
def name_validation_errors() -> Iterator[None]:
    """The readers are those of the training set, whose messages name X, y and sample_weight."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"The validation set (X_val, y_val, sample_weight_val) is invalid: {error}") from error


def warn_of_overlap(first_occurrences: Array, training_count: int) -> None:
    """`first_occurrences` covers the training rows and then the validation rows."""
    is_duplicate = first_occurrences[training_count:] < training_count
    if is_duplicate.any():
        warn(
            f"{is_duplicate.sum():,} of {len(is_duplicate):,} validation rows duplicate training rows, which makes the "
            "scores optimistic and the intervals too narrow."
        )
