"""Scalar kernels on sparse matrices in compressed sparse row (CSR) format."""

from typing import NamedTuple

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, KernelInvocation, MatrixPointer, Word
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder
from deltaprop.backends.cpu.codegen.values import I32, I64, Int
from deltaprop.backends.cpu.kernels.transfers import load_row_index
from deltaprop.backends.ir.operations import INDEX_BYTES, SPAN_BYTES


class CsrPointer(NamedTuple):
    """The addresses of a sparse matrix's (start, stop) pair for each row, its column indices and its values."""

    spans: Word
    indices: Word = 0
    values: Word = 0

    @classmethod
    def from_matrices(cls, *matrices: MatrixPointer) -> "CsrPointer":
        return cls(*(matrix.address for matrix in matrices))

    def load_span(self, builder: FunctionBuilder, row: Int) -> tuple[Int, Int]:
        offset = SPAN_BYTES * row
        return builder.load_word(self.spans, offset), builder.load_word(self.spans, offset + WORD_BYTES)

    def store_span(self, builder: FunctionBuilder, row: Int, start: Int, stop: Int) -> None:
        builder.store(start, self.spans, SPAN_BYTES * row)
        builder.store(stop, self.spans, SPAN_BYTES * row + WORD_BYTES)

    def load_column(self, builder: FunctionBuilder, entry: Int) -> Int:
        pointer = builder.get_pointer(I32, self.indices, INDEX_BYTES * entry)
        return Int(builder.llvm, builder.llvm.load(pointer)).cast("zext", I64)

    def store_entry(self, builder: FunctionBuilder, entry: Int, column: Int, source: Int, source_index: Int) -> None:
        """Set an entry's column index, and copy its value from source[source_index]."""
        builder.store(column.cast("trunc", I32), self.indices, INDEX_BYTES * entry)
        builder.copy_float(source, source_index, self.values, entry)


def emit_gather_spans(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Look up the batch's rows in a CSR row-pointer array. Indices and values are not copied."""
    context, ((row_pointers, result), _) = builder.load_context(call), builder.load_arguments(call, 2)
    with builder.for_range(call.row_start, call.row_stop) as row:
        address = row_pointers.address + WORD_BYTES * load_row_index(builder, context, context.batch_start + row)
        CsrPointer(result.address).store_span(builder, row, *builder.load_words(address, 2))


def emit_transpose(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Transpose by counting sort. Each output row's `stop` is first its counter, and then its insertion cursor."""
    matrices, (column_count,) = builder.load_arguments(call, 6, scalars=1)
    source, target = CsrPointer.from_matrices(*matrices[:3]), CsrPointer.from_matrices(*matrices[3:])
    batch_size = builder.load_context(call).batch_size

    def advance_cursor(entry: Int) -> Int:
        offset = SPAN_BYTES * source.load_column(builder, entry) + WORD_BYTES
        cursor = builder.load_word(target.spans, offset)
        builder.store(cursor + 1, target.spans, offset)
        return cursor

    with builder.for_range(0, column_count) as column:
        target.store_span(builder, column, builder.to_word(0), builder.to_word(0))
    with builder.for_range(0, batch_size) as row, builder.for_range(*source.load_span(builder, row)) as entry:
        advance_cursor(entry)
    prefix_sum = builder.declare_word()
    with builder.for_range(0, column_count) as column:
        _, count = target.load_span(builder, column)
        target.store_span(builder, column, prefix_sum.value, prefix_sum.value)
        prefix_sum.value += count
    with builder.for_range(0, batch_size) as row, builder.for_range(*source.load_span(builder, row)) as entry:
        target.store_entry(builder, advance_cursor(entry), row, source.values, entry)


def emit_column_sums(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Sum each column, in row order."""
    (*matrices, (sums, _)), (column_count,) = builder.load_arguments(call, 4, scalars=1)
    csr, batch_size = CsrPointer.from_matrices(*matrices), builder.load_context(call).batch_size
    with builder.for_range(0, column_count, builder.lanes) as column:
        builder.store(builder.zeros, sums, column * builder.itemsize)
    with builder.for_range(0, batch_size) as row, builder.for_range(*csr.load_span(builder, row)) as entry:
        offset = csr.load_column(builder, entry) * builder.itemsize
        total = builder.load_splat(sums, offset) + builder.load_splat(csr.values, entry * builder.itemsize)
        builder.store(total.shuffle([0]), sums, offset)


def emit_gather_columns(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Set each entry (i, j) to row_vector[j]."""
    (spans, indices, row_vector, values), _ = builder.load_arguments(call, 4)
    csr, rows = CsrPointer.from_matrices(spans, indices, values), (call.row_start, call.row_stop)
    with builder.for_range(*rows) as row, builder.for_range(*csr.load_span(builder, row)) as entry:
        builder.copy_float(row_vector.address, csr.load_column(builder, entry), csr.values, entry)


def emit_ragged_call(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Call a dense kernel on the stored entries of each row. Arguments: spans, the kernel, then its arguments."""
    spans, kernel = builder.load_words(call.arguments, 2)
    with builder.for_range(call.row_start, call.row_stop) as row:
        start, stop = CsrPointer(spans).load_span(builder, row)
        builder.call(kernel, call.arguments + 2 * WORD_BYTES, call.context, row, row + 1, 0, stop - start)
