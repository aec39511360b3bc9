"""End-to-end tests of models on the CUDA back end."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from scipy import sparse

import deltaprop as dp
from deltaprop.estimators.tabular.presets import PRESETS
from deltaprop.layers.embeddings import create_tabular_embedding
from tests import oracle
from tests.cases import Softsign, get_state_bytes, make_problem
from tests.layers import test_embeddings
from tests.oracle import assert_close

ADAM = {"optimizer": dp.Adam(0.05), "batch_size": 4}


def test_backprop_with_a_custom_activation_agrees_with_autograd(cuda):
    oracle.assert_agrees_with_autograd(*make_problem([5, 7, 3], 6, Softsign(), labels=True, device=cuda), 0.1)


@pytest.mark.parametrize("sizes", [[2, 4, 3], [3, 4, 2]], ids=["forward", "backward"])
def test_jacobian_agrees_with_autograd(cuda, sizes):
    net, x, _ = make_problem(sizes, 2, "tanh", "tanh", device=cuda)
    (first, second), biases = oracle.copy_parameters(net)
    compute_jacobian = autograd.jacobian(lambda row: anp.tanh(second @ anp.tanh(first @ row + biases[0]) + biases[1]))
    assert_close(net.jacobian(x), [compute_jacobian(row) for row in x])


def test_training_matches_the_reference_loop_with_a_partial_last_batch(cuda):
    oracle.assert_matches_reference_fit(*make_problem([5, 7, 3], 6, labels=True, device=cuda), epochs=2, **ADAM)


@pytest.mark.parametrize(("precision", "tolerance"), [("tf32", 5e-3), ("bfloat16", 2e-2)])
def test_packed_matmul_matches_numpy_with_a_partial_last_batch(cuda, monkeypatch, precision, tolerance):
    monkeypatch.setattr("deltaprop.backends.cuda.kernels.lowering._MIN_PACKED_MULTIPLY_ADDS", 1)
    monkeypatch.setattr("deltaprop.backends.cuda.kernels.lowering._MIN_PACKED_DIMENSION", 1)

    def compute_updates(device):
        net, x, y = make_problem([70, 131, 3], 100, "tanh", labels=True, dtype="float32", device=device)
        initial_weights = list(net.weights)
        net.fit(x, y, optimizer=dp.SGD(0.1, momentum=0.9), batch_size=67, epochs=1)
        return map(np.subtract, net.weights, initial_weights)

    for actual, expected in zip(compute_updates(f"{cuda}:{precision}"), compute_updates("numpy"), strict=True):
        assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def test_dropout_clipping_and_sample_weights_match_numpy(cuda):
    (net, x, y), (reference, *_) = (make_problem([5, 7, 3], 6, device=device) for device in (cuda, "numpy"))
    for estimator in net, reference:
        estimator.train_state.noise_key = (1 << 40) - 3  # The 32-bit dropout counter wraps around.
        estimator.fit(x, y, epochs=1, dropout=0.4, clip_norm=0.1, sample_weight=np.arange(6), **ADAM)
    for actual, expected in zip(net.weights + net.biases, reference.weights + reference.biases, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("free_bytes", [0, 1 << 30], ids=["streamed", "cached"])
def test_csr_input_with_duplicate_entries_matches_its_dense_sum(cuda, context, monkeypatch, free_bytes):
    monkeypatch.setattr(context, "get_free_bytes", lambda: free_bytes)
    net, _, y = make_problem([5, 3], 6, labels=True, device=cuda)
    reference, columns = net.copy(), [4, 0, 0, 2, 1, 2, 2, 3, 0]
    x, reference.device = sparse.csr_array((np.arange(9) / 9, columns, [0, 3, 3, 4, 7, 8, 9]), (6, 5)), "numpy"
    assert_close(net.fit(x, y, epochs=1, **ADAM).cost, reference.fit(x.toarray(), y, epochs=1, **ADAM).cost)
    assert_close(net.weights[0], reference.weights[0])


def test_embedding_gradients_agree_with_autograd(cuda):
    model, samples = test_embeddings.create_case(5, create_tabular_embedding(3, 9), 6, cuda)
    actual = test_embeddings.compute_gradients(model, samples)
    for name, expected in autograd.grad(test_embeddings.compute_reference_cost)(
        test_embeddings.get_parameters(model), samples
    ).items():
        assert_close(actual[name], expected, name=name)


def test_a_model_saved_on_one_device_resumes_on_another(cuda, tmp_path):
    net, x, y = make_problem([5, 7, 3], 6, labels=True)
    parameters, _ = oracle.train_reference(net, x, y, epochs=3, **ADAM)
    for device in "cpu", cuda, "cpu":
        net.save(tmp_path / "net")
        net = dp.load(tmp_path / "net", device=device)
        net.fit(x, y, epochs=1, shuffle=False, **ADAM)
    for actual, expected in zip(net.weights + net.biases, parameters, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    "sparsity",
    [dp.KL(), dp.L1(0.1), dp.TopK(2), dp.MatryoshkaBatchTopK(2, [4]), dp.JumpReLU(0.1, 3, target_l0=2)],
    ids=repr,
)
def test_autoencoder_training_and_encoding_match_numpy(cuda, sparsity):
    """TopK's second step has an AuxK loss on dead latents."""
    uses_auxk = isinstance(sparsity, dp.TopK)
    x = np.random.default_rng(0).normal(size=(7 if uses_auxk else 4, 5)) ** 3
    options = {
        "batch_size": 4,
        "max_iter": 1,
        "warmup_steps": 0,
        "dead_after": 1 if uses_auxk else None,
        "random_state": 0,
    }
    model, reference = (
        dp.SparseAutoencoder(9, sparsity, device=device, **options).fit(x) for device in (cuda, "numpy")
    )
    for name, array in reference.state()[1].items():
        np.testing.assert_allclose(model.state()[1][name], array, 1e-3, 1e-4, err_msg=name)
    actual, expected = (sparse.csr_array(estimator.transform(x)) for estimator in (model, reference))
    assert expected.nnz
    assert_close(actual.toarray(), expected.toarray(), 1e-4)


def test_skip_transcoder_matches_numpy(cuda):
    x, y = np.split(np.random.default_rng(0).normal(size=(4, 8)) ** 3, [5], axis=1)
    model, reference = (
        dp.Transcoder(9, dp.BatchTopK(2), True, max_iter=1, warmup_steps=0, random_state=0, device=device).fit(x, y)
        for device in (cuda, "numpy")
    )
    for name, array in reference.state()[1].items():
        np.testing.assert_allclose(model.state()[1][name], array, 1e-3, 1e-4, err_msg=name)
    assert_close(model.predict(x), reference.predict(x), 1e-4)


def test_networks_in_threads_are_batched_and_equal_unbatched_fits_bitwise(cuda, model_counts, set_model_count):
    def fit_network(seed):
        net, x, y = make_problem([5, 7, 3], 4 + seed, labels=True, seed=seed, device=cuda)
        net.fit(x, y, optimizer=dp.Adam(0.01 * (1 + seed)), batch_size=4, epochs=1)
        return get_state_bytes(net)

    unbatched = [fit_network(seed) for seed in range(3)]
    set_model_count(3)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(fit_network, range(3))) == unbatched
    assert model_counts == [1, 1, 1, 3]


def test_ensemble_members_are_batched_and_match_the_cpu(cuda, model_counts, set_model_count, monkeypatch):
    small_preset = replace(PRESETS["fast"], member_count=2, hidden=(4,), steps=2, validation_count=1, curves=1)
    monkeypatch.setitem(PRESETS, "fast", small_preset)
    monkeypatch.setattr(type(small_preset), "scale_to_table", lambda preset, *sizes: replace(preset, batch_size=8))
    x = np.random.default_rng(0).normal(size=(24, 1))
    set_model_count(2)
    model, reference = (
        dp.TabularRegressor(preset="fast", random_state=0, device=device, n_jobs=2).fit(x, x[:, 0])
        for device in (cuda, "cpu")
    )
    assert 2 in model_counts
    assert reference.predict(x).std() > 1e-3
    assert_close(model.predict(x), reference.predict(x), 1e-4)
