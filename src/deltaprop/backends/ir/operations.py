"""The matrices and operations of the IR. A negative size -n denotes n times the batch size."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Self

from deltaprop.formulas.tracing import Trace

BATCH = -1
"""The symbolic batch size. `BATCH * n` is also a valid size."""

SPAN_BYTES, INDEX_BYTES = 16, 4

type BuiltinName = Literal[
    "repeat",
    "copy_columns",
    "take_rows",
    "put_rows",
    "sum_duplicate_rows",
    "piecewise_linear",
    "piecewise_linear_backward",
    "spans",
    "top_k",
    "batch_top_k_threshold",
    "gather_columns",
    "sampled_matmul",
    "sparse_column_sums",
    "transpose",
]


@dataclass(frozen=True, eq=False)
class Storage:
    """The backing store of a matrix. `offset` is an element offset in `array`, a coefficient index or an RNG stream.

    For the source "bytes", `columns` is in bytes and rows are not padded.
    """

    rows: int
    columns: int
    source: Literal["result", "array", "coefficient", "noise", "bytes", "ones", "column_indices", "identities"] = (
        "result"
    )
    array: str = ""
    offset: int = 0
    stride: int = 0

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.columns


class SparsityPattern(NamedTuple):
    """CSR structure with separate row starts and ends: row i has entries spans[i][0] to spans[i][1] (int64).

    Column indices are int32. In a sparse batch computed by the step, row i's values start at row i of their storage.
    """

    spans: Storage
    indices: Storage
    columns: int
    max_nonzeros: int


class IrMatrix(NamedTuple):
    storage: Storage  # The values, if the matrix is sparse.
    transposed: bool = False
    pattern: SparsityPattern | None = None

    @property
    def T(self) -> "IrMatrix":
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = (self.pattern.spans.rows, self.pattern.columns) if self.pattern else self.storage.shape
        return (columns, rows) if self.transposed else (rows, columns)

    @property
    def storages(self) -> tuple[Storage, ...]:
        return (self.pattern.spans, self.pattern.indices, self.storage) if self.pattern else (self.storage,)


def resolve_max_size(size: int, max_rows: int) -> int:
    return -size * max_rows if size < 0 else size


@dataclass(frozen=True)
class Operation:
    rows: int
    columns: int
    operands: tuple[Storage, ...]
    results: tuple[Storage, ...]
    spans: Storage | None = field(default=None, kw_only=True)  # If set, rows are ragged and have these lengths.

    @property
    def used_operands(self) -> Sequence[Storage]:
        return self.operands

    @property
    def reads_all_rows(self) -> bool:
        """Whether a row of the result depends on other rows of an operand that has the same row count."""
        return False

    @property
    def reads(self) -> Sequence[Storage]:
        return [*self.used_operands, *filter(None, [self.spans])]

    def select_results(self, indices: Sequence[int]) -> Self:
        """Return an operation that computes at least the results at `indices`."""
        return self


@dataclass(frozen=True)
class Gather(Operation):
    array: str
    scaling: tuple[str, str] | None


@dataclass(frozen=True)
class Store(Operation):
    array: str


@dataclass(frozen=True)
class BuiltinCall(Operation):
    """A call of a fixed kernel on the operands, results and scalars. If `rows` is 1, it runs on one thread."""

    kernel: BuiltinName
    scalars: tuple[int, ...] = ()

    @property
    def reads_all_rows(self) -> bool:
        return self.kernel == "sum_duplicate_rows"


@dataclass(frozen=True)
class SumOfSquares(Operation):
    row_blocks: tuple[tuple[Storage, int, int], ...]  # (matrix, first row, row count) of each partial sum

    @property
    def reads_all_rows(self) -> bool:
        return True


@dataclass(frozen=True)
class Map(Operation):
    """A traced formula. With `matmul_operands` it is an epilogue, whose inputs are the matmul and then `operands`."""

    trace: Trace
    matmul_operands: tuple[IrMatrix, ...] = ()
    k_half: int = 0  # In a split-K matmul, the half of the K dimension to accumulate.

    @property
    def used_operands(self) -> Sequence[Storage]:
        used = self.trace.used_inputs
        return [operand for index, operand in enumerate(self.operands, bool(self.matmul_operands)) if index in used]

    @property
    def reads(self) -> Sequence[Storage]:
        return [*super().reads, *(storage for matrix in self.matmul_operands for storage in matrix.storages)]

    def select_results(self, indices: Sequence[int]) -> Self:
        return replace(self, trace=self.trace.select_outputs(indices), results=tuple(self.results[i] for i in indices))
