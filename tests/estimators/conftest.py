import warnings

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning


@pytest.fixture(autouse=True)
def _short_fits_are_meant():
    warnings.filterwarnings("ignore", "Stochastic Optimizer: Maximum", ConvergenceWarning)
    warnings.filterwarnings("ignore", "lbfgs failed to converge", ConvergenceWarning)


@pytest.fixture
def x():
    return np.random.default_rng(0).normal(size=(120, 4))


@pytest.fixture
def labels(x):
    return np.array(["pear", "fig", "apple"])[x[:, :3].argmax(axis=1)]


@pytest.fixture
def y(x):
    return x @ [1, -2, 0.5, 0] + np.sin(7 * x[:, 3])


@pytest.fixture
def same_weights():
    def check(model, expected, atol=0):
        pairs = zip(model.coefs_ + model.intercepts_, expected.coefs_ + expected.intercepts_, strict=True)
        for ours, value in pairs:
            np.testing.assert_allclose(ours, value, rtol=0, atol=atol)

    return check
