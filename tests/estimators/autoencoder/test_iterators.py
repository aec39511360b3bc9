"""A fit that stops early must leave every unused row of an iterator to the next fit."""

import contextlib

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.estimators.autoencoder.batches import ActivationSource

ROW_COUNT, BATCH_ROWS = 12_000, 600
ROWS = np.column_stack([np.arange(ROW_COUNT), np.random.default_rng(0).normal(size=(ROW_COUNT, 3))]).astype("f4")


class Producer:
    """An iterator that reuses one array. Before batch `failure_index`, it returns or raises `failure` once."""

    def __init__(self, failure=None, failure_index=15):
        self._index, self._batch = 0, np.empty((BATCH_ROWS, 4), "f4")
        self._failures = {} if failure is None else {failure_index: failure}

    def __iter__(self):
        return self

    def __next__(self):
        if (failure := self._failures.pop(self._index, None)) is not None:
            if isinstance(failure, BaseException):
                raise failure
            return failure
        if self._index * BATCH_ROWS == ROW_COUNT:
            raise StopIteration
        self._batch[...] = ROWS[self._index * BATCH_ROWS :][:BATCH_ROWS]
        self._index += 1
        return self._batch


@pytest.fixture
def trained_ids(monkeypatch):
    """The first column of each row that was trained on."""
    ids, advance = [], ActivationSource.advance_cursor

    def record_rows(self, state, chunk, report):
        ids.extend(chunk.samples.x[chunk.order, 0].astype(int).tolist())
        return advance(self, state, chunk, report)

    monkeypatch.setattr(ActivationSource, "advance_cursor", record_rows)
    return ids


@pytest.fixture(params=[None, 1 << 16, 1 << 30], ids=["unwrapped", "small buffer", "large buffer"])
def wrap(request):
    return lambda batches: dp.Activations(batches, buffer_bytes=request.param) if request.param else batches


@pytest.fixture
def model():
    return dp.SparseAutoencoder(8, dp.TopK(2), batch_size=70, log_every=13, warm_start=True, random_state=0)


def assert_each_row_was_trained_on_once(model, trained_ids):
    assert sorted(trained_ids) == list(range(ROW_COUNT))
    assert model.history_.rows[-1] == ROW_COUNT


def test_repeated_stops_by_a_callback_lose_no_row(model, wrap, trained_ids):
    source = wrap(Producer())
    for batch_size in 70, 33, 128:
        model.set_params(batch_size=batch_size, callbacks=[lambda _: True]).fit(source)
    assert len(trained_ids) < ROW_COUNT / 2
    assert_each_row_was_trained_on_once(model.set_params(callbacks=None).fit(source), trained_ids)


def test_max_rows_loses_no_row(model, wrap, trained_ids):
    source = wrap(Producer())
    for max_rows in 1234, 9001, ROW_COUNT:
        model.set_params(max_rows=max_rows).fit(source)
    assert_each_row_was_trained_on_once(model, trained_ids)


@pytest.mark.parametrize("failure_index", [2, 17], ids=["in the lookahead", "in training"])
@pytest.mark.parametrize(
    "failure",
    [KeyboardInterrupt(), OSError("disk"), np.full((5, 4), np.nan), np.ones((5, 9))],
    ids=["interrupt", "error", "NaN", "width"],
)
def test_failure_of_the_producer_loses_no_row(model, wrap, trained_ids, failure, failure_index):
    source = wrap(Producer(failure, failure_index))
    with pytest.raises(type(failure) if isinstance(failure, BaseException) else ValueError):
        model.fit(source)
    assert_each_row_was_trained_on_once(model.fit(source), trained_ids)


@pytest.mark.parametrize("step_count", [0, 30, 160])
def test_interrupt_of_a_training_step_loses_no_row(model, wrap, trained_ids, monkeypatch, step_count):
    source, advance = wrap(Producer()), ActivationSource.advance_cursor

    def advance_or_interrupt(self, state, chunk, report):
        if state.cursor.steps + len(chunk.factors) > step_count:
            raise KeyboardInterrupt
        return advance(self, state, chunk, report)

    with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
        patch.setattr(ActivationSource, "advance_cursor", advance_or_interrupt)
        model.fit(source)
    assert len(trained_ids) <= 70 * step_count
    assert_each_row_was_trained_on_once(model.fit(source), trained_ids)


def test_rows_of_a_generator_that_raised_are_trained_on(model, wrap, trained_ids):
    def generate_batches():
        yield from Producer()
        raise OSError

    source = wrap(generate_batches())
    with pytest.raises(OSError):  # noqa: PT011
        model.fit(source)
    assert_each_row_was_trained_on_once(model.fit(source), trained_ids)
