"""The forward and backward kernels of the piecewise-linear embedding."""

from deltaprop.backends.cuda.codegen.builder import ProgramTile, TritonBuilder
from deltaprop.backends.cuda.codegen.formulas import emit_primitive
from deltaprop.backends.cuda.codegen.source import TritonValue
from deltaprop.backends.ir.operations import BuiltinCall


def _emit_basis(builder: TritonBuilder, x: TritonValue, bin_index: TritonValue, bin_count: TritonValue) -> TritonValue:
    """clip(x * bin_count - bin_index, 0, 1), minus its mean over x in [0, 1]."""
    bin_index, bin_count, one = bin_index.to(builder.dtype), bin_count.to(builder.dtype), builder.emit_full((), 1)
    ramp = emit_primitive(builder, "maximum", x * bin_count - bin_index, builder.emit_full((), 0))
    ramp = emit_primitive(builder, "minimum", ramp, one)
    return ramp - (one - emit_primitive(builder, "divide", bin_index + 0.5, bin_count))


def emit_forward(operation: BuiltinCall, tile: ProgramTile) -> None:
    builder, row, config = tile.builder, tile.row, tile.config
    (inputs, bin_weights), (result,) = operation.operands, operation.results
    bin_count = builder.add_argument(bin_weights.rows)
    with tile.iterate_columns(builder.add_argument(operation.columns)) as column:
        x, total = builder.load_tile(inputs, row, column), builder.emit_full(config[:2], 0)
        with builder.emit_for(0, bin_count, config.block_k) as start:
            bin_index = start + builder.arange_rows(config.block_k)
            basis = _emit_basis(builder, x[:, None, :], bin_index[None, :, :], bin_count)
            terms = basis * builder.load_tile(bin_weights, bin_index, column)[None, :, :]
            total.assign(total + builder.intrinsics.reduce_sum(terms, 1))
        builder.store_tile(result, row, column, builder.tl.where(builder.mask_columns(bin_weights, column), total, x))


def emit_backward(operation: BuiltinCall, tile: ProgramTile) -> None:
    """Each program computes the weight gradient of one bin."""
    builder, config, (inputs, gradient), (result,) = tile.builder, tile.config, operation.operands, operation.results
    with tile.iterate_columns(builder.add_argument(operation.columns)) as column:
        total = builder.emit_full((config.block_k, config.block_n), 0)
        with builder.emit_for(0, builder.row_count, config.block_k) as start:
            row = start + builder.arange_rows(config.block_k)
            x = builder.load_tile(inputs, row, column)
            basis = _emit_basis(builder, x, tile.block_index, builder.add_argument(result.rows))
            total.assign(total + basis * builder.load_tile(gradient, row, column))
        builder.store_tile(result, tile.row, column, builder.intrinsics.reduce_sum(total, 0, keep_dims=True))
