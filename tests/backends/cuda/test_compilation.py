"""Compile for sm_90 without a GPU, through the same calls as a launch."""

from functools import partial
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.backends.ir import operations
from deltaprop.backends.ops import Region
from deltaprop.layers import steps, updates
from tests.cases import apply_all_primitives

triton, _ = map(pytest.importorskip, ("triton", "torch"))

from deltaprop.backends.cuda.kernels import lowering  # noqa: E402
from deltaprop.backends.cuda.runtime.executor import GraphExecutor  # noqa: E402
from deltaprop.backends.cuda.runtime.gpu import GpuContext  # noqa: E402
from deltaprop.backends.cuda.runtime.interpreter import InterpreterContext  # noqa: E402
from deltaprop.backends.cuda.runtime.program import CudaProgram  # noqa: E402

MAX_SHARED_MEMORY_BYTES = 99 * 1024  # The lowest limit for a thread block on compute capability 8.0 and later.


class CompileOnlyContext(InterpreterContext):
    """A launch compiles the kernel and does not run it."""

    kernel_globals = GpuContext.kernel_globals

    def jit_kernel(self, function):
        kernel, compiled = GpuContext.jit_kernel(self, function), self.compiled

        class Launcher:
            def __getitem__(self, grid):
                return lambda *arguments, **options: compiled.append(kernel.warmup(*arguments, grid=grid, **options))

        return Launcher()


@pytest.fixture
def compile_for_hopper(monkeypatch):
    """Return the program and the PTX of each of its kernels."""
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    driver = SimpleNamespace(get_current_device=lambda: 0, get_current_stream=int, get_current_target=lambda: target)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)

    def compile_algorithm(record_step, dtype, precision, rows, input_dtypes):
        context = CompileOnlyContext()
        context.compiled, program = [], CudaProgram(context, precision, record_step, np.dtype(dtype), rows)
        layout, launches, _ = program.get_specialization(input_dtypes)
        GraphExecutor(context, layout, launches, 1)
        assert len(context.compiled) == len(launches)
        assert all(
            kernel.asm["cubin"] and kernel.metadata.shared <= MAX_SHARED_MEMORY_BYTES for kernel in context.compiled
        )
        return program, [kernel.asm["ptx"] for kernel in context.compiled]

    return compile_algorithm


def add_to_total(xp, new, total):
    return total + new


def accumulate_result(ops, dtype, operation, name, rows, columns):
    total = ops.bind_matrix(name, Region.create_padded(0, rows, columns, np.dtype(dtype)))
    operation(add_to_total, total, out=[total])


def record_other_operations(dtype, ops):
    thresholds, bin_weights, w = (ops.bind_matrix(n, Region.create_padded(0, *s, np.dtype(dtype))) for n, s in [
        ("thresholds", (1, 1100)), ("bin_weights", (4, 3)), ("w", (1100, 9)),
    ])  # fmt: skip
    x, wide = ops.gather("x", 9, ("shift", "factor")), ops.gather("wide", 1100)
    sums = ops.map(
        lambda xp, x, *more: sum(apply_all_primitives(xp, x)) + sum(more),
        x,
        ops.random_uniform(9, 0),
        ops.load_coefficient(0),
    )
    ops.store(
        "repeated",
        *ops.map(add_to_total, ops.repeat_rows(ops.piecewise_linear(*sums, bin_weights), 9), ops.tile_identity(9)),
    )
    accumulate_result(
        ops,
        dtype,
        lambda f, total, out: ops.map(f, ops.piecewise_linear_backward(x, x, 4, 3), total, out=out),
        "ramps",
        4,
        3,
    )
    indices, row_sums = ops.sum_duplicate_rows(ops.concatenate_columns((x, 3, 4)), x)
    ops.put_rows(w, indices, *ops.map(add_to_total, row_sums, ops.take_rows(w, indices)))
    top_k = ops.top_k(wide, thresholds, 5)
    operands = ops.column_indices(1100), ops.batch_top_k_threshold(top_k, 2), ops.squared_norm([w])
    (sddmm,) = ops.matmul(x, w.T, lambda xp, *values: sum(values), top_k, *operands)
    ops.store("sddmm", sddmm)
    ops.store("decoded", *ops.matmul(ops.gather_sparse("s", 1100, 64), w, lambda xp, p: p))
    accumulate_result(ops, dtype, partial(ops.column_sums, sddmm), "sums", 1, 1100)
    accumulate_result(ops, dtype, partial(ops.matmul, sddmm.T, x), "outer", 1100, 9)


@pytest.mark.parametrize(
    ("dtype", "input_dtypes"), [("float32", ("bfloat16", "bool")), ("float64", ("float16", "uint64"))]
)
def test_every_operation_except_dense_matmul_compiles_without_approximate_division(
    compile_for_hopper, dtype, input_dtypes
):
    program, kernels = compile_for_hopper(partial(record_other_operations, dtype), dtype, "float32", 40, input_dtypes)
    calls = {operation.kernel for operation in program._operations if isinstance(operation, operations.BuiltinCall)}
    assert calls == set(get_args(operations.BuiltinName.__value__))
    assert not any("div.full" in ptx or "sqrt.approx" in ptx.replace("rsqrt", "") for ptx in kernels)


@pytest.mark.parametrize(
    ("dtype", "precision", "instructions"),
    [
        ("float32", "float32", ["fma.rn.f32"]),
        ("float32", "tf32", ["wgmma.mma_async", "mma.sync", ".tf32"]),
        ("float32", "bfloat16", ["wgmma.mma_async", "mma.sync", ".bf16"]),
        ("float64", "tf32", [".f64"]),
    ],
)
def test_dense_matmul_compiles_to_the_instructions_of_its_precision(
    compile_for_hopper, monkeypatch, dtype, precision, instructions
):
    def record_step(ops):
        x = ops.gather("x", 128)
        (hidden,) = ops.matmul(
            x, ops.bind_matrix("w", Region.create_padded(0, 128, 128, np.dtype(dtype))).T, lambda xp, p: p
        )
        accumulate_result(ops, dtype, partial(ops.matmul, x.T, hidden), "total", 128, 128)

    monkeypatch.setattr(lowering, "_MIN_MATMUL_GRID_SIZE", 1)
    ptx = "".join(compile_for_hopper(record_step, dtype, precision, 32, ("float32",))[1])
    assert all(instruction in ptx for instruction in [*instructions, "cp.async"])
    assert dtype == "float64" or ("mma" in ptx) == (precision != "float32")


@pytest.mark.parametrize("precision", ["tf32", "bfloat16"])
def test_large_gradient_matmul_uses_wgmma_with_asynchronous_copies(compile_for_hopper, precision):
    def record_step(ops):
        x = ops.gather("x", 2048)
        accumulate_result(ops, "float32", partial(ops.matmul, x.T, x), "total", 2048, 2048)

    *_, ptx = compile_for_hopper(record_step, "float32", precision, 512, ("float32",))[1]
    assert "wgmma.mma_async" in ptx
    assert "cp.async.cg" in ptx


def create_training_step(sizes, rows, optimizer, dropout):
    net = dp.Network(sizes).architecture
    options = steps.InputSpec(has_class_indices=True), steps.StepConfig(dropout), updates.UpdateConfig(optimizer), False
    return lambda ops: steps.train_step(ops, net, *options), net.dtype, rows


def test_narrow_network_step_is_two_kernels_independent_of_sizes_and_constants(compile_for_hopper):
    def generate_sources(*options):
        program = CudaProgram(None, "tf32", *create_training_step(*options))
        return [launch.source for launch in program.get_specialization(("float32", "int64")).launches]

    sources = generate_sources([54, 128, 128, 7], 256, dp.Adam(), 0.1)
    assert sources == generate_sources([40, 100, 65, 16], 77, dp.Adam(1, 0.5, 0.6, 1), 0.4)
    assert len(sources) == 2
    record_step, dtype, rows = create_training_step([20, 30, 4], 32, dp.Adam(), 0.1)
    compile_for_hopper(record_step, dtype, "tf32", rows, ("float32", "int64"))
