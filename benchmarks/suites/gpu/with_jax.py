"""JAX and Optax: each epoch is one `lax.scan`, under `vmap` for an ensemble."""

from typing import Any, ClassVar

import jax
from jax import Array
from jax import numpy as jnp

from benchmarks.datasets import Dataset
from benchmarks.suites.gpu.cases import GpuCase
from benchmarks.trainers.base import LibraryTrainer
from benchmarks.trainers.with_jax import Batch, JaxTrainer, State


class JaxNetworkTrainer(LibraryTrainer):
    """Reuses the step, the epoch and the variant options of `JaxTrainer`."""

    variants: ClassVar[list[dict[str, Any]]] = [
        {"layout": "in_out", "unroll": 1, "gather": "inside"},
        {"layout": "in_out", "unroll": 8, "gather": "before"},
        {"layout": "out_in", "unroll": 8, "gather": "inside"},
    ]
    candidate_count = len(variants)

    def __init__(self, dataset: Dataset, config: GpuCase, **variant: Any) -> None:
        jax.config.update("jax_platforms", config.torch_device)  # It fails if JAX has no CUDA plugin.
        jax.config.update("jax_default_matmul_precision", "tensorfloat32")
        self.config, self.trainer = config, JaxTrainer(dataset, **variant, ynn=True)
        self.state, self.key, epoch = self.trainer.state, jax.random.key(0), self.train_epoch
        if config.model_count > 1:
            self.state = jax.tree.map(lambda array: jnp.stack([array] * config.model_count), self.state)
            self.key, epoch = jax.random.split(self.key, config.model_count), jax.vmap(epoch, (0, 0, None))
        self.compiled_epoch = jax.jit(epoch, donate_argnums=0)

    def train_epoch(self, state: State, key: Array, data: Batch) -> tuple[State, Array]:
        key, shuffle_key = jax.random.split(key)
        return self.trainer.run_epoch(state, data, jax.random.permutation(shuffle_key, self.config.case.row_count)), key

    def run_training(self) -> None:
        for _ in range(self.config.epochs):
            self.state, self.key = self.compiled_epoch(self.state, self.key, self.trainer.data)
        jax.block_until_ready(self.state)

    def compute_loss(self) -> float:
        parameters = jax.tree.map(lambda array: array[0] if self.config.model_count > 1 else array, self.state[0])
        return float(self.trainer.model.compute_loss(parameters, self.trainer.data))
