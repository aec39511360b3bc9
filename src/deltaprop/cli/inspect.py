"""`deltaprop inspect`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from deltaprop.cli import options
from deltaprop.cli.messages import print_warnings
from deltaprop.workflows.options import UsageError, drop_unset

_MAX_LISTED_FILES = 3


def inspect(
    model_name: options.Model,
    out: Annotated[Path, Option(metavar="REPORT.html", help="The output HTML file.")],
    data: Annotated[
        list[Path] | None, Argument(metavar="[DATA]", help="Samples, a table, activations or text.")
    ] = None,
    labels: options.Labels = None,
    target: options.Target = None,
    weight: options.Weight = None,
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
    latent: Annotated[list[int] | None, Option(min=0, metavar="N", help="A latent to show. Repeatable.")] = None,
    device: options.Device = None,
    jobs: options.Jobs = None,
) -> None:
    """Write a self-contained HTML report on a network, a tabular model, an autoencoder or a transcoder.

    The report shows the model's training history and parameters. DATA adds scores and the largest errors. Text
    adds a feature browser, on its first 65,536 tokens by default.
    """
    from deltaprop.exchange.hub import resolve_model_path
    from deltaprop.reports.page import write_page
    from deltaprop.reports.writer import create_file_sections
    from deltaprop.workflows.models import load_model

    model = resolve_model_path(model_name)
    paths = data or []
    paths_by_role = {"Model": [model], "Data": paths, "Labels": [labels] if labels else []}
    options.check_output(out, model, *paths, *paths_by_role["Labels"], *targets or ())
    loaded, family = load_model(model, **drop_unset(device=device, n_jobs=jobs))
    read_options = drop_unset(decimal=decimal, date_order=date_order, missing=missing, sheet=sheet, encoding=encoding)
    data_options = options.select_family_options(
        model, family, network=drop_unset(labels=labels),
        tabular=drop_unset(target=target, weight=weight) | read_options,
        autoencoder=drop_unset(
            pattern=pattern, key=key, mask=mask, skip=skip, targets=targets, target_key=target_key,
            model=language_model, hook=hook, target_hook=target_hook, context_size=context_size,
            text_column=text_column, max_tokens=max_tokens, latent=latent,
        ),
    )  # fmt: skip
    if not paths:
        options.reject_options("no DATA was passed", **data_options)
    if len(paths) > 1 and family != "autoencoder":
        raise UsageError(f"{model} is not an autoencoder, so DATA is one file, not {len(paths)}.")
    subtitle = " ".join(f"{role}: {_format_names(files)}." for role, files in paths_by_role.items() if files)
    with print_warnings():
        write_page(out, _format_names([model]), subtitle, create_file_sections(loaded, paths, **data_options))
    echo(f"Saved {out}.")


def _format_names(paths: list[Path]) -> str:
    suffix = f" and {len(paths) - _MAX_LISTED_FILES:,} more" * (len(paths) > _MAX_LISTED_FILES)
    return ", ".join(path.name or path.resolve().name for path in paths[:_MAX_LISTED_FILES]) + suffix
