import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from sklearn.preprocessing import StandardScaler

from deltaprop.workflows.arrays.scaling import fit_input_scaling, fit_standardization


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(arrays(st.sampled_from(["?", "i1", "u2", "f2"]), array_shapes(min_dims=2, max_dims=2)).map(np.nan_to_num))
def test_standardization_matches_scikit_learn(x):
    expected = StandardScaler().fit(x.astype(np.float64))
    shift, scale = fit_standardization(x)
    np.testing.assert_allclose(shift, expected.mean_, atol=1e-9)
    np.testing.assert_allclose(scale, expected.scale_)


def test_large_input_is_scaled_correctly_without_a_copy():
    x = np.random.default_rng(0).random((60_000, 100), np.float32)
    tracemalloc.start()
    try:
        shift, scale = fit_input_scaling(x)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 2
    np.testing.assert_allclose([shift, scale], [x.mean(axis=0, dtype=float), x.std(axis=0, dtype=float)])


@pytest.mark.parametrize("amount", [-1, 50_000])
def test_sparse_table_is_not_scaled_as_pixels(amount):
    x = np.eye(100)
    assert not fit_input_scaling(x).shift.any()
    x[0, 0] = amount
    np.testing.assert_allclose(fit_input_scaling(x).scale, x.std(axis=0))
