"""Each layer's outputs, gradients and training trajectory equal PyTorch's."""

import numpy as np
import pytest

import deltaprop as dp
from deltaprop import layers
from deltaprop.layers import ActivationLayer, BatchNorm, Dense, GatedDense, LayerNorm, Residual, RMSNorm, Sequential
from deltaprop.training import descent
from deltaprop.training.engine import Engine
from tests.layers.fitting import create_network, get_parameters
from tests.oracle import assert_close

torch = pytest.importorskip("torch")
functional = torch.nn.functional

INPUT_SIZE, WIDTH = 5, 11  # Neither is a multiple of a vector's lane count.
ARCHITECTURES = {
    "residual": [
        Dense(WIDTH, "tanh"),
        Residual([LayerNorm(), Dense(19, "gelu"), layers.Dropout(0.0), Dense(WIDTH)]),
        Residual([RMSNorm(), Residual([GatedDense(WIDTH)]), ActivationLayer("tanh")]),
        ActivationLayer("softmax"),
        Dense(2),
    ],
    "batch_norm": [
        BatchNorm(affine=False),
        Sequential([Dense(WIDTH, bias=False), BatchNorm(1e-3, 0.3), ActivationLayer("tanh")]),
        Residual([Dense(WIDTH, "tanh"), BatchNorm()]),
        Dense(2, "tanh"),
    ],
    "without_biases": [
        ActivationLayer("tanh"),
        GatedDense(3, "sigmoid", bias=False),
        LayerNorm(bias=False),
        Dense(WIDTH, "tanh"),
        LayerNorm(0.1, affine=False),
        RMSNorm(0.1, affine=False),
        Dense(2, bias=False),
    ],
}
ACTIVATIONS = {
    dp.Identity: lambda z: z,
    dp.Tanh: torch.tanh,
    dp.GELU: functional.gelu,
    dp.SiLU: functional.silu,
    dp.Sigmoid: torch.sigmoid,
    dp.Softmax: lambda z: z.softmax(1),
}
each_architecture = pytest.mark.parametrize("name", ARCHITECTURES)


class Reference:
    """The same network in `torch.nn.functional`."""

    def __init__(self, net):
        self.root = net.architecture.root
        self.tensors = {name: torch.tensor(array, dtype=torch.float64) for name, array in get_parameters(net).items()}
        self.frozen = net.architecture.frozen
        for name, tensor in self.tensors.items():
            tensor.requires_grad_(not name.startswith("running") and name not in self.frozen)

    def forward(self, x, training=False, layer=None):
        layer = layer or self.root
        get_tensor = {key: self.tensors[p.name] for key, p in layer.parameters.items()}.get
        gains, shifts = get_tensor("gains"), get_tensor("shifts")
        match layer:
            case Sequential():
                y = x
                for child in layer.layers:
                    y = self.forward(y, training, child)
                return x + y if isinstance(layer, Residual) else y
            case GatedDense():
                return self.forward(x, training, layer.gate) * self.forward(x, training, layer.linear)
            case Dense():
                z = functional.linear(x, get_tensor("weights"), get_tensor("biases"))
                return ACTIVATIONS[type(layer.activation)](z)
            case ActivationLayer():
                return ACTIVATIONS[type(layer.activation)](x)
            case LayerNorm():
                return functional.layer_norm(x, x.shape[1:], gains, shifts, layer.eps)
            case RMSNorm():
                return functional.rms_norm(x, x.shape[1:], gains, layer.eps)
            case BatchNorm():
                training = training and len(x) > 1 and layer.parameters["running_means"].name not in self.frozen
                running = get_tensor("running_means"), get_tensor("running_variances")
                return functional.batch_norm(x, *running, gains, shifts, training, layer.momentum, layer.eps)
        return functional.dropout(x, layer.probability, training)

    def compute_cost(self, x, y, weight_decay, training=False):
        decayed = [t for name, t in self.tensors.items() if name.startswith("weights") and t.requires_grad]
        squares = (self.forward(torch.tensor(x), training) - torch.tensor(y)).square().sum() / len(x)
        return (squares + weight_decay * sum(tensor.square().sum() for tensor in decayed)) / 2

    def fit(self, x, y, batch_size, optimizer_class=torch.optim.SGD, clip_norm=None, **options):
        trainable = [tensor for tensor in self.tensors.values() if tensor.requires_grad]
        optimizer = optimizer_class(trainable, lr=0.02, **options)
        for start in [*range(0, len(x), batch_size)] * 2:
            optimizer.zero_grad()
            self.compute_cost(x[start : start + batch_size], y[start : start + batch_size], 0.01, True).backward()
            if clip_norm:
                norm = torch.nn.utils.get_total_norm([tensor.grad for tensor in trainable])
                for tensor in trainable:
                    tensor.grad *= min(clip_norm / norm, 1)
            optimizer.step()

    def assert_parameters_equal(self, net, tolerance=1e-9):
        for name, actual in get_parameters(net).items():
            np.testing.assert_allclose(actual, self.tensors[name].detach(), rtol=0, atol=tolerance, err_msg=name)


def create_case(name, row_count=37, **options):
    net, x = create_network(ARCHITECTURES[name], INPUT_SIZE, **options), np.random.default_rng(1).normal(1, 1, (99, 5))
    return net, Reference(net), x[:row_count], np.sin(x[:row_count, :2])


def fit_network(net, x, y, batch_size, optimizer=None, **options):
    optimizer = optimizer or dp.SGD(0.02)
    net.fit(x, y, optimizer=optimizer, batch_size=batch_size, epochs=2, shuffle=False, weight_decay=0.01, **options)


@each_architecture
def test_outputs_gradients_and_jacobian_match(name, device):
    net, reference, x, y = create_case(name, device=device)
    assert_close(net.predict(x), reference.forward(torch.tensor(x)).detach().numpy())
    gradient, cost = net.gradient(x, y, 0.01), reference.compute_cost(x, y, 0.01)
    cost.backward()
    assert gradient.cost == pytest.approx(cost.item(), rel=1e-12)
    assert list(gradient.grad_parameters) == list(reference.tensors)
    for key, tensor in reference.tensors.items():
        expected = tensor.grad if tensor.requires_grad else torch.zeros_like(tensor)
        np.testing.assert_allclose(gradient.grad_parameters[key], expected, atol=1e-12, err_msg=key)
    jacobian = torch.autograd.functional.jacobian(lambda x: reference.forward(x).sum(0), torch.tensor(x))
    assert_close(net.jacobian(x), jacobian.permute(1, 0, 2).numpy())


@each_architecture
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-9), ("float32", 2e-5)])
def test_sgd_matches_with_a_short_last_batch(name, device, dtype, tolerance):
    net, reference, x, y = create_case(name, device=device, dtype=dtype)
    fit_network(net, x, y, 16)
    reference.fit(x, y, 16)
    reference.assert_parameters_equal(net, tolerance)


@each_architecture
def test_sgd_matches_on_the_cuda_back_end(name, cuda):
    net, reference, x, y = create_case(name, 11, device=cuda)
    fit_network(net, x, y, 8)
    reference.fit(x, y, 8)
    reference.assert_parameters_equal(net)


@each_architecture
def test_adam_with_clipping_matches(name):
    net, reference, x, y = create_case(name)
    fit_network(net, x, y, 16, dp.Adam(0.02, epsilon=1e-16), clip_norm=0.5)  # The libraries scale epsilon differently.
    reference.fit(x, y, 16, torch.optim.Adam, 0.5, eps=1e-16)
    reference.assert_parameters_equal(net, 1e-7)


@each_architecture
def test_result_does_not_depend_on_the_thread_count(name, forced_workers):
    (first, _, x, y), (second, *_) = create_case(name, 99, n_jobs=1), create_case(name, 99, n_jobs=2)
    for net in first, second:
        fit_network(net, x, y, 64)
    assert forced_workers
    np.testing.assert_equal(get_parameters(second), get_parameters(first))


@pytest.mark.parametrize("is_blocked", [False, True])
def test_batch_norm_uses_running_statistics_for_a_last_batch_of_one_row(device, is_blocked, monkeypatch):
    if is_blocked:
        monkeypatch.setattr(descent, "_MAX_FUSED_ROWS", 1)
        monkeypatch.setattr(Engine, "block_rows", 8)
    net, reference, x, y = create_case("batch_norm", 39, device=device)
    fit_network(net, x, y, 19)
    reference.fit(x, y, 19)
    reference.assert_parameters_equal(net)


def test_batch_norm_sums_over_blocks_on_the_cuda_back_end(cuda, monkeypatch):
    monkeypatch.setattr(descent, "_MAX_FUSED_ROWS", 1)
    monkeypatch.setattr(Engine, "block_rows", 4)
    net = create_network([Dense(3, "tanh"), BatchNorm(), Dense(2)], INPUT_SIZE, device=cuda)
    reference, (_, _, x, y) = Reference(net), create_case("batch_norm", 7)
    fit_network(net, x, y, 7)
    reference.fit(x, y, 7)
    reference.assert_parameters_equal(net)


@pytest.mark.parametrize("is_blocked", [False, True])
def test_frozen_parameters_and_statistics_do_not_change(is_blocked, monkeypatch):
    if is_blocked:
        monkeypatch.setattr(descent, "_MAX_FUSED_ROWS", 1)
        monkeypatch.setattr(Engine, "block_rows", 8)
    frozen = ["weights.0", "biases.1", "gains.0", "running_means.1", "running_variances.1"]
    net, reference, x, y = create_case("batch_norm", frozen=frozen)
    initial = {name: get_parameters(net)[name].copy() for name in frozen}
    fit_network(net, x, y, 16)
    reference.fit(x, y, 16)
    reference.assert_parameters_equal(net)
    np.testing.assert_equal({name: get_parameters(net)[name] for name in frozen}, initial)


def test_lbfgs_minimizes_the_batch_normalized_cost_and_predicts_with_its_statistics():
    net, initial, x, y = create_case("batch_norm")
    history = net.fit(x, y, optimizer=dp.LBFGS(), epochs=30)
    expected = Reference(net).compute_cost(x, y, 0, training=True).item()
    assert history.cost[-1] == pytest.approx(expected, rel=1e-9)
    assert net.cost(x, y) == pytest.approx(expected, rel=1e-9)
    assert expected < initial.compute_cost(x, y, 0, training=True).item() / 20


@each_architecture
def test_onnx_outputs_match(name, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    net, reference, x, _ = create_case(name)
    dp.export(net, tmp_path / "net.onnx", "onnx")
    (actual,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"X": x})
    np.testing.assert_allclose(actual, reference.forward(torch.tensor(x)).detach(), atol=1e-7)
