import os

import pytest

from deltaprop.backends.cpu.codegen.cache import load_or_compile

pytestmark = pytest.mark.skipif(os.name != "posix", reason="Requires POSIX owners and permission bits.")


@pytest.fixture
def cache_file(monkeypatch, tmp_path):
    """A valid cache file named "kernel" that holds b"cached"."""
    monkeypatch.setenv("DELTAPROP_CACHE_DIR", str(tmp_path / "cache"))
    load_or_compile("kernel", lambda: b"cached")
    assert load_or_compile("kernel", lambda: b"compiled") == b"cached"
    return tmp_path / "cache" / "kernel"


@pytest.mark.parametrize("mode", [0o620, 0o602])
def test_file_writable_by_others_is_ignored_and_replaced(cache_file, mode):
    cache_file.chmod(mode)
    assert load_or_compile("kernel", lambda: b"compiled") == b"compiled"
    assert load_or_compile("kernel", lambda: b"compiled again") == b"compiled"


@pytest.mark.parametrize("mode", [0o770, 0o707, 0o1777])
def test_directory_writable_by_others_is_neither_read_nor_written(cache_file, mode):
    content = cache_file.read_bytes()
    cache_file.parent.chmod(mode)
    assert load_or_compile("kernel", lambda: b"compiled") == b"compiled"
    assert [path.read_bytes() for path in cache_file.parent.iterdir()] == [content]


def test_cache_written_by_another_user_is_ignored(cache_file, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: cache_file.stat().st_uid + 1)
    assert load_or_compile("kernel", lambda: b"compiled") == b"compiled"


@pytest.mark.parametrize("is_directory", [False, True])
def test_file_or_directory_owned_by_another_user_is_ignored(cache_file, is_directory):
    if os.geteuid() != 0:
        pytest.skip("Only root can change a file's owner.")
    os.chown(cache_file.parent if is_directory else cache_file, 12345, -1)
    assert load_or_compile("kernel", lambda: b"compiled") == b"compiled"


def test_renamed_file_is_ignored(cache_file):
    cache_file.rename(cache_file.with_name("other"))
    assert load_or_compile("other", lambda: b"compiled") == b"compiled"


def test_cache_is_reused_under_a_permissive_umask(monkeypatch, tmp_path):
    monkeypatch.setenv("DELTAPROP_CACHE_DIR", str(tmp_path / "cache"))
    previous_umask = os.umask(0)
    try:
        load_or_compile("kernel", lambda: b"cached")
    finally:
        os.umask(previous_umask)
    assert load_or_compile("kernel", lambda: b"compiled") == b"cached"
