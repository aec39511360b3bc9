"""`Network.from_layers`: its parameters, frozen layers, printed table, and saved state."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import deltaprop as dp
from deltaprop import layers
from deltaprop.layers import BatchNorm, Dense, Dropout, GatedDense, LayerNorm, Residual

X = np.random.default_rng(0).normal(size=(30, 4))
X[:, 0] = np.arange(30) % 3
Y = np.arange(30) % 2


@dataclass(frozen=True)
class Scale(layers.Layer):
    factor: float

    def forward(self, context, inputs):
        return context.ops.map(lambda xp, x: self.factor * x, inputs)[0], ()

    def backward(self, context, saved, output_gradient):
        return output_gradient.compose(lambda xp, gradient: self.factor * gradient), {}


def create_network(*extra_layers, **options):
    block = Residual([LayerNorm(), GatedDense(7, dp.LeakyReLU(0.2)), Dropout(0.2), Dense(6)])
    tree = [Dense(6, bias=False), BatchNorm(momentum=0.5), block, *extra_layers, Dense(2, "softmax")]
    return dp.Network.from_layers(tree, 4, **{"seed": 0, "device": "numpy"} | options)


def copy_parameters(net):
    return {name: array.copy() for name, array in net.parameters.items()}


def test_dense_layers_give_the_same_network_as_sizes():
    expected = dp.Network([4, 5, 2], "tanh", seed=3)
    net = dp.Network.from_layers([Dense(5, "tanh"), Dense(2, "softmax")], 4, seed=3)
    assert net.architecture == expected.architecture
    np.testing.assert_equal(net.state(), expected.state())


@pytest.mark.parametrize("method", ["file", "pickle", "copy"])
def test_resumed_fit_equals_uninterrupted_fit(method, tmp_path):
    extra_layers = layers.Sequential([Scale(0.5), layers.RMSNorm(), layers.ActivationLayer("sine"), Scale(2.0)])
    expected, net = (create_network(extra_layers, frozen=["gains.1"], input_scale=2.0) for _ in range(2))
    expected.fit(X, Y, batch_size=8, epochs=4)
    net.fit(X, Y, batch_size=8, epochs=2)
    net.save(tmp_path / "net.safetensors")
    restored = {
        "file": lambda: dp.load(tmp_path / "net.safetensors", formulas=[Scale(2.0), Scale(0.5)]),
        "pickle": lambda: pickle.loads(pickle.dumps(net)),
        "copy": lambda: net.copy("float32"),
    }[method]()
    restored.device = "numpy"
    restored.fit(X, Y, batch_size=8, epochs=2)
    assert (restored.layers, restored.frozen) == (expected.layers, ("gains.1",))
    np.testing.assert_equal(restored.state(), expected.state())


def test_input_layers_are_saved(tmp_path):
    tree = [layers.Embedding([3], 2), layers.PiecewiseLinear(4, high=[1, 2], columns=[2, 3]), layers.FourierFeatures(3)]
    net = dp.Network.from_layers([*tree, Dense(2, "softmax")], 4, seed=0, device="numpy")
    net.save(tmp_path / "net.safetensors")
    np.testing.assert_equal(dp.load(tmp_path / "net.safetensors", device="numpy").predict(X), net.predict(X))


def test_loading_a_custom_layer_requires_an_equal_instance(tmp_path):
    create_network(Scale(0.5)).save(tmp_path / "net.safetensors")
    with pytest.raises(ValueError, match=r"formulas=\[Scale\(factor=0.5\)\]"):
        dp.load(tmp_path / "net.safetensors", formulas=[Scale(0.25)])


def test_frozen_layers_keep_their_arrays_until_they_are_unfrozen():
    net = create_network(frozen=[0, 1, "biases.4"])
    initial = copy_parameters(net)
    net.fit(X, Y, weight_decay=0.1, decoupled_weight_decay=0.1)
    unchanged = {name for name, array in net.parameters.items() if np.array_equal(array, initial[name])}
    expected = {"weights.0", "gains.0", "shifts.0", "running_means.0", "running_variances.0", "biases.4"}
    assert unchanged == set(net.frozen) == expected
    net.frozen = []
    net.fit(X, Y)
    assert not any(np.array_equal(net.parameters[name], initial[name]) for name in expected)


def test_fit_rejects_a_network_without_trainable_parameters():
    with pytest.raises(ValueError, match="Every parameter is frozen"):
        create_network(frozen=range(4)).fit(X, Y)


@pytest.mark.parametrize("frozen", [[4], ["weights.9"], [True], "weights.0"])
def test_invalid_frozen_entry_raises_an_error(frozen):
    with pytest.raises(ValueError, match=r"frozen (contains|must be a list)"):
        create_network(frozen=frozen)


def test_assigning_parameters_changes_predictions_atomically():
    net, source = create_network(), create_network(seed=1)
    initial = copy_parameters(net)
    with pytest.raises(ValueError, match=r"gains\[0\] must have shape \(6,\), not \(2,\)"):
        net.parameters.update({"shifts.0": np.ones(6), "gains.0": [1, 2]})
    with pytest.raises(KeyError, match=r"no parameter 'biases\.0'"):
        net.parameters["biases.0"] = np.ones(6)
    np.testing.assert_equal(dict(net.parameters), initial)
    net.parameters.update(source.parameters)
    np.testing.assert_equal(net.predict(X), source.predict(X))


def test_layer_without_biases_has_read_only_zero_biases():
    net = create_network()
    assert net.biases[0].tolist() == net.gradient(X, Y).grad_biases[0].tolist() == [0] * 6
    with pytest.raises(ValueError, match=r"layers\[0\] \(Dense\) has bias=False"):
        net.biases[0] = np.ones(6)
    with pytest.raises(ValueError, match="read-only"):
        net.biases[0][0] = 1


@pytest.mark.parametrize("init", ["normal", "zeros"])
def test_init_does_not_apply_to_normalization_layers(init):
    parameters = create_network(init=init).parameters
    assert parameters["gains.0"].tolist() == parameters["running_variances.0"].tolist() == [1] * 6


def test_printed_table_lists_every_layer_and_counts_parameters():
    _, _, *rows, totals = str(create_network(frozen=[0])).splitlines()
    assert [row.split()[0] for row in rows] == [
        "[0]", "[1]", "[2]", "[2][0]", "[2][1]", "[2][1].gate", "[2][1].linear", "[2][2]", "[2][3]", "[3]"
    ]  # fmt: skip
    assert " ".join(rows[0].split()) == "[0] Dense(6, bias=False) weights.0 (6, 4) frozen 6 24"
    assert totals == f"{12 + 12 + 2 * 49 + 48 + 14} trainable parameters, {24 + 12} not trainable"


def test_finite_differences_of_a_layer_without_biases_match_the_gradient():
    net = dp.Network.from_layers([Dense(2, "softmax", bias=False)], 4, dtype="float64", seed=0, device="numpy")
    grad_weights, grad_biases = dp.finite_differences(net, X, Y)
    np.testing.assert_allclose(grad_weights[0], net.gradient(X, Y).grad_weights[0], atol=1e-8)
    assert grad_biases[0].tolist() == [0, 0]


def test_autoencoder_rejects_a_head_that_is_not_a_chain_of_dense_layers():
    autoencoder = dp.SparseAutoencoder(4, dp.KL(), max_iter=1, random_state=0, device="numpy").fit(X)
    with pytest.raises(ValueError, match="head must be a chain of dense layers"):
        autoencoder.to_network(dp.Network.from_layers([LayerNorm(), Dense(2, "softmax")], 4))
