"""Custom layers train, differentiate and export with no code outside their own class."""

import re
from pathlib import Path

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import deltaprop as dp
from deltaprop.analysis.gradient_check import check_engine_gradients
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.containers import Residual, Sequential
from deltaprop.layers.dense import Dense
from deltaprop.layers.parameters import ParameterSpec
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel, TrainState
from tests.layers.fitting import fit_layers
from tests.oracle import assert_close


def load_documented_layer():
    text, namespace = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text("utf-8"), {"__name__": __name__}
    exec(re.search(r"## Adding a layer.*?```python\n(.*?)```", text, re.DOTALL)[1], namespace)
    return namespace["PReLU"]


PReLU = load_documented_layer()


class ResidualWithoutSkipGradient(Residual):
    backward = Sequential.backward


def create_architecture(*layers):
    return Architecture(3, layers, dp.Quadratic(), np.dtype(np.float64))


def create_case(device="cpu", residual=Residual):
    random = np.random.default_rng(0)
    net = create_architecture(Dense(6, dp.Tanh()), residual([Dense(9), PReLU(), Dense(6)]), Dense(2))
    x = random.normal(size=(20, 3))
    model = TrainableModel(
        Engine(net, {}, device, None), TrainState.create_initial(net.initialize_parameters(random), random)
    )
    return model, Samples.from_inputs(net, {}, x).with_targets(net, np.sin(x[:, :2]))


def get_parameters(model):
    return {p.name: p.view(model.train_state.parameters) for p in model.engine.net.parameters}


def compute_reference_outputs(p, x):
    def apply_dense(index, inputs):
        return anp.dot(inputs, p[f"weights.{index}"].T) + p[f"biases.{index}"]

    hidden = anp.tanh(apply_dense(0, x))
    z = apply_dense(1, hidden)
    return apply_dense(3, hidden + apply_dense(2, anp.maximum(z, 0) + p["leaks.0"] * anp.minimum(z, 0)))


def compute_reference_cost(p, samples):
    return anp.sum((compute_reference_outputs(p, samples.x) - samples.y) ** 2) / 2 / len(samples)


def test_custom_layers_follow_gradient_descent_under_autograd(device):
    model, samples = create_case(device)
    expected = get_parameters(model)
    assert expected["leaks.0"].tolist() == [0.25] * 9
    for _ in range(5):
        gradients = autograd.grad(compute_reference_cost)(expected, samples)
        decay = {name: 0.01 * name.startswith("weights") for name in expected}
        expected = {name: p - 0.05 * (gradients[name] + decay[name] * p) for name, p in expected.items()}
    history = fit_layers(model, samples, dp.SGD(0.05), None, 5, weight_decay=0.01)
    assert history.cost[-1] < history.cost[0]
    for name, actual in get_parameters(model).items():
        assert_close(actual, expected[name], name=name)


@pytest.mark.parametrize(("residual", "failing_layer"), [(Residual, None), (ResidualWithoutSkipGradient, 0)])
def test_gradient_check_covers_custom_layers(device, residual, failing_layer):
    model, samples = create_case(device, residual)
    check = check_engine_gradients(model.engine, model.train_state.parameters, samples, 0.1)
    assert check.layer == failing_layer
    assert "leaks[0]" in [result.parameter for result in check.verdicts]


def test_jacobian_through_custom_layers_matches_autograd(device):
    model, samples = create_case(device)
    expected = autograd.jacobian(lambda x: compute_reference_outputs(get_parameters(model), x).sum(axis=0))(samples.x)
    assert_close(model.engine.compute_jacobian(model.train_state.parameters, samples), expected.transpose(1, 0, 2))


def test_custom_layers_export_to_onnx():
    onnxruntime = pytest.importorskip("onnxruntime")
    from deltaprop.exchange.onnx_graph import Graph
    from deltaprop.exchange.onnx_ops import add_layers

    (model, samples), graph = create_case(), Graph(np.dtype(np.float64))
    outputs = add_layers(graph, model.engine, model.train_state.parameters, "X")[-1]
    onnx_model = graph.build_model({"X": (np.float64, (3,))}, {"outputs": outputs})
    (actual,) = onnxruntime.InferenceSession(onnx_model.SerializeToString()).run(None, {"X": samples.x})
    assert_close(actual, compute_reference_outputs(get_parameters(model), samples.x))


def test_architectures_are_equal_only_if_every_nested_field_is():
    first, same, other = (create_architecture(Residual([PReLU(leak)]), Dense(2)) for leak in (0.1, 0.1, 0.2))
    assert first == same != other
    assert first != create_architecture(Sequential([PReLU(0.1)]), Dense(2))


def test_reusing_a_layer_description_allocates_separate_parameters():
    layer = Dense(3)
    assert list(create_architecture(layer, layer).parameters_by_name)[::2] == ["weights.0", "weights.1"]


@pytest.mark.parametrize(("name", "shape", "message"), [("a", (3,), "'a' is reserved"), ("gain", (0,), r"\(0,\)")])
def test_invalid_parameter_declaration_raises_an_error(name, shape, message):
    class InvalidLayer(PReLU):
        def declare_parameters(self):
            return {name: ParameterSpec(shape)}

    with pytest.raises(ValueError, match=message):
        create_architecture(InvalidLayer(), Dense(2)).allocate_parameters()


def test_last_layer_must_be_dense():
    with pytest.raises(ValueError, match="expected a Dense as the last layer"):
        create_architecture(Dense(2), PReLU())
