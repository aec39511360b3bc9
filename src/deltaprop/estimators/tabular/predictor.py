"""Run all the networks of an ensemble as one program, because on a few rows a call costs more than a network."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from deltaprop.backends.ops import Array, Matrix, Ops, Region
from deltaprop.estimators.tabular.network import Weights
from deltaprop.estimators.tabular.target_encoding import write_target_encodings
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.base import Context
from deltaprop.layers.steps import InputSpec
from deltaprop.training.engine import Engine
from deltaprop.training.finiteness import validate_results
from deltaprop.training.samples import Samples


class _Layout(NamedTuple):
    """The architecture of each network of each member, and the number of inputs that all members have in common."""

    nets: tuple[tuple[Architecture, ...], ...]
    shared_width: int


class EnsemblePredictor:
    """`networks[m][n]` is network n of member m, and `tables[m]` are that member's target encodings."""

    def __init__(
        self, networks: Sequence[Sequence[tuple[Architecture, Weights]]], tables: Sequence[Sequence[Array]]
    ) -> None:
        self._networks = networks
        self._arrays = {
            f"{m}.{n}.{name}": array
            for m, member in enumerate(networks)
            for n, (_, weights) in enumerate(member)
            for name, array in weights.items()
        }
        self._stacked_tables = [np.hstack(by_member) for by_member in zip(*tables, strict=True)]
        owners = [m for table in tables[0] for m in range(len(tables)) for _ in range(table.shape[1])]
        self._member_order = np.argsort(owners, kind="stable")
        nets = tuple(tuple(net for net, _ in member) for member in networks)
        self._layout = _Layout(nets, nets[0][0].input_size - len(owners) // len(tables))
        self.input_width = self._layout.shared_width + len(owners)

    def predict(self, engine: Engine, x: Array, levels: Sequence[Array]) -> Array:
        """Return the outputs, (networks of a member, members, rows, outputs). `engine` is that of any network."""
        if self._stacked_tables:
            encodings = np.empty((len(x), len(self._member_order)), np.float32)
            write_target_encodings(encodings, self._stacked_tables, levels)
            x = np.hstack([x[:, : self._layout.shared_width], encodings.take(self._member_order, axis=1)])
        outputs = engine.allocate_rows(len(x), len(self._networks), len(self._networks[0]), engine.net.sizes[-1])
        results, network_count = {"outputs": outputs.reshape(len(x), -1)}, outputs.shape[1] * outputs.shape[2]
        engine.run_batches(
            _store_outputs, (self._layout,), Samples(x), self._arrays, results, passes_per_row=network_count
        )
        if not np.isfinite(outputs).all():
            for m, n in np.ndindex(outputs.shape[1:3]):
                validate_results(*self._networks[m][n], outputs[:, m, n], "output", engine.device)
        return outputs.transpose(2, 1, 0, 3)


@dataclass(frozen=True)
class _PrefixedOps:
    """Gives one network's parameters names of their own."""

    ops: Ops
    prefix: str

    def bind_matrix(self, name: str, region: Region) -> Matrix:
        return self.ops.bind_matrix(self.prefix + name, region)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)


def _store_outputs(ops: Ops, net: Architecture, spec: InputSpec, layout: _Layout) -> None:
    """The input "x" has the shared inputs, followed by each member's target encodings."""
    nets, shared_width = layout
    own_width, outputs = net.input_size - shared_width, []
    x = ops.gather("x", shared_width + len(nets) * own_width)
    for m, member in enumerate(nets):
        ranges = (x, 0, shared_width), (x, shared_width + m * own_width, shared_width + (m + 1) * own_width)
        inputs = ops.concatenate_columns(*(each for each in ranges if each[1] < each[2])) if own_width else x
        for n, member_net in enumerate(member):
            context = Context(cast(Ops, _PrefixedOps(ops, f"{m}.{n}.")))
            outputs.append((member_net.root.forward(context, inputs)[0], 0, net.sizes[-1]))
    ops.store("outputs", ops.concatenate_columns(*outputs))
