"""The GPU training cases and their targets."""

from dataclasses import dataclass, replace

from benchmarks.cases import BOOK, DEFAULT, SMALL, TABLE, WIDE, Case
from benchmarks.harness.benchmark import Speedup


@dataclass(frozen=True)
class GpuCase:
    """One sample covers `epochs`. With `k`, the model is a TopK autoencoder at bfloat16, else a network at TF32."""

    case: Case
    epochs: int
    targets: tuple[Speedup, ...]
    model_count: int = 1
    k: int = 0
    on_gpu: bool = True

    @property
    def step_count(self) -> int:
        return self.epochs * self.case.batch_count

    @property
    def torch_device(self) -> str:
        return "cuda" if self.on_gpu else "cpu"

    def __str__(self) -> str:
        prefix = f"TopK({self.k}) autoencoder " if self.k else f"{self.model_count} copies of " * (self.model_count > 1)
        return f"{self.case.name}: {prefix}{self.case}, {self.epochs} epochs per sample"


HUGE = Case("huge", (1024, 4096, 4096, 1000), 4096, 65_536, "dense")
AUTOENCODER = Case("autoencoder", (768, 24_576, 768), 4096, 262_144, "dense")
AUTOENCODER_TARGETS = Speedup(2, "sparse"), Speedup(4, "dense")
GPU_CASES = [
    GpuCase(BOOK, 1, (Speedup(2),)),
    GpuCase(DEFAULT, 10, (Speedup(2),)),
    GpuCase(SMALL, 2, (Speedup(2),)),
    GpuCase(TABLE, 8, (Speedup(2),)),
    GpuCase(WIDE, 25, (Speedup(1.5),)),
    GpuCase(HUGE, 32, (Speedup(1),)),
    GpuCase(replace(TABLE, name="ensemble"), 4, (Speedup(2),), model_count=32),
    GpuCase(AUTOENCODER, 2, AUTOENCODER_TARGETS, k=32),
]

_TINY = Case("network", (6, 8, 3), 4, 6, "dense")
SMOKE_CASES = [
    GpuCase(_TINY, 1, (Speedup(2),), on_gpu=False),
    GpuCase(replace(_TINY, name="ensemble"), 1, (Speedup(2),), model_count=2, on_gpu=False),
    GpuCase(Case("autoencoder", (6, 12, 6), 4, 8, "dense"), 1, AUTOENCODER_TARGETS, k=2, on_gpu=False),
]
"""These check the suite's own code on a machine without a GPU."""
