"""Directional derivatives by finite differences with an adaptive step, and their distance from an analytic gradient."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from deltaprop.backends.ops import Array

_MAX_ELEMENTWISE_SIZE = 64
_RANDOM_DIRECTION_COUNT = 6
_INITIAL_STEP, _MIN_STEP, _STEP_RATIO = 1e-5, 1e-13, 4
_MAX_EXTRAPOLATION_ORDER = 3
_COST_ROUNDING_ERROR = 16 * np.finfo(np.float64).eps


class GradientError(NamedTuple):
    """A relative error. It is `conclusive` if it far exceeds the disagreement between step sizes."""

    value: float
    conclusive: bool = True


class GradientProbe(NamedTuple):
    """Perturbs a parameter array in place, calls `compute_cost`, and restores the array."""

    compute_cost: Callable[[], float]
    random: np.random.Generator
    tolerance: float

    def measure_error(self, parameter: Array, gradient: Array) -> GradientError:
        """Return ‖numerical - analytic‖ / (‖numerical‖ + ‖analytic‖), discounting the cost's rounding error."""
        if not np.isfinite(gradient).all():
            return GradientError(float("inf"))
        if parameter.size <= _MAX_ELEMENTWISE_SIZE:
            return self._compare(parameter, gradient, list(np.eye(parameter.size).reshape(-1, *parameter.shape)))
        error = self._compare(parameter, gradient, self._draw_directions(parameter, _RANDOM_DIRECTION_COUNT))
        if not gradient.any():
            return error
        # The steepest direction reveals a wrong factor even where the gradient is tiny.
        return max(error, self._compare(parameter, gradient, [_normalize(gradient / abs(gradient).max())]))

    def select_step(self, parameter: Array, initial_step: float, central: bool) -> float:
        """Return the largest step up to `initial_step` at which the differences converge, or else the best one."""
        directions, changes = self._draw_directions(parameter, 2), {}
        previous, _ = self._compute_differences(parameter, directions, initial_step, central)
        for step in _generate_steps(initial_step):
            differences, noise = self._compute_differences(parameter, directions, step / _STEP_RATIO, central)
            changes[step], previous = self._compute_distance(previous, differences, noise), differences
            if changes[step] <= self.tolerance:
                break
        return min(changes, key=changes.__getitem__)

    def _compare(self, parameter: Array, gradient: Array, directions: list[Array]) -> GradientError:
        """Shrink the step until the differences match `gradient` or converge to something else (Ridders' method)."""
        expected = np.array([(gradient * direction).sum() for direction in directions])
        previous: list[Array] = []
        uncertainty = error = float("inf")  # Of the estimate that changed least between two steps.
        for step in _generate_steps(_INITIAL_STEP):
            differences, noise = self._compute_differences(parameter, directions, step)
            estimates = _extrapolate(differences, previous)
            errors = [self._compute_distance(estimate, expected, noise) for estimate in estimates]
            if min(errors) <= self.tolerance:
                return GradientError(min(errors))
            for coarse, fine, fine_error in zip(previous, estimates, errors, strict=False):
                uncertainty, error = min(
                    (uncertainty, error), (self._compute_distance(coarse, fine, noise), fine_error)
                )
            if uncertainty <= self.tolerance / 2:
                return GradientError(error)
            previous = estimates
        return GradientError(error, conclusive=100 * uncertainty <= error)

    def _draw_directions(self, parameter: Array, count: int) -> list[Array]:
        return [_normalize(self.random.standard_normal(parameter.shape)) for _ in range(count)]

    def _compute_differences(
        self, parameter: Array, directions: list[Array], step: float, central: bool = True
    ) -> tuple[Array, float]:
        """Return the difference quotients and a bound on their rounding error. A small cost rounds like the outputs."""
        original, costs = parameter.copy(order="K"), np.empty((len(directions), 2))
        offsets = step, -step if central else 0.0
        for row, direction in enumerate(directions):
            for column, offset in enumerate(offsets):
                parameter[...] = original + offset * direction
                costs[row, column] = self.compute_cost()
        parameter[...] = original
        with np.errstate(all="ignore"):
            noise = _COST_ROUNDING_ERROR * _compute_norm(abs(costs) + 1) / step
            return (costs[:, 0] - costs[:, 1]) / (offsets[0] - offsets[1]), noise

    def _compute_distance(self, first: Array, second: Array, noise: float) -> float:
        return compute_relative_distance(first, second, noise / self.tolerance)


def compute_relative_distance(first: Array, second: Array, floor: float = 0.0) -> float:
    """Return 0 for equal arrays, 1 for opposite ones, and infinity if either is not finite."""
    with np.errstate(all="ignore"):
        distance = _compute_norm(first - second) / (_compute_norm(first) + _compute_norm(second) + floor or 1.0)
    return float(distance) if np.isfinite(distance) else float("inf")


def _generate_steps(step: float) -> Iterator[float]:
    while step >= _MIN_STEP:
        yield step
        step /= _STEP_RATIO


def _extrapolate(differences: Array, previous: list[Array]) -> list[Array]:
    """Return the next row of the Richardson table. Entry n has no truncation error terms up to step^2n."""
    estimates = [differences]
    with np.errstate(all="ignore"):
        for order, coarse in enumerate(previous[:_MAX_EXTRAPOLATION_ORDER], 1):
            estimates.append(estimates[-1] + (estimates[-1] - coarse) / (_STEP_RATIO ** (2 * order) - 1))
    return estimates


def _normalize(array: Array) -> Array:
    return array / _compute_norm(array)


def _compute_norm(array: Array) -> float:
    return float(np.sqrt(np.square(array).sum()))  # Not `linalg.norm`, whose BLAS ignores n_jobs.
