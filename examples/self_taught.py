"""UFLDL's self-taught learning: features learned from unlabeled digits 5 to 9 are used to classify 0 to 4."""

from mnist import Digits, create_parser
from ufldl import parse_arguments, plot_weights, print_accuracy, train_autoencoder, train_softmax

import deltaprop as dp

SOFTMAX_LAMBDA, SOFTMAX_ITERATIONS = 1e-4, 100


def main() -> None:
    arguments = parse_arguments(create_parser(__doc__), row_count=60_000, has_plot=True)
    images, labels = arguments.mnist.take_training_rows(arguments.rows)
    labelled = Digits(images[labels < 5], labels[labels < 5])
    half = len(labelled.labels) // 2
    training, test = Digits(*(array[:half] for array in labelled)), Digits(*(array[half:] for array in labelled))

    model = train_autoencoder(images[labels >= 5], 200, dp.KL(target=0.1, weight=3), arguments)
    head = train_softmax(model.transform(training.images), training.labels, SOFTMAX_LAMBDA, SOFTMAX_ITERATIONS)
    print_accuracy("On pixels", train_softmax(*training, SOFTMAX_LAMBDA, SOFTMAX_ITERATIONS), test, published=96)
    print_accuracy("On latents", model.to_network(head), test, published=98.3)
    plot_weights(model.encoder_, (28, 28), arguments.plot)


if __name__ == "__main__":
    main()
