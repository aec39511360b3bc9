"""Choose the cache blocking of a matmul. The choice affects the speed and never the result."""

from typing import NamedTuple

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES
from deltaprop.backends.cpu.codegen.target import get_host_target
from deltaprop.backends.cpu.kernels.matmul import DENSITY_SCALE, CacheBlocking
from deltaprop.backends.cpu.kernels.microkernels import MASK_BITS, MAX_SPARSE_TILE_VECTORS, get_dense_tile_rows
from deltaprop.backends.ops import CACHE_LINE_BYTES

_ROW_BLOCK, _DENSE_K_BLOCK = 512, 256
_L2_CACHE_BYTES = 512 << 10  # A lower bound for current CPUs.
_MIN_ROWS_FOR_PACKING = 128
_CYCLES_PER_MASK, _CYCLES_PER_NONZERO = 24, 4.6


class MatmulPartition(NamedTuple):
    """The dimensions of one thread's partition of a matmul."""

    rows: int
    vectors: int
    k_size: int
    transpose_b: bool
    lanes: int

    def choose_dense_blocking(self) -> CacheBlocking:
        b_bytes = self.k_size * self.vectors * get_host_target().vector_bytes
        pack_b = self.transpose_b or (self.rows >= _MIN_ROWS_FOR_PACKING and b_bytes > _L2_CACHE_BYTES)
        return self._create_blocking(max(get_dense_tile_rows(get_host_target())), _DENSE_K_BLOCK, pack_b)

    def choose_sparse_blocking(self) -> CacheBlocking:
        return self._create_blocking(MAX_SPARSE_TILE_VECTORS, MASK_BITS, self.transpose_b)

    def get_scratch_bytes(self, blocking: CacheBlocking) -> int:
        return int(blocking.masks_offset + blocking.masks_stride * -(-self.k_size // MASK_BITS))

    def estimate_density_threshold(self) -> int:
        """Return the fixed-point density of A at which skipping zeros takes as long as multiplying them."""
        panel_count, k_block = -(-self.vectors // MAX_SPARSE_TILE_VECTORS), min(self.k_size, MASK_BITS)
        dense_cycles = k_block * (self.vectors / panel_count) / 2
        return int(DENSITY_SCALE * max(0.0, (dense_cycles - _CYCLES_PER_MASK) / (k_block * _CYCLES_PER_NONZERO)))

    def _create_blocking(self, vectors: int, k_block: int, pack_b: bool) -> CacheBlocking:
        rows, row_bytes = min(_ROW_BLOCK, self.rows), vectors * get_host_target().vector_bytes
        sizes = rows * row_bytes, k_block * row_bytes, WORD_BYTES * (rows + self.lanes)
        c_bytes, panel_bytes, masks_stride = (-(-size // CACHE_LINE_BYTES) * CACHE_LINE_BYTES for size in sizes)
        return CacheBlocking(rows, vectors, k_block, int(pack_b), c_bytes, c_bytes + panel_bytes, masks_stride)
