"""Calibrate class probabilities: softmax(inverse_temperature * log(p) + biases), fitted on out-of-fold rows."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from deltaprop.backends.ops import Array

MIN_PROBABILITY = 1e-30
_INVERSE_TEMPERATURE_RANGE = 0.25, 4.0
_SEARCH_ITERATIONS, _FINAL_ITERATIONS, _BIAS_TOLERANCE = 10, 50, 2e-3
# The precisions of Gaussian priors around "no change". They matter only where a class has a few rows.
_TEMPERATURE_PRECISION, _BIAS_PRECISION, _SUBSAMPLED_BIAS_PRECISION = 4.0, 0.1, 40.0


def apply_calibration(probabilities: Array, inverse_temperature: float, biases: Array) -> Array:
    """Return the calibrated probabilities, in float64. The classes are the last axis."""
    logits = np.log(probabilities.clip(MIN_PROBABILITY), dtype=float)
    logits *= inverse_temperature
    logits += biases
    np.exp(logits, out=logits)  # Each row's largest is too near 0 to overflow or to vanish.
    logits /= np.einsum("...j->...", logits)[..., None]
    return np.asarray(logits)


@dataclass(frozen=True)
class CalibrationSet:
    """Probabilities from networks that were not trained on these rows.

    Attributes:
        probabilities: (rows, classes).
        class_indices: The true class of each row.
        weights: One for each row, at any scale.
        class_frequencies: In all training rows. A high temperature tends to these, not to the uniform distribution.
        sampled_fraction: Of the training rows, those that are in this set. The class counts of a subsample are noisy.
        distinct_fraction: Below 1 if several members held out the same rows, which are then no more evidence.
    """

    probabilities: Array
    class_indices: Array
    weights: Array
    class_frequencies: Array
    sampled_fraction: float
    distinct_fraction: float = 1.0

    @cached_property
    def _effective_weights(self) -> Array:
        """The weights, scaled so that they sum to the effective sample size."""
        return np.asarray(self.weights * (self.distinct_fraction * self.weights.sum() / np.square(self.weights).sum()))

    @cached_property
    def _log_ratios(self) -> Array:
        """(classes, rows), because NumPy reduces a short last axis slowly."""
        log_probabilities = np.log(self.probabilities.T.clip(MIN_PROBABILITY), order="C")
        return np.asarray(log_probabilities - np.log(self.class_frequencies, dtype=np.float32)[:, None])

    def fit_biases(self, inverse_temperature: float) -> Array:
        """Return the biases with the lowest log loss, at which each class's mean probability equals its frequency."""
        return self._calibrate(inverse_temperature, _FINAL_ITERATIONS)[0]

    def fit_inverse_temperature(self, member_probabilities: Array) -> float:
        """Return the inverse temperature that minimises the Brier score of the mean of the calibrated members.

        Out-of-fold rows measure a single member, whose overconfidence the averaging largely removes. The mean's Brier
        score is a member's minus the members' variance (Krogh and Vedelsby, 1995), and that variance needs no labels:
        `member_probabilities` is (members, rows, classes), on any rows.
        """
        weights, rows = self._effective_weights, np.arange(len(self.weights))
        baseline_score = 1 - np.square(self.class_frequencies).sum()

        def estimate_score(log_inverse_temperature: float) -> float:
            inverse_temperature = math.exp(log_inverse_temperature)
            biases, calibrated = self._calibrate(inverse_temperature, _SEARCH_ITERATIONS)
            row_scores = np.einsum("ki,ki->i", calibrated, calibrated) - 2 * calibrated[self.class_indices, rows]
            variance = apply_calibration(member_probabilities, inverse_temperature, biases).var(axis=0).mean(axis=0)
            penalty = _TEMPERATURE_PRECISION * baseline_score * log_inverse_temperature**2 / weights.sum()
            return float(np.average(row_scores, weights=weights) - variance.sum() + penalty)

        bounds = np.log(_INVERSE_TEMPERATURE_RANGE)
        return math.exp(scipy.optimize.minimize_scalar(estimate_score, bounds=bounds, options={"xatol": 0.05}).x)

    def _calibrate(self, inverse_temperature: float, max_iterations: int) -> tuple[Array, Array]:
        """Return the biases, by iterative scaling, and the calibrated probabilities as (classes, rows)."""
        weights, frequencies = self._effective_weights, self.class_frequencies
        powers = self._log_ratios * np.float32(inverse_temperature)
        np.exp(powers - powers.max(axis=0), out=powers)
        counts, offsets = np.bincount(self.class_indices, weights, len(frequencies)), np.zeros(len(frequencies))
        precision = _BIAS_PRECISION + _SUBSAMPLED_BIAS_PRECISION * max(1 - self.sampled_fraction, 0)
        steps = np.zeros(len(frequencies))
        for _ in range(max_iterations + 1):
            offsets += steps
            factors = (frequencies * np.exp(offsets)).astype(np.float32)
            totals = np.einsum("k,ki->i", factors, powers)
            expected = factors * np.einsum("ki,i->k", powers, (weights / totals).astype(np.float32))
            steps = np.log1p(((counts - expected - precision * offsets) / (expected + precision)).clip(-0.9))
            if abs(steps).max() < _BIAS_TOLERANCE:
                break
        return (1 - inverse_temperature) * np.log(frequencies) + offsets, powers * factors[:, None] / totals
