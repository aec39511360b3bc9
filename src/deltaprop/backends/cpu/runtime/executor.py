"""The compiled loop that executes a plan for many steps, on any number of threads, without the GIL.

A step is a sequence of phases, and each phase has one partition per thread. A thread claims its own partition, and then
steals those whose threads are late or descheduled. A phase therefore waits only for work that has started, and the run
completes even if no worker thread ever starts.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from deltaprop.backends.cpu.codegen.abi import BY_COLUMNS, BY_ROWS, SECOND_K_HALF, WORD_BYTES, StepContext, Word, sizeof
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder
from deltaprop.backends.cpu.codegen.values import I8, I32, I64, Int, call_intrinsic
from deltaprop.backends.ir.operations import BATCH

COUNTER_STRIDE = 128  # In bytes. It avoids false sharing, given that CPUs prefetch cache lines in pairs.
NON_FINITE_FLAG_OFFSET, _COMPLETED_COUNT_OFFSET, CLAIMS_OFFSET = (slot * COUNTER_STRIDE for slot in (1, 2, 3))
_SPINS_BEFORE_STEALING, _SPINS_BEFORE_SLEEP = 100, 4000
_SLEEP_MICROSECONDS = 20


class RunDescriptor(NamedTuple):
    """Followed by the non-finite flag, the count of completed partitions, and a claim counter per partition."""

    phases: Word  # An array of the address of each phase's first instruction.
    phase_count: Word
    thread_count: Word
    scratch: Word
    scratch_bytes: Word  # Per thread.
    starts: Word
    order: Word
    coefficients: Word
    coefficients_stride: Word
    step_count: Word = 0
    rng_offset: Word = 0
    timed_wait: Word = 0  # `timed_wait(lock, microseconds, 0)` is a portable sleep, because `lock` is never released.
    lock: Word = 0


class PlanInstruction(NamedTuple):
    """A kernel call over a (rows, columns) result. The kernel's arguments follow it in the table."""

    kernel: Word
    rows: Word
    columns: Word
    split: Word
    lanes: Word  # Columns are partitioned at multiples of this.
    next_offset: Word  # In bytes. It is 0 in the last instruction of a phase.


def emit_executor(builder: FunctionBuilder, address: Int, thread_index: Int) -> None:
    """Execute the `RunDescriptor` at `address`. Each thread returns when all the steps are complete."""
    run_partition, run = builder.module.define_function(_emit_partition), builder.load_struct(RunDescriptor, address)
    with _flush_denormals(builder), builder.if_else(run.thread_count.equals(1)) as (if_serial, if_parallel):
        with if_serial, builder.for_range(0, run.step_count) as step, builder.for_range(0, run.phase_count) as phase:
            builder.call(run_partition, address, step, phase, 0)
        with if_parallel:
            _emit_work_stealing_loop(builder, run, address, thread_index, run_partition)


def _emit_work_stealing_loop(
    builder: FunctionBuilder, run: RunDescriptor, address: Int, thread_index: Int, run_partition: ir.Function
) -> None:
    """`generation` is step * phase_count + phase. A claim counter holds the next generation that can be claimed."""
    llvm, completed_count = builder.llvm, builder.get_pointer(I64, address, _COMPLETED_COUNT_OFFSET)
    generation, spins, steal_delay = (builder.declare_word() for _ in range(3))

    @contextmanager
    def claim_and_run(partition: Int) -> Iterator[None]:
        """The body runs only if this thread claimed the partition."""
        claim = builder.get_pointer(I64, address, partition * COUNTER_STRIDE + CLAIMS_OFFSET)
        with builder.if_then(Int(llvm, llvm.load_atomic(claim, "monotonic", WORD_BYTES)).equals(generation.value)):
            exchange = llvm.cmpxchg(claim, generation.value.ir, (generation.value + 1).ir, "acq_rel", "acquire")
            with builder.if_then(Int(llvm, llvm.extract_value(exchange, 1))):
                step, phase = generation.value // run.phase_count, generation.value % run.phase_count
                builder.call(run_partition, address, step, phase, partition)
                llvm.atomic_rmw("add", completed_count, I64(1), "acq_rel")
                spins.value = builder.to_word(0)
                yield

    def has_work() -> Int:
        generation.value = Int(llvm, llvm.load_atomic(completed_count, "acquire", WORD_BYTES)) // run.thread_count
        is_unfinished: Int = generation.value < run.step_count * run.phase_count
        return is_unfinished

    with builder.while_loop(has_work):
        spins.value += 1
        with claim_and_run(thread_index):
            pass
        # Reading another thread's claim causes it a cache miss, so delay stealing unless the last attempt succeeded.
        with builder.if_then(spins.value.equals(steal_delay.value) | (spins.value > _SPINS_BEFORE_SLEEP)):
            steal_delay.value = builder.to_word(_SPINS_BEFORE_STEALING)
            with builder.for_range(1, run.thread_count) as i, claim_and_run((thread_index + i) % run.thread_count):
                steal_delay.value = builder.to_word(1)
        with builder.if_then(spins.value > _SPINS_BEFORE_SLEEP):
            builder.call(run.timed_wait, run.lock, _SLEEP_MICROSECONDS, 0)
        with builder.if_then(spins.value > 0):
            if builder.target.is_x86:
                call_intrinsic(llvm, "x86.sse2.pause", ir.VoidType(), [])
            elif builder.target.is_arm:
                call_intrinsic(llvm, "aarch64.isb", ir.VoidType(), [I32(15)])


def _emit_partition(builder: FunctionBuilder, address: Int, step: Int, phase: Int, partition: Int) -> None:
    """Execute one partition of every instruction in a phase."""
    run, context = builder.load_struct(RunDescriptor, address), builder.allocate_stack(sizeof(StepContext))
    batch_start, batch_stop = builder.load_words(run.starts + WORD_BYTES * step, 2)
    builder.store_fields(
        StepContext,
        context,
        batch_start=batch_start,
        batch_size=batch_stop - batch_start,
        sample_count=builder.load_word(run.starts, WORD_BYTES * run.step_count),
        order=run.order,
        coefficients=run.coefficients + step * run.coefficients_stride,
        rng_offset=run.rng_offset,
        scratch=run.scratch + partition * run.scratch_bytes,
        non_finite_flag=address + NON_FINITE_FLAG_OFFSET,
    )
    cursor, offset = builder.declare_word(builder.load_word(run.phases, WORD_BYTES * phase)), builder.declare_word(1)
    with builder.while_loop(lambda: offset.value > 0):
        instruction = builder.load_struct(PlanInstruction, cursor.value)
        rows = (instruction.rows * BATCH * (batch_stop - batch_start)).where(instruction.rows < 0, instruction.rows)
        block = _compute_block(builder, instruction._replace(rows=rows), partition, run.thread_count)
        with builder.if_then((block[0] < block[1]) & (block[2] < block[3])):
            builder.call(instruction.kernel, cursor.value + sizeof(PlanInstruction), context, *block)
        offset.value = instruction.next_offset
        cursor.value += instruction.next_offset


def _compute_block(builder: FunctionBuilder, instruction: PlanInstruction, partition: Int, count: Int) -> list[Int]:
    """Return the row_start, row_stop, column_start and column_stop of one of `count` partitions."""
    (_, rows, columns, split, lanes, _), boundaries = instruction, (partition, partition + 1)
    block = [builder.declare_word(bound) for bound in (0, rows, 0, columns)]
    with builder.if_then(count > 1), builder.if_else(split.equals(BY_COLUMNS)) as (if_by_columns, if_by_rows):
        with if_by_columns:
            vectors = (columns + lanes - 1) // lanes
            block[2].value, block[3].value = ((vectors * i // count * lanes).clamp_max(columns) for i in boundaries)
        with if_by_rows:
            # The two halves of a split-K matmul are partitioned as if their rows were concatenated.
            total_rows, offset = rows.where(split.equals(BY_ROWS), 2 * rows), rows.where(split.equals(SECOND_K_HALF), 0)
            bounds = (total_rows * i // count - offset for i in boundaries)
            block[0].value, block[1].value = (bound.clamp_min(0).clamp_max(rows) for bound in bounds)
    return [bound.value for bound in block]


@contextmanager
def _flush_denormals(builder: FunctionBuilder) -> Iterator[None]:
    """Enable flush-to-zero in the body. Decaying optimiser moments become denormal, which is about 100 times slower."""
    llvm, void = builder.llvm, ir.VoidType()
    if builder.target.is_x86:
        saved_mode, flush_mode = builder.allocate_stack(WORD_BYTES), builder.allocate_stack(WORD_BYTES)
        call_intrinsic(llvm, "x86.sse.stmxcsr", void, [builder.get_pointer(I8, saved_mode)])
        builder.store(builder.to_word(0x9FC0), flush_mode)  # FTZ, DAZ, all exceptions masked, round to nearest.
        call_intrinsic(llvm, "x86.sse.ldmxcsr", void, [builder.get_pointer(I8, flush_mode)])
        yield
        call_intrinsic(llvm, "x86.sse.ldmxcsr", void, [builder.get_pointer(I8, saved_mode)])
    elif builder.target.is_arm:
        saved_mode = Int(llvm, call_intrinsic(llvm, "aarch64.get.fpcr", I64, []))
        call_intrinsic(llvm, "aarch64.set.fpcr", void, [(saved_mode | 1 << 24).ir])
        yield
        call_intrinsic(llvm, "aarch64.set.fpcr", void, [saved_mode.ir])
    else:
        yield
