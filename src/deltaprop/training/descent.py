"""Run mini-batch optimizer steps, for any batch size and any number of ranks."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from deltaprop.backends.device import Buffer, Device
from deltaprop.backends.ops import CACHE_LINE_BYTES, Array, Steps, allocate_aligned_zeros
from deltaprop.formulas.optimizers import Optimizer
from deltaprop.layers import steps, updates
from deltaprop.layers.base import BATCH_ROW_COUNT
from deltaprop.training.config import BatchPenalty, TrainingConfig
from deltaprop.training.distributed import ProcessGroup
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainState

_MAX_FUSED_ROWS = 1024
_TABLE_PARAMETERS_PER_FUSED_ROW = 1024  # An accumulated step scans whole tables, so larger ones fuse larger batches.

COST, WEIGHT, OBJECTIVE = range(3)
"""The rows of a step report, which has a column for each step.

They are the sum of the batch's weighted costs, the sum of its weights, and scikit-learn's loss times its row count.
"""


class Chunk(NamedTuple):
    """Consecutive batches, which are committed or rolled back together.

    Attributes:
        samples: The data.
        order: Indices into `samples`. Batch i is order[starts[i]:starts[i + 1]].
        starts: Offsets into `order`, (steps + 1,).
        factors: (steps, 2): each step's factors on the learning rate and on the regularization.
        max_batch_rows: An upper bound on the batch size. Each distinct value needs a program of its own.
        mean_weight: The mean of `samples.weights` over all training rows. A batch's summed gradient is divided by
            this times its row count. That is unbiased, whereas its own weight sum would cancel a rare large weight.
        engine: Replaces the model's for these steps.
    """

    samples: Samples
    order: Array
    starts: Array
    factors: Array
    max_batch_rows: int
    mean_weight: float = 1.0
    engine: Engine | None = None

    def slice_steps(self, start: int, stop: int) -> "Chunk":
        if not start and stop >= len(self.factors):
            return self
        starts = self.starts[start : stop + 1]
        order = self.order[starts[0] : starts[-1]]
        return self._replace(order=order, starts=starts - starts[0], factors=self.factors[start:stop])


class StepRunner:
    """Runs the steps that `config` defines."""

    def __init__(self, config: TrainingConfig) -> None:
        assert isinstance(config.optimizer, Optimizer)
        self._config, self._optimizer, self.learning_rate = config, config.optimizer, config.optimizer.learning_rate
        # The learning rate is a coefficient of each step, so all rates share one program.
        optimizer = replace(config.optimizer, learning_rate=0.0)
        self._update_config = updates.UpdateConfig(optimizer, config.clip_norm, config.parameter_groups)
        self._penalty = config.weight_decay if isinstance(config.weight_decay, BatchPenalty) else None
        max_cost_term = self._penalty.max_cost_term if self._penalty else np.inf
        self._step_config = steps.StepConfig(
            config.dropout, max_cost_term, config.schedules_regularization, is_training=True
        )
        self._reports_weight_norm = bool(self._penalty and self._penalty.alpha)

    def prepare_state(self, engine: Engine, state: TrainState, copy: bool) -> TrainState:
        """Return the state to train in place. The moments are reset unless they belong to this type of optimizer."""
        optimizer, names = type(self._optimizer).__name__, updates.list_moment_names(self._optimizer.n_moments)
        if (optimizer, names) == (state.optimizer, list(state.moments)):
            return state.copy() if copy else state.replace()
        parameters = state.copy_buffers(state.parameters) if copy else state.parameters
        moments = engine.allocate_packed(state.device, *names)
        return state.replace(parameters=parameters, optimizer=optimizer, moments=moments, steps=0)

    def run_steps(self, engine: Engine, state: TrainState, chunk: Chunk) -> Array:
        """Train `state` in place on `chunk`, and return the step report."""
        samples, order, starts = chunk[:3]
        row_counts, weights = starts[1:] - starts[:-1], samples.weights
        report = np.zeros((3, len(row_counts)))
        alpha = self._penalty.alpha / samples.weight_scale if self._penalty else 0.0
        with np.errstate(all="ignore"):
            report[WEIGHT] = row_counts if weights is None else np.add.reduceat(weights[order, 0], starts[:-1])
            coefficients = self._compute_coefficients(state.steps, row_counts, chunk, alpha)
            run = Steps(starts, order, coefficients, state.dropout_counter)
            table_rows = (engine.net.n_parameters - engine.net.n_dense_parameters) // _TABLE_PARAMETERS_PER_FUSED_ROW
            max_fused_rows = max(_MAX_FUSED_ROWS, engine.block_rows, table_rows)
            fits_block = self._step_config.scheduled or chunk.max_batch_rows <= max_fused_rows
            run_batches = self._run_fused if fits_block and self._config.group.size == 1 else self._run_accumulated
            state.steps, state.dropout_counter = state.steps + len(row_counts), state.dropout_counter + len(order)
            report[COST], squared_norms = run_batches(engine, state, chunk, run)
            if self._penalty:
                total = self._penalty.cost_scale * report[COST] + alpha / 2 * squared_norms
                report[OBJECTIVE] = total * coefficients[:, updates.INVERSE_BATCH_WEIGHT] * row_counts
        return report

    def _compute_coefficients(self, finished_steps: int, row_counts: Array, chunk: Chunk, alpha: float) -> Array:
        config, table = self._config, np.zeros((len(row_counts), len(updates.COEFFICIENTS)))
        rate_factors, table[:, updates.REGULARIZATION_SCALE] = chunk.factors.T
        step_numbers = np.arange(finished_steps + 1, finished_steps + 1 + len(row_counts))
        table[:, updates.STEP_SIZE] = rate_factors * self._optimizer.compute_step_sizes(step_numbers)
        inverse_weights = np.divide(1 / chunk.mean_weight, row_counts, out=table[:, updates.INVERSE_BATCH_WEIGHT])
        table[:, updates.WEIGHT_DECAY] = alpha * inverse_weights if self._penalty else config.weight_decay
        if config.decoupled_weight_decay:
            table[:, updates.DECOUPLED_DECAY] = rate_factors * self.learning_rate * config.decoupled_weight_decay
        return table

    def _run_fused(self, engine: Engine, state: TrainState, chunk: Chunk, run: Steps) -> tuple[Array, Array | float]:
        """Run all steps in one call. Return each step's sum of costs, and its Σw² if that is reported."""
        costs, squares = engine.allocate_rows(2, run.starts[-1], 1)
        arrays = {**state.parameters, **state.moments, "costs": costs, "squares": squares}
        options = self._step_config, self._update_config, self._reports_weight_norm
        engine.run_steps(steps.train_step, options, chunk.max_batch_rows, chunk.samples, arrays, run)
        starts = run.starts[:-1]
        totals = np.add.reduceat(costs[:, 0], starts, dtype=float)
        return totals, squares[starts, 0].astype(float) if self._reports_weight_norm else 0.0

    def _run_accumulated(
        self, engine: Engine, state: TrainState, chunk: Chunk, run: Steps
    ) -> tuple[Array, Array | float]:
        """As `_run_fused`, with each gradient accumulated over blocks of rows and over the ranks."""
        _, _, coefficients, rng_offset = run
        assert coefficients is not None
        totals, squared_norms = np.zeros((2, len(chunk.factors)))
        for step, (start, stop) in enumerate(pairwise(chunk.starts.tolist())):
            totals[step], sums = sum_batch_gradients(
                self._config.group, engine, state.parameters, state.device, chunk.samples,
                chunk.order[start:stop], self._step_config, rng_offset + start, coefficients[step],
            )  # fmt: skip
            squared_norms[step] = engine.compute_penalty(state.parameters, 2.0 * self._reports_weight_norm)
            update, options = Steps(np.arange(2), None, coefficients[step:]), (self._update_config,)
            engine.run_steps(steps.apply_summed_gradients, options, 1, chunk.samples, state.buffers | sums, update)
            engine.update_running_statistics(state.parameters | sums, chunk.samples, self._step_config)
        return totals, squared_norms


def sum_batch_gradients(
    group: ProcessGroup,
    engine: Engine,
    parameters: Mapping[str, Buffer],
    device: Device,
    samples: Samples,
    batch: Array,
    step_config: steps.StepConfig = steps.StepConfig(),  # noqa: B008
    rng_offset: int = 0,
    coefficients: Array | None = None,
) -> tuple[float, dict[str, Buffer]]:
    """Return the cost summed over the rows in `batch` on all ranks, and what `apply_summed_gradients` reads.

    The gradient is summed in the memory of `device`.
    """
    shard, statistics = group.get_shard(len(batch)), engine.compute_batch_statistics(parameters, samples, batch, group)
    step_config, order, rng_offset = step_config._replace(is_partial_batch=True), batch[shard], rng_offset + shard.start
    if calls := steps.list_batch_sums(engine.net) if step_config.is_training else []:
        statistics |= _allocate_batch_sums(engine, device, len(batch))
        outputs = {"costs": engine.allocate_rows(len(order), 1)}
        for index, call in enumerate(calls):  # Each sum depends on those before it, so each takes one pass.
            engine.run_batches(
                steps.accumulate_batch_sum, (step_config, index), samples, {**parameters, **statistics}, outputs,
                order=order, rng_offset=rng_offset, coefficients=coefficients,
            )  # fmt: skip
            group.all_reduce_sum(device, statistics[call.array])
    costs, sums = engine.sum_gradients(
        {**parameters, **statistics}, samples, step_config, order, rng_offset, coefficients, device
    )
    return group.all_reduce_sum(device, sums[updates.GRADIENT], float(costs.sum(dtype=float))), sums | statistics


def _allocate_batch_sums(engine: Engine, device: Device, row_count: int) -> dict[str, Buffer]:
    """Return a zeroed buffer for each call of `Context.sum_batch`, and one that holds `row_count`."""
    dtype, calls = engine.net.dtype, steps.list_batch_sums(engine.net)
    count = allocate_aligned_zeros(CACHE_LINE_BYTES, dtype)
    count[0] = row_count
    sums = {call.array: device.allocate_zeros(call.get_region(len(call.matrices)).offset, dtype) for call in calls}
    return sums | {BATCH_ROW_COUNT: device.to_device(count)}
