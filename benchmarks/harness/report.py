"""Results as plain-text tables and as JSON."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict
from typing import Any

from benchmarks.harness.benchmark import Result


def print_table(rows: Iterable[dict[str, str | float]]) -> None:
    """Print rows in aligned columns, under the keys that have a value in any row."""
    cells = [{key: _format_cell(key, value) for key, value in row.items()} for row in rows]
    keys = dict.fromkeys(key for row in cells for key in row if any(other.get(key) for other in cells))
    widths = {key: max(len(key), *(len(row.get(key, "")) for row in cells)) for key in keys}
    for row in {key: key for key in keys}, *cells:
        print("  " + "   ".join(row.get(key, "").ljust(width) for key, width in widths.items()).rstrip(), flush=True)


def _format_cell(key: str, value: str | float) -> str:
    if isinstance(value, str):
        return value
    if not key.endswith("time"):
        return f"{value:.4g}"
    scale, unit = (1, "s") if abs(value) >= 1 else (1e3, "ms") if abs(value) >= 1e-3 else (1e6, "us")
    return f"{scale * value:.4g} {unit}"


def format_status(is_met: bool | None) -> str:
    return {True: "pass", False: "MISS", None: "INCOMPLETE"}[is_met]


def format_rows(result: Result) -> Iterator[dict[str, str | float]]:
    """Yield a table row for each implementation."""
    outcomes, label = result.evaluate_targets(), result.benchmark.label
    for name, measurement in result.measurements.items():
        has_ratio = result.subject is not None and measurement is not result.subject
        yield {
            "benchmark": label,
            "implementation": name,
            **measurement.metrics,
            "ratio": f"{result.compute_ratio(name):.3f}x" if has_ratio else "",
            "target": str(outcomes[name][0]) if name in outcomes else "",
            "status": format_status(outcomes[name][1]) if name in outcomes else "",
            "checksum": "" if measurement.checksum is None else f"{measurement.checksum:.5g}",
            "fastest variant": measurement.variant,
        }
        label = ""
    for name, error in result.errors.items():
        yield {"benchmark": label, "implementation": name, "status": "FAILED", "error": error}


def encode_result(result: Result) -> dict[str, Any]:
    """Return every sample and target of `result` as JSON values."""
    return {
        "label": result.benchmark.label,
        "case": result.benchmark.case and asdict(result.benchmark.case),
        "measurements": {name: asdict(measurement) for name, measurement in result.measurements.items()},
        "targets": {name: asdict(target) | {"met": met} for name, (target, met) in result.evaluate_targets().items()},
        "errors": result.errors,
    }
