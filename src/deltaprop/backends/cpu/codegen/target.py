"""The CPU that kernels are compiled for."""

import os
from functools import cache
from typing import NamedTuple

from llvmlite import binding


class CpuTarget(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has_feature(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_feature("avx512f") else 32 if self.has_feature("avx") else 16

    @property
    def register_count(self) -> int:
        return 32 if self.is_arm or self.has_feature("avx512f") else 16


_INSTRUCTION_SETS = {
    "avx2": ("haswell", "+avx,+avx2,+fma,+f16c,+bmi,+bmi2"),
    "sse": ("x86-64", "+sse2"),
}


@cache
def get_host_target() -> CpuTarget:
    """Return the host CPU. On x86, DELTAPROP_VECTORS=avx2 or sse restricts it to that instruction set."""
    triple = binding.get_process_triple()
    if instruction_set := os.environ.get("DELTAPROP_VECTORS"):
        if instruction_set not in _INSTRUCTION_SETS:
            raise ValueError(f"DELTAPROP_VECTORS must be {' or '.join(_INSTRUCTION_SETS)}, not {instruction_set!r}.")
        return CpuTarget(triple, *_INSTRUCTION_SETS[instruction_set])
    return CpuTarget(triple, binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten())
