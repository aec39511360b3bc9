"""The dense matmul kernel, C = A @ B: cache blocking around the microkernels, with a fused epilogue."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from deltaprop.backends.cpu.codegen.abi import (
    FIRST_K_HALF,
    SECOND_K_HALF,
    WORD_BYTES,
    KernelInvocation,
    StepContext,
    Word,
    sizeof,
)
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.values import Int
from deltaprop.backends.cpu.kernels import microkernels, packing
from deltaprop.backends.cpu.kernels.microkernels import MASK_BITS, MAX_TILE_ROWS, PanelArguments
from deltaprop.backends.ir.operations import BATCH

EPILOGUE_BYTES = 4096  # This much of C is buffered per epilogue call, to amortise the call's overhead.
DENSITY_SCALE = 1024  # The fixed-point representation of a density of 1.
_DENSITY_SAMPLE_ROWS = 4


class MatmulArguments(NamedTuple):
    """Followed by the dense and the zero-skipping `CacheBlocking`, and then by the epilogue's arguments."""

    k_size: Word
    k_half: Word
    a: Word
    lda: Word
    transpose_a: Word
    b: Word
    ldb: Word
    transpose_b: Word
    density_threshold: Word  # Zeros are skipped if the sampled density of A is lower.
    epilogue: Word


class CacheBlocking(NamedTuple):
    """Block sizes, and the layout of a thread's scratch memory: a block of C, a packed panel of B, the masks of A."""

    rows: Word
    vectors: Word
    k_size: Word
    pack_b: Word
    panel_offset: Word
    masks_offset: Word
    masks_stride: Word


def emit_matmul(builder: FunctionBuilder, call: KernelInvocation) -> None:
    define, lanes = builder.module.define_function, builder.lanes
    dense_tiles, masked_tiles = _define_microkernels(builder)
    packers = {0: define(packing.emit_pack), 1: define(packing.emit_pack_transposed)}
    mask_builders = {0: define(packing.emit_masks), 1: define(packing.emit_masks_transposed)}

    context, matmul = builder.load_context(call), builder.load_struct(MatmulArguments, call.arguments)
    a_row_stride, a_k_stride = _select_strides(builder, matmul.lda, matmul.transpose_a)
    b_k_stride, b_column_stride = _select_strides(builder, matmul.ldb, matmul.transpose_b)
    k_start, k_stop = _select_k_range(matmul, context.batch_size, lanes)
    a, b, k_size = matmul.a + k_start * a_k_stride, matmul.b + k_start * b_k_stride, k_stop - k_start
    is_sparse = _is_sparse(builder, matmul, a + call.row_start * a_row_stride, call.row_stop - call.row_start, k_size)
    blockings = call.arguments + sizeof(MatmulArguments)
    blocking = builder.load_struct(CacheBlocking, (blockings + sizeof(CacheBlocking)).where(is_sparse, blockings))
    epilogue = blockings + 2 * sizeof(CacheBlocking), call.context
    packed_b, masks = context.scratch + blocking.panel_offset, context.scratch + blocking.masks_offset
    panel = builder.allocate_stack(sizeof(PanelArguments))
    builder.store_fields(PanelArguments, panel, a_row_stride=a_row_stride, a_k_stride=a_k_stride)

    with for_each_block(builder, call.row_start, call.row_stop, blocking.rows) as (block_start, block_rows):
        with builder.if_then(is_sparse):
            a_block = a + block_start * a_row_stride, matmul.lda, block_rows, k_size
            builder.dispatch_call(mask_builders, matmul.transpose_a, masks, blocking.masks_stride, *a_block)
        vector_range = call.column_start // lanes, (call.column_stop + (lanes - 1)) // lanes
        with (
            for_each_block(builder, *vector_range, blocking.vectors) as (vector, vectors),
            builder.for_range(0, k_size.clamp_min(1), blocking.k_size) as k,  # With K = 0, C must still be zeroed.
        ):
            column, ldc = vector * lanes, vectors * builder.vector_bytes
            column_stop = (column + vectors * lanes).clamp_max(call.column_stop)
            k_block, b_block = (k_size - k).clamp_max(blocking.k_size), b + k * b_k_stride + column * b_column_stride
            builder.store_fields(PanelArguments, panel, k_size=k_block, k_start=k, b=b_block, ldb=b_k_stride, ldc=ldc)
            with builder.if_then(blocking.pack_b.not_equals(0)):
                source = b_block, matmul.ldb, k_block, column_stop - column
                builder.dispatch_call(packers, matmul.transpose_b, packed_b, *source)
                builder.store_fields(PanelArguments, panel, b=packed_b, ldb=ldc)

            tile_rows = builder.to_word(MAX_TILE_ROWS).where(is_sparse, _select_dense_tile_rows(builder, vectors))
            block_stop, pending_start = block_start + block_rows, builder.declare_word(block_start)
            with for_each_block(builder, block_start, block_stop, tile_rows) as (row, rows):
                # With a single K block, the rows of C reuse the same cache lines after each epilogue call.
                c_origin = context.scratch - block_start.where(k_block < k_size, pending_start.value) * ldc
                tile = panel, a + row * a_row_stride + k * a_k_stride, c_origin + row * ldc
                with builder.if_else(is_sparse) as (if_sparse, if_dense):
                    with if_sparse:
                        row_masks = masks + k // MASK_BITS * blocking.masks_stride + WORD_BYTES * (row - block_start)
                        builder.dispatch_call(masked_tiles, vectors, *tile, row_masks, rows)
                    with if_dense:
                        builder.dispatch_call(dense_tiles, vectors * MAX_TILE_ROWS + rows, *tile)
                row_stop = row + rows
                is_full = ((row_stop - pending_start.value) * ldc >= EPILOGUE_BYTES) | row_stop.equals(block_stop)
                with builder.if_then(is_full & (k + k_block).equals(k_size)):
                    block = KernelInvocation(*epilogue, pending_start.value, row_stop, column, column_stop)
                    call_epilogue(builder, matmul.epilogue, block, c_origin, ldc)
                    pending_start.value = row_stop


@contextmanager
def for_each_block(builder: FunctionBuilder, start: Int | int, stop: Int, max_size: Word) -> Iterator[tuple[Int, Int]]:
    """Loop over the (start, size) of blocks. The last two are balanced, because a tiny remainder is inefficient."""
    position = builder.declare_word(start)
    with builder.while_loop(lambda: position.value < stop):
        remaining = stop - position.value
        size = remaining.where(remaining <= max_size, ((remaining + 1) >> 1).clamp_max(max_size))
        yield position.value, size
        position.value += size


def call_epilogue(builder: FunctionBuilder, epilogue: Int, block: KernelInvocation, c_origin: Int, ldc: Int) -> None:
    """`c_origin` is the address that C[0, block.column_start] would have."""
    accumulators = c_origin - block.column_start * builder.itemsize
    builder.store_fields(StepContext, block.context, accumulators=accumulators, accumulator_stride=ldc)
    builder.call(epilogue, *block)


def _define_microkernels(builder: FunctionBuilder) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the dense microkernels by `vectors * MAX_TILE_ROWS + rows`, and the zero-skipping ones by `vectors`."""
    define, masked_widths = builder.module.define_function, range(1, microkernels.MAX_SPARSE_TILE_VECTORS + 1)
    dense_tiles = {
        vectors * MAX_TILE_ROWS + rows: define(microkernels.emit_dense_tile, rows, vectors)
        for vectors, max_rows in microkernels.get_dense_tile_rows(builder.target).items()
        for rows in range(1, max_rows + 1)
    }
    return dense_tiles, {vectors: define(microkernels.emit_masked_tile, vectors) for vectors in masked_widths}


def _is_sparse(builder: FunctionBuilder, matmul: MatmulArguments, a: Int, rows: Int, k_size: Int) -> Int:
    """Estimate the density of A from its first rows in memory. The outcome affects only the speed."""
    is_sparse: StackVariable[Int] = StackVariable(matmul.density_threshold > 0)
    with builder.if_then(is_sparse.value):
        is_transposed = matmul.transpose_a.not_equals(0)
        shape = k_size.where(is_transposed, rows).clamp_max(_DENSITY_SAMPLE_ROWS), rows.where(is_transposed, k_size)
        nonzeros = builder.call(builder.module.define_function(packing.emit_count_nonzeros), a, matmul.lda, *shape)
        is_sparse.value = nonzeros * DENSITY_SCALE < shape[0] * shape[1] * matmul.density_threshold
    return builder.to_word(is_sparse.value)


def _select_k_range(matmul: MatmulArguments, batch_size: Int, lanes: int) -> tuple[Int, Int]:
    """Split K where two threads' partitions of the operands meet: at a row of the batch, or at a vector boundary."""
    is_batch, k_half = matmul.k_size.equals(BATCH), matmul.k_half
    k_size = batch_size.where(is_batch, matmul.k_size)
    middle = (k_size >> 1).where(is_batch, (k_size + (lanes - 1)) // (2 * lanes) * lanes)
    return middle.where(k_half.equals(SECOND_K_HALF), 0), middle.where(k_half.equals(FIRST_K_HALF), k_size)


def _select_strides(builder: FunctionBuilder, leading_dimension: Int, transpose: Int) -> tuple[Int, Int]:
    """Return the row stride and the column stride, in bytes."""
    itemsize, is_transposed = builder.to_word(builder.itemsize), transpose.not_equals(0)
    return itemsize.where(is_transposed, leading_dimension), leading_dimension.where(is_transposed, itemsize)


def _select_dense_tile_rows(builder: FunctionBuilder, vectors: Int) -> Int:
    rows = builder.to_word(0)
    for width, max_rows in microkernels.get_dense_tile_rows(builder.target).items():
        rows = builder.to_word(max_rows).where(vectors.equals(width), rows)
    return rows
