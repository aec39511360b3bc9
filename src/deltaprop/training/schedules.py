"""Schedules: the factor by which the learning rate is multiplied at each step."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.validation import validate_field


class Schedule(ABC):
    """A schedule's position continues from one fit to the next, and restarts when a fit uses another type."""

    @abstractmethod
    def factors(self, epochs: Array, rows: Array) -> Array:
        """Return the factor on the learning rate for each step.

        Args:
            epochs: The epochs done at the middle of each step.
            rows: The rows trained on before each step's epoch.

        Returns:
            One factor for each step.
        """


@dataclass(frozen=True)
class Cosine(Schedule):
    """Linear warm-up, then cosine decay.

    Args:
        epochs: The epoch at which the decay ends. The factor then stays at `final`.
        warmup: The epochs over which the factor rises from 0 to 1.
        final: The last factor, in [0, 1).

    Raises:
        ValueError: If a value is out of range.

    Examples:
        >>> Cosine(epochs=10, warmup=2, final=0).factors(np.array([1, 2, 6, 10]), np.zeros(4)).round(3).tolist()
        [0.5, 1.0, 0.5, 0.0]
    """

    epochs: float
    warmup: float = 0.0
    final: float = 0.01

    def __post_init__(self) -> None:
        validate_field(self, "epochs", zero_allowed=False)
        validate_field(self, "warmup", below=self.epochs)
        validate_field(self, "final", below=1)

    def factors(self, epochs: Array, rows: Array) -> Array:
        decay_fraction = np.clip((epochs - self.warmup) / (self.epochs - self.warmup), 0, 1)
        cosine = self.final + (1 - self.final) * (1 + np.cos(np.pi * decay_fraction)) / 2
        return np.where(epochs < self.warmup, epochs / (self.warmup or 1), cosine)


@dataclass(frozen=True)
class InverseScaling(Schedule):
    """1 / (rows + 1)^power, updated after each epoch: scikit-learn's "invscaling".

    Args:
        power: The exponent.

    Raises:
        ValueError: If `power` is negative.

    Examples:
        >>> InverseScaling(0.5).factors(np.zeros(2), np.array([0, 99])).tolist()
        [1.0, 0.1]
    """

    power: float = 0.5

    def __post_init__(self) -> None:
        validate_field(self, "power")

    def factors(self, epochs: Array, rows: Array) -> Array:
        return np.asarray(1 / (rows + 1) ** self.power)
