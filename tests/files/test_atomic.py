import errno
import os
import stat
import subprocess
import sys

import pytest

from deltaprop.files.atomic import open_atomic, validate_replaceable

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions, links and pipes")


@pytest.fixture
def existing_path(tmp_path):
    path = tmp_path / "model"
    path.write_bytes(b"old")
    return path


def write_file(path, content=b"new"):
    with open_atomic(path) as file:
        file.write(content)


def test_old_content_stays_until_the_block_ends(existing_path):
    with open_atomic(existing_path) as file:
        file.write(b"new")
        file.flush()
        assert existing_path.read_bytes() == b"old"
    assert existing_path.read_bytes() == b"new"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_interrupt_leaves_the_old_file_and_no_temporary_file(existing_path):
    with pytest.raises(KeyboardInterrupt), open_atomic(existing_path) as file:  # noqa: PT012
        file.write(b"new")
        raise KeyboardInterrupt
    assert existing_path.read_bytes() == b"old"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_full_disk_at_fsync_leaves_the_old_file(existing_path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        write_file(existing_path)
    assert existing_path.read_bytes() == b"old"
    assert list(existing_path.parent.iterdir()) == [existing_path]


def test_process_that_exits_while_writing_leaves_the_old_file(existing_path):
    script = """
import os, sys
from deltaprop.files.atomic import open_atomic
with open_atomic(sys.argv[1]) as file:
    file.write(b"new")
    file.flush()
    os._exit(9)
"""
    assert subprocess.run([sys.executable, "-c", script, existing_path], check=False).returncode == 9
    assert existing_path.read_bytes() == b"old"


@posix_only
def test_new_file_has_default_permissions(existing_path):
    write_file(existing_path.with_name("new"))
    assert existing_path.with_name("new").stat().st_mode == existing_path.stat().st_mode


@posix_only
def test_replaced_file_keeps_its_permissions(existing_path):
    existing_path.chmod(0o640)
    write_file(existing_path)
    assert stat.S_IMODE(existing_path.stat().st_mode) == 0o640


@posix_only
def test_symbolic_link_is_followed(existing_path):
    link = existing_path.with_name("latest")
    link.symlink_to(existing_path.name)
    write_file(link)
    assert link.is_symlink()
    assert existing_path.read_bytes() == b"new"


@posix_only
def test_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="Not a regular file"):
        write_file(tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("function", [write_file, validate_replaceable])
@pytest.mark.parametrize(("name", "error"), [("missing/model", FileNotFoundError), (".", IsADirectoryError)])
def test_error_names_the_callers_path(tmp_path, function, name, error):
    with pytest.raises(error) as error_info:
        function(tmp_path / name)
    assert error_info.value.filename == str(tmp_path / name)


def test_check_changes_nothing(existing_path):
    validate_replaceable(existing_path)
    validate_replaceable(existing_path.with_name("new"))
    assert existing_path.read_bytes() == b"old"
    assert list(existing_path.parent.iterdir()) == [existing_path]
