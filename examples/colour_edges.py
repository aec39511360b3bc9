"""UFLDL's linear decoder: 400 latents learn colour edge detectors from ZCA-whitened 8 x 8 patches of photographs."""

from argparse import ArgumentParser

import numpy as np
from photographs import PATCH_SIZE, sample_color_patches
from ufldl import parse_arguments, plot_weights, train_autoencoder

import deltaprop as dp

EPSILON = 0.1


def compute_zca_matrix(x: np.ndarray) -> np.ndarray:
    """Return the ZCA whitening matrix of the centered rows `x`, regularized by `EPSILON`."""
    eigenvalues, eigenvectors = np.linalg.eigh(x.T @ x / len(x))
    return eigenvectors / np.sqrt(eigenvalues + EPSILON) @ eigenvectors.T


def main() -> None:
    arguments = parse_arguments(ArgumentParser(description=__doc__), row_count=100_000, has_plot=True)
    x = sample_color_patches(arguments.rows, arguments.seed)
    x -= x.mean(axis=0)
    whitening = compute_zca_matrix(x)
    model = train_autoencoder(
        np.float32(x @ whitening), 400, dp.KL(target=0.035, weight=5), arguments, decoder="linear"
    )
    plot_weights(
        model.encoder_ @ whitening, (PATCH_SIZE, PATCH_SIZE, 3), arguments.plot
    )  # The weights on the raw pixels.


if __name__ == "__main__":
    main()
