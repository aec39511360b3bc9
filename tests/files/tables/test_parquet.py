"""Parquet files that Arrow cannot read whole. Each is a valid file with some bytes replaced."""

from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deltaprop.files.tables import read_table
from deltaprop.files.tables.options import ReadOptions
from deltaprop.files.tables.reader import TableFile
from deltaprop.files.tables.thrift import remove_group_annotations

NESTED = pa.table({
    "before": [1, 2],
    "list": [[1], [2, 3]],
    "map": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int64())),
    "after": ["x", "y"],
})  # fmt: skip


def serialize_table(table, **options):
    pq.write_table(table, stream := pa.BufferOutputStream(), compression="none", **options)
    return stream.getvalue().to_pybytes()


def read_in_blocks(path, name):
    blocks = TableFile(path, ReadOptions()).read_blocks([name])
    return [text for block in blocks for text in block.columns[name].text.to_pylist()]


@pytest.mark.parametrize("store_schema", [False, True])
@pytest.mark.parametrize(
    ("valid", "invalid"),
    [(b"\x15\x06\x4c\x3c", b"\x15\x06\x4c\x9c"), (b"\x25\x00\x18\x03key", b"\x25\x02\x18\x03key")],
    ids=["unknown group type", "optional map key"],
)
def test_group_that_arrow_rejects_is_named_and_can_be_ignored(write, valid, invalid, store_schema):
    path = write(serialize_table(NESTED, store_schema=store_schema).replace(valid, invalid))
    with pytest.raises((OSError, pa.ArrowException)):
        pq.ParquetFile(pa.py_buffer(path.read_bytes()))
    with pytest.raises(ValueError, match=r"Column 'list' .* ignore=\['list'\]"):
        read_table(path)
    assert read_table(path, ignore=["list", "map"]).rows() == [(1, "x"), (2, "y")]


@settings(max_examples=300)
@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), max_size=4), st.integers(0, 400))
def test_malformed_footer_raises_value_error_or_keeps_its_length(edits, length):
    content = serialize_table(NESTED)
    footer = bytearray(content[-8 - int.from_bytes(content[-8:-4], "little") : -8])
    for index, value in edits:
        footer[index] = value
    with suppress(ValueError):
        assert len(remove_group_annotations(bytes(footer[:length]))) == length


@pytest.mark.parametrize(
    "column",
    [
        pa.array([10**17, 0], pa.timestamp("ms")),
        pa.array([1, 0], pa.timestamp("ms", "Mars/Olympus")),
        pa.array([b"\xff", b"a"]).view(pa.string()),
    ],
    ids=["overflow", "time zone", "invalid UTF-8"],
)
def test_unreadable_column_is_named_and_can_be_ignored(write, column):
    path = write(serialize_table(pa.table({"good": [1, 2], "bad": column})))
    with pytest.raises(ValueError, match=r"^Column 'bad' .* ignore=\['bad'\]\.$"):
        read_table(path)
    assert read_table(path, ignore="bad").rows() == [(1,), (2,)]


def test_pages_without_values_are_skipped(write, small_blocks):
    schema = pa.schema([pa.field(name, pa.int64(), nullable=False) for name in "ab"])
    table = pa.table([range(50), range(100, 150)], schema=schema)
    content = serialize_table(
        table, data_page_version="1.0", max_rows_per_page=1, use_dictionary=False, write_statistics=False
    )
    footer_start = len(content) - 8 - int.from_bytes(content[-8:-4], "little")
    pages = content[:footer_start].split(b"\x2c\x15\x02")  # The start of a page header with num_values=1.
    edited = pages[0]
    for index, page in enumerate(pages[1:]):
        edited += (b"\x2c\x15\x00" if index in (20, 50 + 30) else b"\x2c\x15\x02") + page
    path = write(edited + content[footer_start:].replace(b"\x16\x64", b"\x16\x62"))  # 50 rows become 49.
    a, b = [n for n in range(50) if n != 20], [n for n in range(100, 150) if n != 130]
    assert read_table(path).to_dict(as_series=False) == {"a": a, "b": b}
    assert read_in_blocks(path, "b") == list(map(str, b))
    blocks = TableFile(path, ReadOptions()).read_blocks(["b", "a"])
    assert [value for block in blocks for value in block.columns["a"].values] == a


@pytest.mark.parametrize("row_group_size", [3, 250, 600])
def test_repeated_text_is_read_from_any_row_groups(write, small_blocks, row_group_size):
    cities = [["NA", None, "Köln", "Llanfairpwllgwyngyll"][index % 3 + index // 400] for index in range(600)]
    path = write(serialize_table(pa.table({"city": cities}), row_group_size=row_group_size))
    assert read_table(path)["city"].to_list() == cities
    assert read_in_blocks(path, "city") == [city or "" for city in cities]
