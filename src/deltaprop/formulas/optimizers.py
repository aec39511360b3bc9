"""Optimizers: pure updates with explicit state."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from deltaprop.formulas.math import Math, Value
from deltaprop.validation import validate_field, validate_integer


@dataclass(frozen=True)
class Optimizer(ABC):
    """The base class of first-order optimizers: an element-wise update from the gradient and the moments."""

    learning_rate: float

    def __post_init__(self) -> None:
        validate_field(self, "learning_rate")

    @property
    @abstractmethod
    def n_moments(self) -> int:
        """The number of state arrays per parameter. They are initialized to zero."""

    def compute_step_sizes(self, steps: NDArray[np.int64]) -> NDArray[np.float64] | float:
        """Compute the `rate` argument of `update`.

        Args:
            steps: Step numbers, counting from 1.

        Returns:
            The rate of each step, or one for all.
        """
        return self.learning_rate

    @abstractmethod
    def update(self, xp: Math, rate: Value, gradient: Value, w: Value, *moments: Value) -> tuple[Value, ...]:
        """Apply one step.

        Args:
            xp: The namespace of primitives.
            rate: The step size.
            gradient: ∂J/∂w.
            w: The parameter.
            *moments: Its `n_moments` state arrays.

        Returns:
            The new parameter, followed by the new moments.
        """


@dataclass(frozen=True)
class SGD(Optimizer):
    """Gradient descent: w ← w - η g.

    With momentum μ: v ← μ v - η g, then w ← w + v. With Nesterov momentum: w ← w + μ v - η g.

    Args:
        learning_rate: η.
        momentum: μ.
        nesterov: Whether to use Nesterov momentum.

    Raises:
        ValueError: If `learning_rate` is negative, or `momentum` is not in [0, 1).

    >>> SGD(0.1, momentum=0.9, nesterov=True)
    SGD(learning_rate=0.1, momentum=0.9, nesterov=True)
    """

    learning_rate: float = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_field(self, "momentum", below=1)

    @property
    def n_moments(self) -> int:
        return 1 if self.momentum else 0

    def update(self, xp: Math, rate: Value, gradient: Value, w: Value, *moments: Value) -> tuple[Value, ...]:
        descent = -rate * gradient
        if not moments:
            return (w + descent,)
        velocity = self.momentum * moments[0] + descent
        return w + (self.momentum * velocity + descent if self.nesterov else velocity), velocity


@dataclass(frozen=True)
class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015): m ← β₁ m + (1 - β₁) g, v ← β₂ v + (1 - β₂) g², w ← w - η_t m / (√v + ε).

    Both bias corrections are in η_t = η √(1 - β₂ᵗ) / (1 - β₁ᵗ), so ε is added to the uncorrected √v (scikit-learn).

    Args:
        learning_rate: η.
        beta1: β₁, the decay rate of the first moment.
        beta2: β₂, the decay rate of the second moment.
        epsilon: ε.

    Raises:
        ValueError: If `learning_rate` is negative, a beta is not in [0, 1), or `epsilon` is not positive.

    >>> Adam(3e-4).beta1
    0.9
    """

    learning_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    def __post_init__(self) -> None:
        super().__post_init__()
        validate_field(self, "beta1", below=1)
        validate_field(self, "beta2", below=1)
        validate_field(self, "epsilon", zero_allowed=False)

    @property
    def n_moments(self) -> int:
        return 2

    def compute_step_sizes(self, steps: NDArray[np.int64]) -> NDArray[np.float64]:
        with np.errstate(divide="ignore"):  # A power of β that underflows would be a hundred times slower.
            first, second = -np.expm1(np.log([[self.beta1], [self.beta2]]) * steps)
        return np.asarray(self.learning_rate * np.sqrt(second) / first)

    def update(self, xp: Math, rate: Value, gradient: Value, w: Value, *moments: Value) -> tuple[Value, ...]:
        m = self.beta1 * moments[0] + (1 - self.beta1) * gradient
        v = self.beta2 * moments[1] + (1 - self.beta2) * gradient * gradient
        return w - rate * m / (xp.sqrt(v) + self.epsilon), m, v


@dataclass(frozen=True)
class LBFGS:
    """Limited-memory BFGS (Liu and Nocedal, 1989), from SciPy, on the full batch. An epoch is one iteration.

    It also stops when the dtype's precision allows no further decrease. `history.stop_reason` gives the cause. The
    curvature estimate is not kept between fits.

    Args:
        tolerance: Stop when no element of ∂J/∂w exceeds this in magnitude.
        memory: The number of previous steps in the curvature estimate.
        max_evaluations: Stop after this many evaluations of the cost.

    Raises:
        ValueError: If `tolerance` is negative, or `memory` or `max_evaluations` is not an integer >= 1.

    >>> LBFGS(tolerance=1e-9).memory
    10
    """

    tolerance: float = 1e-7
    memory: int = 10
    max_evaluations: int = 15000

    def __post_init__(self) -> None:
        validate_field(self, "tolerance")
        validate_integer("memory", self.memory, 1)
        validate_integer("max_evaluations", self.max_evaluations, 1)


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": Adam, "sgd": SGD}
"""The mini-batch optimizers, by their `solver` names."""
