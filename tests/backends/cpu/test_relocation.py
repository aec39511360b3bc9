import sys

import numpy as np
import pytest

from deltaprop.backends.cpu.runtime.relocation import COLUMN_STRIDE, ROW_STRIDE, RelocatableTable, Relocation


@pytest.mark.parametrize("is_writable", [True, False])
def test_relocated_words_equal_numpy_addresses_and_strides(is_writable):
    x, y = np.zeros((6, 8), np.float32), np.zeros(3)
    x.flags.writeable = is_writable
    strides = Relocation("x", field=ROW_STRIDE), Relocation("x", field=COLUMN_STRIDE)
    table = RelocatableTable([7, Relocation("x", 12), Relocation("y"), *strides])
    for view in x, x[2:], x.T, x[::-1, ::-2], x.view(">i2"), x.reshape(2, 3, 8), np.broadcast_to(x[1], (3, 8)):
        table.relocate([view, y])
        assert list(table.words) == [7, view.ctypes.data + 12, y.ctypes.data, *view.strides[-2:]]


def test_empty_array_has_a_null_address():
    table = RelocatableTable([Relocation("x", 5)])
    table.relocate([np.zeros(0)])
    assert list(table.words) == [5]


def test_object_without_a_buffer_raises_type_error_and_leaks_no_reference():
    x, table = np.zeros(3), RelocatableTable([Relocation("x"), Relocation("y")])
    expected_count = sys.getrefcount(x)
    with pytest.raises(TypeError, match="list"):
        table.relocate([x, [1.0]])
    table.relocate([x, x])
    assert sys.getrefcount(x) == expected_count
