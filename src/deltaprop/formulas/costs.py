"""Costs (loss functions): one sample's C as a function of the outputs a and the targets y, each with its derivative."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from deltaprop.formulas.activations import ACTIVATIONS, Activation, Exp, Sigmoid, Softmax, Softplus
from deltaprop.formulas.math import Math, Value
from deltaprop.validation import validate_field


class Cost(ABC):
    """The base class of costs (loss functions). A sample's cost is the sum of `value` over the outputs.

    >>> class LogCosh(Cost):
    ...     def value(self, xp, a, y):
    ...         return xp.log((xp.exp(a - y) + xp.exp(y - a)) / 2)
    ...
    ...     def slope(self, xp, a, y):
    ...         return xp.tanh(a - y)
    """

    @abstractmethod
    def value(self, xp: Math, a: Value, y: Value) -> Value:
        """Compute the cost.

        Args:
            xp: The namespace of primitives.
            a: Outputs, (batch_size, outputs).
            y: Targets of the same shape.

        Returns:
            Each output's term of C, not their sum.
        """

    @abstractmethod
    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        """Compute the derivative.

        Args:
            xp: The namespace of primitives.
            a: Outputs, (batch_size, outputs).
            y: Targets of the same shape.

        Returns:
            ∂C/∂a.
        """

    def compute_from_logits(self, xp: Math, output: Activation, z: Value, y: Value) -> tuple[Value, Value] | None:
        """Fuse the cost with the output activation, for numerical stability.

        Args:
            xp: The namespace of primitives.
            output: The output activation.
            z: Its pre-activations, (batch_size, outputs).
            y: Targets of the same shape.

        Returns:
            The terms of C and ∂C/∂z, or None if there is no fused form.
        """
        return None

    def supports_output(self, output: Activation) -> bool:
        """Check an output activation.

        Args:
            output: The output activation.

        Returns:
            Whether the cost is defined on its range.
        """
        return True

    @property
    def target_range(self) -> tuple[float, float]:
        """The minimum and maximum target for which the cost is defined."""
        return -math.inf, math.inf


@dataclass(frozen=True)
class Quadratic(Cost):
    """Squared error: C = ½ ‖a - y‖²."""

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        return 0.5 * (a - y) ** 2

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        return a - y


@dataclass(frozen=True)
class Absolute(Cost):
    """Absolute error: C = Σ |a - y|. The median minimizes it."""

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        return xp.abs(a - y)

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        return xp.sign(a - y)


@dataclass(frozen=True)
class Huber(Cost):
    """C = Σ ½ (a - y)² where |a - y| ≤ delta, and linear beyond.

    Args:
        delta: The residual at which the cost becomes linear.

    Raises:
        ValueError: If `delta` is not positive.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        validate_field(self, "delta", zero_allowed=False)

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        inner = xp.minimum(xp.abs(a - y), self.delta)
        return inner * (xp.abs(a - y) - 0.5 * inner)

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        return xp.maximum(xp.minimum(a - y, self.delta), -self.delta)


@dataclass(frozen=True)
class Quantile(Cost):
    """Pinball loss: C = Σ q (y - a) where a ≤ y, and (1 - q) (a - y) elsewhere.

    Args:
        quantile: q, the quantile that minimizes the cost.

    Raises:
        ValueError: If `quantile` is not in (0, 1).
    """

    quantile: float = 0.5

    def __post_init__(self) -> None:
        validate_field(self, "quantile", below=1, zero_allowed=False)

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        return (a - y) * self.slope(xp, a, y)

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        return xp.where(a > y, 1 - self.quantile, -self.quantile)


@dataclass(frozen=True)
class Poisson(Cost):
    """C = Σ [y ln(y / a) - y + a], half the Poisson deviance."""

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        return _compute_xlogy(xp, y, y) - _compute_xlogy(xp, y, a) - y + a

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        return 1 - xp.where(y > 0, y / a, 0)

    def compute_from_logits(self, xp: Math, output: Activation, z: Value, y: Value) -> tuple[Value, Value] | None:
        if type(output) is not Exp:
            return None
        return _compute_xlogy(xp, y, y) - y * z - y + xp.exp(z), xp.exp(z) - y

    def supports_output(self, output: Activation) -> bool:
        return _is_custom_or_one_of(output, Exp, Softplus)

    @property
    def target_range(self) -> tuple[float, float]:
        return 0.0, math.inf


@dataclass(frozen=True)
class CrossEntropy(Cost):
    """C = -Σ y ln a under a softmax, and else C = -Σ [y ln a + (1 - y) ln(1 - a)].

    Args:
        smoothing: Label smoothing, the fraction of each target that is spread uniformly over the classes.

    Raises:
        ValueError: If `smoothing` is not in [0, 1).
    """

    smoothing: float = 0.0

    def __post_init__(self) -> None:
        validate_field(self, "smoothing", below=1)

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        y = self._smooth_labels(y, 2)
        return -_compute_xlogy(xp, y, a) - _compute_xlogy(xp, 1 - y, 1 - a)

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        y = self._smooth_labels(y, 2)
        return xp.where(y < 1, (1 - y) / (1 - a), 0) - xp.where(y > 0, y / a, 0)

    def compute_from_logits(self, xp: Math, output: Activation, z: Value, y: Value) -> tuple[Value, Value] | None:
        # Computed from z, the cost stays finite where a has rounded to 0 or 1.
        if isinstance(output, Softmax):
            y, a = self.smooth_distribution(xp, y), output.value(xp, z)
            if type(output) is not Softmax:  # A subclass may compute something else from z.
                return -_compute_xlogy(xp, y, a), output.backward(xp, -xp.where(y > 0, y / a, 0), z, a)
            shifted = z - xp.row_max(z)
            return y * (xp.log(xp.row_sum(xp.exp(shifted))) - shifted), a * xp.row_sum(y) - y
        if type(output) is Sigmoid:
            y = self._smooth_labels(y, 2)
            return xp.maximum(z, 0) - z * y + xp.log1p(xp.exp(-xp.abs(z))), output.value(xp, z) - y
        return None

    def supports_output(self, output: Activation) -> bool:
        return _is_custom_or_one_of(output, Sigmoid, Softmax)

    @property
    def target_range(self) -> tuple[float, float]:
        return 0.0, 1.0

    def smooth_distribution(self, xp: Math, y: Value) -> Value:
        """Return the targets of a softmax after label smoothing."""
        return self._smooth_labels(y, xp.row_sum(y * 0 + 1))

    def _smooth_labels(self, y: Value, n_classes: Value) -> Value:
        return (1 - self.smoothing) * y + self.smoothing / n_classes if self.smoothing else y


def _compute_xlogy(xp: Math, factor: Value, x: Value) -> Value:
    """Return factor · ln x, where 0 ln 0 is 0."""
    return factor * xp.log(xp.where(factor > 0, x, 1))


def _is_custom_or_one_of(output: Activation, *classes: type) -> bool:
    """The range of a custom activation is unknown, so it is accepted."""
    return type(output) in classes or type(output) not in map(type, ACTIVATIONS.values())


COSTS: dict[str, Cost] = {
    "absolute": Absolute(),
    "cross_entropy": CrossEntropy(),
    "huber": Huber(),
    "poisson": Poisson(),
    "quadratic": Quadratic(),
    "quantile": Quantile(),
}
