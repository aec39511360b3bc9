"""Train a bare layer tree, which no public model wraps."""

import numpy as np

import deltaprop as dp
from deltaprop.training.batches import ArraySource
from deltaprop.training.config import TrainingConfig
from deltaprop.training.trainer import Trainer


def fit_layers(model, samples, optimizer, batch_size, epochs, regularization_scale=None, **options):
    class ScaledSource(ArraySource):
        def iter_chunks(self, model):
            for chunk in super().iter_chunks(model):
                chunk.factors[:, 1] = regularization_scale or 1
                yield chunk

    config = TrainingConfig(optimizer, schedules_regularization=regularization_scale is not None, **options)
    with Trainer(model, config) as trainer:
        trainer.train(ScaledSource(epochs, None, samples, batch_size, True, None, None, False))
    return trainer.history


def create_network(layers, input_size, dtype="float64", **options):
    """Return a network with a quadratic cost, in which no parameter has its initial constant."""
    net = dp.Network.from_layers(layers, input_size, "quadratic", dtype=dtype, seed=0, **options)
    random = np.random.default_rng(0)
    net.parameters.update(
        {name: p + random.uniform(0, 0.2, p.shape) for name, p in net.parameters.items() if p.ndim == 1}
    )
    return net


def get_parameters(net):
    return dict(net.parameters)
