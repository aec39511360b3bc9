"""Weight the networks within a member by their out-of-fold errors."""

from collections.abc import Sequence

import numpy as np
import scipy

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.tasks import Task
from deltaprop.formulas.costs import CrossEntropy, Quadratic

_RIDGE = 0.02  # Relative to the best network's error. It pulls towards equal weights.
_MAX_ITERATIONS, _MAX_SEARCH_CELLS = 15, 40_000  # They bound the time of the iterative search.


def fit_blend_weights(task: Task, outputs: Array, encoded_targets: Array, row_weights: Array) -> list[float]:
    """Return the convex combination of `outputs`, (networks, rows, outputs), with the lowest error of `task`."""
    if len(outputs) == 1:
        return [1.0]
    if isinstance(task.cost, Quadratic | CrossEntropy):
        weights = _minimize_squared_error(outputs, encoded_targets, row_weights)
    else:
        rows = slice(None, None, encoded_targets.size // _MAX_SEARCH_CELLS + 1)
        weights = _minimize_task_error(task, outputs[:, rows], encoded_targets[rows], row_weights[rows])
    return [float(weight) for weight in weights / weights.sum()]


def _minimize_task_error(task: Task, outputs: Array, encoded_targets: Array, row_weights: Array) -> Array:
    network_count, outputs = len(outputs), outputs.astype(float)
    min_error = (task.compute_errors(outputs, encoded_targets) @ row_weights).min() or 1

    def compute_objective(weights: Array) -> float:
        errors = task.compute_errors(np.einsum("s,sij->ij", weights, outputs), encoded_targets)
        return float(errors @ row_weights / min_error + _RIDGE * weights @ weights)

    result = scipy.optimize.minimize(
        compute_objective,
        np.full(network_count, 1 / network_count),
        method="SLSQP",
        bounds=[(0, 1)] * network_count,
        constraints=scipy.optimize.LinearConstraint(np.ones(network_count), 1, 1),
        options={"maxiter": _MAX_ITERATIONS, "ftol": 1e-8},
    )
    return np.asarray(result.x.clip(0))


def _minimize_squared_error(outputs: Array, encoded_targets: Array, row_weights: Array) -> Array:
    residuals = outputs - encoded_targets
    gram = np.einsum("sij,tij,i->st", residuals, residuals, row_weights)
    gram = gram / (gram.diagonal().min() or gram.max() or 1) + _RIDGE * np.eye(len(outputs))
    # The minimiser of s' G s with Σ s = 1 is proportional to that of s' G s - 2 Σ s, which is a least-squares problem.
    root = np.linalg.cholesky(gram)
    return np.asarray(scipy.optimize.nnls(root.T, np.linalg.solve(root, np.ones(len(root))))[0])


def blend_outputs(outputs: Sequence[Array] | Array, blend_weights: Sequence[float]) -> Array:
    return np.asarray(sum(weight * output for weight, output in zip(blend_weights, outputs, strict=True)))
