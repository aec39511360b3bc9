"""The result of one forward and backward pass."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import InitVar, dataclass, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from deltaprop.backends.numpy import evaluate_formula
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable, Printable
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.containers import Sequential
from deltaprop.layers.dense import Dense
from deltaprop.layers.dropout import Dropout
from deltaprop.training.engine import Engine, compute_squared_norm
from deltaprop.training.samples import Samples
from deltaprop.training.sparse import SparseRows
from deltaprop.training.worked_example import WorkedExample, WorkedExampleBuilder

_MAX_WORKED_PARAMETERS = 100
_CHAIN_LAYERS = Dense, Dropout, Sequential
_ARRAY_NAMES = "z", "a", "delta", "grad_weights", "grad_biases"
_LAZY_NAMES = "sigma_prime", "grad_output", "weighted_delta", "worked_example"


def find_non_chain_layer(net: Architecture) -> str | None:
    """Return the name of the first layer that BP1 to BP4 do not describe. Dropout is the identity outside training."""
    return next((layer.qualified_name for layer in net.root.walk() if type(layer) not in _CHAIN_LAYERS), None)


def validate_chain(net: Architecture, analysis_name: str) -> None:
    """Raise `ValueError` unless the network is a chain of dense layers."""
    if layer_name := find_non_chain_layer(net):
        raise ValueError(f"{analysis_name} applies to a chain of Dense layers, but the network has {layer_name}.")


class BackpropSnapshot(NamedTuple):
    """Copies of what the lazy attributes of `Backprop` read, because the caller may then edit its arrays in place."""

    net: Architecture
    parameters: dict[str, Array]
    y: Array
    x: Array | None  # The first layer's input, if there is one row and the network is small.
    weight_decay: float


def create_snapshot(
    engine: Engine, parameters: Mapping[str, Array], samples: Samples, weight_decay: float
) -> BackpropSnapshot:
    net, x = engine.net, None
    assert samples.y is not None
    if len(samples) == 1 and net.n_parameters <= _MAX_WORKED_PARAMETERS:
        names, x = list(parameters), _copy_input_row(engine, samples)
    else:  # BP2 does not read the first layer's weights, which are often most of the parameters.
        names = [layer.weights.name for layer in net.dense_layers[1:]]
    return BackpropSnapshot(net, {name: parameters[name].copy() for name in names}, samples.y.copy(), x, weight_decay)


def _copy_input_row(engine: Engine, samples: Samples) -> Array:
    if isinstance(samples.x, SparseRows):  # Its values are already scaled.
        entries = slice(*samples.x.starts)
        return np.bincount(samples.x.indices[entries], samples.x.values[entries], engine.net.input_size)
    row: Array = np.array(samples.x)[0]
    return (row - engine.scaling["input_shift"]) * engine.scaling["input_factor"] if engine.scaling else row


@dataclass(frozen=True, repr=False)
class Backprop(Printable):
    """The result of `Network.backprop`. Entry l of each list belongs to `weights[l]`.

    It prints as `worked_example` where that exists, and otherwise as a summary of each layer. The factors of BP1 and
    BP2 are computed on first use, at the weights of the call.

    Attributes:
        cost: J: the mean cost plus weight decay.
        z: The pre-activations, (rows, fan_out).
        a: The activations, (rows, fan_out).
        delta: Each sample's ∂C/∂z, (rows, fan_out), not divided by the number of rows.
        grad_weights: ∂J/∂w.
        grad_biases: ∂J/∂b.
    """

    cost: float
    z: list[Array]
    a: list[Array]
    delta: list[Array]
    grad_weights: list[Array]
    grad_biases: list[Array]
    snapshot: InitVar[BackpropSnapshot | None] = None

    def __post_init__(self, snapshot: BackpropSnapshot | None) -> None:
        vars(self)["_snapshot"] = snapshot

    @cached_property
    def sigma_prime(self) -> list[Array]:
        """σ'(z) of each layer, (rows, fan_out). For a softmax it is only the diagonal of the Jacobian."""
        layers = zip(self._get_snapshot("sigma_prime").net.activations, self.z, self.a, strict=True)
        with np.errstate(all="ignore"):
            return [np.array(evaluate_formula(sigma.slope, z, a)[0]) for sigma, z, a in layers]

    @cached_property
    def grad_output(self) -> Array:
        """∇_a C, (rows, outputs). BP1 is `delta[-1] = grad_output * sigma_prime[-1]`."""
        snapshot = self._get_snapshot("grad_output")
        return snapshot.net.loss.compute_output_gradient(self.a[-1], snapshot.y)

    @cached_property
    def weighted_delta(self) -> list[Array]:
        """(w^(l+1))ᵀ δ^(l+1) for each hidden layer l. BP2 is `delta[l] = weighted_delta[l] * sigma_prime[l]`."""
        net, parameters, *_ = self._get_snapshot("weighted_delta")
        validate_chain(net, "weighted_delta")
        layers = zip(net.dense_layers[1:], self.delta[1:], strict=True)
        with np.errstate(all="ignore"):
            return [delta @ layer.weights.view(parameters) for layer, delta in layers]

    @cached_property
    def worked_example(self) -> WorkedExample:
        """Each number of both passes with its arithmetic, for one row and a chain of at most 100 parameters."""
        net, parameters, y, x, weight_decay = self._get_snapshot("worked_example")
        validate_chain(net, "worked_example")
        if x is None:
            raise ValueError(
                f"worked_example needs 1 row and at most {_MAX_WORKED_PARAMETERS} parameters, not {len(y):,} and "
                f"{net.n_parameters:,}. For one row, call backprop(x[:1], y[:1])."
            )
        arrays = {name: getattr(self, name) for name in (*_ARRAY_NAMES, "sigma_prime", "weighted_delta")}
        arrays["grad_output"] = [self.grad_output]
        return WorkedExampleBuilder(net, parameters, x, y[0], weight_decay, self.cost, arrays).build()

    def table(self) -> DisplayTable:
        with suppress(ValueError):
            return self.worked_example.table()
        lists = [getattr(self, name) for name in _ARRAY_NAMES]
        rows = [
            (l, z.shape[1], *((compute_squared_norm(arrays[l]) / arrays[l].size) ** 0.5 for arrays in lists))
            for l, z in enumerate(self.z)
        ]
        title = f"Backpropagation on {len(self.z[0])} rows: cost {self.cost:.6g}, and each array's root mean square"
        return DisplayTable(title, ("layer", "units", *_ARRAY_NAMES), rows)

    def __getstate__(self) -> dict[str, Any]:
        """Store the lazy attributes and not the snapshot, whose custom formulas may not be picklable."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        for name in _LAZY_NAMES:
            with suppress(ValueError):
                state[name] = getattr(self, name)
        return state

    def _get_snapshot(self, attribute_name: str) -> BackpropSnapshot:
        snapshot: BackpropSnapshot | None = vars(self).get("_snapshot")
        if snapshot is None:
            raise ValueError(f"This unpickled or copied result has no {attribute_name}. Call Network.backprop again.")
        return snapshot
