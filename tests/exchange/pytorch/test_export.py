import copy
from dataclasses import dataclass

import numpy as np
import pytest
from scipy import sparse
from sklearn.exceptions import NotFittedError

import deltaprop as dp
from deltaprop import layers
from deltaprop.formulas.activations import ACTIVATIONS, Sine
from deltaprop.formulas.math import PRIMITIVES
from deltaprop.layers import ActivationLayer, BatchNorm, Dense, GatedDense, LayerNorm, Residual, RMSNorm
from tests.exchange.pytorch.cases import (
    assert_close,
    assert_equal_parameters,
    generate_rows,
    nn,
    predict_with_torch,
    torch,
    train_both,
)

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
X = generate_rows(5, level_counts={0: 4, 3: 3})


@dataclass(frozen=True)
class Gain(layers.Layer):
    """y = s ⊙ x."""

    def declare_parameters(self):
        return {"scales": layers.ParameterSpec((self.input_size,), layers.Constant(1.0))}

    def forward(self, context, inputs):
        return context.ops.map(lambda xp, x, s: x * s, inputs, self.parameters["scales"].bind(context.ops))[0], (
            inputs,
        )

    def backward(self, context, saved, output_gradient):
        ops, scales = context.ops, self.parameters["scales"]
        terms, gradient = output_gradient.evaluate(lambda xp, g, x, s: (g * x, g * s), *saved, scales.bind(ops))
        return layers.Materialized(ops, gradient), {scales: layers.Deferred(ops.column_sums, terms)}


def create_network(*hidden_layers, dtype="float64", **options):
    """Return a network with no parameter at its initial 0 or 1, which could hide a missing term."""
    all_layers = [*hidden_layers, Dense(3, "tanh")]
    network = dp.Network.from_layers(all_layers, 5, dtype=dtype, seed=0, device="numpy", **options)
    random = np.random.default_rng(0)
    for values in network.parameters.values():
        values[...] += random.uniform(0.05, 0.2, values.shape)
    return network


ARCHITECTURES = {
    **{name: [Dense(6, name)] for name in ACTIVATIONS if name != "sine"},
    "activation_arguments": [Dense(6, dp.LeakyReLU(0.3)), Dense(6, dp.ELU(0.5)), Dense(6, Sine(2.0), bias=False)],
    "layer_norm": [LayerNorm(1e-2), ActivationLayer("relu"), LayerNorm(bias=False), LayerNorm(affine=False)],
    "rms_norm": [RMSNorm(1e-2), Dense(6), RMSNorm(affine=False)],
    "batch_norm": [BatchNorm(1e-2, 0.3), Dense(6, "tanh"), BatchNorm(affine=False)],
    "residual": [Dense(6), Residual([LayerNorm(), Dense(9, "gelu"), Residual([Dense(9)]), Dense(6)])],
    "gated": [GatedDense(6), GatedDense(4, "sigmoid", bias=False), GatedDense(4, "identity")],
    "embedding": [layers.Embedding([4, 30], [2, 3], columns=[0, 3])],
    "piecewise_linear": [layers.PiecewiseLinear(5, -2, [1, 2], columns=[4, 1])],
    "unit_piecewise_linear": [layers.PiecewiseLinear(5, 0, 1)],
    "fourier": [layers.FourierFeatures(4, 0.1)],
}
NETWORKS = {
    **{name: lambda hidden=hidden: create_network(*hidden) for name, hidden in ARCHITECTURES.items()},
    "input_scaling": lambda: create_network(input_shift=[1, 0, 0, 15, 2], input_scale=[1, 2, -3, 9, 5]),
    "frozen": lambda: create_network(Dense(6), BatchNorm(), LayerNorm(), frozen=[1, "biases.0"]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_module_predicts_trains_and_round_trips_like_the_network(name):
    network = NETWORKS[name]()
    module, initial = dp.to_torch(network), network.predict(X)
    assert not module.training
    assert_close(predict_with_torch(module, X), initial)
    train_both(module.train(), network, X)
    imported = dp.from_torch(copy.deepcopy(module), device="numpy")
    assert (imported.layers, set(imported.frozen)) == (network.layers, set(network.frozen))
    assert_equal_parameters(imported, network)
    assert_close(imported.predict(X), network.predict(X))
    assert abs(network.predict(X) - initial).max() > 1e-3


def test_mlp_is_a_sequential_of_standard_modules_with_copies_of_the_weights():
    network = dp.Network.from_layers([Dense(6, "relu"), layers.Dropout(0.2), Dense(3, "softmax")], 5, seed=0)
    random_state = torch.get_rng_state()
    module = dp.to_torch(network)
    assert torch.equal(torch.get_rng_state(), random_state)
    expected = nn.Sequential(nn.Linear(5, 6), nn.ReLU(), nn.Dropout(0.2), nn.Linear(6, 3), nn.Softmax(dim=1))
    assert repr(module) == repr(expected)
    assert all(parameter.is_contiguous() for parameter in module.parameters())
    nn.init.zeros_(module[0].weight)
    assert network.weights[0].all()


def test_input_scaling_is_computed_in_float64():
    network = create_network(dtype="float32", input_shift=1.7e9, input_scale=3)
    outputs = dp.to_torch(network)(torch.tensor(X + 1.7e9))
    assert outputs.dtype == torch.float32
    assert_close(outputs.detach().numpy(), network.predict(X + 1.7e9), 1e-5)


@pytest.mark.parametrize("primitive", PRIMITIVES)
def test_custom_activation_with_any_primitive_matches_predict(primitive):
    class CustomActivation(dp.Activation):
        def value(self, xp, z):
            flags = ((z > 1) & (z != 2)) | ~(z >= -1) | (z <= 0.1) & (z < 0.2)
            operands = {"where": (flags, 0.1, 0.5), "maximum": (z, 0.3), "minimum": (z, 0.3)}
            return -z / 9 + getattr(xp, primitive)(*operands.get(primitive, [z * z / 99 + 1e-6]))

        def slope(self, xp, z, a):
            return 1

    network = dp.Network([5, 3], output=CustomActivation(), dtype="float64", seed=0, device="numpy")
    assert_close(predict_with_torch(dp.to_torch(network), X), network.predict(X))


def test_custom_layer_and_scaled_elu_train_like_the_network():
    network = create_network(Gain(), layers.Sequential([Dense(6, dp.ELU(0.5, 2)), Gain()]))
    module = dp.to_torch(network)
    train_both(module, network, X)
    assert_close(module[0].scales_0.detach().numpy(), network.parameters["scales.0"])
    assert_close(predict_with_torch(module, X), network.predict(X))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda context: context.ops.random_uniform(5, 0), "ops.random_uniform"),
        (lambda c: c.is_training, "is_training"),
    ],
)
def test_custom_layer_without_an_equivalent_is_rejected_by_name(function, message):
    class Noise(Gain):
        def forward(self, context, inputs):
            function(context)
            return super().forward(context, inputs)

    with pytest.raises(ValueError, match=rf"layers\[0\] \(Noise\).*{message}"):
        dp.to_torch(create_network(Noise()))


@pytest.mark.parametrize("class_count", [2, 3])
def test_classifier_gives_probabilities(class_count):
    model = dp.MLPClassifier(7, max_iter=3, random_state=0, device="numpy").fit(X, np.arange(len(X)) % class_count)
    assert_close(predict_with_torch(dp.to_torch(model), X), model.predict_proba(X)[:, int(class_count == 2) :], 1e-6)


def test_regressor_gives_predictions():
    model = dp.MLPRegressor(hidden_layer_sizes=7, max_iter=3, random_state=0, device="numpy").fit(X, X[:, :2])
    assert_close(predict_with_torch(dp.to_torch(model), X), model.predict(X), 1e-6)


def fit_autoencoder(sparsity):
    return dp.SparseAutoencoder(12, sparsity, batch_size=8, max_iter=2, random_state=0, device="numpy").fit(X)


@pytest.mark.parametrize("sparsity", [dp.L1(0.5), dp.TopK(3), dp.BatchTopK(3), dp.JumpReLU(0.3), dp.KL()], ids=str)
def test_autoencoder_gives_latents_and_reconstructions(sparsity):
    model = fit_autoencoder(sparsity)
    module, latents = dp.to_torch(model), sparse.csr_array(model.transform(X)).toarray()
    assert latents.any()
    assert_close(module.encode(torch.tensor(X)).detach().numpy(), latents, 1e-5)
    assert_close(predict_with_torch(module, X), model.inverse_transform(latents), 1e-5)


@pytest.mark.parametrize("sparsity", [dp.TopK(3), dp.MatryoshkaBatchTopK(3)], ids=str)
def test_transcoder_has_the_interface_of_saebench(sparsity):
    metadata = {"model": "gpt2", "hook": "transformer.h.2.ln_2", "context_size": 128}
    model = dp.Transcoder(12, sparsity, True, batch_size=8, metadata=metadata, random_state=0, device="numpy")
    module = dp.to_torch(model.fit(X, 5 * np.tanh(X[:, :2]) + 3))
    sequences = np.stack([X, X[::-1]])
    latents = model.transform(sequences, keep_shape=True)
    with torch.no_grad():
        assert_close(module.encode(torch.tensor(sequences)).numpy(), latents, 1e-5)
        assert_close(module.decode(torch.tensor(latents)).numpy(), model.inverse_transform(latents), 1e-5)
        assert_close(module(torch.tensor(sequences)).numpy(), model.predict(sequences, keep_shape=True), 1e-5)
    shapes = {name: parameter.shape for name, parameter in module.named_parameters()}
    assert shapes == {"W_enc": (5, 12), "b_enc": (12,), "W_dec": (12, 2), "b_dec": (2,), "W_skip": (2, 5)}
    config = module.cfg.to_dict()
    assert [config[key] for key in ("d_in", "d_sae", "hook_layer", "model_name")] == [5, 12, 2, "gpt2"]
    module = module.to(device="meta", dtype=torch.bfloat16)
    assert (module.dtype, module.device.type, module.threshold.device.type) == (torch.bfloat16, "meta", "meta")


def test_unsupported_or_unfitted_model_is_rejected():
    with pytest.raises(ValueError, match="not TabularRegressor"):
        dp.to_torch(dp.TabularRegressor())
    for model in dp.MLPClassifier(), dp.SparseAutoencoder():
        with pytest.raises(NotFittedError):
            dp.to_torch(model)


def test_saved_modules_load_and_train_without_deltaprop(tmp_path, run_python):
    names = "embedding", "piecewise_linear", "fourier", "gated", "residual", "activation_arguments", "batch_norm"
    built_in_layers = [layer for name in names for layer in ARCHITECTURES[name]]
    network = create_network(*built_in_layers, BatchNorm(), frozen=[-2], input_scale=[1, 2, 3, 1, 5])
    modules = [dp.to_torch(model) for model in (network, create_network(Gain()))]
    cases = [(module, module.state_dict(), torch.tensor(predict_with_torch(module, X))) for module in modules]
    torch.save((torch.tensor(X), cases), tmp_path / "modules.pt")
    script = f"""
        import sys, torch
        sys.modules["deltaprop"] = sys.modules["tests"] = None  # Importing them now fails.
        x, cases = torch.load({str(tmp_path / "modules.pt")!r}, weights_only=False)
        for module, state, expected in cases:
            module.load_state_dict(state)
            rows = x.type_as(expected)
            torch.testing.assert_close(module(rows), expected, rtol=0, atol=0)
            module.train()(rows).square().mean().backward()
            assert all(p.grad is not None for p in module.parameters() if p.requires_grad)
            torch.optim.Adam(module.parameters()).step()
            print(torch.equal(module.eval()(rows), expected))
    """
    assert run_python(script).split() == ["False"] * 2
    loaded = torch.load(tmp_path / "modules.pt", weights_only=False)[1][0][0]
    assert_close(dp.from_torch(loaded, device="numpy").predict(X), network.predict(X))
