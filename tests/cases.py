"""Networks and data for tests."""

from dataclasses import dataclass

import numpy as np
from hypothesis import strategies as st

import deltaprop as dp
from deltaprop.formulas.activations import ACTIVATIONS, Softmax
from deltaprop.formulas.math import PRIMITIVES

# Consecutive exp layers overflow, so exp is tested only as an output activation.
HIDDEN_ACTIVATIONS = [name for name in ACTIVATIONS if name != "exp"]
# 1, and the sizes around each vector width.
EDGE_SIZES = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65])
# Also the sizes around the tile width and the block sizes of a matmul's k dimension.
ANY_SIZES = EDGE_SIZES | st.sampled_from([127, 129, 255, 256, 257, 300, 513])


@dataclass(frozen=True)
class Softsign(dp.Activation):
    half_saturation: float = 1.0

    def value(self, xp, z):
        return z / (self.half_saturation + xp.abs(z))

    def slope(self, xp, z, a):
        return self.half_saturation / (self.half_saturation + xp.abs(z)) ** 2


def make_problem(sizes, rows, *formulas, density=1.0, labels=False, seed=0, dtype="float64", **options):
    """Return a network with random biases, inputs with the nonzero fraction `density`, and valid targets."""
    random = np.random.default_rng(seed)
    net = dp.Network(sizes, *formulas, dtype=dtype, seed=seed, **options)
    net.biases = [random.normal(0, 0.3, size) for size in sizes[1:]]
    x = random.normal(size=(rows, sizes[0])) * (random.random((rows, sizes[0])) < density)
    if labels:
        return net, x, random.integers(max(sizes[-1], 2), size=rows)
    if isinstance(net.architecture.activations[-1], Softmax):
        return net, x, random.dirichlet(np.ones(sizes[-1]), rows)
    minimum, maximum = net.architecture.cost.target_range
    return net, x, random.uniform(max(minimum, -2), min(maximum, 2), (rows, sizes[-1]))


def get_state_bytes(net):
    """Return the weights, moments, random state and history in a form that compares bitwise."""
    config, arrays = net.state()
    return config, {name: array.tobytes() for name, array in arrays.items()}


def apply_all_primitives(xp, x):
    """A formula with a result for each primitive and each operator."""
    unary = [getattr(xp, name)(x) for name in PRIMITIVES if name not in ("maximum", "minimum", "where")]
    binary = xp.maximum(x, 0), xp.minimum(0.5, x), xp.where(x, 1, -1), x + 3, 1 - x, x * x, 3 / x, -x
    return *unary, *binary, x < 1, x <= 1, x > 1, x >= 1, x == 1, x != 1, (x > 0) & (x < 2), ~(x > 0) | (x > 2)
