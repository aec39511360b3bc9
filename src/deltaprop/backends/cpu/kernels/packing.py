"""Prepare the operands of A @ B for the microkernels: packed panels of B, and bitmasks of the nonzeros of A."""

from llvmlite import ir

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.values import I64, Float, Int
from deltaprop.backends.cpu.kernels.microkernels import MASK_BITS


def emit_pack(builder: FunctionBuilder, panel: Int, b: Int, ldb: Int, k_size: Int, columns: Int) -> None:
    """Copy `k_size` rows of B into a contiguous panel, which avoids cache-set conflicts."""
    row_bytes = (columns * builder.itemsize + (builder.vector_bytes - 1)) & -builder.vector_bytes
    with builder.for_range(0, k_size) as k, builder.for_range(0, row_bytes, builder.vector_bytes) as offset:
        builder.store(builder.load_vector(b + k * ldb, offset), panel + k * row_bytes, offset)


def emit_pack_transposed(builder: FunctionBuilder, panel: Int, b: Int, ldb: Int, k_size: Int, columns: Int) -> None:
    """Pack a column-major B in (lanes, lanes) tiles. The panel must have capacity for a complete last tile."""
    row_bytes = (columns * builder.itemsize + (builder.vector_bytes - 1)) & -builder.vector_bytes
    with builder.for_range(0, columns, builder.lanes) as column, builder.for_range(0, k_size, builder.lanes) as k:
        # Padding lanes repeat the last column, so that no load is out of bounds.
        offsets = [(column + lane).clamp_max(columns - 1) * ldb for lane in range(builder.lanes)]
        tile = _transpose_tile([builder.load_vector(b + k * builder.itemsize, offset) for offset in offsets])
        for lane, vector in enumerate(tile):
            builder.store(vector, panel + k * row_bytes + column * builder.itemsize, lane * row_bytes)


def _transpose_tile(tile: list[Float]) -> list[Float]:
    """Transpose in registers by swapping the off-diagonal blocks of size 1, 2, 4, ..."""
    size = len(tile)
    for block in (1 << bit for bit in range(size.bit_length() - 1)):
        upper = [size + lane - block if lane & block else lane for lane in range(size)]
        lower = [lane + block for lane in upper]
        tile = [
            tile[i - block].shuffle(lower, tile[i]) if i & block else tile[i].shuffle(upper, tile[i + block])
            for i in range(size)
        ]
    return tile


def emit_count_nonzeros(builder: FunctionBuilder, a: Int, lda: Int, rows: Int, columns: Int) -> Int:
    total = builder.declare_word()
    with builder.for_range(0, rows) as row:

        def count_vector(column: Int, mask: Int | None) -> None:
            is_nonzero = builder.load_vector(a + row * lda, column * builder.itemsize).not_equals(0)
            total.value += (is_nonzero if mask is None else is_nonzero & mask).to_bitmask().apply_intrinsic("ctpop")

        builder.for_each_vector(0, columns, count_vector)
    return total.value


def emit_masks(builder: FunctionBuilder, masks: Int, stride: Int, a: Int, lda: Int, rows: Int, k_size: Int) -> None:
    """Set bit k of masks[block][row] if A[row, 64 * block + k] is nonzero. Loads cover complete 64-element blocks."""
    with builder.for_range(0, rows) as row, builder.for_range(0, k_size, MASK_BITS) as start:
        mask = builder.to_word(0)
        for k in range(0, MASK_BITS, builder.lanes):
            mask |= builder.load_vector(a + row * lda, (start + k) * builder.itemsize).not_equals(0).to_bitmask() << k
        builder.store(keep_low_bits(mask, k_size - start), masks + WORD_BYTES * row, start // MASK_BITS * stride)


def emit_masks_transposed(
    builder: FunctionBuilder, masks: Int, stride: Int, a: Int, lda: Int, rows: Int, k_size: Int
) -> None:
    """Build the masks of a column-major A, one row's mask per lane."""
    zeros = Int(builder.llvm, ir.VectorType(I64, builder.lanes)(None))
    with builder.for_range(0, k_size, MASK_BITS) as start, builder.for_range(0, rows, builder.lanes) as row:
        mask, bit = StackVariable(zeros), builder.declare_word(1)
        with builder.for_range(start, (start + MASK_BITS).clamp_max(k_size)) as k:
            is_nonzero = builder.load_vector(a + row * builder.itemsize, k * lda).not_equals(0)
            mask.value = (mask.value | bit.value.splat(builder.lanes)).where(is_nonzero, mask.value)
            bit.value <<= 1
        builder.store(mask.value, masks + WORD_BYTES * row, start // MASK_BITS * stride)


def keep_low_bits(mask: Int, count: Int) -> Int:
    high_bits: Int = (mask.coerce(-1) << count).where(count < MASK_BITS, 0)
    return mask & (high_bits ^ -1)
