"""The back-end interface: operations on matrices and batches, independent of any network architecture."""

import ctypes
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from deltaprop.formulas.math import Formula

type Array = NDArray[Any]

CACHE_LINE_BYTES = 64


class Region(NamedTuple):
    """The layout of a row-major matrix in a flat array, in elements. Rows are cache-line aligned and zero-padded."""

    offset: int
    rows: int
    columns: int
    stride: int

    @classmethod
    def create_padded(cls, offset: int, rows: int, columns: int, dtype: np.dtype[Any]) -> Self:
        line_size = CACHE_LINE_BYTES // dtype.itemsize
        line_count = -(-columns // line_size)
        # An odd number of cache lines avoids set conflicts between the rows of a wide matrix.
        return cls(offset, rows, columns, line_size * (line_count | 1 if line_count > 4 else line_count))

    @property
    def end(self) -> int:
        return self.offset + self.rows * self.stride

    def view_matrix(self, flat: Array) -> Array:
        return flat[self.offset : self.end].reshape(self.rows, self.stride)[:, : self.columns]


def get_address(array: Array) -> int:
    return array.ctypes.data


def allocate_aligned_zeros(size: int, dtype: np.dtype[Any]) -> Array:
    """Allocate a flat, cache-line aligned array of zeros."""
    return _slice_aligned(np.zeros(size + CACHE_LINE_BYTES, dtype), size)


def copy_aligned(flat: Array) -> Array:
    copy = _slice_aligned(np.empty(flat.size + CACHE_LINE_BYTES, flat.dtype), flat.size)
    copy[:] = flat
    return copy


def _slice_aligned(buffer: Array, size: int) -> Array:
    start = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size]


class Matrix(Protocol):
    """An opaque handle to a back end's matrix."""

    @property
    def T(self) -> "Matrix":
        """The transpose. It is valid only as the left or right operand of a matmul."""


type ColumnRange = tuple[Matrix, int, int]
"""(matrix, start, stop) denotes matrix[:, start:stop]."""


class Ops(Protocol):
    """The operations of one step. Each `name` is a key of the `arrays` passed to `Program.run`.

    A formula's operands broadcast: each has the result's shape, one row, one column or one element. Its results are
    new matrices unless `out` lists the matrices to overwrite. A back end may skip a result that is never read.

    `top_k` returns a sparse batch, which can be summed, stored, or be the left operand of a matmul, transposed or not.
    As a formula's operand, it restricts a map or a matmul to its sparsity pattern, which the results inherit.
    """

    def gather(self, name: str, columns: int, scaling: tuple[str, str] | None = None) -> Matrix:
        """Read the batch from a 2-D array of any real dtype and any strides.

        `scaling` names float64 vectors (shift, scale): (row - shift) * scale is computed before rounding to the dtype.
        """

    def gather_sparse(self, name: str, columns: int, capacity: int) -> Matrix:
        """Read a CSR batch with at most `capacity` nonzeros, for use as the left operand of a matmul.

        The CSR arrays are `name`.starts (int64), `name`.indices (int32) and `name`.values.
        """

    def store(self, name: str, matrix: Matrix) -> None:
        """Write the batch at its sample positions in a contiguous (samples, [repeats,] columns) array.

        A sparse row's entries are written left-aligned in column order. The rest of the output row is unchanged.
        """

    def bind_matrix(self, name: str, region: Region) -> Matrix:
        """Bind a region of a flat array that persists between steps, such as a layer's weights."""

    def load_coefficient(self, index: int) -> Matrix:
        """Return the scalar `Steps.coefficients[step, index]`."""

    def column_indices(self, columns: int) -> Matrix:
        """Return the row vector 0, 1, ..., columns - 1."""

    def random_uniform(self, columns: int, stream: int) -> Matrix:
        """Return a formula operand uniform on [0, 1): a hash of (rng_offset + sample position, column, stream)."""

    def repeat_rows(self, matrix: Matrix, repeats: int) -> Matrix:
        """Repeat each row of a batch, like `np.repeat(matrix, repeats, axis=0)`."""

    def tile_identity(self, size: int) -> Matrix:
        """Return one (size, size) identity matrix per row of the batch, stacked vertically."""

    def concatenate_columns(self, *ranges: ColumnRange) -> Matrix:
        """Join column ranges of dense matrices that have the same rows. With one range, it is a slice."""

    def take_rows(self, table: Matrix, indices: Matrix) -> Matrix:
        """Return table[indices] for a batch with one column of integers. An index out of range yields zeros."""

    def put_rows(self, table: Matrix, indices: Matrix, values: Matrix) -> None:
        """Set table[indices] = values. An index out of range is skipped, and the others must be distinct."""

    def sum_duplicate_rows(self, indices: Matrix, values: Matrix) -> tuple[Matrix, Matrix]:
        """Return new (indices, values), in which the first row with each index has the sum of all rows with it.

        Every other row has the index -1 and zeros. Followed by `take_rows` and `put_rows`, this is a scatter-add.
        """

    def squared_norm(self, matrices: Sequence[Matrix]) -> Matrix:
        """Return the scalar sum of the squared Frobenius norms."""

    def top_k(self, matrix: Matrix, thresholds: Matrix, k: int) -> Matrix:
        """Keep each row's k largest entries that exceed their column's threshold. Ties go to the lowest column."""

    def batch_top_k_threshold(self, matrix: Matrix, k: int) -> Matrix:
        """Return the (k · batch_size + 1)th largest entry of a sparse batch as a scalar, or -∞ if there is none."""

    def piecewise_linear(self, x: Matrix, bin_weights: Matrix) -> Matrix:
        """Map each leading column of `x` to Σ_b bin_weights[b, column] · ramp_b(x), and copy the other columns.

        With B bins, ramp_b(x) = clip(B·x - b, 0, 1), shifted to have a mean of 0 on [0, 1].
        """

    def piecewise_linear_backward(self, x: Matrix, output_gradient: Matrix, bins: int, columns: int) -> Matrix:
        """Return the (bins, columns) gradient of the bin weights: the batch sum of ramp_b(x) ⊙ output_gradient."""

    def map(self, formula: Formula, *operands: Matrix, out: Sequence[Matrix] = ()) -> tuple[Matrix, ...]:
        """Compute formula(xp, *operands)."""

    def matmul(
        self, left: Matrix, right: Matrix, epilogue: Formula, *operands: Matrix, out: Sequence[Matrix] = ()
    ) -> tuple[Matrix, ...]:
        """Compute epilogue(xp, left @ right, *operands)."""

    def column_sums(
        self, matrix: Matrix, epilogue: Formula, *operands: Matrix, out: Sequence[Matrix] = ()
    ) -> tuple[Matrix, ...]:
        """Compute epilogue(xp, matrix.sum(axis=0), *operands)."""


type StepFunction = Callable[[Ops], None]
"""Issues the operations of one step. Its control flow must not depend on the data."""


class Steps(NamedTuple):
    """Consecutive steps. Step i has sample positions `starts[i]` to `starts[i + 1]`; position p is row `order[p]`."""

    starts: NDArray[np.int64]
    order: NDArray[np.int64] | None = None  # None is the identity permutation.
    coefficients: Array | None = None  # (step count, coefficient count)
    rng_offset: int = 0  # Added to the sample position to form the RNG counter. Less than 2^62.


class NonFiniteDataError(ValueError):
    """A gathered row contains NaN, infinity, or a value that overflows the dtype."""


class Program(Protocol):
    """A step function prepared for one back end. It is thread-safe."""

    @property
    def nbytes(self) -> int:
        """The bytes of the buffers that the program keeps alive between runs. A run may change the value."""

    def run(self, arrays: Mapping[str, Array], steps: Steps, n_jobs: int | None) -> None:
        """Run `steps` on at most `n_jobs` threads. The caller must validate `steps` against the arrays' lengths."""


class Backend(Protocol):
    def __call__(self, step_function: StepFunction, dtype: np.dtype[Any], max_rows: int) -> Program:
        """Prepare a step function for batches of up to `max_rows` rows."""
