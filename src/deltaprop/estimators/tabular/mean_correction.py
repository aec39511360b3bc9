"""Shift a regressor's outputs so that its mean prediction equals the mean target."""

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.ensemble import Ensemble
from deltaprop.estimators.tabular.tasks import RegressionTask

_ITERATIONS, _MIN_SLOPE = 20, 0.25


def estimate_output_shifts(
    task: RegressionTask, held_out: tuple[Array, Array, Array], sample: tuple[Array, Array, Array]
) -> Array:
    """Return the shift of each target's standardised outputs, by Newton's method.

    Predictions are clipped to the target's sign, which raises a noisy member's mean more than the ensemble's. The mean
    of the held-out outputs is therefore adjusted by its difference from the ensemble's, on a sample of the rows.

    Args:
        task: It has the bounds.
        held_out: The outputs of single members, the targets and the weights of all held-out rows.
        sample: The outputs of the member that held out each row, the ensemble's outputs, and the weights.
    """
    (outputs, targets, weights), (member_outputs, ensemble_outputs, sample_weights) = held_out, sample
    lower, upper = task.standardize(task.lower_bound), task.standardize(task.upper_bound)
    shifts, target_means = np.zeros(targets.shape[1]), np.average(targets, axis=0, weights=weights)

    def compute_mean(values: Array, row_weights: Array) -> Array:
        return np.asarray(np.average((values + shifts).clip(lower, upper), axis=0, weights=row_weights))

    for _ in range(_ITERATIONS):
        difference = compute_mean(ensemble_outputs, sample_weights) - compute_mean(member_outputs, sample_weights)
        slopes = ((lower < ensemble_outputs + shifts) & (ensemble_outputs + shifts < upper)).mean(axis=0)
        steps = (target_means - compute_mean(outputs, weights) - difference) / slopes.clip(_MIN_SLOPE)
        shifts += steps
        if abs(steps).max() < 1e-4:
            break
    return shifts


def shift_output_biases(ensemble: Ensemble, shifts: Array) -> None:
    """Add `shifts` to every network's output biases, in place."""
    for member in ensemble.members:
        for activation, weights in member.networks:
            ensemble.get_engine(activation).net.dense_layers[-1].biases.view(weights)[...] += shifts
