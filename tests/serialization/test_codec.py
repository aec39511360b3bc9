"""Pickles and copies, which every model derives from `state` and `from_state`."""

import copy
import pickle

import numpy as np
import pytest

import deltaprop as dp

X = np.random.default_rng(0).normal(size=(40, 3))


class CustomClassifier(dp.MLPClassifier):
    def __init__(self, width=4):
        super().__init__((width,), random_state=0)
        self.width = width


MODEL_FACTORIES = {
    "network": lambda: dp.Network([3, 2], seed=0),
    "subclass": lambda: CustomClassifier().partial_fit(X, X[:, 0] > 0, classes=[False, True]),
    "autoencoder": lambda: dp.SparseAutoencoder(6, dp.TopK(2), max_iter=1, random_state=0).fit(X),
}


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_pickle_and_copy_keep_class_arrays_and_user_attributes(name):
    model = MODEL_FACTORIES[name]()
    model.note = ["kept"]
    content = pickle.dumps(model)
    for module in (b"estimators.rows", b"estimators.labels", b"training.state", b"deltaprop.layers"):
        assert module not in content
    for clone in pickle.loads(content), copy.deepcopy(model):
        assert (type(clone), clone.note) == (type(model), ["kept"])
        np.testing.assert_equal(clone.state()[1], model.state()[1])
