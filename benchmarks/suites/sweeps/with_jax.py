"""The single network's jitted epoch, under `jax.vmap`."""

from itertools import product
from typing import Any, ClassVar

import jax
import numpy as np
import optax
from jax import Array
from jax import numpy as jnp

from benchmarks.datasets import Dataset
from benchmarks.suites.sweeps import LEARNING_RATES
from benchmarks.trainers.with_jax import LAYOUTS, Batch, JaxTrainer, State, compile_function


class Sweep(JaxTrainer):
    variants: ClassVar[list[dict[str, Any]]] = [
        {"layout": layout, "unroll": 1, "gather": "inside", "ynn": ynn}
        for layout, ynn in product(LAYOUTS, (True, False))
    ]
    candidate_count = 2

    def __init__(self, dataset: Dataset, **variant: Any) -> None:
        super().__init__(dataset, **variant)
        self.learning_rates = jnp.array(LEARNING_RATES)
        self.state = jax.tree.map(lambda leaf: jnp.stack([leaf] * len(LEARNING_RATES)), self.state)
        run_epochs = jax.vmap(self.run_own_epoch, (0, None, 0, 0))
        self.compiled_epoch = compile_function(run_epochs, variant["ynn"], donate_argnums=0)

    def run_own_epoch(self, state: State, data: Batch, order: Array, learning_rate: Array) -> State:
        self.optimizer = optax.adam(learning_rate)
        return self.run_epoch(state, data, order)

    def run_training(self) -> None:
        orders = np.array([self.rng.permutation(len(self.data[0])) for _ in LEARNING_RATES], np.int32)
        self.state = jax.block_until_ready(self.compiled_epoch(self.state, self.data, orders, self.learning_rates))

    def compute_loss(self) -> float:
        return float(self.model.compute_loss(jax.tree.map(lambda leaf: leaf[0], self.state[0]), self.data))
