"""The batch sources of `Network.fit`: shuffled epochs over arrays, and an iterable of batches."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from operator import length_hint
from typing import Any, Protocol

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.training.config import BatchPenalty
from deltaprop.training.descent import COST, WEIGHT, Chunk
from deltaprop.training.engine import compute_batch_starts
from deltaprop.training.history import History
from deltaprop.training.samples import Samples
from deltaprop.training.schedules import Schedule
from deltaprop.training.state import TrainableModel, TrainState
from deltaprop.training.stopping import EarlyStopping, count_guaranteed_epochs
from deltaprop.training.trainer import BatchSource

_MAX_CHUNK_VALUES = 1 << 22
_TABLE_PARAMETERS_PER_CALL = 1 << 22  # Each chunk copies and scans whole tables, so larger ones get longer chunks.


class Shuffler(Protocol):
    """Replaces the network's own shuffle. It may omit rows, but yields none twice in an epoch."""

    def __len__(self) -> int:
        """Return the number of rows in an epoch."""

    def draw_orders(self, epoch_count: int) -> Array:
        """Return the row indices of the next epochs, (epoch_count, rows)."""


@dataclass
class EpochSource(BatchSource):
    """The part of a source that counts `epochs` passes, with a learning-rate `schedule` over them."""

    epochs: int
    schedule: Schedule | None

    accepts_partial_chunks = True
    _finished_epochs = 0

    def _compute_factors(self, state: TrainState, epochs: Array, rows: Array) -> Array:
        """Return `Chunk.factors` for steps that are `epochs` and `rows` past the schedule's position in `state`."""
        factors = np.ones((len(epochs), 2))
        if self.schedule:
            resumes = state.schedule == type(self.schedule).__name__
            factors[:, 0] = self.schedule.factors(
                resumes * state.scheduled_epochs + epochs, resumes * state.scheduled_rows + rows
            )
        factors[:, 0] /= state.early_stopping.learning_rate_divisor
        return factors

    def _finish_epochs(self, state: TrainState, epoch_count: int, row_count: int) -> None:
        """The schedule's position restarts when its type changes."""
        schedule_name = type(self.schedule).__name__ if self.schedule else ""
        if schedule_name != state.schedule:
            state.schedule, state.scheduled_epochs, state.scheduled_rows = schedule_name, 0, 0
        state.scheduled_epochs += epoch_count
        state.scheduled_rows += row_count
        self._finished_epochs += epoch_count


@dataclass
class ArraySource(EpochSource):
    """Shuffled epochs over `samples`. A chunk is one epoch, or as many as one call to the back end should take.

    Attributes:
        penalty: scikit-learn's weight decay, if the fit uses it.
        stopping: A chunk ends before this could stop the fit.
        commits_each_epoch: Whether a callback needs the weights after every epoch.
    """

    samples: Samples
    batch_size: int | None
    shuffle: bool | Shuffler
    penalty: BatchPenalty | None
    stopping: EarlyStopping | None
    commits_each_epoch: bool

    def __post_init__(self) -> None:
        self._shuffler = None if isinstance(self.shuffle, int | np.bool_ | None) else self.shuffle
        self._row_count = len(self._shuffler or self.samples)
        self._starts = compute_batch_starts(self._row_count, min(self.batch_size or self._row_count, self._row_count))
        self._batch_count = len(self._starts) - 1
        self._random_state: dict[str, Any] | None = None

    def iter_chunks(self, model: TrainableModel) -> Iterator[Chunk]:
        batch_size, row_count, batch_count = int(self._starts[1]), self._row_count, self._batch_count
        # Rounded up to a power of two, so that calls with varying row counts reuse their programs.
        max_rows = min(self.batch_size or batch_size, 1 << (batch_size - 1).bit_length())
        net = model.engine.net
        call_count = 1 + (net.n_parameters - net.n_dense_parameters) // _TABLE_PARAMETERS_PER_CALL
        max_steps = call_count * model.engine.get_steps_per_call(batch_size)
        max_epochs = 1 if self.commits_each_epoch else max_steps // batch_count or 1
        mean_weight = self._resolve_mean_weight()
        while remaining_epochs := self.epochs - self._finished_epochs:
            state, epoch_count = model.train_state, min(max_epochs, remaining_epochs)
            if self.stopping:
                epoch_count = int(min(epoch_count, count_guaranteed_epochs(self.stopping, state.early_stopping)))
            starts = self._starts
            if epoch_count > 1:
                starts = np.append(starts[:-1] + row_count * np.arange(epoch_count)[:, None], epoch_count * row_count)
            epochs = rows = starts[1:]  # Without a schedule, only their length is used.
            if self.schedule:
                epochs, batches = np.divmod(np.arange(epoch_count * batch_count), batch_count)
                epochs, rows = epochs + (batches + 0.5) / batch_count, epochs * row_count
            factors = self._compute_factors(state, epochs, rows)
            yield Chunk(self.samples, self._draw_order(state, epoch_count), starts, factors, max_rows, mean_weight)

    def _resolve_mean_weight(self) -> float:
        if not self.penalty or self.penalty.mean_weight is None:
            return self.samples.total_weight / len(self.samples)
        if not self.penalty.mean_weight:
            raise ValueError("sample_weight is zero for every training row: only validation rows have a weight.")
        return self.penalty.mean_weight / self.samples.weight_scale

    def _draw_order(self, state: TrainState, epoch_count: int) -> Array:
        """Return the row indices of consecutive epochs."""
        if self._shuffler:
            order = np.asarray(self._shuffler.draw_orders(epoch_count), np.int64)
            if order.shape != (epoch_count, self._row_count) or order.view(np.uint64).max() >= len(self.samples):
                raise ValueError(
                    f"shuffle must give {self._row_count} row indices below {len(self.samples)} for each epoch."
                )
            return order.ravel()
        order = np.tile(np.arange(self._row_count), (epoch_count, 1))
        if self.shuffle and self._batch_count > 1:
            self._rng.bit_generator.state = state.random_state
            self._rng.permuted(order, axis=1, out=order)
            self._random_state = dict(self._rng.bit_generator.state)
        return order.ravel()

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.Generator(np.random.PCG64(0))

    def advance_cursor(self, state: TrainState, chunk: Chunk, report: Array) -> History:
        epoch_count = report.shape[1] // self._batch_count
        state.random_state = self._random_state or state.random_state
        self._finish_epochs(state, epoch_count, epoch_count * self._row_count)
        by_epoch = report[:, : epoch_count * self._batch_count].reshape(3, epoch_count, self._batch_count)
        with np.errstate(all="ignore"):
            costs, weights, objectives = by_epoch.sum(axis=2)
            objective = (objectives / self._row_count).tolist() if self.penalty else []
            return History((costs / weights).tolist(), objective=objective)

    def describe_step(self, step_index: int) -> str:
        return f"epoch {self._finished_epochs + step_index // self._batch_count + 1}"

    def get_progress(self, step_count: int) -> float:
        return (self._finished_epochs + step_count / self._batch_count) / self.epochs


@dataclass
class IterableSource(EpochSource):
    """One step for each item of `batches`, and one epoch for each pass over it. An iterator gives a single pass.

    Attributes:
        validate_batch: Takes an item, and a prefix for error messages.
    """

    batches: Iterable[Any]
    validate_batch: Callable[[Any, str], Samples]

    def __post_init__(self) -> None:
        self.epochs = min(self.epochs, 1) if isinstance(self.batches, Iterator) else self.epochs
        self._batch_count = length_hint(self.batches)  # 0 if unknown.
        self._mean_weight, self._total_rows = 0.0, 0  # Over all batches so far.
        self._start_epoch()

    def _start_epoch(self) -> None:
        self._epoch_steps = self._epoch_rows = 0
        self._epoch_cost = self._epoch_weight = 0.0
        self._ends_epoch = False

    def iter_chunks(self, model: TrainableModel) -> Iterator[Chunk]:
        while self._finished_epochs < self.epochs:
            pending: list[Samples] = []
            pending_values = 0
            try:
                for index, item in enumerate(self.batches):
                    if _has_zero_weight(item):
                        continue
                    batch = self.validate_batch(item, f"batch {index}: ").copy()  # The iterable may reuse its memory.
                    if pending_values >= _MAX_CHUNK_VALUES or (pending and not batch.has_format_of(pending[0])):
                        yield self._create_chunk(model, pending)
                        pending, pending_values = [], 0
                    pending.append(batch)
                    pending_values += len(batch) * model.engine.net.input_size
            except (Exception, KeyboardInterrupt):
                if pending and isinstance(self.batches, Iterator):  # Its earlier batches cannot be read again.
                    yield self._create_chunk(model, pending)
                raise
            if not pending:
                raise ValueError(f"x gave no batches in {self.describe_step(0)}, or only ones of zero weight.")
            self._ends_epoch = True
            yield self._create_chunk(model, pending)

    def _create_chunk(self, model: TrainableModel, batches: list[Samples]) -> Chunk:
        samples, row_counts = Samples.concatenate(batches), list(map(len, batches))
        self._total_rows += len(samples)
        self._mean_weight += (samples.weight_scale - self._mean_weight) * len(samples) / self._total_rows
        steps = self._epoch_steps + 0.5 + np.arange(len(batches))
        # While the length of an epoch is unknown, a schedule has the value of its middle.
        epochs = steps / self._batch_count if self._batch_count else np.full(len(steps), 0.5)
        return Chunk(
            samples,
            np.arange(len(samples)),
            np.cumsum([0, *row_counts]),
            self._compute_factors(model.train_state, epochs, np.zeros(len(steps))),
            1 << (max(row_counts) - 1).bit_length(),
            self._mean_weight / samples.weight_scale,
        )

    def advance_cursor(self, state: TrainState, chunk: Chunk, report: Array) -> History:
        self._epoch_cost += float(report[COST].sum()) * chunk.samples.weight_scale
        self._epoch_weight += float(report[WEIGHT].sum()) * chunk.samples.weight_scale
        self._epoch_steps += report.shape[1]
        self._epoch_rows += len(chunk.order)
        if not self._ends_epoch or report.shape[1] < len(chunk.factors):
            return History()
        entries = History([self._epoch_cost / self._epoch_weight])
        self._finish_epochs(state, 1, self._epoch_rows)
        self._batch_count = self._epoch_steps
        self._start_epoch()
        return entries

    def describe_step(self, step_index: int) -> str:
        return f"epoch {self._finished_epochs + 1}"

    def get_progress(self, step_count: int) -> float:
        fraction = min((self._epoch_steps + step_count) / self._batch_count, 1) if self._batch_count else 0
        return (self._finished_epochs + fraction) / self.epochs


def _has_zero_weight(batch: Any) -> bool:
    """Return whether `batch` is (x, y, sample_weight) with only zero weights, so that it has no gradient."""
    weights = batch[2] if isinstance(batch, tuple | list) and len(batch) == 3 else None
    return weights is not None and np.ndim(weights) == 1 and all(weight == 0 for weight in weights)
