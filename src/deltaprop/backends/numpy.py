"""The reference back end: it evaluates each operation eagerly in NumPy."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from deltaprop.backends.noise import NOISE_BITS, generate_noise_bits
from deltaprop.backends.ops import Array, NonFiniteDataError, Region, StepFunction, Steps
from deltaprop.formulas.math import REDUCTIONS, Formula, Value
from deltaprop.formulas.tracing import trace


class NumpyMath:
    """The `xp` namespace for eager evaluation. Primitives that are not defined here are NumPy's."""

    def __getattr__(self, name: str) -> Callable[..., Value]:
        function: Callable[..., Value] = getattr(np, name)
        return function

    def erf(self, x: Value) -> Value:
        from scipy.special import erf

        return erf(x)

    def where(self, condition: Value, x: Value, y: Value) -> Value:
        return np.asarray(np.where(condition, x, y), np.result_type(condition, x, y, 1.0)).view(_FormulaArray)

    def row_sum(self, x: Value) -> Value:
        return np.sum(x, axis=-1, keepdims=True)

    def row_max(self, x: Value) -> Value:
        return np.max(x, axis=-1, keepdims=True)


def _cast_predicate(predicate: np.ufunc) -> Callable[..., Value]:
    return lambda *values: predicate(*values).astype(values[0].dtype)


class _FormulaArray(np.ndarray[Any, np.dtype[Any]]):
    """An array with the semantics of a traced value: `+=` is not in place, and comparisons return 1.0 or 0.0."""

    __iadd__, __isub__ = np.ndarray.__add__, np.ndarray.__sub__  # type: ignore[assignment]
    __imul__, __itruediv__, __ipow__ = np.ndarray.__mul__, np.ndarray.__truediv__, np.ndarray.__pow__  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__ = map(_cast_predicate, (np.less, np.less_equal, np.greater, np.greater_equal))
    __eq__, __ne__ = map(_cast_predicate, (np.equal, np.not_equal))
    __and__, __or__, __invert__ = map(_cast_predicate, (np.logical_and, np.logical_or, np.logical_not))


def evaluate_formula(formula: Formula, *operands: Array) -> list[Array]:
    """Evaluate `formula(xp, *operands)`. A result may alias an operand, or be a read-only broadcast scalar."""
    results = formula(NumpyMath(), *(operand.view(_FormulaArray) for operand in operands))
    shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    arrays = [
        np.asarray(result, operands[0].dtype) for result in (results if isinstance(results, tuple) else [results])
    ]
    return [array if array.ndim else np.broadcast_to(array, shape) for array in arrays]


@dataclass(frozen=True)
class _MaskedMatrix(NumpyMath):
    """A sparse matrix as dense values and a mask. As an `xp` namespace, it reduces over the stored entries only."""

    values: Array
    mask: Array

    @property
    def T(self) -> "_MaskedMatrix":
        return _MaskedMatrix(self.values.T, self.mask.T)

    def row_sum(self, x: Value) -> Value:
        return super().row_sum(np.where(self.mask, x, 0)).view(_FormulaArray)

    def row_max(self, x: Value) -> Value:
        return super().row_max(np.where(self.mask, x, -np.inf)).view(_FormulaArray)

    def map_entries(self, formula: Formula, operands: Sequence[Value]) -> tuple[Value, ...]:
        traced = trace(formula, len(operands))
        results = evaluate_formula(lambda xp, *values: formula(self, *values), *map(_to_dense, operands))
        return tuple(
            result if traced.nodes[node][0] in REDUCTIONS else _MaskedMatrix(np.where(self.mask, result, 0), self.mask)
            for node, result in zip(traced.outputs, results, strict=True)
        )


def _to_dense(matrix: Value) -> Value:
    return matrix.values if isinstance(matrix, _MaskedMatrix) else matrix


@dataclass(frozen=True)
class NumpyOps:
    """Implements `Ops` for one step."""

    arrays: Mapping[str, Array]
    dtype: np.dtype[Any]
    rows: Array | slice  # The batch's row indices in the input arrays.
    positions: slice  # The batch's row indices in the output arrays.
    coefficients: Array
    rng_offset: int

    def gather(self, name: str, columns: int, scaling: tuple[str, str] | None = None) -> Array:
        batch = self.arrays[name][self.rows]
        if scaling:
            batch = (batch - self.arrays[scaling[0]]) * self.arrays[scaling[1]]
        batch = batch.astype(self.dtype)
        if not np.isfinite(batch).all():
            raise NonFiniteDataError
        return batch

    def gather_sparse(self, name: str, columns: int, capacity: int) -> Value:
        from scipy.sparse import csr_array

        values, indices, starts = (self.arrays[f"{name}.{key}"] for key in ("values", "indices", "starts"))
        entries = slice(starts[0], starts[-1])
        return csr_array((values[entries], indices[entries], starts - starts[0]), (len(starts) - 1, columns))[self.rows]

    def store(self, name: str, matrix: Value) -> None:
        target = self.arrays[name][self.positions]
        if isinstance(matrix, _MaskedMatrix):
            target[np.arange(target.shape[1]) < matrix.mask.sum(axis=1, keepdims=True)] = matrix.values[matrix.mask]
        else:
            target[...] = matrix.reshape(target.shape)

    def bind_matrix(self, name: str, region: Region) -> Array:
        return region.view_matrix(self.arrays[name])

    def load_coefficient(self, index: int) -> Array:
        return self.coefficients[index].astype(self.dtype).reshape(1, 1)  # type: ignore[no-any-return]

    def column_indices(self, columns: int) -> Array:
        return np.arange(columns, dtype=self.dtype)[None]

    def random_uniform(self, columns: int, stream: int) -> Array:
        counters = (self.rng_offset + np.arange(self.positions.start, self.positions.stop)).astype(np.uint32)
        bits = generate_noise_bits(counters[:, None], np.arange(columns, dtype=np.uint32), np.array([stream], "u4"))
        return np.asarray(bits / 2**NOISE_BITS, self.dtype)

    def repeat_rows(self, matrix: Value, repeats: int) -> Array:
        return np.asarray(matrix).repeat(repeats, axis=0)

    def tile_identity(self, size: int) -> Array:
        return np.tile(np.eye(size, dtype=self.dtype), (self.positions.stop - self.positions.start, 1))

    def concatenate_columns(self, *ranges: tuple[Value, int, int]) -> Array:
        return np.hstack([matrix[:, start:stop] for matrix, start, stop in ranges])

    def take_rows(self, table: Value, indices: Value) -> Array:
        is_valid = (indices >= 0) & (indices < len(table))
        return np.asarray(np.where(is_valid, table[np.where(is_valid, indices, 0)[:, 0].astype(np.intp)], 0))

    def put_rows(self, table: Value, indices: Value, values: Value) -> None:
        is_valid = ((indices >= 0) & (indices < len(table)))[:, 0]
        table[indices[is_valid, 0].astype(np.intp)] = values[is_valid]

    def sum_duplicate_rows(self, indices: Value, values: Value) -> tuple[Array, Array]:
        _, first_rows, groups = np.unique(indices[:, 0], return_index=True, return_inverse=True)
        unique_indices, sums = np.full_like(indices, -1), np.zeros_like(values)
        unique_indices[first_rows] = indices[first_rows]
        np.add.at(sums, first_rows[groups], values)
        return unique_indices, sums

    def squared_norm(self, matrices: Sequence[Value]) -> Array:
        return np.full((1, 1), sum(np.square(matrix).sum() for matrix in matrices), self.dtype)

    def top_k(self, matrix: Value, thresholds: Value, k: int) -> _MaskedMatrix:
        order = np.argsort(np.where(matrix > thresholds, -matrix, np.inf), axis=1, kind="stable")
        mask = (matrix > thresholds) & (order.argsort(axis=1) < k)
        return _MaskedMatrix(np.where(mask, matrix, 0), mask)

    def batch_top_k_threshold(self, matrix: Value, k: int) -> Array:
        excluded = np.sort(matrix.values[matrix.mask])[: -k * len(matrix.mask)]
        return np.full((1, 1), excluded.max(initial=-np.inf), self.dtype)

    def piecewise_linear(self, x: Value, bin_weights: Value) -> Array:
        bins, columns = bin_weights.shape
        return np.hstack([(_compute_ramps(x[:, :columns], bins) * bin_weights).sum(axis=1), x[:, columns:]])

    def piecewise_linear_backward(self, x: Value, output_gradient: Value, bins: int, columns: int) -> Array:
        return np.asarray((_compute_ramps(x[:, :columns], bins) * output_gradient[:, None, :columns]).sum(axis=0))

    def map(self, formula: Formula, *operands: Value, out: Sequence[Value] = ()) -> tuple[Value, ...]:
        if sparse := [operand for operand in operands if isinstance(operand, _MaskedMatrix)]:
            return sparse[0].map_entries(formula, operands)
        matrices = [np.array(result) for result in evaluate_formula(formula, *operands)]
        for target, matrix in zip(out, matrices, strict=False):
            target[...] = matrix
        return tuple(out or matrices)

    def matmul(
        self, left: Value, right: Value, epilogue: Formula, *operands: Value, out: Sequence[Value] = ()
    ) -> tuple[Array, ...]:
        return self.map(epilogue, _to_dense(left) @ right, *operands, out=out)

    def column_sums(
        self, matrix: Value, epilogue: Formula, *operands: Value, out: Sequence[Value] = ()
    ) -> tuple[Array, ...]:
        return self.map(epilogue, _to_dense(matrix).sum(axis=0, keepdims=True), *operands, out=out)


def _compute_ramps(x: Array, bins: int) -> Array:
    """Return ramp_b(x) with shape (rows, bins, columns)."""
    bin_indices = np.arange(bins, dtype=x.dtype)[:, None]
    return np.asarray(np.clip(x[:, None] * bins - bin_indices, 0, 1) - (1 - (bin_indices + 0.5) / bins))


@dataclass(frozen=True)
class NumpyProgram:
    step_function: StepFunction
    dtype: np.dtype[Any]
    max_rows: int
    nbytes = 0  # Intermediate arrays are freed after each step.

    def run(self, arrays: Mapping[str, Array], steps: Steps, n_jobs: int | None) -> None:
        # The caller detects and reports overflow.
        with np.errstate(all="ignore"), limit_blas_threads(n_jobs):
            for step, (start, stop) in enumerate(pairwise(steps.starts.tolist())):
                positions = slice(start, stop)
                rows = positions if steps.order is None else steps.order[positions]
                coefficients = np.empty(0) if steps.coefficients is None else steps.coefficients[step]
                self.step_function(NumpyOps(arrays, self.dtype, rows, positions, coefficients, steps.rng_offset))


def limit_blas_threads(n_jobs: int | None) -> AbstractContextManager[Any]:
    return _get_thread_pools().limit(limits=n_jobs, user_api="blas") if n_jobs and n_jobs > 0 else nullcontext()


@cache
def _get_thread_pools() -> Any:
    """Cached because scanning the loaded libraries takes milliseconds. Importing SciPy loads its separate BLAS."""
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()
