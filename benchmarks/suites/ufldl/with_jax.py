"""JAX's workloads for the ufldl suite: one jitted call from SciPy's vector to J and its gradient, in float32."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp
from jax.flatten_util import ravel_pytree
from scipy.optimize import minimize
from threadpoolctl import threadpool_limits

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload, time_call
from benchmarks.suites.ufldl import BETA, ITERATIONS, LAMBDA, RHO
from benchmarks.trainers.with_jax import LAYOUTS, Model, compile_function

LBFGS = dp.LBFGS()
OPTIONS = {"maxiter": ITERATIONS, "ftol": 0, "gtol": LBFGS.tolerance, "maxcor": LBFGS.memory, "maxls": 40}
TRIAL_COUNT = 5

# Every call blocks on its result, so asynchronous dispatch would only add latency.
jax.config.update("jax_cpu_enable_async_dispatch", False)


class Objective:
    """layout, ynn: see `Model` and `compile_function`. samples: whether they are the "rows" or "columns" of x."""

    def __init__(self, dataset: Dataset, layout: str, samples: str, ynn: bool) -> None:
        initial_theta, self._unflatten = ravel_pytree(Model("sigmoid", layout).create_parameters(dataset))
        self.initial_theta, self.label = np.asarray(initial_theta, np.float64), f"{layout=!s} {samples=!s} {ynn=}"
        self._layout, self._sample_axis = layout, ("rows", "columns").index(samples)
        self._x = jnp.array(np.ascontiguousarray(np.moveaxis(dataset.x, 0, self._sample_axis)))
        self._compiled = compile_function(jax.value_and_grad(self._compute_loss), ynn)

    def __call__(self, theta: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient_vector = self._compiled(theta.astype(np.float32), self._x)
        return float(loss), np.asarray(gradient_vector).astype(np.float64)

    def _compute_loss(self, theta: Array, x: Array) -> Array:
        encoder, decoder = self._unflatten(theta)
        latents = self._apply_layer(*encoder, x)
        error = jnp.square(self._apply_layer(*decoder, latents) - x).sum() / (2 * x.shape[self._sample_axis])
        mean = latents.mean(axis=self._sample_axis)
        divergence = RHO * jnp.log(RHO / mean) + (1 - RHO) * jnp.log((1 - RHO) / (1 - mean))
        return error + BETA * divergence.sum() + LAMBDA / 2 * sum(jnp.square(w).sum() for w, _ in (encoder, decoder))

    def _apply_layer(self, w: Array, b: Array, a: Array) -> Array:
        w = w if self._layout == "out_in" else w.T
        return jax.nn.sigmoid(w @ a + b[:, None] if self._sample_axis else a @ w.T + b)


def build_gradient(dataset: Dataset) -> Workload:
    variants = [Variant(partial(each, each.initial_theta), each.label) for each in _create_objectives(dataset)]
    return Workload(variants, lambda result: result[0])


def build_fit(dataset: Dataset) -> Workload:
    """Run only the variant with the fastest gradient, because a fit is too long to repeat for each variant."""
    objectives = _create_objectives(dataset)
    objective = min(
        objectives, key=lambda each: min(time_call(each, each.initial_theta)[0] for _ in range(TRIAL_COUNT))
    )

    def run_lbfgs() -> Any:
        with threadpool_limits(1, "blas"):  # As in deltaprop: SciPy's idle threads would spin on JAX's cores.
            return minimize(objective, objective.initial_theta, jac=True, method="L-BFGS-B", options=OPTIONS)

    return Workload([Variant(run_lbfgs, objective.label)], lambda result: result.fun)


def _create_objectives(dataset: Dataset) -> Iterator[Objective]:
    return (Objective(dataset, *choice) for choice in product(LAYOUTS, ("rows", "columns"), (True, False)))
