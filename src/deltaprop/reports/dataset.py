"""The samples on which a report evaluates a network."""

import math
from typing import Any, NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.training.missing_targets import decode_missing_targets
from deltaprop.training.network import Network
from deltaprop.training.outputs import is_regression
from deltaprop.training.samples import to_real_array
from deltaprop.workflows.arrays.targets import encode_classes

_MIN_IMAGE_SIDE, _MIN_INFERRED_SIDE = 4, 8


class Dataset(NamedTuple):
    x: Any  # A dense or CSR matrix.
    y: Array | None  # Class indices, or (rows, outputs).
    sample_shape: tuple[int, ...]  # Before flattening.

    def take_inputs(self, rows: Array) -> Array:
        return np.asarray(self.x[rows] if isinstance(self.x, np.ndarray) else self.x[rows].toarray())


def prepare_dataset(model: Any, X: Any, y: Any) -> Dataset | None:
    """Validate `X` and `y`, which are as the `fit` of `model`, a `Network` or an MLP estimator, takes them."""
    if X is None:
        return None
    net = getattr(model, "network_", model)
    if net is not model:
        from sklearn.utils.validation import validate_data

        X = validate_data(model, X, reset=False, accept_sparse="csr")
        if y is not None and hasattr(model, "classes_"):
            y = y.toarray() if hasattr(y, "toarray") else np.asarray(y)
            y = encode_classes(y.ravel(), model.classes_.tolist()) if y.size == len(y) else y
    inputs = X.tocsr() if hasattr(X, "tocsr") else to_real_array("X", X)
    x = inputs.reshape(len(inputs), -1) if inputs.ndim > 2 or inputs.ndim == net.sizes[0] == 1 else inputs
    if y is not None:
        samples = net.samples(x, y)
        y = decode_missing_targets(samples.targets) if net.architecture.loss.is_masked else samples.targets
        if samples.has_class_indices and is_regression(net):
            y = np.eye(net.sizes[-1])[y.astype(np.intp)]
    return Dataset(x, y, inputs.shape[1:])


def infer_image_shape(net: Network, data: Dataset | None) -> tuple[int, ...] | None:
    """Return (height, width) or (height, width, 3) if the inputs seem to be images."""
    shape = tuple(size for size in data.sample_shape if size > 1) if data else ()
    if len(shape) > 1:
        return shape if shape[2:] in ((), (3,)) and min(shape[:2]) >= _MIN_IMAGE_SIDE else None
    return infer_square_shape(net.sizes[0])


def infer_square_shape(pixel_count: int) -> tuple[int, ...] | None:
    side = math.isqrt(pixel_count)
    return (side, side) if side * side == pixel_count and side >= _MIN_INFERRED_SIDE else None


def draw_samples(net: Network, data: Dataset | None, max_rows: int) -> tuple[Array, Array, str]:
    """Return inputs, targets and a description of them. Whatever `data` lacks is synthetic."""
    rng = np.random.default_rng(0)
    if data is None:
        x, description = rng.normal(size=(max_rows, net.sizes[0])), f"{max_rows:,} random inputs"
        if net.input_shift is not None and net.input_scale is not None:
            x = x * net.input_scale + net.input_shift
        if embedding := net.architecture.input_embedding:
            x[:, embedding.index_columns] = rng.integers(embedding.level_counts, size=(max_rows, len(embedding.tables)))
    else:
        row_count = data.x.shape[0]
        rows = np.sort(rng.choice(row_count, min(row_count, max_rows), replace=False))
        x, description = data.take_inputs(rows), f"{len(rows):,} of the {row_count:,} samples"
        if data.y is not None:
            return x, data.y[rows], description
    if is_regression(net):  # Another sample's outputs have the targets' units.
        y = np.clip(
            np.roll(net.predict(x)[:, : net.architecture.loss.target_size], 1, axis=0),
            *net.architecture.cost.target_range,
        )
    else:
        y = rng.integers(max(net.sizes[-1], 2), size=len(x))
    return x, y, f"{description}, with synthetic targets"
