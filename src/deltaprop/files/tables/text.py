"""Read a text file, gzipped or not, as chunks of complete lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import chardet
import numpy as np

from deltaprop.files.tables.cells import Source
from deltaprop.files.tables.options import warn

MAX_LINE_BYTES = 16 << 20
MAX_EMPTY_ROWS = 1 << 21  # Consecutive ones. A spreadsheet may export up to half as many.
MAX_EXPANSION_RATIO, MIN_LIMITED_BYTES = 500, 32 << 20
CHUNK_BYTES = 8 << 20
MAX_STREAMING_DETECTION_BYTES = 128 << 20  # chardet holds its input in memory.

_ENCODINGS = [
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be",
    "cp1250", "cp1251", "cp1252", "cp1254", "cp932", "cp949", "gb18030",
]  # fmt: skip
_MIN_CONFIDENCE = 0.5
_WINDOWS_1252_MARGIN = 0.006  # It wins ties: chardet scores £, ñ or ³ about the same as Windows-1250's Ł, ń or ł.
_EMPTY_ROW_BYTES, _EMPTY_SUFFIX_BYTES = b'\0\t\n\r ",;|', 256


def detect_encoding(path: Path, source: Source, max_bytes: int) -> str:
    """Return chardet's result. Warn if its confidence is low and its second choice would give other text."""
    content = io.BytesIO()
    for chunk in _read_bytes(path):
        if content.write(chunk) and content.tell() > max_bytes:
            break
    data = content.getvalue()
    results = chardet.detect_all(
        data, ignore_threshold=True, max_bytes=max_bytes, include_encodings=_ENCODINGS, compat_names=False
    )
    results.sort(key=lambda result: -result["confidence"] - _WINDOWS_1252_MARGIN * (result["encoding"] == "cp1252"))
    best, *others = results
    if (encoding := best["encoding"]) is None:
        raise create_decoding_error(source)
    if best["confidence"] < _MIN_CONFIDENCE and others:
        blocks = np.array_split(np.frombuffer(data, np.uint8), len(data) // (1 << 20) + 1)
        non_ascii = b"".join(block[block > 127].tobytes() for block in blocks)
        if non_ascii.decode(encoding, "replace") != non_ascii.decode(others[0]["encoding"] or encoding, "replace"):
            option = source.options.format_option("encoding")
            warn(f"The encoding of {path} is uncertain, and it is read as {encoding}. If that is wrong, pass {option}.")
    return "utf-8" if encoding == "ascii" else encoding


def get_chunk_encoding(encoding: str, source: Source) -> str:
    """Return the encoding in which to parse. A Windows code page is kept, since only text cells need decoding."""
    try:
        "".encode(encoding)  # Rejects codecs such as base64.
    except LookupError:
        raise ValueError(f"{source.options.format_option('encoding')} {encoding!r} is not a text encoding.") from None
    return name if (name := codecs.lookup(encoding).name).startswith("cp125") else "utf-8"


def read_chunks(path: Path, encoding: str, source: Source) -> Iterator[bytes]:
    """Yield chunks in the result of `get_chunk_encoding`. Every line, including the last, ends with a line feed."""
    is_transcoded = codecs.lookup(encoding).name not in (get_chunk_encoding(encoding, source), "utf-8-sig")
    decoder = codecs.getincrementaldecoder(encoding)() if is_transcoded else None
    remainder = b""
    try:
        for index, raw in enumerate(_read_bytes(path)):
            chunk = decoder.decode(raw).encode() if decoder else raw
            chunk = chunk if index else chunk.removeprefix(codecs.BOM_UTF8)
            if end := chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r", 0, -1) + 1:  # A final \r may be half of \r\n.
                yield _normalize_line_ends(remainder + memoryview(chunk)[:end])
            remainder = chunk[end:] if end else remainder + chunk
        if remainder := remainder + (decoder.decode(b"", final=True).encode() if decoder else b""):
            yield _normalize_line_ends(remainder + b"\n")
    except UnicodeError:
        raise create_decoding_error(source) from None


def create_decoding_error(source: Source) -> ValueError:
    return ValueError(
        f"{source.name} is not Parquet, a workbook, or text in one detected or specified encoding. "
        f"If it is text, save it as UTF-8 or pass {source.options.format_option('encoding')}."
    )


def check_expansion(name: object, size: int, compressed_size: int) -> None:
    if size > max(MIN_LIMITED_BYTES, MAX_EXPANSION_RATIO * compressed_size):
        raise ValueError(f"{name} expands to more than the limit of {MAX_EXPANSION_RATIO} times its compressed size.")


def _normalize_line_ends(chunk: bytes) -> bytes:
    return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in chunk else chunk


def _read_bytes(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        stream = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        line_length = empty_row_count = 0
        try:
            while chunk := stream.read(CHUNK_BYTES):
                end = chunk.rfind(b"\n") + 1 or chunk.rfind(b"\r") + 1
                line_length = len(chunk) - end + (0 if end else line_length)
                if line_length > MAX_LINE_BYTES:
                    raise ValueError(f"{path} has a line longer than the limit of {MAX_LINE_BYTES >> 20} MB.")
                is_empty_at_end = not chunk[-_EMPTY_SUFFIX_BYTES:].strip(
                    _EMPTY_ROW_BYTES
                )  # Avoids copying most chunks.
                end = len(chunk.rstrip(_EMPTY_ROW_BYTES)) if is_empty_at_end else len(chunk)
                empty_row_count = (chunk.count(b"\n", end) or chunk.count(b"\r", end)) + (0 if end else empty_row_count)
                if empty_row_count > MAX_EMPTY_ROWS:
                    raise ValueError(f"{path} has more than the limit of {MAX_EMPTY_ROWS:,} consecutive empty rows.")
                check_expansion(path, stream.tell(), file.tell())
                yield chunk
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is a truncated or damaged gzip file: {error}.") from None
