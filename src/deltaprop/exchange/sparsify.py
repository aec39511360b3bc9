"""Export and import TopK autoencoders and transcoders in the directory format of EleutherAI's sparsify."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.estimators.autoencoder import SparseAutoencoder, SparseDictionary, Transcoder
from deltaprop.exchange.directories import (
    CONFIG_FILENAME,
    EXTENSION_KEY,
    RUN_CONFIG_FILENAME,
    WEIGHTS_FILENAMES,
    ConfigFile,
    WeightsFile,
    get_exportable_sparsity,
    write_directory,
)
from deltaprop.formulas.sparsity import TopK


def write(model: SparseDictionary, directory: Path) -> None:
    sparsity, is_transcoder = get_exportable_sparsity(model, "sparsify", TopK), isinstance(model, Transcoder)
    width, latent_count, output_width = model._net.sizes
    if output_width != width:
        raise ValueError(
            f"The sparsify format requires equal input and output widths, but they are {width} and {output_width}. "
            "The saelens format does not."
        )
    # In an autoencoder, sparsify subtracts the decoder's bias from each input before encoding it.
    bias_offset = 0 if is_transcoder else model.encoder_ @ model.decoder_bias_.astype(np.float64)
    tensors = {
        "encoder.weight": model.encoder_,
        "encoder.bias": model.encoder_bias_ + bias_offset,
        "W_dec": model.components_,
        "b_dec": model.decoder_bias_,
    }
    if model.skip_weights_ is not None:
        tensors["W_skip"] = model.skip_weights_
    config: dict[str, Any] = {
        "activation": "topk",
        "k": sparsity.k,
        "d_in": width,
        "num_latents": latent_count,
        "transcode": is_transcoder,
        "skip_connection": "W_skip" in tensors,
        # Otherwise sparsify's trainer would change the reconstructions before the first step of fine-tuning.
        "normalize_decoder": bool(np.allclose(np.linalg.norm(model.components_, axis=1), 1, atol=1e-4)),
    }
    if model.metadata:
        config["metadata"] = model.metadata
    if model.activation_settings_:
        config[EXTENSION_KEY] = {"activation_settings": model.activation_settings_}
    write_directory(directory, "sparsify", config, tensors)


def read_model(directory: Path, **device_options: Any) -> SparseDictionary:
    config = ConfigFile.read(directory / CONFIG_FILENAME)
    config.get_choice("activation", "topk")
    config.get_choice("signed", False)
    declares_transcoder, runs = config.get_choice("transcode", False, True), list(_find_run_configs(directory))
    # Earlier versions of sparsify record `transcode` only in the run, and a transcoder has an autoencoder's tensors.
    sections = [section for _, run in runs for section in (run, run.get_section("sae"))]
    is_transcoder = declares_transcoder or any(section.get_choice("transcode", False, True) for section in sections)
    metadata = config.get_section("metadata").values
    for hookpoint, run in runs:
        metadata = metadata or _get_run_metadata(hookpoint, run.values, is_transcoder)

    width = config.get_count("d_in")
    if config.values.get("num_latents"):
        latent_count = config.get_count("num_latents")
    else:
        latent_count = width * config.get_count("expansion_factor")
    weights = WeightsFile(directory / WEIGHTS_FILENAMES["sparsify"])
    encoder, components = (weights.pop_tensor(name, latent_count, width) for name in ("encoder.weight", "W_dec"))
    bias, decoder_bias = weights.pop_tensor("encoder.bias", latent_count), weights.pop_tensor("b_dec", width)
    options = {"metadata": metadata, **device_options}
    if config.get_choice("skip_connection", False, True):
        options["skip_weights"] = weights.pop_tensor("W_skip", width, width)
    weights.raise_if_tensors_remain()
    if not declares_transcoder:  # As in sparsify, whatever the run's config says.
        bias = bias - encoder @ decoder_bias
    cls = Transcoder if is_transcoder or "skip_weights" in options else SparseAutoencoder
    model = cls.from_weights(TopK(config.get_count("k")), encoder, bias, components, decoder_bias, **options)
    model.activation_settings_ = config.get_section(EXTENSION_KEY).get_section("activation_settings").values
    return model


def _find_run_configs(directory: Path) -> Iterator[tuple[str, ConfigFile]]:
    """sparsify's trainer writes `RUN/config.json`, and each model to `RUN/HOOKPOINT` or `RUN/HOOKPOINT/seedN`."""
    for path in dict.fromkeys([Path(os.path.abspath(directory)), directory.resolve()]):  # noqa: PTH100 (Keeps symlinks.)
        hook_directory = path.parent if re.fullmatch(r"seed\d+", path.name) else path
        for parent in dict.fromkeys((path, path.parent, hook_directory.parent)):
            if (config_path := parent / RUN_CONFIG_FILENAME).is_file():
                yield hook_directory.name, ConfigFile.read(config_path)


def _get_run_metadata(hookpoint: str, run: dict[str, Any], is_transcoder: bool) -> dict[str, Any]:
    if not isinstance(run.get("hookpoints"), list) or hookpoint not in run["hookpoints"]:
        return {}
    # Equal hooks stand for the input and the output of one module.
    hooks = dict.fromkeys(("hook", "target_hook") if is_transcoder else ("hook",), hookpoint)
    metadata = {"model": run.get("model"), **hooks, "context_size": run.get("ctx_len")}
    return {key: value for key, value in metadata.items() if value is not None}
