"""Read the documents of a corpus: strings, files, rows of a data set, or rows of token ids."""

import codecs
import io
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.backends.ops import Array

type Document = str | Array

PADDING_ID = -1
JSON_LINES_SUFFIXES = ".jsonl", ".ndjson", ".json"  # `Dataset.to_json` writes JSON Lines under any name.
_DEFAULT_COLUMNS = "text", "input_ids", "tokens"
_CHARACTERS_PER_DOCUMENT = 1 << 16
_SNIFFED_BYTES = 64


def normalize_corpus(texts: Any) -> Iterable[Any]:
    """Return an iterable of items for `iter_documents`, or raise if iterating `texts` would not give its documents."""
    if isinstance(texts, str) and not _is_file_name(texts):
        raise ValueError(f"texts={texts[:60]!r} is not the path of a file. Pass a single text in a list.")
    if isinstance(texts, str | os.PathLike):
        return [Path(texts)]
    if isinstance(texts, list | tuple) and texts and _is_file_name(texts[0]):  # Such as a result of `glob.glob`.
        return [Path(item) if isinstance(item, str) else item for item in texts]
    if isinstance(texts, Mapping) or hasattr(texts, "columns"):
        names = list(texts) if isinstance(texts, Mapping) else list(texts.columns)
        raise ValueError(f"texts is a {type(texts).__name__} with the keys {names}. Pass one split or column.")
    if not (isinstance(texts, Iterable) or hasattr(texts, "__getitem__")):
        raise ValueError(f"texts must be a path, an iterable of strings or a data set, not {texts!r}.")
    return texts  # type: ignore[no-any-return]


def _is_file_name(value: Any) -> bool:
    return isinstance(value, str) and os.path.isfile(value)  # noqa: PTH113 - a long text is not a valid `Path`.


def iter_documents(items: Iterable[Any], column: str | None) -> Iterator[Document]:
    for index, item in enumerate(items):
        if isinstance(item, os.PathLike):
            yield from _read_file(Path(item), column)
        else:
            yield _convert_item(f"Item {index} of texts", item, column)


def _read_file(path: Path, column: str | None) -> Iterator[Document]:
    """Yield each line of a JSON Lines file. Split any other file at line ends, so that memory is bounded."""
    try:
        with path.open("rb") as raw, io.TextIOWrapper(raw, _detect_encoding(path, raw.peek())) as file:
            if path.suffix.lower() in JSON_LINES_SUFFIXES:
                lines = ((f"Line {number} of {path}", line) for number, line in enumerate(file, 1) if line.strip())
                yield from (_convert_item(name, _parse_json(name, line), column) for name, line in lines)
            else:
                while text := file.read(_CHARACTERS_PER_DOCUMENT):
                    yield text + file.readline(_CHARACTERS_PER_DOCUMENT)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not {error.encoding.upper()} text: {error.reason}. Save it as UTF-8.") from None


def _detect_encoding(path: Path, first_bytes: bytes) -> str:
    if first_bytes.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and first_bytes[2:4] != bytes(2):
        return "utf-16"
    if b"\0" in first_bytes[:_SNIFFED_BYTES]:  # UTF-16 and UTF-32 would otherwise be valid UTF-8 if they encode ASCII.
        raise ValueError(f"{path} has null bytes, so it is neither UTF-8 text nor UTF-16 with a byte order mark.")
    return "utf-8-sig"


def _parse_json(name: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}. Each line must be one document.") from None


def _convert_item(name: str, item: Any, column: str | None) -> Document:
    attention_mask = None
    if isinstance(item, Mapping):
        key = column or next((key for key in _DEFAULT_COLUMNS if key in item), _DEFAULT_COLUMNS[0])
        if key not in item:
            raise ValueError(f"{name} has no column {key!r}. Set the text column to one of {list(item)}.")
        item, attention_mask = item[key], item.get("attention_mask")
    if isinstance(item, str):
        return item.encode(errors="replace").decode()  # Tokenizers reject lone surrogates.
    ids = np.array(item.tolist() if hasattr(item, "tolist") else item)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a string or a list of token ids, not {repr(item)[:60]}.")
    return np.asarray(ids[ids != PADDING_ID if attention_mask is None else np.asarray(attention_mask, bool)], np.int64)
