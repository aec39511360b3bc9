import itertools
import math

import autograd
import autograd.numpy as anp
import numpy as np
import pytest

import deltaprop as dp
from deltaprop.analysis import path_search


class Softsign(dp.Activation):
    def value(self, xp, z):
        return z / (1 + xp.abs(z))

    def slope(self, xp, z, a):
        return (1 - xp.abs(a)) ** 2


class Quartic(dp.Cost):
    def value(self, xp, a, y):
        return (a - y) ** 4

    def slope(self, xp, a, y):
        return 4 * (a - y) ** 3


SOFTSIGN, QUARTIC = Softsign(), Quartic()
SIGMAS = {
    "identity": lambda z: z,
    "relu": lambda z: anp.maximum(z, 0),
    "sigmoid": lambda z: 1 / (1 + anp.exp(-z)),
    "softmax": lambda z: anp.exp(z) / anp.sum(anp.exp(z)),
    "tanh": anp.tanh,
    SOFTSIGN: lambda z: z / (1 + anp.abs(z)),
}
X, Y = np.array([0.5, -1.0, 2.0]), np.array([0.0, 1.0, 0.0])
FORMULAS = [
    ("sigmoid", "sigmoid", "quadratic"),
    ("sigmoid", "sigmoid", "cross_entropy"),
    ("relu", "softmax", "cross_entropy"),
    ("tanh", "softmax", "quadratic"),
    ("softmax", "identity", "quadratic"),
    ("softmax", "softmax", "cross_entropy"),
    (SOFTSIGN, SOFTSIGN, QUARTIC),
]


def create_network(formulas=FORMULAS[0], sizes=(3, 4, 5, 4, 3), **options):
    return dp.Network(
        sizes, *formulas, **{"init": "normal", "dtype": "float64", "seed": 1, "device": "numpy"} | options
    )


def compute_reference_cost(weights, biases, formulas, x=X):
    hidden, output, cost = formulas
    a = x
    for l, (w, b) in enumerate(zip(weights, biases, strict=True)):
        a = SIGMAS[hidden if l < len(weights) - 1 else output](anp.dot(w, a) + b)
    if cost == "cross_entropy":
        return -anp.sum(Y * anp.log(a) + (0 if output == "softmax" else (1 - Y) * anp.log(1 - a)))
    return anp.sum((a - Y) ** 4 if cost is QUARTIC else (a - Y) ** 2 / 2)


def copy_weights_and_biases(net):
    return [w.astype(float) for w in net.weights], [b.astype(float) for b in net.biases]


def compute_reference_gradient(net, formulas, x=X):
    return autograd.grad(compute_reference_cost)(*copy_weights_and_biases(net), formulas, x)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("formulas", FORMULAS)
def test_all_paths_sum_to_autograds_gradient(formulas, dtype):
    net = create_network(formulas, dtype=dtype)
    for layer, expected in enumerate(compute_reference_gradient(net, formulas)):
        for j in range(len(expected)):
            result = dp.explain(net, X, Y, weight=(layer, j, 1), top=None)
            assert math.fsum(path.value for path in result.paths) == pytest.approx(expected[j, 1], abs=1e-12)
            assert result.total == pytest.approx(expected[j, 1], abs=1e-12)
            units = itertools.product([j], *map(range, net.sizes[layer + 2 :]))
            assert sorted(path.neurons for path in result.paths) == list(units)
            assert result.n_paths == len(result.paths)
            assert all(math.prod(path.factors) == path.value for path in result.paths)


def test_factors_are_the_local_derivatives():
    net, sigma = create_network(sizes=(3, 4, 5, 3)), SIGMAS["sigmoid"]
    layers = [lambda a, w=w, b=b: sigma(anp.dot(w, a) + b) for w, b in zip(*copy_weights_and_biases(net), strict=True)]
    a = list(itertools.accumulate(layers, lambda a, layer: layer(a), initial=X))
    first = autograd.grad(lambda w: sigma(anp.dot(w, X) + net.biases[0])[2])(net.weights[0])[2, 1]
    second, third = (autograd.jacobian(layers[l])(a[l]) for l in (1, 2))
    result = dp.explain(net, X, Y, weight=(0, 2, 1), top=None)
    assert result.factor_names == ("da0/dw", "da1/da0", "da2/da1", "dC/da2")
    for (j, q, m), factors, _ in result.paths:
        assert factors == pytest.approx((first, second[q, j], third[m, q], a[3][m] - Y[m]), abs=1e-14)


@pytest.mark.parametrize("formulas", FORMULAS)
@pytest.mark.parametrize("top", [1, 7, 59, 1000])
def test_top_paths_are_the_largest_of_all(formulas, top):
    net = create_network(formulas)
    magnitudes = sorted((abs(path.value) for path in dp.explain(net, X, Y, (0, 3, 2), top=None).paths), reverse=True)
    assert [abs(path.value) for path in dp.explain(net, X, Y, (0, 3, 2), top=top).paths] == magnitudes[:top]


@pytest.mark.parametrize("count", [1, 2, 5, 40, 360])
@pytest.mark.parametrize("seed", range(5))
def test_search_in_blocks_equals_brute_force(monkeypatch, seed, count):
    monkeypatch.setattr(path_search, "_CANDIDATES_PER_BLOCK", 12)
    random, sizes = np.random.default_rng(seed), (2, 6, 5, 4, 3)
    jacobians = [random.normal(size=(q, n)) * (random.random((q, n)) < 0.7) for n, q in itertools.pairwise(sizes)]

    def compute_magnitude(path):
        return abs(
            math.prod(jacobian[q, n] for jacobian, (n, q) in zip(jacobians, itertools.pairwise(path), strict=True))
        )

    magnitudes = sorted(map(compute_magnitude, itertools.product([1], *map(range, sizes[1:]))), reverse=True)
    paths = path_search.find_top_paths({(l, l + 1): jacobian for l, jacobian in enumerate(jacobians)}, 1, count)
    assert len(np.unique(paths, axis=0)) == count
    np.testing.assert_allclose(list(map(compute_magnitude, paths)), magnitudes[:count], rtol=1e-12)


def test_search_ranks_products_that_underflow():
    jacobians = {(0, 1): np.array([[1e-200], [1e-200]]), (1, 2): np.array([[1e-200, 3e-200]])}
    assert path_search.find_top_paths(jacobians, 0, 1).tolist() == [[0, 1, 0]]


def test_more_paths_than_an_int64_holds_are_counted_and_searched():
    result = dp.explain(create_network(("tanh", "identity", "quadratic"), (3, *[10] * 30, 3)), X, Y, (0, 0, 0))
    assert (result.n_paths, len(result.paths)) == (3 * 10**29, 10)


@pytest.mark.parametrize("output", ["sigmoid", "softmax"])
def test_saturated_wrong_output_has_finite_paths(output):
    net = create_network(("identity", output, "cross_entropy"), (1, 1, 2))
    net.weights, net.biases = ([[1]], [[1000], [-2000]]), ([0], [0, 0])
    result = dp.explain(net, [1], 1, (0, 0, 0))
    assert result.paths == (((0, 1), (1, -2000, -1), 2000), ((0, 0), (1, 1000, 1), 1000))
    assert result.factor_names == ("da0/dw", "dz1/da0", "dC/dz1")
    assert result.real_change == pytest.approx(result.predicted_change)


def test_first_layer_sees_scaled_inputs():
    net = create_network(input_shift=[1, 2, 3], input_scale=[2, -4, 8])
    expected = compute_reference_gradient(net, FORMULAS[0], (X - [1, 2, 3]) / [2, -4, 8])[0][2, 1]
    assert sum(path.value for path in dp.explain(net, X, Y, (0, 2, 1), top=None).paths) == pytest.approx(expected)


@pytest.mark.parametrize("change", [1e-3, -0.5, 0])
def test_real_change_is_that_of_moving_the_weight_and_the_network_is_unchanged(change):
    net = create_network()
    (weights, biases), (moved, _) = copy_weights_and_biases(net), copy_weights_and_biases(net)
    moved[1][2, 3] += change
    result = dp.explain(net, X, Y, (1, 2, 3), change=change)
    expected = compute_reference_cost(moved, biases, FORMULAS[0]) - compute_reference_cost(weights, biases, FORMULAS[0])
    assert result.real_change == pytest.approx(expected, abs=1e-14)
    assert result.predicted_change == pytest.approx(compute_reference_gradient(net, FORMULAS[0])[1][2, 3] * change)
    np.testing.assert_array_equal(net.weights[1], weights[1])


def test_equivalent_sample_and_weight_arguments_give_equal_results():
    net = create_network()
    expected = dp.explain(net, X, Y, (2, 3, 0))
    for x, y in [(X, 1), (X[None], [1]), (X.tolist(), Y[None]), (X, np.uint8(1)), (X, Y.astype(bool))]:
        assert dp.explain(net, x, y, (2, 3, 0)) == expected
    for weight in [(-2, -1, -5), [2, 3, 0], np.array([2, 3, 0], np.uint8)]:
        assert dp.explain(net, X, Y, weight) == expected


def test_one_number_is_the_target_of_a_single_output():
    net = create_network(("identity", "identity", "quadratic"), (1, 1))
    net.weights, net.biases = [[[2]]], [[0]]
    assert dp.explain(net, 3, 0.5, (0, 0, 0)).paths == (((0,), (3, 5.5), 16.5),)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": (4, 0, 0)}, "layers go from 0 to 3"),
        ({"weight": (-5, 0, 0)}, "layers go from 0 to 3"),
        ({"weight": (1, 5, 0)}, "j goes from 0 to 4, and k to 3"),
        ({"weight": (1, 0, -5)}, "j goes from 0 to 4, and k to 3"),
        ({"weight": (0, 0)}, "three integers"),
        ({"weight": (0, 0.5, 0)}, "three integers"),
        ({"weight": 3}, "three integers"),
        ({"weight": None}, "either weight=.* or bias="),
        ({"bias": (0, 0)}, "either weight=.* or bias="),
        ({"weight": None, "bias": (0, 0, 0)}, "two integers"),
        ({"weight": None, "bias": (1, 5)}, "j goes from 0 to 4"),
        ({"top": 0}, "top must be an integer >= 1"),
        ({"change": np.nan}, "change must be a finite number"),
        ({"x": [X, X]}, r"one sample of shape \(3,\)"),
        ({"x": [0, np.nan, 0]}, "x has NaN"),
        ({"y": [0, 1]}, "one class index or one row"),
        ({"y": 3}, "from 0 to 2"),
    ],
)
def test_invalid_argument_raises_an_error_with_the_valid_range(arguments, message):
    with pytest.raises(ValueError, match=message):
        dp.explain(create_network(), **{"x": X, "y": Y, "weight": (0, 0, 0)} | arguments)


@pytest.mark.parametrize("top", [None, 100_001])
def test_too_many_paths_are_rejected_with_the_limit(top):
    with pytest.raises(ValueError, match="120,000 paths, and at most 100,000"):
        dp.explain(create_network(sizes=(3, 2, 200, 200, 3)), X, Y, (0, 0, 0), top=top)


def test_overflow_is_an_error_and_not_a_list_of_nan():
    net = create_network(("identity", "identity", "quadratic"))
    net.weights[0][...] = 1e200
    with pytest.raises(ValueError, match="not finite"):
        dp.explain(net, [1e200] * 3, Y, (0, 0, 0))


def test_long_list_prints_its_head_and_the_sum_of_the_rest():
    result = dp.explain(create_network(), X, Y, (0, 0, 0), top=None)
    assert "the sum over 60 paths" in repr(result)
    assert f"the others to {sum(path.value for path in result.paths[20:]):.4g}." in repr(result)
    assert result._repr_html_().count("<tr>") == 21


@pytest.mark.parametrize("formulas", FORMULAS)
def test_paths_of_a_bias_sum_to_autograds_gradient(formulas):
    net = create_network(formulas)
    weights, biases = copy_weights_and_biases(net)
    for layer, expected in enumerate(autograd.grad(compute_reference_cost, 1)(weights, biases, formulas)):
        result = dp.explain(net, X, Y, bias=(layer, -1), top=None, change=1e-7)
        assert (result.weight, result.bias) == (None, (layer, len(expected) - 1))
        assert math.fsum(path.value for path in result.paths) == pytest.approx(expected[-1], abs=1e-12)
        assert [result.total, result.real_change / 1e-7] == pytest.approx([expected[-1]] * 2, abs=1e-5)
        assert f"for biases[{layer}][{len(expected) - 1}]" in repr(result)
        assert result.factor_names[0].endswith("/db")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({}, ""),
        ({"x": [0]}, "the weight multiplies input 0 of layer 0, which is 0 at this sample"),
        ({"x": [-2]}, "unit 0 of layer 0 is inactive or saturated: sigma'(z) = 0 at z = -2"),
        ({"hidden": [[-1, 0], [-1, 0]]}, "every unit of layer 1 is inactive or saturated: sigma'(z) = 0"),
        ({"hidden": [[-1, 0], [0, 1]]}, "sigma'(z) = 0 at every unit of layer 1 that they reach"),
        ({"hidden": [[0, 1], [0, 1]]}, "every weight, or other factor, on their way into layer 1 is 0"),
        ({"y": 4}, "the cost's derivative is 0 at every output that they reach"),
        ({"hidden": [[1e-200, 1], [0, 1]], "x": [1e-200]}, "each product underflows float64"),
    ],
)
def test_cause_is_named_if_every_path_is_zero(changes, reason):
    case = {"x": [1], "y": 1, "hidden": np.ones((2, 2))} | changes
    net = create_network(("relu", "identity", "quadratic"), (1, 2, 2, 1), init="zeros")
    net.weights = [[1], [1]], case["hidden"], [[1, 1]]
    result = dp.explain(net, case["x"], case["y"], (0, 0, 0))
    assert result.zero_reason == reason
    assert (f"Every path is zero, because {reason}." in repr(result)) == bool(reason)


def test_paths_that_cancel_have_no_zero_reason():
    net = create_network(("identity", "identity", "quadratic"), (1, 1, 2), init="zeros")
    net.weights = [[1]], [[1], [-1]]
    result = dp.explain(net, [1], [0, -2], (0, 0, 0))
    assert (result.total, result.zero_reason) == (0, "")
