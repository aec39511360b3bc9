"""The report on a tabular model: the order of its sections, and those on its scores and columns."""

from collections.abc import Iterator
from functools import partial

from deltaprop import plots
from deltaprop.display import DisplayTable
from deltaprop.estimators.tabular import TabularModel
from deltaprop.estimators.tabular.findings import format_leak_message
from deltaprop.reports.blocks import Block, Plot, Section, create_metadata_sections, describe_omitted
from deltaprop.reports.tabular_errors import create_error_sections
from deltaprop.reports.tabular_explanations import describe_effects
from deltaprop.workflows.tables.evaluation import score_predictions
from deltaprop.workflows.tables.inputs import LabelledPredictions, get_target_names, pair_predictions

_MAX_LISTED_COLUMNS, _MAX_LABEL_LINE_LENGTH = 300, 20
_OUT_OF_FOLD_METHOD = (
    "An out-of-fold prediction is that of one member, which did not train on the row. The ensemble is usually better."
)
_VALIDATION_METHOD = (
    "The validation set's predictions are the mean of all members. Each quarter of it is predicted with the weights "
    "that early stopping selected on the other three, so the final model's predictions differ slightly."
)


def create_tabular_sections(model: TabularModel, data: LabelledPredictions | None, numbering: str) -> list[Section]:
    """The errors shown are those on `data`, whose rows `numbering` describes, or else the out-of-fold ones."""
    leaks = [format_leak_message(name, fraction) for name, fraction in model.leaks_.items()]
    predictions = data or pair_predictions(
        model, model.oof_predictions_, model.oof_targets_, model.oof_weights_, model.oof_rows_, get_target_names(model)
    )
    return [
        Section("Scores", [block for block in _describe_scores(model, data) if block not in leaks]),
        Section("Leaks", leaks or ["No column that was checked determines the target by itself."]),
        Section("Columns", [*_describe_columns(model)]),
        Section("Effects", [*describe_effects(model)]),
        *create_error_sections(model, predictions, numbering if data else None),
        *create_metadata_sections(model.metadata),
    ]


def _describe_scores(model: TabularModel, data: LabelledPredictions | None) -> Iterator[Block]:
    names = model.schema_.targets
    method = _VALIDATION_METHOD if model.summary_.uses_validation_set else _OUT_OF_FOLD_METHOD
    targets = f" for {', '.join(names)}" * bool(names)
    yield f"A {type(model).__name__}{targets}, with the preset {model.preset}. {method}"
    table = model.summary_.table()
    first, source, baseline = table.header
    if model.summary_.scores_are_estimates:  # Format version 1 stored only an estimate of the ensemble's scores.
        table = _insert_stored_scores(model, table, (first, "out of fold", "estimated for the ensemble", baseline))
    elif data is None and len(model.oof_rows_) < model.summary_.prediction_count:
        table = _insert_stored_scores(model, table, (first, "stored sample", source, baseline))
    yield table._replace(notes=())
    if data is not None:
        yield score_predictions(model, data).table()
        yield from data.notes
    yield from table.notes


def _insert_stored_scores(model: TabularModel, table: DisplayTable, header: tuple[str, ...]) -> DisplayTable:
    """Add a first column of scores for the rows in the model file, with which the other sections agree."""
    stored = model._fitted.out_of_fold
    measured = model._fitted.ensemble.task.compute_scores(stored.outputs, stored.targets, stored.weights)
    rows = [(name, measured.get(str(name), ""), *values) for name, *values in table.rows]
    return table._replace(header=header, rows=rows)


def _describe_columns(model: TabularModel) -> Iterator[Block]:
    importances = model.importances_
    yield (
        "Permutation importance is the increase in the loss on held-out rows when a column is shuffled, as a "
        "fraction of the baseline's error. Correlated columns split their importance."
    )
    if importances:
        draw = partial(plots.column_importances, importances, model.leaks_)
        bar_inches = 0.35 if max(map(len, importances)) > _MAX_LABEL_LINE_LENGTH else 0.2
        yield Plot("The columns' importances", draw, (5.6, 1.6 + bar_inches * min(len(importances), 20)))
    cells = {name: f"{value:z.3f}" for name, value in importances.items()}
    names = [*(importances | model.columns_)]
    rows = [(n, model.columns_[n], cells.get(n, ""), "leak" * (n in model.leaks_)) for n in names[:_MAX_LISTED_COLUMNS]]
    yield DisplayTable(
        "Column types", ("column", "type", "importance", "flag"), rows, describe_omitted(len(names) - len(rows))
    )
