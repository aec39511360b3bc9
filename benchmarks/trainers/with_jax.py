"""JAX and Optax, with the epoch in one jitted `lax.scan`."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jax import Array
from jax import numpy as jnp

from benchmarks.datasets import Dataset
from benchmarks.trainers.base import LEARNING_RATE, LibraryTrainer

ACTIVATIONS = {"relu": jax.nn.relu, "tanh": jnp.tanh, "sigmoid": jax.nn.sigmoid, "identity": lambda z: z}
LAYOUTS = "out_in", "in_out"

Parameters = list[tuple[Array, Array]]  # Each layer's weights and biases.
State = tuple[Parameters, optax.OptState]
Batch = tuple[Array, Array]

jax.config.update("jax_platforms", "cpu")


def compile_function(function: Callable[..., Any], ynn: bool, **options: Any) -> Callable[..., Any]:
    """JIT-compile `function`. `ynn` lets XLA delegate matmuls to YNNPACK, which is its default."""
    # XLA defaults to 256-bit vectors. Processors without AVX-512 ignore this flag.
    flags = {"xla_cpu_prefer_vector_width": 512} | ({} if ynn else {"xla_cpu_experimental_ynn_fusion_type": ""})
    return jax.jit(function, compiler_options=flags, **options)


@dataclass(frozen=True)
class Model:
    """A network whose weights are stored "out_in" or "in_out"."""

    activation: str
    layout: str

    def create_parameters(self, dataset: Dataset) -> Parameters:
        return [(jnp.array(w if self.layout == "out_in" else w.T), jnp.zeros(len(w))) for w in dataset.weights]

    def compute_logits(self, parameters: Parameters, a: Array) -> Array:
        for w, b in parameters:
            z = a @ (w.T if self.layout == "out_in" else w) + b
            a = ACTIVATIONS[self.activation](z)
        return z

    def compute_loss(self, parameters: Parameters, batch: Batch) -> Array:
        x, y = batch
        return optax.softmax_cross_entropy_with_integer_labels(self.compute_logits(parameters, x), y).mean()


def copy_to_device(dataset: Dataset) -> Batch:
    """Copy the inputs and labels into JAX arrays."""
    return jnp.asarray(dataset.x), jnp.asarray(dataset.y, jnp.int32)


class JaxTrainer(LibraryTrainer):
    """No single variant is the fastest everywhere, and the worst takes twice as long as the best.

    layout, ynn: see `Model` and `compile_function`.
    unroll: steps per loop iteration.
    gather: shuffle the rows "inside" the scan, a batch at a time, or all of them "before" it.
    """

    variants: ClassVar[list[dict[str, Any]]] = [
        *(
            {"layout": layout, "unroll": unroll, "gather": "inside", "ynn": ynn}
            for layout, unroll, ynn in product(LAYOUTS, (1, 4), (True, False))
        ),
        {"layout": "in_out", "unroll": 1, "gather": "before", "ynn": True},
    ]
    candidate_count = 3

    def __init__(self, dataset: Dataset, layout: str, unroll: int, gather: str, ynn: bool) -> None:
        self.unroll, self.gather, self.batch_size = unroll, gather, dataset.case.batch_size
        self.model, self.data = Model(dataset.case.activation, layout), copy_to_device(dataset)
        self.optimizer, self.rng = optax.adam(LEARNING_RATE), np.random.default_rng(0)
        parameters = self.model.create_parameters(dataset)
        self.state = parameters, self.optimizer.init(parameters)
        self.compiled_epoch = compile_function(self.run_epoch, ynn, donate_argnums=0)

    def train_step(self, state: State, batch: Batch) -> tuple[State, None]:
        parameters, moments = state
        updates, moments = self.optimizer.update(jax.grad(self.model.compute_loss)(parameters, batch), moments)
        return (optax.apply_updates(parameters, updates), moments), None

    def run_epoch(self, state: State, data: Batch, order: Array) -> State:
        def gather_batch(indices: Array) -> Batch:
            return jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), data)

        full_batch_rows = len(order) - len(order) % self.batch_size
        batches = order[:full_batch_rows].reshape(-1, self.batch_size)
        if self.gather == "before":
            state, _ = jax.lax.scan(self.train_step, state, gather_batch(batches), unroll=self.unroll)
        else:
            state, _ = jax.lax.scan(
                lambda carry, indices: self.train_step(carry, gather_batch(indices)), state, batches, unroll=self.unroll
            )
        if full_batch_rows < len(order):
            state, _ = self.train_step(state, gather_batch(order[full_batch_rows:]))
        return state

    def run_training(self) -> None:
        order = self.rng.permutation(len(self.data[0])).astype(np.int32)
        self.state = jax.block_until_ready(self.compiled_epoch(self.state, self.data, order))

    def compute_loss(self) -> float:
        return float(self.model.compute_loss(self.state[0], self.data))
