"""scikit-learn's MLPClassifier."""

import numpy as np
from sklearn import config_context
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier
from threadpoolctl import ThreadpoolController

from benchmarks.datasets import Dataset
from benchmarks.trainers.base import LEARNING_RATE, THREAD_VARIANTS, LibraryTrainer


class SklearnTrainer(LibraryTrainer):
    """One `partial_fit` for each epoch, without the finiteness check that a long `fit` would run only once."""

    variants = THREAD_VARIANTS

    def __init__(self, dataset: Dataset, threads: int) -> None:
        case = dataset.case
        self.dataset, self.threads, self.pools = dataset, threads, ThreadpoolController()
        self.model = MLPClassifier(
            case.sizes[1:-1],
            activation="logistic" if case.activation == "sigmoid" else case.activation,
            alpha=0.0,
            batch_size=case.batch_size,
            learning_rate_init=LEARNING_RATE,
            random_state=np.random.RandomState(0),  # An integer seed would give every epoch the same order.
        )
        # The first step allocates the weights. Its optimizer state and updates are then discarded.
        first_batch = dataset.take_rows(case.batch_size)
        self.model.partial_fit(first_batch.x, first_batch.y, classes=np.arange(case.sizes[-1]))
        del self.model._optimizer
        weights = list(dataset.weights)
        if case.sizes[-1] == 2:  # Binary classification has one logistic output: the difference of the two logits.
            weights[-1] = np.diff(weights[-1], axis=0)
        for coef, intercept, w in zip(self.model.coefs_, self.model.intercepts_, weights, strict=True):
            coef[:], intercept[:] = w.T, 0

    def run_training(self) -> None:
        with self.pools.limit(limits=self.threads), config_context(assume_finite=True):
            self.model.partial_fit(self.dataset.x, self.dataset.y)

    def compute_loss(self) -> float:
        return float(log_loss(self.dataset.y, self.model.predict_proba(self.dataset.x), labels=self.model.classes_))
