"""The batch source of an autoencoder: shuffled passes over activations, with a step-based learning-rate schedule."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.autoencoder.parameters import DictionaryParameters
from deltaprop.estimators.autoencoder.validation import create_samples, validate_magnitude
from deltaprop.files.activations import Activations
from deltaprop.formulas.optimizers import Adam
from deltaprop.formulas.sparsity import KL
from deltaprop.layers.updates import ParameterGroup
from deltaprop.training.config import TrainingConfig
from deltaprop.training.descent import COST, Chunk
from deltaprop.training.distributed import ProcessGroup
from deltaprop.training.engine import Engine, compute_batch_starts
from deltaprop.training.history import History
from deltaprop.training.samples import Samples
from deltaprop.training.state import DataCursor, TrainableModel, TrainState
from deltaprop.training.trainer import BatchSource

# Learning rates are relative to a parameter's typical size: 1 / √width for a weight, and 1 for a bias or a threshold.
_WEIGHT_RATE, _BIAS_OVER_WEIGHT_RATE = 0.1, 0.25
_BETA2 = 0.98  # The second moment of a rarely active latent must decay quickly after one large gradient.
_CONSTANT_RATE_STEPS = 300
_LINEAR_DECAY_FRACTION = 0.5


def create_adam_config(options: DictionaryParameters, width: int, group: ProcessGroup) -> TrainingConfig:
    root, names = math.sqrt(width), ("biases.0", "biases.1", "thresholds")
    return TrainingConfig(
        Adam(_WEIGHT_RATE / root if options.learning_rate is None else options.learning_rate, beta2=_BETA2),
        options.weight_decay,
        parameter_groups=tuple(ParameterGroup(name, root * _BIAS_OVER_WEIGHT_RATE) for name in names),
        schedules_regularization=True,
        group=group,
    )


def get_rows_since_active(engine: Engine, state: TrainState) -> Array:
    """Return, for each latent, the rows since it was last active. Under KL no latent is ever dead."""
    if not (parameter := engine.net.parameters_by_name.get("rows_since_active")):
        return np.full(1, -np.inf)
    return parameter.view({parameter.name: state.device.to_host(state.parameters[parameter.name])})


class ActivationSource(BatchSource):
    """Up to `max_passes` passes over `data`, or as many rows as `options.max_rows` allows.

    A chunk ends wherever a history entry is due, which changes no result.

    Attributes:
        pass_count: The passes that this fit has started.
    """

    def __init__(self, options: DictionaryParameters, data: Activations, batch_size: int, max_passes: float) -> None:
        self._options, self._data, self._batch_size, self._max_passes = options, data, batch_size, max_passes
        self._cursor, self.pass_count = DataCursor(), 0

    def position_cursor(self, cursor: DataCursor, may_resume: bool) -> DataCursor:
        """Return the cursor to start from. An unfinished fit resumes if its data and batch size are the same."""
        data, batches = self._data, f"{self._data.n_rows} rows in batches of {self._batch_size}"
        resumes = may_resume and data.repeatable and cursor.batches == batches
        resumes_pass = resumes and cursor.row_in_pass % self._batch_size == 0 and cursor.row_in_pass != data.n_rows
        if cursor.row_in_pass and not resumes_pass:
            cursor = replace(cursor, passes=cursor.passes + 1, row_in_pass=0)
        if self._count_remaining_rows(cursor) <= 0:
            raise ValueError(f"The model has been trained on {cursor.rows:,} rows. To continue, raise max_rows.")
        first_pass = cursor.passes_before_fit if resumes and cursor.passes_before_fit is not None else cursor.passes
        return replace(cursor, passes_before_fit=first_pass, batches=batches)

    def _count_remaining_rows(self, cursor: DataCursor) -> float:
        return (self._options.max_rows or math.inf) - cursor.rows

    def iter_chunks(self, model: TrainableModel) -> Iterator[Chunk]:
        while (start := model.train_state.cursor).passes - (start.passes_before_fit or 0) < self._max_passes:
            self.pass_count += 1
            for chunk in self._iter_pass(model):
                yield chunk
                if self._count_remaining_rows(model.train_state.cursor) <= 0:
                    return
            cursor = model.train_state.cursor
            if cursor.rows == start.rows and not start.row_in_pass:  # An iterable that yields its batches only once.
                self.pass_count -= 1
                return
            cursor = replace(cursor, passes=cursor.passes + 1, row_in_pass=0)
            model.train_state = model.train_state.replace(cursor=cursor)

    def _iter_pass(self, model: TrainableModel) -> Iterator[Chunk]:
        """Yield the rest of the current pass."""
        start, log_every, batch_size = model.train_state.cursor, self._options.log_every, self._batch_size
        max_rows = start.row_in_pass + self._count_remaining_rows(start)
        max_steps = model.engine.device.get_steps_per_chunk(batch_size)
        for rows, order in self._data.shuffled(start.seed, start.passes, batch_size, start.row_in_pass, max_rows):
            samples, offset = create_samples(self._data, rows, self._options._has_targets), 0
            if self.pass_count == 1 or self._data.n_rows is None:  # Stored rows are the same in every pass.
                validate_magnitude(samples, model)
            while offset < len(order):
                self._cursor = cursor = model.train_state.cursor
                step_count = min(log_every - cursor.steps % log_every, max_steps)
                stop = offset + int(min(step_count * batch_size, self._count_remaining_rows(cursor)))
                yield self._create_chunk(model, samples, order[offset:stop])
                offset = stop

    def _create_chunk(self, model: TrainableModel, samples: Samples, order: Array) -> Chunk:
        engine, dead_after, batch_size = model.engine, self._options.dead_after, min(self._batch_size, len(order))
        starts = compute_batch_starts(len(order), batch_size)
        # The AuxK loss costs time even if no latent is dead, so it runs only when one could be.
        if dead_after and get_rows_since_active(engine, model.train_state).max() + starts[-2] >= dead_after:
            engine = self._get_auxk_engine(model)
        max_batch_rows = min(self._batch_size, 1 << (batch_size - 1).bit_length())
        return Chunk(samples, order, starts, self._compute_factors(starts[:-1]), max_batch_rows, engine=engine)

    def _get_auxk_engine(self, model: TrainableModel) -> Engine:
        """Kept for the whole fit, because a large program stays cached only while its engine is alive."""
        if not hasattr(self, "_auxk_engine"):
            net: Any = model.engine.net
            self._auxk_engine = replace(model.engine, net=replace(net, dead_after=float(self._options.dead_after or 0)))
        return self._auxk_engine

    def _compute_factors(self, row_offsets: Array) -> Array:
        """The rate warms up, stays constant, and then falls as 1 / √steps. It also decays linearly to 0 at the end.

        Without `max_rows` each pass decays on its own, so a fit can end after any pass and another can continue it.
        """
        options, cursor = self._options, self._cursor
        steps = cursor.steps + 1 + np.arange(len(row_offsets))
        finished_rows = (cursor.rows if options.max_rows else cursor.row_in_pass) + row_offsets
        total_rows = options.max_rows or self._data.n_rows or math.inf
        warmup = np.minimum(steps / (options.warmup_steps or 1), 1)
        root_decay = np.minimum(np.sqrt(max(_CONSTANT_RATE_STEPS, options.warmup_steps) / steps), 1)
        linear_decay = np.minimum((1 - finished_rows / total_rows) / _LINEAR_DECAY_FRACTION, 1)
        rate = warmup * root_decay * linear_decay
        # The minimum firing rate falls faster than the learning rate, so that latents can learn rare features.
        has_k = not isinstance(options.sparsity, KL) and options.sparsity.k
        return np.column_stack([rate, options.load_balancing * rate**2 if has_k else warmup])

    def advance_cursor(self, state: TrainState, chunk: Chunk, report: Array) -> History:
        cursor, row_count = state.cursor, len(chunk.order)
        state.cursor = replace(
            cursor,
            steps=cursor.steps + report.shape[1],
            rows=cursor.rows + row_count,
            row_in_pass=cursor.row_in_pass + row_count,
            unlogged_rows=cursor.unlogged_rows + row_count,
            unlogged_cost=cursor.unlogged_cost + float(report[COST].sum()),
        )
        return History()

    def describe_step(self, step_index: int) -> str:
        return f"step {self._cursor.steps + step_index + 1:,}"

    def get_progress(self, step_count: int) -> float:
        cursor, row_count = self._cursor, step_count * self._batch_size
        passes = cursor.passes - (cursor.passes_before_fit or 0)
        passes_done = passes + (cursor.row_in_pass + row_count) / (self._data.n_rows or math.inf)
        return max(passes_done / self._max_passes, (cursor.rows + row_count) / (self._options.max_rows or math.inf))
