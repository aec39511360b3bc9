"""One call of `fit` or `partial_fit`: run `Network.fit`, and report on it as scikit-learn does."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from sklearn.exceptions import ConvergenceWarning

from deltaprop.backends.ops import Array
from deltaprop.estimators.checks import warn_caller
from deltaprop.estimators.rows import RowShuffler
from deltaprop.training.callbacks import STOPPED_BY_CALLBACK, run_callbacks
from deltaprop.training.distributed import get_process_group
from deltaprop.training.history import History
from deltaprop.training.lbfgs import LINE_SEARCH_FAILED
from deltaprop.training.network import Network
from deltaprop.training.trainer import DivergenceError

_AUTO_BATCH_SIZE = 200
_SKLEARN_DIVERGENCE_MESSAGE = (
    "Solver produced non-finite parameter weights. The input data may contain large values and need to be preprocessed."
)


class MLPData(NamedTuple):
    """Validated data, in the format of `Network.fit`."""

    x: Any
    y: Array
    weights: Array | None

    def take(self, rows: Array) -> "MLPData":
        return MLPData(self.x[rows], self.y[rows], None if self.weights is None else self.weights[rows])


class MLPFit:
    """One training call. `run` updates the model's fitted attributes even if it raises."""

    def __init__(self, model: Any, incremental: bool) -> None:
        self._model, self._incremental = model, incremental
        self._network: Network = model.network_
        self._batch_size = _AUTO_BATCH_SIZE if model.batch_size == "auto" else model.batch_size
        # The order within one step does not matter, and shuffling would take much of such a call's time.
        self._is_single_step = incremental and len(model._rows.order) <= self._batch_size
        self._shuffler = RowShuffler(model._rows, model.shuffle)
        self._stochastic, self._verbose = model.solver != "lbfgs", model.verbose and not get_process_group().rank
        self._start = self._network.train_state
        self._epochs_before, self._rows_before = len(self._network.history), model.t_
        self._learning_rate_divisor = self._start.early_stopping.learning_rate_divisor

    @property
    def epochs_done(self) -> int:
        return len(self._network.history) - self._epochs_before

    def run(
        self,
        data: MLPData,
        validation: MLPData | None,
        scorer: Callable[[Array, Array], float] | None,
        **options: Any,
    ) -> None:
        model = self._model
        stops_early = bool(model.early_stopping and validation)
        if not (self._stochastic or stops_early):
            options["stopping"] = None
        self._validates = validation is not None
        if self._stochastic and model.batch_size != "auto" and model.batch_size > len(self._shuffler):
            warn_caller("Got `batch_size` less than 1 or larger than sample size. It is going to be clipped")
        try:
            history = self._network.fit(
                data.x,
                data.y,
                sample_weight=data.weights,
                epochs=1 if self._incremental else model.max_iter,
                batch_size=self._batch_size,
                shuffle=False if self._is_single_step else self._shuffler,
                validation=validation,  # type: ignore[arg-type]
                scorer=scorer,
                callbacks=[self._on_epoch_end] if self._verbose or model.callbacks else (),
                **options,
            )
        except DivergenceError as error:
            self._handle_divergence(error, stops_early)
            return
        finally:
            self._update_fitted_attributes()
        if not history.cost:  # L-BFGS began at a minimum.
            model.loss_ = self._compute_initial_loss(data, options["weight_decay"])
        self._report_convergence(history)

    def _compute_initial_loss(self, data: MLPData, penalty: Any) -> float:
        network = self._network
        decay = penalty.compute_full_batch_decay(network.samples(*data))
        cost = penalty.cost_scale * network.cost(data.x, data.y, sample_weight=data.weights)
        return float(cost + network.engine.compute_penalty(network.train_state.parameters, decay))

    def _update_fitted_attributes(self) -> None:
        """Update the fitted attributes, so that the model can be saved and resumed at this epoch."""
        model, history, stopping = self._model, self._network.history, self._network.train_state.early_stopping
        model.n_iter_ = epochs = self.epochs_done
        model._rows = self._shuffler.get_rows_after(epochs)
        model.t_ = self._rows_before + epochs * len(self._shuffler) * self._stochastic
        model.loss_ = history.objective[-1] if history.objective else math.nan
        model.best_validation_score_ = stopping.best_score if stopping.uses_validation else None
        model.best_loss_ = (
            None if stopping.uses_validation else -stopping.best_score if self._stochastic else model.loss_
        )

    def _on_epoch_end(self, network: Network) -> bool:
        model = self._model
        self._update_fitted_attributes()
        if self._verbose:
            print(f"Iteration {model.n_iter_}, loss = {model.loss_:.8f}")
            if self._validates:
                print(f"Validation score: {network.history.validation_score[-1]:f}")
            divisor = network.train_state.early_stopping.learning_rate_divisor
            if divisor > self._learning_rate_divisor:
                print(f"{self._describe_plateau()} Setting learning rate to {model.learning_rate_init / divisor:f}")
            self._learning_rate_divisor = divisor
        return run_callbacks(model.callbacks or (), model)

    def _describe_plateau(self) -> str:
        model = self._model
        metric = "Validation score" if model.early_stopping else "Training loss"
        return f"{metric} did not improve more than tol={model.tol:f} for {model.n_iter_no_change} consecutive epochs."

    def _handle_divergence(self, error: DivergenceError, stops_early: bool) -> None:
        message = error.step.format_message("learning_rate_init") if error.step else str(error)
        if not stops_early:
            raise DivergenceError(f"{_SKLEARN_DIVERGENCE_MESSAGE} {message}") from None
        network = self._network
        if not (self.epochs_done and network.train_state.early_stopping.best):
            network.train_state = self._start
        nan = [math.nan]
        network.history.extend(History(nan, nan, validation_score=nan, objective=nan, stop_reason=message))
        self._update_fitted_attributes()
        warn_caller(
            error.step.format_message("learning_rate_init", "best") if error.step else message, ConvergenceWarning
        )

    def _report_convergence(self, history: History) -> None:
        model = self._model
        if history.converged:
            if self._verbose and self._stochastic:
                is_adaptive = model.solver == "sgd" and model.learning_rate == "adaptive"
                print(f"{self._describe_plateau()}{' Learning rate too small.' * is_adaptive} Stopping.")
        elif not self._stochastic and history.stop_reason != STOPPED_BY_CALLBACK:
            hint = (
                "Scale the data."
                if history.stop_reason == LINE_SEARCH_FAILED
                else "Raise max_iter or max_fun, or scale the data."
            )
            message = f"lbfgs failed to converge after {len(history)} iteration(s). {history.stop_reason} {hint}"
            warn_caller(message, ConvergenceWarning)
        elif not (history.stop_reason or self._incremental):
            message = (
                f"Stochastic Optimizer: Maximum iterations ({model.max_iter}) reached and the optimization hasn't "
                "converged yet."
            )
            warn_caller(message, ConvergenceWarning)
