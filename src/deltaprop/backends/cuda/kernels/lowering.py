"""Lower each recorded operation to kernel tasks: an emitter, tile sizes, and read and write sets."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby

from deltaprop.backends.cuda.codegen.builder import ProgramTile, TileConfig
from deltaprop.backends.cuda.codegen.fusion import KernelTask
from deltaprop.backends.cuda.codegen.layout import DeviceLayout
from deltaprop.backends.cuda.kernels import gather, indexing, matmul, piecewise_linear, sparse, top_k
from deltaprop.backends.cuda.kernels.elementwise import emit_map
from deltaprop.backends.cuda.kernels.sparse_transpose import CsrToCsc
from deltaprop.backends.ir.operations import (
    BATCH,
    BuiltinCall,
    Gather,
    Map,
    Operation,
    Storage,
    Store,
    SumOfSquares,
    resolve_max_size,
)
from deltaprop.formulas.tracing import trace

_ROW_LOCAL_BLOCK_M = 16  # The minimum M of a tensor core instruction.
_MAX_ROW_LOCAL_COLUMNS, _MAX_ROW_LOCAL_WEIGHTS = 1024, 1 << 17
_ELEMENTS_PER_TILE, _MAX_BLOCK_N = 2048, 1024
_MATMUL_CONFIGS = TileConfig(128, 128, 32, num_warps=8), TileConfig(64, 64, 32), TileConfig(32, 32, 64)
_MIN_MATMUL_GRID_SIZE = 128  # About one program for each SM.
_MAX_TRANSPOSE_BLOCKS = 128
_MIN_PACKED_DIMENSION, _MIN_PACKED_MULTIPLY_ADDS = 256, 1 << 31
_THREADS_PER_BLOCK = 128  # Four warps.

type _Emitter = Callable[[ProgramTile], None]


def next_power_of_two(size: int, minimum: int = 16, maximum: int = 1 << 30) -> int:
    return min(max(1 << (size - 1).bit_length(), minimum), maximum)


def _create_task(operation: Operation, emit: _Emitter, config: TileConfig, **options: bool) -> KernelTask:
    return KernelTask(emit, operation.rows, operation.columns, config, operation.reads, operation.results, **options)


def _select_sparse_config(column_count: int) -> TileConfig:
    """A tile has `block_k` nonzeros of each sparse row, and `block_n` columns of the dense rows that they index."""
    block_n = next_power_of_two(column_count, maximum=_MAX_BLOCK_N)
    return TileConfig(max(256 // block_n, 1), block_n, 8, num_warps=8 if block_n > 256 else 4)


def _select_column_sum_config(column_count: int) -> TileConfig:
    return TileConfig(1, next_power_of_two(column_count, maximum=32), 128)


class TritonLowering:
    """Tile sizes depend only on shapes, so a model's results are bitwise identical in any batch of models."""

    def __init__(self, layout: DeviceLayout, precision: str, input_dtypes: Mapping[str, str]) -> None:
        self._max_rows, self._itemsize = layout.max_rows, layout.dtype.itemsize
        self._precision, self._input_dtypes = precision, input_dtypes
        self._conversions: dict[Storage, CsrToCsc] = {}  # One for each sparsity pattern.
        self._transposes: dict[Storage, sparse.CsrOperand] = {}

    def lower_operation(self, operation: Operation) -> Iterator[KernelTask]:
        match operation:
            case Gather():
                emit = partial(gather.emit_gather, operation, self._input_dtypes[operation.array])
                yield self._lower_elementwise(operation, emit)
            case Store():
                yield self._lower_elementwise(operation, partial(gather.emit_output, operation), bool(operation.spans))
            case Map() if operation.matmul_operands:
                yield from self._lower_matmul(operation)
            case Map():
                needs_full_rows = operation.trace.has_row_reduction or bool(operation.spans)
                yield self._lower_elementwise(operation, partial(emit_map, operation, None), needs_full_rows)
            case SumOfSquares():
                yield from self._lower_square_sums(operation)
            case BuiltinCall():
                yield from self._lower_call(operation)

    def _lower_elementwise(self, operation: Operation, emit: _Emitter, needs_full_rows: bool = False) -> KernelTask:
        if operation.rows == BATCH and operation.columns <= _MAX_ROW_LOCAL_COLUMNS:
            config = TileConfig(_ROW_LOCAL_BLOCK_M, next_power_of_two(operation.columns, maximum=256))
            return _create_task(operation, emit, config, is_row_local=True)
        block_n = next_power_of_two(operation.columns, maximum=_MAX_BLOCK_N if needs_full_rows else 256)
        block_m = next_power_of_two(resolve_max_size(operation.rows, self._max_rows), 1, _ELEMENTS_PER_TILE // block_n)
        return _create_task(operation, emit, TileConfig(block_m, block_n), splits_columns=not needs_full_rows)

    def _lower_matmul(self, operation: Map) -> Iterator[KernelTask]:
        (left, right), n, has_row_reduction = (
            operation.matmul_operands,
            operation.columns,
            operation.trace.has_row_reduction,
        )
        if left.pattern:
            csr = self._transposes.get(left.storage) or sparse.CsrOperand(*left.storages)
            emit = partial(emit_map, operation, partial(sparse.emit_spmm, csr, right.storage))
            task = _create_task(operation, emit, _select_sparse_config(n), splits_columns=not has_row_reduction)
            yield replace(task, reads=[*task.reads, *filter(None, csr)])
        elif self._needs_unfused_epilogue(operation):
            result, identity = Storage(operation.rows, n), trace(lambda xp, x: x, 1)
            yield from self.lower_operation(replace(operation, operands=(), results=(result,), trace=identity))
            yield from self.lower_operation(
                replace(operation, operands=(result, *operation.operands), matmul_operands=())
            )
        elif left.storage.source == "ones":
            emit = partial(emit_map, operation, partial(matmul.emit_column_sums, right.storage))
            yield _create_task(operation, emit, _select_column_sum_config(n), splits_columns=True)
        elif self._needs_packing(operation):
            yield from self._lower_packed_matmul(operation)
        else:
            k, operands = left.shape[1], [matmul.UnpackedOperand(x.storage, not x.transposed) for x in (left, right.T)]
            emit = partial(emit_map, operation, partial(matmul.emit_matmul, operands, k))
            is_row_local = operation.rows == BATCH and k * n <= _MAX_ROW_LOCAL_WEIGHTS
            config = TileConfig(_ROW_LOCAL_BLOCK_M, next_power_of_two(n, maximum=128), next_power_of_two(k, maximum=64))
            config = config if is_row_local or has_row_reduction else self._select_matmul_config(operation)
            # float64 takes twice the shared memory.
            config = config._replace(block_k=max(config.block_k * 4 // self._itemsize, 16))
            yield _create_task(operation, emit, config, splits_columns=not is_row_local, is_row_local=is_row_local)

    def _needs_unfused_epilogue(self, operation: Map) -> bool:
        """A multi-pass reduction would recompute the matmul, and the largest tile has no registers for moments."""
        max_block_n = 32 if operation.matmul_operands[0].storage.source == "ones" else 128
        is_multi_pass = operation.trace.has_row_reduction and operation.columns > max_block_n
        return is_multi_pass or (self._needs_packing(operation) and len(operation.results) > 2)

    def _needs_packing(self, operation: Map) -> bool:
        """Return whether the operands are reused enough to amortise a copy."""
        m, k = (resolve_max_size(size, self._max_rows) for size in operation.matmul_operands[0].shape)
        is_large = m * k * operation.columns >= _MIN_PACKED_MULTIPLY_ADDS
        uses_tensor_cores = self._precision in ("tf32", "bfloat16")
        return uses_tensor_cores and is_large and min(m, operation.columns) >= _MIN_PACKED_DIMENSION

    def _lower_packed_matmul(self, operation: Map) -> Iterator[KernelTask]:
        (left, right), itemsize = operation.matmul_operands, 2 if self._precision == "bfloat16" else 4
        config = _MATMUL_CONFIGS[0]._replace(block_k=_MATMUL_CONFIGS[0].block_k * 4 // itemsize)
        operands: list[matmul.MatmulOperand] = []
        for matrix in left, right.T:
            operands.append(unpacked := matmul.UnpackedOperand(matrix.storage, not matrix.transposed))
            if matrix.transposed or itemsize != self._itemsize:
                rows, k = (resolve_max_size(size, self._max_rows) for size in matrix.shape)
                operands[-1] = packed = matmul.PackedOperand(unpacked, rows, k, itemsize, config)
                yield KernelTask(
                    packed.emit_packing, packed.rows, packed.k_size, matmul.PACKING_CONFIG,
                    [matrix.storage], [packed.storage], splits_columns=True,
                )  # fmt: skip
        emit = partial(emit_map, operation, partial(matmul.emit_matmul, operands, left.shape[1]))
        reads = [*operation.used_operands, *(operand.storage for operand in operands)]
        yield replace(_create_task(operation, emit, config, splits_columns=True), reads=reads)

    def _select_matmul_config(self, operation: Map) -> TileConfig:
        """Select the largest tile whose grid occupies every SM."""
        max_tile_size = resolve_max_size(operation.rows, self._max_rows) * operation.columns // _MIN_MATMUL_GRID_SIZE
        config = next((c for c in _MATMUL_CONFIGS if c.block_m * c.block_n <= max_tile_size), _MATMUL_CONFIGS[-1])
        # An optimiser epilogue also holds the weights and their moments in registers.
        max_block_n = min(config.block_n, 64) if len(operation.results) * self._itemsize > 8 else config.block_n
        return config._replace(block_n=next_power_of_two(operation.columns, maximum=max_block_n))

    def _lower_square_sums(self, operation: SumOfSquares) -> Iterator[KernelTask]:
        for matrix, row_ranges in groupby(enumerate(operation.row_blocks), lambda item: item[1][0]):
            (sum_offset, (_, _, row_count)), *others = row_ranges
            emit = partial(matmul.emit_square_sums, matrix, row_count, operation.results[0], sum_offset)
            block_n = next_power_of_two(matrix.columns, maximum=256)
            config = TileConfig(1, block_n, _ELEMENTS_PER_TILE // block_n)
            yield KernelTask(emit, 1 + len(others), 1, config, [matrix], operation.results, has_disjoint_writes=True)

    def _lower_call(self, call: BuiltinCall) -> Iterator[KernelTask]:
        match call.kernel:
            case "spans":
                config = TileConfig(_ROW_LOCAL_BLOCK_M, 16)
                yield _create_task(call, partial(gather.emit_gather_spans, call), config, is_row_local=True)
            case "repeat":
                yield self._lower_elementwise(call, partial(gather.emit_repeat, call))
            case "copy_columns" | "take_rows" | "put_rows" | "sum_duplicate_rows":
                yield self._lower_indexing_call(call)
            case "gather_columns":
                yield self._lower_elementwise(call, partial(sparse.emit_vector_gather, call), needs_full_rows=True)
            case "sampled_matmul":
                yield _create_task(call, partial(sparse.emit_sddmm, call), _select_sparse_config(*call.scalars))
            case "piecewise_linear":
                config = TileConfig(_ROW_LOCAL_BLOCK_M, next_power_of_two(call.columns, maximum=64), 8)
                emit_forward = partial(piecewise_linear.emit_forward, call)
                yield _create_task(call, emit_forward, config, is_row_local=call.rows == BATCH)
            case "piecewise_linear_backward":
                config = _select_column_sum_config(call.columns)
                yield _create_task(call, partial(piecewise_linear.emit_backward, call), config, splits_columns=True)
            case "top_k":
                block_n = next_power_of_two(call.columns, maximum=_MAX_BLOCK_N)
                config = TileConfig(_MAX_BLOCK_N // block_n, block_n, min(block_n, _THREADS_PER_BLOCK))
                yield _create_task(call, partial(top_k.emit_top_k, call, Storage(BATCH, call.columns)), config)
            case "batch_top_k_threshold":
                yield _create_task(call, partial(top_k.emit_batch_cutoff, call), TileConfig(1, 64, 128, num_warps=8))
            case "transpose" | "sparse_column_sums":
                yield from self._lower_csc_call(call)

    def _lower_indexing_call(self, call: BuiltinCall) -> KernelTask:
        if call.kernel == "copy_columns":
            task = self._lower_elementwise(call, partial(indexing.emit_copy_columns, call))
            return replace(task, has_disjoint_writes=True)
        if call.kernel == "take_rows":
            return self._lower_elementwise(call, partial(indexing.emit_take_rows, call))
        # These are not row-local: a program writes any row of the table, or reads all rows of the batch.
        emit = indexing.emit_put_rows if call.kernel == "put_rows" else indexing.emit_sum_duplicate_rows
        config = TileConfig(_ROW_LOCAL_BLOCK_M, next_power_of_two(call.columns, maximum=32), 16)
        return _create_task(call, partial(emit, call), config, splits_columns=True)

    def _lower_csc_call(self, call: BuiltinCall) -> Iterator[KernelTask]:
        (spans, indices, values), (column_count,) = call.operands, call.scalars
        if spans not in self._conversions:
            max_nnz = BATCH * values.columns if values.rows == BATCH else call.results[2].rows
            yield from self._convert_to_csc(spans, indices, column_count, max_nnz)
        csc = self._conversions[spans]
        transpose = sparse.CsrOperand(csc.column_spans, csc.row_indices, values, csc.permutation)
        if call.kernel == "transpose":
            self._transposes[call.results[2]] = transpose
        else:
            emit = partial(sparse.emit_column_sums, transpose, call.results[0])
            yield KernelTask(emit, column_count, 1, TileConfig(16, 64), [*filter(None, transpose)], call.results)

    def _convert_to_csc(
        self, spans: Storage, indices: Storage, column_count: int, max_nnz: int
    ) -> Iterator[KernelTask]:
        block_m = next_power_of_two(-(-self._max_rows // _MAX_TRANSPOSE_BLOCKS), _ROW_LOCAL_BLOCK_M)
        block_count = next_power_of_two(-(-self._max_rows // block_m), 1)
        csc = self._conversions[spans] = CsrToCsc(spans, indices, column_count, max_nnz, block_count)
        counters, offsets = [csc.counts, csc.allocated_count], [csc.cursors, csc.column_spans]
        scan_config, scatter_config = TileConfig(16, max(block_count, 16)), TileConfig(block_m, _THREADS_PER_BLOCK)
        outputs = [csc.cursors, csc.row_indices, csc.permutation]
        yield KernelTask(csc.emit_histogram, BATCH, 1, TileConfig(block_m, 32), [spans, indices], counters)
        yield KernelTask(csc.emit_scan, column_count, 1, scan_config, counters, [*counters, *offsets])
        yield KernelTask(csc.emit_scatter, BATCH, 1, scatter_config, [spans, indices, *offsets], outputs)
