"""Record the operations of one step, validate their shapes, and eliminate dead results."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from deltaprop.backends.ir.operations import (
    BATCH,
    INDEX_BYTES,
    SPAN_BYTES,
    BuiltinCall,
    BuiltinName,
    Gather,
    IrMatrix,
    Map,
    Operation,
    SparsityPattern,
    Storage,
    Store,
    SumOfSquares,
)
from deltaprop.backends.ops import Region, StepFunction
from deltaprop.formulas.math import REDUCTIONS, Formula
from deltaprop.formulas.tracing import trace

_MIN_ELEMENTS_PER_PARTIAL_SUM, _MAX_PARTIAL_SUMS = 2048, 64
_EXTRA_CANDIDATES = 64  # Top-k selection buffers up to 2k + _EXTRA_CANDIDATES entries per row.


@dataclass
class Recorder:
    """Implements `Ops`. Kernels do not check bounds, so every shape is validated here."""

    itemsize: int
    operations: list[Operation] = field(default_factory=list)
    regions: dict[tuple[str, Region], IrMatrix] = field(default_factory=dict)

    def gather(self, name: str, columns: int, scaling: tuple[str, str] | None = None) -> IrMatrix:
        batch = Storage(BATCH, columns)
        self.operations.append(Gather(BATCH, columns, (), (batch,), name, scaling))
        return IrMatrix(batch)

    def gather_sparse(self, name: str, columns: int, capacity: int) -> IrMatrix:
        starts, indices, values = (Storage(1, 1, "array", f"{name}.{key}") for key in ("starts", "indices", "values"))
        spans = self._add_call("spans", Storage(BATCH, SPAN_BYTES, "bytes"), [starts]).storage
        return IrMatrix(values, pattern=SparsityPattern(spans, indices, columns, capacity))

    def store(self, name: str, matrix: IrMatrix) -> None:
        _require(matrix.storage.rows < 0 and not matrix.transposed, "Only a batch can be stored", matrix)
        spans = matrix.pattern and matrix.pattern.spans
        self.operations.append(Store(*matrix.storage.shape, (matrix.storage,), (), name, spans=spans))

    def bind_matrix(self, name: str, region: Region) -> IrMatrix:
        storage = Storage(region.rows, region.columns, "array", name, region.offset, region.stride)
        return self.regions.setdefault((name, region), IrMatrix(storage))

    def load_coefficient(self, index: int) -> IrMatrix:
        return IrMatrix(Storage(1, 1, "coefficient", offset=index))

    def column_indices(self, columns: int) -> IrMatrix:
        return IrMatrix(Storage(1, columns, "column_indices"))

    def tile_identity(self, size: int) -> IrMatrix:
        return IrMatrix(Storage(BATCH * size, size, "identities"))

    def random_uniform(self, columns: int, stream: int) -> IrMatrix:
        return IrMatrix(Storage(BATCH, columns, "noise", offset=stream))

    def repeat_rows(self, matrix: IrMatrix, repeats: int) -> IrMatrix:
        _require(matrix.shape[0] == BATCH, "Only a batch can be repeated", matrix)
        return self._add_call("repeat", Storage(BATCH * repeats, matrix.shape[1]), [matrix.storage], repeats)

    def concatenate_columns(self, *ranges: tuple[IrMatrix, int, int]) -> IrMatrix:
        result = Storage(ranges[0][0].shape[0], sum(stop - start for _, start, stop in ranges))
        offset = 0
        for matrix, start, stop in ranges:
            is_valid = _is_dense(matrix) and matrix.shape[0] == result.rows and 0 <= start < stop <= matrix.shape[1]
            _require(is_valid, f"Expected a dense matrix with {result.rows} rows and columns {start}:{stop}", matrix)
            self.operations.append(
                BuiltinCall(result.rows, stop - start, (matrix.storage,), (result,), "copy_columns", (start, offset))
            )
            offset += stop - start
        return IrMatrix(result)

    def take_rows(self, table: IrMatrix, indices: IrMatrix) -> IrMatrix:
        _validate_table_access(table, indices)
        result = Storage(BATCH, table.shape[1])
        return self._add_call("take_rows", result, [table.storage, indices.storage], table.shape[0])

    def put_rows(self, table: IrMatrix, indices: IrMatrix, values: IrMatrix) -> None:
        _validate_table_access(table, indices)
        is_valid = _is_dense(values) and values.shape == (BATCH, table.shape[1])
        _require(is_valid, "values must be a dense batch with the table's columns", table, values)
        operands = table.storage, indices.storage, values.storage
        self.operations.append(BuiltinCall(*values.shape, operands, (table.storage,), "put_rows", table.shape[:1]))

    def sum_duplicate_rows(self, indices: IrMatrix, values: IrMatrix) -> tuple[IrMatrix, IrMatrix]:
        is_valid = _is_dense(indices, values) and indices.shape == (BATCH, 1) and values.shape[0] == BATCH
        _require(is_valid, "indices and values must be dense batches, and indices one column", indices, values)
        operands, results = (indices.storage, values.storage), (Storage(*indices.shape), Storage(*values.shape))
        self.operations.append(BuiltinCall(*values.shape, operands, results, "sum_duplicate_rows"))
        return IrMatrix(results[0]), IrMatrix(results[1])

    def piecewise_linear(self, x: IrMatrix, bin_weights: IrMatrix) -> IrMatrix:
        is_valid = (
            _is_dense(x) and x.shape[0] <= BATCH and bin_weights.shape[0] > 0 < bin_weights.shape[1] <= x.shape[1]
        )
        _require(is_valid, "x must be a dense batch with at least as many columns as bin_weights", x, bin_weights)
        operands = x.storage, bin_weights.storage
        return self._add_call("piecewise_linear", Storage(*x.shape), operands, *bin_weights.shape)

    def piecewise_linear_backward(self, x: IrMatrix, output_gradient: IrMatrix, bins: int, columns: int) -> IrMatrix:
        is_valid = x.shape == output_gradient.shape and x.shape[0] == BATCH and columns <= x.shape[1]
        _require(is_valid, f"x and its gradient must be batches of one width, at least {columns=}", x, output_gradient)
        operands = x.storage, output_gradient.storage
        return self._add_call("piecewise_linear_backward", Storage(bins, columns), operands, bins)

    def top_k(self, matrix: IrMatrix, thresholds: IrMatrix, k: int) -> IrMatrix:
        columns = matrix.shape[1]
        is_valid = matrix.shape[0] == BATCH and thresholds.shape == (1, columns) and k > 0
        _require(is_valid, f"top_k needs a batch, one threshold per column and a positive {k=}", matrix, thresholds)
        k, capacity = min(k, columns), max(min(2 * k + _EXTRA_CANDIDATES, columns), 2)
        pattern = SparsityPattern(Storage(BATCH, SPAN_BYTES, "bytes"), Storage(BATCH, capacity), columns, BATCH * k)
        result, operands = IrMatrix(Storage(BATCH, capacity), pattern=pattern), (matrix.storage, thresholds.storage)
        self.operations.append(BuiltinCall(BATCH, columns, operands, result.storages, "top_k", (k, columns)))
        return result

    def batch_top_k_threshold(self, matrix: IrMatrix, k: int) -> IrMatrix:
        _require(bool(matrix.pattern) and matrix.storage.rows == BATCH, "matrix must be a sparse batch", matrix)
        return self._add_call("batch_top_k_threshold", Storage(1, 1), matrix.storages, k)

    def map(self, formula: Formula, *operands: IrMatrix, out: Sequence[IrMatrix] = ()) -> tuple[IrMatrix, ...]:
        if sparse := _find_sparse(operands):
            return self._add_sparse_map(sparse, formula, operands)
        rows, columns = (max(sizes, key=lambda n: n != 1) for sizes in zip(*(m.shape for m in operands), strict=True))
        return self._add_map(rows, columns, (), formula, operands, out)

    def matmul(
        self, left: IrMatrix, right: IrMatrix, epilogue: Formula, *operands: IrMatrix, out: Sequence[IrMatrix] = ()
    ) -> tuple[IrMatrix, ...]:
        _require(left.shape[1] == right.shape[0] >= BATCH and right.shape[1] > 0, "matmul shape mismatch", left, right)
        is_valid = not right.pattern and not (left.pattern and right.transposed)
        _require(is_valid, "right must be dense, and must not be transposed if left is sparse", left, right)
        if sparse := _find_sparse(operands):
            is_valid = sparse.shape == (left.shape[0], right.shape[1]) and right.transposed and not left.transposed
            _require(is_valid, "A sampled matmul must be a @ b.T with the sparse operand's shape", left, right, sparse)
            dot_products = self._add_sparse_call("sampled_matmul", sparse, [left.storage, right.storage], left.shape[1])
            return self.map(epilogue, dot_products, *operands)
        left = self._add_sparse_transpose(left) if left.pattern and left.transposed else left
        return self._add_map(left.shape[0], right.shape[1], (left, right), epilogue, operands, out)

    def column_sums(
        self, matrix: IrMatrix, epilogue: Formula, *operands: IrMatrix, out: Sequence[IrMatrix] = ()
    ) -> tuple[IrMatrix, ...]:
        if matrix.pattern:
            sums = self._add_call("sparse_column_sums", Storage(1, matrix.shape[1]), matrix.storages, matrix.shape[1])
            return self.map(epilogue, sums, *operands, out=out)
        return self.matmul(IrMatrix(Storage(matrix.shape[0], 1, "ones")).T, matrix, epilogue, *operands, out=out)

    def squared_norm(self, matrices: Sequence[IrMatrix]) -> IrMatrix:
        storages = tuple(matrix.storage for matrix in matrices)
        _require(all(storage.rows > 0 for storage in storages), "squared_norm does not accept a batch", *matrices)
        block_size = max(_MIN_ELEMENTS_PER_PARTIAL_SUM, sum(s.rows * s.columns for s in storages) // _MAX_PARTIAL_SUMS)
        row_blocks = tuple(
            (storage, row_start, min(row_count, storage.rows - row_start))
            for storage in storages
            for row_count in [-(-block_size // storage.columns)]
            for row_start in range(0, storage.rows, row_count)
        )
        partial_sums = Storage(len(row_blocks), 1)
        self.operations.append(SumOfSquares(len(row_blocks), 1, storages, (partial_sums,), row_blocks))
        return self.column_sums(IrMatrix(partial_sums), lambda xp, total: total)[0]

    def _add_call(self, kernel: BuiltinName, result: Storage, operands: Sequence[Storage], *scalars: int) -> IrMatrix:
        self.operations.append(BuiltinCall(*result.shape, tuple(operands), (result,), kernel, scalars))
        return IrMatrix(result)

    def _add_sparse_call(
        self, name: BuiltinName, like: IrMatrix, operands: Sequence[Storage], *scalars: int
    ) -> IrMatrix:
        """Add a call whose result has the sparsity pattern of `like`."""
        values = self._add_call(name, Storage(*like.storage.shape), [*like.storages[:2], *operands], *scalars)
        return values._replace(pattern=like.pattern)

    def _add_sparse_map(self, sparse: IrMatrix, formula: Formula, operands: Sequence[IrMatrix]) -> tuple[IrMatrix, ...]:
        """Add a ragged dense map over the values, which are left-aligned in each row."""
        values = []
        for operand in operands:
            is_row = not operand.pattern and operand.shape == (1, sparse.shape[1])
            is_compatible = operand.pattern == sparse.pattern if operand.pattern else is_row or operand.shape[1] == 1
            is_valid = is_compatible and sparse.storage.rows == BATCH and not operand.transposed
            _require(is_valid, "An operand must be a vector or have the sparse batch's pattern", operand, sparse)
            needs_gather = is_row and operand.storage.source != "coefficient"
            source = self._add_sparse_call("gather_columns", sparse, operand.storages) if needs_gather else operand
            values.append(IrMatrix(source.storage))
        results = self._add_map(*sparse.storage.shape, (), formula, values, ())
        self.operations[-1] = replace(self.operations[-1], spans=sparse.storages[0])
        return tuple(result if result.shape[1] == 1 else result._replace(pattern=sparse.pattern) for result in results)

    def _add_sparse_transpose(self, matrix: IrMatrix) -> IrMatrix:
        """Convert a transposed view of a sparse batch to CSR."""
        assert matrix.pattern
        (rows, columns), capacity = matrix.shape, matrix.pattern.max_nonzeros
        spans, indices = Storage(rows, SPAN_BYTES, "bytes"), Storage(capacity, INDEX_BYTES, "bytes")
        pattern = SparsityPattern(spans, indices, columns, capacity)
        result = IrMatrix(Storage(capacity, self.itemsize, "bytes"), pattern=pattern)
        self.operations.append(BuiltinCall(1, 1, matrix.storages, result.storages, "transpose", (rows,)))
        return result

    def _add_map(
        self, rows: int, columns: int, matmul_operands: tuple[IrMatrix, ...],
        formula: Formula, operands: Sequence[IrMatrix], out: Sequence[IrMatrix],
    ) -> tuple[IrMatrix, ...]:  # fmt: skip
        _require(not any(m.transposed for m in (*operands, *out)), "Only a matmul accepts a transpose", *operands)
        is_valid = all(m.shape[0] in (1, rows) and m.shape[1] in (1, columns) for m in operands)
        _require(is_valid, f"Operands must broadcast to {rows, columns}", *operands)
        traced = trace(formula, bool(matmul_operands) + len(operands))
        shapes = [(rows, 1 if traced.nodes[node][0] in REDUCTIONS else columns) for node in traced.outputs]
        results = tuple(out) or tuple(IrMatrix(Storage(*shape)) for shape in shapes)
        _require([result.shape for result in results] == shapes, f"Outputs must have shapes {shapes}", *results)
        inputs, outputs = (tuple(m.storage for m in matrices) for matrices in (operands, results))
        self.operations.append(Map(rows, columns, inputs, outputs, traced, matmul_operands))
        return results


def _find_sparse(matrices: Sequence[IrMatrix]) -> IrMatrix | None:
    return next((matrix for matrix in matrices if matrix.pattern), None)


def _is_dense(*matrices: IrMatrix) -> bool:
    """Return whether every matrix has row-major elements that a built-in kernel can load."""
    return not any(m.pattern or m.transposed or m.storage.source in ("coefficient", "noise") for m in matrices)


def _validate_table_access(table: IrMatrix, indices: IrMatrix) -> None:
    is_valid = _is_dense(table, indices) and 0 < table.shape[0] < 1 << 31 and indices.shape == (BATCH, 1)
    _require(is_valid, "table must be a dense matrix of fixed size, and indices a batch of one column", table, indices)


def _require(condition: bool, message: str, *matrices: IrMatrix) -> None:
    if not condition:
        raise ValueError(f"{message}: got shapes {[m.shape for m in matrices]}, where {BATCH} is the batch size.")


def record_step(step_function: StepFunction, itemsize: int) -> list[Operation]:
    """Return the operations of one step, after dead-code elimination."""
    recorder = Recorder(itemsize)
    step_function(recorder)  # type: ignore[arg-type]
    live_storages: set[Storage] = set()
    live_operations: list[Operation] = []
    for operation in reversed(recorder.operations):
        live = [i for i, result in enumerate(operation.results) if result in live_storages or result.source == "array"]
        if live or isinstance(operation, Gather | Store):  # A gather has a side effect: it validates the data.
            live_operations.append(operation.select_results(live))
            live_storages.update(live_operations[-1].reads)
    return live_operations[::-1]
