"""The time per GFLOP of a large float32 matmul, which approximates this machine's peak dense throughput."""

from collections.abc import Callable
from functools import partial

import numpy as np
from threadpoolctl import threadpool_info

from benchmarks.harness.workload import Variant, Workload

SIZES = 1024, 2048


def _build_numpy_matmul(a: np.ndarray, b: np.ndarray) -> Callable[[], object]:
    return partial(np.matmul, a, b, out=np.empty((len(a), b.shape[1]), a.dtype))


def _build_torch_matmul(a: np.ndarray, b: np.ndarray) -> Callable[[], object]:
    import torch

    return partial(torch.mm, torch.tensor(a), torch.tensor(b), out=torch.empty(len(a), b.shape[1]))


def _build_jax_matmul(a: np.ndarray, b: np.ndarray) -> Callable[[], object]:
    import jax

    # The donated argument receives the result, like `out` in the other libraries, which avoids page faults.
    multiply = jax.jit(lambda a, b, out: a @ b, donate_argnums=2, keep_unused=True)
    a, b, out = jax.device_put((a, b, np.zeros((len(a), b.shape[1]), a.dtype)), jax.devices("cpu")[0], may_alias=False)

    def run_matmul() -> None:
        nonlocal out
        out = multiply(a, b, out).block_until_ready()

    return run_matmul


MATMUL_BUILDERS = {"numpy": _build_numpy_matmul, "torch": _build_torch_matmul, "jax": _build_jax_matmul}


def build_workload(library: str) -> Workload:
    """Time square matmuls. For NumPy, the label names the kernels that its BLAS selected."""
    rng, pools = np.random.default_rng(0), threadpool_info() if library == "numpy" else []
    kernels = "".join(f" {pool['internal_api']} {pool['architecture']}" for pool in pools if "architecture" in pool)

    def create_variant(size: int) -> Variant:
        multiply = MATMUL_BUILDERS[library](*rng.standard_normal((2, size, size), np.float32))
        return Variant(lambda: (multiply(), 2e-9 * size**3), f"{size=}{kernels}")

    return Workload(list(map(create_variant, SIZES)), None, lambda seconds, result: {"time": seconds / result[1]}, 0)
