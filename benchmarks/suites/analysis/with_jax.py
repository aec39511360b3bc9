"""JAX's workloads for the analysis suite."""

from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import jax
from jax import Array
from numpy.linalg import norm

from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload
from benchmarks.trainers.with_jax import LAYOUTS, Model, Parameters, compile_function, copy_to_device

# Every call blocks on its result, so asynchronous dispatch would only add latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def build_jacobian(dataset: Dataset) -> Workload:
    """Time from NumPy inputs to a ready result. The weights are arguments in either layout, or constants."""

    def create_variant(mode: Callable[..., Any], weights: str, ynn: bool) -> Variant:
        model = Model(dataset.case.activation, "in_out" if weights == "constant" else weights)

        def compute_outputs(parameters: Parameters, row: Array) -> Array:
            return jax.nn.softmax(model.compute_logits(parameters, row))

        batched_jacobian, initial = (
            jax.vmap(mode(compute_outputs, argnums=1), in_axes=(None, 0)),
            model.create_parameters(dataset),
        )
        call = (
            compile_function(partial(batched_jacobian, initial), ynn)
            if weights == "constant"
            else partial(compile_function(batched_jacobian, ynn), initial)
        )
        return Variant(lambda: call(dataset.x).block_until_ready(), f"{mode.__name__} {weights=!s} {ynn=}")

    choices = product((jax.jacrev, jax.jacfwd), (*LAYOUTS, "constant"), (True, False))
    return Workload([create_variant(*choice) for choice in choices], norm)


def build_gradient(dataset: Dataset) -> Workload:
    """The inputs are already JAX arrays, as they are during training."""
    data = copy_to_device(dataset)

    def create_variant(layout: str, ynn: bool) -> Variant:
        model = Model(dataset.case.activation, layout)
        call = partial(
            compile_function(jax.value_and_grad(model.compute_loss), ynn), model.create_parameters(dataset), data
        )
        return Variant(lambda: jax.block_until_ready(call()), f"{layout=!s} {ynn=}")

    return Workload(
        [create_variant(*choice) for choice in product(LAYOUTS, (True, False))], lambda result: norm(result[1][0][0])
    )
