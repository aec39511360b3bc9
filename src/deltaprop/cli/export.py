"""`deltaprop export`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from deltaprop.cli import options
from deltaprop.exchange.export import FORMATS
from deltaprop.exchange.export import export as export_model


def export(
    model_name: options.Model,
    to: Annotated[str, Option("--format", metavar="FORMAT", help=f"One of {', '.join(FORMATS)}.")],
    out: Annotated[Path, Option(metavar="PATH", help="The output file or directory.")],
) -> None:
    """Write a model in another library's format."""
    from deltaprop.exchange.hub import resolve_model_path
    from deltaprop.exchange.loading import load

    model = resolve_model_path(model_name)
    if out.exists() and out.samefile(model):
        raise ValueError(f"Writing {out} would overwrite the model. Choose another --out.")
    export_model(load(model), out, to)
    echo(f"Saved {out}.")
