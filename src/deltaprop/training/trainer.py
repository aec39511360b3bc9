"""The training loop of every model: fetch a chunk of batches, run it, check it, commit it, and call the callbacks."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple, NoReturn, Self

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.training.config import TrainingConfig
from deltaprop.training.descent import COST, Chunk, StepRunner
from deltaprop.training.engine import Engine
from deltaprop.training.finiteness import validate_parameters
from deltaprop.training.history import History
from deltaprop.training.state import TrainableModel, TrainState
from deltaprop.training.synchronization import check_data_matches, synchronize_state

INITIAL_DIVERGENCE_MESSAGE = (
    "Training diverged before its first step: the cost is not finite. Scale the data, or check the weights."
)


class DivergedStep(NamedTuple):
    position: str
    learning_rate: float

    def format_message(self, rate_name: str = "learning_rate", kept_weights: str = "last finite") -> str:
        return (
            f"Training diverged in {self.position}, with {rate_name}={self.learning_rate:g}. "
            f"Try a smaller learning rate. The network keeps its {kept_weights} weights."
        )


class DivergenceError(ArithmeticError, ValueError):
    """The cost or the weights overflowed. The model keeps its last finite weights."""

    step: DivergedStep | None = None  # None if the initial cost was not finite.


class BatchSource(ABC):
    """Yields the batches of one fit. Its cursor is part of the `TrainState`, so a saved model resumes."""

    accepts_partial_chunks: ClassVar[bool] = False
    """Whether the steps of a chunk before an interrupt or a divergence are kept."""

    @abstractmethod
    def iter_chunks(self, model: TrainableModel) -> Iterator[Chunk]:
        """Yield chunks. Each is committed to `model.train_state` before the next is requested."""

    @abstractmethod
    def advance_cursor(self, state: TrainState, chunk: Chunk, report: Array) -> History:
        """Advance the cursor in `state` past the steps in `report`, and return the history entries that they finish."""

    @abstractmethod
    def describe_step(self, step_index: int) -> str:
        """Return the position of a step of the current chunk for an error message, such as "epoch 3"."""

    @abstractmethod
    def get_progress(self, step_count: int) -> float:
        """Return the fraction of the fit that is done after `step_count` steps of the current chunk."""


class TrainerCallback:
    """Hooks into a `Trainer`. Each hook runs on all callbacks, in their order."""

    def on_train_begin(self, model: TrainableModel) -> None:
        """May replace `model.train_state`."""

    def on_progress(self, fraction: float) -> None:
        """Called after each call to the back end."""

    def before_commit(self, model: TrainableModel, state: TrainState, entries: History) -> None:
        """May add to `entries`, set their `stop_reason`, and change `state`, none of which the model has yet."""

    def after_commit(self, model: TrainableModel, entries: History) -> str | None:
        """Return a reason to stop, if there is one."""
        return None

    def on_train_end(self, model: TrainableModel) -> None:
        """Called however the fit ends."""


class Trainer:
    """One fit, as a context manager. If it fails before its first commit, the model is unchanged.

    Args:
        model: Receives each state after it is checked to be finite.
        config: The objective and the optimizer.
        callbacks: Validation, early stopping, progress and the user's own.
        snapshot: Whether each chunk trains a copy of the state. Without it, buffers are updated in place and a
            failed chunk is not rolled back.
    """

    def __init__(
        self,
        model: TrainableModel,
        config: TrainingConfig,
        callbacks: Sequence[TrainerCallback] = (),
        snapshot: bool = True,
    ) -> None:
        self.model, self.config, self.history = model, config, History()
        self._callbacks, self._snapshot = callbacks, snapshot
        self._rollback_state: TrainState | None = model.train_state

    def __enter__(self) -> Self:
        try:
            if self.config.group.size > 1:
                self.model.train_state = synchronize_state(self.model, self.config)
            for callback in self._callbacks:
                callback.on_train_begin(self.model)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        for callback in self._callbacks:
            callback.on_train_end(self.model)
        if error is None:
            self.model.history.stop_reason = self.history.stop_reason
            self.model.history.converged = self.history.converged
        elif self._rollback_state:
            self.model.train_state = self._rollback_state

    def train(self, source: BatchSource) -> None:
        """Run mini-batch steps until `source` ends or a callback stops the fit."""
        model, runner, checked_samples = self.model, StepRunner(self.config), None
        for chunk in source.iter_chunks(model):
            if (group := self.config.group).size > 1:
                if chunk.samples is not checked_samples:
                    check_data_matches(group, checked_samples := chunk.samples, len(chunk.order))
                chunk = chunk._replace(order=group.broadcast_object(chunk.order))  # noqa: PLW2901 (It may be unseeded.)
            engine = chunk.engine or model.engine
            model.train_state = model.train_state.move_to(engine.device)
            state = runner.prepare_state(engine, model.train_state, copy=self._snapshot)
            report = self._run_chunk(runner, engine, state, source, chunk)
            if not np.isfinite(report[COST]).all() or (self._snapshot and not state.is_finite()):
                self._roll_back(runner, engine, source, chunk, report[COST])
            if not self.commit(state, source.advance_cursor(state, chunk, report)):
                return

    def commit(self, state: TrainState, entries: History) -> bool:
        """Store `state` and `entries` in the model, and run the callbacks. Return whether to continue."""
        for callback in self._callbacks:
            callback.before_commit(self.model, state, entries)
        self._store_state(state, entries)
        for callback in self._callbacks:
            stop_reason = callback.after_commit(self.model, entries)
            self.history.stop_reason = self.history.stop_reason or stop_reason or ""
        return not self.history.stop_reason

    def report_progress(self, fraction: float) -> None:
        for callback in self._callbacks:
            callback.on_progress(fraction)

    def _store_state(self, state: TrainState, entries: History) -> None:
        self._rollback_state = None
        self.model.train_state = state
        self.model.history.extend(entries)
        self.history.extend(entries)

    def _run_chunk(
        self, runner: StepRunner, engine: Engine, state: TrainState, source: BatchSource, chunk: Chunk
    ) -> Array:
        """Return the step report. After a cost that is not finite it stops, and the remaining steps are NaN."""
        step_count, steps_per_call = len(chunk.factors), engine.get_steps_per_call(int(chunk.starts[1]))
        report = np.full((3, step_count), np.nan)
        try:
            for start in range(0, step_count, steps_per_call):
                stop = min(start + steps_per_call, step_count)
                report[:, start:stop] = runner.run_steps(engine, state, chunk.slice_steps(start, stop))
                self.report_progress(source.get_progress(stop))
                if stop < step_count and not np.isfinite(report[COST, start:stop]).all():
                    break
        except KeyboardInterrupt:
            # A short chunk is dropped, so that a second fit continues exactly. A long one is worth keeping.
            if source.accepts_partial_chunks and step_count > steps_per_call and state.is_finite():
                self._store_state(state, source.advance_cursor(state, chunk, report[:, :0]))
            raise
        return report

    def _roll_back(
        self, runner: StepRunner, engine: Engine, source: BatchSource, chunk: Chunk, costs: Array
    ) -> NoReturn:
        """Raise the cause of a non-finite chunk. A divergence first replays the steps up to the last finite state."""
        finite_steps, previous = int(np.argmin(np.append(np.isfinite(costs), False))), self.model.train_state
        position = source.describe_step(min(finite_steps, len(costs) - 1))
        chunk.samples.validate_finite(engine.net, engine.scaling)  # Training may have stopped before a bad row.
        if self._snapshot:
            validate_parameters(engine.net, previous.parameters, previous.device)  # The user may have edited them.
        if finite_steps == previous.steps == 0:
            raise DivergenceError(INITIAL_DIVERGENCE_MESSAGE)
        step_count, decrement = finite_steps - 1 if source.accepts_partial_chunks else 0, 1
        while step_count > 0:
            state = runner.prepare_state(engine, previous, copy=True)
            report = self._run_chunk(runner, engine, state, source, chunk.slice_steps(0, step_count))
            if state.is_finite():
                self._store_state(state, source.advance_cursor(state, chunk, report))
                break
            step_count, decrement = step_count - decrement, 2 * decrement  # Moments can overflow while costs do not.
        step = DivergedStep(position, runner.learning_rate)
        error = DivergenceError(step.format_message())
        error.step = step
        raise error
