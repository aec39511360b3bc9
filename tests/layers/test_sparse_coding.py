"""Costs and gradients of every autoencoder, compared with autograd on the objectives as published."""

from dataclasses import replace

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from autograd.tracer import getval
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import norm

import deltaprop as dp
from deltaprop.formulas.sparsity import SPARSITIES
from deltaprop.layers.autoencoder import create_autoencoder
from deltaprop.layers.updates import ParameterGroup
from deltaprop.training.autoencoding import AutoencoderEngine, create_target_scaling
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel, TrainState
from tests.cases import EDGE_SIZES
from tests.layers.fitting import fit_layers
from tests.oracle import assert_close

INSTANCES = [
    dp.KL(0.2, 1.5),
    dp.L1(0.3),
    dp.TopK(3),
    dp.BatchTopK(3),
    dp.JumpReLU(0.3, bandwidth=0.8),
    dp.MatryoshkaBatchTopK(3),
    dp.JumpReLU(0.3, bandwidth=0.8, target_l0=2.5),
]
DEAD_AFTER = 50.0
TARGET_MEAN, TARGET_SCALE = 7.0, 3.0


def test_every_sparsity_is_covered():
    assert {type(sparsity) for sparsity in INSTANCES} == set(SPARSITIES.values())


def create_case(
    sparsity, width, latents, rows, device="cpu", n_jobs=None, decoder="linear", uses_auxk=False,
    target_width=0, skip_connection=False,
):  # fmt: skip
    random = np.random.default_rng(0)
    net = dp.SparseAutoencoder(latents, sparsity, decoder=decoder, dtype="float64")._create_architecture(width)
    if target_width:
        net = create_autoencoder(
            (width, latents, target_width), net.activations, net.cost, net.dtype, False,
            sparsity=sparsity, has_targets=True, skip_connection=skip_connection,
        )  # fmt: skip
    net = replace(
        net, scales_input=False, dead_after=DEAD_AFTER if uses_auxk else np.inf, outlier_length=2 * width**0.5
    )
    parameters = net.allocate_parameters()
    views = {p.name: p.view(parameters) for p in net.parameters}
    for view in views.values():
        view[...] = random.normal(0, width**-0.5, view.shape)
    if not isinstance(sparsity, dp.KL):
        views["weights.1"] /= np.linalg.norm(views["weights.1"], axis=0)
        views["thresholds"][...] = random.uniform(0.1, 1, latents) * isinstance(sparsity, dp.JumpReLU)
        views["rows_since_active"][...] = random.choice([0, DEAD_AFTER], latents)
    if "selection_offsets" in views:
        views["selection_offsets"][...] = random.uniform(-1, 1, latents).clip(0)
    x = random.normal(size=(rows, width)) * random.choice([0.3, 1, 3], (rows, 1))
    y = random.normal(size=(rows, target_width)) * random.choice([0.3, 1, 3], (rows, 1))
    scaling = create_target_scaling(np.full(target_width, TARGET_MEAN), TARGET_SCALE) if target_width else {}
    engine, state = AutoencoderEngine(net, scaling, device, n_jobs), TrainState.create_initial(parameters, random)
    return TrainableModel(engine, state), Samples(x, y * TARGET_SCALE + TARGET_MEAN if target_width else None)


def get_parameters(model):
    return {p.name: p.view(model.train_state.parameters) for p in model.engine.net.parameters}


def select_top(z, k, floor=0):
    """Return a mask of each row's k largest entries that exceed `floor`."""
    return (np.argsort(np.argsort(-z, axis=-1), axis=-1) < k) & (z > floor)


def compute_scores(z, offsets):
    return np.where(z > 0, z + offsets, z)


def apply_surrogate_gradient(value, surrogate):
    return getval(value) + surrogate - getval(surrogate)


def compute_latents_and_penalty(sparsity, z, theta, weights=1, offsets=0):
    z_values = getval(z)
    match sparsity:
        case dp.KL(rho, beta):
            a = 1 / (1 + anp.exp(-z))
            mean = anp.mean(a, axis=0)
            return a, beta * anp.sum(rho * anp.log(rho / mean) + (1 - rho) * anp.log((1 - rho) / (1 - mean)))
        case dp.L1(weight):
            return anp.maximum(z, 0), weight * anp.sum(weights * anp.maximum(z, 0)) / len(z)
        case dp.TopK(k):
            return z * select_top(compute_scores(z_values, offsets), k), 0
        case dp.BatchTopK(k):
            return z * select_top(compute_scores(z_values, offsets).ravel(), k * len(z)).reshape(z.shape), 0
    # Straight-through estimate: the step has a ramp's derivative in θ, and the latent θ times that.
    ramp = anp.clip((z_values - theta) / sparsity.bandwidth, -0.5, 0.5) * (z_values > 0)
    active = z_values > getval(theta)
    a = z * active + apply_surrogate_gradient(0, getval(theta) * ramp)
    return a, sparsity.weight * anp.sum(weights * apply_surrogate_gradient(active, ramp)) / len(z)


def compute_objective(p, net, samples, penalty_scale=1.0, selection_offsets=0):
    x, y = samples.x, samples.x if samples.y is None else (samples.y - TARGET_MEAN) / TARGET_SCALE
    z = anp.dot(x, p["weights.0"].T) + p["biases.0"]
    mean_squares = np.maximum(*(np.mean(rows**2, axis=1, keepdims=True) for rows in (x, y)))
    weights = np.minimum(net.outlier_length**2 / x.shape[1] / mean_squares, 1) if "rows_since_active" in p else 1
    a, penalty = compute_latents_and_penalty(net.sparsity, z, p.get("thresholds"), weights, selection_offsets)
    penalty_scale *= np.exp(getval(p["log_penalty_factor"])[0]) if "log_penalty_factor" in p else 1
    offsets = p["biases.1"] + (anp.dot(x, p["skip_weights"].T) if "skip_weights" in p else 0)
    outputs = anp.dot(a, p["weights.1"].T) + offsets
    residual = y - (1 / (1 + anp.exp(-outputs)) if net.formula_names[1] == "sigmoid" else outputs)
    cost = anp.sum(weights * residual**2) / 2 / len(x) + penalty_scale * penalty
    if "rows_since_active" not in p:
        return cost
    for width in {z.shape[1] // 16, z.shape[1] // 4} - {0} if type(net.sparsity) is dp.MatryoshkaBatchTopK else ():
        prefix_outputs = anp.dot(a[:, :width], p["weights.1"].T[:width]) + offsets
        cost = cost + anp.sum(weights * (y - prefix_outputs) ** 2) / 2 / len(x)
    dead, k_aux = getval(p["rows_since_active"]) >= net.dead_after, max(y.shape[1] // 2, 1)
    floor = -np.inf if isinstance(net.sparsity, dp.L1) else 0
    scores = np.where(dead, compute_scores(getval(z), selection_offsets), -np.inf)
    auxk_outputs = anp.dot(z * select_top(scores, k_aux, floor), p["weights.1"].T)
    return cost + min(dead.sum() / k_aux, 1) / 32 * anp.sum(weights * (auxk_outputs - getval(residual)) ** 2) / 2 / len(
        x
    )


def assert_matches_autograd(model, samples):
    engine, parameters = model.engine, model.train_state.parameters
    cost, expected = autograd.value_and_grad(compute_objective)(get_parameters(model), engine.net, samples)
    costs, sums = engine.sum_gradients(parameters, samples)
    assert_close(costs.mean(), cost)
    for name, actual in zip(
        engine.net.parameters_by_name, engine.compute_mean_gradients(parameters, samples, sums, 0.0), strict=True
    ):
        assert_close(actual, expected[name], name=name)


@pytest.mark.parametrize("sparsity", INSTANCES, ids=str)
@settings(max_examples=12)
@given(width=EDGE_SIZES, latents=EDGE_SIZES | st.just(300), rows=st.integers(1, 12), uses_auxk=st.booleans())
def test_cost_and_gradients_agree_with_autograd(device, sparsity, width, latents, rows, uses_auxk):
    assert_matches_autograd(*create_case(sparsity, width, max(latents, 3), rows, device, uses_auxk=uses_auxk))


@pytest.mark.parametrize("sparsity", INSTANCES[1:], ids=str)
@pytest.mark.parametrize(("target_width", "skip_connection"), [(5, False), (19, True)])
def test_transcoder_gradients_agree_with_autograd(device, sparsity, target_width, skip_connection):
    options = {"uses_auxk": True, "target_width": target_width, "skip_connection": skip_connection}
    assert_matches_autograd(*create_case(sparsity, 9, 40, 11, device, **options))


def test_transcoder_predictions_and_errors_include_the_skip_term(device):
    model, samples = create_case(dp.TopK(3), 9, 40, 11, device, target_width=19, skip_connection=True)
    p, parameters = get_parameters(model), model.train_state.parameters
    z = samples.x @ p["weights.0"].T + p["biases.0"]
    expected = (z * select_top(z, 3)) @ p["weights.1"].T + p["biases.1"] + samples.x @ p["skip_weights"].T
    assert_close(model.engine.predict(parameters, Samples(samples.x)), expected)
    expected_errors = ((expected - (samples.y - TARGET_MEAN) / TARGET_SCALE) ** 2).sum(axis=1)
    assert_close(model.engine.compute_statistics(parameters, samples).squared_errors, expected_errors)


@pytest.mark.parametrize("decoder", ["linear", "sigmoid"])
def test_kl_takes_the_mean_over_all_blocks(device, decoder):
    model, samples = create_case(INSTANCES[0], 5, 4, 5000, device, decoder=decoder)
    assert model.engine.block_rows < len(samples)
    assert_matches_autograd(model, samples)


@pytest.mark.parametrize(
    ("sparsity", "options"),
    [*((sparsity, {}) for sparsity in INSTANCES), (dp.TopK(3), {"target_width": 19, "skip_connection": True})],
    ids=str,
)
def test_sgd_step_follows_the_gradient_and_keeps_decoder_rows_at_unit_norm(device, sparsity, options):
    model, samples = create_case(sparsity, 9, 40, 11, device, uses_auxk=True, **options)
    before, net = get_parameters(model), model.engine.net
    offsets = before.get("selection_offsets", 0)
    cost, gradients = autograd.value_and_grad(compute_objective)(before, net, samples, 0.4, offsets)
    assert_close(fit_layers(model, samples, dp.SGD(0.1), None, 1, regularization_scale=0.4).cost, [cost])
    expected = {name: before[name] - 0.1 * gradients[name] for name in before}
    if not isinstance(sparsity, dp.KL):
        w, z = before["weights.1"], samples.x @ before["weights.0"].T + before["biases.0"]
        moved = expected["weights.1"] + 0.1 * w * (w * gradients["weights.1"]).sum(axis=0)
        expected["weights.1"] = moved / np.linalg.norm(moved, axis=0)
        a = compute_latents_and_penalty(sparsity, z, before["thresholds"], offsets=offsets)[0]
        expected["rows_since_active"] = np.where(a.any(axis=0), 0, before["rows_since_active"] + 11)
        if isinstance(sparsity, dp.BatchTopK):
            expected["thresholds"] += (compute_scores(z, offsets)[a == 0].max() - offsets).clip(0)
        if sparsity.k:  # The mean count is below 1, so each activation lowers an offset by 0.5 √9 times the rate.
            shortfall = 0.4 * 11 * sparsity.k / 40 - (a > 0).sum(axis=0)
            expected["selection_offsets"] = (offsets + 1.5 * 0.1 * shortfall).clip(0)
        if sparsity.target_l0:
            error = (
                min((a > 0).sum(axis=1).mean() / sparsity.target_l0 - 1, 1) * 11 / (11 + 16 + 150 / sparsity.target_l0)
            )
            quantile = norm.isf(sparsity.target_l0 / 40)
            expected["thresholds"] *= np.exp(0.7 * error * norm.sf(quantile) / (quantile * norm.pdf(quantile)))
            expected["log_penalty_factor"] += 0.2 * error
    for name, after in get_parameters(model).items():
        assert_close(after, expected[name], name=name)


@pytest.mark.parametrize("sparsity", INSTANCES, ids=str)
def test_results_are_bitwise_equal_for_any_thread_count(forced_workers, sparsity):
    (one, samples), (three, _) = (
        create_case(sparsity, 37, 500, 200, n_jobs=n_jobs, uses_auxk=True) for n_jobs in (1, 3)
    )
    for model in one, three:
        fit_layers(model, samples, dp.Adam(0.01), 70, 1, 1.0, parameter_groups=(ParameterGroup("biases.0", 2.0),))
    np.testing.assert_equal(get_parameters(one), get_parameters(three))
