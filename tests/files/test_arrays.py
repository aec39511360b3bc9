import gzip
import io
import os
import struct
import tracemalloc

import numpy as np
import pytest

from deltaprop import read_array


def encode_idx_header(code, *shape):
    return struct.pack(f">xxBB{len(shape)}I", code, len(shape), *shape)


def encode_npy_header(*shape):
    file = io.BytesIO()
    np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    return file.getvalue()


IDX = encode_idx_header(0x08, 2, 3) + bytes(range(6))
NPY = encode_npy_header(2, 3) + struct.pack("<6d", *range(6))
for_each_format = pytest.mark.parametrize(
    "content", [IDX, gzip.compress(IDX, mtime=0), NPY], ids=["idx", "gzip", "npy"]
)


@pytest.fixture
def read_content(tmp_path):
    def read_content(content):
        path = tmp_path / "data.txt"  # The suffix does not indicate the format.
        path.write_bytes(content)
        return np.array(read_array(path))

    return read_content


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("code", "type_code", "values"),
    [
        (0x08, "B", [0, 1, 128, 255]),
        (0x09, "b", [0, 1, -128, 127]),
        (0x0B, "h", [0, 1, -300, 32767]),
        (0x0C, "i", [0, 1, -70000, 2**31 - 1]),
        (0x0D, "f", [0, 1, -0.25, 2.0**100]),
        (0x0E, "d", [0, 1, -0.1, 1e300]),
    ],
)
def test_every_idx_type_is_read_in_native_byte_order(read_content, compress, code, type_code, values):
    array = read_content(compress(encode_idx_header(code, 2, 1, 2) + struct.pack(f">4{type_code}", *values)))
    np.testing.assert_array_equal(array, np.array(values, type_code).reshape(2, 1, 2), strict=True)


def test_idx_file_of_several_megabytes_is_read_completely(read_content):
    pixels = np.random.default_rng(0).integers(256, size=(3000, 28, 28), dtype=np.uint8)
    np.testing.assert_array_equal(read_content(encode_idx_header(0x08, *pixels.shape) + pixels.tobytes()), pixels)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3),
        np.arange(6).reshape(2, 3).T,
        np.array(["cat", "été"]),
        np.empty((0, 3)),
        np.ones(()),
    ],
    ids=["rows", "columns", "strings", "empty", "scalar"],
)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy_file_is_mapped_read_only(tmp_path, array, version):
    with (tmp_path / "a").open("wb") as file:
        np.lib.format.write_array(file, array, version)
    memmap = read_array(tmp_path / "a")
    assert isinstance(memmap, np.memmap)
    assert not memmap.flags.writeable
    np.testing.assert_array_equal(memmap, array, strict=True)


def test_pickled_objects_raise(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"a": 1}]))
    with pytest.raises(ValueError, match="a.npy contains pickled"):
        read_array(tmp_path / "a.npy")


@pytest.mark.parametrize("content", [b"", b"a,b\n1,2\n", b"\0\0\x07\x01\0\0\0\0", gzip.compress(NPY)])
def test_other_formats_raise(read_content, content):
    with pytest.raises(ValueError, match="data.txt is neither an IDX file"):
        read_content(content)


@for_each_format
def test_every_truncation_is_reported_as_truncated(read_content, content):
    for length in range(6, len(content)):  # Shorter ones have lost their magic number.
        with pytest.raises(ValueError, match="data.txt is truncated"):
            read_content(content[:length])


@for_each_format
def test_trailing_bytes_raise(read_content, content):
    with pytest.raises(ValueError, match="corrupt"):
        read_content(content + b"more")


def test_corrupt_value_in_a_gzip_file_raises(read_content):
    compressed = gzip.compress(IDX, compresslevel=0)
    with pytest.raises(ValueError, match="corrupt gzip file"):
        read_content(compressed.replace(bytes(range(6)), bytes(6)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")  # From parsing a corrupt header.
@for_each_format
def test_corrupt_byte_gives_a_complete_array_or_a_one_line_error(read_content, content):
    rng = np.random.default_rng(0)
    for _ in range(500):
        corrupted = bytearray(content)
        corrupted[rng.integers(len(content))] = rng.integers(256)
        try:
            array = read_content(corrupted)
        except ValueError as error:
            assert "data.txt" in str(error)  # noqa: PT017
            assert "\n" not in str(error)  # noqa: PT017
        else:
            assert array.shape == (2, 3)


@pytest.mark.parametrize(
    "content",
    [
        encode_idx_header(0x0E, 2**30),
        encode_idx_header(0x08, *[2**32 - 1] * 3),
        encode_idx_header(0x08, 0, *[2**32 - 1] * 3),
        encode_idx_header(0x08, *[1] * 255) + b"x",
        gzip.compress(encode_idx_header(0x08, 2**30, 2**10) + bytes(2**24)),
        gzip.compress(encode_idx_header(0x08, 2**26) + bytes(2**17), compresslevel=0),
        gzip.compress(IDX + bytes(2**24)),
        encode_npy_header(2**30),
        encode_npy_header(2**62, 2**62),
        encode_npy_header(10**30),
        encode_npy_header(-2, -3) + bytes(48),
        b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}",
    ],
    ids=lambda content: f"{len(content)} bytes",
)
def test_invalid_declared_size_raises_without_allocating(read_content, content):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="data.txt is .*corrupt"):
            read_content(content)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 2**23


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipe_is_not_reported_as_corrupt(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="is a pipe"):
        read_array(tmp_path / "pipe")
