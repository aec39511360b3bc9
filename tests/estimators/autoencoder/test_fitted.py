import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error, r2_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

import deltaprop as dp
from deltaprop.estimators.autoencoder.results import find_top_rows
from deltaprop.files.activations import reader
from deltaprop.formulas.sparsity import SPARSITIES
from tests.estimators.autoencoder.cases import X, create_sae, for_each_sparse_activation, for_each_sparsity
from tests.oracle import assert_close


def compute_reference_latents(model, x):
    z = x @ model.encoder_.T + model.encoder_bias_
    if isinstance(model.sparsity, dp.KL):
        return expit(z)
    among_largest = z >= np.sort(z, axis=1)[:, [-model.sparsity.k]] if isinstance(model.sparsity, dp.TopK) else True
    return z * (z > model.threshold_) * among_largest


@for_each_sparsity
def test_latents_and_reconstructions_follow_from_the_raw_weights(device, sparsity):
    model = create_sae(sparsity, dtype="float64", scale_inputs=True, device=device).fit(X)
    x = np.tile(X, (4, 1))  # More than one block.
    latents, expected = model.transform(x), compute_reference_latents(model, x)
    assert isinstance(latents, np.ndarray if isinstance(sparsity, dp.KL) else sparse.csr_array)
    assert_close(sparse.csr_array(latents).toarray(), expected)
    assert sparse.csr_array(latents).nnz == np.count_nonzero(expected) > 0
    for form in latents, expected:
        assert_close(model.inverse_transform(form), expected @ model.components_ + model.decoder_bias_)


@for_each_sparse_activation
def test_components_have_unit_norm(sparsity):
    assert_close(np.linalg.norm(create_sae(sparsity).fit(X).components_, axis=1), np.ones(24), 1e-6)


@for_each_sparsity
@pytest.mark.parametrize("block_rows", [7, 10_000])
def test_evaluation_does_not_depend_on_the_block_size(monkeypatch, sparsity, block_rows):
    model, x = create_sae(sparsity, dtype="float64", scale_inputs=True).fit(X), X[np.argsort(X[:, 0])][:100]
    monkeypatch.setattr(reader, "_VALUES_PER_BLOCK", block_rows * X.shape[1])
    latents, result = compute_reference_latents(model, x), model.evaluate(iter(np.split(x, [1, 30])))
    outputs = latents @ model.components_ + model.decoder_bias_
    rates = (latents if isinstance(sparsity, dp.KL) else latents > 0).mean(axis=0)
    assert_close(result.explained_variance, r2_score(x, outputs, multioutput="variance_weighted"))
    assert_close([result.mse, result.l0], [mean_squared_error(x, outputs), rates.sum()])
    assert_close(result.firing_rates, rates)
    assert result.dead_fraction == np.mean(rates == 0)
    assert "explained_variance" in repr(result)


@pytest.mark.parametrize("sparsity", [dp.TopK(1), dp.KL()], ids=str)
def test_top_rows_have_the_largest_activations_of_all_blocks(monkeypatch, sparsity):
    model = create_sae(sparsity, dtype="float64", scale_inputs=True).fit(X)
    monkeypatch.setattr(reader, "_VALUES_PER_BLOCK", 50 * X.shape[1])
    latents, top = compute_reference_latents(model, X).T, model.top_rows(X, 30)
    order = np.argsort(-latents, axis=1)[:, :30]
    values = np.take_along_axis(latents, order, axis=1)
    assert_close(top.values, values)
    np.testing.assert_array_equal(top.rows, np.where(values > 0, order, -1))
    np.testing.assert_array_equal(model.top_rows(X, 30, latents=[5, 2]).rows, top.rows[[5, 2]])
    with pytest.raises(ValueError, match="from 0 to 23"):
        model.top_rows(X, latents=[24])


@for_each_sparsity
def test_gradient_check_passes(device, sparsity):
    assert (
        create_sae(sparsity, weight_decay=0.01, scale_inputs=True, device=device).fit(X).check_gradients(X[:20]).passed
    )


def test_gradient_check_detects_a_wrong_penalty_derivative(monkeypatch):
    class Skewed(dp.KL):
        def compute_penalty(self, xp, mean):
            term, slope = super().compute_penalty(xp, mean)
            return term, 1.01 * slope

    monkeypatch.setitem(SPARSITIES, "Skewed", Skewed)
    assert create_sae(Skewed(), scale_inputs=True).fit(X).check_gradients(X).layer == 0


@pytest.mark.parametrize("sparsity", [dp.KL(), dp.L1(0.5)], ids=str)
def test_to_network_uses_the_encoder_as_its_first_layer(sparsity):
    model = create_sae(sparsity, dtype="float64", scale_inputs=True).fit(X)
    head = dp.Network([24, 5, 3], "tanh", dtype="float64", classes="abc", seed=0)
    assert_close(model.to_network().predict(X), compute_reference_latents(model, X))
    assert_close(model.to_network(head).predict(X), head.predict(compute_reference_latents(model, X)))
    assert model.to_network(head).classes == head.classes
    with pytest.raises(ValueError, match="24 latents"):
        model.to_network(dp.Network([23, 2]))


def test_from_weights_preserves_the_weights_and_supports_fine_tuning():
    source = create_sae(dp.L1(0.5), dtype="float64").fit(X)
    weights = source.encoder_ / 3, source.encoder_bias_ / 3, source.components_ * 3, source.decoder_bias_
    model = dp.SparseAutoencoder.from_weights(dp.L1(0.5), *weights, dtype="float64", learning_rate=0.0)
    np.testing.assert_array_equal(model.components_, weights[2])
    assert_close(model.partial_fit(X).transform(X).toarray(), source.transform(X).toarray())
    with pytest.raises(ValueError, match="decoder_bias must be finite and have shape"):
        dp.SparseAutoencoder.from_weights(dp.L1(), *weights[:3], np.zeros(5))


def test_latents_may_be_a_tensor_in_bfloat16_that_requires_grad():
    torch, model = pytest.importorskip("torch"), create_sae().fit(X)
    rows = model.inverse_transform(torch.eye(24, dtype=torch.bfloat16, requires_grad=True))
    np.testing.assert_allclose(rows, model.components_ + model.decoder_bias_, rtol=1e-5)


def test_data_frame_columns_are_validated_by_name():
    frame = pd.DataFrame(X).add_prefix("c")
    model = create_sae().fit(frame)
    with pytest.raises(ValueError, match="same order"):
        model.transform(frame.iloc[:, ::-1])


def test_parameter_search_works_in_a_pipeline():
    pipeline = make_pipeline(create_sae(max_iter=10), Ridge())
    grid = {"sparseautoencoder__sparsity": [dp.TopK(1), dp.TopK(6)]}
    assert GridSearchCV(pipeline, grid, cv=2).fit(X, X[:, 0]).best_index_ == 1


def test_top_row_indices_do_not_overflow_int32():
    blocks = sparse.coo_array((2**31 - 1, 1)), sparse.csr_array([[0.0], [0.0], [5.0]])
    assert find_top_rows(blocks, latent_count=1, n=1).rows.tolist() == [[2**31 + 1]]
