"""The architectures, their data, and one functional forward pass that the peers share."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from benchmarks.harness.workload import Workload
from benchmarks.trainers.base import build_workload

SINE_FREQUENCY, NORM_EPSILON, NORM_MOMENTUM = 30.0, 1e-5, 0.1


class Hidden(NamedTuple):
    """Dense, then optional batch normalisation, the activation, and optional dropout."""

    units: int
    activation: str
    batch_norm: bool = False
    dropout: float = 0.0

    def __str__(self) -> str:
        return f"{self.units} {'bn ' * self.batch_norm}{self.activation}{' dropout' * bool(self.dropout)}"


class Block(NamedTuple):
    """x + Dense(activation(Dense(norm(x)))), where `norm` is "layer" or "rms". A gated block multiplies two halves."""

    units: int
    activation: str
    norm: str = "layer"
    is_gated: bool = False

    def __str__(self) -> str:
        return f"[{self.norm} {self.units} {'gated ' * self.is_gated}{self.activation}]"


@dataclass(frozen=True)
class LayeredCase:
    """A float32 network under Adam. The first columns are indices below `level_counts`, and the others are numbers."""

    name: str
    numeric_count: int
    stages: tuple[Hidden | Block, ...]
    output_count: int
    batch_size: int
    row_count: int
    level_counts: tuple[int, ...] = ()
    embedding_size: int = 16
    is_regression: bool = False

    def iter_weight_shapes(self) -> Iterator[tuple[int, int]]:
        """Yield (fan_in, fan_out) of each matmul."""
        width = self.numeric_count + self.embedding_size * len(self.level_counts)
        for stage in self.stages:
            if isinstance(stage, Block):
                yield from [(width, stage.units * (1 + stage.is_gated)), (stage.units, width)]
            else:
                yield width, (width := stage.units)
        yield width, self.output_count

    @property
    def flop_count(self) -> int:
        """In an epoch's matmuls. The first layer has no input gradient unless there are embeddings."""
        first, *others = (math.prod(shape) for shape in self.iter_weight_shapes())
        return 2 * self.row_count * ((3 if self.level_counts else 2) * first + 3 * sum(others))

    def __str__(self) -> str:
        inputs = f"{len(self.level_counts)} embedded + " * bool(self.level_counts) + str(self.numeric_count)
        return f"{', '.join([inputs, *map(str, self.stages), str(self.output_count)])}; batch {self.batch_size}"


_RESIDUAL = Hidden(128, "identity"), *[Block(256, "gelu")] * 3
_LEVEL_COUNTS = tuple(np.geomspace(10, 50_000, 20).round().astype(int).tolist())
_TOWER = Hidden(256, "relu", True, 0.1), Hidden(128, "relu", True, 0.1)
TARGETS = {
    LayeredCase("residual_64", 64, _RESIDUAL, 10, 64, 16_384): 2.0,
    LayeredCase("residual_512", 64, _RESIDUAL, 10, 512, 16_384): 2.0,
    LayeredCase("embeddings", 20, _TOWER, 2, 256, 32_768, _LEVEL_COUNTS): 3.0,
    LayeredCase("siren", 2, (Hidden(128, "sine"),) * 3, 3, 1024, 65_536, is_regression=True): 2.0,
}


def sample_layered_cases(count: int, seed: int) -> list[LayeredCase]:
    """Sample sizes log-uniformly. Case i is the same for any `count`."""
    rng, cases = np.random.default_rng(seed), []

    def sample_size(low: int, high: int) -> int:
        return round(np.exp(rng.uniform(np.log(low), np.log(high))))

    for index in range(count):
        activation, depth = str(rng.choice(["relu", "gelu", "silu", "tanh"])), int(rng.integers(1, 4, endpoint=True))
        if rng.random() < 0.5:
            block = Block(sample_size(32, 512), activation, str(rng.choice(["layer", "rms"])), bool(rng.random() < 0.4))
            stages = Hidden(sample_size(32, 256), "identity"), *[block] * depth
        else:
            batch_norm, dropout = bool(rng.random() < 0.7), float(rng.choice([0, 0.1]))
            stages = tuple(Hidden(sample_size(32, 512), activation, batch_norm, dropout) for _ in range(depth))
        level_counts = tuple(sample_size(4, 20_000) for _ in range(sample_size(2, 16) * (rng.random() < 0.35)))
        batch_size = sample_size(16, 1024)
        step = LayeredCase(
            str(index), sample_size(4, 256), stages, sample_size(2, 20), batch_size, batch_size, level_counts
        )
        cases.append(replace(step, row_count=batch_size * max(16, min(1000, 15 * 10**9 // step.flop_count))))
    return cases


class LayeredDataset(NamedTuple):
    """`indices` has the integer columns, and `x` the numeric ones."""

    case: LayeredCase
    indices: np.ndarray
    x: np.ndarray
    y: np.ndarray

    def take_rows(self, count: int) -> Self:
        return type(self)(replace(self.case, row_count=count), self.indices[:count], self.x[:count], self.y[:count])

    def get_table_rows(self) -> np.ndarray:
        """Return the indices into one table that stacks those of all columns."""
        return self.indices + np.cumsum([0, *self.case.level_counts])[:-1]


def create_dataset(case: LayeredCase) -> LayeredDataset:
    rng = np.random.default_rng(0)
    indices = (rng.random((case.row_count, len(case.level_counts))) ** 2 * case.level_counts).astype(np.int64)
    x = rng.uniform(-1, 1, (case.row_count, case.numeric_count)).astype(np.float32)
    signal = np.sin(x @ rng.normal(0, 2 * case.numeric_count**-0.5, (case.numeric_count, case.output_count)))
    y = signal.astype(np.float32) if case.is_regression else signal.argmax(axis=1)
    return LayeredDataset(case, indices, x, y)


def build_case(case: LayeredCase, trainer: str) -> Workload:
    return build_workload(create_dataset(case), trainer)


def create_parameters(case: LayeredCase) -> tuple[list[np.ndarray], list[np.ndarray], np.ndarray]:
    """Return the dense parameters in the order of use, batch normalisation's running statistics, and the table."""
    rng, shapes, parameters, statistics = np.random.default_rng(0), case.iter_weight_shapes(), [], []
    is_siren = any(stage.activation == "sine" for stage in case.stages)

    def add_dense() -> int:
        fan_in, fan_out = next(shapes)
        bound = (
            (math.sqrt(6 / fan_in) / SINE_FREQUENCY if parameters else 1 / fan_in)
            if is_siren
            else math.sqrt(3 / fan_in)
        )
        parameters.extend([rng.uniform(-bound, bound, (fan_in, fan_out)), np.zeros(fan_out)])
        return fan_out

    width = 0
    for stage in case.stages:
        if isinstance(stage, Block):
            parameters += [np.ones(width), np.zeros(width)][: 2 if stage.norm == "layer" else 1]
            add_dense()
        width = add_dense()
        if isinstance(stage, Hidden) and stage.batch_norm:
            parameters += [np.ones(width), np.zeros(width)]
            statistics += [np.zeros(width), np.ones(width)]
    add_dense()
    table = rng.standard_normal((sum(case.level_counts), case.embedding_size), np.float32)
    return [p.astype(np.float32) for p in parameters], [s.astype(np.float32) for s in statistics], table


def compute_outputs(functions: Any, case: LayeredCase, parameters: list[Any], x: Any) -> Any:
    """The forward pass in a peer, whose `functions` object has each operation in that library's fastest form."""
    remaining = iter(parameters)

    def apply_dense(inputs: Any) -> Any:
        return functions.linear(inputs, next(remaining), next(remaining))

    for stage in case.stages:
        activate = functions.activations[stage.activation]
        if isinstance(stage, Block):
            norm = functions.layer_norm if stage.norm == "layer" else functions.rms_norm
            z = apply_dense(norm(x, *(next(remaining) for _ in range(2 if stage.norm == "layer" else 1))))
            x = x + apply_dense(activate(z[:, : stage.units]) * z[:, stage.units :] if stage.is_gated else activate(z))
        else:
            x = apply_dense(x)
            x = activate(functions.batch_norm(x, next(remaining), next(remaining)) if stage.batch_norm else x)
            x = functions.dropout(x, stage.dropout) if stage.dropout else x
    return apply_dense(x)
