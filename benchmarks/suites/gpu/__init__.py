"""Step time on one GPU, beside PyTorch and JAX at the same precision. `--only smoke` runs tiny cases without a GPU."""

import os
from argparse import Namespace
from typing import Any

from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation
from benchmarks.harness.runner import SuiteSkippedError, run_benchmarks
from benchmarks.harness.worker import Worker
from benchmarks.suites.gpu.cases import GPU_CASES, SMOKE_CASES, GpuCase

NETWORK_TRAINERS = {
    DELTAPROP: "with_deltaprop:GpuNetworkTrainer",
    "torch eager": "with_torch:EagerGpuTrainer",
    "torch graph": "with_torch:GraphTrainer",
    "torch.compile": "with_torch:CompiledGraphTrainer",
    "jax": "with_jax:JaxNetworkTrainer",
}
AUTOENCODER_TRAINERS = {
    DELTAPROP: "with_deltaprop:GpuAutoencoderTrainer",
    "torch sparse": "with_torch_autoencoder:SparseTrainer",
    "torch dense": "with_torch_autoencoder:DenseTrainer",
}


class GpuProbe:
    """Runs in a worker, so that the main process holds no GPU memory."""

    def get_device_name(self) -> str | None:
        import torch

        return torch.cuda.get_device_name() if torch.cuda.is_available() else None


def _define_benchmark(config: GpuCase) -> Benchmark:
    builder, keywords = "benchmarks.trainers.base:build_workload", {"config": config, "step_count": config.step_count}
    subject, *peers = (
        Implementation(name, builder, {"trainer": f"{__name__}.{trainer}", **keywords})
        for name, trainer in (AUTOENCODER_TRAINERS if config.k else NETWORK_TRAINERS).items()
    )
    return Benchmark(str(config), subject, tuple(peers), config.targets, config.case, round_count=3)


def run_suite(options: Namespace) -> dict[str, Any]:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # All workers use the same GPU.
    if options.only == ["smoke"]:
        device_name, cases = "none, so the times are meaningless", {"smoke": list(map(_define_benchmark, SMOKE_CASES))}
    else:
        with Worker(GpuProbe) as probe:
            device_name = probe.call_method("get_device_name")
        if not device_name:
            raise SuiteSkippedError("PyTorch finds no CUDA device.")
        cases = {config.case.name: [_define_benchmark(config)] for config in GPU_CASES}
    print(f"GPU: {device_name}")
    return {"gpu": device_name, "cases": run_benchmarks(cases, options, concurrent_build=True)}
