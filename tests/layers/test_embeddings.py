from functools import partial

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import deltaprop as dp
from deltaprop.analysis.probes import GradientProbe
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.dense import Dense
from deltaprop.layers.embeddings import create_tabular_embedding
from deltaprop.layers.updates import ParameterGroup
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel, TrainState
from tests.cases import EDGE_SIZES
from tests.layers.fitting import fit_layers
from tests.oracle import assert_close


def create_case(n_inputs, embedding, rows, device="cpu", n_jobs=None):
    random = np.random.default_rng(0)
    layers = *embedding, Dense(7, dp.Tanh()), Dense(2)
    net = Architecture(n_inputs, layers, dp.Quadratic(), np.dtype(np.float64))
    parameters = net.allocate_parameters()
    for parameter in net.parameters:
        parameter.view(parameters)[...] = random.normal(0, 0.4, parameter.view(parameters).shape)
    x, y = random.uniform(-0.1, 1.1, (rows, n_inputs)), random.normal(size=(rows, 2))
    model = TrainableModel(Engine(net, {}, device, n_jobs), TrainState.create_initial(parameters, random))
    return model, Samples.from_inputs(net, {}, x).with_targets(net, y)


def get_parameters(model):
    return {p.name: p.view(model.train_state.parameters) for p in model.engine.net.parameters}


def compute_reference_outputs(p, x):
    """Each embedding interpolates linearly between bin edges, and is centered by the trapezoid rule."""
    columns = list(x.T)
    for column, bin_weights in enumerate(p.get("bin_weights", ())):
        edges = np.linspace(0, 1, len(bin_weights) + 1)
        heights = anp.concatenate([np.zeros(1), anp.cumsum(bin_weights)])
        basis = np.stack([np.interp(x[:, column], edges, unit) for unit in np.eye(len(edges))], axis=1)
        columns[column] = anp.dot(basis, heights) - anp.mean(heights[1:] + heights[:-1]) / 2
    hidden = anp.tanh(anp.dot(anp.stack(columns, axis=1) * p["scales"].T, p["weights.0"].T) + p["biases.0"])
    return anp.dot(hidden, p["weights.1"].T) + p["biases.1"]


def compute_reference_cost(p, samples):
    return anp.sum((compute_reference_outputs(p, samples.x) - samples.y) ** 2) / 2 / len(samples)


def compute_gradients(model, samples):
    engine, parameters = model.engine, model.train_state.parameters
    means = engine.compute_mean_gradients(parameters, samples, engine.sum_gradients(parameters, samples)[1], 0.0)
    return dict(zip(engine.net.parameters_by_name, means, strict=True))


@settings(max_examples=15)
@given(n_inputs=EDGE_SIZES, n_unembedded=st.integers(0, 20), bins=st.integers(1, 9), rows=st.integers(1, 9))
def test_outputs_and_gradients_agree_with_autograd(device, n_inputs, n_unembedded, bins, rows):
    model, samples = create_case(
        n_inputs, create_tabular_embedding(max(n_inputs - n_unembedded, 0), bins), rows, device
    )
    assert_close(
        model.engine.predict(model.train_state.parameters, samples),
        compute_reference_outputs(get_parameters(model), samples.x),
    )
    actual = compute_gradients(model, samples)
    for name, expected in autograd.grad(compute_reference_cost)(get_parameters(model), samples).items():
        assert_close(actual[name], expected, name=name)


def test_gradients_agree_with_central_differences(device):
    model, samples = create_case(5, create_tabular_embedding(3, 6), 20, device)
    costs = partial(model.engine.compute_costs, model.train_state.parameters, samples)
    probe = GradientProbe(lambda: costs().mean(), np.random.default_rng(0), 1e-7)
    assert (
        max(
            probe.measure_error(get_parameters(model)[k], g).value for k, g in compute_gradients(model, samples).items()
        )
        < 1e-7
    )


@pytest.mark.parametrize("clip_norm", [None, 1e9])
def test_parameter_group_sets_learning_rate_and_lasso(device, clip_norm):
    model, samples = create_case(5, create_tabular_embedding(3, 6), 20, device)
    before, gradients = get_parameters(model), autograd.grad(compute_reference_cost)(get_parameters(model), samples)
    parameter_groups = ParameterGroup("scales", 6.0, lasso=0.01), ParameterGroup("bin_weights", 0.5)
    fit_layers(model, samples, dp.SGD(0.1), None, 1, clip_norm=clip_norm, parameter_groups=parameter_groups)
    gradients["scales"], gradients["bin_weights"] = (
        6 * (gradients["scales"] + 0.01 * np.sign(before["scales"])),
        gradients["bin_weights"] / 2,
    )
    for name, after in get_parameters(model).items():
        assert_close(after, before[name] - 0.1 * gradients[name], name=name)


def test_regularization_scale_multiplies_the_dropout_rate(device):
    (scaled, samples), (unscaled, _) = (create_case(5, create_tabular_embedding(3), 20, device) for _ in range(2))
    fit_layers(scaled, samples, dp.SGD(0.1), 5, 2, dropout=0.5, regularization_scale=0.25)
    fit_layers(unscaled, samples, dp.SGD(0.1), 5, 2, dropout=0.125)
    assert_close(get_parameters(scaled)["bin_weights"], get_parameters(unscaled)["bin_weights"])


def test_results_are_bitwise_equal_for_any_thread_count(forced_workers):
    (one, samples), (three, _) = (
        create_case(19, create_tabular_embedding(12), 300, n_jobs=n_jobs) for n_jobs in (1, 3)
    )
    for model in one, three:
        fit_layers(model, samples, dp.Adam(0.01), 70, 2)
    np.testing.assert_equal(get_parameters(one), get_parameters(three))
