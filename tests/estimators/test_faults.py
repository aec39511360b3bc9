"""Bad input, and training that goes wrong."""

import copy

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import sklearn.neural_network as theirs
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import r2_score

import deltaprop as dp


def corrupt_row(array, value=np.nan):
    array = np.array(array, float)
    array[[57, 90]] = value
    return array


REFUSALS = {
    "(?s)Input X contains NaN.*row 57": lambda x, labels: (corrupt_row(x), labels),
    "(?s)Input X contains infinity.*row 57": lambda x, labels: (corrupt_row(x, np.inf)[:100], labels[:100]),
    "(?s)X contains NaN.*row 57": lambda x, labels: (scipy.sparse.csc_array(corrupt_row(x)), labels),
    "(?s)NaN.*row 57": lambda x, labels: (corrupt_row(x).tolist(), labels),
    "(?s)y contains NaN.*row 57": lambda x, labels: (x, corrupt_row(labels == "fig")),
    "X has 3 features, but MLPClassifier is expecting 4": lambda x, labels: (x[:, :3], labels),
    "Expected 2D array": lambda x, labels: (x[:, 0], labels),
    "0 sample": lambda x, labels: (x[:0], labels[:0]),
    "inconsistent numbers of samples": lambda x, labels: (x, labels[1:]),
    "(?s)classes.*pear.*kiwi": lambda x, labels: (x, np.where(labels == "fig", "kiwi", labels)),
    "sample_weight": lambda x, labels: (x, labels, corrupt_row(np.ones(120), -1)),
}


@pytest.mark.parametrize("message", REFUSALS)
@pytest.mark.parametrize(("method", "early_stopping"), [("fit", False), ("fit", True), ("partial_fit", False)])
def test_refused_call_names_the_fault_and_changes_nothing(message, method, early_stopping, x, labels, tmp_path):
    model = dp.MLPClassifier(5, batch_size=32, max_iter=3, warm_start=True, early_stopping=early_stopping)
    model.fit(x, labels).save(tmp_path / "before")
    with pytest.raises(ValueError, match=message):
        getattr(model, method)(*REFUSALS[message](x, labels))
    model.save(tmp_path / "after")
    assert (tmp_path / "after").read_bytes() == (tmp_path / "before").read_bytes()


def test_refused_new_fit_keeps_the_old_model_or_none(x, y):
    model = dp.MLPRegressor(max_iter=2)
    with pytest.raises(ValueError, match=r"(?s)y contains NaN.*row 57"):
        model.fit(x, corrupt_row(y))
    with pytest.raises(NotFittedError):
        model.predict(x)
    assert not hasattr(model, "n_features_in_")
    before = model.fit(x, y).predict(x)
    with pytest.raises(ValueError, match="X contains NaN"):
        model.fit(corrupt_row(x[:, :2]), y)
    np.testing.assert_array_equal(model.predict(x), before)


@pytest.mark.parametrize(
    "bad", [corrupt_row, lambda x: x[0], lambda x: x[:, :3], lambda x: x[:0], lambda x: x + 1j, lambda x: x[:, :, None]]
)
def test_predict_gives_scikit_learns_error(bad, x, y):
    messages = []
    for module in dp, theirs:
        with pytest.raises(ValueError) as caught:  # noqa: PT011
            module.MLPRegressor(max_iter=1).fit(x, y).predict(bad(x))
        messages.append(str(caught.value))
    assert messages[0].startswith(messages[1])


def test_warm_start_names_other_targets_or_sizes(x, y):
    model = dp.MLPRegressor(hidden_layer_sizes=5, max_iter=1, warm_start=True).fit(x, y)
    with pytest.raises(ValueError, match="y has 2 targets, but the model was fitted on 1"):
        model.fit(x, x[:, :2])
    with pytest.raises(ValueError, match=r"is \(6,\), but the model was fitted with \(5,\)"):
        model.set_params(hidden_layer_sizes=6).fit(x, y)


def test_partial_fit_needs_the_same_classes_throughout(x, labels):
    model = dp.MLPClassifier()
    with pytest.raises(ValueError, match="classes must be passed"):
        model.partial_fit(x, labels)
    with pytest.raises(ValueError, match=r"column indices, \[0 1 2 3\]"):
        model.partial_fit(x, x > 0, classes=[0, 1])
    model.partial_fit(x, labels == "fig", classes=[0, 1, 2])
    with pytest.raises(ValueError, match="not the same as on last call"):
        model.partial_fit(x, labels == "fig", classes=[0, 1])
    for label in 3, -1, 0.5, "fig":
        with pytest.raises(ValueError, match=r"classes not in|Unknown label type"):
            model.partial_fit(x[:1], np.array([label]))
    with pytest.raises(ValueError, match="one label for each row"):
        model.partial_fit(x, x[:, :3] > 0)


def test_divergence_names_the_rate_and_leaves_finite_weights(x, y):
    model = dp.MLPRegressor(solver="sgd", learning_rate_init=50, random_state=0)
    with pytest.raises(ValueError, match=r"diverged.*learning_rate_init=50"):
        model.fit(x, y)
    assert all(np.isfinite(w).all() for w in model.coefs_)
    assert model.n_iter_ == len(model.loss_curve_) > 0


def test_divergence_with_early_stopping_warns_and_keeps_the_best_weights(x, y):
    model = dp.MLPRegressor(solver="sgd", learning_rate_init=1, early_stopping=True, n_iter_no_change=200)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        model.set_params(activation="identity", random_state=0).fit(x, y, X_val=x, y_val=y)
    assert np.isnan(model.validation_scores_[-1])
    assert r2_score(y, model.predict(x)) == pytest.approx(np.nanmax(model.validation_scores_))


def test_divergence_in_the_first_epoch_with_early_stopping_keeps_the_first_weights(x, y):
    model = dp.MLPRegressor(solver="sgd", learning_rate_init=1e9, batch_size=2, early_stopping=True, random_state=0)
    with pytest.warns(ConvergenceWarning, match="diverged"):
        model.fit(x, y)
    assert np.isnan(model.validation_scores_).tolist() == [True]
    assert abs(model.coefs_[0]).max() < 1


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_lbfgs_finds_the_least_squares_of_several_small_targets(scale, x):
    targets = scale * (np.sin(x[:, :3]) + x[:, 1:])
    model = dp.MLPRegressor(hidden_layer_sizes=(), solver="lbfgs", alpha=0, tol=1e-10, random_state=0).fit(x, targets)
    design = np.c_[x, np.ones(len(x))]
    best = design @ np.linalg.lstsq(design, targets)[0]
    np.testing.assert_allclose(model.predict(x), best, atol=1e-6 * scale)
    assert model.loss_ == pytest.approx(np.mean((best - targets) ** 2) / 2)
    assert model.network_.history.stop_reason.startswith("Converged")


def test_lbfgs_that_starts_at_a_minimum_reports_scikit_learns_loss(x):
    ours, expected = (m.MLPRegressor(solver="lbfgs", tol=99, alpha=1, random_state=0).fit(x, x) for m in (dp, theirs))
    assert (ours.n_iter_, ours.loss_) == (expected.n_iter_, pytest.approx(expected.loss_))


@pytest.mark.parametrize("limit", ["max_iter", "max_fun"])
def test_lbfgs_warns_at_its_limit(limit, x, y):
    with pytest.warns(ConvergenceWarning, match="limit of 5") as caught:
        model = dp.MLPRegressor(solver="lbfgs", **{limit: 5}).fit(x, y)
    assert (model.n_iter_ <= 5, caught[0].filename) == (True, __file__)


def test_batch_of_zero_weights_is_a_step_of_nothing(x, y, same_weights):
    model = dp.MLPRegressor(solver="sgd", momentum=0, batch_size=40, shuffle=False, max_iter=3, random_state=0)
    model.set_params(alpha=0)
    without = copy.copy(model).set_params(learning_rate_init=0.0015).fit(x[40:], y[40:])  # The mean weight is 2/3.
    same_weights(model.fit(x, y, np.arange(120) >= 40), without, 1e-14)
    assert np.isfinite(model.loss_curve_).all()


@pytest.mark.parametrize("scoring", [None, "neg_log_loss"])
def test_frame_with_early_stopping_gives_no_warning_and_must_keep_its_columns(scoring, x, labels):
    frame = pd.DataFrame(x, columns=list("abcd"), index=np.arange(120)[::-1])
    model = dp.MLPClassifier(early_stopping=True, validation_fraction=0.3, max_iter=3, scoring=scoring)
    model.fit(frame, pd.Series(labels, frame.index))
    with pytest.raises(ValueError, match="same order"):
        model.predict(frame[list("bacd")])
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        model.predict(x)
    assert not hasattr(model.fit(x, labels), "feature_names_in_")


@pytest.mark.parametrize("model_type", [dp.MLPClassifier, dp.MLPRegressor])
@pytest.mark.parametrize("name", ["X", "y", "sample_weight"])
def test_masked_value_raises_in_fit_and_score(model_type, name, x, y):
    arguments = {"X": x, "y": (y > 0).astype(int), "sample_weight": np.ones(120)}
    arguments[name] = np.ma.array(arguments[name], mask=False)
    model = model_type(max_iter=1).fit(**arguments)
    arguments[name][41] = np.ma.masked
    validation = {f"{key}_val": value for key, value in arguments.items()}
    for call in model.fit, model.partial_fit, model.score, lambda **_: model.fit(x, y > 0, **validation):
        with pytest.raises(ValueError, match=f"{name} has a masked value in row 41"):
            call(**arguments)


def test_list_of_masked_rows_raises_in_predict(x, y):
    with pytest.raises(ValueError, match="X has a masked value in row 9"):
        dp.MLPRegressor(max_iter=1).fit(x, y).predict(list(np.ma.masked_equal(x, x[9, 2])))


def test_overflow_in_training_raises_scikit_learns_message(x, y):
    with pytest.raises(ValueError, match="Solver produced non-finite parameter weights. The input data may contain"):
        dp.MLPRegressor(random_state=0).fit(1e300 * x, y)


def test_class_too_small_to_stratify_is_named_by_its_label(x):
    with pytest.raises(ValueError, match=r"too few members are: \['fraud'\]"):
        dp.MLPClassifier(early_stopping=True).fit(x, ["valid"] * 119 + ["fraud"])


def test_gaussian_loss_is_rejected_by_name():
    with pytest.raises(ValueError, match="two outputs for each target"):
        dp.MLPRegressor(loss=dp.GaussianNLL()).fit([[0], [1]], [[0, 1], [1, 2]])
