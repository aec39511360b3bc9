"""What load balancing, Matryoshka prefixes and `target_l0` achieve on data with known features."""

import numpy as np
import pytest

import deltaprop as dp

_random = np.random.default_rng(0)
FEATURES = _random.normal(size=(160, 32))
FEATURES /= np.linalg.norm(FEATURES, axis=1, keepdims=True)
X = (_random.random((20_000, 160)) < 0.025) @ FEATURES


def compute_recovered_fraction(model):
    return ((FEATURES @ model.components_.T).max(axis=1) > 0.9).mean()


@pytest.mark.parametrize("sparsity", [dp.BatchTopK(4), dp.MatryoshkaBatchTopK(4)], ids=str)
def test_load_balancing_recovers_more_features(sparsity):
    balanced, unbalanced = (
        dp.SparseAutoencoder(160, sparsity, load_balancing=fraction, random_state=0).fit(X) for fraction in (0.8, 0)
    )
    assert compute_recovered_fraction(balanced) > compute_recovered_fraction(unbalanced) + 0.1
    assert balanced.evaluate(X).l0 == pytest.approx(4, rel=0.05)


def test_matryoshka_prefix_reconstructs_better_than_the_same_latents_of_batch_top_k():
    def compute_prefix_error(sparsity):
        model = dp.SparseAutoencoder(160, sparsity, max_iter=2, random_state=0).fit(X)
        outputs = model.transform(X)[:, :40] @ model.components_[:40] + model.decoder_bias_
        return np.mean((outputs - X) ** 2)

    assert compute_prefix_error(dp.MatryoshkaBatchTopK(4, [40])) < 0.9 * compute_prefix_error(dp.BatchTopK(4))


@pytest.mark.parametrize("target", [1, 4, 30])
@pytest.mark.parametrize(("weight", "max_iter"), [(1, 1), (1, 10), (0.01, 3), (100, 3)])
def test_jump_relu_ends_within_a_tenth_of_target_l0(target, weight, max_iter):
    model = dp.SparseAutoencoder(160, dp.JumpReLU(weight, target_l0=target), max_iter=max_iter, random_state=0)
    assert model.fit(X[:10_000]).evaluate(X[10_000:]).l0 == pytest.approx(target, rel=0.1)


def test_warm_start_follows_a_new_target_l0_but_cannot_remove_it():
    model = dp.SparseAutoencoder(160, dp.JumpReLU(target_l0=4), max_iter=2, warm_start=True, random_state=0).fit(X)
    assert model.set_params(sparsity=dp.JumpReLU(target_l0=8)).fit(X).evaluate(X).l0 == pytest.approx(8, rel=0.1)
    with pytest.raises(ValueError, match="target_l0 cannot change between None and a number"):
        model.set_params(sparsity=dp.JumpReLU()).fit(X)


@pytest.mark.parametrize(
    ("sparsity_class", "options", "message"),
    [
        (dp.MatryoshkaBatchTopK, {"widths": 8}, "widths must be a list"),
        (dp.MatryoshkaBatchTopK, {"widths": [0, 8]}, "Each of widths must be an integer >= 1, not 0"),
        (dp.MatryoshkaBatchTopK, {"widths": [8, 8]}, r"strictly increasing, not \[8, 8\]"),
        (dp.MatryoshkaBatchTopK, {"widths": [8, 200]}, "must not exceed n_latents=160"),
        (dp.JumpReLU, {"target_l0": 0}, "target_l0 must be a finite number > 0"),
        (dp.JumpReLU, {"target_l0": 4, "weight": 0}, "weight must be a finite number > 0"),
        (dp.JumpReLU, {"target_l0": 160}, "requires target_l0 < n_latents"),
    ],
)
def test_invalid_sparsity_options_are_named(sparsity_class, options, message):
    with pytest.raises(ValueError, match=message):
        dp.SparseAutoencoder(160, sparsity_class(**options)).fit(X)
