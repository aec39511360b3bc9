"""The gradient of one weight or bias as a sum over the paths from it to the cost."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deltaprop.analysis.path_graph import ParameterIndex, PathGraph
from deltaprop.analysis.path_search import SKIPPED, find_top_paths
from deltaprop.analysis.validation import validate_network, validate_sample
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.layers.architecture import Architecture
from deltaprop.training.network import Network
from deltaprop.validation import validate_integer

_MAX_PATHS = 100_000
_MAX_PRINTED_PATHS = 20


class Path(NamedTuple):
    """`value` is the product of `factors`: one derivative into each of `neurons`, and one from the last to the cost."""

    neurons: tuple[int | None, ...]  # A unit of each dense layer from the parameter's own, or None if it is skipped.
    factors: tuple[float, ...]  # 1 for a skipped layer.
    value: float


@dataclass(frozen=True, repr=False)
class Explanation(Printable):
    """∂C/∂w or ∂C/∂b for one parameter and one sample. `total` is the sum over all `n_paths` paths, listed or not."""

    weight: tuple[int, int, int] | None  # (layer, j, k), none of them negative. None if `bias` is set.
    sizes: tuple[int, ...]  # Of all layers.
    total: float
    n_paths: int
    paths: tuple[Path, ...]  # The largest in magnitude first.
    factor_names: tuple[str, ...]  # Such as "da1/da0", where the numbers are layers.
    change: float  # Δw
    real_change: float  # C(w + Δw) - C(w)
    bias: tuple[int, int] | None = None  # (layer, j)
    zero_reason: str = ""  # Why every path is zero, if it is.

    @property
    def predicted_change(self) -> float:
        """ΔC ≈ ∂C/∂w · Δw."""
        return self.total * self.change

    @property
    def parameter(self) -> ParameterIndex:
        """`weight` or `bias`. It prints as an expression, such as "biases[0][2]"."""
        if self.bias:
            return ParameterIndex(*self.bias, None)
        assert self.weight
        return ParameterIndex(*self.weight)

    def table(self) -> DisplayTable:
        shown = self.paths[:_MAX_PRINTED_PATHS]
        notes = [f"Every path is zero, because {self.zero_reason}."] if self.zero_reason else []
        if len(shown) < self.n_paths and not self.zero_reason:
            subtotal = math.fsum(path.value for path in shown)
            notes.append(
                f"The {len(shown)} shown sum to {subtotal:.4g}, and the others to {self.total - subtotal:.4g}."
            )
        noun = "bias" if self.bias else "weight"
        notes.append(f"Moving the {noun} by {self.change:g} should change C by {self.predicted_change:z.6g}.")
        notes.append(f"It really changes C by {self.real_change:.6g}.")
        count = f"{self.n_paths:,} path{'s' * (self.n_paths > 1)}"
        title = f"dC/d{self.parameter.symbol} = {self.total:z.6g} for {self.parameter}, the sum over {count}"
        return DisplayTable(title, ("neurons", *self.factor_names, "product"), list(map(_format_path, shown)), notes)


def _format_path(path: Path) -> tuple[object, ...]:
    neurons = " > ".join("skip" if neuron is None else str(neuron) for neuron in path.neurons)
    factors = ("-" if n is None else factor + 0.0 for n, factor in zip((*path.neurons, 0), path.factors, strict=True))
    return neurons, *factors, path.value + 0.0  # Adding 0 converts -0 to 0.


def explain(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    weight: tuple[int, int, int] | None = None,
    *,
    bias: tuple[int, int] | None = None,
    top: int | None = 10,
    change: float = 1e-3,
) -> Explanation:
    """Split ∂C/∂w or ∂C/∂b for one sample into paths, in float64. The network is not modified.

    A path's factors are ∂a_j/∂w, then ∂a_q/∂a_n from each of its units to the next, then ∂C/∂a. A path passes through z
    instead of a in two cases: an activation that is not element-wise, such as softmax, and an output activation whose
    derivative cancels against the cost's, where a saturated unit would give 0 · ∞.

    Paths connect the units of dense layers. One that takes a skip connection has None for the layers of the branch. Any
    other layer, such as a normalization, is part of the factor that crosses it.

    Args:
        net: Any network.
        x: One row of inputs.
        y: Its class index, or its row of targets.
        weight: (layer, j, k), for `net.weights[layer][j, k]`. Negative numbers count from the end.
        bias: (layer, j), for `net.biases[layer][j]`, instead of `weight`.
        top: How many paths to list, the largest in magnitude first, or None for all. The limit is 100,000.
        change: The Δw for which the predicted and the real ΔC are compared.

    Returns:
        A printable result with `total`, `n_paths`, `paths`, `predicted_change`, `real_change` and `zero_reason`.

    Raises:
        ValueError: If an argument is invalid, a derivative is not finite at this sample, or a custom layer has dense
            layers inside it.

    >>> net = Network([1, 1, 2], activation="identity", output="identity")
    >>> net.weights = [[1]], [[2], [-3]]
    >>> explain(net, [1], [0, 0], weight=(0, 0, 0), change=0.01)
    dC/dw = 13 for weights[0][0, 0], the sum over 2 paths
    neurons  da0/dw  da1/da0  dC/da1  product
      0 > 1       1       -3      -3        9
      0 > 0       1        2       2        4
    Moving the weight by 0.01 should change C by 0.13.
    It really changes C by 0.13065.
    """
    validate_network("net", net)
    parameter = layer, j, k = _validate_parameter_index(net.architecture, weight, bias)
    if isinstance(change, bool) or not isinstance(change, Real) or not math.isfinite(change):
        raise ValueError(f"change must be a finite number, not {change!r}.")
    x, y = validate_sample(net, x, y)
    clone = net.copy("float64")
    clone.device = "numpy"  # For one row, compiling would take longer than computing.
    clone.frozen = ()  # A frozen parameter affects the cost like any other.
    step = clone.backprop(x, y)
    graph = PathGraph(clone, step, x, parameter)
    if not all(np.isfinite(array).all() for array in (graph.first_factor, *graph.edges.values(), *step.delta[layer:])):
        raise ValueError("A derivative is not finite at this sample, so its paths have no sum. Scale the data.")
    n_paths = graph.count_paths()
    paths = _create_paths(graph, layer, find_top_paths(graph.edges, j, _resolve_path_count(top, n_paths)))
    zero_reason = "" if paths[0].value else graph.find_zero_reason() or "each product underflows float64"
    if k is None:
        total = step.grad_biases[layer][j]
        clone.biases[layer][j] += change
    else:
        total = step.grad_weights[layer][j, k]
        clone.weights[layer][j, k] += change
    return Explanation(
        weight=None if k is None else (layer, j, k),
        bias=(layer, j) if k is None else None,
        sizes=net.sizes,
        total=float(total),
        n_paths=n_paths,
        paths=paths,
        factor_names=graph.list_factor_names(),
        change=float(change),
        real_change=clone.cost(x, y) - step.cost,
        zero_reason=zero_reason,
    )


def _validate_parameter_index(net: Architecture, weight: object, bias: object) -> ParameterIndex:
    if (weight is None) == (bias is None):
        raise ValueError(f"Pass either weight=(layer, j, k) or bias=(layer, j), not {weight=} and {bias=}.")
    if bias is None:
        layer, j, k = _validate_integers(weight, 3, "weight must be three integers (layer, j, k)")
    else:
        (layer, j), k = _validate_integers(bias, 2, "bias must be two integers (layer, j)"), None
    layer_count = len(net.dense_layers)
    if not -layer_count <= layer < layer_count:
        name = "bias" if k is None else "weight"
        raise ValueError(f"{name} names layer {layer}, but the layers go from 0 to {layer_count - 1}.")
    dense = net.dense_layers[layer := layer % layer_count]
    fan_out, fan_in = dense.units, dense.input_size
    if k is None:
        if not dense.bias:
            raise ValueError(f"bias names layer {layer}, but {dense.qualified_name} has bias=False.")
        if not -fan_out <= j < fan_out:
            raise ValueError(f"biases[{layer}] has no [{j}]: j goes from 0 to {fan_out - 1}.")
    elif not (-fan_out <= j < fan_out and -fan_in <= k < fan_in):
        raise ValueError(f"weights[{layer}] has no [{j}, {k}]: j goes from 0 to {fan_out - 1}, and k to {fan_in - 1}.")
    return ParameterIndex(layer, j % fan_out, None if k is None else k % fan_in)


def _validate_integers(value: Any, count: int, requirement: str) -> list[int]:
    numbers: Any = value.tolist() if isinstance(value, np.ndarray) else value
    is_sequence = isinstance(numbers, tuple | list) and len(numbers) == count
    if not is_sequence or any(isinstance(n, bool) or not isinstance(n, Integral) for n in numbers):
        raise ValueError(f"{requirement}, not {value!r}.")
    return list(map(int, numbers))


def _resolve_path_count(top: int | None, n_paths: int) -> int:
    count = n_paths if top is None else min(validate_integer("top", top, 1), n_paths)
    if count > _MAX_PATHS:
        raise ValueError(
            f"This parameter has {n_paths:,} paths, and at most {_MAX_PATHS:,} can be listed. Pass a top up to that."
        )
    return count


def _create_paths(graph: PathGraph, first_layer: int, units: Array) -> tuple[Path, ...]:
    """`units` has a column for each node from `first_layer` to the cost."""
    factors: Array = np.ones(units.shape)
    previous = np.full(len(units), first_layer)  # Each path's last node so far.
    factors[:, 0] = graph.first_factor
    for (source, target), jacobian in graph.edges.items():
        source_units, target_units = units[:, source - first_layer], units[:, target - first_layer]
        uses_edge = (previous == source) & (target_units != SKIPPED)
        factors[uses_edge, target - first_layer] = jacobian[target_units[uses_edge], source_units[uses_edge]]
        previous[uses_edge] = target
    paths = (
        Path(tuple(None if unit == SKIPPED else unit for unit in neurons), tuple(row), math.prod(row))
        for neurons, row in zip(units[:, :-1].tolist(), factors.tolist(), strict=True)
    )
    return tuple(sorted(paths, key=lambda path: -abs(path.value)))
