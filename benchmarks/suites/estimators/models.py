"""The same estimator and arrays for either library."""

import warnings
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning

from benchmarks.cases import Case
from benchmarks.datasets import Dataset, make_dataset
from benchmarks.harness.benchmark import DELTAPROP

MODULES = {DELTAPROP: "deltaprop", "sklearn": "sklearn.neural_network"}

warnings.simplefilter("ignore", ConvergenceWarning)  # Every fit is meant to end at max_iter.


def is_regression(case: Case) -> bool:
    return case.sizes[-1] == 1


def get_arrays(dataset: Dataset, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the inputs, and class labels or, for a single output, a smooth function of the inputs."""
    x = dataset.x.astype(dtype, copy=False)
    return x, np.sin(x[:, 0]) + x[:, 1] * x[:, 2] if is_regression(dataset.case) else dataset.y


def create_estimator(library: str, case: Case, **parameters: Any) -> BaseEstimator:
    """Fix the seed and disable convergence checks, so that both libraries do the same work."""
    estimator_class = getattr(
        import_module(MODULES[library]), "MLPRegressor" if is_regression(case) else "MLPClassifier"
    )
    fixed_parameters = {"random_state": 0, "tol": 0, "n_iter_no_change": 10**6}
    return estimator_class(
        hidden_layer_sizes=case.sizes[1:-1], batch_size=case.batch_size, **fixed_parameters, **parameters
    )


def fit_prediction_model(library: str, case: Case, dtype: str) -> BaseEstimator:
    """Return a model fitted for five epochs, for the prediction benchmarks."""
    return create_estimator(library, case, max_iter=5).fit(
        *get_arrays(make_dataset(replace(case, row_count=2000)), dtype)
    )
