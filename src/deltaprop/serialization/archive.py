"""One safetensors file of named arrays and JSON metadata, with a checksum.

The JSON is a single metadata entry, because safetensors writes several in random order and equal models should
give equal bytes. It starts with the checksum, which is therefore at a fixed offset: the SHA-256 of every other byte.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from deltaprop.files.atomic import open_atomic
from deltaprop.serialization.migrations import FORMAT_VERSION, migrate_state

# Layout: the header's length | the header, which is the signature, the checksum and more JSON | the arrays' bytes.
_HEADER_START = 8
_SIGNATURE = rb'{"__metadata__":{"deltaprop":"{\"checksum\":\"'
_CHECKSUM_DIGITS = 64
_CHECKSUM_START = _HEADER_START + len(_SIGNATURE)
_CHECKSUM_END = _CHECKSUM_START + _CHECKSUM_DIGITS

_TRUNCATED = "is truncated. Copy or save the model again."
_MODIFIED = "has changed since it was saved: it fails its checksum. Copy or save the model again."
_NOT_A_MODEL = "is not a deltaprop model file."


class Archive(NamedTuple):
    """The contents of a model file."""

    model_type: str
    config: dict[str, Any]
    arrays: dict[str, NDArray[Any]]


def write_archive(
    path: str | os.PathLike[str], model_type: str, config: Mapping[str, Any], arrays: Mapping[str, NDArray[Any]]
) -> None:
    """Replace `path` atomically with a file of `arrays` and `config`, which must be JSON-serializable."""
    description = {
        "checksum": "0" * _CHECKSUM_DIGITS,
        "version": FORMAT_VERSION,
        "model_type": model_type,
        "config": dict(config),
    }
    # safetensors copies an array's memory directly, ignoring its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    metadata = {"deltaprop": json.dumps(description, separators=(",", ":"))}
    content = memoryview(safetensors.numpy.save(contiguous, metadata))
    with open_atomic(path) as file:
        file.writelines([content[:_CHECKSUM_START], _compute_checksum(content), content[_CHECKSUM_END:]])


def read_archive(path: str | os.PathLike[str]) -> Archive:
    """Read a file of `write_archive` into memory. It runs no code from the file, and keeps nothing open or mapped.

    Raises `ValueError` if the file is truncated, modified, of a newer format or not a model file.
    """
    try:
        return _parse_archive(_read_if_signature_matches(Path(path)))
    except _InvalidFileError as error:
        raise ValueError(f"{os.fspath(path)} {error}") from None


class _InvalidFileError(Exception):
    """A message that `read_archive` prefixes with the path."""


def _compute_checksum(content: memoryview) -> bytes:
    digest = hashlib.sha256(content[:_CHECKSUM_START])
    digest.update(content[_CHECKSUM_END:])
    return digest.hexdigest().encode()


def _read_if_signature_matches(path: Path) -> bytes:
    """Read the whole file, but only if its signature matches: an unrelated file may be huge."""
    with path.open("rb") as file:
        start = file.read(_CHECKSUM_START)
        if len(start) <= _HEADER_START:
            raise _InvalidFileError(f"is truncated, or is not a deltaprop model file: it has only {len(start)} bytes.")
        signature = start[_HEADER_START:]
        if _SIGNATURE.startswith(signature):
            return path.read_bytes() if file.seekable() else start + file.read()
    wrong_bytes = sum(found != expected for found, expected in zip(signature, _SIGNATURE, strict=False))
    raise _InvalidFileError(_MODIFIED if wrong_bytes == 1 and len(signature) == len(_SIGNATURE) else _NOT_A_MODEL)


def _parse_archive(content: bytes) -> Archive:
    header_end = _HEADER_START + int.from_bytes(content[:_HEADER_START], "little")
    if len(content) < header_end:
        # JSON has no zero bytes and arrays nearly always do, so a zero byte means that the length field is corrupt.
        raise _InvalidFileError(_MODIFIED if b"\0" in content[_HEADER_START:] else _TRUNCATED)
    try:
        header = json.loads(content[_HEADER_START:header_end])
        description = json.loads(header.pop("__metadata__")["deltaprop"])
        if description["version"] > FORMAT_VERSION:  # Before the checksum, which a later format may redefine.
            raise _InvalidFileError(
                f"has format version {description['version']}, which is newer than this deltaprop reads "
                f"({FORMAT_VERSION}). Upgrade deltaprop."
            )
        if content[_CHECKSUM_START:_CHECKSUM_END] != _compute_checksum(memoryview(content)):
            data_size = max((entry["data_offsets"][1] for entry in header.values()), default=0)
            raise _InvalidFileError(_TRUNCATED if len(content) < header_end + data_size else _MODIFIED)
        model_type, config = description["kind" if description["version"] == 1 else "model_type"], description["config"]
        if not isinstance(model_type, str) or not isinstance(config, dict):
            raise _InvalidFileError(_NOT_A_MODEL)
        arrays = safetensors.numpy.load(content)
        return Archive(model_type, *migrate_state(model_type, config, arrays, description["version"]))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, safetensors.SafetensorError):
        raise _InvalidFileError(_MODIFIED) from None
