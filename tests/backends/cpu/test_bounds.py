"""Kernels do not check bounds. These tests detect overruns with guard pages and canaries."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import deltaprop as dp
from deltaprop.backends import ops
from deltaprop.backends.cpu.program import CpuProgram
from deltaprop.backends.cpu.runtime.workspace import WorkspaceLayout
from deltaprop.backends.ir.operations import Store
from tests.backends.cpu.plans import force_new_plans
from tests.cases import EDGE_SIZES

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="Requires mprotect.")
CANARY_SIZE = 128  # Elements before each matrix of a workspace.


def allocate_before_guard_page(shape, dtype):
    """Allocate zeros that end at an inaccessible page, so that an overrun causes a segmentation fault."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    end = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + end), ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return pages[end - size : end].view(dtype).reshape(shape)


@pytest.fixture
def canaries(monkeypatch, forced_workers):
    """The NaN arrays between workspace matrices. Parameters, scratch memory and outputs end at guard pages."""
    canaries, get_region, allocate_array = [], WorkspaceLayout._get_region, WorkspaceLayout.allocate_array
    run_program = CpuProgram.run

    def get_region_after_canary(self, storage):
        self._end += CANARY_SIZE * (not storage.array and storage not in self._regions)
        return get_region(self, storage)

    def allocate_with_canaries(self):
        flat = allocate_array(self)
        for region in self._regions.values():
            canaries.append(flat[region.offset - CANARY_SIZE : region.offset])
            canaries[-1][:] = np.nan
        return flat

    def run_with_guarded_outputs(self, arrays, steps, n_jobs):
        names = [operation.array for operation in self._plans._operations if isinstance(operation, Store)]
        outputs = {name: allocate_before_guard_page(arrays[name].shape, arrays[name].dtype) for name in names}
        for name, output in outputs.items():
            output[...] = arrays[name]
        run_program(self, {**arrays, **outputs}, steps, n_jobs)
        for name, output in outputs.items():
            arrays[name][...] = output

    force_new_plans(monkeypatch)
    monkeypatch.setattr(WorkspaceLayout, "_get_region", get_region_after_canary)
    monkeypatch.setattr(WorkspaceLayout, "allocate_array", allocate_with_canaries)
    monkeypatch.setattr(ops, "_slice_aligned", lambda buffer, size: allocate_before_guard_page(size, buffer.dtype))
    monkeypatch.setattr(CpuProgram, "run", run_with_guarded_outputs)
    return canaries


def create_guarded_input(rows, width, dtype, layout):
    values = np.random.default_rng(0).integers(0, 4, (rows, width)) * np.random.default_rng(1).random((rows, width))
    x = {
        "rows": lambda: allocate_before_guard_page((rows, width), dtype),
        "columns": lambda: allocate_before_guard_page((width, rows), dtype).T,
        "reversed": lambda: allocate_before_guard_page((rows, 2 * width), dtype)[::-1, ::-2],
    }[layout]()
    x[...] = values
    return x


INPUT_STRATEGIES = {
    "rows": st.integers(1, 150),
    "batch_size": st.integers(1, 140),
    "layout": st.sampled_from(["rows", "columns", "reversed"]),
    "n_jobs": st.integers(1, 3),
}


@pytest.mark.parametrize(("dtype", "source"), [("float32", "uint8"), ("float32", "float32"), ("float64", "float16")])
@settings(max_examples=15)
@given(sizes=st.lists(EDGE_SIZES, min_size=2, max_size=4), is_sparse=st.booleans(), **INPUT_STRATEGIES)
def test_network_stays_within_its_buffers(canaries, dtype, source, sizes, is_sparse, rows, batch_size, layout, n_jobs):
    x, y = create_guarded_input(rows, sizes[0], source, layout), create_guarded_input(rows, sizes[-1], dtype, layout)
    x = sparse.csr_array(x.astype(dtype)) if is_sparse else x
    compiled_net, reference_net = (
        dp.Network(sizes, "tanh", "identity", dtype=dtype, seed=0, n_jobs=n_jobs) for _ in range(2)
    )
    reference_net.device = "numpy"
    for net in compiled_net, reference_net:
        net.fit(x, y, optimizer=dp.SGD(0.01), batch_size=batch_size, epochs=1, dropout=0.1, clip_norm=1)
    np.testing.assert_allclose(compiled_net.predict(x), reference_net.predict(x), atol=1e-3)
    np.testing.assert_allclose(compiled_net.jacobian(x), reference_net.jacobian(x), atol=1e-3)
    assert np.isnan(np.concatenate(canaries)).all()


@pytest.mark.parametrize("sparsity", [dp.KL(), dp.L1(0.1), dp.TopK(2), dp.BatchTopK(2), dp.JumpReLU()], ids=str)
@settings(max_examples=8)
@given(width=EDGE_SIZES, latents=EDGE_SIZES | st.just(200), **INPUT_STRATEGIES)
def test_autoencoder_stays_within_its_buffers(canaries, sparsity, width, latents, rows, batch_size, layout, n_jobs):
    x, options = (
        create_guarded_input(rows, width, "float32", layout),
        {"max_iter": 2, "dead_after": 1, "n_jobs": n_jobs},
    )
    model = dp.SparseAutoencoder(latents + 1, sparsity, batch_size=batch_size, random_state=0, **options).fit(x)
    errors = model.inverse_transform(model.transform(x)) - x
    assert model.evaluate(x).mse == pytest.approx(np.square(errors).mean(), rel=1e-3, abs=1e-9)
    assert np.isnan(np.concatenate(canaries)).all()


@settings(max_examples=5)
@given(
    width=EDGE_SIZES, rows=st.integers(20, 150), layout=INPUT_STRATEGIES["layout"], n_jobs=INPUT_STRATEGIES["n_jobs"]
)
def test_tabular_model_stays_within_its_buffers(canaries, width, rows, layout, n_jobs):
    x, y = create_guarded_input(rows, width, "float64", layout), np.random.default_rng(2).normal(size=rows)
    model = dp.TabularRegressor(preset="fast", random_state=0, n_jobs=n_jobs).fit(x, y)
    np.testing.assert_allclose(model.predict(x), model.set_params(device="numpy").predict(x), atol=1e-3)
    assert np.isnan(np.concatenate(canaries)).all()
