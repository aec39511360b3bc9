"""Reference implementations: autograd's derivatives, and a training loop in NumPy."""

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.scipy.special import erf

import deltaprop as dp


class AutogradMath:
    """The `xp` under which autograd differentiates a formula's `value`. It uses no hand-written derivative."""

    erf = staticmethod(erf)

    def __getattr__(self, name):
        return getattr(anp, name)

    def row_sum(self, x):
        return anp.sum(x, axis=-1, keepdims=True)

    def row_max(self, x):
        return anp.max(x, axis=-1, keepdims=True)


XP = AutogradMath()


def compute_reference_forward(net, weights, biases, x, z_offsets=None):
    z, a = [], [np.asarray(x, np.float64)]
    for l, activation in enumerate(net.architecture.activations):
        z.append(anp.dot(a[-1], weights[l].T) + biases[l] + (z_offsets[l] if z_offsets else 0))
        a.append(activation.value(XP, z[-1]))
    return z, a[1:]


def compute_reference_backprop(net, x, y, weight_decay=0.0, parameters=None):
    """Return the expected fields of `net.backprop`, in float64."""
    weights, biases = parameters or copy_parameters(net)
    cost, output = net.architecture.cost, net.architecture.activations[-1]
    if y.ndim == 1:
        y = np.eye(net.sizes[-1])[y] if net.sizes[-1] > 1 else y[:, None]

    def compute_objective(variables):
        z, a = compute_reference_forward(net, *variables[:2], x, variables[2])
        terms, _ = cost.compute_from_logits(XP, output, z[-1], y) or (cost.value(XP, a[-1], y), None)
        return anp.sum(terms) / len(x) + weight_decay / 2 * sum(anp.sum(w * w) for w in variables[0])

    z_offsets = [np.zeros((len(x), size)) for size in net.sizes[1:]]
    value, (grad_weights, grad_biases, grad_z) = autograd.value_and_grad(compute_objective)(
        (weights, biases, z_offsets)
    )
    z, a = compute_reference_forward(net, weights, biases, x)
    delta = [gradient * len(x) for gradient in grad_z]
    return {"cost": value, "z": z, "a": a, "delta": delta, "grad_weights": grad_weights, "grad_biases": grad_biases}


def copy_parameters(net):
    return [w.astype(np.float64) for w in net.weights], [b.astype(np.float64) for b in net.biases]


def assert_close(actual, expected, tolerance=1e-10, name=""):
    """The tolerance is relative to the largest expected magnitude, or absolute if that is below 1."""
    assert np.shape(actual) == np.shape(expected), name
    bound = tolerance * max(1, np.abs(expected).max())
    np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, equal_nan=False, err_msg=name)


def assert_agrees_with_autograd(net, x, y, weight_decay=0.0, tolerance=1e-10):
    expected, step = compute_reference_backprop(net, x, y, weight_decay), net.backprop(x, y, weight_decay)
    assert_close(net.predict(x), expected["a"][-1], tolerance, "predict")
    assert_close([step.cost, net.cost(x, y, weight_decay)], [expected.pop("cost")] * 2, tolerance, "cost")
    for name, arrays in expected.items():
        for l, (actual, array) in enumerate(zip(getattr(step, name), arrays, strict=True)):
            assert_close(actual, array, tolerance, f"{name}[{l}]")


def train_reference(net, x, y, optimizer, batch_size, epochs, weight_decay=0.0):
    """Train without shuffling. Return the weights followed by the biases, and each epoch's cost."""
    weights, biases = copy_parameters(net)
    first_moments, second_moments = ([np.zeros_like(p) for p in weights + biases] for _ in range(2))
    history, t, rate = [], 0, optimizer.learning_rate
    for _ in range(epochs):
        history.append(0.0)
        for start in range(0, len(x), batch_size):
            rows, t = slice(start, start + batch_size), t + 1
            step = compute_reference_backprop(net, x[rows], y[rows], parameters=(weights, biases))
            history[-1] += step["cost"] * len(x[rows]) / len(x)
            decayed = [g + weight_decay * w for g, w in zip(step["grad_weights"], weights, strict=True)]
            for p, g, m, v in zip(
                weights + biases, decayed + step["grad_biases"], first_moments, second_moments, strict=True
            ):
                if isinstance(optimizer, dp.Adam):
                    m[...] = optimizer.beta1 * m + (1 - optimizer.beta1) * g
                    v[...] = optimizer.beta2 * v + (1 - optimizer.beta2) * g**2
                    corrected = rate * np.sqrt(1 - optimizer.beta2**t) / (1 - optimizer.beta1**t)
                    p[...] -= corrected * m / (np.sqrt(v) + optimizer.epsilon)
                else:
                    m[...] = optimizer.momentum * m - rate * g
                    p[...] += optimizer.momentum * m - rate * g if optimizer.nesterov else m
    return weights + biases, history


def assert_matches_reference_fit(net, x, y, tolerance=1e-10, **options):
    parameters, costs = train_reference(net, x, y, **options)
    assert_close(net.fit(x, y, shuffle=False, **options).cost, costs, tolerance, "history")
    for index, (actual, expected) in enumerate(zip([*net.weights, *net.biases], parameters, strict=True)):
        assert_close(actual, expected, tolerance, f"parameter {index}")
