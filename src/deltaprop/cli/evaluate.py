"""`deltaprop evaluate`."""

import json
from typing import Annotated

from typer import Option, echo

from deltaprop.cli import options
from deltaprop.cli.messages import print_warnings
from deltaprop.workflows.options import UsageError, drop_unset


def evaluate(
    model_name: options.Model,
    data: options.Data,
    labels: options.Labels = None,
    target: options.Target = None,
    weight: options.Weight = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    decimal: options.Decimal = None,
    date_order: options.Dates = None,
    missing: options.Missing = None,
    sheet: options.Sheet = None,
    encoding: options.Encoding = None,
    pattern: options.Pattern = None,
    key: options.Key = None,
    mask: options.Mask = None,
    skip: options.Skip = None,
    targets: options.Targets = None,
    target_key: options.TargetKey = None,
    language_model: options.LanguageModel = None,
    hook: options.Hook = None,
    target_hook: options.TargetHook = None,
    context_size: options.ContextSize = None,
    text_column: options.TextColumn = None,
    max_tokens: options.MaxTokens = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
) -> None:
    """Score a model on a table that has its target, on labelled samples, or a dictionary on activations or text."""
    from deltaprop.exchange.hub import resolve_model_path
    from deltaprop.workflows.models import load_model

    model = resolve_model_path(model_name)
    loaded, family = load_model(model, **drop_unset(device=device, n_jobs=jobs))
    read_options = drop_unset(decimal=decimal, date_order=date_order, missing=missing, sheet=sheet, encoding=encoding)
    data_options = options.select_family_options(
        model, family, network=drop_unset(labels=labels),
        tabular=drop_unset(target=target, weight=weight) | read_options,
        autoencoder=drop_unset(
            pattern=pattern, key=key, mask=mask, skip=skip, targets=targets, target_key=target_key,
            model=language_model, hook=hook, target_hook=target_hook, context_size=context_size,
            text_column=text_column, max_tokens=max_tokens,
        ),
    )  # fmt: skip
    if family == "tabular":
        from deltaprop.workflows.tables.evaluation import score_predictions
        from deltaprop.workflows.tables.inputs import predict_labelled_file

        with print_warnings():
            result = score_predictions(loaded, predict_labelled_file(loaded, data, **data_options))
        for note in result.data.notes:
            echo(note, err=True)
        echo(json.dumps(result.to_json()) if as_json else result)
    elif family == "autoencoder":
        from deltaprop.language.evaluation import SplicedReconstruction
        from deltaprop.workflows.activations import open_evaluation_data

        reconstruction = loaded.evaluate(open_evaluation_data(loaded, [data], data_options))
        _, names, (values,), _ = reconstruction.table()
        record = {"rows": reconstruction.n_rows} | dict(zip(names, values, strict=True))
        if isinstance(reconstruction, SplicedReconstruction):
            record |= reconstruction.to_json()
        echo(json.dumps(record) if as_json else reconstruction)
    elif labels is None:
        raise UsageError(f"Missing option '--labels': {model} is scored against a file of labels.")
    else:
        from deltaprop.metrics import to_json_scores
        from deltaprop.workflows.arrays import inference, inputs
        from deltaprop.workflows.arrays.targets import read_targets

        x = inputs.read_inputs(data, loaded.sizes[0])
        scores = inference.score_network(loaded, x, read_targets(loaded, labels, len(x)))
        lines = (
            f"{name:<10}{text}" for name, text in ({"samples": f"{len(x):,}"} | inference.format_scores(scores)).items()
        )
        echo(json.dumps({"rows": len(x)} | to_json_scores(scores)) if as_json else "\n".join(lines))
