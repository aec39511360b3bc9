"""The structs that the runtime and the kernels exchange. Every field is a 64-bit word, and strides are in bytes."""

from typing import Any, NamedTuple

from deltaprop.backends.cpu.codegen.values import Int

type Word = Any
"""A Python integer or a relocation while a plan is built, and an `Int` while a kernel is emitted."""

WORD_BYTES = 8

BY_ROWS, BY_COLUMNS, FIRST_K_HALF, SECOND_K_HALF = range(4)
"""How an operation is partitioned over threads. Each half of a split-K matmul goes to half of them, by rows."""


class KernelInvocation(NamedTuple):
    """The parameters of every kernel: two addresses, and the block of the result to compute."""

    arguments: Int  # The operation's arguments in the plan.
    context: Int  # A `StepContext`.
    row_start: Int
    row_stop: Int
    column_start: Int
    column_stop: Int


class StepContext(NamedTuple):
    """One thread's state during one step."""

    batch_start: Word  # The sample position of the batch's first row.
    batch_size: Word
    sample_count: Word  # The end of the last batch of the run.
    order: Word  # Null for the identity permutation.
    coefficients: Word
    rng_offset: Word
    scratch: Word
    non_finite_flag: Word  # The address of the word that a gather sets if it reads NaN or infinity.
    accumulators: Word  # The address that element (0, 0) of a matmul's result would have, for its epilogue.
    accumulator_stride: Word


class MatrixPointer(NamedTuple):
    """A row-major matrix argument. A stride of 0 broadcasts one row."""

    address: Word
    stride: Word

    def locate_row(self, row: Word) -> Word:
        return self.address + row * self.stride


def sizeof(struct_type: Any) -> int:
    return WORD_BYTES * len(struct_type._fields)
