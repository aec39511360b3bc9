import numpy as np
import pytest

import deltaprop as dp

SPARSE_ACTIVATIONS = [dp.L1(0.5), dp.TopK(3), dp.BatchTopK(3), dp.JumpReLU(0.3)]
for_each_sparse_activation = pytest.mark.parametrize("sparsity", SPARSE_ACTIVATIONS, ids=str)
for_each_sparsity = pytest.mark.parametrize("sparsity", [*SPARSE_ACTIVATIONS, dp.KL()], ids=str)


def sample_mixtures(rows=600, width=12, atoms=20, active=2, seed=0):
    """Return sparse positive combinations of unit vectors, and that dictionary."""
    random = np.random.default_rng(seed)
    directions = np.random.default_rng(0).normal(size=(atoms, width))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    chosen = random.random((rows, atoms)).argsort(axis=1) < active
    return (chosen * random.uniform(1, 2, (rows, atoms))) @ directions, directions


X = 40 * sample_mixtures()[0] + 100


def create_sae(sparsity=SPARSE_ACTIVATIONS[1], **parameters):
    return dp.SparseAutoencoder(24, sparsity, **{"batch_size": 50, "max_iter": 2, "random_state": 0} | parameters)


def assert_same_weights(first, second):
    for name in "encoder_", "encoder_bias_", "components_", "decoder_bias_", "threshold_":
        np.testing.assert_array_equal(getattr(first, name), getattr(second, name), err_msg=name)
