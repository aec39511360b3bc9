"""Predictions, and the weights as lists."""

import copy
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import sklearn.neural_network as theirs
from numpy.testing import assert_allclose, assert_array_equal

import deltaprop as dp
from deltaprop.estimators import fitted


def scale_inplace(model):
    model.coefs_[0] *= 2
    model.intercepts_[1] += 1


def write_into(model):
    model.coefs_[0][2, :] = 0
    for biases in model.intercepts_:
        biases[0] = 3


def assign_entries(model):
    held = model.coefs_
    held[-1] = np.arange(5.0)[:, None]
    held[-1][0] = 9
    model.intercepts_[:1] = [np.ones(5)]


def assign_lists(model):
    model.coefs_ = [-w for w in model.coefs_]
    model.intercepts_ = [np.zeros(5), np.ones(1)]


@pytest.mark.parametrize("edit", [scale_inplace, write_into, assign_entries, assign_lists])
def test_edited_weights_act_as_in_scikit_learn(edit, x, y):
    settings = {"hidden_layer_sizes": 5, "solver": "sgd", "momentum": 0, "max_iter": 2, "random_state": 0}
    ours, expected = (module.MLPRegressor(**settings).fit(x, y) for module in (dp, theirs))
    for model in ours, expected:
        edit(model)
    assert_allclose(ours.predict(x), expected.predict(x))
    assert_allclose(ours.partial_fit(x, y).predict(x), expected.partial_fit(x, y).predict(x))


def test_weights_of_another_shape_are_refused_and_a_copy_is_a_plain_list(x, y):
    model = dp.MLPRegressor(hidden_layer_sizes=5, max_iter=1).fit(x, y)
    before = model.predict(x)
    with pytest.raises(ValueError, match=r"coefs_\[1\] must have shape \(5, 1\), not \(1, 5\)"):
        model.coefs_ = [np.zeros((4, 5)), np.zeros((1, 5))]
    for duplicate in copy.deepcopy(model.coefs_), pickle.loads(pickle.dumps(model.coefs_)):
        assert type(duplicate) is list
        duplicate[0][:] = 0
    assert_array_equal(model.predict(x), before)


@pytest.mark.parametrize("fitted_on", ["float32", "float64", "int8"])
@pytest.mark.parametrize("asked_with", ["float32", "float64", "int64", "uint8"])
def test_dtypes_are_scikit_learns(fitted_on, asked_with, x, y):
    for name, target, method in ("MLPRegressor", y, "predict"), ("MLPClassifier", y > 0, "predict_proba"):
        models = [getattr(m, name)(max_iter=3, random_state=0).fit(x.astype(fitted_on), target) for m in (dp, theirs)]
        assert models[0].coefs_[0].dtype == models[1].coefs_[0].dtype
        ours, expected = (getattr(model, method)(abs(x).astype(asked_with)) for model in models)
        assert_allclose(ours, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize(
    "target",
    [
        lambda x: np.full(len(x), "only"),
        lambda x: np.sign(x[:, 0]),
        lambda x: np.where(x[:, 0] > 0, "a", "b").astype(object),
        lambda x: x[:, :2] > 0,
        lambda x: scipy.sparse.csr_matrix(x > 0, dtype=int),
    ],
    ids=["one class", "floats", "objects", "boolean columns", "sparse columns"],
)
def test_unusual_labels_are_predicted_as_by_scikit_learn(target, x):
    models = [module.MLPClassifier(max_iter=9, random_state=0).fit(x, target(x)) for module in (dp, theirs)]
    ours, expected = (model.predict(x) for model in models)
    assert (scipy.sparse.issparse(ours), ours.dtype) == (scipy.sparse.issparse(expected), expected.dtype)
    assert (ours != expected).sum() == 0
    assert_allclose(*(model.predict_proba(x) for model in models))


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csc_array])
def test_predictions_in_blocks_are_scikit_learns(form, x, labels, monkeypatch):
    monkeypatch.setattr(fitted, "_OUTPUTS_PER_BLOCK", 1)
    monkeypatch.setattr(fitted, "_MIN_BLOCK_ROWS", 50)
    ours, expected = (module.MLPClassifier(max_iter=9, random_state=0).fit(x, labels) for module in (dp, theirs))
    assert_array_equal(ours.predict(form(x)), expected.predict(x), strict=True)
    assert_allclose(ours.predict_proba(form(x)), expected.predict_proba(x))


def peak_bytes(function, *arguments):
    function(*arguments)  # Compiles.
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_of_predict_grows_only_by_the_result(x):
    model, rows = dp.MLPClassifier(max_iter=1).fit(x, np.arange(120) % 50), np.zeros((100_000, 4))
    growth = peak_bytes(model.predict, rows) - peak_bytes(model.predict, rows[:20_000])
    assert growth < 1.2 * 80_000 * 8


def test_sparse_input_is_never_made_dense():
    wide = scipy.sparse.eye_array(2000, 20_000, format="csr")
    model = dp.MLPClassifier(2, max_iter=1, early_stopping=True)
    assert peak_bytes(lambda: model.fit(wide, np.arange(2000) % 2).predict(wide)) < 2000 * 20_000 * 8 / 10


def test_threads_predict_at_once(x, labels):
    model = dp.MLPClassifier(max_iter=3).fit(x, labels)
    batches = [np.tile(x[i : i + 40], (20, 1)) for i in range(64)]
    expected = list(map(model.predict_proba, batches))
    with ThreadPoolExecutor(8) as pool:
        assert_array_equal(list(pool.map(model.predict_proba, batches)), expected)


@pytest.mark.parametrize("name", ["coefs_", "intercepts_", "classes_"])
def test_assigning_to_a_model_that_is_not_fitted_says_what_to_do(name):
    with pytest.raises(ValueError, match=f"{name} can be assigned only once.*from_sklearn"):
        setattr(dp.MLPClassifier(), name, [])


def test_renamed_classes_train_on_and_reach_the_network(x, same_weights):
    numbers, names = x[:, :3].argmax(axis=1), np.array(["pear", "apple", "fig"])
    plain, renamed = (dp.MLPClassifier(max_iter=2, random_state=0).fit(x, numbers) for _ in range(2))
    renamed.classes_ = names
    assert renamed.network_.classes == ("pear", "apple", "fig")
    same_weights(renamed.partial_fit(x, names[numbers]), plain.partial_fit(x, numbers))
    with pytest.raises(ValueError, match=r"classes_ must have the shape \(3,\), not \(2,\)"):
        renamed.classes_ = names[:2]
