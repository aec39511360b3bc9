"""The time of each CPU kernel in a training step, beside its bounds from arithmetic and from memory traffic."""

import argparse
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cache, partial
from time import perf_counter
from timeit import repeat
from unittest.mock import patch

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.cases import FIXED_CASES, Case, sample_cases
from benchmarks.datasets import make_dataset
from benchmarks.harness.report import print_table
from benchmarks.sgemm import MATMUL_BUILDERS
from benchmarks.suites.layers.cases import TARGETS, LayeredCase, create_dataset, sample_layered_cases
from benchmarks.suites.layers.with_deltaprop import LayeredTrainer
from benchmarks.trainers.with_deltaprop import DeltapropTrainer
from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, KernelInvocation
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder
from deltaprop.backends.cpu.codegen.compiler import load_kernel
from deltaprop.backends.cpu.codegen.values import I64, Int, call_intrinsic
from deltaprop.backends.cpu.runtime.lowering import CpuLowering, LoweredCall
from deltaprop.backends.ir.operations import Map, Operation, resolve_max_size
from deltaprop.formulas.tracing import LEAVES

_EPOCH_COUNT, _MAX_EPOCH_FLOPS, _STEP_COUNT = 3, 4 * 10**9, 200
_SGEMM_SIZE, _SAMPLED_CASE_COUNT, _ITEMSIZE = 512, 64, 4


def emit_timed_call(builder: FunctionBuilder, call: KernelInvocation) -> None:
    """Add a kernel's cycles to a counter. Arguments: the counter's address, the kernel, then its arguments."""
    (counter, kernel), llvm = builder.load_words(call.arguments, 2), builder.llvm
    start = Int(llvm, call_intrinsic(llvm, "readcyclecounter", I64, []))
    builder.call(kernel, call.arguments + 2 * WORD_BYTES, *call[1:])
    cycles = Int(llvm, call_intrinsic(llvm, "readcyclecounter", I64, [])) - start
    llvm.atomic_rmw("add", builder.get_pointer(I64, counter), cycles.ir, "monotonic")


@dataclass
class KernelGroup:
    """The operations that have one description."""

    cycles: np.ndarray = field(default_factory=lambda: np.zeros(16, np.int64))  # Padded against false sharing.
    work: dict[int, np.ndarray] = field(default_factory=dict)  # The FLOPs and bytes of a step, by plan.


def describe_operation(operation: Operation, batch_size: int) -> tuple[str, int]:
    """Return a label, and the FLOPs of a dense matmul."""
    rows, columns = resolve_max_size(operation.rows, batch_size), operation.columns
    if not isinstance(operation, Map):
        return f"{getattr(operation, 'kernel', type(operation).__name__.lower())} {rows}x{columns}", 0
    names = Counter(name for name, _ in operation.trace.nodes if name not in LEAVES)
    functions = " ".join(sorted(names.keys() - {"add", "subtract", "multiply", "where"}))
    formula = f"{names.total()} ops, {len(operation.results)} out {functions}"
    if not operation.matmul_operands:
        return f"map {rows}x{columns}: {formula}", 0
    a, b = operation.matmul_operands
    k_size = resolve_max_size(a.shape[1], batch_size) // (2 if operation.k_half else 1)
    transposes = "".join("NT"[matrix.transposed] for matrix in (a, b))
    return f"matmul {transposes} {rows}x{k_size}x{columns}: {formula}", 2 * rows * k_size * columns


def count_bytes(operation: Operation, batch_size: int) -> int:
    """Return the size of the operands and results, as if each were accessed once. Tables count only as batches."""
    row_limit = np.inf if isinstance(operation, Map) else resolve_max_size(operation.rows, batch_size)
    storages = [*operation.reads, *operation.results]
    return _ITEMSIZE * sum(
        min(resolve_max_size(storage.rows, batch_size), row_limit) * storage.columns
        for storage in storages
        if storage.source in ("result", "array")
    )


@cache
def measure_flop_rate(thread_count: int) -> float:
    multiply = MATMUL_BUILDERS["numpy"](*np.ones((2, _SGEMM_SIZE, _SGEMM_SIZE), np.float32))
    with threadpool_limits(thread_count):
        return 2 * _SGEMM_SIZE**3 / min(repeat(multiply, number=1, repeat=10))


def measure_bandwidth(byte_count: int) -> float:
    """Return the bytes read and written in a second by one thread that copies within `byte_count` bytes."""
    source, target = np.ones((2, max(byte_count // 2, 1 << 16)), np.uint8)
    return 2 * source.nbytes / min(repeat(partial(np.copyto, target, source), number=1, repeat=20))


def profile_case(case: Case | LayeredCase, thread_count: int) -> None:
    groups: dict[str, KernelGroup] = {}
    lower_operation = CpuLowering.lower_operation

    def lower_timed_operation(lowering: CpuLowering, operation: Operation, split: int) -> LoweredCall:
        label, flop_count = describe_operation(operation, case.batch_size)
        group = groups.setdefault(label, KernelGroup())
        work = group.work.setdefault(id(lowering), np.zeros(2))
        work += flop_count, count_bytes(operation, case.batch_size)
        kernel, arguments = lower_operation(lowering, operation, split)
        return load_kernel(emit_timed_call, _ITEMSIZE), [group.cycles.ctypes.data, kernel, *arguments]

    if isinstance(case, Case):
        step_count = min(max(_MAX_EPOCH_FLOPS * case.batch_count // case.flop_count, 4), case.batch_count)
        case = replace(case, row_count=step_count * case.batch_size)
    trainer = DeltapropTrainer(make_dataset(case)) if isinstance(case, Case) else LayeredTrainer(create_dataset(case))
    trainer.net.n_jobs = thread_count
    with patch.object(CpuLowering, "lower_operation", lower_timed_operation):
        trainer.run_training()
        for group in groups.values():
            group.cycles[:] = 0
        start = perf_counter()
        for _ in range(_EPOCH_COUNT):
            trainer.run_training()
    step_seconds = (perf_counter() - start) / (_EPOCH_COUNT * case.row_count / case.batch_size)
    print(f"{case}: {1e6 * step_seconds:.0f} µs a step, divided among the kernels in proportion to their cycles")
    print_profile(groups, step_seconds, thread_count)


def print_profile(groups: dict[str, KernelGroup], step_seconds: float, thread_count: int) -> None:
    work = {label: np.max(list(group.work.values()), axis=0) for label, group in groups.items()}
    bandwidth = measure_bandwidth(int(sum(byte_count for _, byte_count in work.values())) // 2)
    rates, rows = np.array([measure_flop_rate(thread_count), thread_count * bandwidth]), []
    total_cycles = sum(group.cycles[0] for group in groups.values())
    for label, group in sorted(groups.items(), key=lambda item: -item[1].cycles[0]):
        times = step_seconds * group.cycles[0] / total_cycles, *(work[label] / rates)
        names = "µs", f"at {1e-9 * rates[0]:.0f} GFLOP/s", f"at {1e-9 * rates[1]:.0f} GB/s"
        rows.append({"kernel": label} | {name: f"{1e6 * time:.1f}" for name, time in zip(names, times, strict=True)})
    print_table(rows)


def parse_case(text: str) -> Case | LayeredCase:
    cases = {case.name: case for case in (*FIXED_CASES, *TARGETS)}
    cases |= {f"random_{case.name}": case for case in sample_cases(_SAMPLED_CASE_COUNT, seed=0)}
    cases |= {f"layered_{case.name}": case for case in sample_layered_cases(_SAMPLED_CASE_COUNT, seed=0)}
    if text in cases:
        return cases[text]
    sizes, activation, batch_size = text.split(",")
    shape = tuple(map(int, sizes.split("-")))
    return Case(text, shape, int(batch_size), _STEP_COUNT * int(batch_size), "dense", activation)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.kernel_profile", description=__doc__)
    case_help = "a name such as small, siren, random_3 or layered_3, or SIZES,ACTIVATION,BATCH as in 12-100-2,relu,200"
    parser.add_argument("cases", nargs="+", type=parse_case, help=case_help)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    for case in options.cases:
        profile_case(case, options.threads)
