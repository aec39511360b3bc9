"""The forward and backward kernels of the piecewise-linear embedding, as defined by `Ops`."""

from deltaprop.backends.cpu.codegen.abi import KernelInvocation, MatrixPointer
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.values import I32, Float, Int, get_float_type

_BIN_UNROLL = 4  # Independent accumulators hide the FMA latency.


def emit_piecewise_linear(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Tabulate the value at each bin's left edge in scratch memory, then interpolate within each input's bin."""
    (x, bin_weights, result), (bins, embedded_columns) = builder.load_arguments(call, 3, scalars=2)
    scale, lanes = _splat_as_float(builder, bins), builder.lanes
    edge_values = MatrixPointer(builder.load_context(call).scratch, builder.to_word(builder.vector_bytes))
    with builder.for_range(0, embedded_columns, lanes) as column:
        offset, mean = column * builder.itemsize, StackVariable(builder.zeros)
        weights = MatrixPointer(bin_weights.address + offset, bin_weights.stride)
        with builder.for_range(0, bins) as b:
            ramp_mean = _compute_ramp_mean(_splat_as_float(builder, b), scale)
            mean.value += ramp_mean * builder.load_vector(weights.locate_row(b))
        edge_value = StackVariable(-mean.value)
        with builder.for_range(0, bins) as b:
            builder.store(edge_value.value, edge_values.locate_row(b))
            edge_value.value += builder.load_vector(weights.locate_row(b))
        with builder.for_range(call.row_start, call.row_stop) as row:
            value = builder.load_vector(x.locate_row(row), offset)
            position = (value * scale).clamp_min(0).clamp_max(scale)
            b = position.where(position < scale - 1, scale - 1).to_int()  # NaN also maps to a valid bin.
            slope, fraction = _gather_rows(builder, weights, b), position - b.to_float(builder.itemsize)
            output = fraction * slope + _gather_rows(builder, edge_values, b)
            is_embedded = builder.mask_first_lanes(embedded_columns - column)
            builder.store(output.where(is_embedded, value), result.locate_row(row), offset)
    copied_bytes = ((embedded_columns + (lanes - 1)) & -lanes) * builder.itemsize, call.column_stop * builder.itemsize
    with (
        builder.for_range(call.row_start, call.row_stop) as row,
        builder.for_range(*copied_bytes, builder.vector_bytes) as offset,
    ):
        builder.store(builder.load_vector(x.locate_row(row), offset), result.locate_row(row), offset)


def emit_piecewise_linear_backward(builder: FunctionBuilder, call: KernelInvocation) -> None:
    (x, output_gradient, result), (bins,) = builder.load_arguments(call, 3, scalars=1)
    scale, batch_size = _splat_as_float(builder, bins), builder.load_context(call).batch_size
    with (
        builder.for_range(0, call.column_stop, builder.lanes) as column,
        builder.for_range(call.row_start, call.row_stop, _BIN_UNROLL) as first_bin,
    ):
        offset, mask = column * builder.itemsize, builder.mask_first_lanes(call.column_stop - column)
        group = [(first_bin + i).clamp_max(call.row_stop - 1) for i in range(_BIN_UNROLL)]  # The last bin may repeat.
        edges, totals = [_splat_as_float(builder, b) for b in group], [StackVariable(builder.zeros) for _ in group]
        means = [_compute_ramp_mean(edge, scale) for edge in edges]
        with builder.for_range(0, batch_size) as row:
            value, gradient = (builder.load_vector(matrix.locate_row(row), offset) for matrix in (x, output_gradient))
            for edge, mean, total in zip(edges, means, totals, strict=True):
                total.value += ((value * scale - edge).clamp_min(0).clamp_max(1) - mean) * gradient
        for b, total in zip(group, totals, strict=True):
            builder.store(total.value.where(mask, 0), result.locate_row(b), offset)


def _gather_rows(builder: FunctionBuilder, matrix: MatrixPointer, rows: Int) -> Float:
    """Load matrix[rows[lane], lane] into each lane."""
    offsets = rows * matrix.stride.cast("trunc", I32).splat(builder.lanes) + builder.lane_indices * builder.itemsize
    return Float(builder.llvm, builder.gather_vector(get_float_type(builder.itemsize), matrix.address, offsets))


def _splat_as_float(builder: FunctionBuilder, value: Int) -> Float:
    return value.to_float(builder.itemsize).splat(builder.lanes)


def _compute_ramp_mean(bin_index: Float, bins: Float) -> Float:
    return 1 - (bin_index + 0.5) / bins
