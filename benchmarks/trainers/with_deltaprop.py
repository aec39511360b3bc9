"""deltaprop at its defaults, with one public `fit` call for each epoch."""

import numpy as np

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.trainers.base import LEARNING_RATE, LibraryTrainer


def create_network(dataset: Dataset, seed: int = 0) -> dp.Network:
    """Return a network with the dataset's initial weights. `seed` is for shuffling."""
    net = dp.Network(dataset.case.sizes, activation=dataset.case.activation, dtype="float32", seed=seed)
    net.weights, net.biases = dataset.weights, [np.zeros(len(w), np.float32) for w in dataset.weights]
    return net


class DeltapropTrainer(LibraryTrainer):
    """`Network.fit` with the default thread count, unless `n_jobs` is given."""

    def __init__(self, dataset: Dataset, n_jobs: int | None = None) -> None:
        self.dataset, self.net = dataset, create_network(dataset)
        self.net.n_jobs = n_jobs

    def run_training(self) -> None:
        dataset = self.dataset
        self.net.fit(
            dataset.x, dataset.y, optimizer=dp.Adam(LEARNING_RATE), batch_size=dataset.case.batch_size, epochs=1
        )

    def compute_loss(self) -> float:
        return float(self.net.cost(self.dataset.x, self.dataset.y))
