"""The options, models and weight plot that the UFLDL exercises have in common."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from time import perf_counter

import numpy as np
from matplotlib.figure import Figure
from mnist import parse_positive_integer

import deltaprop as dp

LAMBDA = 3e-3  # The weight decay of every exercise but the first.


def parse_arguments(parser: ArgumentParser, row_count: int, has_plot: bool = False) -> Namespace:
    parser.add_argument("--rows", type=parse_positive_integer, default=row_count, help="number of images or patches")
    parser.add_argument("--iterations", type=parse_positive_integer, default=400, help="L-BFGS iterations for each fit")
    parser.add_argument("--seed", type=int, default=0)
    if has_plot:
        parser.add_argument("--plot", type=Path, help="an image file for the latents' weights")
    return parser.parse_args()


def train_autoencoder(
    x: np.ndarray,
    latent_count: int,
    sparsity: dp.KL,
    arguments: Namespace,
    weight_decay: float = LAMBDA,
    decoder: str = "sigmoid",
) -> dp.SparseAutoencoder:
    """Train a sparse autoencoder with L-BFGS, and print its metrics."""
    start, width = perf_counter(), x.shape[1]
    model = dp.SparseAutoencoder(
        latent_count, sparsity, decoder=decoder, weight_decay=weight_decay, max_iter=arguments.iterations,
        random_state=arguments.seed,
    ).fit(x)  # fmt: skip
    seconds, result = perf_counter() - start, model.evaluate(x)
    print(
        f"{width}-{latent_count}-{width} on {len(x):,} rows: J = {model.gradient(x).cost:.4f}, "
        f"explained variance {result.explained_variance:.3f}, mean activation {result.firing_rates.mean():.4f}, "
        f"{model.n_iter_} iterations, {seconds:.1f} seconds"
    )
    return model


def train_softmax(x: np.ndarray, labels: np.ndarray, weight_decay: float, iterations: int) -> dp.Network:
    net = dp.Network([x.shape[1], int(labels.max()) + 1], init="zeros")
    net.fit(x, labels, optimizer=dp.LBFGS(), epochs=iterations, weight_decay=weight_decay)
    return net


def print_accuracy(name: str, net: dp.Network, test: tuple[np.ndarray, np.ndarray], published: float) -> None:
    print(f"{name}: {100 * net.evaluate(*test).accuracy:.2f}% (published: {published}%)")


def plot_weights(weights: np.ndarray, shape: tuple[int, ...], path: Path | None) -> None:
    if path:
        figure = Figure(figsize=(7, 7), layout="constrained")
        dp.plots.weight_tiles(weights, shape, ax=figure.add_subplot())
        figure.savefig(path)
