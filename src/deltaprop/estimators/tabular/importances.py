"""Permutation importances, in time that is linear in the number of columns.

Permuting a column changes the first dense layer's pre-activations by its own inputs' terms alone. So the full-width
product is computed once, and only the narrow layers after it run for each column.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from deltaprop.backends.ops import Array, Ops
from deltaprop.estimators.tabular.network import Weights
from deltaprop.estimators.tabular.tasks import Task
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.base import Context
from deltaprop.layers.containers import Sequential
from deltaprop.layers.steps import InputSpec
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples

_CELLS_PER_BLOCK = 1 << 19


def compute_permutation_importances(
    engine: Engine,
    weights: Weights,
    x: Array,
    task: Task,
    encoded_targets: Array,
    row_weights: Array,
    inputs_by_column: Sequence[Array],
    should_stop: Callable[[], bool],
) -> Array:
    """Return the rise in the mean error of `task` when each column is permuted, or NaN once `should_stop()` is true.

    The rows of `x` must be in random order, because each takes the column's inputs from the previous row.
    """
    (row_count, input_count), unit_count = x.shape, engine.net.sizes[1]
    embedded, pre_activations = (
        engine.allocate_rows(row_count, input_count),
        engine.allocate_rows(row_count, unit_count),
    )
    engine.run_batches(_store_first_layer, (), Samples(x), weights, {"embedded": embedded, "outputs": pre_activations})
    input_changes = np.ascontiguousarray((np.roll(embedded, 1, axis=0) - embedded).T)
    first_weights = engine.net.dense_layers[0].weights.view(weights).T  # (inputs, units)
    row_weights = row_weights / row_weights.sum()

    def compute_errors(block: Array) -> Array:
        outputs = engine.allocate_rows(len(block), *encoded_targets.shape)
        samples, results = Samples(block.reshape(-1, unit_count)), {"outputs": outputs.reshape(-1, outputs.shape[2])}
        head_engine.run_batches(_store_remaining_layers, (engine.net,), samples, weights, results)
        return np.asarray(np.einsum("ci,i->c", task.compute_errors(outputs, encoded_targets), row_weights))

    net, head_sizes = engine.net, (unit_count, *engine.net.sizes[1:])
    head_engine = replace(engine, net=Architecture.from_sizes(head_sizes, net.activations, net.cost, net.dtype, False))
    importances, intact_error = np.full(len(inputs_by_column), np.nan), compute_errors(pre_activations[None])
    block_size = _CELLS_PER_BLOCK // (row_count * max(unit_count, encoded_targets.shape[1])) or 1
    for start in range(0, len(importances), block_size):
        if should_stop():
            break
        columns = slice(start, start + block_size)
        changes = np.array([input_changes[inputs].T @ first_weights[inputs] for inputs in inputs_by_column[columns]])
        importances[columns] = compute_errors(changes + pre_activations) - intact_error
    return importances


def _store_first_layer(ops: Ops, net: Architecture, feed: InputSpec) -> None:
    context, first = Context(ops), net.dense_layers[0]
    input_layers = Sequential(net.root.layers[: -len(net.dense_layers)])
    embedded, _ = input_layers.forward(context, ops.gather("x", net.input_size))
    ops.store("embedded", embedded)
    first.forward(context, embedded)
    ops.store("outputs", context.intermediates["z", first.index])


def _store_remaining_layers(ops: Ops, head: Architecture, feed: InputSpec, net: Architecture) -> None:
    (activations,) = ops.map(net.activations[0].value, ops.gather("x", head.sizes[0]))
    ops.store("outputs", Sequential(net.dense_layers[1:]).forward(Context(ops), activations)[0])
