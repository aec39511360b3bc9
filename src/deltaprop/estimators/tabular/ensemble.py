"""A fitted ensemble, and its predictions."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from deltaprop.backends.ops import Array
from deltaprop.backends.parallelism import resolve_thread_count
from deltaprop.estimators.tabular.blending import blend_outputs
from deltaprop.estimators.tabular.columns import BINS
from deltaprop.estimators.tabular.encoding import Encoding
from deltaprop.estimators.tabular.fast_path import FastPathReader
from deltaprop.estimators.tabular.network import Weights
from deltaprop.estimators.tabular.predictor import EnsemblePredictor
from deltaprop.estimators.tabular.target_encoding import write_target_encodings
from deltaprop.estimators.tabular.tasks import Task
from deltaprop.formulas.activations import ACTIVATIONS
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.embeddings import create_tabular_embedding
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples

_MAX_CELLS_PER_BLOCK = 1 << 22


class TrainedNetwork(NamedTuple):
    activation: str
    weights: Weights


class Member(NamedTuple):
    """The networks that were trained on one fold, and a table for each target-encoded column."""

    networks: list[TrainedNetwork]
    target_encodings: list[Array]


@dataclass(frozen=True)
class EnsembleSpec:
    """What all the networks of an ensemble have in common."""

    encoding: Encoding
    hidden: tuple[int, ...]
    task: Task

    @cached_property
    def _engines(self) -> dict[tuple[str, str, int | None], Engine]:
        """Creating an engine takes longer than predicting a few rows."""
        return {}

    def get_engine(self, activation: str, device: str = "cpu", n_jobs: int | None = None) -> Engine:
        if not (engine := self._engines.get((activation, device, n_jobs))):
            sizes = self.encoding.width, *self.hidden, self.task.output_count
            activations = *[ACTIVATIONS[activation]] * len(self.hidden), self.task.output
            embedding = create_tabular_embedding(self.encoding.embedding_count, BINS)
            net = Architecture.from_sizes(sizes, activations, self.task.cost, np.dtype(np.float32), False, embedding)
            engine = self._engines[activation, device, n_jobs] = Engine(net, {}, device, n_jobs)
        return engine


@dataclass(frozen=True)
class Ensemble(EnsembleSpec):
    """The mean of `members`, each of which combines its networks with `blend_weights`.

    `background` has the values of the rows with which contributions are measured, (used columns, rows).
    """

    members: list[Member]
    blend_weights: list[float]
    background: Array | None = None

    @cached_property
    def fast_path_reader(self) -> FastPathReader:
        return FastPathReader(self.encoding)

    @cached_property
    def _predictor(self) -> EnsemblePredictor:
        networks = [[(self.get_engine(name).net, weights) for name, weights in m.networks] for m in self.members]
        return EnsemblePredictor(networks, [member.target_encodings for member in self.members])

    def predict(
        self,
        values: Sequence[Array],
        row_count: int,
        device: str,
        n_jobs: int | None,
        reduce_outputs: Callable[[Array], Array] = np.asarray,
    ) -> Array:
        """Return the outputs for the used columns' `values`. `reduce_outputs` is applied to each block of rows."""
        predictor, output_width = self._predictor, self.task.output_count * len(self.members) * len(self.blend_weights)
        block_size = min(self.encoding.block_rows, _MAX_CELLS_PER_BLOCK // (predictor.input_width + output_width) or 1)

        def predict_block(start: int, n_jobs: int | None) -> Array:
            block = values if row_count <= block_size else [column[start : start + block_size] for column in values]
            x = self.encoding.build_matrix(block, min(block_size, row_count - start))
            engine = self.get_engine(self.members[0].networks[0].activation, device, n_jobs)
            outputs = blend_outputs(predictor.predict(engine, x, self.encoding.find_levels(block)), self.blend_weights)
            return reduce_outputs(self.task.calibrate_outputs(outputs).sum(axis=0) / len(self.members))

        if row_count <= block_size:
            return predict_block(0, n_jobs)
        starts, core_count = range(0, row_count, block_size), resolve_thread_count(n_jobs)
        thread_count = min(core_count, len(starts)) if device == "cpu" else 1
        with ThreadPoolExecutor(thread_count, "deltaprop-block") as pool:
            blocks = pool.map(partial(predict_block, n_jobs=core_count // thread_count), starts)
            for start, block in zip(starts, blocks, strict=True):
                if not start:
                    outputs = np.empty((row_count, *block.shape[1:]), block.dtype)
                outputs[start : start + block_size] = block
        return outputs

    def predict_member(
        self, member: Member, x: Array, values: Sequence[Array], device: str, n_jobs: int | None
    ) -> Array:
        """Return one member's calibrated outputs. This writes its target encodings into `x`."""
        write_target_encodings(x, member.target_encodings, self.encoding.find_levels(values))
        outputs = [
            self.get_engine(activation, device, n_jobs).predict(weights, Samples(x))
            for activation, weights in member.networks
        ]
        return self.task.calibrate_outputs(blend_outputs(outputs, self.blend_weights))

    def build_member_inputs(self, values: Sequence[Array], row_count: int) -> Array:
        """Return (members, rows, inputs), with each member's own target encodings."""
        inputs = self.encoding.build_matrix(values, row_count)[None].repeat(len(self.members), axis=0)
        levels = self.encoding.find_levels(values)
        for x, member in zip(inputs, self.members, strict=True):
            write_target_encodings(x, member.target_encodings, levels)
        return inputs
