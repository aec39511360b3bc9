"""Lower each recorded operation to a kernel address and a list of argument words."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from deltaprop.backends.cpu.codegen.abi import BY_COLUMNS, BY_ROWS, WORD_BYTES, MatrixPointer, Word
from deltaprop.backends.cpu.codegen.builder import Emitter
from deltaprop.backends.cpu.codegen.compiler import load_kernel
from deltaprop.backends.cpu.codegen.target import get_host_target
from deltaprop.backends.cpu.kernels import (
    csr,
    indexing,
    matmul,
    norms,
    piecewise_linear,
    sparse_matmul,
    top_k,
    transfers,
)
from deltaprop.backends.cpu.kernels.elementwise import InputType, emit_map
from deltaprop.backends.cpu.kernels.microkernels import MAX_TILE_ROWS
from deltaprop.backends.cpu.runtime.blocking import MatmulPartition
from deltaprop.backends.cpu.runtime.relocation import COLUMN_STRIDE, ROW_STRIDE, Relocation
from deltaprop.backends.cpu.runtime.schedule import ADD, COPY
from deltaprop.backends.cpu.runtime.workspace import WorkspaceLayout
from deltaprop.backends.ir.operations import (
    BuiltinCall,
    BuiltinName,
    Gather,
    Map,
    Operation,
    Storage,
    Store,
    SumOfSquares,
    resolve_max_size,
)
from deltaprop.backends.ops import CACHE_LINE_BYTES, Region
from deltaprop.formulas.tracing import Trace

type LoweredCall = tuple[int, list[Word]]
type InputLayouts = Mapping[str, tuple[np.dtype[Any], bool]]
"""The dtype of each gathered array, and whether its rows are contiguous."""

_EMITTERS: dict[BuiltinName, Emitter] = {
    "repeat": transfers.emit_repeat_rows,
    "copy_columns": indexing.emit_copy_columns,
    "take_rows": indexing.emit_take_rows,
    "put_rows": indexing.emit_put_rows,
    "sum_duplicate_rows": indexing.emit_sum_duplicate_rows,
    "piecewise_linear": piecewise_linear.emit_piecewise_linear,
    "piecewise_linear_backward": piecewise_linear.emit_piecewise_linear_backward,
    "spans": csr.emit_gather_spans,
    "top_k": top_k.emit_top_k,
    "batch_top_k_threshold": top_k.emit_batch_top_k_threshold,
    "gather_columns": csr.emit_gather_columns,
    "sampled_matmul": sparse_matmul.emit_sampled_matmul,
    "sparse_column_sums": csr.emit_column_sums,
    "transpose": csr.emit_transpose,
}


class CpuLowering:
    def __init__(self, dtype: np.dtype[Any], max_rows: int, thread_count: int, input_layouts: InputLayouts) -> None:
        self._dtype, self._max_rows, self._thread_count = dtype, max_rows, thread_count
        self._input_layouts, self.workspace = input_layouts, WorkspaceLayout(dtype, max_rows)
        self.lanes = get_host_target().vector_bytes // dtype.itemsize
        self.scratch_bytes = 0  # Per thread: the maximum over the operations lowered so far.

    def lower_operation(self, operation: Operation, split: int) -> LoweredCall:
        kernel, arguments = self._lower_rectangular(operation, split)
        if operation.spans:
            spans = self.workspace.locate_matrix(operation.spans).address
            return self._load_kernel(csr.emit_ragged_call), [spans, kernel, *arguments]
        return kernel, arguments

    def _lower_rectangular(self, operation: Operation, split: int) -> LoweredCall:
        locate_matrix = self.workspace.locate_matrix
        match operation:
            case Gather(array=array, scaling=scaling, results=(batch,)):
                dtype, is_contiguous = self._input_layouts[array]
                kernel = self._load_kernel(transfers.emit_gather, dtype.str, is_contiguous, bool(scaling))
                return kernel, [*self._lower_transfer(array, batch), *map(Relocation, scaling or (array, array))]
            case Store(array=array, operands=(batch,)):
                return self._load_kernel(transfers.emit_store), [*self._lower_transfer(array, batch), -operation.rows]
            case BuiltinCall():
                if operation.kernel == "piecewise_linear":  # It needs one vector of scratch memory per bin.
                    self.scratch_bytes = max(self.scratch_bytes, operation.scalars[0] * CACHE_LINE_BYTES)
                elif operation.kernel == "sum_duplicate_rows":
                    self.scratch_bytes = max(self.scratch_bytes, self._max_rows * indexing.SCRATCH_BYTES_PER_ROW)
                words = [word for storage in operation.operands + operation.results for word in locate_matrix(storage)]
                return self._load_kernel(_EMITTERS[operation.kernel]), [*words, *operation.scalars]
            case SumOfSquares(results=(sums,)):
                words = [word for block in operation.row_blocks for word in self.workspace.locate_rows(*block)]
                return self._load_kernel(norms.emit_sum_of_squares), [*locate_matrix(sums), *words]
            case Map(matmul_operands=(a, _)):
                return self._lower_sparse_matmul(operation) if a.pattern else self._lower_matmul(operation, split)
        assert isinstance(operation, Map)
        return self._lower_map(operation)

    def _load_kernel(self, emit: Emitter, *constants: Hashable) -> int:
        return load_kernel(emit, self._dtype.itemsize, *constants)

    def _load_map_kernel(self, trace: Trace, input_types: list[InputType]) -> int:
        """The trace's constants are run-time arguments, so they are not part of the kernel's cache key."""
        return self._load_kernel(emit_map, trace._replace(constants=()), tuple(input_types))

    def _lower_transfer(self, array: str, batch: Storage) -> transfers.TransferArguments:
        fields = Relocation(array), Relocation(array, field=ROW_STRIDE), Relocation(array, field=COLUMN_STRIDE)
        return transfers.TransferArguments(*fields, *self.workspace.locate_matrix(batch))

    def _lower_map(self, operation: Map) -> LoweredCall:
        input_types: list[InputType] = ["matrix"] if operation.matmul_operands else []
        matrices, used = [MatrixPointer(0, 0)] * len(input_types), operation.used_operands
        for operand in operation.operands:
            input_types.append(_get_input_type(operand, operation) if operand in used else "unused")
            matrices.append(self.workspace.locate_matrix(operand) if operand in used else MatrixPointer(0, 0))
        matrices += map(self.workspace.locate_matrix, operation.results)
        constants = np.zeros((len(operation.trace.constants), WORD_BYTES // self._dtype.itemsize), self._dtype)
        with np.errstate(over="ignore"):
            constants[:, 0] = operation.trace.constants
        words = [*(word for matrix in matrices for word in matrix), *constants.view(np.int64).ravel().tolist()]
        return self._load_map_kernel(operation.trace, input_types), words

    def _lower_matmul(self, operation: Map, split: int) -> LoweredCall:
        # Other shapes use split-K. Loading its kernels now means that a change of shape never compiles anything.
        self._load_map_kernel(COPY, ["matrix"])
        self._load_map_kernel(ADD, ["matrix", "matrix"])
        a, b = operation.matmul_operands
        rows, vectors = resolve_max_size(operation.rows, self._max_rows), -(-operation.columns // self.lanes)
        if split == BY_COLUMNS:
            vectors = -(-vectors // self._thread_count)
        elif split == BY_ROWS:
            rows = -(-rows // self._thread_count)
        partition = MatmulPartition(
            rows, vectors, resolve_max_size(a.shape[1], self._max_rows), b.transposed, self.lanes
        )
        dense, sparse = partition.choose_dense_blocking(), partition.choose_sparse_blocking()
        self.scratch_bytes = max(self.scratch_bytes, *map(partition.get_scratch_bytes, (dense, sparse)))
        epilogue, epilogue_arguments = self._lower_map(operation)
        a_words, b_words = ((*self.workspace.locate_matrix(x.storage), int(x.transposed)) for x in (a, b))
        threshold = partition.estimate_density_threshold() if a.storage.source == "result" else 0
        arguments = matmul.MatmulArguments(a.shape[1], operation.k_half, *a_words, *b_words, threshold, epilogue)
        return self._load_kernel(matmul.emit_matmul), [*arguments, *dense, *sparse, *epilogue_arguments]

    def _lower_sparse_matmul(self, operation: Map) -> LoweredCall:
        a, b = operation.matmul_operands
        row_bytes = Region.create_padded(0, 1, operation.columns, self._dtype).stride * self._dtype.itemsize
        block_rows = min(MAX_TILE_ROWS, -(-matmul.EPILOGUE_BYTES // row_bytes))
        self.scratch_bytes = max(self.scratch_bytes, block_rows * row_bytes)
        epilogue, epilogue_arguments = self._lower_map(operation)
        arguments = sparse_matmul.SparseMatmulArguments(*self.workspace.locate_matrix(b.storage), block_rows, epilogue)
        a_pointer = csr.CsrPointer.from_matrices(*map(self.workspace.locate_matrix, a.storages))
        return self._load_kernel(sparse_matmul.emit_sparse_matmul), [*arguments, *a_pointer, *epilogue_arguments]


def _get_input_type(operand: Storage, operation: Operation) -> InputType:
    if operand.source in ("coefficient", "noise"):
        return operand.source
    return "matrix" if operand.columns == operation.columns else "column"
