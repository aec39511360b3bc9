"""A fit in pieces equals the fit at once."""

import copy
import pickle

import numpy as np
import pytest
import sklearn.neural_network as theirs
from sklearn.base import clone

import deltaprop as dp
from deltaprop.training.descent import StepRunner

SETTINGS = [
    {},
    {"solver": "sgd", "learning_rate": "invscaling", "learning_rate_init": 0.1},
    {"solver": "sgd", "learning_rate": "adaptive", "n_iter_no_change": 2, "tol": 10},
    {"learning_rate": "cosine", "schedule_epochs": 10, "warmup_epochs": 2, "dropout": 0.2},
    {"early_stopping": True, "validation_fraction": 0.3, "learning_rate_init": 0.2},
]


def classifier(**settings):
    return dp.MLPClassifier(**{"hidden_layer_sizes": 6, "batch_size": 16, "random_state": 0, "max_iter": 10} | settings)


def through_file(model, path):
    model.save(path)
    return dp.load(path)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize(
    "carry",
    [lambda model, path: model, through_file, lambda model, path: pickle.loads(pickle.dumps(model))],
    ids=["memory", "file", "pickle"],
)
def test_five_epochs_twice_equal_ten(settings, carry, x, labels, tmp_path, same_weights):
    uninterrupted = classifier(**settings).fit(x, labels)
    halves = carry(classifier(**settings, max_iter=5, warm_start=True).fit(x, labels), tmp_path / "m").fit(x, labels)
    same_weights(halves, uninterrupted)
    assert halves.n_iter_ == 5
    for name in ("loss_curve_", "validation_scores_", "t_", "best_loss_", "best_validation_score_"):
        assert getattr(halves, name) == getattr(uninterrupted, name), name


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_checkpoint_of_a_killed_fit_resumes_exactly(settings, x, labels, tmp_path, same_weights):
    def kill(model):
        if model.n_iter_ == 7:
            raise SystemExit

    with pytest.raises(SystemExit):
        classifier(**settings, callbacks=[dp.Checkpoint(tmp_path / "m", every=3), kill]).fit(x, labels)
    resumed = dp.load(tmp_path / "m")
    assert (resumed.n_iter_, resumed.callbacks) == (6, None)
    resumed.set_params(warm_start=True, max_iter=4).fit(x, labels)
    same_weights(resumed, classifier(**settings).fit(x, labels))


@pytest.mark.parametrize("settings", [SETTINGS[0], SETTINGS[-1]], ids=str)
def test_ctrl_c_is_raised_again_and_the_model_predicts_and_resumes(settings, x, labels, monkeypatch, same_weights):
    run_steps, calls = StepRunner.run_steps, iter(range(100))

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return run_steps(*arguments)

    monkeypatch.setattr(StepRunner, "run_steps", interrupted)
    model = classifier(**settings, callbacks=[id], warm_start=True)  # A callback makes each epoch a call.
    with pytest.raises(KeyboardInterrupt):
        model.fit(x, labels)
    assert model.n_iter_ == 3
    assert model.predict(x).tolist() == classifier(**settings, max_iter=3).fit(x, labels).predict(x).tolist()
    same_weights(model.set_params(max_iter=7).fit(x, labels), classifier(**settings).fit(x, labels))


@pytest.mark.parametrize("batch_size", [16, 120])
def test_each_partial_fit_is_the_next_epoch_of_scikit_learns_fit(batch_size, x, labels, same_weights):
    model = classifier(batch_size=batch_size)
    for _ in range(4):
        model.partial_fit(x, labels, classes=["fig", "pear", "apple"])
    expected = theirs.MLPClassifier(6, batch_size=batch_size, random_state=0, max_iter=4).fit(x, labels)
    same_weights(model, expected, 1e-12)
    assert (model.loss_curve_, model.t_, model.n_iter_) == (pytest.approx(expected.loss_curve_), 480, 1)


def test_new_learning_rate_is_used_by_the_next_partial_fit(x, y):
    slow = dp.MLPRegressor(solver="sgd", momentum=0, random_state=0).partial_fit(x, y).partial_fit(x, y)
    fast, start = copy.deepcopy(slow), slow.coefs_[0].copy()
    fast.partial_fit(x, y).coefs_ = slow.coefs_
    fast.intercepts_ = slow.intercepts_
    fast.set_params(learning_rate_init=0.003).partial_fit(x, y)
    np.testing.assert_allclose(fast.coefs_[0] - start, 3 * (slow.partial_fit(x, y).coefs_[0] - start), atol=1e-14)


@pytest.mark.parametrize("warm_start", [False, True])
def test_partial_fit_trains_after_early_stopping_on_a_batch_of_one_class(warm_start, x, labels):
    model, figs = classifier(early_stopping=True, warm_start=warm_start).fit(x, labels), x[labels == "fig"]
    with pytest.raises(ValueError, match="does not support early_stopping"):
        model.partial_fit(x, labels)
    before = model.predict_proba(figs)[:, 1].mean()
    model.set_params(early_stopping=False, learning_rate_init=0.05).partial_fit(figs, ["fig"] * len(figs))
    assert model.predict_proba(figs)[:, 1].mean() > before
    assert model.best_loss_ == model.loss_


def test_lbfgs_resumes_from_the_weights(x, y):
    model = dp.MLPRegressor(solver="lbfgs", max_iter=20, warm_start=True, random_state=0)
    assert model.fit(x, y).loss_ > model.fit(x, y).loss_curve_[20] > model.loss_


def test_fit_without_warm_start_begins_anew(x, labels, same_weights):
    model = classifier(early_stopping=True).fit(x[:, :2], labels == "fig").fit(x, labels)
    same_weights(model, clone(model).fit(x, labels))


def test_new_activation_is_used_by_a_warm_start(x, y):
    model = dp.MLPRegressor(max_iter=2, warm_start=True).fit(x, y).set_params(activation="tanh").fit(x, y)
    np.testing.assert_allclose(model.hidden_activations(x), np.tanh(x @ model.coefs_[0] + model.intercepts_[0]))
    assert len(model.loss_curve_) == 4


def test_cosine_over_several_fits_needs_its_horizon(x, labels):
    with pytest.raises(ValueError, match="schedule_epochs"):
        classifier(learning_rate="cosine", warm_start=True).fit(x, labels)
