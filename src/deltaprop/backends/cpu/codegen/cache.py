"""The disk cache of compiled kernels. A file holds the SHA-256 of its name and object code, then the object code."""

import logging
import os
import stat
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from platformdirs import user_cache_path

from deltaprop.files.atomic import open_atomic

logger = logging.getLogger(__name__)


def load_or_compile(name: str, compile_object: Callable[[], bytes]) -> bytes:
    """Return the cached object code for `name`, or compile and store it. A corrupt or unusable cache is ignored."""
    if (directory := _prepare_directory()) is None:
        return compile_object()
    with suppress(OSError), (directory / name).open("rb") as cached_file:
        content = cached_file.read() if _is_trusted(os.fstat(cached_file.fileno())) else b""
        if content[:32] == sha256(name.encode() + content[32:]).digest():
            return content[32:]
    object_code = compile_object()
    with suppress(OSError), open_atomic(directory / name) as file:
        Path(file.name).chmod(0o600)
        file.write(sha256(name.encode() + object_code).digest() + object_code)
    return object_code


def _prepare_directory() -> Path | None:
    """Create the cache directory if necessary. Return None if it is unavailable or untrusted."""
    with suppress(OSError, RuntimeError):  # RuntimeError: the user has no home directory.
        directory = Path(os.environ.get("DELTAPROP_CACHE_DIR") or user_cache_path("deltaprop"))
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_trusted(directory.stat()):
            return directory
        logger.info("Ignoring the kernel cache %s: another user owns it or can write to it.", directory)
    return None


def _is_trusted(status: os.stat_result) -> bool:
    """Cached code is executed, so only the current user may be able to modify it. Windows has no POSIX owners."""
    return os.name != "posix" or (status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))
