"""The main loop of a dense matmul, its operands, and the other reductions over a dense matrix."""

from collections.abc import Sequence
from typing import NamedTuple

from deltaprop.backends.cuda.codegen.builder import INT64, ProgramTile, TileConfig, TritonBuilder
from deltaprop.backends.cuda.codegen.source import TritonValue
from deltaprop.backends.ir.operations import Storage

PACKING_CONFIG = TileConfig(64, 64)


class UnpackedOperand(NamedTuple):
    """A matmul operand that is read in place. `row` is the M index of a left operand, or the N index of a right one."""

    storage: Storage
    is_k_major: bool

    def load_tile(self, builder: TritonBuilder, row: TritonValue, k: TritonValue) -> TritonValue:
        return _round_operand(builder, builder.load_tile(self.storage, *((row, k) if self.is_k_major else (k, row))))


class PackedOperand:
    """A K-major copy in the tensor cores' dtype, which they can read directly from shared memory.

    It is zero-padded to a multiple of the matmul's tile sizes, so no access needs a mask.
    """

    def __init__(self, source: UnpackedOperand, rows: int, k_size: int, itemsize: int, config: TileConfig) -> None:
        self.source = source
        self.rows = rows + -rows % max(config.block_m, config.block_n, PACKING_CONFIG.block_m)
        self.k_size = k_size + -k_size % max(config.block_k, PACKING_CONFIG.block_n)
        self.storage = Storage(self.rows, self.k_size * itemsize, "bytes")

    def emit_packing(self, tile: ProgramTile) -> None:
        builder, row, k = tile.builder, tile.row, tile.column
        assert k
        builder.emit_store(self._get_pointer(builder, row, k), self.source.load_tile(builder, row, k))

    def load_tile(self, builder: TritonBuilder, row: TritonValue, k: TritonValue) -> TritonValue:
        return _round_operand(builder, builder.tl.load(self._get_pointer(builder, row, k)))

    def _get_pointer(self, builder: TritonBuilder, row: TritonValue, k: TritonValue) -> TritonValue:
        base = builder.get_pointer(self.storage, "tl.bfloat16" if builder.precision == "bfloat16" else builder.dtype)
        alignment = PACKING_CONFIG.block_n
        stride = builder.add_argument(self.k_size // alignment, (self.storage, "stride")) * alignment
        return base + row.to(INT64) * stride + k


type MatmulOperand = UnpackedOperand | PackedOperand


def _round_operand(builder: TritonBuilder, x: TritonValue) -> TritonValue:
    return builder.intrinsics.cast(x, "tl.bfloat16") if builder.precision == "bfloat16" else x


def emit_matmul(operands: Sequence[MatmulOperand], k_size: int, tile: ProgramTile, column: TritonValue) -> TritonValue:
    """The precision applies only to the operands. The accumulator and the epilogue use the model's dtype."""
    builder, config, (left, right) = tile.builder, tile.config, operands
    total = builder.emit_full(config[:2], 0)
    with builder.emit_for(0, builder.resolve_size(k_size), config.block_k) as start:
        a = left.load_tile(builder, tile.row, start + builder.arange_columns(config.block_k))
        b = right.load_tile(builder, column, start + builder.arange_rows(config.block_k))
        precision = '"tf32"' if builder.precision == "tf32" else '"ieee"'
        total.assign(builder.tl.dot(a, b, total, input_precision=precision, out_dtype=builder.dtype))
    return total


def emit_column_sums(matrix: Storage, tile: ProgramTile, column: TritonValue) -> TritonValue:
    builder, config = tile.builder, tile.config
    total = builder.emit_full((config.block_k, config.block_n), 0)
    with builder.emit_for(0, builder.resolve_size(matrix.rows), config.block_k) as start:
        total.assign(total + builder.load_tile(matrix, start + builder.arange_rows(config.block_k), column))
    return builder.intrinsics.reduce_sum(total, 0, keep_dims=True)


def emit_square_sums(matrix: Storage, row_count: int, sums: Storage, sum_offset: int, tile: ProgramTile) -> None:
    """Each program computes a partial sum of squares over `row_count` rows of `matrix`."""
    builder, config = tile.builder, tile.config
    first_row = tile.block_index * builder.add_argument(row_count)
    end_row = first_row + builder.add_argument(row_count)
    total = builder.emit_full((config.block_k, config.block_n), 0)
    with (
        builder.emit_for(first_row, end_row, config.block_k) as row_start,
        builder.emit_for(0, builder.add_argument(matrix.columns), config.block_n) as column_start,
    ):
        row = row_start + builder.arange_rows(config.block_k)
        mask, column = row < end_row, column_start + builder.arange_columns(config.block_n)
        x = builder.tl.where(mask, builder.load_tile(matrix, row, column), 0)
        total.assign(total + x * x)
    builder.store_tile(sums, tile.row + builder.add_argument(sum_offset), None, builder.intrinsics.reduce_sum(total))
