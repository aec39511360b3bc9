"""Read an array from an IDX file (MNIST's format) or a `.npy` file."""

import gzip
import math
import os
import struct
import zlib
from io import BufferedIOBase, BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

_GZIP_MAGIC = b"\x1f\x8b"
_MAX_GZIP_RATIO = 1032  # The maximum compression ratio of deflate.
_IDX_DTYPES = {
    b"\0\0\x08": "u1",
    b"\0\0\x09": "i1",
    b"\0\0\x0b": ">i2",
    b"\0\0\x0c": ">i4",
    b"\0\0\x0d": ">f4",
    b"\0\0\x0e": ">f8",
}
_CHUNK_BYTES = 1 << 20


def read_array(path: str | os.PathLike[str]) -> NDArray[Any]:
    """Read an IDX file, optionally gzipped, or memory-map a `.npy` file. Nothing is unpickled.

    Args:
        path: The file. Its format is detected from its content.

    Returns:
        The array, which is read-only for a `.npy` file.

    Raises:
        ValueError: If the file is truncated, corrupt or in another format.
    """
    path = Path(path)
    if path.is_fifo():  # Its size is 0, so it would be reported as truncated.
        raise ValueError(f"{path} is a pipe. Save the data to a file first; an IDX file may stay gzipped.")
    file_size = path.stat().st_size
    with path.open("rb") as file:
        magic = file.peek(len(npy.MAGIC_PREFIX))
        if magic.startswith(npy.MAGIC_PREFIX):
            return _map_npy(path, file, file_size)
        if not magic.startswith(_GZIP_MAGIC):
            return _read_idx(path, file, max_bytes=file_size)
        try:
            with gzip.GzipFile(fileobj=file) as gzip_file:
                return _read_idx(path, gzip_file, max_bytes=file_size * _MAX_GZIP_RATIO)
        except EOFError:
            raise ValueError(f"{path} is truncated: its gzip stream has no end.") from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a corrupt gzip file: {error}.") from None


def _read_idx(path: Path, file: BufferedIOBase, max_bytes: int) -> NDArray[Any]:
    magic = file.read(4)  # 0, 0, the dtype code, ndim
    if len(magic) < 4 or magic[:3] not in _IDX_DTYPES:
        raise ValueError(f"{path} is neither an IDX file (gzipped or not) nor an uncompressed .npy file.")
    dtype, ndim = np.dtype(_IDX_DTYPES[magic[:3]]), magic[3]
    shape_bytes = file.read(4 * ndim)
    if len(shape_bytes) < 4 * ndim:
        raise ValueError(f"{path} is truncated within its header.")
    shape = struct.unpack(f">{ndim}I", shape_bytes)
    byte_count = _compute_byte_count(path, shape, dtype)
    if byte_count > max_bytes:
        raise _create_size_error(path, shape, dtype, is_truncated=True)

    # Allocate only for the bytes that are read, and read to EOF, where gzip checks its CRC.
    data = bytearray()
    while len(data) <= byte_count and (chunk := file.read(_CHUNK_BYTES)):
        data += chunk
    if len(data) != byte_count:
        raise _create_size_error(path, shape, dtype, is_truncated=len(data) < byte_count)
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _map_npy(path: Path, file: BufferedIOBase, file_size: int) -> NDArray[Any]:
    header = BytesIO(file.read(_CHUNK_BYTES))  # NumPy would allocate any declared header length.
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(header)
    except (ValueError, TypeError, SyntaxError, TokenError):  # The header is a Python literal.
        raise ValueError(f"{path} is truncated or corrupt within its .npy header.") from None
    if dtype.hasobject:
        raise ValueError(
            f"{path} contains pickled Python objects, which could run code. Save numbers or strings instead."
        )
    byte_count, offset = _compute_byte_count(path, shape, dtype), header.tell()
    if offset + byte_count != file_size:
        raise _create_size_error(path, shape, dtype, is_truncated=file_size < offset + byte_count)
    return np.memmap(path, dtype, mode="r", offset=offset, shape=shape, order="F" if fortran_order else "C")


def _compute_byte_count(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any]) -> int:
    try:
        np.broadcast_to(np.empty((), dtype), shape)  # NumPy validates the shape without allocating it.
    except (ValueError, TypeError):
        raise ValueError(f"{path} is corrupt: its header declares the invalid shape {shape}.") from None
    return math.prod(shape) * dtype.itemsize


def _create_size_error(path: Path, shape: tuple[int, ...], dtype: np.dtype[Any], *, is_truncated: bool) -> ValueError:
    cause, amount = ("is truncated or corrupt", "less") if is_truncated else ("is corrupt", "more")
    return ValueError(f"{path} {cause}: it has {amount} data than its header's {dtype.name} array of shape {shape}.")
