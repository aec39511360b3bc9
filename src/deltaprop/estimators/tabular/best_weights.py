"""Early stopping on a member's validation rows, without selection bias in its score on those rows."""

from collections.abc import Callable

import numpy as np

from deltaprop.backends import HOST
from deltaprop.backends.device import Device
from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.network import Weights
from deltaprop.estimators.tabular.tasks import Task

PARTITION_COUNT = 4

_LATE_DISCOUNT = 0.03  # Longer training decorrelates the members, so their mean tolerates more overfitting than one.
_STALE_ERROR_RATIO = 1.01


class BestWeightsTracker:
    """Keep the weights with the lowest validation error: the task's `eval_metric`, or else its `compute_errors`.

    Attributes:
        weights: The best on all validation rows.
        outputs: Those of `weights`.
        unbiased_outputs: For each partition of the rows, those of the weights that were best on the other partitions.
    """

    def __init__(
        self,
        predict: Callable[[Weights], Array],
        task: Task,
        encoded_targets: Array,
        row_weights: Array,
        partitions: Array,
        max_stale_fraction: float,
        device: Device = HOST,
    ) -> None:
        self._task, self._device = task, device
        self._predict, self._encoded_targets, self._row_weights = predict, encoded_targets, row_weights
        self._partitions, self._max_stale_fraction = partitions, max_stale_fraction
        self._min_errors = np.full(PARTITION_COUNT + 1, np.inf)  # Without each partition, and then with all.
        self._last_good_progress = 0.0
        self.weights: Weights = {}
        self.outputs, self.unbiased_outputs = np.empty_like(encoded_targets), np.empty_like(encoded_targets)

    def download_weights(self) -> dict[str, Array]:
        return {name: self._device.to_host(buffer) for name, buffer in self.weights.items()}

    def update(self, weights: Weights, progress: float) -> bool:
        """Evaluate `weights`. Return whether the error has been above its minimum for `max_stale_fraction`."""
        outputs = self._predict(weights)
        errors = self._measure_errors(outputs) * (1 - _LATE_DISCOUNT * progress)
        improved = errors <= self._min_errors
        self._min_errors[improved] = errors[improved]
        np.copyto(self.unbiased_outputs, outputs, where=improved[self._partitions, None])
        if improved[-1]:
            self.weights, self.outputs = {name: self._device.copy(buffer) for name, buffer in weights.items()}, outputs
        if errors[-1] <= _STALE_ERROR_RATIO * self._min_errors[-1]:
            self._last_good_progress = progress
        return progress - self._last_good_progress > self._max_stale_fraction - 1e-9

    def _measure_errors(self, outputs: Array) -> Array:
        """Return the error without each partition, and then on all rows."""
        targets, weights = self._encoded_targets, self._row_weights
        if self._task.eval_metric and np.ptp(self._partitions):
            masks = (self._partitions != index for index in range(PARTITION_COUNT + 1))
            errors = np.array([self._task.compute_eval_error(outputs[m], targets[m], weights[m]) for m in masks])
            if not np.isnan(errors).any():  # A ranking metric is undefined on rows of one class.
                return errors
        row_errors = self._task.compute_errors(outputs, targets) * weights
        partition_errors = np.bincount(self._partitions, row_errors, PARTITION_COUNT)
        return np.asarray(partition_errors.sum() - np.append(partition_errors, 0))
