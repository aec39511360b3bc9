"""The analyses on networks that are not chains of dense layers."""

import math
from dataclasses import dataclass

import numpy as np
import pytest

import deltaprop as dp
from deltaprop import plots
from deltaprop.layers import (
    ActivationLayer,
    BatchNorm,
    Dense,
    Dropout,
    GatedDense,
    LayerNorm,
    Residual,
    Sequential,
)
from deltaprop.layers.lookup import Embedding

X, Y = np.array([2.0, -1.0, 0.5]), np.array([0.3, -0.7])
HEAD = Dense(2)
TREES = {
    "residual": [Dense(3, "tanh"), Residual([Dense(4, "tanh"), Dropout(0.5), Dense(3)]), HEAD],
    "pre-norm": [Dense(3), *[Residual([LayerNorm(), Dense(2, "gelu"), Dense(3, bias=False)])] * 2, LayerNorm(), HEAD],
    "nested": [Dense(3, "softmax"), Residual([Residual([Dense(3, "tanh")]), Residual([Dropout()])]), HEAD],
    "gated": [Dense(3, "tanh"), Residual([GatedDense(3)]), BatchNorm(), ActivationLayer("tanh"), HEAD],
    "embedded": [Embedding([3], 2), Dense(3, "tanh"), Sequential([Dense(3, "tanh")]), HEAD],
}


@dataclass(frozen=True)
class CustomBlock(Sequential):
    pass


def create_network(layers, **options):
    return dp.Network.from_layers(layers, 3, dtype="float64", seed=0, device="numpy", **options)


@pytest.mark.parametrize("name", TREES)
def test_paths_of_every_layer_sum_to_the_finite_difference(name):
    net = create_network(TREES[name])
    for layer, expected in enumerate(dp.finite_differences(net, X[None], Y[None]).grad_weights):
        result = dp.explain(net, X, Y, (layer, 1, -1), top=None)
        assert math.fsum(path.value for path in result.paths) == pytest.approx(expected[1, -1], abs=1e-7)
        assert len({path.neurons for path in result.paths}) == len(result.paths) == result.n_paths
        for top in 1, 3, 10:
            magnitudes = [abs(path.value) for path in dp.explain(net, X, Y, (layer, 1, -1), top=top).paths]
            assert magnitudes == pytest.approx([abs(path.value) for path in result.paths[:top]], rel=1e-12)
        assert repr(result)


def test_skip_connection_is_a_path_of_its_own():
    net = create_network([Dense(1), Residual([Dense(1)]), Dense(1)])
    net.weights = [[1, 0, 0]], [[3]], [[5]]  # The output is 5 (2 + 3 · 2) = 40.
    result = dp.explain(net, X, 39, (0, 0, 0))
    assert result.paths == (((0, 0, 0), (2, 3, 5, 1), 30), ((0, None, 0), (2, 1, 5, 1), 10))
    assert result.factor_names == ("da0/dw", "da1/da0", "da2/d(a0|a1)", "dC/da2")
    assert "0 > skip > 0" in repr(result)


def test_skip_connection_carries_the_gradient_past_a_dead_branch():
    net = create_network([Dense(1), Residual([Dense(1, "relu")]), Dense(1)])
    net.weights = [[1, 0, 0]], [[-3]], [[5]]
    result = dp.explain(net, X, 9, (0, 0, 0))
    assert (result.total, result.zero_reason, result.paths[0].neurons) == (10, "", (0, None, 0))


def test_frozen_weight_is_explained_like_a_trainable_one():
    frozen, trainable = (create_network(TREES["residual"], frozen=indices) for indices in ([0], []))
    assert dp.explain(frozen, X, Y, (0, 0, 0)) == dp.explain(trainable, X, Y, (0, 0, 0))
    assert frozen.frozen


@pytest.mark.parametrize(
    "analyze",
    [
        lambda net: net.backprop(X[None], Y[None]).weighted_delta,
        lambda net: net.backprop(X[None], Y[None]).worked_example,
        lambda net: plots.network_diagram(net, X, Y),
    ],
)
def test_analysis_of_a_chain_names_the_layer_that_it_does_not_support(analyze):
    with pytest.raises(ValueError, match=r"chain of Dense layers, but the network has layers\[1\] \(Residual\)"):
        analyze(create_network(TREES["residual"]))


def test_explain_names_the_layer_that_it_does_not_support():
    with pytest.raises(ValueError, match=r"layers\[1\]\[2\] \(Dense\) has bias=False"):
        dp.explain(create_network(TREES["pre-norm"]), X, Y, bias=(2, 0))
    net = create_network([Dense(3), CustomBlock([Dense(3)]), HEAD])
    with pytest.raises(ValueError, match=r"inside layers\[1\] \(CustomBlock\)"):
        dp.explain(net, X, Y, (0, 0, 0))
    assert dp.explain(net, X, Y, (2, 0, 0)).n_paths == 1


def test_backprop_of_a_tree_prints_a_summary_and_has_the_factors_of_bp1():
    step = create_network(TREES["residual"]).backprop(X[None], Y[None])
    assert "root mean square" in repr(step)
    np.testing.assert_allclose(step.grad_output * step.sigma_prime[-1], step.delta[-1])


def test_worked_example_omits_absent_and_frozen_parameters():
    net = create_network([Dense(1, "tanh"), Dropout(), Dense(2, bias=False)], frozen=["weights.0"])
    lines = net.backprop(X[None], Y[None]).worked_example.lines
    gradients = [line.quantity for line in lines if line.equation in ("BP3", "BP4")]
    assert gradients == ["grad_biases[0][0]", "grad_weights[1][0, 0]", "grad_weights[1][1, 0]"]


def test_diagnosis_names_the_layers_that_it_skips():
    diagnosis = dp.diagnose(create_network(TREES["gated"]), X[None], Y[None])
    assert diagnosis.skipped_layers == ("layers[3] (ActivationLayer)",)
    assert "layers[3] (ActivationLayer) was not examined" in repr(diagnosis)


@pytest.mark.parametrize(("layer", "expected"), [(1, [1]), (2, [])])
def test_zero_weights_are_identical_units_except_at_the_end_of_a_residual_branch(layer, expected):
    net = create_network(TREES["residual"])
    net.weights[layer][...] = 0
    findings = dp.diagnose(net, X[None], Y[None]).findings
    assert [finding.layer for finding in findings if finding.kind == "identical"] == expected
