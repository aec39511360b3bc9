"""Encode a classifier's labels as class indices, and decode them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import sklearn
from scipy.sparse import issparse
from sklearn.utils import assert_all_finite
from sklearn.utils.multiclass import unique_labels

from deltaprop.backends.ops import Array


@dataclass
class Labels:
    """Two classes class_total one output. A multilabel target has an output for each column."""

    classes: Array
    multilabel: bool = False
    sparse: bool = False  # Whether multilabel predictions are a sparse matrix.

    @classmethod
    def from_targets(cls, y: Any) -> Self:
        if type(y) is np.ndarray and y.ndim == 1 and y.dtype.kind in "iubU":
            return cls(np.unique(y))
        assert_all_finite(y, input_name="y")
        return cls.from_binarizer(sklearn.preprocessing.LabelBinarizer().fit(y))

    @classmethod
    def from_binarizer(cls, binarizer: Any) -> Self:
        return cls(binarizer.classes_, binarizer.y_type_.startswith("multilabel"), bool(binarizer.sparse_input_))

    @property
    def n_outputs(self) -> int:
        return len(self.classes) if self.multilabel or len(self.classes) > 2 else 1

    @property
    def names(self) -> list[Any] | None:
        """The classes for `Network`, or None unless they are distinct strings or numbers."""
        names = self.classes.tolist()
        is_supported = all(isinstance(name, str | int | float) for name in names)
        return names if is_supported and len(names) == len(set(names)) > 1 and not self.multilabel else None

    @cached_property
    def _is_index_range(self) -> bool:
        return self.classes.dtype.kind in "iu" and np.array_equal(self.classes, np.arange(len(self.classes)))

    def encode(self, y: Any) -> Array:
        """Return class indices or, for a multilabel target, rows of booleans."""
        if self.multilabel or y.ndim == 2:
            if not self.multilabel or y.shape[1:] != self.classes.shape or not Labels.from_targets(y).multilabel:
                expected = f"{len(self.classes)} columns of 0 and 1" if self.multilabel else "one label for each row"
                raise ValueError(f"`y` has shape {y.shape}, but the model was fitted on {expected}.")
            return np.asarray(y.toarray() if issparse(y) else y, bool)
        if self._is_index_range and y.dtype.kind in "iu" and y.min() >= 0 and y.max() < len(self.classes):
            return np.asarray(y)
        try:
            order = self.classes.argsort()  # After an assignment to `classes_`, they may be unsorted.
            indices = order.take(self.classes.searchsorted(y, sorter=order), mode="clip")
            if (self.classes[indices] == y).all():
                return np.asarray(indices)
        except TypeError:  # Strings and numbers are not comparable.
            pass
        assert_all_finite(y, input_name="y")
        raise ValueError(
            f"`y` has classes not in `self.classes_`. `self.classes_` has {self.classes}. 'y' has {unique_labels(y)}."
        )

    def classify_outputs(self, outputs: Array) -> Array:
        """Return the predictions in the format of `encode`."""
        if self.multilabel:
            return outputs > 0.5
        return outputs.argmax(axis=1) if outputs.shape[1] > 1 else (outputs[:, 0] > 0.5).view(np.uint8)

    def decode(self, outputs: Array) -> Array:
        encoded = self.classify_outputs(outputs)
        return encoded.astype(int) if self.multilabel else self.classes.take(encoded, mode="clip")

    def compute_class_weights(
        self, class_weight: str | Mapping[Any, float], indices: Array, sample_weight: Array | None
    ) -> Array:
        """Return each class's weight. "balanced" gives the classes present equal totals, with an unchanged sum."""
        if self.multilabel:
            raise ValueError("class_weight needs one label for each row. For a multilabel target, use sample_weight.")
        if isinstance(class_weight, str):
            totals = np.bincount(indices.astype(np.intp), sample_weight, len(self.classes))
            class_total = totals.sum() / np.count_nonzero(totals)
            return np.asarray(class_total / np.where(totals > 0, totals, class_total))
        classes = self.classes.tolist()
        # A fold may lack a class, so an unknown key is an error only if some class has no weight.
        known = set(classes)
        if (unknown := [key for key in class_weight if key not in known]) and known - set(class_weight):
            raise ValueError(f"class_weight has {unknown}, which are not among the classes {classes}.")
        weights = np.array([class_weight.get(label, 1) for label in classes], float)
        if not ((weights >= 0) & (weights < np.inf)).all():
            raise ValueError(f"class_weight must be finite and not negative, not {class_weight}.")
        return weights
