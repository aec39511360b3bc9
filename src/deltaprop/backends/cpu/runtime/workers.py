"""The pool of worker threads."""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

_MAX_WORKERS = 1024  # The pool starts a thread only if none is idle.


def start_worker(execute: Callable[[int], object], thread_index: int) -> None:
    """Submit `execute(thread_index)`. If that fails, as at interpreter shutdown, the other threads steal its work."""
    with suppress(RuntimeError):
        _get_pool().submit(execute, thread_index)


@cache
def _get_pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_WORKERS, "deltaprop")


@cache
def get_timed_wait_handle() -> tuple[int, int]:
    """Return the addresses of `PyThread_acquire_lock_timed`, which needs no GIL, and of a permanently held lock."""
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    ctypes.pythonapi.PyThread_acquire_lock(ctypes.c_void_p(lock), 0)
    return ctypes.cast(ctypes.pythonapi.PyThread_acquire_lock_timed, ctypes.c_void_p).value or 0, lock


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_get_pool.cache_clear)
    os.register_at_fork(after_in_child=get_timed_wait_handle.cache_clear)
