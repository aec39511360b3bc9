from collections import Counter

import pytest

from deltaprop.backends import get_device


@pytest.fixture
def cuda(cuda, monkeypatch):
    """The interpreter runs each grid in reverse order here, which exposes a missing dependency between tasks."""
    if cuda == "interpreter":
        from triton.runtime.interpreter import interpreter_builder as builder

        set_index = builder.set_grid_idx
        monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: set_index(builder.grid_dim[0] - 1 - x, y, z))
    return cuda


@pytest.fixture
def context(cuda):
    return get_device(cuda).context


@pytest.fixture
def to_cuda_tensor(context):
    """Move a tensor to the GPU. In the interpreter, return a host tensor whose `is_cuda` is true."""
    import torch

    class FakeCudaTensor(torch.Tensor):
        is_cuda = True

    return lambda tensor: tensor.cuda() if context.device.type == "cuda" else tensor.as_subclass(FakeCudaTensor)


@pytest.fixture
def transferred_bytes(cuda, monkeypatch):
    """The bytes copied "to_device" and "to_host". Host memory is the memory that a tensor has in common with NumPy."""
    import torch

    counts, copy = Counter(), torch.Tensor.copy_

    def count_copy(destination, source, **options):
        to_host, from_host = (x.is_cpu and not x.untyped_storage().resizable() for x in (destination, source))
        if to_host != from_host:
            counts["to_host" if to_host else "to_device"] += source.nbytes
        return copy(destination, source, **options)

    monkeypatch.setattr(torch.Tensor, "copy_", count_copy)
    return counts


@pytest.fixture
def model_counts(cuda, monkeypatch):
    """The number of models in each batch that has run."""
    from deltaprop.backends.cuda.runtime.program import CudaProgram

    counts, run_models = [], CudaProgram._run_models

    def record_count(program, specialization, calls):
        counts.append(len(calls))
        return run_models(program, specialization, calls)

    monkeypatch.setattr(CudaProgram, "_run_models", record_count)
    return counts


@pytest.fixture
def set_model_count(cuda, monkeypatch):
    """Make each batch wait for `count` threads, so that no test depends on their timing."""
    from deltaprop.backends.cuda.runtime import batching

    def set_count(count):
        constant = property(lambda _: count, lambda *_: None)
        monkeypatch.setattr(batching, "_BATCH_TIMEOUT_SECONDS", 60)
        monkeypatch.setattr(batching.CallBatcher, "_expected_count", constant, raising=False)

    return set_count
