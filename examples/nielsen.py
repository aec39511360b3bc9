"""Reproduce the MNIST accuracies in chapters 1, 3 and 5 of Nielsen's Neural Networks and Deep Learning."""

from statistics import median
from time import perf_counter
from typing import NamedTuple

import numpy as np
from mnist import Mnist, create_parser, parse_positive_integer

import deltaprop as dp


class Experiment(NamedTuple):
    published_accuracy: float  # In percent.
    hidden_sizes: list[int]
    eta: float
    lmbda: float = 0.0
    cost: str = "cross_entropy"
    epochs: int = 30
    evaluation_split: str = "test"
    scale_by_fan_in: bool = False


EXPERIMENTS = {
    "quadratic-30": Experiment(95.42, [30], eta=3.0, cost="quadratic"),
    "quadratic-100": Experiment(96.59, [100], eta=3.0, cost="quadratic"),
    "cross-entropy-30": Experiment(95.49, [30], eta=0.5),
    "cross-entropy-100": Experiment(96.82, [100], eta=0.5),
    "decay-30": Experiment(96.49, [30], eta=0.5, lmbda=5.0),
    "decay-100": Experiment(97.92, [100], eta=0.5, lmbda=5.0, evaluation_split="validation"),
    "decay-100-long": Experiment(98.04, [100], eta=0.1, lmbda=5.0, epochs=60, evaluation_split="validation"),
    "depth-1": Experiment(96.48, [30] * 1, eta=0.1, lmbda=5.0, evaluation_split="validation", scale_by_fan_in=True),
    "depth-2": Experiment(96.90, [30] * 2, eta=0.1, lmbda=5.0, evaluation_split="validation", scale_by_fan_in=True),
    "depth-3": Experiment(96.57, [30] * 3, eta=0.1, lmbda=5.0, evaluation_split="validation", scale_by_fan_in=True),
    "depth-4": Experiment(96.53, [30] * 4, eta=0.1, lmbda=5.0, evaluation_split="validation", scale_by_fan_in=True),
}


def create_network(experiment: Experiment, seed: int) -> dp.Network:
    """Initialize parameters from N(0, 1), or with `scale_by_fan_in` the weights from N(0, 1 / fan_in)."""
    net = dp.Network(
        [784, *experiment.hidden_sizes, 10], "sigmoid", "sigmoid", experiment.cost, init="normal", seed=seed
    )
    if experiment.scale_by_fan_in:
        net.weights = [w / np.sqrt(w.shape[1]) for w in net.weights]
    return net


def train_network(net: dp.Network, experiment: Experiment, mnist: Mnist) -> list[float]:
    """Return the accuracy after each epoch, in percent."""
    history = net.fit(
        *mnist.training,
        optimizer=dp.SGD(experiment.eta),
        batch_size=10,
        epochs=experiment.epochs,
        weight_decay=experiment.lmbda / len(mnist.training.labels),  # The book divides its λ by the number of rows.
        validation=getattr(mnist, experiment.evaluation_split),
    )
    return [100 * accuracy for accuracy in history.validation_accuracy]


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=EXPERIMENTS, default=list(EXPERIMENTS), help="the experiments to run"
    )
    parser.add_argument(
        "--seeds", type=parse_positive_integer, default=3, help="number of runs, whose median is reported"
    )
    arguments = parser.parse_args()
    print("experiment         published  best epoch  last epoch  seconds  best epoch of each seed")
    for name in arguments.only:
        experiment, runs, seconds = EXPERIMENTS[name], [], []
        for seed in range(arguments.seeds):
            start = perf_counter()
            runs.append(train_network(create_network(experiment, seed), experiment, arguments.mnist))
            seconds.append(perf_counter() - start)
        best, last = median(map(max, runs)), median(run[-1] for run in runs)
        per_seed = " ".join(f"{max(run):.2f}" for run in runs)
        published = experiment.published_accuracy
        print(f"{name:17} {published:10.2f} {best:11.2f} {last:11.2f} {median(seconds):8.1f}  {per_seed}")


if __name__ == "__main__":
    main()
