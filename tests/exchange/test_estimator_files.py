import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deltaprop as dp
from deltaprop.cli.app import run

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

X = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 3)), columns=["a", "b", "猫"])
CODES = np.arange(60) % 3


class Cube(dp.Activation):
    def value(self, xp, z):
        return z * z * z

    def slope(self, xp, z, a):
        return 3 * z * z


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (dp.MLPClassifier((4, 3), ("tanh", dp.ELU(0.5)), class_weight={1: 2.5}, n_iter_no_change=np.inf), CODES),
        (dp.MLPClassifier(np.int64(4), early_stopping=True, scoring="f1_macro"), np.array(["x", "y", "zz"])[CODES]),
        (dp.MLPClassifier([4], solver="lbfgs"), pd.Series(["x", "y"] * 30)),
        (dp.MLPClassifier(), CODES > 0),
        (dp.MLPClassifier(), CODES.astype("datetime64[D]")),
        (dp.MLPClassifier(), X > 0),
        (dp.MLPRegressor(dp.Huber(2), alpha=np.float64(0.5)), X),
        (dp.MLPRegressor("poisson", solver="sgd"), CODES),
    ],
)
def test_file_keeps_parameters_and_fitted_attributes(model, y, tmp_path):
    model.set_params(max_iter=3).fit(X, y).save(tmp_path / "m")
    loaded = dp.load(tmp_path / "m")
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    assert_array_equal(loaded.predict(X), model.predict(X), strict=True)
    for name in dir(model):
        if name.endswith("_") and not name.startswith(("_", "network")):
            np.testing.assert_equal(getattr(loaded, name), getattr(model, name), err_msg=name)


def test_random_state_instance_resumes_its_sequence(tmp_path):
    model = dp.MLPRegressor(max_iter=2, random_state=np.random.RandomState(np.random.PCG64(1))).fit(X, CODES)
    model.save(tmp_path / "m")
    assert_array_equal(dp.load(tmp_path / "m").fit(X, CODES).predict(X), model.fit(X, CODES).predict(X))


def test_custom_activation_must_be_passed_to_load(tmp_path):
    model = dp.MLPRegressor(activation=Cube(), max_iter=2).fit(X, CODES)
    model.save(tmp_path / "m")
    with pytest.raises(ValueError, match="Cube"):
        dp.load(tmp_path / "m")
    loaded = dp.load(tmp_path / "m", formulas=iter([Cube()]), n_jobs=1)
    assert_array_equal(loaded.predict(X), model.predict(X))
    assert (type(loaded.activation), loaded.n_jobs) == (Cube, 1)


def test_scoring_function_must_be_set_again(tmp_path):
    dp.MLPRegressor(max_iter=2, early_stopping=True, scoring=lambda *_: 0).fit(X, CODES).save(tmp_path / "m")
    with pytest.raises(ValueError, match="not saved: set it again"):
        dp.load(tmp_path / "m").fit(X, CODES)


def test_pickle_contains_no_processor_specific_state(tmp_path):
    content = pickle.dumps(dp.MLPClassifier(max_iter=2).partial_fit(X, CODES, classes=[0, 1, 2]))
    for made_for_the_processor in b"backends", b"Architecture", b"TrainState":
        assert made_for_the_processor not in content


@pytest.mark.parametrize("names", [["no", "yes"], ["c", "b", "a"]])
def test_command_line_predicts_with_an_estimators_file(names, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    x, y = X.to_numpy(), np.array(names)[X.to_numpy()[:, : len(names)].argmax(axis=1)]
    model = dp.MLPClassifier(max_iter=30, random_state=0).fit(x, y)
    model.save("m")
    np.save("x.npy", x)
    assert run(["predict", "m", "x.npy"]) == 0
    assert capsys.readouterr().out.split() == model.predict(x).tolist()
    assert run(["inspect", "m", "--out", "m.html"]) == 0


@pytest.mark.parametrize("name", ["mlp-classifier-1", "mlp-regressor-1"])
def test_file_of_an_earlier_version_predicts_and_resumes_identically(device, name):
    """Never write these files anew. The NumPy back end computed the figures, before and after a further fit."""
    path = Path(__file__).parent / "saved" / name
    model = dp.load(path.with_suffix(".safetensors"), device=device)
    kept = json.loads(path.with_suffix(".json").read_text())
    x, outputs = pd.DataFrame(kept["x"]), getattr(model, "predict_proba", model.predict)
    assert model.score(x, kept["y"]) == pytest.approx(kept["score"])
    assert_allclose(outputs(x), kept["outputs"], rtol=0, atol=1e-12)
    # Version 1 divided each batch by its own weight sum, so weighted steps are only similar.
    tolerance = 0.03 if getattr(model, "class_weight", None) else 1e-10
    assert_allclose(model.fit(x, kept["y"]).loss_curve_, kept["next_loss_curve"], rtol=tolerance)
    assert_allclose(outputs(x), kept["next_outputs"], rtol=0, atol=tolerance)
