"""Sizes that need a GPU. A data race, which cannot occur in the interpreter, makes two runs differ."""

import numpy as np
import pytest

import deltaprop as dp
from tests.cases import get_state_bytes, make_problem


@pytest.fixture
def gpu(pytestconfig):
    if not pytestconfig.getoption("gpu"):
        pytest.skip("Needs a GPU: run make test-gpu.")
    return "cuda"


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("tf32", 1e-2), ("bfloat16", 3e-2)])
@pytest.mark.parametrize(
    ("sizes", "batch_size", "step_count"), [([54, 128, 128, 7], 256, 90), ([784, 2048, 2048, 1000], 1024, 5)], ids=str
)
def test_network_matches_the_cpu_and_is_deterministic(gpu, sizes, batch_size, step_count, precision, tolerance):
    def train_network(device):
        net, x, y = make_problem(
            sizes, batch_size * step_count - 3, "tanh", labels=True, dtype="float32", device=device
        )
        initial_weights = net.weights[0]
        net.fit(x, y, optimizer=dp.SGD(0.1, momentum=0.9), batch_size=batch_size, epochs=2, dropout=0.1)
        return net.weights[0] - initial_weights, get_state_bytes(net)

    (expected, _), (update, first), (_, second) = map(train_network, ["cpu", *[f"{gpu}:{precision}"] * 2])
    assert np.linalg.norm(update - expected) < tolerance * np.linalg.norm(expected)
    assert first == second


@pytest.mark.parametrize("sparsity", [dp.TopK(32), dp.BatchTopK(32), dp.L1()], ids=repr)
def test_autoencoder_matches_the_cpu_and_is_deterministic(gpu, sparsity):
    x = np.random.default_rng(0).standard_normal((6000, 768), np.float32)
    expected, first, second = (
        dp.SparseAutoencoder(4096, sparsity, batch_size=1024, max_iter=1, random_state=0, device=device).fit(x)
        for device in ("cpu", gpu, gpu)
    )
    assert first.history_.cost == pytest.approx(expected.history_.cost, rel=1e-3)
    np.testing.assert_array_equal(first.components_, second.components_)
