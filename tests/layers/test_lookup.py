"""The row-sparse updates of `Embedding`, against PyTorch, and the validation of its indices."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import numpy as np
import pytest
from scipy.sparse import csr_array

import deltaprop as dp
from deltaprop.layers import BatchNorm, Dense, Sequential
from deltaprop.layers.lookup import Embedding
from deltaprop.training import descent
from deltaprop.training.batches import ArraySource
from deltaprop.training.config import TrainingConfig
from deltaprop.training.distributed import SINGLE_PROCESS, ProcessGroup
from deltaprop.training.samples import Samples
from deltaprop.training.trainer import Trainer
from tests.layers.fitting import create_network
from tests.layers.input_cases import copy_parameters, create_model, create_samples

EMBEDDING = Embedding([40, 3], [5, 18], columns=[2, 0])
BATCH_SIZE, ROW_COUNT, EPOCHS = 12, 37, 2  # The last batch has one row.


def create_inputs(row_count=ROW_COUNT):
    random = np.random.default_rng(0)
    return np.stack(
        [random.integers(3, size=row_count), random.normal(size=row_count), random.integers(40, size=row_count)], 1
    )


def train_model(optimizer, options, epochs=EPOCHS, row_count=ROW_COUNT, group=SINGLE_PROCESS, **model_options):
    """The three ReLU units are all inactive for some samples, whose table rows then have a gradient of exactly 0."""
    model = create_model([EMBEDDING], 3, activation=dp.ReLU(), **model_options)
    samples, initial = create_samples(model, create_inputs(row_count)), copy_parameters(model)
    vars(model.engine)["block_rows"] = 5
    with Trainer(model, TrainingConfig(optimizer, group=group, **options)) as trainer:
        trainer.train(ArraySource(epochs, None, samples, BATCH_SIZE, False, None, None, False))
    return copy_parameters(model), train_reference(initial, samples, optimizer, epochs, **options)


def train_reference(initial, samples, optimizer, epochs, weight_decay=0.0, decoupled_weight_decay=0.0, clip_norm=None):
    """`SparseAdam` has deltaprop's epsilon, so it also updates the dense layers, from gradients that list every row."""
    torch = pytest.importorskip("torch")
    p = {name: torch.tensor(values, requires_grad=True) for name, values in initial.items()}
    is_adam, rate = isinstance(optimizer, dp.Adam), optimizer.learning_rate
    adam, velocities = torch.optim.SparseAdam(p.values(), rate), {name: torch.zeros_like(w) for name, w in p.items()}
    for x, y in [*zip(*(torch.tensor(a).split(BATCH_SIZE) for a in (samples.x, samples.y)), strict=True)] * epochs:
        indices = {"embeddings.0": x[:, 2].long(), "embeddings.1": x[:, 0].long()}
        vectors = [torch.nn.functional.embedding(index, p[name]) for name, index in indices.items()]
        hidden = torch.relu(torch.cat([vectors[1], x[:, 1:2], vectors[0]], 1) @ p["weights.0"].T + p["biases.0"])
        cost = (hidden @ p["weights.1"].T + p["biases.1"] - y).square().sum() / 2 / len(x)
        dense_gradients = dict(zip(p, torch.autograd.grad(cost, list(p.values())), strict=True))
        with torch.no_grad():
            rows = {name: indices.get(name, torch.arange(len(w))).unique() for name, w in p.items()}
            gradients = {n: (dense_gradients[n] + weight_decay * (w.ndim == 2) * w)[rows[n]] for n, w in p.items()}
            norm = torch.nn.utils.get_total_norm(list(gradients.values()))
            for name, w in p.items():
                gradient, row = gradients[name] * min(1, (clip_norm or np.inf) / norm), rows[name]
                w[row] *= 1 - rate * decoupled_weight_decay * (w.ndim == 2)
                if is_adam:
                    w.grad = torch.sparse_coo_tensor(row[None], gradient, w.shape, check_invariants=True)
                else:
                    velocity = velocities[name][row] = optimizer.momentum * velocities[name][row] + gradient
                    w[row] -= rate * (gradient + optimizer.momentum * velocity if optimizer.nesterov else velocity)
        adam.step()
    return {name: w.detach().numpy() for name, w in p.items()}


def assert_parameters_close(actual, expected, tolerance=1e-10):
    for name, values in actual.items():
        np.testing.assert_allclose(values, expected[name], rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.fixture(params=["fused", "in_parts"])
def batch_mode(request, monkeypatch):
    """With "in_parts", each batch's gradient is accumulated over blocks of five rows."""
    if request.param == "in_parts":
        monkeypatch.setattr(descent, "_MAX_FUSED_ROWS", 1)


ALL_OPTIONS = {"weight_decay": 0.03, "decoupled_weight_decay": 0.2, "clip_norm": 0.7}


@pytest.mark.usefixtures("batch_mode")
@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.7}, {"weight_decay": 0.03}, ALL_OPTIONS], ids=str)
@pytest.mark.parametrize("optimizer", [dp.Adam(0.02), dp.SGD(0.05), dp.SGD(0.05, 0.9, nesterov=True)], ids=str)
def test_training_updates_only_the_rows_of_each_batch_as_pytorch_does(device, optimizer, options):
    assert_parameters_close(*train_model(optimizer, options, device=device))


@pytest.mark.usefixtures("batch_mode")
@pytest.mark.parametrize("options", [{}, {"clip_norm": 0.7}], ids=str)
def test_float32_training_matches_pytorch(device, options):
    assert_parameters_close(*train_model(dp.Adam(0.02), options, device=device, dtype="float32"), 2e-5)


@pytest.mark.usefixtures("batch_mode")
def test_cuda_training_matches_pytorch(cuda):
    assert_parameters_close(*train_model(dp.Adam(0.02), ALL_OPTIONS, epochs=1, row_count=17, device=cuda))


class ThreadGroup(ProcessGroup):
    """A rank of a group whose ranks are threads."""

    size = 2

    def __init__(self, rank, barrier, values):
        self.rank, self._barrier, self._values = rank, barrier, values

    def all_gather(self, value):
        self._values[self.rank] = value
        self._barrier.wait()
        values = list(self._values)
        self._barrier.wait()
        return values

    def broadcast_object(self, value):
        return self.all_gather(value)[0]

    def all_reduce_sum(self, device, buffer, scalar=0.0):
        buffer[:] = sum(self.all_gather(buffer.copy()))
        return sum(self.all_gather(scalar))


def test_each_rank_updates_the_rows_that_any_rank_read():
    pytest.importorskip("torch")
    barrier, values = Barrier(ThreadGroup.size, timeout=120), [None] * ThreadGroup.size
    groups = [ThreadGroup(rank, barrier, values) for rank in range(ThreadGroup.size)]
    with ThreadPoolExecutor(len(groups)) as executor:
        first, second = executor.map(lambda group: train_model(dp.Adam(0.02), ALL_OPTIONS, group=group), groups)
    assert_parameters_close(*first)
    np.testing.assert_equal(second[0], first[0])


@pytest.mark.parametrize(
    ("value", "dtype"),
    [(40, "int64"), (40, "uint8"), (-1, "int8"), (-1.0, "float64"), (2.5, "float16"), (3.000000001, "float64"),
     (1e30, "float32"), (np.nan, "float64"), (np.inf, "float32")],
)  # fmt: skip
def test_invalid_index_error_names_the_layer_the_position_and_the_value(value, dtype):
    net, x = create_model([Sequential([EMBEDDING])], 3, dtype="float32").engine.net, np.zeros((100_000, 3), dtype)
    x[99_000, 2] = value
    with pytest.raises(ValueError, match="Embedding") as error:
        Samples.from_inputs(net, {}, x, "validation ")
    assert str(error.value) == (
        f"validation x has {str(value).replace('nan', 'NaN')} in row 99000, column 2, but layers[0][0] (Embedding) "
        "has level_counts[0]=40: expected an integer from 0 to 39."
    )


def test_scaled_index_column_is_rejected():
    net, x = create_model([EMBEDDING], 3).engine.net, create_inputs()
    Samples.from_inputs(net, {"input_shift": np.array([0, 5, 0]), "input_factor": np.array([1, 2, 1])}, x)
    with pytest.raises(ValueError, match=r"\(Embedding\) reads column 2 as an index, but the network scales it"):
        Samples.from_inputs(net, {"input_shift": np.zeros(3), "input_factor": np.array([1, 1, 2])}, x)


def test_sparse_inputs_are_rejected():
    with pytest.raises(ValueError, match=r"layers\[0\] \(Embedding\) needs dense inputs"):
        create_network([EMBEDDING, Dense(2)], 3).predict(csr_array(create_inputs()))


CALLS = {
    "fit": lambda net, x, y: net.fit(x, y, batch_size=4),
    "validation": lambda net, x, y: net.fit(x[:-1], y[:-1], validation=(x, y)),
    "batches": lambda net, x, y: net.fit([(x[:-1], y[:-1]), (x, y)]),
    "predict": lambda net, x, y: net.predict(x),
    "jacobian": lambda net, x, y: net.jacobian(x),
    "check_gradients": dp.check_gradients,
    **{name: getattr(dp.Network, name) for name in ("cost", "evaluate", "gradient", "backprop", "input_gradient")},
}


@pytest.mark.parametrize("call", CALLS)
def test_invalid_index_raises_before_any_weight_changes(call):
    net, x = create_network([EMBEDDING, Dense(2)], 3), create_inputs()
    x[-1, 0], before = 3, copy_parameters(net)
    with pytest.raises(ValueError, match=r"has 3.0 in row 36, column 0, but layers\[0\] \(Embedding\)"):
        CALLS[call](net, x, np.ones((len(x), 2)))
    np.testing.assert_equal(copy_parameters(net), before)


@pytest.mark.parametrize("optimizer", [dp.Adam(0.01), dp.LBFGS()], ids=["adam", "lbfgs"])
def test_fit_changes_neither_a_frozen_table_nor_unread_rows(optimizer):
    layers = [EMBEDDING, Dense(4), BatchNorm(), Dense(2)]
    net, x = create_network(layers, 3, frozen=["embeddings.1"]), create_inputs()
    before = copy_parameters(net)
    net.fit(x, x[:, :2], epochs=3, optimizer=optimizer)
    is_changed = {name: values != before[name] for name, values in copy_parameters(net).items()}
    assert not is_changed["embeddings.1"].any()
    np.testing.assert_array_equal(np.flatnonzero(is_changed["embeddings.0"].any(axis=1)), np.unique(x[:, 2]))


def test_embedding_after_another_layer_is_rejected():
    with pytest.raises(ValueError, match=r"layers\[1\] \(Embedding\) must be the first layer"):
        create_network([Dense(3), EMBEDDING, Dense(2)], 3)
