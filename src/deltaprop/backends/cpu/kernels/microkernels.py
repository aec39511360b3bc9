"""The microkernels of C = A @ B: each keeps a tile of C in registers while it loops over the K dimension.

Every element of C is accumulated in ascending k with one FMA per term, whether or not zeros are skipped. The result is
therefore bitwise independent of the tiling, the cache blocking and the thread count.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, Word
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.target import CpuTarget
from deltaprop.backends.cpu.codegen.values import I1, Int

MASK_BITS = 64
MAX_TILE_ROWS = 8
MAX_SPARSE_TILE_VECTORS = 8


class PanelArguments(NamedTuple):
    """The arguments common to all the tiles that use one panel of B."""

    k_size: Word
    k_start: Word  # If nonzero, C holds the partial sums of earlier K blocks.
    a_row_stride: Word
    a_k_stride: Word
    b: Word
    ldb: Word
    ldc: Word


def get_dense_tile_rows(target: CpuTarget) -> dict[int, int]:
    """Map each tile width, in vectors, to the most rows for which C, a row of B and a splat of A fit in registers."""
    widths = range(1, (4 if target.register_count == 32 else 3) + 1)
    return {width: min(MAX_TILE_ROWS, (target.register_count - width - 1) // width) for width in widths}


def emit_dense_tile(rows: int, vectors: int, builder: FunctionBuilder, arguments: Int, a: Int, c: Int) -> None:
    panel = builder.load_struct(PanelArguments, arguments)
    emit_tile(builder, panel, rows, vectors, a, c, builder.for_range(0, panel.k_size))


def emit_masked_tile(
    vectors: int, builder: FunctionBuilder, arguments: Int, a: Int, c: Int, masks: Int, rows: Int
) -> None:
    """Compute one row at a time, skipping each k whose bit is clear in the row's mask."""
    panel = builder.load_struct(PanelArguments, arguments)
    with builder.for_range(0, rows) as row:
        k_loop = for_each_set_bit(builder, builder.load_word(masks, WORD_BYTES * row))
        emit_tile(builder, panel, 1, vectors, a + row * panel.a_row_stride, c + row * panel.ldc, k_loop)


@contextmanager
def for_each_set_bit(builder: FunctionBuilder, mask: Int) -> Iterator[Int]:
    remaining = StackVariable(mask)
    with builder.while_loop(lambda: remaining.value.not_equals(0)):
        yield remaining.value.apply_intrinsic("cttz", I1(1))
        remaining.value &= remaining.value - 1


def emit_tile(
    builder: FunctionBuilder, panel: PanelArguments, rows: int, vectors: int, a: Int, c: Int,
    k_loop: AbstractContextManager[Int], get_b_row: Callable[[Int], Int] = lambda k: k,
) -> None:  # fmt: skip
    """For each k of `k_loop`, add the outer product of A[:, k] and B[get_b_row(k)] to a (rows, vectors) tile of C."""
    addresses = {(i, j): (c + i * panel.ldc, j * builder.vector_bytes) for i in range(rows) for j in range(vectors)}
    accumulators = {index: StackVariable(builder.zeros) for index in addresses}
    with builder.if_then(panel.k_start.not_equals(0)):
        for index, address in addresses.items():
            accumulators[index].value = builder.load_vector(*address)
    a_rows = [a + i * panel.a_row_stride for i in range(rows)]
    with k_loop as k:
        b_row = get_b_row(k)
        b_vectors = [builder.load_vector(panel.b, b_row * panel.ldb + j * builder.vector_bytes) for j in range(vectors)]
        for i in range(rows):
            a_element = builder.load_splat(a_rows[i], k * panel.a_k_stride)
            for j in range(vectors):
                accumulators[i, j].value += a_element * b_vectors[j]
    for index, address in addresses.items():
        builder.store(accumulators[index].value, *address)
