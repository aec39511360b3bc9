"""JAX and Optax, with the epoch in one jitted `lax.scan` and a row-sparse Adam update of the embeddings."""

from functools import partial
from itertools import product
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jax import Array
from jax import numpy as jnp

from benchmarks.suites.layers.cases import (
    NORM_EPSILON,
    NORM_MOMENTUM,
    SINE_FREQUENCY,
    LayeredDataset,
    compute_outputs,
    create_parameters,
)
from benchmarks.trainers.base import BETA1, BETA2, EPSILON, LEARNING_RATE, LibraryTrainer
from benchmarks.trainers.with_jax import ACTIVATIONS, LAYOUTS, compile_function


class JaxFunctions:
    """The operations of one forward pass. It collects the batch statistics, and advances the random key."""

    activations: ClassVar[dict[str, Any]] = ACTIVATIONS | {
        "gelu": partial(jax.nn.gelu, approximate=False),
        "silu": jax.nn.silu,
        "sine": lambda z: jnp.sin(SINE_FREQUENCY * z),
    }

    def __init__(self, layout: str, key: Array) -> None:
        self.layout, self.key, self.statistics = layout, key, []

    def linear(self, x: Array, w: Array, b: Array) -> Array:
        return x @ (w.T if self.layout == "out_in" else w) + b

    def layer_norm(self, x: Array, scale: Array, shift: Array) -> Array:
        return jax.nn.standardize(x, epsilon=NORM_EPSILON) * scale + shift

    def rms_norm(self, x: Array, scale: Array) -> Array:
        return x * jax.lax.rsqrt((x * x).mean(axis=1, keepdims=True) + NORM_EPSILON) * scale

    def batch_norm(self, x: Array, scale: Array, shift: Array) -> Array:
        mean, variance = x.mean(axis=0), x.var(axis=0)
        self.statistics += [mean, variance]
        return (x - mean) * (jax.lax.rsqrt(variance + NORM_EPSILON) * scale) + shift

    def dropout(self, x: Array, probability: float) -> Array:
        self.key, key = jax.random.split(self.key)
        return jnp.where(jax.random.bernoulli(key, probability, x.shape), 0, x / (1 - probability))


class ScanTrainer(LibraryTrainer):
    """The variants are those of the `epoch` suite, and the random generator for dropout."""

    variants: ClassVar[list[dict[str, Any]]] = [
        *(
            {"layout": layout, "ynn": ynn, "generator": "threefry2x32"}
            for layout, ynn in product(LAYOUTS, (True, False))
        ),
        {"layout": "in_out", "ynn": True, "generator": "unsafe_rbg"},
    ]
    candidate_count = 2

    def __init__(self, dataset: LayeredDataset, layout: str, ynn: bool, generator: str) -> None:
        self.case, self.layout, self.rng = dataset.case, layout, np.random.default_rng(0)
        self.data = tuple(map(jnp.asarray, (dataset.get_table_rows().astype(np.int32), dataset.x, dataset.y)))
        parameters, statistics, table = create_parameters(self.case)
        parameters = [jnp.array(p.T if layout == "out_in" else p) for p in parameters]
        self.optimizer = optax.adam(LEARNING_RATE)
        tables = [jnp.array(table), *(jnp.zeros_like(table) for _ in range(3))]  # The moments, and a gradient buffer.
        key = jax.random.key(0, impl=generator)
        self.state = parameters, self.optimizer.init(parameters), list(map(jnp.array, statistics)), tables, key
        self.compiled_epoch, self.loss = compile_function(self.run_epoch, ynn, donate_argnums=0), np.nan

    def compute_batch_loss(self, parameters: Any, vectors: Array, x: Array, y: Array, key: Array) -> Any:
        functions = JaxFunctions(self.layout, key)
        x = jnp.concatenate([vectors.reshape(len(x), -1), x], axis=1) if self.case.level_counts else x
        outputs = compute_outputs(functions, self.case, parameters, x)
        if self.case.is_regression:
            return optax.l2_loss(outputs, y).sum(axis=1).mean(), (functions.statistics, functions.key)
        loss = optax.softmax_cross_entropy_with_integer_labels(outputs, y).mean()
        return loss, (functions.statistics, functions.key)

    def train_step(self, state: Any, batch: Any) -> tuple[Any, Array]:
        (parameters, moments, statistics, tables, key), (rows, x, y) = state, batch
        vectors = tables[0].at[rows].get(mode="promise_in_bounds") if self.case.level_counts else jnp.zeros(0)
        differentiate = jax.value_and_grad(self.compute_batch_loss, (0, 1), has_aux=True)
        (loss, (batch_statistics, key)), (gradients, vector_gradients) = differentiate(parameters, vectors, x, y, key)
        updates, moments = self.optimizer.update(gradients, moments)
        statistics = [old + NORM_MOMENTUM * (new - old) for old, new in zip(statistics, batch_statistics, strict=True)]
        if self.case.level_counts:
            tables = update_rows(tables, rows, vectors, vector_gradients, moments[0].count)
        return (optax.apply_updates(parameters, updates), moments, statistics, tables, key), loss

    def run_epoch(self, state: Any, data: Any, order: Array) -> tuple[Any, Array]:
        def run_step(carry: Any, indices: Array) -> Any:
            return self.train_step(carry, [array.at[indices].get(mode="promise_in_bounds") for array in data])

        state, losses = jax.lax.scan(run_step, state, order.reshape(-1, self.case.batch_size))
        return state, losses.mean()

    def run_training(self) -> None:
        order = self.rng.permutation(self.case.row_count).astype(np.int32)
        self.state, self.loss = jax.block_until_ready(self.compiled_epoch(self.state, self.data, order))

    def compute_loss(self) -> float:
        return float(self.loss)


def update_rows(tables: list[Array], rows: Array, vectors: Array, gradients: Array, step: Array) -> list[Array]:
    """SparseAdam without a sort: duplicates are summed in a buffer, and then all write the same values."""
    table, m, v, buffer = tables
    options = {"mode": "promise_in_bounds"}
    buffer = buffer.at[rows].add(gradients, **options)
    g = buffer.at[rows].get(**options)
    m_rows = BETA1 * m.at[rows].get(**options) + (1 - BETA1) * g
    v_rows = BETA2 * v.at[rows].get(**options) + (1 - BETA2) * g * g
    vectors -= LEARNING_RATE * jnp.sqrt(1 - BETA2**step) / (1 - BETA1**step) * m_rows / (jnp.sqrt(v_rows) + EPSILON)
    # The barrier makes XLA finish the reads above, so that it updates the tables in place instead of copying them.
    arrays, values = jax.lax.optimization_barrier(((table, m, v, buffer), (vectors, m_rows, v_rows, 0 * g)))
    return [array.at[rows].set(new, **options) for array, new in zip(arrays, values, strict=True)]
