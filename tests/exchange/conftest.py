import json
import warnings

import numpy as np
import pytest
import safetensors.numpy

import deltaprop as dp

WIDTH, LATENTS = 6, 20


@pytest.fixture
def x():
    return np.random.default_rng(1).normal(0.5, 2, (50, WIDTH)).astype(np.float32)


@pytest.fixture
def normal():
    random = np.random.default_rng(0)
    return lambda *shape: random.normal(size=shape).astype(np.float32)


@pytest.fixture
def autoencoder(normal):
    """Makes one with no bias near zero and no norm near one, so that a missed term shows."""

    def make(sparsity, **options):
        weights = normal(LATENTS, WIDTH), normal(LATENTS), normal(LATENTS, WIDTH), normal(WIDTH)
        threshold = abs(normal(LATENTS)) if isinstance(sparsity, dp.BatchTopK | dp.JumpReLU) else None
        return dp.SparseAutoencoder.from_weights(sparsity, *weights, **{"threshold": threshold} | options)

    return make


@pytest.fixture
def check_results(x):
    """Asserts that a model gives these latents and reconstructions of `x`."""

    def check(model, latents, reconstruction):
        ours = model.transform(x)
        assert 0 < np.count_nonzero(latents) < np.size(latents)
        np.testing.assert_allclose(ours.toarray(), latents, rtol=1e-4, atol=1e-4)
        np.testing.assert_allclose(model.inverse_transform(ours), reconstruction, rtol=1e-4, atol=1e-3)

    return check


@pytest.fixture
def write_directory(tmp_path):
    def write(weights_name, config, tensors, directory=tmp_path):
        directory.mkdir(exist_ok=True)
        (directory / "cfg.json").write_text(json.dumps(config))
        safetensors.numpy.save_file(tensors, directory / weights_name)
        return directory

    return write


@pytest.fixture
def peer(monkeypatch):
    """Imports a real package, or skips. Its warnings are not ours."""
    monkeypatch.setenv("SPARSIFY_DISABLE_TRITON", "1")
    with warnings.catch_warnings(action="ignore"):
        yield pytest.importorskip
