"""A loader around a one-pass source loses no row when a fit stops."""

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.estimators.autoencoder.batches import ActivationSource

ROW_COUNT = 12_000
ROWS = np.column_stack([np.arange(ROW_COUNT), np.random.default_rng(0).normal(size=(ROW_COUNT, 3))]).astype("f4")

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def create_loader(iter_batches):
    data = pytest.importorskip("torch.utils.data")
    dataset = type("Batches", (data.IterableDataset,), {"__iter__": lambda _: iter_batches()})()
    return data.DataLoader(dataset, batch_size=None)


@pytest.fixture(params=["returns the generator", "delegates to the generator"])
def one_pass_loader(request):
    batches = (batch for batch in np.split(ROWS, 120))

    def iter_batches():
        yield from batches  # Closing this generator closes `batches`.

    return create_loader((lambda: batches) if request.param == "returns the generator" else iter_batches)


@pytest.fixture(params=[None, 1 << 16, 1 << 30], ids=["unwrapped", "small buffer", "large buffer"])
def open_reader(request):
    return lambda loader: dp.Activations(loader, buffer_bytes=request.param) if request.param else loader


@pytest.fixture
def model():
    return dp.SparseAutoencoder(8, dp.TopK(2), batch_size=70, log_every=13, warm_start=True, random_state=0)


@pytest.fixture
def trained_ids(monkeypatch):
    """The first column of each row that was trained on."""
    ids, advance_cursor = [], ActivationSource.advance_cursor

    def record_rows(self, state, chunk, report):
        ids.extend(chunk.samples.x[chunk.order, 0].astype(int).tolist())
        return advance_cursor(self, state, chunk, report)

    monkeypatch.setattr(ActivationSource, "advance_cursor", record_rows)
    return ids


def test_stops_by_a_callback_lose_no_row(model, one_pass_loader, open_reader, trained_ids):
    source = open_reader(one_pass_loader)
    for batch_size in 70, 70, 33, 128:
        model.set_params(batch_size=batch_size, callbacks=[lambda _: True]).fit(source)
    assert len(trained_ids) < ROW_COUNT / 2
    model.set_params(callbacks=None).fit(source)
    assert sorted(trained_ids) == list(range(ROW_COUNT))


def test_max_rows_loses_no_row(model, one_pass_loader, open_reader, trained_ids):
    source = open_reader(one_pass_loader)
    for max_rows in 700, 1234, 9001, ROW_COUNT:
        model.set_params(max_rows=max_rows).fit(source)
    assert sorted(trained_ids) == list(range(ROW_COUNT))


def test_loader_that_reshuffles_completes_its_stopped_pass(model, open_reader, trained_ids):
    rng = np.random.default_rng(0)
    source = open_reader(create_loader(lambda: iter(np.split(rng.permutation(ROWS), 120))))
    model.set_params(max_iter=2, callbacks=[lambda _: True]).fit(source)
    model.set_params(callbacks=None).fit(source)
    assert np.bincount(trained_ids).tolist() == [2] * ROW_COUNT
