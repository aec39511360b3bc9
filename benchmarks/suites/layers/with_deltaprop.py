"""deltaprop at its defaults, with one public `fit` call for each epoch."""

import numpy as np

import deltaprop as dp
from benchmarks.suites.layers.cases import NORM_EPSILON, Block, Hidden, LayeredCase, LayeredDataset
from benchmarks.trainers.base import LEARNING_RATE, LibraryTrainer
from deltaprop import layers


def create_layers(case: LayeredCase) -> list[layers.Layer]:
    result: list[layers.Layer] = [layers.Embedding(case.level_counts, case.embedding_size)] if case.level_counts else []
    width = 0
    for stage in case.stages:
        match stage:
            case Block(units, activation, norm, is_gated):
                normalization = (layers.LayerNorm if norm == "layer" else layers.RMSNorm)(NORM_EPSILON)
                hidden = (layers.GatedDense if is_gated else layers.Dense)(units, activation)
                result.append(layers.Residual([normalization, hidden, layers.Dense(width)]))
            case Hidden(width, activation, batch_norm, dropout):
                if batch_norm:
                    result += [layers.Dense(width), layers.BatchNorm(), layers.ActivationLayer(activation)]
                else:
                    result.append(layers.Dense(width, activation))
                if dropout:
                    result.append(layers.Dropout(dropout))
    return [*result, layers.Dense(case.output_count, "identity" if case.is_regression else "softmax")]


class LayeredTrainer(LibraryTrainer):
    """`Network.fit` with the default thread count."""

    def __init__(self, dataset: LayeredDataset) -> None:
        self.case, self.x, self.y = dataset.case, np.hstack([dataset.indices, dataset.x], dtype=np.float32), dataset.y
        self.net = dp.Network.from_layers(create_layers(self.case), self.x.shape[1], seed=0)

    def run_training(self) -> None:
        self.net.fit(self.x, self.y, optimizer=dp.Adam(LEARNING_RATE), batch_size=self.case.batch_size, epochs=1)

    def compute_loss(self) -> float:
        return float(self.net.cost(self.x, self.y))
