"""deltaprop's workloads for the ufldl suite."""

from functools import partial

import numpy as np

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload
from benchmarks.suites.ufldl import BETA, ITERATIONS, LAMBDA, RHO


def build_gradient(dataset: Dataset) -> Workload:
    return Workload([Variant(partial(_create_model(dataset).gradient, dataset.x))], lambda result: result.cost)


def build_fit(dataset: Dataset) -> Workload:
    """A full `fit`, including validation and logging. Every call starts from the same weights."""
    _create_model(dataset, iterations=1).fit(dataset.x)  # Compiles.
    return Workload(
        [Variant(lambda: _create_model(dataset).fit(dataset.x))], lambda model: model.gradient(dataset.x).cost
    )


def _create_model(dataset: Dataset, iterations: int = ITERATIONS) -> dp.SparseAutoencoder:
    encoder, decoder = dataset.weights
    return dp.SparseAutoencoder.from_weights(
        dp.KL(RHO, BETA), encoder, np.zeros(len(encoder)), decoder.T, np.zeros(len(decoder)),
        decoder="sigmoid", weight_decay=LAMBDA, max_iter=iterations, warm_start=True, progress=False,
    )  # fmt: skip
