"""`deltaprop train`."""

from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from typer import BadParameter, Option, echo

from deltaprop.cli import options
from deltaprop.cli.launch import LaunchConfig, is_distributed_launch, launch_training, remove_checkpoint
from deltaprop.cli.messages import print_warnings
from deltaprop.cli.options import TrainingInterrupted, create_count_option, reject_options
from deltaprop.files.tables.options import ReadOptions
from deltaprop.workflows.options import LossOption, NetworkTrainOptions, TaskOption, UsageError, drop_unset

_HIDDEN, _OPTIMIZER = ",".join(map(str, NetworkTrainOptions().hidden)), NetworkTrainOptions.optimizer
_LOSS_HELP = f"For regression: {', '.join(get_args(LossOption))}."


def _create_column_option(description: str) -> Any:
    return Option(metavar="COLUMN", help=description)


def train(
    data: options.Data,
    out: options.OutputModel,
    task: Annotated[TaskOption | None, Option(help="Default: inferred from the target or the labels.")] = None,
    target: Annotated[list[str] | None, _create_column_option("The column to predict.")] = None,
    ignore: Annotated[list[str] | None, _create_column_option("Exclude this column.")] = None,
    categorical: Annotated[list[str] | None, _create_column_option("Parse it as categories.")] = None,
    text: Annotated[list[str] | None, _create_column_option("Use it as free text.")] = None,
    numeric: Annotated[list[str] | None, _create_column_option("Parse it as numbers; other cells are missing.")] = None,
    date: Annotated[list[str] | None, _create_column_option("Parse it as dates; other cells are missing.")] = None,
    group: Annotated[str | None, _create_column_option("Rows with equal values are in the same fold.")] = None,
    time: Annotated[str | None, _create_column_option("Validate on rows later than the training rows.")] = None,
    weight: options.Weight = None,
    class_weight: Annotated[Literal["balanced"] | None, Option(help="Give each class the same total weight.")] = None,
    preset: Annotated[Literal["fast", "default", "best"] | None, Option(help="Trades time for accuracy.")] = None,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="For the fit, excluding reading.")] = None,
    folds: Annotated[int | None, create_count_option("Cross-validation folds.", minimum=2)] = None,
    validation_data: Annotated[Path | None, Option(metavar="FILE", help="Validate on it, not on folds.")] = None,
    loss: Annotated[LossOption | None, Option(metavar="NAME", help=_LOSS_HELP)] = None,
    quantiles: Annotated[str | None, Option(metavar="Q,Q,...", help="Default: 0.1,0.5,0.9.")] = None,
    tweedie_power: Annotated[float | None, Option(metavar="P", help="Between 1 and 2. Default: 1.5.")] = None,
    eval_metric: Annotated[str | None, Option(metavar="NAME", help="For early stopping, such as roc_auc.")] = None,
    oof_out: Annotated[Path | None, Option(metavar="FILE", help="Write the out-of-fold predictions.")] = None,
    decimal: options.Decimal = None,
    date_order: options.Dates = None,
    missing: options.Missing = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    labels: options.Labels = None,
    hidden: Annotated[str | None, Option(metavar="N,N,...", help=f"Hidden layer sizes. Default: {_HIDDEN}.")] = None,
    activation: Annotated[str | None, Option(metavar="NAME", help="For the hidden layers: relu, tanh, ...")] = None,
    optimizer: Annotated[str | None, Option(metavar="NAME", help=f"Such as sgd. Default: {_OPTIMIZER}.")] = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="It decays for the last epochs.")] = None,
    momentum: Annotated[float | None, Option(metavar="MU", help="For --optimizer sgd.")] = None,
    batch_size: Annotated[int | None, create_count_option("Samples per step.")] = None,
    epochs: Annotated[int | None, create_count_option("Default: more for smaller data sets.")] = None,
    weight_decay: Annotated[float | None, Option(metavar="LAMBDA", help="Default: selected for the data.")] = None,
    validation: Annotated[float | None, Option(metavar="FRACTION", help="The size of the validation set.")] = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    seed: options.Seed = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
) -> None:
    """Train on a table with --target, or on an array with --labels, and save the model.

    The model includes the encoding and scaling of the data. Ctrl-C writes a checkpoint next to --out.

    The options from --target to --encoding are for tables, and the first five may be repeated. Those from --labels to
    --resume are for arrays.
    """
    array_options = drop_unset(
        hidden=None if hidden is None else _parse_layer_sizes(hidden), activation=activation, optimizer=optimizer,
        learning_rate=learning_rate, momentum=momentum, batch_size=batch_size, epochs=epochs,
        weight_decay=weight_decay, validation=validation,
    )  # fmt: skip
    table_options = drop_unset(
        ignore=ignore, categorical=categorical, numeric=numeric, date=date, group=group, time=time, weight=weight,
        class_weight=class_weight, preset=preset, time_limit=time_limit, folds=folds, validation_data=validation_data,
        loss=loss, quantiles=None if quantiles is None else _parse_quantiles(quantiles), tweedie_power=tweedie_power,
        eval_metric=eval_metric, text=text,
    )  # fmt: skip
    read_options = drop_unset(decimal=decimal, date_order=date_order, missing=missing, sheet=sheet, encoding=encoding)
    common_options, device_options = drop_unset(task=task, seed=seed), drop_unset(device=device, n_jobs=jobs)
    if target:
        reject_options("it is for arrays, and --target is for a table", labels=labels, resume=resume, **array_options)
        if is_distributed_launch():
            raise UsageError("A tabular model is trained by one process. Run the command without torchrun.")
        config = LaunchConfig({"target": target} | table_options | common_options, device_options, resume)
        _train_on_table(data, ReadOptions(**read_options), out, oof_out, config, overwrite)
    elif labels is not None:
        reject_options(
            "it is for tables, and --labels is for an array", oof_out=oof_out, **table_options, **read_options
        )
        config = LaunchConfig(array_options | common_options, device_options, resume)
        _train_on_arrays(data, labels, out, config, overwrite)
    else:
        raise UsageError("Missing option: pass --target COLUMN for a table, or --labels FILE for an array.")


def _train_on_table(
    data: Path, read_options: ReadOptions, out: Path, oof_out: Path | None, config: LaunchConfig, overwrite: bool
) -> None:
    from deltaprop.files.tables.writing import validate_table_suffix, write_blocks
    from deltaprop.workflows.tables.training import TableRun, TableTrainOptions

    inputs = [data, *filter(None, [config.options.get("validation_data")])]
    checkpoint = options.prepare_checkpoint_path(out, *inputs)
    if oof_out:
        if oof_out.resolve() in (path.resolve() for path in (out, checkpoint, *inputs)):
            raise UsageError(f"--oof-out {oof_out} is also an input or the model file. Choose another path.")
        options.check_output(oof_out, *inputs)
        validate_table_suffix(oof_out)
    if checkpoint.exists() and not overwrite:
        raise ValueError(
            f"{checkpoint} is the checkpoint of an earlier run, and --resume cannot continue training on a table. "
            "Add --overwrite to discard it, or choose another --out."
        )
    with print_warnings():
        run = TableRun(data, read_options, TableTrainOptions(**config.options), config.device_options)
        echo("\n".join(run.describe_setup()))
        try:
            run.fit_model()
            run.model.save(out)
        except KeyboardInterrupt:
            if not hasattr(run.model, "summary_"):
                raise
            run.model.save(checkpoint)
            raise TrainingInterrupted(f"Stopped early, and saved the partly trained model as {checkpoint}.") from None
    if overwrite:
        remove_checkpoint(checkpoint)
    echo("\n".join([*run.describe_results(), f"Saved {out}."]))
    if oof_out:
        write_blocks(oof_out, [run.tabulate_predictions()])
        echo(f"Saved {oof_out}.")


def _train_on_arrays(data: Path, labels: Path, out: Path, requested: LaunchConfig, overwrite: bool) -> None:
    from deltaprop.workflows.arrays.inputs import read_inputs, read_labels
    from deltaprop.workflows.arrays.training import NetworkRun

    checkpoint = options.prepare_checkpoint_path(out, data, labels)
    with launch_training(requested, checkpoint, overwrite=overwrite) as config:
        x = read_inputs(data)
        run = NetworkRun(x, read_labels(labels, len(x)), checkpoint, *config)
        try:
            echo("\n".join(run.describe_setup()))
            run.fit_model()
            run.build_model().save(out)
        except KeyboardInterrupt:
            run.save_checkpoint()
            raise TrainingInterrupted(
                f"Stopped after {len(run.net.history)} of {run.epochs} epochs, and saved {checkpoint}. "
                "Add --resume to continue."
            ) from None
        if run.has_checkpoint or overwrite:
            remove_checkpoint(checkpoint)
        echo("\n".join([*run.describe_results(), f"Saved {out}."]))


def _parse_quantiles(text: str) -> list[float]:
    try:
        return [float(value) for value in text.replace(",", " ").split()]
    except ValueError:
        raise BadParameter(f"{text!r} is not a list such as 0.1,0.5,0.9.", param_hint="'--quantiles'") from None


def _parse_layer_sizes(text: str) -> list[int]:
    sizes = text.replace(",", " ").split()
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise BadParameter(f"{text!r} is not a list of sizes such as 256,128.", param_hint="'--hidden'")
    return [int(size) for size in sizes]
