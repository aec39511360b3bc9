"""The kernels that copy rows: gather a batch from an array of any dtype and strides, store it, or repeat its rows."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, KernelInvocation, StepContext, Word, sizeof
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.values import I8, I32, I64, Float, Int, call_intrinsic, get_float_type
from deltaprop.backends.ops import CACHE_LINE_BYTES

_PREFETCH_BYTES = 4096


class TransferArguments(NamedTuple):
    """Followed by the addresses of the shift and scale vectors in a gather, and by the rows per sample in a store."""

    array: Word
    row_stride: Word
    column_stride: Word
    batch: Word
    batch_stride: Word


def load_row_index(builder: FunctionBuilder, context: StepContext, position: Int) -> Int:
    """Return order[position], or `position` if `order` is null."""
    row = StackVariable(position)
    with builder.if_then(context.order.not_equals(0)):
        row.value = builder.load_word(context.order, WORD_BYTES * position)
    return row.value


def emit_gather(
    source_dtype: str, is_contiguous: bool, is_scaled: bool, builder: FunctionBuilder, call: KernelInvocation
) -> None:
    context, transfer = builder.load_context(call), builder.load_struct(TransferArguments, call.arguments)
    dtype, scaling = np.dtype(source_dtype), builder.load_words(call.arguments + sizeof(TransferArguments), 2)
    row_bytes, element_type = call.column_stop * dtype.itemsize, ir.IntType(8 * dtype.itemsize)
    prefetch_rows = builder.to_word(_PREFETCH_BYTES) // (row_bytes + CACHE_LINE_BYTES) + 2
    non_finite = StackVariable(builder.zeros)  # The OR of x * 0, which is NaN only if x is NaN or infinite.
    with builder.for_range(call.row_start, call.row_stop) as row:
        position = context.batch_start + row
        source, prefetch_source = (
            transfer.array + load_row_index(builder, context, sample_position) * transfer.row_stride
            for sample_position in (position, (position + prefetch_rows).clamp_max(context.sample_count - 1))
        )
        builder.prefetch(prefetch_source, row_bytes - 1)

        def copy_vector(column: Int, mask: Int | None) -> None:
            if is_contiguous:
                builder.prefetch(prefetch_source, column * dtype.itemsize)
                bits = _load_masked(builder, element_type, source + column * dtype.itemsize, mask)
            else:
                stride = transfer.column_stride
                bits = _load_strided(builder, element_type, source + column * stride, stride, mask)
            values = _decode_values(bits, dtype, 8 if is_scaled else builder.itemsize)
            if is_scaled:
                vectors = (_load_masked(builder, ir.DoubleType(), address + 8 * column, mask) for address in scaling)
                shift, scale = (Float(builder.llvm, vector.ir) for vector in vectors)
                values = ((values - shift) * scale).to_float(builder.itemsize)
            non_finite.value = builder.zeros.from_bits(non_finite.value.bits | (values * 0).bits)
            builder.store(values, transfer.batch + row * transfer.batch_stride, column * builder.itemsize)

        builder.for_each_vector(call.column_start, call.column_stop, copy_vector)
    with builder.if_then(non_finite.value.not_equals(0).to_bitmask().not_equals(0)):
        builder.store(builder.to_word(1), context.non_finite_flag)


def _load_masked(builder: FunctionBuilder, element_type: Any, address: Int, mask: Int | None) -> Int:
    """Load a vector. Lanes that are clear in `mask` are zero, and their memory is not accessed."""
    vector_type = ir.VectorType(element_type, builder.lanes)
    pointer = builder.get_pointer(vector_type, address)
    if mask is None:
        return Int(builder.llvm, builder.llvm.load(pointer, align=1))
    name, zeros = f"masked.load.v{builder.lanes}{element_type.intrinsic_name}.p0", vector_type(None)
    return Int(builder.llvm, call_intrinsic(builder.llvm, name, vector_type, [pointer, I32(1), mask.ir, zeros]))


def _load_strided(builder: FunctionBuilder, element_type: Any, address: Int, stride: Int, mask: Int | None) -> Int:
    lanes = builder.lane_indices if mask is None else builder.lane_indices.where(mask, 0)
    offsets = lanes.cast("zext", I64) * stride.splat(builder.lanes)
    bits = Int(builder.llvm, builder.gather_vector(element_type, address, offsets))
    return bits if mask is None else bits.where(mask, 0)


def _decode_values(bits: Int, dtype: np.dtype[Any], itemsize: int) -> Float:
    """Interpret `bits` as `dtype`, and convert the values to floats of `itemsize` bytes."""
    if not dtype.isnative:
        bits = bits.apply_intrinsic("bswap")
    if dtype.kind == "b":
        bits = bits.not_equals(0).cast("zext", I8)
    if dtype.kind != "f":
        return bits.to_float(itemsize, "sitofp" if dtype.kind == "i" else "uitofp")
    if dtype.itemsize == 2:
        return _decode_float16(bits).to_float(itemsize)
    return Float(bits.llvm, bits.cast("bitcast", get_float_type(dtype.itemsize)).ir).to_float(itemsize)


def _decode_float16(bits: Int) -> Float:
    """Convert with integer arithmetic: on a CPU without a conversion instruction, LLVM would emit a library call."""
    bits = bits.cast("zext", I32)
    magnitude = bits & 0x7FFF
    subnormal = magnitude.to_float(4) * 2.0**-24
    normal = subnormal.from_bits((magnitude << 13) + ((127 - 15) << 23)).where(magnitude < 0x7C00, float("nan"))
    return normal.from_bits(subnormal.where(magnitude < 0x0400, normal).bits | ((bits >> 15) << 31))


def emit_store(builder: FunctionBuilder, call: KernelInvocation) -> None:
    context, transfer = builder.load_context(call), builder.load_struct(TransferArguments, call.arguments)
    rows_per_sample, itemsize = builder.load_word(call.arguments, sizeof(TransferArguments)), builder.itemsize
    with builder.for_range(call.row_start, call.row_stop) as row:
        source, tail_start = transfer.batch + row * transfer.batch_stride, call.column_stop & -builder.lanes
        target = transfer.array + (context.batch_start * rows_per_sample + row) * transfer.row_stride
        with builder.for_range(call.column_start, tail_start, builder.lanes) as column:
            builder.store(builder.load_vector(source, column * itemsize), target, column * itemsize)
        with builder.for_range(tail_start, call.column_stop) as column:
            builder.copy_float(source, column, target, column)


def emit_repeat_rows(builder: FunctionBuilder, call: KernelInvocation) -> None:
    (source, target), (repeats,) = builder.load_arguments(call, 2, scalars=1)
    with (
        builder.for_range(call.row_start, call.row_stop) as row,
        builder.for_range(0, call.column_stop * builder.itemsize, builder.vector_bytes) as offset,
    ):
        builder.store(builder.load_vector(source.locate_row(row // repeats), offset), target.locate_row(row), offset)
