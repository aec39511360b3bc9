"""One call of an autoencoder's `fit` or `partial_fit`: choose the solver, and assemble a `Trainer`."""

import math
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from deltaprop.backends.ops import Array
from deltaprop.estimators.autoencoder.batches import ActivationSource, create_adam_config, get_rows_since_active
from deltaprop.estimators.autoencoder.outliers import OutlierBoundary
from deltaprop.estimators.autoencoder.parameters import DictionaryParameters
from deltaprop.estimators.autoencoder.results import evaluate_blocks, get_targets
from deltaprop.estimators.autoencoder.validation import create_samples, validate_magnitude
from deltaprop.estimators.checks import warn_caller
from deltaprop.files.activations import Activations
from deltaprop.formulas.optimizers import LBFGS
from deltaprop.formulas.sparsity import KL
from deltaprop.training.callbacks import UserCallbacks
from deltaprop.training.config import TrainingConfig
from deltaprop.training.distributed import ProcessGroup
from deltaprop.training.history import History
from deltaprop.training.lbfgs import LINE_SEARCH_FAILED, LBFGSSolver
from deltaprop.training.progress import ProgressBar, is_progress_shown
from deltaprop.training.state import TrainableModel, TrainState
from deltaprop.training.trainer import Trainer, TrainerCallback

_DEFAULT_PASSES, _DEFAULT_ITERATIONS = 10, 400
_MIN_BATCH_SIZE, _MAX_BATCH_SIZE, _BATCHES_PER_PASS = 32, 1024, 64
_LOGGED_ROW_COUNT = 512


def read_all_rows(data: Activations) -> Array:
    """Return one array. If `data` is an array already, it is not copied."""
    return next(data.shuffled(0, 0, data.n_rows))[0] if data.n_rows else np.concatenate(list(data.blocks()))


def fit_autoencoder(estimator: Any, data: Activations, incremental: bool, group: ProcessGroup) -> None:
    """Train `estimator._model`, and set `estimator.n_iter_`."""
    needs_batches = estimator.batch_size or estimator.max_rows or incremental or not data.n_rows
    model, logger = estimator._model, MetricLogger(estimator, data)
    callbacks = [logger, UserCallbacks(estimator.callbacks or (), estimator, group)]
    if not incremental and is_progress_shown(estimator.progress):
        callbacks.append(ProgressBar(lambda _: _describe_cursor(model), model.history))
    defaults_to_lbfgs = isinstance(estimator.sparsity, KL) and not needs_batches
    if estimator.solver == "lbfgs" or (estimator.solver == "auto" and defaults_to_lbfgs):
        samples = validate_magnitude(create_samples(data, read_all_rows(data), with_targets=False), model)
        config = TrainingConfig(LBFGS(estimator.tol), estimator.weight_decay, group=group)
        with Trainer(model, config, [IterationCounter(estimator, len(samples)), *callbacks]) as trainer:
            LBFGSSolver(trainer, samples, estimator.max_iter or _DEFAULT_ITERATIONS).minimize()
            logger.flush(trainer)
        if trainer.history.stop_reason == LINE_SEARCH_FAILED:
            warn_caller(f"lbfgs failed to converge. {LINE_SEARCH_FAILED} Scale the data.", ConvergenceWarning)
        return
    source, config = _create_source(estimator, data, incremental), create_adam_config(estimator, data.width, group)
    cursor = source.position_cursor(model.train_state.cursor, may_resume=not incremental)
    model.train_state = model.train_state.replace(cursor=cursor)
    with Trainer(model, config, [PassCounter(estimator, source), *callbacks]) as trainer:
        try:
            trainer.train(source)
        finally:
            data.requeue_unused_rows(model.train_state.cursor.row_in_pass)
        if not trainer.history.stop_reason:
            cursor = replace(model.train_state.cursor, passes_before_fit=None)
            model.train_state = model.train_state.replace(cursor=cursor)
            if not incremental:
                logger.flush(trainer)
                _warn_if_stream_was_short(estimator, data, cursor.rows)


def _create_source(options: DictionaryParameters, data: Activations, incremental: bool) -> ActivationSource:
    default_size = _MAX_BATCH_SIZE if incremental or data.n_rows is None else data.n_rows // _BATCHES_PER_PASS
    batch_size = int(options.batch_size or min(max(default_size, _MIN_BATCH_SIZE), _MAX_BATCH_SIZE))
    max_passes = options.max_iter or (math.inf if options.max_rows else _DEFAULT_PASSES)
    return ActivationSource(options, data, batch_size, max_passes if data.repeatable and not incremental else 1)


def _describe_cursor(model: TrainableModel) -> str:
    return f"step {model.train_state.cursor.steps:,}, {model.train_state.cursor.rows:,} rows"


def _warn_if_stream_was_short(options: DictionaryParameters, data: Activations, row_count: int) -> None:
    max_rows = options.max_rows
    if max_rows and row_count < max_rows and not (options.max_iter and data.repeatable):
        message = (
            f"The stream ended after {row_count:,} of max_rows={max_rows:,} rows, before the learning rate reached 0."
        )
        warn_caller(message, ConvergenceWarning)
    elif not data.repeatable and not max_rows and (options.max_iter or 1) > 1:
        message = f"An iterator can be read only once, so fit made 1 of max_iter={options.max_iter} passes."
        warn_caller(message, ConvergenceWarning)


class PassCounter(TrainerCallback):
    """Keeps `n_iter_` equal to the passes that `source` has started."""

    def __init__(self, estimator: Any, source: ActivationSource) -> None:
        self._estimator, self._source = estimator, source

    def before_commit(self, model: TrainableModel, state: TrainState, entries: History) -> None:
        self._estimator.n_iter_ = self._source.pass_count

    def on_train_end(self, model: TrainableModel) -> None:
        self._estimator.n_iter_ = self._source.pass_count


class IterationCounter(TrainerCallback):
    """Counts each L-BFGS iteration as a step and a pass, and moves its cost to the cursor until it is logged."""

    def __init__(self, estimator: Any, row_count: int) -> None:
        self._estimator, self._row_count, estimator.n_iter_ = estimator, row_count, 0

    def before_commit(self, model: TrainableModel, state: TrainState, entries: History) -> None:
        if entries.cost:
            cursor, self._estimator.n_iter_ = state.cursor, self._estimator.n_iter_ + 1
            state.cursor = replace(
                cursor, steps=cursor.steps + 1, rows=cursor.rows + self._row_count, passes=cursor.passes + 1,
                unlogged_rows=1, unlogged_cost=entries.cost.pop(),
            )  # fmt: skip


class MetricLogger(TrainerCallback):
    """Adds a history entry every `log_every` steps, with the metrics of a fixed sample of the rows."""

    def __init__(self, options: DictionaryParameters, data: Activations) -> None:
        self._options, self._is_flushing = options, False
        self._samples = create_samples(data, data.sample(_LOGGED_ROW_COUNT), options._has_targets)

    @cached_property
    def _outlier_boundary(self) -> OutlierBoundary:
        return OutlierBoundary.from_rows(get_targets(self._samples))

    def flush(self, trainer: Trainer) -> None:
        """Add an entry for the steps since the last one."""
        self._is_flushing = True
        outcome = History(stop_reason=trainer.history.stop_reason, converged=trainer.history.converged)
        trainer.commit(trainer.model.train_state.replace(), outcome)

    def before_commit(self, model: TrainableModel, state: TrainState, entries: History) -> None:
        cursor = state.cursor
        if not cursor.unlogged_rows or (cursor.steps % self._options.log_every and not self._is_flushing):
            return
        result = evaluate_blocks(TrainableModel(model.engine, state), [self._samples], self._outlier_boundary)
        # Dead latents are reported even if the AuxK loss is disabled.
        is_dead = get_rows_since_active(model.engine, state) >= (
            self._options.dead_after or DictionaryParameters.dead_after
        )
        entries.steps, entries.rows = [cursor.steps], [cursor.rows]
        entries.cost, entries.dead_fraction = [cursor.unlogged_cost / cursor.unlogged_rows], [float(is_dead.mean())]
        entries.explained_variance, entries.l0 = [result.explained_variance], [result.l0]
        state.cursor = replace(cursor, unlogged_rows=0, unlogged_cost=0.0)
