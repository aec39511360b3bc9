import numpy as np
import pytest
from scipy import special

import deltaprop as dp

DEFINITIONS = {
    "elu": lambda z: np.where(z > 0, z, np.expm1(np.minimum(z, 0))),
    "leaky_relu": lambda z: np.maximum(z, z / 100),
    "mish": lambda z: z * np.tanh(np.logaddexp(0, z)),
    "selu": lambda z: np.where(z > 0, 1.0507009873554805 * z, 1.7580993408473766 * np.expm1(np.minimum(z, 0))),
    "silu": lambda z: z * special.expit(z),
    "softplus": lambda z: np.logaddexp(0, z),
    "identity": lambda z: z,
    "relu": lambda z: z * (z > 0),
    "sigmoid": special.expit,
    "softmax": lambda z: special.softmax(z, axis=1),
    "tanh": np.tanh,
}


def apply_activation(name, z, **options):
    net = dp.Network([z.shape[1]] * 2, output=name, **options)
    net.weights[0] = np.eye(z.shape[1])
    return net.predict(z)


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-6), ("float64", 1e-14)])
def test_activation_matches_its_definition_at_extreme_inputs(device, name, dtype, tolerance):
    z = np.array([[-3, -0.5, 0], [0.25, 1, 7], [-1e30, -1000, 1000], [1e30, 1e30, -20], [-900, -901, -902]], dtype)
    actual = apply_activation(name, z, dtype=dtype, device=device)
    np.testing.assert_allclose(actual, DEFINITIONS[name](z.astype(float)), rtol=tolerance, equal_nan=False)


def test_gelu_is_z_times_the_normal_distribution_function(device):
    z = np.array([[-1e30, -6, -1, 0, 0.3, 4, 1e30]])
    np.testing.assert_allclose(
        apply_activation("gelu", z, dtype="float64", device=device), z * special.ndtr(z), 1e-14, 1e-15
    )


def test_relu_propagates_nan(device):
    net = dp.Network([1, 1, 1], "identity", "relu", device=device)
    net.weights = [[[10]], [[0]]]  # The hidden unit overflows, and 0 times infinity is NaN.
    with pytest.raises(ValueError, match="not finite"):
        net.predict([[3e38]])


def test_relu_derivative_is_zero_at_zero(device):
    net = dp.Network([1, 1], output="relu", device=device)
    assert net.backprop([[0]], [5]).delta[0].tolist() == [[0]]
