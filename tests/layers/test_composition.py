"""Dropout layers, fusion of the forward pass, and the errors of invalid layers."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.sparse import csr_array

import deltaprop as dp
from deltaprop.backends.ir.operations import Map
from deltaprop.backends.ir.recorder import record_step
from deltaprop.layers import (
    ActivationLayer,
    BatchNorm,
    Dense,
    Dropout,
    GatedDense,
    LayerNorm,
    Residual,
    RMSNorm,
    Sequential,
    steps,
)
from deltaprop.layers.updates import UpdateConfig
from deltaprop.training import descent
from deltaprop.training.engine import Engine
from tests.layers.fitting import create_network, get_parameters
from tests.oracle import assert_close

X = np.random.default_rng(0).normal(size=(21, 4))
Y = np.sin(X[:, :2])


def count_training_operations(layers):
    """Return the numbers of matmuls and of separate maps in a training step."""
    net, config = create_network(layers, 4).architecture, steps.StepConfig(is_training=True)
    operations = record_step(
        lambda ops: steps.train_step(ops, net, steps.InputSpec(), config, UpdateConfig(dp.SGD(0.1)), False), 8
    )
    has_matmul = [bool(operation.matmul_operands) for operation in operations if isinstance(operation, Map)]
    return has_matmul.count(True), has_matmul.count(False)


def test_dropout_activations_and_residual_additions_add_no_operation():
    block = Residual([Dense(9), ActivationLayer("gelu"), Dropout(0.1), Dense(8)])
    layers = [Dense(8, "relu"), Dropout(0.2), block, ActivationLayer("relu"), Dense(2)]
    assert count_training_operations(layers) == count_training_operations([Dense(8), Dense(9), Dense(8), Dense(2)])


def test_subclass_that_overrides_forward_is_not_bypassed_by_fusion():
    @dataclass(frozen=True)
    class NegatedDense(Dense):
        def forward(self, context, inputs):
            outputs, saved = super().forward(context, inputs)
            return context.ops.map(lambda xp, a: -a, outputs)[0], saved

    net = create_network([NegatedDense(3), ActivationLayer("relu"), Dense(2)], 4)
    p = get_parameters(net)
    hidden = np.maximum(-(X @ p["weights.0"].T + p["biases.0"]), 0)
    assert_close(net.predict(X), hidden @ p["weights.1"].T + p["biases.1"])


def recover_dropout_masks(device, dropout_count, width):
    """Train one step on one row of ones, where the change in each weight is proportional to the mask."""
    net = create_network(
        [Dense(width, bias=False), *[Dropout(0.25)] * dropout_count, Dense(1, bias=False)], 1, device=device
    )
    first, last = get_parameters(net).values()
    first[...], last[...] = 1, 1
    assert net.predict([[1.0]]).item() == width
    history = net.fit([[1.0]], [[0.0]], optimizer=dp.SGD(1.0), epochs=1)
    output = np.sqrt(2 * history.cost[0])
    backward_mask, forward_mask = ((1 - weights.ravel()) / output for weights in get_parameters(net).values())
    assert forward_mask.sum() == pytest.approx(output)
    return forward_mask, backward_mask


@pytest.mark.parametrize("dropout_count", [1, 2])
def test_dropout_layers_apply_independent_masks_in_both_passes(device, dropout_count):
    forward_mask, backward_mask = recover_dropout_masks(device, dropout_count, 4000)
    keep_probability = 0.75**dropout_count
    assert_close(backward_mask, forward_mask)
    assert_close(forward_mask, (forward_mask > 0.5) / keep_probability)
    assert np.mean(forward_mask > 0.5) == pytest.approx(keep_probability, abs=0.03)


def test_dropout_layer_draws_the_same_mask_on_the_cuda_back_end(cuda):
    forward_mask, backward_mask = recover_dropout_masks(cuda, 2, 64)
    assert_close(backward_mask, forward_mask)
    assert_close(forward_mask, recover_dropout_masks("cpu", 2, 64)[0])


def test_blocks_of_a_batch_share_dropout_masks_and_statistics(monkeypatch):
    layers = [Dense(6, "tanh"), Dropout(0.3), BatchNorm(), GatedDense(5), BatchNorm(), Dropout(0.3), Dense(2)]
    fused, blocked = create_network(layers, 4), create_network(layers, 4)
    fused.fit(X, Y, optimizer=dp.SGD(0.05), batch_size=12, epochs=2, dropout=0.1)
    monkeypatch.setattr(descent, "_MAX_FUSED_ROWS", 1)
    monkeypatch.setattr(Engine, "block_rows", 4)
    blocked.fit(X, Y, optimizer=dp.SGD(0.05), batch_size=12, epochs=2, dropout=0.1)
    for name, expected in get_parameters(fused).items():
        assert_close(get_parameters(blocked)[name], expected, name=name)


def test_sparse_inputs_need_a_first_layer_that_is_a_matmul(device):
    net = create_network([Sequential([GatedDense(3)]), Dense(2)], 4, device=device)
    assert_close(net.predict(csr_array(X)), net.predict(X))
    with pytest.raises(ValueError, match=r"layers\[0\] \(LayerNorm\) needs dense inputs"):
        create_network([LayerNorm(), Dense(2)], 4, device=device).predict(csr_array(X))


def test_residual_size_mismatch_names_the_layer_and_both_sizes():
    with pytest.raises(ValueError, match=r"layers\[1\]\[0\] \(Residual\) has 8 inputs, but its branch has 9 outputs"):
        create_network([Dense(8), Sequential([Residual([Dense(9)])]), Dense(2)], 4)


@pytest.mark.parametrize(
    ("layer", "row_count", "options", "message"),
    [
        (BatchNorm(), 21, {"batch_size": 1}, r"layers\[1\] \(BatchNorm\) needs .* 2 rows, but batch_size=1 "),
        (BatchNorm(), 1, {}, r"layers\[1\] \(BatchNorm\) needs .* len\(x\)=1"),
        (Dropout(), 21, {"optimizer": dp.LBFGS()}, r"takes no layers\[1\] \(Dropout\)"),
    ],
)
def test_unsupported_fit_raises_before_any_weight_changes(layer, row_count, options, message):
    net = create_network([Dense(3), layer, Dense(2)], 4)
    expected = {name: array.copy() for name, array in get_parameters(net).items()}
    with pytest.raises(ValueError, match=message):
        net.fit(X[:row_count], Y[:row_count], **options)
    np.testing.assert_equal(get_parameters(net), expected)


@pytest.mark.parametrize(
    ("cls", "arguments", "message"),
    [
        (Dense, (0,), "units must be an integer >= 1, not 0"),
        (Dense, (3, "swish"), "activation must be one of .* not 'swish'"),
        (GatedDense, (3, "silu", "no"), "bias must be True or False, not 'no'"),
        (Dropout, (1,), "probability must be .* < 1, not 1"),
        (LayerNorm, (0,), "eps must be .* > 0 and < 1, not 0"),
        (LayerNorm, (128,), "eps must be .* < 1, not 128"),
        (RMSNorm, (1e-5, 1), "affine must be True or False, not 1"),
        (BatchNorm, (1e-5, 1.5), "momentum must be a number from 0 to 1, not 1.5"),
        (Sequential, ([],), "at least one Layer"),
        (Residual, ([Dense(3), LayerNorm],), r"layers\[1\] must be an instance of Layer"),
    ],
)
def test_invalid_layer_argument_raises_an_error(cls, arguments, message):
    with pytest.raises(ValueError, match=message):
        cls(*arguments)
