"""The encoder's matmul alone, by each library, into a preallocated output."""

from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload
from benchmarks.sgemm import MATMUL_BUILDERS


def build_step(dataset: Dataset, sparsity: str, k: int, dead_fraction: float) -> Workload:
    x, w = dataset.x[: dataset.case.batch_size], dataset.weights[0].T.copy()
    variants = [Variant(build_matmul(x, w), name) for name, build_matmul in MATMUL_BUILDERS.items()]
    return Workload(variants)
