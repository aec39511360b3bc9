"""Write a file so that a crash or a full disk leaves the old one intact."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` if the block ends without an exception.

    A symbolic link is followed, and an existing file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    temporary_path, file = _open_temporary_file(path)
    try:
        with file:
            if target.exists():
                shutil.copymode(target, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):  # A failed write has no file name.
            error.filename = os.fspath(path)
        raise
    finally:
        temporary_path.unlink(missing_ok=True)


def validate_replaceable(path: str | os.PathLike[str]) -> None:
    """Raise the `OSError` that entering `open_atomic(path)` would raise, without changing `path`."""
    temporary_path, file = _open_temporary_file(path)
    file.close()
    temporary_path.unlink()


def _open_temporary_file(path: str | os.PathLike[str]) -> tuple[Path, BinaryIO]:
    """Create a new file beside the target: a rename is atomic only within one file system."""
    target = Path(os.path.realpath(path))
    if target.is_dir():
        raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), os.fspath(path))
    if target.exists() and not target.is_file():  # The rename would destroy a device or a pipe.
        raise OSError(errno.EINVAL, "Not a regular file", os.fspath(path))
    temporary_path = target.with_name(f".deltaprop-{secrets.token_hex(8)}.tmp")
    try:
        return temporary_path, temporary_path.open("xb")  # Not `tempfile`, whose files only their owner can read.
    except OSError as error:
        error.filename = os.fspath(path)  # Report the caller's path, not the temporary one.
        raise
