"""The sections on a network's predictions and errors."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from deltaprop import plots
from deltaprop.backends.ops import Array
from deltaprop.display import DisplayTable
from deltaprop.reports.blocks import Block, Plot, Section, Thumbnail
from deltaprop.reports.dataset import Dataset, infer_image_shape
from deltaprop.training.network import Network
from deltaprop.training.outputs import get_classes, has_probability_outputs, is_regression, to_class_scores
from deltaprop.workflows.arrays.inference import format_scores, score_network

_MAX_SAMPLES, _MAX_TABLE_ROWS, _MAX_VALUES = 16, 12, 6
_MAX_PLOTTED_CLASSES = 300


def create_prediction_sections(net: Network, data: Dataset | None) -> list[Section]:
    if data is None:
        return [Section("Predictions", ["Pass data and labels for the scores and the worst-predicted samples."])]
    outputs, classes = net.predict(data.x), get_classes(net)
    if data.y is None:
        return _create_unlabelled_sections(net, data, outputs, classes)
    scores, costs = format_scores(score_network(net, data.x, data.y)), net.costs(data.x, data.y)
    blocks: list[Block] = [DisplayTable("Scores", ("samples", *scores), [(f"{len(outputs):,}", *scores.values())])]
    rows = find_largest(costs)
    if is_regression(net) or (y := net.samples(data.x, data.y).find_class_indices(net.architecture)) is None:
        blocks.append(_tabulate_output_ranges(outputs))
        columns = {"true": [*map(format_values, data.y[rows])], "predicted": [*map(format_values, outputs[rows])]}
    else:
        y, outputs = y.astype(np.intp), to_class_scores(outputs)
        classes, predicted = classes or range(outputs.shape[1]), outputs.argmax(axis=1)
        blocks += describe_misclassifications(y, predicted, classes)
        columns = format_class_columns(classes, outputs[rows], true=y[rows], predicted=predicted[rows])
    worst = _show_samples(net, data, rows, "highest cost", columns | {"cost": [f"{cost:.4g}" for cost in costs[rows]]})
    return [Section("Predictions", blocks), Section("Worst-predicted samples", [*worst])]


def _create_unlabelled_sections(
    net: Network, data: Dataset, outputs: Array, classes: Sequence[object] | None
) -> list[Section]:
    hint = f"On {len(outputs):,} samples. Pass labels for the scores and the worst-predicted samples."
    if classes is None:
        return [Section("Predictions", [hint, _tabulate_output_ranges(outputs)])]
    outputs = to_class_scores(outputs)
    counts = np.bincount(outputs.argmax(axis=1), minlength=len(classes))
    lines = [
        (str(classes[i]), f"{counts[i]:,}", f"{counts[i] / len(outputs):.1%}")
        for i in find_largest(counts, _MAX_TABLE_ROWS)
    ]
    sections = [
        Section(
            "Predictions", [hint, DisplayTable("Most frequent predictions", ("class", "samples", "fraction"), lines)]
        )
    ]
    if has_probability_outputs(net):
        rows = find_largest(-outputs.max(axis=1))
        ranking = np.argsort(-outputs[rows], axis=1, kind="stable")
        columns = format_class_columns(classes, outputs[rows], predicted=ranking[:, 0], second=ranking[:, 1])
        sections.append(
            Section("Least certain samples", [*_show_samples(net, data, rows, "lowest top output", columns)])
        )
    return sections


def describe_misclassifications(y: Array, predicted: Array, classes: Sequence[object]) -> Iterator[Block]:
    """`y` and `predicted` are class indices. A `y` of -1 is an unknown class, which is an error, as in the accuracy."""
    is_error, is_known = y != predicted, y >= 0
    unknown = f" The matrix omits the {(~is_known).sum():,} of an unknown class." * (not is_known.all())
    yield f"Misclassified: {is_error.sum():,} of {len(y):,}.{unknown}"
    if len(classes) <= _MAX_PLOTTED_CLASSES:
        draw = partial(plots.confusion_matrix, y[is_known], predicted[is_known], classes)
        yield Plot("The confusion matrix", draw, (5.6, 5.4))
    pairs, counts = np.unique(np.column_stack([y, predicted])[is_error & is_known], axis=0, return_counts=True)
    if rows := [
        (*(str(classes[c]) for c in pairs[i]), f"{counts[i]:,}") for i in find_largest(counts, _MAX_TABLE_ROWS)
    ]:
        yield DisplayTable("Most frequent errors", ("true", "predicted", "count"), rows)


def _tabulate_output_ranges(outputs: Array) -> DisplayTable:
    quantiles = np.quantile(outputs[:, :_MAX_TABLE_ROWS], (0, 0.5, 1), axis=0).T
    notes = [f"The first {len(quantiles)} of {outputs.shape[1]:,} outputs."] * (len(quantiles) < outputs.shape[1])
    rows = [(index, *map(format_values, values)) for index, values in enumerate(quantiles)]
    return DisplayTable("Predicted values", ("output", "minimum", "median", "maximum"), rows, notes)


def _show_samples(
    net: Network, data: Dataset, rows: Array, criterion: str, columns: dict[str, list[str]]
) -> Iterator[Block]:
    """Yield a gallery of images, or else a table. Each of `columns` has an entry for each of `rows`."""
    title, shape = f"The {len(rows)} with the {criterion}, by 0-based row index", infer_image_shape(net, data)
    columns, inputs = {"row": [*map(str, rows)], **columns}, data.take_inputs(rows)
    if shape is None:
        yield DisplayTable(
            title, [*columns, "inputs"], [*zip(*columns.values(), map(format_values, inputs), strict=True)]
        )
    else:
        yield f"{title}."
        captions = zip(*([f"{name} {cell}" for cell in cells] for name, cells in columns.items()), strict=True)
        yield [Thumbnail(pixels.reshape(shape), caption) for pixels, caption in zip(inputs, captions, strict=True)]


def find_largest(values: Array, count: int = _MAX_SAMPLES) -> Array:
    """Return the indices of the `count` largest values, with any NaN first."""
    return np.argsort(np.nan_to_num(-values, nan=-np.inf), kind="stable")[:count]


def format_class_columns(classes: Sequence[object], outputs: Array, **class_indices: Array) -> dict[str, list[str]]:
    """For each keyword, return each row's class name with the model's output for that class."""
    return {
        name: [f"{classes[index]} ({row[index]:.2f})" for index, row in zip(indices, outputs, strict=True)]
        for name, indices in class_indices.items()
    }


def format_values(values: Array) -> str:
    shown = np.ravel(values)[:_MAX_VALUES]
    return ", ".join(f"{float(value):.6g}" for value in shown) + ", …" * (values.size > _MAX_VALUES)
