"""Options that several commands take. An omitted option is `None`, so that only the library defines its default."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, TyperException

from deltaprop.files.atomic import validate_replaceable
from deltaprop.files.tables.options import DateOrder, DecimalMark
from deltaprop.workflows.options import UsageError, format_option

_MODEL_DESCRIPTIONS = {
    "network": "a network on arrays",
    "tabular": "a tabular model",
    "autoencoder": "an autoencoder or a transcoder",
}


def _limit_polars_threads(jobs: int | None) -> int | None:
    """Polars sizes its thread pool once, from the environment."""
    if jobs is not None and "polars" not in sys.modules:
        os.environ["POLARS_MAX_THREADS"] = str(jobs)
    return jobs


Model = Annotated[str, Argument(metavar="MODEL", help="A model file or directory, or hf://OWNER/NAME/PATH.")]
Data = Annotated[Path, Argument(metavar="DATA", help="A table (CSV, TSV, Parquet, xlsx) or an array (IDX, .npy).")]
Labels = Annotated[Path | None, Option(metavar="FILE", help="IDX or .npy: a class or a target for each sample.")]
Device = Annotated[str | None, Option(metavar="NAME", help="The back end: cpu, cuda, or numpy (the reference).")]
Jobs = Annotated[int | None, Option(min=1, metavar="N", callback=_limit_polars_threads, help="Maximum thread count.")]

OutputModel = Annotated[Path, Option(metavar="MODEL", help="The output model file.")]
Seed = Annotated[int | None, Option(min=0, metavar="N", help="The random seed. Default: drawn and printed.")]
Resume = Annotated[bool, Option("--resume", help="Continue from the checkpoint next to --out.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Start a new run, replacing the checkpoint next to --out.")]

Target = Annotated[list[str] | None, Option(metavar="COLUMN", help="A table's target, if not named as in training.")]
Weight = Annotated[str | None, Option(metavar="COLUMN", help="A table's sample weights.")]
Decimal = Annotated[DecimalMark | None, Option(help="The decimal mark, for ambiguous numbers such as 1,234.")]
Dates = Annotated[DateOrder | None, Option(help="The field order, for ambiguous dates such as 01/02/2024.")]
Missing = Annotated[list[str] | None, Option(metavar="TEXT", help="An additional missing-value token.")]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook to read.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The encoding of a text file. Default: detected.")]

Pattern = Annotated[str | None, Option(metavar="GLOB", help="Selects the shards in the directory.")]
Key = Annotated[str | None, Option(metavar="NAME", help="The tensor to read from each safetensors file.")]
Mask = Annotated[str | None, Option(metavar="NAME", help="A tensor, file or glob: 0 marks padding.")]
Skip = Annotated[int | None, Option(min=0, metavar="N", help="Positions to drop from the start of each sequence.")]
Targets = Annotated[list[Path] | None, Option(metavar="PATH", help="A transcoder's targets: a directory or a file.")]
TargetKey = Annotated[str | None, Option(metavar="NAME", help="The tensor that holds a transcoder's targets.")]

LanguageModel = Annotated[str | None, Option("--model", metavar="NAME", help="A Hugging Face model or its directory.")]
Hook = Annotated[str | None, Option(metavar="MODULE", help="The module whose output is read: transformer.h.2.")]
TargetHook = Annotated[str | None, Option(metavar="MODULE", help="The module whose output a transcoder predicts.")]
ContextSize = Annotated[int | None, Option(min=1, metavar="N", help="Tokens per sequence.")]
TextColumn = Annotated[str | None, Option(metavar="NAME", help="The field to read from a .jsonl file.")]
MaxTokens = Annotated[int | None, Option(min=1, metavar="N", help="Read only this many tokens of the text.")]


class TrainingInterrupted(TyperException):
    """Ctrl-C or SIGTERM stopped the training, and a checkpoint was saved."""

    exit_code = 130


def create_count_option(description: str, minimum: int = 1) -> Any:
    return Option(min=minimum, metavar="N", help=description)


def reject_options(reason: str, **options: Any) -> None:
    """Raise `UsageError` if one of `options` is set. `None` and `False` are unset."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise UsageError(f"{format_option(name)} does not apply: {reason}.")


def select_family_options(model_path: Path, family: str, **options_by_family: dict[str, Any]) -> dict[str, Any]:
    """Return the options of the model's `family`, and reject those of the other families."""
    selected = options_by_family.pop(family, {})
    for options in options_by_family.values():
        reject_options(f"{model_path} is {_MODEL_DESCRIPTIONS[family]}", **options)
    return selected


def check_output(out: Path, *inputs: Path) -> None:
    """Raise before any work is done if `out` cannot be written or is one of `inputs`."""
    for source in inputs:
        if out.exists() and out.samefile(source):
            raise ValueError(f"Writing {out} would overwrite the input {source}. Choose another --out.")
    validate_replaceable(out)


def prepare_checkpoint_path(out: Path, *inputs: Path) -> Path:
    """Return `m.checkpoint.safetensors` for `m.safetensors`, after `check_output` on both."""
    checkpoint = out.parent / f"{out.stem}.checkpoint{out.suffix}"
    for path in out, checkpoint:
        check_output(path, *inputs)
    return checkpoint
