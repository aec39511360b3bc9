"""The kernel that computes partial sums of squares over contiguous blocks of memory."""

import operator

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, KernelInvocation
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable

_UNROLL = 4  # Independent accumulators hide the FMA latency.


def emit_sum_of_squares(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Arguments: the `MatrixPointer` of the result column, then an address and a byte count for each of its rows."""
    (result,), _ = builder.load_arguments(call, 1)
    with builder.for_range(call.row_start, call.row_stop) as row:
        address, size = builder.load_words(call.arguments + 2 * WORD_BYTES * (row + 1), 2)
        totals, tail = [StackVariable(builder.zeros) for _ in range(_UNROLL)], size & -(_UNROLL * builder.vector_bytes)
        for start, stop, unroll in ((0, tail, _UNROLL), (tail, size, 1)):
            with builder.for_range(start, stop, unroll * builder.vector_bytes) as offset:
                for i in range(unroll):
                    x = builder.load_vector(address, offset + i * builder.vector_bytes)
                    totals[i].value += x * x
        norm = sum((total.value for total in totals), builder.zeros).reduce_lanes(operator.add, builder.lanes)
        builder.store(norm.where(builder.lane_indices < 1, 0), result.locate_row(row))
