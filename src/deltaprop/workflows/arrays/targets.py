"""Convert an array of labels to a network's targets: class indices, or rows of numbers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.task_inference import check_class_labels, find_one_hot_rows
from deltaprop.training.network import Network
from deltaprop.training.outputs import is_regression
from deltaprop.workflows.arrays.inputs import read_labels


def list_classes(labels: Array) -> list[str | float]:
    """Return the sorted distinct labels, or the indices of one-hot columns."""
    if labels.ndim == 1:
        check_class_labels(labels, "The array of labels")
    classes = [*map(_normalize_label, np.unique(labels if labels.ndim == 1 else _decode_one_hot(labels)).tolist())]
    if len(classes) < 2:
        raise ValueError(f"Every label is {classes[0]!r}, but classification needs at least two classes.")
    return classes if labels.ndim == 1 else [*range(labels.shape[1])]


def read_targets(net: Network, path: Path, row_count: int) -> Array:
    """Return a file's labels as `net.fit` takes them. Under `MaskedCost`, NaN is a missing target."""
    return encode_labels(net, read_labels(path, row_count, allow_nan=net.architecture.loss.is_masked))


def encode_labels(net: Network, labels: Array) -> Array:
    """Return `labels` as `net.fit` takes them."""
    if not is_regression(net):
        return encode_classes(labels, net.classes) if net.classes else labels
    if (y := to_target_matrix(labels)).shape[1] != (size := net.architecture.loss.target_size):
        raise ValueError(f"The labels have {y.shape[1]} targets for each sample, but the model has {size}.")
    return y


def encode_classes(labels: Array, classes: Sequence[object]) -> Array:
    """Return each label's index in `classes`. The label 7 is the same class as 7.0 and "7"."""
    if labels.ndim > 1:
        if labels.shape[1] != len(classes):
            raise ValueError(f"The labels have {labels.shape[1]} columns, but the model has {len(classes)} classes.")
        return _decode_one_hot(labels)
    distinct, codes = np.unique(labels, return_inverse=True)
    index_by_name = {str(_normalize_label(name)): index for index, name in enumerate(classes)}
    indices: Array = np.array([index_by_name.get(str(_normalize_label(c)), -1) for c in distinct.tolist()])[codes]
    if indices[row := int(indices.argmin())] < 0:
        raise ValueError(f"The label in row {row}, {labels.item(row)!r}, is not one of the model's classes.")
    return indices


def to_target_matrix(labels: Array) -> Array:
    if labels.dtype.kind == "U":
        raise ValueError("Regression needs numeric targets, but the labels are strings.")
    return labels.reshape(len(labels), -1)


def _decode_one_hot(rows: Array) -> Array:
    if not (is_one_hot := find_one_hot_rows(rows)).all():
        raise ValueError(
            f"Classification needs class labels or one-hot rows, but row {is_one_hot.argmin()} of the labels has "
            f"{rows.shape[1]} values and is not one-hot."
        )
    return np.asarray(rows.argmax(axis=1))


def _normalize_label(label: Any) -> Any:
    return int(label) if isinstance(label, int | float) and label % 1 == 0 else label
