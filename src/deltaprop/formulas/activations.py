"""Activations: a = σ(z), each with its derivative."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

from deltaprop.formulas.math import Math, Value
from deltaprop.validation import validate_field


class Activation(ABC):
    """The base class of activations. A subclass defines `value` and `slope`, and is compiled like a built-in one.

    >>> class Softsign(Activation):
    ...     def value(self, xp, z):
    ...         return z / (1 + xp.abs(z))
    ...
    ...     def slope(self, xp, z, a):
    ...         return (1 - xp.abs(a)) ** 2
    """

    @abstractmethod
    def value(self, xp: Math, z: Value) -> Value:
        """Compute the activation.

        Args:
            xp: The namespace of primitives.
            z: Pre-activations, (batch_size, units).

        Returns:
            σ(z).
        """

    @abstractmethod
    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        """Compute the derivative. If it uses only `a`, the forward pass does not store z.

        Args:
            xp: The namespace of primitives.
            z: Pre-activations, (batch_size, units).
            a: σ(z).

        Returns:
            σ'(z).
        """

    def backward(self, xp: Math, gradient: Value, z: Value, a: Value) -> Value:
        """Compute the vector-Jacobian product. Override it if the activation is not element-wise.

        Args:
            xp: The namespace of primitives.
            gradient: ∂C/∂a.
            z: Pre-activations, (batch_size, units).
            a: σ(z).

        Returns:
            ∂C/∂z = gradient ⊙ σ'(z).
        """
        return gradient * self.slope(xp, z, a)


@dataclass(frozen=True)
class Identity(Activation):
    """σ(z) = z."""

    def value(self, xp: Math, z: Value) -> Value:
        return z

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return 1


@dataclass(frozen=True)
class Sigmoid(Activation):
    """σ(z) = 1 / (1 + exp(-z))."""

    def value(self, xp: Math, z: Value) -> Value:
        return 1 / (1 + xp.exp(-z))

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return a * (1 - a)


@dataclass(frozen=True)
class Tanh(Activation):
    """σ(z) = tanh z."""

    def value(self, xp: Math, z: Value) -> Value:
        return xp.tanh(z)

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return 1 - a * a


@dataclass(frozen=True)
class ReLU(Activation):
    """σ(z) = max(z, 0). The derivative at z = 0 is taken as 0."""

    def value(self, xp: Math, z: Value) -> Value:
        return xp.maximum(z, 0)

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return xp.where(a > 0, 1, 0)


@dataclass(frozen=True)
class LeakyReLU(Activation):
    """σ(z) = z above 0, and leak · z below.

    Args:
        leak: The derivative for z < 0.

    Raises:
        ValueError: If `leak` is negative.
    """

    leak: float = 0.01

    def __post_init__(self) -> None:
        validate_field(self, "leak")

    def value(self, xp: Math, z: Value) -> Value:
        return xp.where(z > 0, z, self.leak * z)

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return xp.where(a > 0, 1, self.leak)


@dataclass(frozen=True)
class ELU(Activation):
    """σ(z) = scale · z above 0, and scale · alpha · (exp(z) - 1) below.

    Args:
        alpha: The magnitude at which negative inputs saturate, before scaling.
        scale: Multiplies the output.

    Raises:
        ValueError: If `alpha` or `scale` is negative.
    """

    alpha: float = 1.0
    scale: float = 1.0

    def __post_init__(self) -> None:
        validate_field(self, "alpha")
        validate_field(self, "scale")

    def value(self, xp: Math, z: Value) -> Value:
        return self.scale * xp.where(z > 0, z, self.alpha * xp.expm1(xp.minimum(z, 0)))

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return xp.where(a > 0, self.scale, a + self.scale * self.alpha)


@dataclass(frozen=True)
class SELU(ELU):
    """The ELU that keeps a mean of 0 and a variance of 1 from layer to layer (Klambauer et al., 2017).

    Args:
        alpha: As in `ELU`.
        scale: As in `ELU`.

    Raises:
        ValueError: If `alpha` or `scale` is negative.
    """

    alpha: float = 1.6732632423543772
    scale: float = 1.0507009873554805


@dataclass(frozen=True)
class Softplus(Activation):
    """σ(z) = ln(1 + exp(z))."""

    def value(self, xp: Math, z: Value) -> Value:
        return xp.maximum(z, 0) + xp.log1p(xp.exp(-xp.abs(z)))

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return -xp.expm1(-a)


@dataclass(frozen=True)
class SiLU(Activation):
    """σ(z) = z sigmoid(z)."""

    def value(self, xp: Math, z: Value) -> Value:
        return z / (1 + xp.exp(-z))

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        gate = Sigmoid().value(xp, z)
        return gate + a * (1 - gate)


@dataclass(frozen=True)
class GELU(Activation):
    """σ(z) = z Φ(z), where Φ is the standard normal distribution function."""

    def value(self, xp: Math, z: Value) -> Value:
        return z * (0.5 + 0.5 * xp.erf(z * math.sqrt(0.5)))

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        is_zero = xp.abs(z) < 1e-20
        cdf = xp.where(is_zero, 0.5, a / xp.where(is_zero, 1, z))  # Φ(z) = a / z is much cheaper than a second erf.
        return cdf + z * xp.exp(-0.5 * z * z) * (1 / math.sqrt(2 * math.pi))


@dataclass(frozen=True)
class TanhGELU(Activation):
    """GELU's tanh approximation: σ(z) = ½ z (1 + tanh u), where u = √(2/π) (z + 0.044715 z³)."""

    def value(self, xp: Math, z: Value) -> Value:
        return 0.5 * z * (1 + self._compute_tanh(xp, z))

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        t = self._compute_tanh(xp, z)
        return 0.5 * (1 + t) + 0.5 * (1 - t * t) * z * math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * z * z)

    def _compute_tanh(self, xp: Math, z: Value) -> Value:
        return xp.tanh(math.sqrt(2 / math.pi) * (z + 0.044715 * z**3))


@dataclass(frozen=True)
class Mish(Activation):
    """σ(z) = z tanh(ln(1 + exp(z))) = z n / (n + 2), where n = exp(z) (exp(z) + 2)."""

    def value(self, xp: Math, z: Value) -> Value:
        _, n = self._compute_terms(xp, z)
        return z * (n / (n + 2))

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        power, n = self._compute_terms(xp, z)
        inverse = 1 / (n + 2)
        return n * inverse + 4 * xp.minimum(z, 20.0) * (power * inverse) * ((power + 1) * inverse)

    def _compute_terms(self, xp: Math, z: Value) -> tuple[Value, Value]:
        power = xp.exp(xp.minimum(z, 20.0))  # Beyond that, n / (n + 2) is 1 in float64.
        return power, power * (power + 2)


@dataclass(frozen=True)
class Exp(Activation):
    """σ(z) = exp(z), for outputs that are counts or rates."""

    def value(self, xp: Math, z: Value) -> Value:
        return xp.exp(z)

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return a


@dataclass(frozen=True)
class Sine(Activation):
    """σ(z) = sin(frequency · z). A dense layer with it gets SIREN's initialization (Sitzmann et al., 2020).

    Args:
        frequency: SIREN's ω₀. The default suits inputs in [-1, 1].

    Raises:
        ValueError: If `frequency` is not positive.
    """

    frequency: float = 30.0

    def __post_init__(self) -> None:
        validate_field(self, "frequency", zero_allowed=False)

    def value(self, xp: Math, z: Value) -> Value:
        return xp.sin(self.frequency * z)

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return self.frequency * xp.cos(self.frequency * z)


@dataclass(frozen=True)
class Softmax(Activation):
    """σ(z)_j = exp(z_j) / Σ_k exp(z_k). Each output depends on every z, so ∂a_j/∂z_k = a_j ([j = k] - a_k)."""

    def value(self, xp: Math, z: Value) -> Value:
        powers = xp.exp(z - xp.row_max(z))
        return powers * (1 / xp.row_sum(powers))

    def slope(self, xp: Math, z: Value, a: Value) -> Value:
        return a * (1 - a)  # The diagonal of the Jacobian.

    def backward(self, xp: Math, gradient: Value, z: Value, a: Value) -> Value:
        return a * (gradient - xp.row_sum(gradient * a))


ACTIVATIONS: dict[str, Activation] = {
    "elu": ELU(),
    "exp": Exp(),
    "gelu": GELU(),
    "identity": Identity(),
    "leaky_relu": LeakyReLU(),
    "mish": Mish(),
    "relu": ReLU(),
    "selu": SELU(),
    "sigmoid": Sigmoid(),
    "silu": SiLU(),
    "sine": Sine(),
    "softmax": Softmax(),
    "softplus": Softplus(),
    "tanh": Tanh(),
    "tanh_gelu": TanhGELU(),
}
