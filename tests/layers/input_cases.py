"""Bare layer trees that start with an input layer."""

import numpy as np

import deltaprop as dp
from deltaprop.layers.architecture import Architecture
from deltaprop.layers.dense import Dense
from deltaprop.training.engine import Engine
from deltaprop.training.samples import Samples
from deltaprop.training.state import TrainableModel, TrainState


def create_model(input_layers, input_size, device="cpu", dtype="float64", n_jobs=None, activation=None):
    layers = *input_layers, Dense(3, activation or dp.Tanh()), Dense(2)
    net, random = Architecture(input_size, layers, dp.Quadratic(), np.dtype(dtype)), np.random.default_rng(0)
    state = TrainState.create_initial(net.initialize_parameters(random), random)
    return TrainableModel(Engine(net, {}, device, n_jobs), state)


def create_samples(model, x):
    net = model.engine.net
    return Samples.from_inputs(net, {}, x).with_targets(net, np.random.default_rng(1).normal(size=(x.shape[0], 2)))


def copy_parameters(model):
    arrays = model.get_host_state().parameters
    return {p.name: p.copy_values(arrays).astype(np.float64) for p in model.engine.net.parameters}


def compute_gradients(model, samples):
    """Return ∂J/∂w of each trainable parameter."""
    engine, arrays = model.engine, model.train_state.parameters
    means = engine.compute_mean_gradients(arrays, samples, engine.sum_gradients(arrays, samples)[1], 0.0)
    return {p.name: mean for p, mean in zip(engine.net.parameters, means, strict=True) if p.spec.trainable}
