"""UFLDL's first sparse autoencoder: 25 latents learn edge detectors from whitened 8 x 8 patches of photographs."""

from argparse import ArgumentParser

from photographs import PATCH_SIZE, sample_gray_patches
from ufldl import parse_arguments, plot_weights, train_autoencoder

import deltaprop as dp


def main() -> None:
    arguments = parse_arguments(ArgumentParser(description=__doc__), row_count=10_000, has_plot=True)
    x = sample_gray_patches(arguments.rows, arguments.seed)
    model = train_autoencoder(x, 25, dp.KL(target=0.01, weight=3), arguments, weight_decay=1e-4)
    plot_weights(model.encoder_, (PATCH_SIZE, PATCH_SIZE), arguments.plot)


if __name__ == "__main__":
    main()
