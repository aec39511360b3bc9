"""Fuse tasks into few kernels, because launch overhead dominates the step of a small network.

Horizontal fusion runs independent tasks on different programs of one grid. Vertical fusion runs row-local tasks in
sequence on the same programs. So a narrow network needs two kernels: the forward and backward pass, then all updates.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

from deltaprop.backends.cuda.codegen.builder import ProgramTile, TileConfig, TritonBuilder
from deltaprop.backends.cuda.codegen.layout import DeviceLayout
from deltaprop.backends.cuda.codegen.source import TritonValue
from deltaprop.backends.ir.operations import Storage, resolve_max_size

_MAX_TASKS_PER_KERNEL = 24  # Kernel arguments are limited to 4 kB.


@dataclass(frozen=True)
class KernelTask:
    """A fusable part of a kernel, with a program for each block of `rows`."""

    emit: Callable[[ProgramTile], None]
    rows: int
    columns: int
    config: TileConfig
    reads: Sequence[Storage]
    writes: Sequence[Storage]
    splits_columns: bool = False  # There is a program for each tile of `columns` too.
    is_row_local: bool = False  # Of any batch matrix, a program accesses only its own rows.
    has_disjoint_writes: bool = False  # No other task writes the same elements of `writes`.


class KernelLaunch(NamedTuple):
    source: str
    grid_size: int  # For each model.
    num_warps: int
    arguments: tuple[int, ...]


def fuse_tasks(tasks: Sequence[KernelTask], layout: DeviceLayout, precision: str) -> list[KernelLaunch]:
    """Return the launches of one step, in order."""
    return [_build_kernel(group, TritonBuilder(layout, precision)) for group in _group_tasks(tasks)]


def _depends_on(task: KernelTask, earlier: KernelTask) -> bool:
    """Return whether there is a read-after-write, write-after-read or write-after-write hazard."""
    conflicts = [*earlier.reads, *(() if task.has_disjoint_writes else earlier.writes)]
    return not (set(task.reads).isdisjoint(earlier.writes) and set(task.writes).isdisjoint(conflicts))


def _group_tasks(tasks: Sequence[KernelTask]) -> Iterator[Sequence[KernelTask]]:
    """Schedule each task at the earliest dependency level. A level has a kernel for each warp count."""
    scheduled: list[tuple[KernelTask, int]] = []
    groups = defaultdict(list)
    for task in tasks:
        dependencies = [(other, level) for other, level in scheduled if _depends_on(task, other)]
        level = max((n + (not (task.is_row_local and other.is_row_local)) for other, n in dependencies), default=0)
        scheduled.append((task, level))
        groups[level, task.config.num_warps].append(task)
    for _, group in sorted(groups.items()):
        yield from batched(group, _MAX_TASKS_PER_KERNEL)


def _build_kernel(tasks: Sequence[KernelTask], builder: TritonBuilder) -> KernelLaunch:
    grid_size, row_local_tasks = 0, [task for task in tasks if task.is_row_local]
    for sequence in filter(None, [row_local_tasks, *([task] for task in tasks if not task.is_row_local)]):
        task = sequence[0]
        row_blocks = -(-resolve_max_size(task.rows, builder.layout.max_rows) // task.config.block_m)
        program_count = row_blocks * (-(-task.columns // task.config.block_n) if task.splits_columns else 1)
        pid, block_count = builder.tl.program_id(0) - builder.add_argument(grid_size), builder.add_argument(row_blocks)
        with builder.emit_if((builder.row_count > 0) & (pid >= 0) & (pid < builder.add_argument(program_count))):
            _emit_sequence(builder, sequence, pid % block_count, pid // block_count)
        grid_size += program_count
    return KernelLaunch(builder.source, grid_size, tasks[0].config.num_warps, tuple(builder.arguments.values()))


def _emit_sequence(builder: TritonBuilder, tasks: list[KernelTask], pid_m: TritonValue, pid_n: TritonValue) -> None:
    first_row = pid_m * tasks[0].config.block_m
    with builder.emit_if(first_row < builder.resolve_size(tasks[0].rows)):
        for index, task in enumerate(tasks):
            block_m, block_n = task.config[:2]
            if any(_depends_on(task, earlier) for earlier in tasks[:index]):
                builder.emit_barrier()
            is_single_tile = task.splits_columns or task.columns <= block_n
            column = pid_n * block_n + builder.arange_columns(block_n) if is_single_tile else None
            task.emit(ProgramTile(builder, task.config, pid_m, first_row + builder.arange_rows(block_m), column))
