"""Inputs that an autoencoder must not accept silently, and concurrent calls."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline

import deltaprop as dp
from deltaprop.training.lbfgs import LBFGSSolver
from tests.estimators.autoencoder.cases import X, assert_same_weights, create_sae, for_each_sparsity

LABELS = np.arange(len(X)) % 3


@pytest.mark.parametrize("method", ["fit", "partial_fit", "fit_transform", "score"])
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, np.ndarray.tolist, dp.Activations])
def test_target_matrix_warns_once(method, convert):
    with pytest.warns(UserWarning, match="y is ignored") as records:
        getattr(create_sae().fit(X), method)(X, convert(np.sqrt(abs(X[:, :5]))))
    assert len(records) == 1


@pytest.mark.parametrize("labels", [LABELS, LABELS + 1.0, LABELS.astype(str), np.eye(3)[LABELS]])
def test_class_labels_in_a_pipeline_do_not_warn(labels):
    with warnings.catch_warnings(record=True, action="always") as records:
        make_pipeline(create_sae(), RidgeClassifier()).fit(X, labels)
    assert not records


@for_each_sparsity
@pytest.mark.parametrize("method", ["transform", "evaluate", "top_rows", "gradient", "partial_fit", "fit"])
@pytest.mark.parametrize("value", [-3e38, 1e25])
def test_finite_input_that_can_overflow_is_an_error(sparsity, method, value):
    rows = X.astype(np.float32)
    rows[77, 4:6] = value, -value
    with pytest.raises(ValueError, match="in column 4, which is too large"):
        getattr(create_sae(sparsity).fit(X), method)(rows)


def test_input_whose_variance_overflows_is_an_error():
    with pytest.raises(ValueError, match="too large"):
        create_sae(dtype="float64").fit(X * 1e200)


def test_weights_that_overflow_are_an_error():
    model = dp.SparseAutoencoder.from_weights(dp.TopK(1), 1e37 * np.eye(2), [0, 0], 1e37 * np.eye(2), [0, 0])
    for method in model.transform, model.inverse_transform, model.evaluate:
        with pytest.raises(ValueError, match="overflow"):
            method(np.array([[500.0, 1.0]]))


def test_stored_nan_weights_are_an_error():
    config, arrays = create_sae().fit(X).state()
    arrays["weights.0"] = np.full_like(arrays["weights.0"], np.nan)
    with pytest.raises(ValueError, match="weights .* contain NaN"):
        dp.SparseAutoencoder.from_state(config, arrays)


@pytest.mark.parametrize("method", ["fit", "partial_fit", "transform", "evaluate"])
@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: [X, rows], lambda rows: iter([X, rows])])
def test_masked_array_is_an_error(method, wrap):
    with pytest.raises(ValueError, match="(masked value|NaN) in row 8"):
        getattr(create_sae().fit(X), method)(wrap(np.ma.masked_greater(X, 150)))


@pytest.mark.parametrize("method", ["partial_fit", "fit"])
def test_concurrent_training_calls_equal_sequential_calls(method):
    sequential, concurrent = (create_sae(warm_start=True, max_iter=1) for _ in range(2))
    for _ in range(40):
        getattr(sequential, method)(X)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(getattr(concurrent, method), 40 * [X]))
    assert_same_weights(concurrent, sequential)


def test_failed_line_search_warns(monkeypatch):
    evaluate_objective = LBFGSSolver._evaluate_objective

    def negate_gradient(solver, vector):
        objective, gradient = evaluate_objective(solver, vector)
        return objective, -gradient

    monkeypatch.setattr(LBFGSSolver, "_evaluate_objective", negate_gradient)
    with pytest.warns(ConvergenceWarning, match="line search failed"):
        dp.SparseAutoencoder(3, dp.KL(), solver="lbfgs", random_state=0).fit(X)
