"""Partition each operation over threads, and assign it to the earliest phase that its dependencies allow.

A cache-line transfer between cores can cost as much as 100 vector FMAs, so each heuristic here minimises transfers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from deltaprop.backends.cpu.codegen.abi import BY_COLUMNS, BY_ROWS, FIRST_K_HALF, SECOND_K_HALF
from deltaprop.backends.ir.operations import BATCH, BuiltinCall, Gather, Map, Operation, Storage, resolve_max_size
from deltaprop.formulas.tracing import trace

_ALL_THREADS, _ONE_THREAD = -1, -2
_FMAS_PER_MAPPED_VECTOR = 8
_MIN_SPLIT_K_ROWS, _MIN_SPLIT_K_WEIGHTS = 64, 16384  # Below these, the final addition costs more than split-K saves.

COPY, ADD = trace(lambda xp, x: x, 1), trace(lambda xp, x, y: x + y, 2)


class _StorageAccess(NamedTuple):
    storage: Storage
    # How the threads' accesses are partitioned, or _ALL_THREADS or _ONE_THREAD if they are not. For a table, it is
    # the batch of indices: with the same distinct indices, a thread writes only rows that no other thread reads.
    split: int | Storage
    is_write: bool = False


def estimate_step_fmas(operations: Sequence[Operation], max_rows: int, lanes: int) -> int:
    """Estimate the cost of one step, in vector FMAs."""
    fma_count = 0
    for operation in operations:
        rows, a_size = resolve_max_size(operation.rows, max_rows), 0
        if isinstance(operation, Map) and operation.matmul_operands:
            a = operation.matmul_operands[0]
            a_size = (
                resolve_max_size(a.pattern.max_nonzeros, max_rows)
                if a.pattern
                else rows * resolve_max_size(a.shape[1], max_rows)
            )
        fma_count += -(-operation.columns // lanes) * (a_size + rows * _FMAS_PER_MAPPED_VECTOR)
    return fma_count


def schedule_phases(
    operations: Sequence[Operation], thread_count: int, max_rows: int, lanes: int
) -> list[list[tuple[Operation, int]]]:
    """Return the (operation, split) pairs of each phase. There is a barrier between consecutive phases."""
    operations = [part for operation in operations for part in _decompose_matmul(operation, max_rows)]
    if thread_count == 1:
        return [[(operation, BY_ROWS) for operation in operations]]
    split_k_inputs = {
        operation.matmul_operands[0].storage
        for operation in operations
        if isinstance(operation, Map) and operation.k_half and not operation.matmul_operands[0].transposed
    }
    phases: list[list[tuple[Operation, int]]] = []
    scheduled_accesses: list[tuple[_StorageAccess, int]] = []
    for operation in operations:
        feeds_split_k = isinstance(operation, Gather) and operation.results[0] in split_k_inputs
        split = BY_COLUMNS if feeds_split_k else _choose_split(operation, thread_count, max_rows, lanes)
        accesses = list(_iterate_accesses(operation, split, thread_count))
        min_phases = (
            previous_phase + (previous.split != access.split)
            for previous, previous_phase in scheduled_accesses
            for access in accesses
            if previous.storage is access.storage and (previous.is_write or access.is_write)
        )
        phase = max(min_phases, default=0)
        scheduled_accesses += [(access, phase) for access in accesses]
        phases += [[] for _ in range(len(phases), phase + 1)]
        phases[phase].append((operation, split))
    return phases


def _decompose_matmul(operation: Operation, max_rows: int) -> Sequence[Operation]:
    """Unfuse a dense matmul's epilogue, which sees only tiles, if it has a row reduction or the matmul is split-K."""
    if not isinstance(operation, Map) or not operation.matmul_operands or operation.matmul_operands[0].pattern:
        return [operation]
    k_halves = (FIRST_K_HALF, SECOND_K_HALF) if _should_split_k(operation, max_rows) else (0,)
    if k_halves == (0,) and not operation.trace.has_row_reduction:
        return [operation]
    sums = tuple(Storage(operation.rows, operation.columns) for _ in k_halves)
    parts = [
        replace(operation, operands=(), results=(result,), trace=COPY, k_half=k_half)
        for result, k_half in zip(sums, k_halves, strict=True)
    ]
    if len(sums) == 2:
        parts.append(Map(operation.rows, operation.columns, sums, sums[:1], ADD))
    return [*parts, replace(operation, operands=(sums[0], *operation.operands), matmul_operands=())]


def _should_split_k(matmul: Map, max_rows: int) -> bool:
    """Decide whether to accumulate each half of K separately, on the threads that cache that half of the operands.

    Split-K changes the rounding, so the decision depends only on shapes, never on the thread count.
    """
    a, b = matmul.matmul_operands
    rows, k_size, columns = matmul.rows, a.shape[1], matmul.columns
    if k_size == BATCH:  # A small weight gradient from a large batch.
        return max_rows >= _MIN_SPLIT_K_ROWS and max_rows * (rows / 2 + columns) > 1.5 * rows * columns
    return k_size >= 4 * max_rows and k_size * columns >= _MIN_SPLIT_K_WEIGHTS and not b.transposed  # A small batch.


def _choose_split(operation: Operation, thread_count: int, max_rows: int, lanes: int) -> int:
    """By rows, every thread reads all of B; by columns, all of A. Choose the split that replicates the smaller one.

    Weight updates are always split by rows: by columns, hardware prefetching causes false sharing.
    """
    if not isinstance(operation, Map) or operation.spans:
        return BY_ROWS
    is_wide = operation.rows == BATCH and operation.columns >= max(2 * max_rows, 4 * lanes * thread_count)
    return operation.k_half or (BY_COLUMNS if is_wide and not operation.trace.has_row_reduction else BY_ROWS)


def _iterate_accesses(operation: Operation, split: int, thread_count: int) -> Iterator[_StorageAccess]:
    if isinstance(operation, BuiltinCall) and operation.kernel in ("take_rows", "put_rows"):
        table, indices = operation.operands[:2]
        yield _StorageAccess(table, indices, is_write=table in operation.results)
        batches = [*operation.operands[1:], *(result for result in operation.results if result is not table)]
        yield from (_StorageAccess(batch, split, is_write=batch in operation.results) for batch in batches)
        return
    for operand in filter(None, [*operation.used_operands, operation.spans]):
        is_broadcast = operand.rows != operation.rows if split == BY_ROWS else operand.columns != operation.columns
        yield _StorageAccess(operand, _ALL_THREADS if is_broadcast or operation.reads_all_rows else split)
    for result in operation.results:
        yield _StorageAccess(result, split if result.rows == operation.rows else _ONE_THREAD, is_write=True)
    if isinstance(operation, Map) and operation.matmul_operands:
        (a, b), a_split, b_split = operation.matmul_operands, _ALL_THREADS, _ALL_THREADS
        if not operation.k_half:
            a_split = split if split == BY_ROWS and not a.transposed else _ALL_THREADS
            b_split = split if split == BY_COLUMNS and not b.transposed else _ALL_THREADS
        elif thread_count == 2 and a.shape[1] == BATCH:  # With two threads, the halves of K are their partitions.
            a_split = b_split = BY_ROWS
        elif thread_count == 2 and not a.transposed:
            a_split = BY_COLUMNS
        yield from (_StorageAccess(storage, a_split) for storage in a.storages)
        yield from (_StorageAccess(storage, b_split) for storage in b.storages)
