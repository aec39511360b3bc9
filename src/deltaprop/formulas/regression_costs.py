"""The costs of the tabular regressor that `costs` lacks."""

from dataclasses import dataclass, replace
from typing import Self

from deltaprop.formulas.activations import Activation, Exp
from deltaprop.formulas.costs import Cost
from deltaprop.formulas.math import Math, Value


@dataclass(frozen=True)
class Tweedie(Cost):
    """Half the Tweedie deviance, for 1 < p ≤ 2. At p = 2 it is the gamma deviance, ln(a / y) + y / a - 1.

    Otherwise C = Σ [(a^(2-p) - y^(2-p)) / (2 - p) + (y a^(1-p) - y^(2-p)) / (p - 1)].

    Args:
        power: p. The variance of y is proportional to its mean to this power.
    """

    power: float

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        return self._compute_from_log(xp, xp.log(a), y)[0]

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        return self._compute_from_log(xp, xp.log(a), y)[1] / a

    def compute_from_logits(self, xp: Math, output: Activation, z: Value, y: Value) -> tuple[Value, Value] | None:
        return self._compute_from_log(xp, z, y) if type(output) is Exp else None

    def _compute_from_log(self, xp: Math, z: Value, y: Value) -> tuple[Value, Value]:
        """Return the terms of C and ∂C/∂z, where z = ln a."""
        p, log_y = self.power, xp.log(xp.where(y > 0, y, 1))
        ratio = y * xp.exp((1 - p) * z)
        if p == 2:
            return z - log_y + ratio - 1, 1 - ratio
        a_power, y_power = xp.exp((2 - p) * z), xp.where(y > 0, xp.exp((2 - p) * log_y), 0)
        return (a_power - y_power) / (2 - p) + (ratio - y_power) / (p - 1), a_power - ratio


@dataclass(frozen=True)
class MultiQuantile(Cost):
    """Pinball loss with a quantile q_j for each output: C = Σ_j (a_j - y_j) (1[a_j > y_j] - q_j).

    Args:
        quantiles: q.
        output_indices: The row vector 0, 1, ..., as an operand of the formula. The output layer's loss binds it.
    """

    quantiles: tuple[float, ...]
    output_indices: Value = 0

    def bind_indices(self, output_indices: Value) -> Self:
        return replace(self, output_indices=output_indices)

    def value(self, xp: Math, a: Value, y: Value) -> Value:
        return (a - y) * self.slope(xp, a, y)

    def slope(self, xp: Math, a: Value, y: Value) -> Value:
        quantile: Value = self.quantiles[0]
        for index, candidate in enumerate(self.quantiles[1:], 1):
            quantile = xp.where(self.output_indices == index, candidate, quantile)
        return xp.where(a > y, 1, 0) - quantile
