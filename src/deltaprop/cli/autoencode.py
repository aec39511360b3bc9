"""`deltaprop autoencode`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option, echo

from deltaprop.cli import options
from deltaprop.cli.launch import LaunchConfig, launch_training, remove_checkpoint
from deltaprop.cli.options import create_count_option
from deltaprop.workflows.options import drop_unset


def autoencode(
    data: Annotated[
        list[Path], Argument(metavar="DATA...", help="Text files, a directory of shards, or .npy or safetensors files.")
    ],
    out: options.OutputModel,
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
    cache_directory: Annotated[Path | None, Option(metavar="DIR", help="Stores the text's activations.")] = None,
    buffer_mb: Annotated[int | None, create_count_option("The shuffle buffer's size in megabytes.")] = None,
    latents: Annotated[int | None, create_count_option("The latent count. Default: derived from the width.")] = None,
    sparsity: Annotated[
        str | None, Option(metavar="NAME", help="topk, batchtopk, matryoshkabatchtopk, jumprelu, l1 or kl.")
    ] = None,
    k: Annotated[int | None, Option("--k", "-k", min=1, metavar="N", help="Active latents, under any top-k.")] = None,
    weight: Annotated[float | None, Option(metavar="LAMBDA", help="The penalty weight: jumprelu, l1, kl.")] = None,
    target: Annotated[float | None, Option(metavar="RHO", help="The target mean activation: kl.")] = None,
    target_l0: Annotated[float | None, Option(metavar="L0", help="The target active latents: jumprelu.")] = None,
    widths: Annotated[str | None, Option(metavar="N,N", help="The nested sizes: matryoshkabatchtopk.")] = None,
    skip_connection: Annotated[bool, Option("--skip-connection", help="Add a linear path to a transcoder.")] = False,
    scale_inputs: Annotated[bool | None, Option(help="Centre and scale the inputs.", show_default=False)] = None,
    batch_size: Annotated[int | None, create_count_option("Rows per step.")] = None,
    epochs: Annotated[int | None, create_count_option("Passes over the data.")] = None,
    max_rows: Annotated[int | None, create_count_option("Total training rows, which set the rate's decay.")] = None,
    learning_rate: Annotated[float | None, Option(metavar="RATE", help="Adam's peak learning rate.")] = None,
    weight_decay: Annotated[float | None, Option(metavar="LAMBDA", help="For the encoder and the decoder.")] = None,
    seed: options.Seed = None,
    metadata: Annotated[str | None, Option(metavar="JSON", help="Any other metadata, as an object.")] = None,
    log_every: Annotated[int | None, create_count_option("Steps between log entries.")] = None,
    checkpoint_every: Annotated[int | None, create_count_option("Steps between checkpoints.")] = None,
    resume: options.Resume = False,
    overwrite: options.Overwrite = False,
    device: options.Device = None,
    jobs: options.Jobs = None,
) -> None:
    """Train a sparse autoencoder, or with targets a transcoder, and save it.

    Text (.txt, .md or JSON Lines) needs --model and --hook. For activation files those options are only metadata. Each
    such file has shape (rows, width) or (sequences, positions, width), and together they may be larger than memory. A
    checkpoint is written next to --out periodically and on Ctrl-C.
    """
    from deltaprop.workflows.autoencoders import AutoencoderRun

    run_options = drop_unset(
        pattern=pattern, key=key, mask=mask, skip=skip, buffer_mb=buffer_mb,
        latents=latents, sparsity=sparsity, k=k, weight=weight, target=target, scale_inputs=scale_inputs,
        batch_size=batch_size, epochs=epochs, max_rows=max_rows, learning_rate=learning_rate, weight_decay=weight_decay,
        seed=seed, log_every=log_every, checkpoint_every=checkpoint_every,
        target_l0=target_l0, widths=_parse_widths(widths), skip_connection=skip_connection or None,
        targets=targets and list(map(str, targets)), target_key=target_key,
        model=language_model, hook=hook, target_hook=target_hook, context_size=context_size,
        text_column=text_column, max_tokens=max_tokens, cache_directory=cache_directory and str(cache_directory),
        metadata=_parse_metadata(metadata),
    )  # fmt: skip
    checkpoint = options.prepare_checkpoint_path(out, *data, *targets or ())
    requested = LaunchConfig(run_options, drop_unset(device=device, n_jobs=jobs), resume)
    with launch_training(requested, checkpoint, overwrite=overwrite) as config:
        run = AutoencoderRun(data, checkpoint, *config)
        for path in out, checkpoint:
            for directory in data[:1] + (targets or []):
                run.check_not_shard(path, directory)
        try:
            echo(run.describe_setup())
            run.fit_model(echo)
            run.model.save(out)
        except KeyboardInterrupt:
            if not run.steps:
                raise
            run.save_checkpoint()
            raise options.TrainingInterrupted(
                f"Stopped after {run.steps:,} steps, and saved {checkpoint}. Add --resume to continue."
            ) from None
        if run.has_checkpoint or overwrite:
            remove_checkpoint(checkpoint)
        echo(f"Saved {out}.")  # Before the evaluation, which may run a language model, fail or be interrupted.
        echo(run.describe_results())


def _parse_widths(text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(width) for width in text.split(",")]
    except ValueError:
        raise BadParameter(f"{text!r} is not a list of integers such as 256,1024.", param_hint="'--widths'") from None


def _parse_metadata(text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    with suppress(ValueError):
        if isinstance(metadata := json.loads(text), dict):
            return metadata
    raise BadParameter(f'{text!r} is not a JSON object such as {{"layer": 6}}.', param_hint="'--metadata'")
