"""Sparse-dense matmul (SpMM), and dense-dense matmul sampled at a sparsity pattern (SDDMM)."""

import operator
from functools import partial
from typing import NamedTuple

from deltaprop.backends.cpu.codegen.abi import KernelInvocation, Word, sizeof
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.values import Int
from deltaprop.backends.cpu.kernels.csr import CsrPointer
from deltaprop.backends.cpu.kernels.matmul import call_epilogue, for_each_block
from deltaprop.backends.cpu.kernels.microkernels import MAX_SPARSE_TILE_VECTORS, PanelArguments, emit_tile

_ENTRY_UNROLL = 8  # Overlaps the cache misses on the rows of B.


class SparseMatmulArguments(NamedTuple):
    """Followed by the `CsrPointer` of A, and then by the epilogue's arguments."""

    b: Word
    ldb: Word
    block_rows: Word
    epilogue: Word


def emit_sparse_matmul(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Compute C = A @ B for a CSR matrix A. The epilogue receives complete rows, so it may contain row reductions."""
    widths = range(1, MAX_SPARSE_TILE_VECTORS + 1)
    tiles = {vectors: builder.module.define_function(_emit_csr_tile, vectors) for vectors in widths}
    c, matmul = builder.load_context(call).scratch, builder.load_struct(SparseMatmulArguments, call.arguments)
    epilogue = call._replace(arguments=call.arguments + sizeof(SparseMatmulArguments) + sizeof(CsrPointer))
    vector_count = (call.column_stop - call.column_start + (builder.lanes - 1)) // builder.lanes
    ldc = vector_count * builder.vector_bytes
    with for_each_block(builder, call.row_start, call.row_stop, matmul.block_rows) as (row, rows):
        with for_each_block(builder, 0, vector_count, MAX_SPARSE_TILE_VECTORS) as (vector, vectors):
            tile = c + vector * builder.vector_bytes, ldc, row, rows, call.column_start + vector * builder.lanes
            builder.dispatch_call(tiles, vectors, call.arguments, *tile)
        block = epilogue._replace(row_start=row, row_stop=row + rows)
        call_epilogue(builder, matmul.epilogue, block, c - row * ldc, ldc)


def _emit_csr_tile(
    vectors: int, builder: FunctionBuilder, arguments: Int, c: Int, ldc: Int, row_start: Int, rows: Int, column: Int
) -> None:
    matmul = builder.load_struct(SparseMatmulArguments, arguments)
    a = builder.load_struct(CsrPointer, arguments + sizeof(SparseMatmulArguments))
    b = matmul.b + column * builder.itemsize
    panel = PanelArguments(0, builder.to_word(0), 0, builder.itemsize, b, matmul.ldb, ldc)
    with builder.for_range(0, rows) as row:
        entry_loop = builder.for_range(*a.load_span(builder, row_start + row))
        emit_tile(builder, panel, 1, vectors, a.values, c + row * ldc, entry_loop, partial(a.load_column, builder))


def emit_sampled_matmul(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Set each stored entry (i, j) of C to A[i] · B[j]. The rows of A and B must be zero-padded."""
    (spans, indices, a, b, values), (k_size,) = builder.load_arguments(call, 5, scalars=1)
    c = CsrPointer.from_matrices(spans, indices, values)
    with builder.for_range(call.row_start, call.row_stop) as row:
        start, stop = c.load_span(builder, row)
        with builder.for_range(start, stop, _ENTRY_UNROLL) as first_entry:
            entries = [(first_entry + i).clamp_max(stop - 1) for i in range(_ENTRY_UNROLL)]  # The last may repeat.
            b_rows = [b.locate_row(c.load_column(builder, entry)) for entry in entries]
            totals = [StackVariable(builder.zeros) for _ in entries]
            with builder.for_range(0, k_size * builder.itemsize, builder.vector_bytes) as offset:
                a_vector = builder.load_vector(a.locate_row(row), offset)
                for total, b_row in zip(totals, b_rows, strict=True):
                    total.value += a_vector * builder.load_vector(b_row, offset)
            for total, entry in zip(totals, entries, strict=True):
                dot_product = total.value.reduce_lanes(operator.add, builder.lanes)
                builder.store(dot_product.shuffle([0]), c.values, entry * builder.itemsize)
