"""Patch the addresses and strides of arrays into a plan's table.

A compiled loop reads them through the buffer protocol of CPython's stable ABI. `ndarray.ctypes.data` takes over a
microsecond per array, which would add a third to a one-row prediction.
"""

import ctypes
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

from deltaprop.backends.cpu.codegen.abi import WORD_BYTES, Word
from deltaprop.backends.cpu.codegen.builder import FunctionBuilder
from deltaprop.backends.cpu.codegen.compiler import load_kernel
from deltaprop.backends.cpu.codegen.values import I32, Int

ADDRESS, ROW_STRIDE, COLUMN_STRIDE = range(3)

_RelocateFunction = ctypes.PYFUNCTYPE(None, ctypes.c_int64, ctypes.py_object)  # Holds the GIL, and raises its errors.
_API_FUNCTIONS = "PyList_GetItem", "PyObject_GetBuffer", "PyBuffer_Release"
_PYBUF_STRIDES, _PY_BUFFER_BYTES = 0x18, 80


class Relocation(NamedTuple):
    """A word whose value is `offset` plus the address or a stride of `array`. An empty array has a null address."""

    array: str
    offset: int = 0
    field: int = ADDRESS


class RelocatableTable:
    """An array of words, some of which are relocations."""

    def __init__(self, words: Sequence[Word]) -> None:
        self.words = array("q", [0 if isinstance(word, Relocation) else word for word in words])
        relocations = sorted((word, index) for index, word in enumerate(words) if isinstance(word, Relocation))
        self.array_names = list(dict.fromkeys(word.array for word, _ in relocations))
        functions = [ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0 for name in _API_FUNCTIONS]
        self._arguments = array("q", [*functions, self.words.buffer_info()[0], len(self.array_names)])
        for (name, offset, field), index in relocations:
            self._arguments.extend((self.array_names.index(name), field, offset, index))
        self._arguments.append(-1)  # Terminates the entries.
        self._relocate = _RelocateFunction(load_kernel(emit_relocate, WORD_BYTES))

    def relocate(self, arrays: list[Any]) -> None:
        """Resolve every relocation. `arrays` must be in the order of `array_names`."""
        self._relocate(self._arguments.buffer_info()[0], arrays)


def emit_relocate(builder: FunctionBuilder, arguments: Int, arrays: Int) -> None:
    """Arguments: the API functions, the table, the array count, then (array, field, offset, word index) entries."""
    get_item, get_buffer, release_buffer, table, array_count = builder.load_words(arguments, 5)
    entry, view = builder.declare_word(arguments + 5 * WORD_BYTES), builder.allocate_stack(_PY_BUFFER_BYTES)
    with builder.for_range(0, array_count) as array_index:
        status = builder.call(get_buffer, builder.call(get_item, arrays, array_index), view, _PYBUF_STRIDES)
        with builder.if_then(status.cast("trunc", I32).not_equals(0)):
            builder.llvm.ret(status.ir)
        buf, _, length, _, readonly_and_ndim, _, _, strides = builder.load_words(view, 8)  # A little-endian Py_buffer.
        with builder.while_loop(lambda: builder.load_word(entry.value).equals(array_index)):
            _, field, offset, word_index = builder.load_words(entry.value, 4)
            value = builder.declare_word(buf.where(length > 0, 0))
            with builder.if_then(field.not_equals(ADDRESS)):
                axis = ((readonly_and_ndim >> 32) + field - (COLUMN_STRIDE + 1)).clamp_min(0)
                value.value = builder.load_word(strides, WORD_BYTES * axis)
            builder.store(value.value + offset, table, WORD_BYTES * word_index)
            entry.value += 4 * WORD_BYTES
        builder.call(release_buffer, view)
