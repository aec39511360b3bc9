"""Top-k selection within each row, and the top-k threshold of a sparse batch."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, KernelInvocation
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.values import I32, Float, Int
from deltaprop.backends.cpu.kernels.csr import CsrPointer
from deltaprop.backends.cpu.kernels.microkernels import MASK_BITS, for_each_set_bit
from deltaprop.backends.cpu.kernels.packing import keep_low_bits

type _VectorLoop = Callable[[], AbstractContextManager[Float]]
"""Emits a loop that yields the candidate values one vector at a time."""


def emit_top_k(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Collect the entries above a running bound in one pass. At 2k candidates, keep the top k and raise the bound."""
    (matrix, thresholds, spans, indices, values), (k, column_count) = builder.load_arguments(call, 5, scalars=2)
    csr, bound = CsrPointer.from_matrices(spans, indices, values), builder.allocate_stack(builder.vector_bytes)
    prune = builder.module.define_function(_emit_prune)
    with builder.for_range(call.row_start, call.row_stop) as row:
        start, source = row * (values.stride // builder.itemsize), matrix.locate_row(row)
        stop = StackVariable(start)
        builder.store(builder.zeros.coerce(-math.inf), bound)

        def prune_if(condition: Int) -> None:
            with builder.if_then(condition):
                builder.call(prune, csr.indices, csr.values, start, stop.value, k, bound)
                stop.value = start + k

        with builder.for_range(0, column_count, MASK_BITS) as block:
            mask = builder.to_word(0)
            for lane in range(0, MASK_BITS, builder.lanes):
                offset = (block + lane).clamp_max((column_count - 1) & -builder.lanes) * builder.itemsize
                threshold = builder.load_vector(thresholds.address, offset).clamp_min(builder.load_vector(bound))
                mask |= (builder.load_vector(source, offset) > threshold).to_bitmask() << lane
            with for_each_set_bit(builder, keep_low_bits(mask, column_count - block)) as bit:
                csr.store_entry(builder, stop.value, block + bit, source, block + bit)
                stop.value += 1
            prune_if(stop.value - start >= 2 * k)
        prune_if(stop.value - start > k)
        csr.store_span(builder, row, start, stop.value)


def _emit_prune(builder: FunctionBuilder, indices: Int, values: Int, start: Int, stop: Int, k: Int, bound: Int) -> None:
    """Keep the k largest entries in order, breaking ties by position. Store the largest removed value at `bound`."""
    csr, loop = CsrPointer(0, indices, values), partial(_for_each_vector, builder, values, start, stop)
    threshold = _select_threshold(builder, loop, k)
    ties_to_keep, cursor = StackVariable(k - _count_if(builder, loop, lambda x: x > threshold)), StackVariable(start)
    with builder.for_range(start, stop) as entry:
        value = builder.load_splat(values, entry * builder.itemsize)
        is_kept_tie = (value.equals(threshold).to_bitmask() & 1).where(ties_to_keep.value > 0, 0)
        csr.store_entry(builder, cursor.value, csr.load_column(builder, entry), values, entry)
        cursor.value += (value > threshold).to_bitmask() & 1 | is_kept_tie
        ties_to_keep.value -= is_kept_tie
    builder.store(threshold, bound)


def emit_batch_top_k_threshold(builder: FunctionBuilder, call: KernelInvocation) -> None:
    (*matrices, result), (k,) = builder.load_arguments(call, 4, scalars=1)
    csr, batch_size = CsrPointer.from_matrices(*matrices), builder.load_context(call).batch_size

    @contextmanager
    def for_each_batch_vector() -> Iterator[Float]:
        with (
            builder.for_range(0, batch_size) as row,
            _for_each_vector(builder, csr.values, *csr.load_span(builder, row)) as vector,
        ):
            yield vector

    threshold = StackVariable(builder.zeros.coerce(-math.inf))
    with builder.if_then(_count_if(builder, for_each_batch_vector, lambda x: x > -math.inf) > k * batch_size):
        threshold.value = _select_threshold(builder, for_each_batch_vector, k * batch_size)
    builder.store(threshold.value.where(builder.lane_indices < 1, 0), result.address)


@contextmanager
def _for_each_vector(builder: FunctionBuilder, values: Int, start: Int, stop: Int) -> Iterator[Float]:
    """Loop over values[start:stop], padded with -∞."""
    with builder.for_range(start, stop, builder.lanes) as entry:
        vector = builder.load_vector(values, entry * builder.itemsize)
        yield vector.where(builder.mask_first_lanes(stop - entry), -math.inf)


def _count_if(builder: FunctionBuilder, loop: _VectorLoop, predicate: Callable[[Float], Int]) -> Int:
    count = builder.declare_word()
    with loop() as x:
        count.value += predicate(x).to_bitmask().apply_intrinsic("ctpop")
    return count.value


def _select_threshold(builder: FunctionBuilder, loop: _VectorLoop, k: Int) -> Float:
    """Return a splat of the (k + 1)th largest value, by binary radix selection on an order-preserving integer key."""
    sign = builder.to_word(1) << (8 * builder.itemsize - 1)
    key, bit, separator = builder.declare_word(), StackVariable(sign), builder.declare_word()

    def decode_key(key: Int) -> Float:
        bits = (key ^ sign).where((key & sign).not_equals(0), key ^ -1)
        bits = bits if builder.itemsize == WORD_BYTES else bits.cast("trunc", I32)
        return builder.zeros.from_bits(bits.splat(builder.lanes))

    with builder.while_loop(lambda: bit.value.not_equals(0) & separator.value.equals(0)):
        candidate = key.value | bit.value
        pivot = decode_key(candidate)
        count = _count_if(builder, loop, lambda x: x >= pivot)
        key.value, separator.value = candidate.where(count > k, key.value), candidate.where(count.equals(k), 0)
        bit.value = (bit.value >> 1) & (sign ^ -1)
    threshold = StackVariable(decode_key(key.value))
    with builder.if_then(separator.value.not_equals(0)):  # Exactly k values reach the pivot: take the maximum below it.
        pivot, threshold.value = decode_key(separator.value), builder.zeros.coerce(-math.inf)
        with loop() as x:
            threshold.value = threshold.value.clamp_min(x.where(x < pivot, -math.inf))
        threshold.value = threshold.value.reduce_lanes(Float.clamp_min, builder.lanes)
    return threshold.value
