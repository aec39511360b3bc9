"""Convert Arrow arrays, NumPy arrays and Python objects to `Cells`."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from types import NoneType
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from deltaprop.files.tables.cells import Array, Cells, Source, format_cell

_BOOLEAN_TEXTS = pa.array(["false", "true", ""], pa.large_string())
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.string_view(), pa.null(), pa.json_())
_BINARY_TYPES = (pa.binary(), pa.large_binary(), pa.binary_view())
_MAX_EXACT_INTEGER = 2**53


def convert_array(name: str, array: Array, source: Source) -> Cells:
    if array.dtype.kind in "biufmM":
        return Cells(name, array, source)
    return convert_objects(name, array.tolist(), source)


def convert_objects(name: str, objects: Sequence[Any], source: Source) -> Cells:
    """Objects of one type are converted by Arrow. Those of mixed types become text."""
    if (cell_types := set(map(type, objects))) <= {str}:
        return Cells(name, pa.array(objects, pa.large_string()), source)
    object_types = [each for each in cell_types if not issubclass(each, float | NoneType)]
    datetimes = objects if any(issubclass(each, datetime) for each in object_types) else ()
    if len(object_types) <= 1 and len({cell.tzinfo is None for cell in datetimes if isinstance(cell, datetime)}) <= 1:
        with suppress(pa.ArrowException, OverflowError, TypeError):
            if not types.is_nested((array := pa.array(objects, from_pandas=True)).type):
                return convert_arrow(name, array, source)
    return _convert_to_text(name, objects, source)


def convert_arrow(name: str, array: Any, source: Source) -> Cells:
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    if array.type in _TEXT_TYPES:
        return Cells(name, _to_text_array(array), source)
    if types.is_dictionary(array.type):
        if array.type.value_type in _TEXT_TYPES and len(array.dictionary) <= len(array):
            texts = pa.concat_arrays([_to_text_array(array.dictionary), _BOOLEAN_TEXTS[2:]])
            codes = array.indices.cast(pa.int32()).fill_null(len(texts) - 1).to_numpy()
            return Cells(name, texts, source, codes, is_categorical=not source.is_file)
        return replace(convert_arrow(name, array.dictionary_decode(), source), is_categorical=not source.is_file)
    if types.is_boolean(array.type) and array.null_count:
        return Cells(name, _BOOLEAN_TEXTS, source, array.cast(pa.int8()).fill_null(2).to_numpy())
    if types.is_decimal(array.type) or (types.is_integer(array.type) and array.null_count):
        return _convert_exact_numbers(name, array, source)
    if types.is_date(array.type) or types.is_timestamp(array.type):
        target_type = pa.timestamp("us", getattr(array.type, "tz", None))
        array = array.cast(options=pc.CastOptions(target_type, allow_time_truncate=True))
        pc.local_timestamp(array[:1])  # Rejects an unknown time zone.
    if types.is_time(array.type):
        array = array.cast(pa.time64("ns")).view(pa.duration("ns"))
    if types.is_primitive(array.type) and not types.is_interval(array.type):
        return Cells(name, array.to_numpy(zero_copy_only=False), source, time_zone=getattr(array.type, "tz", None))
    if array.type in _BINARY_TYPES:
        with suppress(pa.ArrowInvalid):
            return Cells(name, _to_text_array(array), source)
    if source.is_file and array.type != pa.uuid():
        raise source.create_type_error(name, array.type)
    return _convert_to_text(name, array.to_pylist(), source)


def _convert_exact_numbers(name: str, array: Any, source: Source) -> Cells:
    """Integers that float64 would merge become text. Decimals are cast through text, which rounds them correctly."""
    numbers = (array.cast(pa.string()) if types.is_decimal(array.type) else array).cast(pa.float64(), safe=False)
    if not getattr(array.type, "scale", 0) and (pc.max(pc.abs(numbers)).as_py() or 0) >= _MAX_EXACT_INTEGER:
        return Cells(name, _to_text_array(array), source)
    return Cells(name, numbers.to_numpy(zero_copy_only=False), source)


def _convert_to_text(name: str, objects: Sequence[Any], source: Source) -> Cells:
    return Cells(name, pa.array(list(map(format_cell, objects)), pa.large_string()), source)


def _to_text_array(array: Any) -> Any:
    text = array if array.type == pa.large_string() else getattr(array, "storage", array).cast(pa.large_string())
    return text.fill_null("") if text.null_count else text
