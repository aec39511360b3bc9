"""UFLDL's gradient check: compare a sparse autoencoder's backpropagation with central differences, in float64."""

from argparse import ArgumentParser
from time import perf_counter

import numpy as np
from mnist import parse_positive_integer
from photographs import sample_gray_patches

import deltaprop as dp

EPSILON, SPARSITY, LAMBDA = 1e-4, dp.KL(target=0.01, weight=3), 1e-4


def compute_cost_and_gradient(theta: np.ndarray, x: np.ndarray, latent_count: int) -> tuple[float, np.ndarray]:
    """θ and its gradient concatenate W1, W2, b1 and b2, as in the exercise."""
    w1, w2, b1, b2 = np.split(theta, np.cumsum([latent_count * x.shape[1], latent_count * x.shape[1], latent_count]))
    model = dp.SparseAutoencoder.from_weights(
        SPARSITY, w1.reshape(latent_count, -1), b1, w2.reshape(-1, latent_count).T, b2,
        decoder="sigmoid", weight_decay=LAMBDA, dtype="float64",
    )  # fmt: skip
    cost, grad_weights, grad_biases = model.gradient(x)
    return cost, np.concatenate([each.ravel() for each in (*grad_weights, *grad_biases)])


def compute_central_difference(theta: np.ndarray, index: int, x: np.ndarray, latent_count: int) -> float:
    step = EPSILON * (np.arange(len(theta)) == index)
    above, below = (compute_cost_and_gradient(point, x, latent_count)[0] for point in (theta + step, theta - step))
    return (above - below) / (2 * EPSILON)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=parse_positive_integer, default=100, help="number of patches")
    parser.add_argument("--latents", type=parse_positive_integer, default=25)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    x, latent_count = sample_gray_patches(arguments.rows, arguments.seed), arguments.latents
    width, start = x.shape[1], perf_counter()
    bound = np.sqrt(6 / (width + latent_count + 1))
    weights = np.random.default_rng(arguments.seed).uniform(-bound, bound, 2 * latent_count * width)
    theta = np.append(weights, np.zeros(latent_count + width))

    _, analytic = compute_cost_and_gradient(theta, x, latent_count)
    numeric = np.array([compute_central_difference(theta, index, x, latent_count) for index in range(len(theta))])
    difference = np.linalg.norm(numeric - analytic) / np.linalg.norm(numeric + analytic)
    print(f"|n - g| / |n + g| = {difference:.1e} over {len(theta):,} parameters, {perf_counter() - start:.1f} seconds")


if __name__ == "__main__":
    main()
