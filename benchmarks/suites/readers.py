"""`read_table` on a million rows of mixed columns, beside pandas with Arrow. The checksum is the row count."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import deltaprop as dp
from benchmarks.harness.benchmark import DELTAPROP, Benchmark, Implementation, Speedup
from benchmarks.harness.runner import run_benchmarks
from benchmarks.harness.workload import Variant, Workload

ROW_COUNT = 1_000_000
CASES = {  # The file name, its format options in pandas, and the target.
    "csv": ("table.csv", {}, 0.7),
    "csv_semicolons": ("semicolons.csv", {"sep": ";", "decimal": ",", "encoding": "cp1252"}, 0.7),
    "parquet": ("table.parquet", {}, 1),
}


def run_suite(options: Namespace) -> dict[str, Any]:
    with TemporaryDirectory() as directory:
        cases = {}
        for name, (file_name, file_options, factor) in CASES.items():
            keywords = {"path": Path(directory, file_name), "file_options": file_options}
            subject = Implementation(DELTAPROP, f"{__name__}:build_deltaprop_reader", keywords)
            peer = Implementation("pandas", f"{__name__}:build_pandas_reader", keywords)
            cases[name] = [Benchmark(f"{file_name}, {ROW_COUNT:,} rows", subject, (peer,), (Speedup(factor),))]
        return run_benchmarks(cases, options)


def build_deltaprop_reader(path: Path, file_options: dict[str, str]) -> Workload:
    """deltaprop is not told the format: detecting it is part of its time."""
    if not path.exists():
        _write_table(path, file_options)
    return Workload([Variant(partial(dp.read_table, path))], lambda table: len(table["id"]))


def build_pandas_reader(path: Path, file_options: dict[str, str]) -> Workload:
    import pandas as pd

    read = partial(pd.read_csv if path.suffix == ".csv" else pd.read_parquet, path, engine="pyarrow", **file_options)
    variants = [Variant(read, "NumPy dtypes"), Variant(partial(read, dtype_backend="pyarrow"), "Arrow dtypes")]
    return Workload(variants, len)


def _write_table(path: Path, file_options: dict[str, str]) -> None:
    """Write an identifier, six numeric columns, a category, a date and a boolean."""
    import pandas as pd

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.lognormal(3, 1, (ROW_COUNT, 5)).round(3)).add_prefix("number_")
    table.insert(0, "id", np.arange(ROW_COUNT))
    table["number_0"] = table["number_0"].mask(rng.random(ROW_COUNT) < 0.02)
    table["count"] = rng.integers(1000, size=ROW_COUNT)
    table["city"] = rng.choice(["Berlin", "München", "Köln", "Düsseldorf", "Hamburg"], ROW_COUNT)
    table["date"] = np.datetime64("2015-01-01") + rng.integers(3650, size=ROW_COUNT).astype("timedelta64[D]")
    table["is_active"] = rng.random(ROW_COUNT) < 0.5
    (table.to_csv if path.suffix == ".csv" else table.to_parquet)(path, index=False, **file_options)
