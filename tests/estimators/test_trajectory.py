"""With the same seed, a fit is scikit-learn's own, epoch by epoch."""

import warnings

import numpy as np
import pytest
import scipy.sparse
import sklearn.neural_network as theirs
from numpy.testing import assert_allclose, assert_array_equal

import deltaprop as dp

TASKS = ("binary", "multiclass", "strings", "multilabel", "one target", "three targets", "poisson")


def make_problem(task, random):
    x = random.normal(size=(random.integers(60, 260), 5))
    signal = x @ random.normal(size=(5, 3)) + random.normal(size=(len(x), 3))
    return x, {
        "binary": np.where(signal[:, 0] > 0.5, 7, -2),
        "multiclass": signal.argmax(axis=1),
        "strings": np.array(["pear", "fig", "apple"])[signal.argmax(axis=1)],
        "multilabel": (signal > 0).astype(int),
        "one target": signal[:, 0],
        "three targets": signal,
        "poisson": random.poisson(np.exp(signal[:, :2] / 4)),
    }[task]


def fitted(module, task, settings, *data):
    kind = module.MLPClassifier if task in TASKS[:4] else module.MLPRegressor
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = kind(**settings, **({"loss": "poisson"} if task == "poisson" else {})).fit(*data)
    return model, [(warning.category, str(warning.message)) for warning in caught]


@pytest.mark.parametrize("seed", range(84))
def test_fit_equals_scikit_learns_under_random_settings(seed, capsys):
    random, task = np.random.default_rng(seed), TASKS[seed % len(TASKS)]

    def any_of(*choices):
        return choices[random.integers(len(choices))]

    settings = {
        "hidden_layer_sizes": any_of((), 7, (9, 4), [3, 17, 5]),
        "activation": any_of("relu", "tanh", "logistic", "identity"),
        "solver": any_of("sgd", "adam"),
        "alpha": any_of(0, 1e-4, 0.5),
        "batch_size": any_of("auto", 16, 37, 300),
        "learning_rate": any_of("constant", "invscaling", "adaptive"),
        "learning_rate_init": any_of(1e-3, 4e-3),
        "power_t": any_of(0.5, 0.1),
        "max_iter": any_of(3, 30),
        "shuffle": any_of(True, True, False),
        "tol": any_of(1e-4, 2e-2),
        "momentum": any_of(0, 0.5, 0.9),
        "nesterovs_momentum": any_of(True, False),
        "early_stopping": any_of(True, False),
        "validation_fraction": any_of(0.1, 0.3),
        "beta_1": any_of(0.9, 0.0),
        "beta_2": any_of(0.999, 0.9),
        "epsilon": any_of(1e-8, 1e-3),
        "n_iter_no_change": any_of(1, 4, 10),
        "verbose": any_of(False, False, True),
        "random_state": seed,
    }
    x, y = make_problem(task, random)
    x = any_of(np.asarray, np.asarray, np.asfortranarray, scipy.sparse.csr_array, scipy.sparse.csc_matrix)(x * (x > -1))
    # Unequal weights give scikit-learn's steps only if one batch holds all rows.
    is_full_batch = settings["batch_size"] == 300
    data = x, y, any_of(None, random.uniform(0.1, 3, len(y)) if is_full_batch else np.full(len(y), 2.5))
    (expected, their_warnings), their_output = fitted(theirs, task, settings, *data), capsys.readouterr().out
    model, our_warnings = fitted(dp, task, settings, *data)

    assert (our_warnings, capsys.readouterr().out) == (their_warnings, their_output)
    for name in ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_", "n_features_in_"):
        assert getattr(model, name) == getattr(expected, name), name
    for name in ("loss_curve_", "loss_", "best_loss_", "validation_scores_", "best_validation_score_"):
        value = getattr(expected, name)
        assert getattr(model, name) == (value and pytest.approx(value, rel=1e-8)), name
    for ours, value in zip(model.coefs_ + model.intercepts_, expected.coefs_ + expected.intercepts_, strict=True):
        assert_allclose(ours, value, atol=1e-9, strict=True)
    if task in TASKS[:4]:
        assert_array_equal(model.classes_, expected.classes_, strict=True)
        assert_array_equal(model.predict(x), expected.predict(x), strict=True)
        assert_allclose(model.predict_log_proba(x), expected.predict_log_proba(x), atol=1e-9, strict=True)
    else:
        assert_allclose(model.predict(x), expected.predict(x), atol=1e-9, strict=True)
