"""One `dp.fit_networks` call for each epoch."""

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.suites.sweeps import LEARNING_RATES
from benchmarks.trainers.base import LibraryTrainer
from benchmarks.trainers.with_deltaprop import create_network


class Sweep(LibraryTrainer):
    def __init__(self, dataset: Dataset) -> None:
        self.dataset, self.networks = dataset, [create_network(dataset, seed) for seed in range(len(LEARNING_RATES))]

    def run_training(self) -> None:
        data, optimizers = self.dataset, list(map(dp.Adam, LEARNING_RATES))
        dp.fit_networks(self.networks, data.x, data.y, optimizer=optimizers, batch_size=data.case.batch_size, epochs=1)

    def compute_loss(self) -> float:
        return float(self.networks[0].cost(self.dataset.x, self.dataset.y))
