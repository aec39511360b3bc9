"""scikit-learn's own checks and tools."""

import inspect
import re

import numpy as np
import pytest
import sklearn.neural_network as theirs
from numpy.testing import assert_allclose
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from sklearn.utils._param_validation import InvalidParameterError

import deltaprop as dp

NAMES = ("MLPClassifier", "MLPRegressor")
# Weights equal repeated rows only where the rows' order does not matter. These are scikit-learn's own choices.
FOR_REPEATED_ROWS = {
    dp.MLPClassifier: {"solver": "lbfgs"},
    dp.MLPRegressor: {"solver": "sgd", "tol": 1e-2, "random_state": 42},
}


@estimator_checks.parametrize_with_checks([dp.MLPClassifier(max_iter=100), dp.MLPRegressor(max_iter=100)])
def test_passes_scikit_learns_check(estimator, check):
    if check.func is estimator_checks.check_sample_weight_equivalence_on_dense_data:
        estimator = type(estimator)(max_iter=100, **FOR_REPEATED_ROWS[type(estimator)])
    check(estimator)


@pytest.mark.parametrize("name", NAMES)
def test_passes_the_checks_of_column_names_and_parameters(name):
    estimator_checks.check_dataframe_column_names_consistency(name, getattr(dp, name)(max_iter=5))
    estimator_checks.check_param_validation(name, getattr(dp, name)())


@pytest.mark.parametrize("name", NAMES)
def test_takes_every_argument_as_scikit_learns_does(name):
    def arguments(function):
        return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]

    for method in ("__init__", "fit", "partial_fit", "predict"):
        ours, expected = (arguments(getattr(getattr(module, name), method)) for module in (dp, theirs))
        assert ours[: len(expected)] == expected
        assert all(kind is inspect.Parameter.KEYWORD_ONLY for _, kind, _ in ours[len(expected) :])


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_has_every_public_name_of_scikit_learns(name, solver):
    ours, expected = (
        getattr(m, name)(solver=solver, max_iter=2).fit(*load_iris(return_X_y=True)) for m in (dp, theirs)
    )
    missing = {key for key in dir(expected) if key[0] != "_" and hasattr(expected, key) and not hasattr(ours, key)}
    assert not missing


@pytest.mark.parametrize(
    "bad",
    [
        {"hidden_layer_sizes": (3, 0)},
        {"alpha": -1},
        {"solver": "newton"},
        {"early_stopping": True, "validation_fraction": 0.001},
    ],
    ids=str,
)
def test_bad_parameter_gets_scikit_learns_error(bad):
    errors = []
    for module in dp, theirs:
        with pytest.raises((InvalidParameterError, ValueError)) as caught:
            module.MLPRegressor(**bad).fit(*load_iris(return_X_y=True))
        # The choices are printed as a set, in no fixed order.
        errors.append((caught.type, re.sub(r"\{(.*)\}", lambda m: str(sorted(m[1].split(", "))), str(caught.value))))
    assert errors[0] == errors[1]


def test_parallel_search_over_a_pipeline_equals_scikit_learns():
    def scores(module, n_jobs):
        pipeline = make_pipeline(StandardScaler(), module.MLPClassifier((5,), max_iter=10, random_state=0))
        search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [0, 30]}, cv=2, scoring="neg_log_loss", n_jobs=n_jobs)
        return search.fit(*load_iris(return_X_y=True)).cv_results_["mean_test_score"]

    assert_allclose(scores(dp, -1), scores(theirs, None))


def test_calibration_equals_scikit_learns():
    x, y = load_iris(return_X_y=True)
    ours, expected = (
        CalibratedClassifierCV(module.MLPClassifier(max_iter=20, random_state=0), cv=2).fit(x, y).predict_proba(x)
        for module in (dp, theirs)
    )
    assert_allclose(ours, expected, atol=1e-6)
    assert np.ptp(ours) > 0.5


def test_each_limit_that_scikit_learn_sets_on_a_number_is_ours_too():
    ours, widened = dp.MLPClassifier._parameter_constraints, {"activation", "solver", "learning_rate"}
    for name, constraints in theirs.MLPClassifier._parameter_constraints.items():
        assert name in widened or list(map(str, ours[name])) == list(map(str, constraints))


def test_unknown_scoring_is_refused_before_training():
    with pytest.raises(ValueError, match="'acuracy' is not a valid scoring"):
        dp.MLPClassifier(scoring="acuracy").fit([[0], [1]], [0, 1])


def test_estimators_leave_the_slow_parts_of_scipy_unloaded(run_python):
    script = """
        import sys, deltaprop as dp
        dp.MLPClassifier, dp.TabularRegressor, dp.SparseAutoencoder
        print({"scipy.stats", "scipy.optimize"} & set(sys.modules))
    """
    assert run_python(script) == "set()\n"
