"""Run a network's step functions over data, in blocks of rows, and return to Python often enough for Ctrl-C."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from deltaprop.backends import HOST, get_device
from deltaprop.backends.device import Buffer, Device
from deltaprop.backends.ops import Array, NonFiniteDataError, Program, Steps
from deltaprop.layers import steps
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.updates import GRADIENT, compute_mean_gradient
from deltaprop.training.distributed import ProcessGroup
from deltaprop.training.finiteness import validate_results
from deltaprop.training.program_cache import ProgramCache
from deltaprop.training.samples import Samples
from deltaprop.validation import validate_number

_PROGRAM_CACHE = ProgramCache(max_bytes=128 << 20, max_programs=64, working_set_size=6)


type StepFunction = Callable[..., None]
"""A function of `layers.steps`: step(ops, net, input_spec, *options)."""


class Evaluation(NamedTuple):
    """The result of `Network.evaluate`.

    Attributes:
        cost: The mean cost, without weight decay.
        accuracy: The fraction of rows that are classified correctly, or None if the targets are not classes.
    """

    cost: float
    accuracy: float | None


class _GradientTuple(NamedTuple):
    cost: float
    grad_weights: list[Array]
    grad_biases: list[Array]


class Gradient(_GradientTuple):
    """The objective J and its gradient. It unpacks as (cost, grad_weights, grad_biases).

    Attributes:
        cost: J: the mean cost plus weight decay.
        grad_weights: ∂J/∂w for each layer, shaped as its weights.
        grad_biases: ∂J/∂b for each layer. Zeros if the layer has no biases.
        grad_parameters: The gradient of each of `Network.parameters`. Zeros for frozen and non-trainable arrays.
    """

    grad_parameters: dict[str, Array]


@_PROGRAM_CACHE.memoize
def _get_program(device: Device, step: StepFunction, net: Architecture, max_rows: int, *options: Hashable) -> Program:
    return device.compile_program(lambda ops: step(ops, net, *options), net.dtype, max_rows)


def compute_batch_starts(row_count: int, batch_size: int) -> Array:
    """Return the first row of each batch, followed by `row_count`."""
    starts = np.arange(0, row_count + batch_size, batch_size, dtype=np.int64)
    starts[-1] = row_count
    return starts


@lru_cache(maxsize=256)
def _get_single_step(row_count: int) -> Steps:
    return Steps(compute_batch_starts(row_count, row_count))


@dataclass(frozen=True)
class Engine:
    """An architecture with its input scaling, on a device. `parameters` may be host arrays or that device's buffers."""

    net: Architecture
    scaling: dict[str, Array]
    device_name: str
    n_jobs: int | None

    @cached_property
    def device(self) -> Device:
        """Opened on first use."""
        return get_device(self.device_name)

    @cached_property
    def block_rows(self) -> int:
        """The number of rows that are processed at once."""
        return self.device.get_block_rows(sum(self.net.sizes) * self.net.dtype.itemsize)

    def get_steps_per_call(self, rows_per_step: int) -> int:
        return self.device.get_steps_per_call(rows_per_step, self.net.n_dense_parameters, self.net.dtype)

    def allocate_rows(self, row_count: int, *shape: int) -> Array:
        return np.empty((row_count, *shape), self.net.dtype)

    def allocate_packed(self, device: Device, *names: str) -> dict[str, Buffer]:
        """Return, for each name, a zeroed buffer on `device` that spans all parameters."""
        return {name: device.allocate_zeros(self.net.packed_size, self.net.dtype) for name in names}

    def run_steps(
        self,
        step: StepFunction,
        options: tuple[Hashable, ...],
        max_rows: int,
        samples: Samples,
        arrays: Mapping[str, Buffer],
        run: Steps,
    ) -> None:
        """Run `step` for each batch of `run`, in one call to the back end. `arrays` may override the samples' own."""
        device = self.device
        program = _get_program(device, step, self.net, max_rows, samples.get_input_spec(max_rows), *options)
        # Only training and validation read the same rows again, and they have an order or targets.
        inputs = samples.get_device_inputs(device, cache=run.order is not None or samples.y is not None)
        try:
            program.run({**inputs, **self.scaling, **self.net.loss.arrays, **arrays}, run, self.n_jobs)
        except NonFiniteDataError:
            samples.validate_finite(self.net, self.scaling)
            raise
        finally:
            _PROGRAM_CACHE.record_use(program, self)

    def run_batches(
        self,
        step: StepFunction,
        options: tuple[Hashable, ...],
        samples: Samples,
        arrays: Mapping[str, Buffer],
        outputs: Mapping[str, Array],
        *,
        order: Array | None = None,
        rng_offset: int = 0,
        coefficients: Array | None = None,
        passes_per_row: int = 1,
    ) -> None:
        """Run `step` over all samples, or over those in `order`. Each of `outputs` has one entry for each of them.

        `rng_offset` and one row of `coefficients` are for training steps, which always have an `order`.
        """
        row_count = len(samples if order is None else order)
        # Rounded up to a power of two, so that calls with varying row counts reuse their programs.
        block_rows = min(self.block_rows // passes_per_row or 1, 1 << (row_count - 1).bit_length())
        if row_count <= block_rows and order is None:  # On a few rows, the loop below would take longer than the step.
            self.run_steps(step, options, block_rows, samples, {**arrays, **outputs}, _get_single_step(row_count))
            return
        rows_per_call = block_rows * self.get_steps_per_call(block_rows * passes_per_row)
        for start in range(0, row_count, rows_per_call):
            rows = slice(start, start + rows_per_call)
            call_outputs = {name: output[rows] for name, output in outputs.items()}
            inputs = samples.get_arrays(rows) if order is None and row_count > rows_per_call else {}
            starts = compute_batch_starts(min(rows_per_call, row_count - start), block_rows)
            table = None if coefficients is None else np.tile(coefficients, (len(starts) - 1, 1))
            run = Steps(starts, None if order is None else order[rows], table, rng_offset + start)
            self.run_steps(step, options, block_rows, samples, {**arrays, **inputs, **call_outputs}, run)

    def predict(self, parameters: Mapping[str, Buffer], samples: Samples, layer: int = -1) -> Array:
        outputs = self.allocate_rows(len(samples), self.net.sizes[1:][layer])
        self.run_batches(steps.predict, (layer,), samples, parameters, {"outputs": outputs})
        return validate_results(self.net, parameters, outputs, "output", self.device)

    def compute_jacobian(self, parameters: Mapping[str, Buffer], samples: Samples) -> Array:
        """Return (rows, outputs, inputs), in forward mode if there are no more inputs than outputs."""
        input_size, output_size = self.net.sizes[0], self.net.sizes[-1]
        is_forward = input_size <= output_size and self.net.supports_forward_mode
        shape = (input_size, output_size) if is_forward else (output_size, input_size)
        step = steps.compute_forward_jacobian if is_forward else steps.compute_reverse_jacobian
        jacobian = self.allocate_rows(len(samples), *shape)
        self.run_batches(step, (), samples, parameters, {"outputs": jacobian}, passes_per_row=shape[0])
        return jacobian.transpose(0, 2, 1) if is_forward else jacobian

    def compute_input_gradient(self, parameters: Mapping[str, Buffer], samples: Samples) -> Array:
        costs, gradient = self.allocate_rows(len(samples), 1), self.allocate_rows(len(samples), self.net.sizes[0])
        self.run_batches(steps.compute_input_gradient, (), samples, parameters, {"costs": costs, "outputs": gradient})
        return gradient

    def compute_costs(self, parameters: Mapping[str, Buffer], samples: Samples) -> Array:
        """Return each row's cost times its weight."""
        costs = self.allocate_rows(len(samples), 1)
        self.run_batches(steps.compute_costs, (), samples, parameters, {"costs": costs})
        return costs[:, 0]

    def evaluate(self, parameters: Mapping[str, Buffer], samples: Samples) -> tuple[Evaluation, Array, Array]:
        """Return the evaluation, and each row's outputs and weighted cost, which may be non-finite."""
        costs, outputs = self.allocate_rows(len(samples), 1), self.allocate_rows(len(samples), self.net.sizes[-1])
        self.run_batches(steps.evaluate, (), samples, parameters, {"costs": costs, "outputs": outputs})
        classes, accuracy = samples.find_class_indices(self.net), None
        if classes is not None:
            correct = (outputs.argmax(axis=1) if outputs.shape[1] > 1 else outputs[:, 0] > 0.5) == classes
            accuracy = samples.compute_mean(correct if samples.weights is None else correct * samples.weights[:, 0])
        return Evaluation(samples.compute_mean(costs), accuracy), outputs, costs

    def compute_batch_statistics(
        self, parameters: Mapping[str, Buffer], samples: Samples, batch: Array, group: ProcessGroup
    ) -> dict[str, Array]:
        """Return what a layer must know of all rows in `batch` before a part of them can sum its gradient."""
        return {}

    def update_running_statistics(
        self, arrays: Mapping[str, Buffer], samples: Samples, step_config: steps.StepConfig
    ) -> None:
        """Update the layers' state in `arrays`, which also holds the results of `sum_batch_gradients`."""
        if steps.list_batch_sums(self.net):
            options = (step_config._replace(is_partial_batch=True, scheduled=False),)
            self.run_steps(steps.update_running_statistics, options, 1, samples, arrays, _get_single_step(1))

    def sum_gradients(
        self,
        parameters: Mapping[str, Buffer],
        samples: Samples,
        step_config: steps.StepConfig = steps.StepConfig(),  # noqa: B008
        order: Array | None = None,
        rng_offset: int = 0,
        coefficients: Array | None = None,
        device: Device = HOST,
    ) -> tuple[Array, dict[str, Buffer]]:
        """Return each row's cost, and the sum of the rows' gradients in the memory of `device`."""
        costs = self.allocate_rows(len(samples if order is None else order), 1)
        sums = self.allocate_packed(device, GRADIENT)
        self.run_batches(
            steps.sum_gradients, (step_config,), samples, {**parameters, **sums}, {"costs": costs},
            order=order, rng_offset=rng_offset, coefficients=coefficients,
        )  # fmt: skip
        return costs, sums

    def compute_intermediates(
        self, parameters: Mapping[str, Buffer], samples: Samples
    ) -> tuple[Array, list[list[Array]], dict[str, Array]]:
        """Return each row's cost, the lists of z, a and δ, and the sum of the rows' gradients."""
        sizes, costs = self.net.sizes[1:], self.allocate_rows(len(samples), 1)
        by_name = {name: [self.allocate_rows(len(samples), size) for size in sizes] for name in steps.INTERMEDIATES}
        outputs = {f"{name}.{l}": array for name, arrays in by_name.items() for l, array in enumerate(arrays)}
        sums = self.allocate_packed(HOST, GRADIENT)
        self.run_batches(steps.store_intermediates, (), samples, {**parameters, **sums}, {**outputs, "costs": costs})
        return costs, list(by_name.values()), sums

    def compute_mean_gradients(
        self, parameters: Mapping[str, Array], samples: Samples, sums: Mapping[str, Array], weight_decay: float
    ) -> list[Array]:
        """Return ∂J/∂w for each of `net.parameters`."""
        with np.errstate(all="ignore"):
            return [
                compute_mean_gradient(
                    p.view(sums, GRADIENT), p.view(parameters), 1 / samples.total_weight, weight_decay * p.spec.decay
                )
                if weight_decay and p.spec.decay
                else p.view(sums, GRADIENT) * (1 / samples.total_weight)
                for p in self.net.parameters
            ]

    def compute_gradient(
        self,
        parameters: Mapping[str, Array],
        samples: Samples,
        weight_decay: float,
        summed: tuple[Array, Mapping[str, Array]] | None = None,
    ) -> Gradient:
        """Return J and its gradient. `summed` is the result of `sum_gradients`, if the caller has it."""
        decay = validate_number("weight_decay", weight_decay)
        costs, sums = summed or self.sum_gradients(parameters, samples)
        net, gradients = self.net, self.compute_mean_gradients(parameters, samples, sums, decay)
        means = dict(zip(net.parameters_by_name, gradients, strict=True))
        gradient = Gradient(
            samples.compute_mean(costs) + self.compute_penalty(parameters, decay),
            [means[layer.weights.name] for layer in net.dense_layers],
            [means[l.biases.name] if l.bias else np.zeros(l.units, net.dtype) for l in net.dense_layers],
        )
        gradient.grad_parameters = means
        return gradient

    def compute_cost(self, parameters: Mapping[str, Buffer], samples: Samples, weight_decay: float) -> float:
        """Return J."""
        penalty = self.compute_penalty(parameters, validate_number("weight_decay", weight_decay))
        return samples.compute_mean(self.compute_costs(parameters, samples)) + penalty

    def compute_penalty(self, parameters: Mapping[str, Buffer], weight_decay: float) -> float:
        """Return (λ / 2) Σ w²."""
        buffers = (parameters[parameter.name] for parameter in self.net.decayed_parameters)
        return weight_decay and weight_decay / 2 * sum(map(self.device.compute_squared_norm, buffers))


def compute_squared_norm(array: Array) -> float:
    return HOST.compute_squared_norm(array.ravel())
