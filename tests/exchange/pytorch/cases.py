"""Importing this module skips the calling test module if PyTorch is not installed."""

import numpy as np
import pytest

import deltaprop as dp

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Model(nn.Module):
    """A custom module whose forward pass is `function(self, *arguments)`."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.function(self, x)


class TwoArgumentModel(Model):
    def forward(self, first, second, scale=None):
        return self.function(self, first, second) if scale is None else scale


def randomize(module, dtype=torch.float64):
    """Overwrite all weights and statistics, so that no default of 0 or 1 hides a missing term."""
    generator = torch.Generator().manual_seed(0)
    for name, tensor in module.to(dtype).state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(*((0.5, 1.5) if "running_var" in name else (-0.6, 0.6)), generator=generator)
    return module


def generate_rows(column_count, row_count=24, level_counts=None):
    """Return normal rows. `level_counts` maps each integer column to its number of levels."""
    random = np.random.default_rng(column_count)
    x = random.normal(size=(row_count, column_count))
    for column, level_count in (level_counts or {}).items():
        x[:, column] = random.integers(level_count, size=row_count)
    return x


def predict_with_torch(module, x):
    with torch.no_grad():
        return module.eval()(torch.tensor(x, dtype=next(module.parameters()).dtype)).numpy().reshape(len(x), -1)


def train_both(module, network, x, loss=lambda a, y: 0.5 * ((a - y) ** 2).sum(1).mean(), y=None):
    """Take the same six steps of SGD in both libraries."""
    y = np.random.default_rng(1).normal(size=(len(x), network.sizes[-1])) if y is None else y
    network.fit(x, y, optimizer=dp.SGD(0.02), batch_size=8, epochs=2, shuffle=False)
    optimizer = torch.optim.SGD(module.parameters(), 0.02)
    for inputs, targets in 2 * list(zip(torch.tensor(x).split(8), torch.tensor(y).split(8), strict=True)):
        optimizer.zero_grad()
        loss(module(inputs.clone()).reshape(len(inputs), -1), targets).backward()
        optimizer.step()


def assert_close(actual, expected, tolerance=1e-9):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * max(1, abs(expected).max()))


def assert_equal_parameters(actual, expected):
    assert list(actual.parameters) == list(expected.parameters)
    for name, values in expected.parameters.items():
        np.testing.assert_allclose(actual.parameters[name], values, rtol=0, atol=1e-9, err_msg=name)
