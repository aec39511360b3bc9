"""The kernels that copy column ranges, and that read, write and sum rows by index."""

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, KernelInvocation, MatrixPointer
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder, StackVariable
from deltaprop.backends.cpu.codegen.values import I64, Float, Int, get_float_type
from deltaprop.backends.ops import CACHE_LINE_BYTES

_SLOTS_PER_ROW = 4  # The hash table has at least this many, and fewer than twice as many.
_HASH_MULTIPLIER = 0x9E3779B97F4A7C15 - (1 << 64)  # 2⁶⁴ divided by the golden ratio, as a signed word.

SCRATCH_BYTES_PER_ROW = 2 * CACHE_LINE_BYTES
"""What `emit_sum_duplicate_rows` needs: three words and up to 2 * _SLOTS_PER_ROW slots, in whole cache lines."""


def emit_copy_columns(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Copy exactly the range's elements, because other calls write the rest of the row."""
    (source, target), (source_start, target_start) = builder.load_arguments(call, 2, scalars=2)
    tail_start, itemsize = call.column_stop & -builder.lanes, builder.itemsize
    with builder.for_range(call.row_start, call.row_stop) as row:
        source_row = source.locate_row(row) + source_start * itemsize
        target_row = target.locate_row(row) + target_start * itemsize
        with builder.for_range(0, tail_start * itemsize, builder.vector_bytes) as offset:
            builder.store(builder.load_vector(source_row, offset), target_row, offset)
        with builder.for_range(tail_start, call.column_stop) as column:
            builder.copy_float(source_row, column, target_row, column)


def emit_take_rows(builder: FunctionBuilder, call: KernelInvocation) -> None:
    (table, indices, result), (row_count,) = builder.load_arguments(call, 3, scalars=1)
    with builder.for_range(call.row_start, call.row_stop) as row:  # Overlaps the cache and TLB misses of all rows.
        builder.prefetch(table.locate_row(_load_table_index(builder, indices, row, row_count)[0]))
    with builder.for_range(call.row_start, call.row_stop) as row:
        index, is_valid = _load_table_index(builder, indices, row, row_count)
        with builder.for_range(0, call.column_stop * builder.itemsize, builder.vector_bytes) as offset:
            values = builder.load_vector(table.locate_row(index), offset)
            builder.store(values.where(is_valid, 0), result.locate_row(row), offset)


def emit_put_rows(builder: FunctionBuilder, call: KernelInvocation) -> None:
    (_, indices, values, table), (row_count,) = builder.load_arguments(call, 4, scalars=1)
    with builder.for_range(call.row_start, call.row_stop) as row:
        index, is_valid = _load_table_index(builder, indices, row, row_count)
        with (
            builder.if_then(is_valid),
            builder.for_range(0, call.column_stop * builder.itemsize, builder.vector_bytes) as offset,
        ):
            builder.store(builder.load_vector(values.locate_row(row), offset), table.locate_row(index), offset)


def emit_sum_duplicate_rows(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Each thread links all rows of equal index in ascending order, then sums the lists that start in its own rows."""
    (indices, values, unique_indices, sums), _ = builder.load_arguments(call, 4)
    next_rows, is_duplicate = _link_duplicate_rows(builder, call, indices)
    with builder.for_range(call.row_start, call.row_stop) as row:
        is_first = builder.load_word(is_duplicate, WORD_BYTES * row).equals(0)
        builder.store(_load_scalar(builder, indices, row).where(is_first, -1), unique_indices.locate_row(row))
        with builder.for_range(0, call.column_stop * builder.itemsize, builder.vector_bytes) as offset:
            total = StackVariable(builder.load_vector(values.locate_row(row), offset).where(is_first, 0))
            cursor = builder.declare_word(builder.load_word(next_rows, WORD_BYTES * row).where(is_first, -1))
            with builder.while_loop(lambda: cursor.value >= 0):
                total.value += builder.load_vector(values.locate_row(cursor.value), offset)
                cursor.value = builder.load_word(next_rows, WORD_BYTES * cursor.value)
            builder.store(total.value, sums.locate_row(row), offset)


def _link_duplicate_rows(builder: FunctionBuilder, call: KernelInvocation, indices: MatrixPointer) -> tuple[Int, Int]:
    """Return two scratch arrays: the next row with each row's index or -1, and whether an earlier row has that index.

    A hash table with linear probing holds the lowest row so far for each index, or -1.
    """
    context = builder.load_context(call)
    keys, next_rows, is_duplicate, slots = (context.scratch + i * WORD_BYTES * context.batch_size for i in range(4))
    slot_count = builder.declare_word(1)
    with builder.while_loop(lambda: slot_count.value < _SLOTS_PER_ROW * context.batch_size):
        slot_count.value *= 2
    with builder.for_range(0, slot_count.value) as slot_index:
        builder.store(builder.to_word(-1), slots, WORD_BYTES * slot_index)
    with builder.for_range(0, context.batch_size) as row_count:
        row = context.batch_size - 1 - row_count
        index, is_valid = _load_table_index(builder, indices, row, builder.to_word(1 << 31))
        key = index.where(is_valid, -1)
        builder.store(key, keys, WORD_BYTES * row)
        slot = builder.declare_word(key * _HASH_MULTIPLIER >> 32)

        def get_slot_offset() -> Int:
            return WORD_BYTES * (slot.value & (slot_count.value - 1))

        def has_other_key() -> Int:
            occupant = builder.load_word(slots, get_slot_offset())
            return builder.load_word(keys, WORD_BYTES * occupant.where(occupant >= 0, row)).not_equals(key)

        with builder.while_loop(has_other_key):
            slot.value += 1
        next_row = builder.load_word(slots, get_slot_offset())
        builder.store(row, slots, get_slot_offset())
        builder.store(next_row, next_rows, WORD_BYTES * row)
        builder.store(builder.to_word(1), is_duplicate, WORD_BYTES * next_row.where(next_row >= 0, row))
        builder.store(builder.to_word(0), is_duplicate, WORD_BYTES * row)
    return next_rows, is_duplicate


def _load_scalar(builder: FunctionBuilder, column: MatrixPointer, row: Int) -> Float:
    pointer = builder.get_pointer(get_float_type(builder.itemsize), column.locate_row(row))
    return Float(builder.llvm, builder.llvm.load(pointer))


def _load_table_index(builder: FunctionBuilder, indices: MatrixPointer, row: Int, row_count: Int) -> tuple[Int, Int]:
    """Return the index as a word and whether it is in [0, row_count). If it is not, or it is NaN, the word is 0."""
    value = _load_scalar(builder, indices, row)
    is_valid = (value >= 0) & (value < row_count.to_float(builder.itemsize))
    return value.where(is_valid, 0).to_int().cast("zext", I64), is_valid
