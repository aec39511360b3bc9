"""The ONNX graph of a tabular model: its inputs, its ensemble and its outputs. docs/deployment.md describes them."""

from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate

import numpy as np
from onnx import ModelProto

from deltaprop.estimators.tabular.calibration import MIN_PROBABILITY
from deltaprop.estimators.tabular.columns import Category
from deltaprop.estimators.tabular.ensemble import Ensemble, Member
from deltaprop.estimators.tabular.loss_tasks import QuantileTask
from deltaprop.estimators.tabular.tasks import ClassificationTask, RegressionTask
from deltaprop.exchange.onnx_columns import add_levels, add_shared_inputs, add_values
from deltaprop.exchange.onnx_graph import Graph, Name
from deltaprop.exchange.onnx_ops import add_label, add_layers


def build_tabular_model(ensemble: Ensemble) -> ModelProto:
    """The networks run in float32, and everything before and after them in float64, as in `Ensemble.predict`."""
    encoding, task, graph = ensemble.encoding, ensemble.task, Graph(np.dtype(np.float64))
    if refused := [repr(encoding.used[index].name) for index in encoding.bags]:
        raise ValueError(
            f"ONNX cannot express the hashed text or sparse vectors of column {', '.join(refused)}. "
            "Drop it or declare it as categorical and fit again, or serve the model from Python."
        )
    names = {column.name for column in encoding.used}
    inputs = {
        column.name or _make_unique("unnamed", names): np.dtype(object if isinstance(column, Category) else float)
        for column in encoding.used
    }
    values = add_values(graph, encoding, list(inputs))
    shared_inputs, levels = add_shared_inputs(graph, encoding, values), add_levels(graph, encoding, values)
    if not inputs:  # The model is a constant, and its input provides only the number of rows.
        inputs = {"rows": np.dtype(float)}
        column = graph.add_node("Unsqueeze", "rows", graph.add_constant([1], np.int64))
        shared_inputs = [graph.add_node("ConstantOfShape", graph.add_node("Shape", column))]
    members = [_add_member(graph, ensemble, member, shared_inputs, levels) for member in ensemble.members]
    mean = _add_weighted_sum(graph, members, [1 / len(members)] * len(members))
    if isinstance(task, ClassificationTask):
        outputs = {"label": add_label(graph, mean, task.labels), "probabilities": mean}
    else:
        outputs = dict(_add_regression_outputs(graph, task, mean))
    signature = {name: (dtype, ()) for name, dtype in inputs.items()}
    return graph.build_model(signature, {_make_unique(name, names): value for name, value in outputs.items()})


def _make_unique(name: str, column_names: set[str]) -> str:
    """Inputs and outputs share one namespace."""
    return _make_unique(f"{name}_", column_names) if name in column_names else name


def _add_member(
    graph: Graph, ensemble: Ensemble, member: Member, shared_inputs: Sequence[Name], levels: Sequence[Name]
) -> Name:
    task, network_graph = ensemble.task, graph.view_as(np.dtype(np.float32))
    tables = map(network_graph.add_constant, member.target_encodings)
    own_inputs = (graph.add_node("Gather", table, rows) for table, rows in zip(tables, levels, strict=True))
    x = graph.add_node("Concat", *shared_inputs, *own_inputs, axis=1)
    outputs = [
        graph.add_cast(add_layers(network_graph, ensemble.get_engine(activation), weights, x)[-1], np.float64)
        for activation, weights in member.networks
    ]
    blend = _add_weighted_sum(graph, outputs, ensemble.blend_weights)
    if not isinstance(task, ClassificationTask):
        return blend
    logits = graph.add_formula(
        lambda xp, p, factor, biases: factor * xp.log(xp.maximum(p, MIN_PROBABILITY)) + biases,
        blend, graph.add_constant(task.inverse_temperature), graph.add_constant(task.biases),
    )  # fmt: skip
    return graph.add_node("Softmax", logits)


def _add_weighted_sum(graph: Graph, terms: Sequence[Name], weights: Sequence[float]) -> Name:
    products = (graph.add_node("Mul", t, graph.add_constant(w)) for t, w in zip(terms, weights, strict=True))
    return reduce(lambda total, product: graph.add_node("Add", total, product), products)


def _add_regression_outputs(graph: Graph, task: RegressionTask, outputs: Name) -> Iterator[tuple[str, Name]]:
    def select_columns(matrix: Name, indices: object) -> Name:
        return graph.add_node("Gather", matrix, graph.add_constant(np.asarray(indices), np.int64), axis=1)

    def unstandardize(matrix: Name) -> Name:
        return graph.add_formula(
            lambda xp, x, mean, scale, low, high: xp.minimum(xp.maximum(mean + scale * x, low), high),
            matrix, *map(graph.add_constant, (task.mean, task.scale, task.lower_bound, task.upper_bound)),
        )  # fmt: skip

    predictions = unstandardize(select_columns(outputs, range(task.output_count)[task.point_outputs]))
    yield "predictions", select_columns(predictions, 0) if task.is_vector else predictions
    if isinstance(task, QuantileTask):
        columns = [select_columns(outputs, [index]) for index in range(task.output_count)]
        point_index = task.point_outputs.start
        lower = list(accumulate(columns[point_index::-1], lambda a, b: graph.add_node("Min", a, b)))
        upper = list(accumulate(columns[point_index:], lambda a, b: graph.add_node("Max", a, b)))
        ordered = graph.add_node("Concat", *lower[:0:-1], *upper, axis=1)
        yield "quantiles", unstandardize(select_columns(ordered, task.requested_indices))
