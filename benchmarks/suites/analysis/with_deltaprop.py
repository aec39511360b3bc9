"""deltaprop's workloads for the analysis suite. A gradient's checksum is its norm in the first layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.linalg import norm

import deltaprop as dp
from benchmarks.datasets import Dataset
from benchmarks.harness.workload import Variant, Workload
from benchmarks.trainers.with_deltaprop import create_network


def build_jacobian(dataset: Dataset) -> Workload:
    return Workload([Variant(partial(create_network(dataset).jacobian, dataset.x))], norm)


def build_gradient(dataset: Dataset) -> Workload:
    return _make_gradient_workload(create_network(dataset).gradient, dataset)


def build_backprop(dataset: Dataset) -> Workload:
    """Run in float64, like finite differences."""
    return _make_gradient_workload(create_network(dataset).copy("float64").backprop, dataset)


def build_finite_differences(dataset: Dataset, method: str) -> Workload:
    return _make_gradient_workload(partial(dp.finite_differences, create_network(dataset), method=method), dataset)


def build_fit(dataset: Dataset, **options: Any) -> Workload:
    """Every call starts from the same weights."""
    net, batch_size = create_network(dataset), dataset.case.batch_size
    variant = Variant(lambda: net.copy().fit(dataset.x, dataset.y, batch_size=batch_size, **options))
    return Workload([variant], lambda history: history.cost[-1])


def build_explain(dataset: Dataset) -> Workload:
    """Explain a first-layer weight, which has the most paths: from the largest input to the most active unit."""
    net, x, y = create_network(dataset), dataset.x[0], dataset.y[0]
    weight = 0, int(net.predict([x], layer=0).argmax()), int(x.argmax())
    return Workload([Variant(partial(dp.explain, net, x, y, weight))], lambda explanation: explanation.total)


def _make_gradient_workload(function: Callable[..., Any], dataset: Dataset) -> Workload:
    return Workload([Variant(partial(function, dataset.x, dataset.y))], lambda result: norm(result.grad_weights[0]))
