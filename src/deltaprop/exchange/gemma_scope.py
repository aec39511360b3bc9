"""Import Gemma Scope's JumpReLU autoencoders and transcoders.

The first release has only `params.npz`, so the path tells what a model is for. Gemma Scope 2 has `params.safetensors`
and usually a `config.json`. Hooks get the names that SAELens gives them.
"""

import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.estimators.autoencoder import SparseAutoencoder, SparseDictionary, Transcoder
from deltaprop.exchange.directories import RUN_CONFIG_FILENAME, WEIGHTS_FILENAMES, ConfigFile, WeightsFile
from deltaprop.formulas.sparsity import JumpReLU

# The `hook` and `target_hook` within a block: by the repository's suffix, or in Gemma Scope 2 by the parent directory.
_HOOKS_BY_SITE = {
    **dict.fromkeys(("res", "resid_post"), ("hook_resid_post",)),
    **dict.fromkeys(("mlp", "mlp_out"), ("hook_mlp_out",)),
    **dict.fromkeys(("att", "attn_out"), ("attn.hook_z",)),
    "transcoders": ("ln2.hook_normalized", "hook_mlp_out"),
    "transcoder": ("mlp.hook_in", "hook_mlp_out"),
}
_FIRST_RELEASE_PATH = re.compile(r".*gemma-scope-(?P<size>\d+b)-(?P<variant>pt|it)-(?P<site>res|mlp|att|transcoders)\b")
_SECOND_RELEASE_PATH = re.compile(r".*/(?P<site>resid_post|mlp_out|attn_out|transcoder)(_all)?/layer_[^/]+$")
_CONTEXT_SIZE = 1024


def read_model(path: Path, **device_options: Any) -> SparseDictionary:
    """`path` is the file of weights."""
    directory, weights = Path(os.path.abspath(path)).parent, WeightsFile(path)  # noqa: PTH100 (Keeps symlinks.)
    is_first_release = path.name == WEIGHTS_FILENAMES["gemma_scope"]
    config_path = directory / RUN_CONFIG_FILENAME
    config = ConfigFile.read(config_path) if config_path.is_file() else ConfigFile(config_path, {})
    config.get_choice("architecture", "jump_relu")
    metadata = _infer_metadata(directory.as_posix(), is_first_release, config)

    encoder_name, decoder_name = ("W_enc", "W_dec") if "W_enc" in weights else ("w_enc", "w_dec")
    (width, latent_count), (_, output_width) = map(weights.get_matrix_shape, (encoder_name, decoder_name))
    encoder, bias = weights.pop_tensor(encoder_name, width, latent_count).T, weights.pop_tensor("b_enc", latent_count)
    components = weights.pop_tensor(decoder_name, latent_count, output_width)
    decoder_bias = weights.pop_tensor("b_dec", output_width)
    threshold = np.maximum(weights.pop_tensor("threshold", latent_count), 0)
    options = {"metadata": metadata, **device_options}
    if "affine_skip_connection" in weights or config.values.get("affine_connection"):
        options["skip_weights"] = weights.pop_tensor("affine_skip_connection", width, output_width).T
    weights.pop_unit_scaling_factors(latent_count)
    weights.raise_if_tensors_remain()
    if metadata.get("hook") == "hook_embed":  # It was trained before Gemma multiplies the embeddings by √width.
        factor = math.sqrt(width)
        encoder, components, decoder_bias = encoder / factor, components * factor, decoder_bias * factor

    module_paths = {config.values.get(key) for key in ("hf_hook_point_in", "hf_hook_point_out")} - {None}
    is_transcoder = "target_hook" in metadata or "skip_weights" in options or len(module_paths) > 1
    cls = Transcoder if is_transcoder or output_width != width else SparseAutoencoder
    return cls.from_weights(JumpReLU(), encoder, bias, components, decoder_bias, threshold, **options)


def _infer_metadata(directory: str, is_first_release: bool, config: ConfigFile) -> dict[str, Any]:
    match = (_FIRST_RELEASE_PATH if is_first_release else _SECOND_RELEASE_PATH).match(directory)
    if not match:
        return {}
    metadata: dict[str, Any] = {"context_size": _CONTEXT_SIZE}
    if is_first_release:
        metadata["model"] = f"google/gemma-2-{match['size']}{'-it' if match['variant'] == 'it' else ''}"
    elif release := re.search(r"gemma-scope-2-(\d+[bm]-(?:pt|it))", directory):
        metadata["model"] = f"google/gemma-3-{release[1]}".replace("270m-pt", "270m")
    elif isinstance(config.values.get("model_name"), str):
        metadata["model"] = config.values["model_name"]
    subdirectory = directory[match.end("site") :]
    if "/embedding/" in subdirectory:
        return metadata | {"hook": "hook_embed"}
    layer = re.search(r"/layer_(\d+)", subdirectory)
    hooks = zip(("hook", "target_hook"), _HOOKS_BY_SITE[match["site"]], strict=False)
    return metadata | {key: f"blocks.{layer[1]}.{hook}" if layer else None for key, hook in hooks}
