import numpy as np
import pandas as pd
import pytest
import sklearn.neural_network as theirs
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.exceptions import NotFittedError

import deltaprop as dp

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b", "c"])
CODES = X.to_numpy().argmax(axis=1)


@pytest.mark.parametrize(("source", "convert", "goal"), [(theirs, dp.from_sklearn, dp), (dp, dp.to_sklearn, theirs)])
@pytest.mark.parametrize(
    ("name", "settings", "y"),
    [
        ("MLPClassifier", {"activation": "logistic"}, np.array(["x", "y", "z"])[CODES]),
        ("MLPClassifier", {"early_stopping": True}, CODES > 0),
        ("MLPClassifier", {"hidden_layer_sizes": ()}, (X > 0).to_numpy()),
        ("MLPRegressor", {"solver": "lbfgs", "activation": "tanh"}, X),
        ("MLPRegressor", {"loss": "poisson", "solver": "sgd"}, CODES),
    ],
)
def test_converted_model_predicts_the_same_and_resumes_training(source, convert, goal, name, settings, y, tmp_path):
    original = getattr(source, name)(**settings, max_iter=5, random_state=0, warm_start=True).fit(X, y)
    model, method = convert(original), "predict" if name == "MLPRegressor" else "predict_proba"
    assert type(model) is getattr(goal, name)
    if goal is dp:
        model.save(tmp_path / "m")
        model = dp.load(tmp_path / "m")
    before = getattr(original, method)(X)
    assert_allclose(getattr(model, method)(X), before, strict=True)
    assert model.score(X, y) == pytest.approx(original.score(X, y))
    for attribute in ("n_iter_", "t_", "loss_", "out_activation_", "feature_names_in_", "loss", "solver"):
        assert_array_equal(getattr(model, attribute), getattr(original, attribute))
    assert model.loss_curve_ == getattr(original, "loss_curve_", [])
    assert model.fit(X, y).loss_ < original.loss_
    assert_array_equal(getattr(original, method)(X), before)


def test_explain_gives_the_derivative_of_scikit_learns_loss():
    x = X.to_numpy()
    model = theirs.MLPClassifier((4, 3), "tanh", max_iter=5, random_state=0).fit(x, CODES)
    total, losses = dp.explain(dp.from_sklearn(model).network_, x[0], CODES[0], weight=(0, 3, 1)).total, []
    for step in 1e-6, -2e-6:
        model.coefs_[0][1, 3] += step
        losses.append(-model.predict_log_proba(x[:1])[0, CODES[0]])
    assert total == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-5)


def test_to_sklearn_drops_unsupported_training_options():
    model = dp.MLPRegressor("huber", 5, ["sigmoid"], learning_rate="cosine", dropout=0.1, max_iter=3).fit(X, CODES)
    converted = dp.to_sklearn(model)
    assert_allclose(converted.predict(X), model.predict(X))
    assert len(converted.partial_fit(X, CODES).loss_curve_) == 4


def test_unconvertible_model_is_rejected():
    with pytest.raises(ValueError, match="this model has gelu"):
        dp.to_sklearn(dp.MLPRegressor(activation="gelu", max_iter=1).fit(X, CODES))
    with pytest.raises(NotFittedError):
        dp.from_sklearn(theirs.MLPRegressor())
    with pytest.raises(TypeError, match="not deltaprop's MLPRegressor"):
        dp.from_sklearn(dp.MLPRegressor())
    with pytest.raises(TypeError, match="not sklearn's MLPRegressor"):
        dp.to_sklearn(theirs.MLPRegressor())


def test_assigned_weights_and_output_activation_are_converted():
    x, model = X.to_numpy(), theirs.MLPRegressor()
    model.coefs_, model.intercepts_ = [x[:3, :2], x[3:5, :1]], [x[5, :2], x[6, :1]]
    model.n_layers_, model.n_outputs_, model.out_activation_ = 3, 1, "exp"
    converted = dp.from_sklearn(model)
    assert_allclose(converted.predict(x), model.predict(x), strict=True)
    assert converted.partial_fit(x, CODES).t_ == 60
    model.out_activation_ = "relu"
    with pytest.raises(ValueError, match="out_activation_ is 'relu'"):
        dp.from_sklearn(model)


def test_renamed_classes_keep_their_indices():
    model = dp.MLPClassifier(max_iter=20, random_state=0).fit(X, CODES)
    expected = np.array(["z", "x", "y"])[model.predict(X)]
    model.classes_ = ["z", "x", "y"]
    assert_array_equal(dp.to_sklearn(model).predict(X), expected)
