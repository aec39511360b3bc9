"""Serialise the training calls on one model."""

from __future__ import annotations  # threading.RLock is a factory function at run time.

import os
import threading
from weakref import WeakValueDictionary

# Keyed by id(model). An entry exists only while a call holds or awaits its lock, and that call keeps the model alive.
_locks: WeakValueDictionary[int, threading.RLock] = WeakValueDictionary()
_registry_lock = threading.Lock()


def get_training_lock(model: object) -> threading.RLock:
    """Return the reentrant lock of `model`, for `with get_training_lock(self):` around a training call.

    The lock is not stored in the model, so pickles, copies and clones neither contain nor share it.
    """
    with _registry_lock:
        return _locks.setdefault(id(model), threading.RLock())


def _reset_locks() -> None:
    """A forked child has none of the threads that held the parent's locks."""
    global _registry_lock  # noqa: PLW0603
    _registry_lock = threading.Lock()
    _locks.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_locks)
