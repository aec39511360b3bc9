"""The batch source of a member's network: repeated shuffles of its rows, under a schedule that a deadline shortens."""

import math
import time
from collections.abc import Iterator

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.estimators.tabular.deadline import DeadlineSchedule
from deltaprop.estimators.tabular.executor import ResourceBudget
from deltaprop.estimators.tabular.presets import Preset
from deltaprop.training.descent import Chunk
from deltaprop.training.engine import Engine
from deltaprop.training.history import History
from deltaprop.training.samples import Samples, compute_mean_weight
from deltaprop.training.schedules import Cosine
from deltaprop.training.state import TrainableModel, TrainState
from deltaprop.training.trainer import BatchSource

_RATE_SCHEDULE, _DROPOUT_SCHEDULE = Cosine(1, warmup=0.2, final=0), Cosine(1, final=0)  # Functions of the progress.
_CHUNKS_PER_CALL = 4  # A chunk is shorter than the engine's longest call, so that a deadline is not overshot.


class FoldSource(BatchSource):
    """`preset.steps` full batches of `rows`, or fewer if the time in `budget` runs out."""

    def __init__(
        self,
        engine: Engine,
        preset: Preset,
        samples: Samples,
        rows: Array,
        rng: np.random.Generator,
        budget: ResourceBudget,
    ) -> None:
        self._preset, self._samples, self._rows, self._rng, self._pending_rows = preset, samples, rows, rng, rows[:0]
        max_chunk_steps = engine.get_steps_per_call(preset.batch_size) // _CHUNKS_PER_CALL or 1
        self._chunk_steps = min(math.ceil(preset.steps / preset.validation_count), max_chunk_steps)
        self._chunk_count = round(preset.steps / self._chunk_steps)
        self._hard_deadline = budget.hard_deadline
        self.schedule = DeadlineSchedule(self._chunk_count, budget.soft_deadline, budget.hard_deadline)

    @property
    def schedule_steps(self) -> int:
        """The length of the schedule, which is `preset.steps` unless the deadline shortened it."""
        progress = self.schedule.progress
        return round(self._preset.steps * self.schedule.finished_chunks / self._chunk_count / (progress or 1))

    def iter_chunks(self, model: TrainableModel) -> Iterator[Chunk]:
        samples, batch_size, step_count = self._samples, self._preset.batch_size, self._chunk_steps
        starts, midpoints = batch_size * np.arange(step_count + 1), (np.arange(step_count) + 0.5) / step_count
        mean_weight = 1.0 if samples.weights is None else compute_mean_weight(samples.weights[self._rows])
        while self.schedule.progress < 1 and time.monotonic() < self._hard_deadline:
            times = self.schedule.progress + self.schedule.increment * midpoints
            # Dropout is constant in the first half, and then decays to 0.
            dropout_factors = np.minimum(2 * _DROPOUT_SCHEDULE.factors(times, times), 1)
            factors = np.column_stack([_RATE_SCHEDULE.factors(times, times), dropout_factors])
            yield Chunk(samples, self._draw_rows(int(starts[-1])), starts, factors, batch_size, mean_weight)

    def _draw_rows(self, count: int) -> Array:
        if count > len(self._pending_rows):
            passes = np.tile(self._rows, (math.ceil((count - len(self._pending_rows)) / len(self._rows)), 1))
            self._pending_rows = np.append(self._pending_rows, self._rng.permuted(passes, axis=1, out=passes))
        order, self._pending_rows = self._pending_rows[:count], self._pending_rows[count:]
        return order

    def advance_cursor(self, state: TrainState, chunk: Chunk, report: Array) -> History:
        self.schedule.advance()
        return History()

    def describe_step(self, step_index: int) -> str:
        return f"step {self.schedule.finished_chunks * self._chunk_steps + step_index + 1:,}"

    def get_progress(self, step_count: int) -> float:
        return self.schedule.progress + self.schedule.increment * step_count / self._chunk_steps
