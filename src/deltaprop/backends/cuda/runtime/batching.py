"""Dynamic batching: one thread executes the concurrent calls of several threads together."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from threading import Condition

_BATCH_TIMEOUT_SECONDS = 0.05

type BatchFunction[Call, Result] = Callable[[Sequence[Call]], Sequence[Result]]


class CallBatcher[Call, Result]:
    """A batch starts when the expected number of calls is pending, or after a timeout without a new call.

    The expected number is that of the calls running or pending when the previous batch ended. So a single thread never
    waits, and threads that start one by one are batched from their second call on.
    """

    def __init__(self) -> None:
        self._condition = Condition()
        self._pending: dict[Future[Result], Call] = {}
        self._expected_count, self._is_running = 1, False

    def submit_call(self, call: Call, run_batch: BatchFunction[Call, Result]) -> Result:
        """Block for the result. `run_batch` returns one for each call, and its exception is raised in every caller."""
        future: Future[Result] = Future()
        with self._condition:
            self._pending[future] = call
            self._condition.notify_all()
            try:
                batch = self._collect_batch(future)
            except BaseException:
                self._pending.pop(future, None)
                # The running batch may be writing to this call's arrays.
                self._condition.wait_for(lambda: future.done() or not self._is_running)
                raise
        if batch:
            self._execute_batch(batch, run_batch)
        return future.result()

    def _collect_batch(self, future: Future[Result]) -> dict[Future[Result], Call]:
        """Return the batch that this thread must execute, or an empty one if another thread completed `future`."""
        timed_out = False
        while not future.done():
            if self._is_running:
                timed_out = not self._condition.wait()
            elif not timed_out and len(self._pending) < self._expected_count:
                timed_out = not self._condition.wait(_BATCH_TIMEOUT_SECONDS)
            else:
                batch, self._pending, self._is_running = self._pending, {}, True
                return batch
        return {}

    def _execute_batch(self, batch: dict[Future[Result], Call], run_batch: BatchFunction[Call, Result]) -> None:
        results: Sequence[Result] = ()
        try:
            results = run_batch(list(batch.values()))
        except BaseException as error:
            for future in batch:
                future.set_exception(error)
            raise
        finally:
            with self._condition:
                for future, result in zip(batch, results, strict=False):
                    future.set_result(result)
                self._expected_count, self._is_running = len(batch) + len(self._pending), False
                self._condition.notify_all()
