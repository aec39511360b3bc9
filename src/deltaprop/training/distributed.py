"""The processes that train one model together: this one only, unless the caller has set up `torch.distributed`."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, Self

from deltaprop.backends.device import Buffer, Device
from deltaprop.backends.ops import Array

_HINT = "Every rank must make the same calls on the same data. To fit on one rank, use `with deltaprop.alone():`."
# A rank's status names its next collective. Any other status is the size of an all-reduce.
_FAILED, _EXITING, _REDUCING_FLAG, _GATHERING, _BROADCASTING = range(-5, 0)

_is_disabled = ContextVar("is_disabled", default=False)


class ProcessGroup:
    """A single process. In a larger group every rank makes these calls, in the same order and inside `with group:`."""

    rank, size = 0, 1

    @property
    def writes_files(self) -> bool:
        """Whether this process saves models. Only inside `with group:` is rank 0 known to save the same one."""
        return True

    def __enter__(self) -> Self:
        """Within the block, an exception on one rank is raised on all."""
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        pass

    def get_shard(self, row_count: int) -> slice:
        """Return this rank's part of `row_count` rows, which may be empty."""
        return slice(row_count * self.rank // self.size, row_count * (self.rank + 1) // self.size)

    def all_reduce_sum(self, device: Device, buffer: Buffer, scalar: float = 0.0) -> float:
        """Sum the ranks' buffers in place, and return the sum of their scalars."""
        return scalar

    def all_reduce_any(self, flag: bool) -> bool:
        return flag

    def all_gather[T](self, value: T) -> list[T]:
        return [value]

    def broadcast_object[T](self, value: T) -> T:
        """Return the value of rank 0."""
        return value

    def check_ranks_match(self, properties: Mapping[str, object]) -> None:
        """Raise a `ValueError` that names the first property in which some rank differs from rank 0."""
        first, *others = self.all_gather(properties)
        for rank, other in enumerate(others, 1):
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    values = f"{first.get(name)} on rank 0, and {other.get(name)} on rank {rank}"
                    raise ValueError(f"The ranks differ in {name}: {values}. {_HINT}")


SINGLE_PROCESS = ProcessGroup()


class _TorchProcessGroup(ProcessGroup):
    """Each collective starts with a fixed-size exchange of statuses, which a failed rank can join at any point.

    Ctrl-C is deferred to the next status exchange, because between that and its collective it would block the others.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size, self._torch = rank, size, sys.modules["torch"]
        self._dist = self._torch.distributed
        self._depth = 0
        self._deferred_signals: list[signal.Signals] = []
        self._interrupted = self._failure_is_known = False

    @property
    def writes_files(self) -> bool:
        return not (self.rank and self._depth)

    def __enter__(self) -> Self:
        if not self._depth:
            signals = signal.SIGINT, signal.SIGTERM
            self._deferred_signals = [
                signal_number
                for signal_number in signals
                if signal.getsignal(signal_number) is signal.default_int_handler
            ]
            for signal_number in self._deferred_signals:
                signal.signal(signal_number, self._defer_interrupt)
        self._depth, self._failure_is_known = self._depth + 1, False
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is None:
                self._synchronize_status(_EXITING)
            elif not self._failure_is_known:
                self._synchronize_status(_FAILED, error=error)
        finally:
            self._depth -= 1
            for signal_number in () if self._depth else self._deferred_signals:
                signal.signal(signal_number, signal.default_int_handler)
        if self._interrupted and not self._depth:
            self._interrupted = False
            if error is None:
                raise KeyboardInterrupt

    def _defer_interrupt(self, *_: object) -> None:
        if self._interrupted:  # A second interrupt is raised at once.
            self._failure_is_known = True
            raise KeyboardInterrupt
        self._interrupted = True

    def all_reduce_sum(self, device: Device, buffer: Buffer, scalar: float = 0.0) -> float:
        total = self._synchronize_status(buffer.size, scalar)
        self._run_collective(device.all_reduce, buffer)
        return total

    def all_reduce_any(self, flag: bool) -> bool:
        return self._synchronize_status(_REDUCING_FLAG, flag) > 0

    def all_gather[T](self, value: T) -> list[T]:
        self._synchronize_status(_GATHERING)
        return self._gather_objects(value)

    def broadcast_object[T](self, value: T) -> T:
        self._synchronize_status(_BROADCASTING)
        objects = [value]
        self._run_collective(self._dist.broadcast_object_list, objects)
        return objects[0] if self.rank else value

    @property
    def _device(self) -> str:
        """NCCL reads only the memory of a GPU."""
        return "cpu" if "cpu:" in self._dist.get_backend_config() else "cuda"

    def _gather_objects[T](self, value: T) -> list[T]:
        values = [value] * self.size
        self._run_collective(self._dist.all_gather_object, values, value)
        return values

    def _synchronize_status(self, status: int, scalar: float = 0.0, error: BaseException | None = None) -> float:
        """Return the sum of the ranks' scalars if all have the same status. Otherwise raise the failed rank's error."""
        if self._interrupted and error is None:
            try:
                self._synchronize_status(_FAILED, error=KeyboardInterrupt())
            finally:
                self._interrupted = False
            raise KeyboardInterrupt
        message = self._torch.tensor([status, scalar], dtype=self._torch.float64, device=self._device)
        messages = message.new_empty((self.size, 2))
        self._run_collective(self._dist.all_gather, list(messages), message)
        statuses, scalars = zip(*messages.tolist(), strict=True)
        self._failure_is_known = _FAILED in statuses or len(set(statuses)) > 1
        if _FAILED in statuses:
            rank = statuses.index(_FAILED)
            remote_error = self._gather_objects(None if error is None else _make_picklable(error))[rank]
            if error is None and remote_error is not None:
                remote_error.add_note(f"Raised on rank {rank}.")
                raise remote_error
        elif self._failure_is_known:
            raise ValueError(f"The ranks called different collectives. {_HINT}")
        return float(sum(scalars))

    def _run_collective(self, collective: Callable[..., object], *arguments: object) -> None:
        try:
            collective(*arguments)
        except RuntimeError as error:
            self._failure_is_known = True
            raise ConnectionError(
                f"{collective.__name__} failed on rank {self.rank} of {self.size}: another rank exited or timed out."
            ) from error


def _make_picklable(error: BaseException) -> BaseException:
    try:
        copy: BaseException = pickle.loads(pickle.dumps(error))
    except Exception:  # noqa: BLE001 (Pickling runs the exception's own code.)
        return RuntimeError(repr(error))
    return copy


_get_torch_process_group = cache(_TorchProcessGroup)


def get_process_group() -> ProcessGroup:
    """Only the main thread joins the group, because the order of several threads' calls would differ between ranks."""
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (hasattr(dist, "is_initialized") and dist.is_initialized()):
        return SINGLE_PROCESS
    if _is_disabled.get() or threading.current_thread() is not threading.main_thread() or dist.get_world_size() == 1:
        return SINGLE_PROCESS
    return _get_torch_process_group(dist.get_rank(), dist.get_world_size())


@contextmanager
def alone() -> Iterator[None]:
    """Disable data parallelism for a block.

    Yields:
        Nothing. In the block, this process fits, saves and shows progress as if there were no process group.

    Examples:
        >>> with alone():
        ...     get_process_group().size
        1
    """
    token = _is_disabled.set(True)
    try:
        yield
    finally:
        _is_disabled.reset(token)


def write_on_rank_zero(
    path: str | os.PathLike[str], model_type: str, config: Mapping[str, Any], arrays: Mapping[str, Array]
) -> None:
    """Call `write_archive`, but in a distributed fit on rank 0 only. It is atomic, so ranks may use one path."""
    from deltaprop.serialization.archive import write_archive

    if get_process_group().writes_files:
        write_archive(path, model_type, config, arrays)
