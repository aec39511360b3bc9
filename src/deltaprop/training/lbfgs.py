"""Full-batch training with SciPy's L-BFGS-B. Each iteration is committed through a `Trainer`."""

from typing import Any

import numpy as np

from deltaprop.backends import HOST
from deltaprop.backends.numpy import limit_blas_threads
from deltaprop.backends.ops import Array
from deltaprop.formulas.optimizers import LBFGS
from deltaprop.layers.steps import StepConfig, list_batch_sums
from deltaprop.training.config import BatchPenalty
from deltaprop.training.descent import sum_batch_gradients
from deltaprop.training.finiteness import validate_parameters
from deltaprop.training.history import History
from deltaprop.training.samples import Samples
from deltaprop.training.synchronization import check_data_matches
from deltaprop.training.trainer import INITIAL_DIVERGENCE_MESSAGE, DivergenceError, Trainer

_MAX_LINE_SEARCH_STEPS = 40
_MIN_RELATIVE_DECREASE = 1e7 * np.finfo(np.float64).eps  # SciPy's default ftol, on which scikit-learn stops.
_ABNORMAL_TERMINATION = 2  # SciPy's status.

LINE_SEARCH_FAILED = "The line search failed: no step lowers the cost, although the gradient is not zero."


class LBFGSSolver:
    """One run of L-BFGS on `samples`. SciPy sees the parameters as one float64 vector on the host, without padding."""

    def __init__(self, trainer: Trainer, samples: Samples, max_iterations: int) -> None:
        config = trainer.config
        assert isinstance(config.optimizer, LBFGS)
        self._trainer, self._samples, self._max_iterations = trainer, samples, max_iterations
        self._optimizer, self._engine, decay = config.optimizer, trainer.model.engine, config.weight_decay
        self._weight_decay = decay.compute_full_batch_decay(samples) if isinstance(decay, BatchPenalty) else decay
        self._max_objective = -np.inf
        self._accepted_objectives: list[float] = []

    def minimize(self) -> None:
        from scipy.optimize import minimize

        trainer, optimizer = self._trainer, self._optimizer
        if trainer.config.group.size > 1:
            check_data_matches(trainer.config.group, self._samples, len(self._samples))
        options = {
            "ftol": 0,  # The default stops early on a small cost.
            "gtol": optimizer.tolerance,
            "maxcor": optimizer.memory,
            "maxls": _MAX_LINE_SEARCH_STEPS,
            "maxiter": self._max_iterations,
            "maxfun": optimizer.max_evaluations,
        }
        parameters = trainer.model.get_host_state().parameters
        start = _flatten_arrays([parameter.view(parameters) for parameter in self._engine.net.parameters])
        with limit_blas_threads(1):  # Idle BLAS threads spin on the cores that the next gradient needs.
            result = minimize(
                self._evaluate_objective, start, jac=True, method="L-BFGS-B", callback=self._commit, options=options
            )
        trainer.history.evaluations = trainer.model.history.evaluations = int(result.nfev)
        if not trainer.history.stop_reason:
            trainer.history.converged, trainer.history.stop_reason = self._interpret_result(result, optimizer)

    def _evaluate_objective(self, vector: Array) -> tuple[float, Array]:
        engine, start = self._engine, 0
        self._parameters = parameters = engine.net.allocate_parameters()
        with np.errstate(over="ignore"):
            for parameter in engine.net.parameters:
                matrix = parameter.view(parameters).T
                matrix[...] = vector[start : start + matrix.size].reshape(matrix.shape)
                start += matrix.size
        self._cost, sums = self._sum_gradients(parameters)
        self._penalty = engine.compute_penalty(parameters, self._weight_decay)
        objective = self._cost + self._penalty
        gradient = _flatten_arrays(engine.compute_mean_gradients(parameters, self._samples, sums, self._weight_decay))
        if np.isfinite(objective) and np.isfinite(gradient).all():
            self._accepted_objectives = self._accepted_objectives or [objective]  # The starting point.
            self._max_objective = max(self._max_objective, objective)
            return objective, gradient
        if self._max_objective == -np.inf:
            validate_parameters(engine.net, parameters)
            raise DivergenceError(INITIAL_DIVERGENCE_MESSAGE)
        # The line search backtracks from a high cost, but aborts on an infinite one.
        return self._max_objective + abs(self._max_objective) + 1, np.zeros_like(gradient)

    def _sum_gradients(self, parameters: dict[str, Array]) -> tuple[float, dict[str, Array]]:
        """Return the mean cost and the summed gradient. Batch statistics of all rows become the running ones."""
        group, samples, engine = self._trainer.config.group, self._samples, self._engine
        uses_batch_statistics = bool(list_batch_sums(engine.net))
        if group.size == 1 and not uses_batch_statistics:  # This needs no array of row indices.
            costs, sums = engine.sum_gradients(parameters, samples)
            return samples.compute_mean(costs), sums
        config = StepConfig(is_training=uses_batch_statistics, is_full_batch=uses_batch_statistics)
        with np.errstate(all="ignore"):
            total, sums = sum_batch_gradients(group, engine, parameters, HOST, samples, np.arange(len(samples)), config)
        engine.update_running_statistics(parameters | sums, samples, config)
        return total / samples.total_weight, sums

    def _commit(self, intermediate_result: object) -> None:
        """An iteration ends at the point that was evaluated last."""
        trainer, entries = self._trainer, History([self._cost])
        self._accepted_objectives.append(self._cost + self._penalty)
        if isinstance(decay := trainer.config.weight_decay, BatchPenalty):
            entries.objective.append(decay.cost_scale * self._cost + self._penalty)
        state = trainer.model.get_host_state().replace(parameters=self._parameters, optimizer="", moments={}, steps=0)
        should_continue = trainer.commit(state, entries)
        trainer.report_progress((len(self._accepted_objectives) - 1) / self._max_iterations)
        if not should_continue:
            raise StopIteration

    def _interpret_result(self, result: Any, optimizer: LBFGS) -> tuple[bool, str]:
        """Return whether the run converged, and why it stopped."""
        if abs(result.jac).max() <= optimizer.tolerance:
            return True, f"Converged: no entry of the gradient is over {optimizer.tolerance:g}."
        if result.nit >= self._max_iterations:
            return False, f"Reached the limit of {self._max_iterations} iterations."
        if result.nfev > optimizer.max_evaluations:
            return False, f"Reached the limit of {optimizer.max_evaluations} evaluations."
        if result.status == _ABNORMAL_TERMINATION or not self._has_reached_rounding_limit(result):
            return False, LINE_SEARCH_FAILED
        dtype = self._engine.net.dtype
        return True, f"Converged to {dtype} precision: no step along the search direction lowers the cost."

    def _has_reached_rounding_limit(self, result: Any) -> bool:
        """Distinguish convergence from a line search that shrank its step to 0, which SciPy also reports as success.

        Either the gradient is negligible relative to the objective, or the decreases tapered off after real progress.
        """
        epsilon, scale = float(np.finfo(self._engine.net.dtype).eps), max(abs(result.fun), 1)
        if (abs(result.jac) * np.maximum(abs(result.x), 1)).max() <= epsilon ** (1 / 3) * scale:
            return True
        decreases = -np.diff(self._accepted_objectives)
        threshold = max(_MIN_RELATIVE_DECREASE, 100 * epsilon) * scale
        return bool(decreases.sum() > threshold and decreases[decreases > 0][-1] <= threshold)


def _flatten_arrays(arrays: list[Array]) -> Array:
    return np.concatenate([array.T.ravel() for array in arrays], dtype=np.float64)
