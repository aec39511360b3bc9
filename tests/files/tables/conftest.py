import pytest

from deltaprop.files.tables import read_table


@pytest.fixture
def write(tmp_path):
    """Write text or bytes to a file, and return its path."""

    def write(content, encoding="utf-8", name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return path

    return write


@pytest.fixture
def read(write):
    """Return the columns of a file with that content, as lists."""
    return lambda content, **options: read_table(write(content), **options).to_dict(as_series=False)


@pytest.fixture
def column(read):
    """Return the values of a column of `cells`, in a file with `separator`."""

    def column(*cells, separator="\t", **options):
        rows = [f'row{separator}"{cell}"' for cell in cells]
        return read("\n".join([f"name{separator}x", *rows]), **options)["x"]

    return column


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr("deltaprop.files.tables.text.CHUNK_BYTES", 24)
    monkeypatch.setattr("deltaprop.files.tables.layout._RETAINED_CELLS", 1)
    monkeypatch.setattr("deltaprop.files.tables.parquet.BLOCK_CELLS", 1)
    monkeypatch.setattr("deltaprop.files.tables.parquet.MIN_BLOCK_ROWS", 7)
