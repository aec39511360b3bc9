"""Weighted training minimises the weighted objective, at any batch size and any scale of the weights."""

import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import deltaprop as dp
from deltaprop.estimators.tabular.batches import FoldSource
from deltaprop.estimators.tabular.executor import ResourceBudget
from deltaprop.estimators.tabular.presets import PRESETS
from deltaprop.training.samples import Samples
from tests.cases import make_problem

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

SCALES = 1e-300, 1e-40, 1e40, 1e306


@pytest.mark.parametrize("batch_size", [1, 8, 2000])
def test_mean_step_of_an_epoch_is_the_gradient_of_the_weighted_objective(device, batch_size):
    rng, learning_rate, row_count = np.random.default_rng(1), 1e-9, 8000 if batch_size > 8 else 400
    x, y = rng.normal(size=(row_count, 3)), rng.normal(size=row_count)
    weights = np.where(np.arange(row_count) < 2, 5000, rng.random(row_count))
    net = dp.Network([3, 1], output="identity", init="zeros", dtype="float64", seed=0, device=device)
    net.fit(x, y, sample_weight=weights, optimizer=dp.SGD(learning_rate), batch_size=batch_size, epochs=1)
    expected = np.average(x * y[:, None], axis=0, weights=weights)
    assert_allclose(net.weights[0][0] / (learning_rate * row_count / batch_size), expected, rtol=1e-4)


def test_tabular_member_normalises_by_the_mean_weight_of_its_own_rows():
    net, x, y = make_problem([3, 2], 20, output="identity")
    weights, rows = np.arange(1.0, 21) ** 3, np.arange(5)
    budget = ResourceBudget(1, np.inf, np.inf, lambda progress: False)
    samples = Samples(x, y, weights[:, None])
    source = FoldSource(net.engine, PRESETS["fast"], samples, rows, np.random.default_rng(0), budget)
    assert next(source.iter_chunks(net)).mean_weight == pytest.approx(weights[rows].mean())


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("optimizer", [dp.SGD(0.1), dp.LBFGS()])
def test_network_results_do_not_depend_on_the_weight_scale(scale, optimizer):
    def collect_results(weights):
        net, x, y = make_problem([4, 6, 3], 300, "tanh", labels=True, dtype="float32")
        history = net.fit(
            x, y, sample_weight=weights, validation=(x, y, weights), optimizer=optimizer, epochs=3, weight_decay=0.01
        )
        gradient = net.gradient(x, y, 0.1, weights).grad_weights[0].ravel()
        costs = *history.cost, *history.validation_cost, net.cost(x, y, 0.1, weights)
        return [*costs, *net.evaluate(x, y, weights), *gradient]

    weights = np.random.default_rng(2).uniform(0, 9, 300)
    assert_allclose(collect_results(scale * weights), collect_results(weights), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("model_type", [dp.MLPClassifier, dp.MLPRegressor])
def test_unpenalised_mlp_does_not_depend_on_the_weight_scale(scale, model_type):
    def collect_results(weights):
        model = model_type(hidden_layer_sizes=5, alpha=0, early_stopping=True, max_iter=3, random_state=0)
        model.fit(x, y, weights).set_params(early_stopping=False)
        model.partial_fit(x[:90], y[:90], weights[:90]).partial_fit(x[90:], y[90:], weights[90:])
        return [*model.loss_curve_, *model.validation_scores_[:3], *model.coefs_[0].ravel()]

    _, x, y = make_problem([4, 3], 900, labels=True)
    x, weights = x.astype(np.float32), np.random.default_rng(3).uniform(0, 9, 900)
    assert_allclose(collect_results(scale * weights), collect_results(weights), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("early_stopping", [False, True])
def test_balanced_class_weight_gives_the_recall_of_the_bayes_classifier(early_stopping):
    """The classes are unit normals 2 apart, so the balanced optimum has a recall of Φ(1) = 0.84."""
    rng = np.random.default_rng(4)
    y = np.arange(60_000) % 500 == 0
    x = rng.normal(size=(len(y), 1)) + 2 * y[:, None]
    options = {"batch_size": 32, "max_iter": 10, "early_stopping": early_stopping, "validation_fraction": 0.4}
    model = dp.MLPClassifier((), class_weight="balanced", random_state=0, **options).fit(x, y)
    assert model.predict(rng.normal(2, size=(5000, 1))).mean() == pytest.approx(0.84, abs=0.08)


def test_partial_fit_on_small_batches_converges_to_the_weighted_mean():
    """One row in 100 has the target 1 and has 3/4 of the weight."""
    model = dp.MLPRegressor(hidden_layer_sizes=(), solver="sgd", momentum=0, learning_rate_init=0.005, random_state=0)
    y = (np.arange(15_000) % 100 == 50).astype(float)
    for targets in y.reshape(-1, 10):
        model.partial_fit(np.zeros((10, 1)), targets, np.where(targets, 297.0, 1.0))
    assert model.predict([[0]])[0] == pytest.approx(0.75, abs=0.02)


def test_weighted_partial_fit_resumes_exactly_from_a_file_or_a_copy(tmp_path):
    _, x, y = make_problem([4, 2], 40, output="identity")
    model = dp.MLPRegressor(hidden_layer_sizes=3, solver="sgd", random_state=0).partial_fit(x, y, np.full(40, 50.0))
    model.save(tmp_path / "model")
    restored = dp.load(tmp_path / "model"), copy.deepcopy(model)
    model.partial_fit(x, y, np.arange(40.0))
    for other in restored:
        assert_array_equal(other.partial_fit(x, y, np.arange(40.0)).coefs_[0], model.coefs_[0])
