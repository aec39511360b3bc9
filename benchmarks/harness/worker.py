"""An object hosted in its own process, which isolates one library's threads and settings from another's."""

import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self

_hosted_object: Any = None  # Set only in a worker process.


class Worker:
    """Builds `factory(*arguments)` in a new process, which imports deltaprop from `source_directory` if it is set."""

    def __init__(self, factory: Callable[..., object], *arguments: Any, source_directory: Path | None = None) -> None:
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        if source_directory:
            self._executor.submit(_prepend_import_path, str(source_directory)).result()
        self._executor.submit(_create_hosted_object, factory, arguments).result()

    def call_method(self, name: str, *arguments: Any) -> Any:
        """Return the method's result, once the process is idle."""
        return self._executor.submit(_call_method, name, arguments).result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._executor.shutdown(cancel_futures=True)


def _prepend_import_path(directory: str) -> None:
    if "deltaprop" in sys.modules:
        raise RuntimeError(f"The worker imported deltaprop before {directory} was on sys.path.")
    sys.path.insert(0, directory)
    os.environ["PYTHONPATH"] = directory  # For subprocesses.


def _create_hosted_object(factory: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    global _hosted_object  # noqa: PLW0603
    _hosted_object = factory(*arguments)
    wait_until_idle()


def _call_method(name: str, arguments: tuple[Any, ...]) -> Any:
    result = getattr(_hosted_object, name)(*arguments)
    wait_until_idle()
    return result


def wait_until_idle(interval: float = 0.01, max_attempts: int = 100) -> None:
    """Wait for thread pools to stop spinning, so that they take no CPU time from the next sample."""
    for _ in range(max_attempts):
        start = time.process_time()
        time.sleep(interval)
        if time.process_time() - start < interval / 10:
            return
