"""`check_gradients` passes built-in layers, and names a custom layer whose backward pass is wrong."""

from dataclasses import dataclass

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.layers import ActivationLayer, BatchNorm, Dense, Dropout, GatedDense, LayerNorm, Residual, Sequential
from tests.layers.test_base import PReLU

X = np.random.default_rng(0).normal(size=(12, 3))
Y = np.sin(X[:, :2])


class WrongInputGradient(PReLU):
    def backward(self, context, saved, output_gradient):
        return output_gradient, super().backward(context, saved, output_gradient)[1]


class MissingParameterGradient(PReLU):
    def backward(self, context, saved, output_gradient):
        return super().backward(context, saved, output_gradient)[0], {}


class WrongInTraining(Dropout):
    def backward(self, context, saved, output_gradient):
        return output_gradient, {}


class MissingSkipGradient(Residual):
    backward = Sequential.backward


class CustomResidual(Residual):
    pass


class CustomBatchNorm(BatchNorm):
    pass


@dataclass(frozen=True)
class WrongTanh(dp.Tanh):
    def slope(self, xp, z, a):
        return 1 - a


def create_network(layer, activation="tanh", **options):
    tree = [Dense(4, activation), Sequential([layer]), Dense(2, bias=False)]
    return dp.Network.from_layers(tree, 3, seed=0, device="numpy", **options)


@pytest.mark.parametrize(
    "layer", [PReLU(), CustomBatchNorm(), CustomResidual([LayerNorm(), GatedDense(4), Dropout(), BatchNorm()])]
)
def test_correct_layer_passes(layer):
    check = dp.check_gradients(create_network(layer, "relu", frozen=[0]), X, Y, 0.1)  # Inputs of 0 are at a kink.
    assert check.passed, check
    assert len(check.layer_errors) == 1
    assert check.verdicts[0].parameter == "weights[0]"


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (WrongInputGradient(), "layers[1][0] (WrongInputGradient)"),
        (MissingParameterGradient(), "layers[1][0] (MissingParameterGradient)"),
        (WrongInTraining(), "layers[1][0] (WrongInTraining)"),
        (MissingSkipGradient([PReLU()]), "layers[1][0] (MissingSkipGradient)"),
        (CustomResidual([PReLU(), WrongInputGradient(), Dense(4)]), "layers[1][0][1] (WrongInputGradient)"),
        (ActivationLayer(WrongTanh()), "layers[1][0] (ActivationLayer)"),
    ],
)
def test_wrong_backward_pass_is_attributed_to_its_layer(layer, name):
    check = dp.check_gradients(create_network(layer), X, Y)
    assert not check.passed
    assert check.failed_layers == [name]
    assert name in repr(check).splitlines()[0]


def test_supplied_gradients_are_matched_to_the_dense_layers():
    net = create_network(LayerNorm(), dtype="float64")
    _, grad_weights, grad_biases = net.gradient(X, Y)
    assert dp.check_gradients(net, X, Y, gradients=(grad_weights, grad_biases)).passed
    check = dp.check_gradients(net, X, Y, gradients=([grad_weights[0], 2 * grad_weights[1]], grad_biases))
    assert [result.parameter for result in check.verdicts if result.error > check.tolerance] == ["weights[1]"]
