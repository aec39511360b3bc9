import gc
import tracemalloc

import numpy as np
import pytest

from deltaprop.backends.cpu.program import CpuProgram
from deltaprop.backends.cpu.runtime import plan
from deltaprop.backends.ops import Steps

ROWS, COLUMNS = 512, 1024
BATCH_BYTES = ROWS * COLUMNS * 4
INPUT_DTYPES = "uint8", "float16", "float32", "float64"  # Each requires its own plan.


def create_copy_program():
    return CpuProgram(lambda ops: ops.store("out", ops.gather("x", COLUMNS)), np.dtype("float32"), ROWS)


def run_copy(program, input_dtype):
    x, out = np.ones((ROWS, COLUMNS), input_dtype), np.zeros((ROWS, COLUMNS), "float32")
    program.run({"x": x, "out": out}, Steps(np.array([0, ROWS])), 1)
    assert (out == 1).all()


def measure_retained_bytes(program):
    """Run `program` on every input dtype, and return the memory still allocated afterwards."""
    for input_dtype in INPUT_DTYPES:  # Compile the kernels before measuring.
        run_copy(create_copy_program(), input_dtype)
    tracemalloc.start()
    try:
        for input_dtype in INPUT_DTYPES:
            run_copy(program, input_dtype)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("max_batches", "expected_plan_count"), [(100, 4), (2.5, 2), (0.1, 1)])
def test_nbytes_equals_retained_memory_and_respects_the_limit(monkeypatch, max_batches, expected_plan_count):
    monkeypatch.setattr(plan, "_MAX_POOL_BYTES", max_batches * BATCH_BYTES)
    program = create_copy_program()
    retained_bytes = measure_retained_bytes(program)
    assert program.nbytes == pytest.approx(retained_bytes, rel=0.03)
    assert retained_bytes // BATCH_BYTES == expected_plan_count
