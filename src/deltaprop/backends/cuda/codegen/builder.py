"""Addressing, masked loads and stores, and tiling for a generated kernel.

Tiles are two-dimensional: `row` has shape (block_m, 1), `column` has shape (1, block_n), and the rest broadcasts.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from deltaprop.backends.cuda.codegen.layout import (
    NOISE_COUNTER,
    ROW_COUNT,
    ArrayField,
    CoefficientField,
    DeviceLayout,
    is_csr_input,
)
from deltaprop.backends.cuda.codegen.source import TritonValue, TritonWriter
from deltaprop.backends.ir.operations import BATCH, Storage
from deltaprop.backends.noise import NOISE_BITS, generate_noise_bits
from deltaprop.backends.ops import CACHE_LINE_BYTES

INT32, INT64 = "tl.int32", "tl.int64"
POINTER_PARAMETERS = ("workspaces", "descriptors", "constants")


class TritonBuilder(TritonWriter):
    """The second axis of the grid is the model index.

    Offsets and strides are passed in cache lines and multiplied in the kernel. The compiler can then prove alignment,
    and emits 16-byte loads. Each row is zero-padded to a multiple of a cache line, and accessed with its padding.
    """

    def __init__(self, layout: DeviceLayout, precision: str) -> None:
        super().__init__(*POINTER_PARAMETERS, "step", "workspace_lines", "field_count")
        self.layout, self.precision, self.dtype = layout, precision, f"tl.{layout.dtype.name}"
        model_index = "tl.program_id(1)"
        self._workspace = self.emit_value(
            f"workspaces + {model_index}.to(tl.int64) * workspace_lines * {CACHE_LINE_BYTES}"
        )
        self._descriptor = self.emit_value(f"descriptors + (step * tl.num_programs(1) + {model_index}) * field_count")
        self.row_count = self.load_field(ROW_COUNT).to(INT32)

    def load_field(self, key: Hashable) -> TritonValue:
        return self.emit_invariant(f"tl.load({self._descriptor} + {self.layout.get_field_index(key)})")

    def add_constants(self, values: tuple[float, ...]) -> TritonValue:
        """Append `values` to the constant pool, and return a pointer to the first."""
        offset = self.add_argument(len(self.layout.constants))
        self.layout.constants += values
        return self.emit_value(f"constants + {offset}")

    def resolve_size(self, size: int, key: Hashable = None) -> TritonValue:
        """A negative `size` is a multiple of the step's row count."""
        if size >= 0:
            return self.add_argument(size, key)
        return self.row_count if size == BATCH else self.row_count * self.add_argument(-size)

    def emit_full(self, shape: tuple[int, ...], value: object, dtype: str = "") -> TritonValue:
        return self.tl.full(shape, value, dtype or self.dtype)

    def arange_rows(self, count: int) -> TritonValue:
        return self.emit_invariant(f"tl.arange(0, {count})[:, None]")

    def arange_columns(self, count: int) -> TritonValue:
        return self.emit_invariant(f"tl.arange(0, {count})[None, :]")

    def emit_row_sum(self, x: TritonValue) -> TritonValue:
        return self.intrinsics.reduce_sum(x, 1, keep_dims=True)

    def get_io_pointer(self, array: str, dtype: str) -> TritonValue:
        """Return this step's base pointer of an input or output array."""
        return self.load_field(ArrayField(array, "address")).to(f"tl.pointer_type({dtype})")

    def get_persistent_pointer(self, array: str, dtype: str) -> TritonValue:
        return self._get_workspace_pointer(self.layout.persistent_buffers[array][0] // CACHE_LINE_BYTES, array, dtype)

    def get_pointer(self, storage: Storage, dtype: str = "") -> TritonValue:
        """Return a pointer to the first element of `storage`."""
        if is_csr_input(storage):
            return self.get_io_pointer(storage.array, dtype or self.dtype)
        return self._get_workspace_pointer(self.layout.get_line_offset(storage), (storage, "base"), dtype or self.dtype)

    def _get_workspace_pointer(self, line_offset: int, key: Hashable, dtype: str) -> TritonValue:
        byte_offset = f"{self.add_argument(line_offset, key)}.to(tl.int64) * {CACHE_LINE_BYTES}"
        return self.emit_invariant(f"({self._workspace} + {byte_offset}).to(tl.pointer_type({dtype}))")

    def get_row_offset(self, storage: Storage, row: TritonValue) -> TritonValue:
        """In elements."""
        elements_per_line = self.layout.elements_per_line
        line_stride = self.add_argument(self.layout.get_row_stride(storage) // elements_per_line, (storage, "stride"))
        return self.emit_invariant(f"{row}.to(tl.int64) * ({line_stride} * {elements_per_line})")

    def load_span(self, spans: Storage, row: TritonValue) -> tuple[TritonValue, TritonValue]:
        """Return the start offset and the nonzero count of each sparse row. An out-of-bounds row is empty."""
        pointer, mask = self.get_pointer(spans, INT64) + row * 2, self.mask_rows(spans, row)
        start = self.tl.load(pointer, mask, 0)
        return start, (self.tl.load(pointer + 1, mask, 0) - start).to(INT32)

    def store_span(self, spans: Storage, row: TritonValue, start: TritonValue, count: TritonValue) -> None:
        pointer, mask = self.get_pointer(spans, INT64) + row * 2, self.mask_rows(spans, row)
        self.emit_store(pointer, start, mask)
        self.emit_store(pointer + 1, start + count, mask)

    @contextmanager
    def iterate_ragged(self, lengths: TritonValue, width: int) -> Iterator[tuple[TritonValue, TritonValue]]:
        """Loop along rows of different `lengths`. Yield positions of shape (1, width), and their mask in each row."""
        with self.emit_for(0, self.intrinsics.reduce_max(lengths), width) as start:
            position = start + self.arange_columns(width)
            yield position, position < lengths

    def mask_rows(self, storage: Storage, row: TritonValue) -> TritonValue:
        return self.emit_invariant(f"{row} < {self.resolve_size(storage.rows, (storage, 'rows'))}")

    def mask_columns(self, storage: Storage, column: TritonValue) -> TritonValue:
        return self.emit_invariant(f"{column} < {self.add_argument(storage.columns, (storage, 'columns'))}")

    def load_tile(self, storage: Storage, row: TritonValue | None, column: TritonValue | None) -> TritonValue:
        """Out-of-bounds elements are 0. `None` selects index 0."""
        if storage.source in ("array", "result"):
            pointer, mask = self._address_tile(storage, row, column)
            return self.tl.load(pointer) if mask is None else self.tl.load(pointer, mask, 0)
        if storage.source == "coefficient":
            return self.load_field(CoefficientField(storage.offset)).bitcast("tl.float64").to(self.dtype)
        row, column = (index or self.emit_full((1, 1), 0, INT32) for index in (row, column))
        if storage.source == "noise":
            bits = generate_noise_bits(
                self.load_field(NOISE_COUNTER).to(INT32) + row, column, self.add_argument(storage.offset)
            )
            values = bits.to(self.dtype) * 2.0**-NOISE_BITS
        elif storage.source == "identities":
            values = (row % self.add_argument(storage.columns)).eq(column).to(self.dtype)
        else:
            assert storage.source == "column_indices"
            values = column.to(self.dtype)
        return self.tl.where(self.mask_rows(storage, row) & self.mask_columns(storage, column), values, 0)

    def store_tile(self, storage: Storage, row: TritonValue, column: TritonValue | None, x: TritonValue) -> None:
        pointer, mask = self._address_tile(storage, row, column)
        self.emit_store(pointer, self.tl.where(self.mask_columns(storage, column), x, 0) if column else x, mask)

    def _address_tile(
        self, storage: Storage, row: TritonValue | None, column: TritonValue | None
    ) -> tuple[TritonValue, TritonValue | None]:
        pointer, mask, elements_per_line = self.get_pointer(storage), None, self.layout.elements_per_line
        if row:
            pointer, mask = pointer + self.get_row_offset(storage, row), self.mask_rows(storage, row)
        if column:
            line_count = self.add_argument(-(-storage.columns // elements_per_line), (storage, "lines"))
            column_mask = self.emit_invariant(f"{column} < {line_count} * {elements_per_line}")
            pointer, mask = pointer + column, mask & column_mask if mask else column_mask
        return pointer, mask


class TileConfig(NamedTuple):
    """The tile sizes along the rows, the columns and the reduction axis. All are powers of two."""

    block_m: int
    block_n: int
    block_k: int = 1
    num_warps: int = 4


@dataclass(frozen=True)
class ProgramTile:
    """The part of a matrix that one program computes: a block of rows, and one tile of columns or all of them."""

    builder: TritonBuilder
    config: TileConfig
    block_index: TritonValue
    row: TritonValue
    column: TritonValue | None  # None if the program loops over the columns.

    @contextmanager
    def iterate_columns(self, count: TritonValue) -> Iterator[TritonValue]:
        if self.column:
            yield self.column
            return
        with self.builder.emit_for(0, count, self.config.block_n) as start:
            yield start + self.builder.arange_columns(self.config.block_n)
