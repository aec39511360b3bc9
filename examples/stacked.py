"""UFLDL's deep network: two sparse autoencoders and a softmax, trained one at a time and then fine-tuned together."""

from time import perf_counter

import numpy as np
from mnist import Digits, create_parser
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits
from ufldl import LAMBDA, parse_arguments, print_accuracy, train_autoencoder, train_softmax

import deltaprop as dp

LATENT_COUNT, SPARSITY = 200, dp.KL(target=0.1, weight=3)


def fine_tune_network(net: dp.Network, digits: Digits, iterations: int) -> None:
    """Decay only the softmax's weights. `fit` decays every layer's, so this passes `net.gradient` to SciPy."""
    parameters = [*net.weights, *net.biases]  # Views: writing to them changes the network.
    ends = np.cumsum([array.size for array in parameters])

    def assign_parameters(theta: np.ndarray) -> None:
        for array, values in zip(parameters, np.split(theta, ends[:-1]), strict=True):
            array[...] = values.reshape(array.shape)

    def compute_objective(theta: np.ndarray) -> tuple[float, np.ndarray]:
        assign_parameters(theta)
        (cost, grad_weights, grad_biases), softmax_weights = net.gradient(*digits), net.weights[-1]
        grad_weights[-1] += LAMBDA * softmax_weights
        penalty = LAMBDA / 2 * float(np.square(softmax_weights).sum())
        return cost + penalty, flatten_arrays([*grad_weights, *grad_biases])

    options = {"maxiter": iterations, "ftol": 0, "gtol": 0}
    with threadpool_limits(1, "blas"):  # Idle BLAS threads spin, on the cores that the next gradient needs.
        result = minimize(compute_objective, flatten_arrays(parameters), jac=True, method="L-BFGS-B", options=options)
    assign_parameters(result.x)


def flatten_arrays(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([array.ravel() for array in arrays], dtype=np.float64)


def main() -> None:
    arguments = parse_arguments(create_parser(__doc__), row_count=60_000)
    digits = arguments.mnist.take_training_rows(arguments.rows)
    first = train_autoencoder(digits.images, LATENT_COUNT, SPARSITY, arguments)
    features = first.transform(digits.images)
    second = train_autoencoder(features, LATENT_COUNT, SPARSITY, arguments)
    head = train_softmax(second.transform(features), digits.labels, LAMBDA, arguments.iterations)
    net = first.to_network(second.to_network(head))
    print_accuracy("Layer by layer", net, arguments.mnist.test, published=87.7)

    start = perf_counter()
    fine_tune_network(net, digits, arguments.iterations)
    print(f"Fine-tuning: {perf_counter() - start:.1f} seconds")
    print_accuracy("Fine-tuned", net, arguments.mnist.test, published=97.6)


if __name__ == "__main__":
    main()
