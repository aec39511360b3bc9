from dataclasses import dataclass

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.layers import Add, Concatenate, Dense, Embedding, Layer, LayerNorm, SelectColumns

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(9, 4)), RANDOM.normal(size=(9, 2))


def create_network(device="numpy"):
    concatenation = Concatenate([[], [SelectColumns([3, 0]), Dense(2, "tanh")], LayerNorm()])
    layers = [Dense(4, "tanh"), concatenation, Add([Dense(3, "sigmoid"), Dense(3)]), Dense(2)]
    return dp.Network.from_layers(layers, 4, dtype="float64", seed=0, device=device)


def test_branches_compute_their_definition():
    net = create_network()
    w = net.weights
    a = np.tanh(X @ w[0].T)
    normalized = (a - a.mean(1, keepdims=True)) / np.sqrt(a.var(1, keepdims=True) + 1e-5)
    a = np.hstack([a, np.tanh(a[:, [3, 0]] @ w[1].T), normalized])
    np.testing.assert_allclose(net.predict(X), (1 / (1 + np.exp(-a @ w[2].T)) + a @ w[3].T) @ w[4].T)


def test_gradients_match_finite_differences():
    assert dp.check_gradients(create_network(), X, Y).passed


def test_compiled_fit_equals_the_reference():
    reference, compiled = create_network(), create_network("cpu")
    for net in reference, compiled:
        net.fit(X, Y, optimizer=dp.SGD(0.1), batch_size=4, epochs=2)
    for name, expected in reference.parameters.items():
        np.testing.assert_allclose(compiled.parameters[name], expected, atol=1e-12)


@pytest.mark.parametrize("layer", range(5))
def test_paths_through_branches_sum_to_the_gradient(layer):
    net = create_network()
    paths = dp.explain(net, X[0], Y[0], weight=(layer, 0, 1), top=None).paths
    expected = net.gradient(X[:1], Y[:1]).grad_weights[layer][0, 1]
    assert sum(path.value for path in paths) == pytest.approx(expected)


def test_saved_and_exported_networks_predict_the_same(tmp_path):
    onnxruntime, net = pytest.importorskip("onnxruntime"), create_network().copy("float32")
    net.save(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(dp.load(tmp_path / "model.safetensors", device="numpy").predict(X), net.predict(X))
    dp.export(net, tmp_path / "model.onnx", "onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    outputs = session.run(None, {session.get_inputs()[0].name: X.astype("float32")})[-1]
    np.testing.assert_allclose(outputs, net.predict(X), atol=1e-5)


def test_wrong_custom_layer_in_a_branch_is_named():
    @dataclass(frozen=True)
    class Double(Layer):
        def forward(self, context, inputs):
            return context.ops.map(lambda xp, x: 2 * x, inputs)[0], ()

        def backward(self, context, saved, output_gradient):
            return output_gradient, {}

    net = dp.Network.from_layers([Dense(3), Add([[], Double()]), Dense(2)], 4, seed=0, device="numpy")
    assert dp.check_gradients(net, X, Y).failed_layers == ["layers[1][1] (Double)"]


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: Add([[], Dense(3)]), r"layers\[0\] \(Add\) has branches with \[4, 3\] outputs"),
        (lambda: Concatenate([Dense(3)]), "at least two"),
        (lambda: SelectColumns([4]), r"layers\[0\] \(SelectColumns\) reads column 4"),
        (lambda: Concatenate([[], Embedding([3])]), r"layers\[0\]\[1\] \(Embedding\) must be the first"),
        (lambda: Embedding([3], padding_indices=[3]), r"padding_indices=\[3\] is invalid"),
    ],
)
def test_invalid_layer_is_named(create_layer, message):
    with pytest.raises(ValueError, match=message):
        dp.Network.from_layers([create_layer(), Dense(2)], 4)
