"""Convert between SAELens's `cfg.metadata` and a model's `metadata` and `activation_settings_`."""

import re
from typing import Any

SETTING_KEYS = (
    "prepend_bos", "seqpos_slice", "exclude_special_tokens", "disable_concat_sequences", "sequence_separator_token",
    "model_class_name", "model_from_pretrained_kwargs", "hook_head_index", "hf_hook_name",
    "training_architecture", "training_architecture_details", "sae_lens_training_version",
)  # fmt: skip
"""The entries of `cfg.metadata` that belong in `activation_settings_`."""

_SAELENS_KEYS = {"model": "model_name", "hook": "hook_name", "target_hook": "hook_name_out"}
# The attribute of a Hugging Face causal language model that holds its base model, by a child of that base model.
_BASE_MODEL_PREFIXES = {
    **dict.fromkeys(("h", "blocks", "wte", "wpe", "drop", "ln_f", "word_embeddings"), "transformer"),
    **dict.fromkeys(("layers", "embed_tokens", "norm", "decoder"), "model"),
    **dict.fromkeys(("embed_in", "final_layer_norm"), "gpt_neox"),
}
# These families also have `layers`, so only the model's name distinguishes them.
_PREFIXES_BY_MODEL_NAME = {"pythia|neox": "gpt_neox", "mamba": "backbone"}


def build_saelens_metadata(metadata: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    """Return `cfg.metadata`. The user's `metadata` overrides `settings`, which override the defaults."""
    entries = {_SAELENS_KEYS.get(key, key): value for key, value in metadata.items()}
    defaults: dict[str, Any] = {"prepend_bos": True, "sae_lens_training_version": None}
    for key in "hook_name", "hook_name_out":
        if isinstance(hook := entries.get(key), str):
            is_module_path = "hook_" not in hook  # Otherwise it is a name of TransformerLens.
            defaults.setdefault("model_class_name", "AutoModelForCausalLM" if is_module_path else "TransformerBridge")
            if is_module_path:
                entries[key] = _qualify_module_path(hook, str(entries.get("model_name")))
    # Without a version, SAELens treats the file as one from before version 6 and discards the metadata.
    return defaults | settings | entries | {"sae_lens_version": "6.0.0"}


def split_saelens_metadata(entries: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the `metadata` and the `activation_settings_` that `cfg.metadata` contains."""
    keys = {saelens_key: key for key, saelens_key in _SAELENS_KEYS.items()}
    metadata = {
        keys.get(key, key): value
        for key, value in entries.items()
        if value is not None and key not in (*SETTING_KEYS, "sae_lens_version")
    }
    # None disables the separator. For every other key it means unknown.
    is_known = {key: value is not None or key == "sequence_separator_token" for key, value in entries.items()}
    return metadata, {key: entries[key] for key in SETTING_KEYS if is_known.get(key)}


def _qualify_module_path(path: str, model_name: str) -> str:
    """sparsify's paths, such as `h.2`, are relative to the base model. SAELens's start at the causal language model."""
    child = path.partition(".")[0]
    prefix = _BASE_MODEL_PREFIXES.get(child)
    for pattern, family_prefix in _PREFIXES_BY_MODEL_NAME.items():
        if child == "layers" and re.search(pattern, model_name, re.IGNORECASE):
            prefix = family_prefix
    return f"{prefix}.{path}" if prefix else path
