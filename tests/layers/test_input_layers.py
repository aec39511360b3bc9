"""The passes of `Embedding`, `PiecewiseLinear` and `FourierFeatures`, against autograd."""

import autograd
import autograd.numpy as anp
import numpy as np
import pytest
from scipy.sparse import csr_array

import deltaprop as dp
from deltaprop.analysis.gradient_check import check_engine_gradients
from deltaprop.layers import Dense
from deltaprop.layers.fourier import FourierFeatures
from deltaprop.layers.lookup import Embedding
from deltaprop.layers.piecewise import PiecewiseLinear
from tests.layers.fitting import fit_layers
from tests.layers.input_cases import compute_gradients, copy_parameters, create_model, create_samples
from tests.oracle import assert_close

INPUT_SIZE = 4
CASES = {
    "embedding": [Embedding([5, 2], [17, 3], columns=[3, 1])],
    "piecewise": [PiecewiseLinear(8)],
    "piecewise_columns": [PiecewiseLinear(5, low=[-1, -2], high=[2.5, 0.5], columns=[2, 0])],
    "piecewise_unit_range": [PiecewiseLinear(3, 0, 1, columns=[0])],
    "fourier": [FourierFeatures(9, scale=0.3)],
    "stacked": [Embedding([5], 2, [3]), PiecewiseLinear(4, columns=[0, 4]), Dense(2), FourierFeatures(3, 0.2)],
}


def create_inputs(row_count):
    random = np.random.default_rng(0)
    x = random.normal(0, 2, (row_count, INPUT_SIZE))
    x[:, 1], x[:, 3] = random.integers(2, size=row_count), random.integers(5, size=row_count)
    return x


def create_case(name, row_count, **options):
    model, x = create_model(CASES[name], INPUT_SIZE, **options), create_inputs(row_count)
    if not isinstance(CASES[name][0], Embedding):
        x[:, [1, 3]] += 0.01  # Integers can be bin edges, where the derivative is undefined.
    return model, create_samples(model, x)


def interpolate_column(x, bin_weights, low, high):
    """Interpolate with hat functions at the bin edges, and center by the trapezoid rule."""
    heights, edges = (
        anp.concatenate([np.zeros(1), anp.cumsum(bin_weights)]),
        np.linspace(low, high, len(bin_weights) + 1),
    )
    hats = anp.maximum(1 - anp.abs(anp.clip(x, low, high)[:, None] - edges) / (edges[1] - edges[0]), 0)
    return anp.dot(hats, heights) - anp.mean(heights[1:] + heights[:-1]) / 2


def compute_reference_outputs(parameters, x, net):
    for layer in net.root.layers:
        values, columns = [parameters[p.name] for p in layer.parameters.values()], list(x.T)
        if isinstance(layer, Embedding):
            for column, table in zip(layer.columns, values, strict=True):
                columns[column] = table[autograd.tracer.getval(columns[column]).astype(int)]
        elif isinstance(layer, PiecewiseLinear):
            for column, low, high, row in np.broadcast(
                layer.columns or range(len(columns)), layer.low, layer.high, range(len(values[0]))
            ):
                columns[column] = interpolate_column(columns[column], values[0][row], low, high)
        elif isinstance(layer, FourierFeatures):
            columns = [function(2 * np.pi * anp.dot(x, values[0].T)) for function in (anp.sin, anp.cos)]
        else:
            z = anp.dot(x, values[0].T) + values[1]
            columns = [anp.tanh(z) if isinstance(layer.activation, dp.Tanh) else z]
        x = anp.concatenate([anp.reshape(column, (len(x), -1)) for column in columns], axis=1)
    return x


def assert_passes_match_autograd(model, samples, tolerance):
    engine, arrays, parameters = model.engine, model.train_state.parameters, copy_parameters(model)

    def compute_cost(parameters):
        return (
            anp.sum((compute_reference_outputs(parameters, samples.x, engine.net) - samples.y) ** 2) / 2 / len(samples)
        )

    jacobian = autograd.jacobian(lambda x: compute_reference_outputs(parameters, x, engine.net).sum(axis=0))(samples.x)
    expected = {
        "outputs": compute_reference_outputs(parameters, samples.x, engine.net),
        "jacobian": jacobian.transpose(1, 0, 2),
        **autograd.grad(compute_cost)(parameters),
    }
    actual = {"outputs": engine.predict(arrays, samples), "jacobian": engine.compute_jacobian(arrays, samples)}
    for name, values in (actual | compute_gradients(model, samples)).items():
        np.testing.assert_allclose(values, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-5), ("float64", 1e-11)])
@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_jacobian_match_autograd(case, device, dtype, tolerance):
    assert_passes_match_autograd(*create_case(case, 21, device=device, dtype=dtype), tolerance)


def test_cuda_outputs_gradients_and_jacobian_match_autograd(cuda):
    assert_passes_match_autograd(*create_case("stacked", 18, device=cuda), 1e-11)


@pytest.mark.parametrize("case", CASES)
def test_gradient_check_passes_for_each_trainable_parameter(case):
    model, samples = create_case(case, 21)
    check = check_engine_gradients(model.engine, model.train_state.parameters, samples, weight_decay=0.1)
    assert check.passed
    assert len(check.verdicts) == len(compute_gradients(model, samples))


@pytest.mark.parametrize("batch_size", [8, 1100])
def test_training_keeps_frequencies_and_bin_edges(device, batch_size):
    model, samples = create_case("stacked", 2 * batch_size, device=device)
    vars(model.engine)["block_rows"] = 256
    before = copy_parameters(model)
    fit_layers(model, samples, dp.Adam(0.01), batch_size, 1, weight_decay=0.1, decoupled_weight_decay=0.1, clip_norm=1)
    unchanged = {name for name, values in copy_parameters(model).items() if np.array_equal(values, before[name])}
    assert unchanged == {"frequencies.0", "lows.0", "widths.0"}


def test_results_are_bitwise_equal_for_any_thread_count(forced_workers):
    cases = [create_case("stacked", 300, dtype="float32", n_jobs=n_jobs) for n_jobs in (1, 2, 3)]
    for model, samples in cases:
        fit_layers(model, samples, dp.Adam(0.01), 70, 3, clip_norm=0.5)
    assert forced_workers == {1, 2}
    for model, _ in cases[1:]:
        np.testing.assert_equal(copy_parameters(model), copy_parameters(cases[0][0]))


def test_frequencies_have_the_standard_deviation_of_scale():
    frequencies = copy_parameters(create_model([FourierFeatures(5000, scale=10)], 2))["frequencies.0"]
    assert frequencies.std() == pytest.approx(10, rel=0.03)


def test_fourier_features_accept_sparse_inputs(device):
    model, x = create_model(CASES["fourier"], INPUT_SIZE, device), np.maximum(create_inputs(9), 0)
    outputs = model.engine.predict(model.train_state.parameters, create_samples(model, csr_array(x)))
    assert_close(outputs, compute_reference_outputs(copy_parameters(model), x, model.engine.net))


def test_piecewise_linear_is_constant_outside_its_range(device):
    model = create_model([PiecewiseLinear(4, low=10, high=20)], 1, device)
    samples = create_samples(model, np.array([[-1e30], [10], [20], [1e30]]))
    outputs = model.engine.predict(model.train_state.parameters, samples)
    assert_close(outputs[[0, 3]], outputs[[1, 2]])
    assert not model.engine.compute_jacobian(model.train_state.parameters, samples)[[0, 3]].any()


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: Embedding(5), "level_counts=5 is invalid"),
        (lambda: Embedding([5, 0]), r"level_counts\[1\] must be an integer >= 1, not 0"),
        (lambda: Embedding([2**24 + 1]), "level_counts contains 16777217"),
        (lambda: Embedding([5], 1.5), "dimensions must be an integer >= 1, not 1.5"),
        (lambda: Embedding([5, 5], [4]), r"dimensions=\(4,\) is invalid: expected 2 values"),
        (lambda: Embedding([5, 5], 4, [1, 1]), "expected distinct column indices"),
        (lambda: Embedding([5], 4, [4]), r"layers\[0\] \(Embedding\) reads column 4, but has only 4 inputs"),
        (lambda: PiecewiseLinear(0), "bin_count must be an integer >= 1, not 0"),
        (lambda: PiecewiseLinear(low=1, high=1), "expected low < high"),
        (lambda: PiecewiseLinear(low=np.nan), "low=nan is invalid"),
        (lambda: PiecewiseLinear(low=[0, 0], columns=[1]), "a number for each column"),
        (lambda: PiecewiseLinear(low=[0, 0]), r"low=\(0.0, 0.0\) and high=3.0, but 4 inputs"),
        (lambda: PiecewiseLinear(columns=[7]), r"\(PiecewiseLinear\) reads column 7"),
        (lambda: FourierFeatures(0), "frequency_count must be an integer >= 1, not 0"),
        (lambda: FourierFeatures(4, scale=0), "scale must be a finite number > 0, not 0"),
    ],
)
def test_invalid_argument_is_named(create_layer, message):
    with pytest.raises(ValueError, match=message):
        create_model([create_layer()], INPUT_SIZE)


def test_loaded_network_resumes_exactly(tmp_path):
    layers = [CASES["embedding"][0], PiecewiseLinear(4, [-1, -2], 2, [0, 2]), FourierFeatures(3, 0.1), Dense(1)]
    net, x = dp.Network.from_layers(layers, INPUT_SIZE, dtype="float64", seed=0), create_inputs(30)
    net.fit(x, x[:, 0], batch_size=8, epochs=1)
    net.save(tmp_path / "model.safetensors")
    loaded = dp.load(tmp_path / "model.safetensors")
    for model in net, loaded:
        model.fit(x, x[:, 0], batch_size=8, epochs=1)
    assert list(loaded.layers) == layers
    np.testing.assert_equal(dict(loaded.parameters), dict(net.parameters))
