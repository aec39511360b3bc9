"""The charts that --plot draws."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.harness.benchmark import DELTAPROP, Result

_COLORS = {
    DELTAPROP: "#d1495b",
    "baseline": "#edae49",
    "jax": "#00798c",
    "torch.compile": "#66a5b0",
    "torch": "#a9c7cc",
    "sklearn": "0.6",
}


def plot_epoch_ratios(results: list[Result], path: Path) -> None:
    """Draw a group of bars for each case, relative to deltaprop's time."""
    figure = Figure(figsize=(8, 3), layout="constrained")
    ax = figure.add_subplot(ylabel="epoch time relative to deltaprop")
    names = [name for name in _COLORS if name in results[0].measurements]
    positions, width = np.arange(len(results)), 0.85 / len(names)
    for index, name in enumerate(names):
        ratios, offset = [result.compute_ratio(name) for result in results], (index - (len(names) - 1) / 2) * width
        ax.bar_label(ax.bar(positions + offset, ratios, width, label=name, color=_COLORS[name]), fmt="%.2g", fontsize=8)
    cases = (result.benchmark.case for result in results)
    ax.set_xticks(positions, [f"{'-'.join(map(str, case.sizes))}\nbatch {case.batch_size}" for case in cases])
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False)
    figure.savefig(path, dpi=100)


def plot_gradient_times(results: list[Result], path: Path) -> None:
    """Draw the time of one gradient against the weight count, for backpropagation and finite differences."""
    lines = defaultdict(dict)  # label: {weight count: seconds}
    for result in results:
        weight_count = sum(result.benchmark.case.weight_counts)
        for name, measurement in result.measurements.items():
            times = lines[{DELTAPROP: "backpropagation", "baseline": name}.get(name, f"{name} differences")]
            times[weight_count] = min(measurement.value, times.get(weight_count, np.inf))

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    title = f"One gradient on {results[0].benchmark.case.row_count} rows, in float64"
    ax = figure.add_subplot(title=title, xlabel="weights", ylabel="seconds")
    for label, times in sorted(lines.items(), key=lambda line: -max(line[1].values())):
        ax.loglog(list(times), list(times.values()), "o-", label=label)
    ax.grid(color="0.9")
    ax.legend()
    figure.savefig(path, dpi=100)
