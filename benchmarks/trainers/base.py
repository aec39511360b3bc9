"""The interface of a library's training loop, and its adapter to the harness."""

from abc import ABC, abstractmethod
from pkgutil import resolve_name
from typing import Any, ClassVar

import numpy as np
from joblib import cpu_count

from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload, time_call

LEARNING_RATE, BETA1, BETA2, EPSILON = 1e-3, 0.9, 0.999, 1e-8  # Adam's defaults in every library.
THREAD_VARIANTS = [{"threads": threads} for threads in sorted({1, cpu_count()})]
TRIAL_FRACTION, TRIAL_ROUND_COUNT = 0.2, 5


class LibraryTrainer(ABC):
    """Constructed with `(dataset, **variant)`. It starts from a copy of the dataset's weights."""

    variants: ClassVar[list[dict[str, Any]]] = [{}]
    candidate_count: ClassVar[int] = 1
    """How many variants advance from a short, noisy trial to the timed rounds."""

    @abstractmethod
    def run_training(self) -> None:
        """Shuffle, take an Adam step on every batch including a partial last one, and wait for completion."""

    @abstractmethod
    def compute_loss(self) -> float:
        """Return the mean loss under the current weights."""


def build_workload(dataset: Dataset, trainer: str, step_count: int = 1, **keywords: Any) -> Workload:
    """Warm up the fastest variants of the class `trainer`. The time is divided by `step_count`."""
    trainer_class = resolve_name(trainer)

    def create_variant(settings: dict[str, Any], data: Dataset) -> Variant:
        instance = trainer_class(data, **keywords, **settings)

        def train_instance() -> LibraryTrainer:
            instance.run_training()
            return instance

        return Variant(train_instance, " ".join(f"{name}={value}" for name, value in settings.items()))

    candidates = trainer_class.variants
    if len(candidates) > trainer_class.candidate_count:
        batch_size = dataset.case.batch_size
        batch_count = dataset.case.row_count // batch_size
        subset = dataset.take_rows(batch_size * min(batch_count, max(16, int(TRIAL_FRACTION * batch_count))))
        trials = [create_variant(settings, subset) for settings in candidates]
        times = [[time_call(trial.call)[0] for trial in trials] for _ in range(TRIAL_ROUND_COUNT)]
        candidates = [candidates[index] for index in np.min(times, axis=0).argsort()[: trainer_class.candidate_count]]
    variants = [create_variant(settings, dataset) for settings in candidates]
    for variant in variants:
        variant.call()  # Compiles.
    # One call for each sample, so that all libraries have trained equally long when their losses are compared.
    return Workload(variants, trainer_class.compute_loss, min_sample_seconds=0, step_count=step_count)
