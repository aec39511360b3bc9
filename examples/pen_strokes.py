"""UFLDL's vectorisation exercise: 196 latents learn pen strokes from handwritten digits."""

from mnist import create_parser
from ufldl import parse_arguments, plot_weights, train_autoencoder

import deltaprop as dp


def main() -> None:
    arguments = parse_arguments(create_parser(__doc__), row_count=10_000, has_plot=True)
    model = train_autoencoder(
        arguments.mnist.training.images[: arguments.rows], 196, dp.KL(target=0.1, weight=3), arguments
    )
    plot_weights(model.encoder_, (28, 28), arguments.plot)


if __name__ == "__main__":
    main()
