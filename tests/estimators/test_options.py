"""What the estimators have beyond scikit-learn's."""

import numpy as np
import pytest
import scipy.special
import sklearn.neural_network as theirs
from numpy.testing import assert_allclose
from sklearn import metrics
from sklearn.model_selection import train_test_split
from sklearn.utils.class_weight import compute_sample_weight

import deltaprop as dp

SHORT = {"hidden_layer_sizes": 6, "batch_size": 32, "max_iter": 5, "random_state": 0}
FULL_BATCH = SHORT | {"batch_size": 120}  # Weighted mini-batches differ from scikit-learn's.


@pytest.mark.parametrize("class_weight", ["balanced", {"fig": 5, "pear": 0.2}])
def test_class_weight_is_a_weight_for_each_row(class_weight, x, labels, same_weights):
    expected = theirs.MLPClassifier(**FULL_BATCH).fit(x, labels, compute_sample_weight(class_weight, labels))
    same_weights(dp.MLPClassifier(**FULL_BATCH, class_weight=class_weight).fit(x, labels), expected, 1e-12)


def test_class_weight_of_two_classes_multiplies_sample_weight(x, y, same_weights):
    weights = abs(x[:, 0])
    expected = theirs.MLPClassifier(**FULL_BATCH).fit(x, y > 1, weights * np.where(y > 1, 3, 1))
    same_weights(dp.MLPClassifier(**FULL_BATCH, class_weight={True: 3}).fit(x, y > 1, weights), expected, 1e-12)


def test_class_weight_that_cannot_be_meant_is_refused(x, labels):
    with pytest.raises(ValueError, match="kiwi"):
        dp.MLPClassifier(class_weight={"kiwi": 2}).fit(x, labels)
    with pytest.raises(ValueError, match="multilabel"):
        dp.MLPClassifier(class_weight="balanced").fit(x, x > 0)
    with pytest.raises(ValueError, match="one batch"):
        dp.MLPClassifier(class_weight="balanced").partial_fit(x, labels, classes=labels)


def test_validation_set_without_early_stopping_is_only_recorded(x, same_weights):
    settings, targets = SHORT | {"max_iter": 40, "n_iter_no_change": 2, "learning_rate_init": 0.01}, x[:, :2]
    model = dp.MLPRegressor(**settings).fit(x, targets, X_val=x, y_val=-targets)
    same_weights(model, theirs.MLPRegressor(**settings).fit(x, targets), 1e-10)
    assert np.argmax(model.validation_scores_) < 10 < model.n_iter_
    assert model.validation_scores_[-1] == pytest.approx(metrics.r2_score(-targets, model.predict(x)))
    assert model.validation_loss_curve_[-1] == pytest.approx(np.mean((model.predict(x) + targets) ** 2) / 2)
    assert (model.best_validation_score_, model.best_loss_) == (None, min(model.loss_curve_))


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize(
    "scoring", [None, "neg_log_loss", lambda model, x, y, sample_weight: -abs(model.coefs_[0]).max()]
)
def test_early_stopping_on_the_users_set_ends_with_its_best_weights(solver, scoring, x, labels):
    held_out, weights, scores = (x[:40], np.roll(labels[:40], 1)), abs(x[:40, 0]), []

    def score(model):
        return metrics.check_scoring(model, scoring)(model, *held_out, sample_weight=weights)

    model = dp.MLPClassifier(**SHORT, solver=solver, early_stopping=True, n_iter_no_change=3, scoring=scoring)
    model.set_params(max_iter=99, learning_rate_init=0.05, callbacks=[lambda model: scores.append(score(model))])
    model.fit(x, labels, X_val=held_out[0], y_val=held_out[1], sample_weight_val=weights)
    assert model.validation_scores_ == pytest.approx(scores)
    assert score(model) == pytest.approx(model.best_validation_score_) == max(scores) > scores[-1]
    assert model.n_iter_ < 99


def test_scoring_rates_the_rows_that_are_split_off(x, y):
    model = dp.MLPRegressor(**SHORT, early_stopping=True, scoring="neg_mean_absolute_error").fit(x, y)
    random = np.random.RandomState(0)
    random.uniform(size=4 * 6 + 6 + 6 + 1)
    _, x_val, _, y_val = train_test_split(x, y, test_size=0.1, random_state=random)
    assert model.best_validation_score_ == pytest.approx(-abs(model.predict(x_val) - y_val).mean())


def test_half_a_validation_set_or_a_bad_one_is_refused(x, y):
    with pytest.raises(ValueError, match="both X_val and y_val"):
        dp.MLPRegressor().fit(x, y, X_val=x)
    with pytest.raises(ValueError, match="X_val contains NaN"):
        dp.MLPRegressor().fit(x, y, X_val=x * np.nan, y_val=y)
    with pytest.raises(ValueError, match=r"y_val.*has classes not in"):
        dp.MLPClassifier().fit(x, y > 0, X_val=x, y_val=np.full(len(x), 2))
    with pytest.raises(ValueError, match="at least 2 rows"):
        dp.MLPRegressor(early_stopping=True).fit(x, y, X_val=x[:1], y_val=y[:1])


def test_sigmoid_as_an_object_starts_as_by_its_name(x, y, same_weights):
    expected = theirs.MLPRegressor(**SHORT, activation="logistic").fit(x, y)
    same_weights(dp.MLPRegressor(**SHORT, activation=dp.Sigmoid()).fit(x, y), expected, 1e-12)


class Softsign(dp.Activation):
    def value(self, xp, z):
        return z / (1 + xp.abs(z))

    def slope(self, xp, z, a):
        return (1 - xp.abs(a)) ** 2


def test_each_layer_has_its_own_activation(x, labels):
    model = dp.MLPClassifier((5, 4, 3), ["logistic", Softsign(), "silu"], max_iter=2).fit(x, labels)
    a = x
    for l, function in enumerate([scipy.special.expit, lambda z: z / (1 + abs(z)), lambda z: z / (1 + np.exp(-z))]):
        a = function(a @ model.coefs_[l] + model.intercepts_[l])
        assert_allclose(model.hidden_activations(x, l), a)
    assert_allclose(model.hidden_activations(x), a)
    with pytest.raises(ValueError, match="no layer 3"):
        model.hidden_activations(x, 3)
    assert dp.check_gradients(model.network_, x, model.classes_.searchsorted(labels)).passed


def test_jacobian_equals_central_differences(x, labels):
    model = dp.MLPClassifier(5, "gelu", max_iter=2).fit(x, labels)
    slopes = [(model.predict_proba(x + h) - model.predict_proba(x - h)) / 2e-6 for h in 1e-6 * np.eye(4)]
    assert_allclose(model.jacobian(x), np.stack(slopes, axis=2), atol=1e-8)


@pytest.mark.parametrize(
    ("settings", "loss"),
    [
        ({"loss": "absolute_error"}, metrics.mean_absolute_error),
        ({"loss": dp.Absolute()}, metrics.mean_absolute_error),
        ({"loss": "quantile", "quantile": 0.9}, lambda y, a: metrics.mean_pinball_loss(y, a, alpha=0.9)),
        ({"loss": "huber", "huber_delta": 0.3}, lambda y, a: scipy.special.huber(0.3, y - a).mean()),
    ],
)
def test_loss_is_the_one_named(settings, loss, x):
    model = dp.MLPRegressor(**settings, alpha=0, solver="lbfgs", max_iter=5).fit(x, x[:, :2])
    assert model.loss_ == pytest.approx(loss(x[:, :2], model.predict(x)))


def test_label_smoothing_bounds_the_confidence():
    model = dp.MLPClassifier((), solver="lbfgs", alpha=0, tol=1e-9, label_smoothing=0.3).fit(np.eye(3), [0, 1, 2])
    assert_allclose(model.predict_proba(np.eye(3)), 0.7 * np.eye(3) + 0.1, atol=1e-6)


def step_of(x, y, **settings):
    """The weights before one step of plain SGD at rate 0.1, and the step."""
    model = dp.MLPRegressor(solver="sgd", momentum=0, learning_rate_init=1e-300, random_state=0).partial_fit(x, y)
    before = np.concatenate([w.ravel() for w in model.coefs_ + model.intercepts_])
    model.set_params(learning_rate_init=0.1, **settings).partial_fit(x, y)
    return before, np.concatenate([w.ravel() for w in model.coefs_ + model.intercepts_]) - before


def test_clipping_decay_warm_up_and_dropout_change_the_step_as_defined(x, y):
    weights, plain = step_of(x, y)
    assert_allclose(step_of(x, y, clip_norm=0.01)[1], 0.001 * plain / np.linalg.norm(plain), atol=1e-9)
    assert_allclose((step_of(x, y, decoupled_weight_decay=0.5)[1] - plain)[:500], -0.05 * weights[:500])
    assert_allclose(step_of(x, y, learning_rate="cosine", warmup_epochs=2)[1], plain / 4, atol=1e-15)
    idle_units = [(step_of(x[:1], y[:1], dropout=fraction)[1][500:600] == 0).sum() for fraction in (0, 0.9)]
    assert idle_units[0] < 75 < idle_units[1]


@pytest.mark.parametrize("last", [3, np.int64(3)], ids=["Python's", "NumPy's"])
def test_callback_that_returns_true_stops_the_fit(last, x, y):
    assert dp.MLPRegressor(callbacks=[lambda model: model.n_iter_ == last]).fit(x, y).n_iter_ == 3


def test_progress_is_shown_only_if_asked_for(x, y, capsys, monkeypatch):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    dp.MLPRegressor(**SHORT).fit(x, y)
    assert capsys.readouterr().err == ""
    dp.MLPRegressor(**SHORT, progress=True).fit(x, y)
    assert "epoch 5/5" in capsys.readouterr().err


def test_n_jobs_limits_the_threads_of_fit_and_predict(x, y, forced_workers):
    model = dp.MLPRegressor(**SHORT, n_jobs=1).fit(x, y)
    model.predict(x)
    assert not forced_workers
    model.set_params(n_jobs=2).predict(x)
    assert forced_workers == {1}


def test_every_device_follows_scikit_learn(device, x, labels, same_weights):
    model = dp.MLPClassifier(**SHORT, device=device).fit(x, labels)
    assert model.network_.device == device
    same_weights(model, theirs.MLPClassifier(**SHORT).fit(x, labels), 1e-12)


def test_the_regressor_takes_a_cost_by_the_networks_name_for_it(x, y, same_weights):
    same_weights(*(dp.MLPRegressor(loss, max_iter=2, random_state=0).fit(x, y) for loss in ("absolute", dp.Absolute())))
