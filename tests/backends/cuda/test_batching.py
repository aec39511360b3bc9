from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from deltaprop.backends.cuda.runtime import batching
from deltaprop.backends.cuda.runtime.batching import CallBatcher


def wait_until_pending(batcher, count):
    with batcher._condition:
        assert batcher._condition.wait_for(lambda: len(batcher._pending) == count, 60)


def test_calls_during_a_batch_form_the_next_batch_and_an_absent_thread_times_out(monkeypatch):
    monkeypatch.setattr(batching, "_BATCH_TIMEOUT_SECONDS", 60)
    batcher, batches, started = CallBatcher(), [], Event()

    def run_batch(calls):
        batches.append(sorted(calls))
        if not started.is_set():
            started.set()
            wait_until_pending(batcher, 2)
        return [-call for call in calls]

    with ThreadPoolExecutor(3) as pool:
        first = pool.submit(lambda: [batcher.submit_call(call, run_batch) for call in (1, 2)])
        started.wait(60)
        others = [pool.submit(batcher.submit_call, call, run_batch) for call in (3, 4)]
        assert [future.result() for future in (first, *others)] == [[-1, -2], -3, -4]
    monkeypatch.setattr(batching, "_BATCH_TIMEOUT_SECONDS", 0)
    assert batcher.submit_call(5, run_batch) == -5
    assert batches == [[1], [2, 3, 4], [5]]


def test_exception_is_raised_in_every_call_of_its_batch_and_not_in_the_next_batch(monkeypatch):
    monkeypatch.setattr(batching, "_BATCH_TIMEOUT_SECONDS", 60)
    batcher = CallBatcher()
    batcher._expected_count = 2
    with ThreadPoolExecutor(2) as pool:
        for future in [pool.submit(batcher.submit_call, call, lambda calls: [1 / c for c in calls]) for call in (0, 1)]:
            with pytest.raises(ZeroDivisionError):
                future.result()
        assert list(pool.map(lambda call: batcher.submit_call(call, list), "ab")) == ["a", "b"]
