"""Table files (CSV, TSV, Parquet, xlsx), and the column types of any table.

`reader` opens a file as columns of `Cells`, `inference` derives a `Schema` from the cells of a file or a data frame,
and `parsing` converts cells according to that schema.
"""

from typing import TYPE_CHECKING

__all__ = ["read_table"]

if TYPE_CHECKING:
    from deltaprop.files.tables.reader import read_table
else:  # Imported on first use, because `deltaprop --help` imports `options` and must not load PyArrow.

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from deltaprop.files.tables.reader import read_table

        return read_table
