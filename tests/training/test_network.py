import numpy as np
import pytest
from sklearn.datasets import load_digits

import deltaprop as dp
from tests.cases import get_state_bytes, make_problem


def test_textbook_network_learns_digits():
    x, y = load_digits(return_X_y=True)
    net = dp.Network([64, 30, 10], "sigmoid", "sigmoid", "quadratic", init="normal", input_scale=16, seed=0)
    net.fit(x[::2], y[::2], optimizer=dp.SGD(3.0), batch_size=10, epochs=100)
    assert (net.predict(x[1::2]).argmax(axis=1) == y[1::2]).mean() > 0.93


@pytest.mark.parametrize(
    ("init", "activation", "weights", "biases"),
    [
        ("fan_in", "tanh", 0.1, 0),
        ("fan_in", "relu", 0.02**0.5, 0),
        ("normal", "relu", 1, 1),
        ("small", "relu", 0.01, 0.01),
    ],
)
def test_initial_weights_have_the_documented_standard_deviation(init, activation, weights, biases):
    net = dp.Network([100, 2000, 2], activation, init=init, seed=0)
    assert (net.weights[0].shape, net.biases[0].shape) == ((2000, 100), (2000,))
    assert np.sqrt(np.square(net.weights[0]).mean()) == pytest.approx(weights, rel=0.01)
    assert np.sqrt(np.square(net.biases[0]).mean()) == pytest.approx(biases, rel=0.05)


def test_seed_determines_the_initial_weights():
    first, repeated, other, unseeded, other_unseeded = (
        get_state_bytes(dp.Network([3, 2], seed=seed)) for seed in (0, 0, 1, None, None)
    )
    assert first == repeated != other
    assert unseeded != other_unseeded


def test_assigning_an_array_and_writing_into_one_both_take_effect(device):
    net, w = dp.Network([2, 1], output="identity", device=device), np.array([[1.0, 2]], np.float32)
    net.fit([[1, 10]], [0], epochs=1)
    net.weights[0], net.biases[0] = w, [[100]]
    w[:] = 0  # The network has a copy.
    assert net.predict([[1, 10]]).tolist() == [[121]]
    net.weights[0][0, 1] += 1
    assert net.predict([[1, 10]]).tolist() == [[131]]


@pytest.mark.parametrize("invalid", [np.ones((3, 2)), np.full((2, 3), np.nan), np.full((2, 3), 1e39), 1.0])
def test_invalid_weights_raise_and_none_is_assigned(invalid):
    net = dp.Network([4, 3, 2], seed=0)
    before = get_state_bytes(net)
    with pytest.raises(ValueError, match=r"weights\[1\]"):
        net.weights = [np.ones((3, 4)), invalid]
    assert get_state_bytes(net) == before


def test_input_or_returned_array_is_never_overwritten(device):
    net, x, y = make_problem([5, 9, 3], 21, device=device)
    history, step = net.fit(x, y, epochs=1), net.backprop(x, y)
    arrays = [x, y, *net.weights, *net.biases, net.predict(x), history.cost, *net.state()[1].values()]
    arrays += [*step.z, *step.a, *step.delta, *step.grad_weights, *step.grad_biases]
    copies = list(map(np.array, arrays))
    net.fit(x, y, epochs=2)
    net.weights[0] = np.zeros((9, 5))
    net.predict(-x), net.backprop(-x, y)
    for array, original in zip(arrays, copies, strict=True):
        np.testing.assert_array_equal(array, original)


def test_only_fit_changes_the_network(device):
    net, x, y = make_problem([5, 9, 3], 21, device=device)
    before = get_state_bytes(net)
    net.predict(x), net.cost(x, y, 0.1), net.backprop(x, y, 0.1), net.evaluate(x, y), net.copy().fit(x, y)
    assert get_state_bytes(net) == before


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_results_have_the_networks_dtype(device, dtype):
    net, x, y = make_problem([5, 9, 3], 4, dtype=dtype, device=device)
    step = net.backprop(x, y, np.float64(0.1))
    arrays = [net.predict(x), *net.weights, *step.z, *step.delta, *step.grad_weights, *step.grad_biases]
    assert {array.dtype.name for array in arrays} == {dtype}


def test_one_output_takes_a_flat_y_as_targets():
    net = dp.Network([1, 1], output="identity")
    assert net.cost([[0], [0]], [3, -0.5]) == (9 + 0.25) / 4


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sizes", [3]),
        ("sizes", [3, 0, 2]),
        ("sizes", [3, 2.5]),
        ("sizes", 3),
        ("activation", "rleu"),
        ("activation", dp.ReLU),
        ("activation", np.tanh),
        ("activation", ["relu", "relu"]),
        ("output", None),
        ("cost", "relu"),
        ("init", "ones"),
        ("input_shift", [1, 2]),
        ("input_shift", np.nan),
        ("input_scale", [1, 0, 1]),
        ("classes", ["a", "a"]),
        ("dtype", "float16"),
        ("dtype", None),
        ("seed", -1),
        ("device", "tpu"),
        ("n_jobs", 0),
    ],
)
def test_invalid_constructor_argument_raises_with_its_name(name, value):
    with pytest.raises(ValueError, match=name):
        dp.Network(**{"sizes": [3, 4, 2], name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("optimizer", "adam"),
        ("optimizer", dp.Adam),
        ("batch_size", 0),
        ("batch_size", 2.5),
        ("epochs", -1),
        ("weight_decay", -0.1),
        ("weight_decay", np.nan),
        ("validation", 0.1),
    ],
)
def test_invalid_fit_argument_raises_with_its_name(name, value):
    net, x, y = make_problem([3, 2], 4)
    with pytest.raises(ValueError, match=name):
        net.fit(x, y, **{name: value})


def test_softmax_of_one_output_raises_in_fit():
    with pytest.raises(ValueError, match="output='sigmoid'"):
        dp.Network([1, 1]).fit([[0], [1]], [0, 1])


def test_wide_layers_are_initialized_saved_and_copied_completely(tmp_path):
    net = dp.Network([300, 530, 2], init="normal", dtype="float64", seed=3)
    expected = np.random.default_rng(3).normal(size=(530, 300))
    net.save(tmp_path / "net")
    for restored in net, net.copy(), net.copy("float64"), dp.load(tmp_path / "net"):
        np.testing.assert_array_equal(restored.weights[0], expected)


def test_copy_shares_no_mutable_state():
    x, y = np.eye(4), [0, 1, 0, 1]
    net = dp.Network([4, 3, 2], seed=0)
    net.fit(x, y, epochs=2, validation=(x, y), stopping=dp.EarlyStopping())
    (config, arrays), clone = net.state(), net.copy()
    clone.weights[0][:] = 0
    clone.fit(x, y, epochs=2, validation=(x, y), stopping=dp.EarlyStopping())
    np.testing.assert_equal(net.state(), (config, arrays))
