"""Validate the caller's data without copying it. Kernels check no bounds, so all data passes through here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.backends.device import Device, DeviceTensor, import_tensor
from deltaprop.backends.ops import Array
from deltaprop.files.tensors import validate_real_array
from deltaprop.formulas.activations import Softmax
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.lookup import Embedding
from deltaprop.layers.steps import InputSpec
from deltaprop.training.missing_targets import encode_missing_targets, fill_masked_entries
from deltaprop.training.sparse import SparseRows, create_non_finite_error

_VALUES_PER_SCAN = 1 << 18
_DISTRIBUTION_SUM_TOLERANCE = 0.015  # Accepts rounded rows such as (0.33, 0.33, 0.33).


@dataclass
class Samples:
    """Rows whose shapes match a network. The back end checks that dense ones are finite as it reads them."""

    x: Array | SparseRows  # Or a `DeviceTensor`, which has an array's interface.
    y: Array | None = None  # Target rows, or one column of class indices.
    weights: Array | None = None  # One column.
    has_class_indices: bool = False
    prefix: str = ""  # For messages, such as "validation ".
    weight_scale: float = 1.0  # The caller's sample_weight is `weights` times this.
    _cached_inputs: Mapping[str, Any] | None = field(default=None, init=False, repr=False)

    @classmethod
    def from_inputs(cls, net: Architecture, scaling: dict[str, Array], x: ArrayLike, prefix: str = "") -> Self:
        name, input_size = f"{prefix}x", net.sizes[0]
        is_sparse = type(x) is not np.ndarray and hasattr(x, "tocsr")
        matrix: Any = x if type(x) is np.ndarray else import_tensor(name, x)
        if not is_sparse and type(matrix) is not DeviceTensor:
            matrix = to_real_array(name, matrix)
        if matrix.shape[:1] == (0,):
            raise ValueError(f"{name} has no rows.")
        if matrix.shape[1:] != (input_size,):
            hint = f" Try {name}.reshape(-1, {input_size})." * (matrix.ndim != 2 and matrix.size % input_size == 0)
            raise ValueError(f"{name} has shape {matrix.shape}, but the network takes (rows, {input_size}).{hint}")
        if (embedding := net.input_embedding) and not is_sparse:  # The step rejects a sparse matrix.
            _validate_indices(name, matrix, embedding, scaling)
        return cls(SparseRows.from_scipy(name, matrix, net.dtype, scaling) if is_sparse else matrix, prefix=prefix)

    def with_targets(self, net: Architecture, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        name, row_count, output_size = f"{self.prefix}y", len(self), net.loss.target_size
        targets = to_real_array(name, fill_masked_entries(y) if net.loss.is_masked else y)
        has_class_indices = targets.ndim == 1 and output_size > 1
        if targets.shape not in ((row_count,), (row_count, output_size)):
            raise ValueError(
                f"{name} has shape {targets.shape}. For {row_count} rows of {self.prefix}x and {output_size} targets "
                f"it must be {(row_count, output_size)}, or {(row_count,)}{' with class indices' * (output_size > 1)}."
            )
        targets = targets[:, None] if targets.ndim == 1 else targets
        if has_class_indices:
            _validate_labels(name, targets, output_size)
        else:
            _validate_target_range(name, targets, *net.cost.target_range)
            targets = encode_missing_targets(name, targets) if net.loss.is_masked else targets
        if sample_weight is None:
            return type(self)(self.x, targets, None, has_class_indices, self.prefix)
        # Normalised in float64, so that the weights' scale cannot overflow or underflow the network's dtype.
        weights = validate_sample_weight(f"{self.prefix}sample_weight", sample_weight, row_count)
        scale = compute_mean_weight(weights)
        return type(self)(self.x, targets, weights[:, None] / scale, has_class_indices, self.prefix, scale)

    def validate_distributions(self, net: Architecture) -> None:
        """Raise `ValueError` if the output is a softmax and a target row does not sum to 1."""
        if self.has_class_indices or not isinstance(net.activations[-1], Softmax):
            return
        with np.errstate(all="ignore"):
            row_sums = np.einsum("ij->i", self.targets, dtype=np.float64)
        is_invalid = (abs(row_sums - 1) > _DISTRIBUTION_SUM_TOLERANCE) & np.isfinite(row_sums)  # See `validate_finite`.
        if is_invalid.any():
            row_index = is_invalid.argmax()
            raise ValueError(
                f"Row {row_index} of {self.prefix}y sums to {row_sums[row_index]:g}, but output='softmax' needs target "
                "rows that sum to 1. Use output='sigmoid' for multilabel targets, or output='identity' for regression."
            )

    def __len__(self) -> int:
        return len(self.x)

    @property
    def targets(self) -> Array:
        """Class indices as a vector, or target rows."""
        assert self.y is not None
        return self.y[:, 0] if self.has_class_indices else self.y

    @cached_property
    def total_weight(self) -> float:
        return len(self) if self.weights is None else float(self.weights.sum(dtype=np.float64))

    def compute_mean(self, weighted_values: Array) -> float:
        with np.errstate(all="ignore"):
            return float(weighted_values.sum(dtype=np.float64)) / self.total_weight

    def find_class_indices(self, net: Architecture) -> Array | None:
        """Return each row's class from class indices, one-hot rows, or one column of 0 and 1 for a sigmoid."""
        y = self.targets
        if self.has_class_indices:
            return y
        if net.formula_names[-2] not in ("sigmoid", "softmax") or not ((y == 0) | (y == 1)).all():
            return None
        return y[:, 0] if y.shape[1] == 1 else y.argmax(axis=1) if (y.sum(axis=1) == 1).all() else None

    def get_input_spec(self, max_rows: int) -> InputSpec:
        return InputSpec(
            self.has_class_indices,
            self.weights is not None,
            self.x.get_capacity(max_rows) if isinstance(self.x, SparseRows) else 0,
        )

    def get_arrays(self, rows: slice | None = None) -> dict[str, Array]:
        x = self.x if rows is None else self.x[rows]
        arrays = x.get_arrays("x") if isinstance(x, SparseRows) else {"x": x}
        for name, array in (("y", self.y), ("sample_weight", self.weights)):
            if array is not None:
                arrays[name] = array if rows is None else array[rows]
        return arrays

    def get_device_inputs(self, device: Device, cache: bool) -> Mapping[str, Any]:
        """Return the arrays for `Program.run`. With `cache`, a GPU keeps copies while this object lives: one call."""
        if not cache:
            return device.prepare_inputs(self.get_arrays(), cache=False)
        if self._cached_inputs is None:
            self._cached_inputs = device.prepare_inputs(self.get_arrays(), cache=True)
        return self._cached_inputs

    def copy(self) -> Self:
        """Return samples in host memory that share none with the caller's arrays."""
        x = self.x[np.arange(len(self))] if isinstance(self.x, SparseRows) else np.array(self.x)
        return replace(self, x=x, y=np.array(self.y))

    def has_format_of(self, other: "Samples") -> bool:
        """Return whether these samples and `other` can be concatenated."""
        return (type(self.x), self.has_class_indices) == (type(other.x), other.has_class_indices)

    @classmethod
    def concatenate(cls, batches: Sequence[Any]) -> Self:
        """Return the rows of `batches`, which are `Samples` of one format with targets."""
        first, inputs = batches[0], [batch.x for batch in batches]
        x = SparseRows.concatenate(inputs) if isinstance(first.x, SparseRows) else np.concatenate(inputs)
        samples = cls(x, np.concatenate([batch.y for batch in batches]), None, first.has_class_indices)
        if any(batch.weights is not None for batch in batches):
            weights = [np.ones((len(b), 1)) if b.weights is None else b.weights * b.weight_scale for b in batches]
            samples.weight_scale = compute_mean_weight(all_weights := np.concatenate(weights))
            samples.weights = all_weights / samples.weight_scale
        return samples

    def subsample_rows(self, max_rows: int) -> Self:
        """Return up to `max_rows` rows without their weights. They are drawn at random, because data may be sorted."""
        rows = np.sort(np.random.default_rng(0).choice(len(self), min(max_rows, len(self)), replace=False))
        return type(self)(
            self.x[rows], None if self.y is None else self.y[rows], None, self.has_class_indices, self.prefix
        )

    def validate_finite(self, net: Architecture, scaling: dict[str, Array]) -> None:
        """Raise a `ValueError` that names the first value that is not finite in the network's dtype."""
        for name, array in self.get_arrays().items():
            rows = max(1, _VALUES_PER_SCAN // array.shape[-1])
            for start in range(0, len(array) if array.ndim == 2 else 0, rows):
                block = np.asarray(array[start : start + rows])
                with np.errstate(all="ignore"):
                    if (role := {"x": "input", "y": "target"}.get(name)) and f"{role}_shift" in scaling:
                        block = (block - scaling[f"{role}_shift"]) * scaling[f"{role}_factor"]
                    finite = np.isfinite(block.astype(net.dtype, copy=False))
                if not finite.all():
                    row, column = np.argwhere(~finite)[0] + (start, 0)
                    raise create_non_finite_error(
                        self.prefix + name, array[row, column], row, column, net.dtype
                    ) from None


def to_real_array(name: str, value: ArrayLike) -> Array:
    """Return `value` itself if it is an array of real numbers, and else a copy in float64."""
    if type(value) is not np.ndarray:
        if type(tensor := import_tensor(name, value)) is DeviceTensor:
            return np.asarray(tensor)
        if hasattr(value, "toarray"):
            raise ValueError(f"{name} is a sparse matrix. Pass {name}.toarray().")
    elif value.dtype.char in "fd":
        return value
    return np.asarray(validate_real_array(name, value))


def compute_mean_weight(weights: Array) -> float:
    """Return the mean of non-negative weights, even if their sum would overflow."""
    maximum = float(weights.max())
    return maximum and maximum * float(np.divide(weights, maximum, dtype=np.float64).sum() / weights.size)


def validate_sample_weight(name: str, sample_weight: ArrayLike, row_count: int) -> Array:
    """Return a float64 vector of `row_count` finite, non-negative weights that are not all zero."""
    weights = to_real_array(name, sample_weight).astype(np.float64, copy=False)
    if weights.shape != (row_count,):
        raise ValueError(f"{name} has shape {weights.shape}, but must have one number for each of {row_count} rows.")
    _raise_at_first_invalid(
        name, weights[:, None], ~((weights >= 0) & (weights < np.inf))[:, None], "weights are finite and not negative"
    )
    if not weights.any():
        raise ValueError(f"{name} is zero for every row.")
    return weights


def _validate_indices(name: str, x: Any, embedding: Embedding, scaling: dict[str, Array]) -> None:
    """Raise `ValueError` unless each value that `embedding` reads is a row index of its table."""
    columns, level_counts = embedding.index_columns, np.array(embedding.level_counts)
    if scaling:
        shifts, factors = scaling["input_shift"][columns], scaling["input_factor"][columns]
        if (is_scaled := (shifts != 0) | (factors != 1)).any():
            raise ValueError(
                f"{embedding.qualified_name} reads column {columns[is_scaled.argmax()]} as an index, but the network "
                "scales it: expected input_shift=0 and input_scale=1 for that column."
            )
    rows_per_scan = max(1, _VALUES_PER_SCAN // x.shape[1])
    for start in range(0, len(x), rows_per_scan):
        indices = np.asarray(x[start : start + rows_per_scan]).take(columns, axis=1)
        is_valid = (indices >= 0) & (indices < level_counts)
        if indices.dtype.kind == "f":
            is_valid &= indices == np.floor(indices)
        if not is_valid.all():
            row, table = np.argwhere(~is_valid)[0]
            raise ValueError(
                f"{name} has {str(indices[row, table]).replace('nan', 'NaN')} in row {start + row}, column "
                f"{columns[table]}, but {embedding.qualified_name} has level_counts[{table}]={level_counts[table]}: "
                f"expected an integer from 0 to {level_counts[table] - 1}."
            )


def _validate_labels(name: str, labels: Array, class_count: int) -> None:
    if labels.dtype.kind != "f" and labels.min() >= 0 and int(labels.max()) < class_count:
        return
    is_invalid = ~((labels >= 0) & (labels < class_count) & (labels == np.floor(labels)))
    _raise_at_first_invalid(name, labels, is_invalid, f"class indices are integers from 0 to {class_count - 1}")


def _validate_target_range(name: str, targets: Array, minimum: float, maximum: float) -> None:
    if (minimum > -np.inf and not targets.min() >= minimum) or (maximum < np.inf and not targets.max() <= maximum):
        is_invalid = (targets < minimum) | (targets > maximum)
        _raise_at_first_invalid(name, targets, is_invalid, f"this cost takes targets from {minimum:g} to {maximum:g}")


def _raise_at_first_invalid(name: str, values: Array, is_invalid: Array, rule: str) -> None:
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        raise ValueError(f"{name} has {str(values[row, column]).replace('nan', 'NaN')} in row {row}, but {rule}.")
