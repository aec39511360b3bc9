"""`deltaprop predict`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option, echo

from deltaprop.cli import options
from deltaprop.cli.messages import print_warnings
from deltaprop.files.tables.options import ReadOptions
from deltaprop.workflows.options import UsageError, drop_unset


def predict(
    model_name: options.Model,
    data: options.Data,
    out: Annotated[Path | None, Option(metavar="FILE", help="CSV, unless it ends in .parquet, .tsv or .npy.")] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add each class's probability.")] = False,
    interval: Annotated[float | None, Option(metavar="COVERAGE", help="For a table: add prediction intervals.")] = None,
    threshold: Annotated[
        float | None,
        Option(metavar="P", help="For a table with two classes: predict the positive class from this probability."),
    ] = None,
    explain: Annotated[bool, Option("--explain", help="For a table: add each column's contribution.")] = False,
    keep: Annotated[list[str] | None, Option(metavar="COLUMN", help="For a table: copy it to the output.")] = None,
    decimal: options.Decimal = None,
    date_order: options.Dates = None,
    missing: options.Missing = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    pattern: options.Pattern = None,
    key: options.Key = None,
    mask: options.Mask = None,
    skip: options.Skip = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
) -> None:
    """Print a model's predictions as CSV, one line for each row or sample, in input order."""
    from deltaprop.exchange.hub import resolve_model_path
    from deltaprop.workflows.models import load_model

    model = resolve_model_path(model_name)
    if out is not None:
        options.check_output(out, model, data)
    loaded, family = load_model(model, **drop_unset(device=device, n_jobs=jobs))
    if family == "autoencoder" and not loaded._has_targets:
        raise ValueError(
            f"{model} is an autoencoder, which has no predictions. "
            "`deltaprop evaluate` scores it, and in Python deltaprop.load(path).transform(x) returns its latents."
        )
    read_options = drop_unset(decimal=decimal, date_order=date_order, missing=missing, sheet=sheet, encoding=encoding)
    output_options = drop_unset(interval=interval, threshold=threshold, explain=explain or None, keep=keep)
    row_options = drop_unset(pattern=pattern, key=key, mask=mask, skip=skip)
    options.select_family_options(model, family, tabular=output_options | read_options, autoencoder=row_options)
    if family == "tabular":
        from deltaprop.files.tables.writing import format_csv, write_blocks
        from deltaprop.workflows.tables.inputs import open_model_input
        from deltaprop.workflows.tables.prediction import PredictOptions, get_positive_index, predict_blocks

        with print_warnings():
            file = open_model_input(loaded, data, ReadOptions(**read_options))
            blocks = predict_blocks(loaded, file, PredictOptions(probabilities=probabilities, **output_options))
            write_blocks(out, blocks) if out else sys.stdout.writelines(format_csv(blocks))
        for note in file.source.notes:
            echo(note, err=True)
        if (threshold is not None or explain) and len(getattr(loaded, "classes_", ())) == 2:
            echo(f"The positive class is {loaded.classes_.tolist()[get_positive_index(loaded)]!r}.", err=True)
        return
    from deltaprop.training.outputs import get_classes
    from deltaprop.workflows.arrays.inference import format_predictions, predict_rows, write_predictions
    from deltaprop.workflows.arrays.inputs import read_inputs

    if out is not None and out.suffix.lower() in (".parquet", ".tsv"):
        raise UsageError(f"Predictions for arrays are written as CSV or .npy, not as {out.suffix}.")
    header = get_classes(loaded) if probabilities and family == "network" else None
    if probabilities and header is None:
        raise UsageError(f"{model} has no classes. Omit --probabilities to get its outputs.")
    if family == "network":
        rows = predict_rows(loaded, read_inputs(data, loaded.sizes[0]), probabilities)
    else:
        from deltaprop.workflows.activations import predict_targets

        rows = predict_targets(loaded, data, row_options)
    write_predictions(out, rows, header) if out else sys.stdout.writelines(format_predictions(rows, header))
