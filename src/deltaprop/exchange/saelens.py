"""Export and import sparse autoencoders and transcoders in the directory format of SAELens."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from deltaprop.estimators.autoencoder import SparseAutoencoder, SparseDictionary, Transcoder
from deltaprop.exchange.directories import (
    CONFIG_FILENAME,
    EXTENSION_KEY,
    WEIGHTS_FILENAMES,
    ConfigFile,
    WeightsFile,
    get_exportable_sparsity,
    write_directory,
)
from deltaprop.exchange.saelens_metadata import SETTING_KEYS, build_saelens_metadata, split_saelens_metadata
from deltaprop.formulas.sparsity import L1, BatchTopK, JumpReLU, MatryoshkaBatchTopK, SparseActivation, TopK

# The architectures of checkpoints. A final model is saved as "jumprelu", with one of these as `training_architecture`.
_BATCH_TOP_K_ARCHITECTURES = ("batchtopk", "matryoshka_batchtopk")
_TRAINING_DETAILS = "training_architecture_details"
# A transcoder's architecture is an autoencoder's, with or without a skip connection.
_TRANSCODER_ARCHITECTURES = {
    "transcoder": ("standard", False),
    "skip_transcoder": ("standard", True),
    "topk_transcoder": ("topk", False),
    "topk_skip_transcoder": ("topk", True),
    "jumprelu_transcoder": ("jumprelu", False),
    "jumprelu_skip_transcoder": ("jumprelu", True),
}
# Before version 6 there was no "metadata" section: its entries were at the top level.
_LEGACY_KEYS = {
    "hook_point": "hook_name",
    "hook_point_head_index": "hook_head_index",
    "activation_fn_str": "activation_fn",
}
_LEGACY_METADATA_KEYS = ("model_name", "hook_name", "hook_name_out", "context_size", "dataset_path", "neuronpedia_id")


def write(model: SparseDictionary, directory: Path) -> None:
    sparsity = get_exportable_sparsity(model, "saelens", TopK, BatchTopK, MatryoshkaBatchTopK, JumpReLU, L1)
    metadata = model.metadata or {}
    entries = build_saelens_metadata(metadata, model.activation_settings_)
    if training := _describe_training(sparsity, len(model.encoder_)):
        name, details = training
        if entries.get("training_architecture") == name:  # An imported model keeps the other details.
            details = (entries.get(_TRAINING_DETAILS) or {}) | details
        entries |= {"training_architecture": name, _TRAINING_DETAILS: details}
    imported_metadata, _ = split_saelens_metadata(entries)
    tensors = {
        "W_enc": model.encoder_.T,
        "b_enc": model.encoder_bias_,
        "W_dec": model.components_,
        "b_dec": model.decoder_bias_,
    }
    config: dict[str, Any] = {
        "architecture": "standard",
        "d_in": model.encoder_.shape[1],
        "d_sae": len(model.encoder_),
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": False,
        "normalize_activations": "none",
        "reshape_activations": "hook_z" if str(entries.get("hook_name")).endswith("hook_z") else "none",
        "metadata": entries,
        EXTENSION_KEY: {  # What an import could not recover from the other entries.
            "sparsity": {"type": type(sparsity).__name__, **vars(sparsity)},
            "metadata": {
                key: value for key, value in metadata.items() if (key, value) not in imported_metadata.items()
            },
        },
    }
    if isinstance(sparsity, TopK):
        config |= {"architecture": "topk", "k": sparsity.k, "rescale_acts_by_decoder_norm": False}
    elif model.threshold_.any() or not isinstance(sparsity, L1):
        config["architecture"], tensors["threshold"] = "jumprelu", model.threshold_
    if isinstance(model, Transcoder):
        names = {variant: name for name, variant in _TRANSCODER_ARCHITECTURES.items()}
        architecture = names[config["architecture"], model.skip_weights_ is not None]
        config |= {"architecture": architecture, "d_out": len(model.decoder_bias_), "reshape_activations": "none"}
    if model.skip_weights_ is not None:
        tensors["W_skip"] = model.skip_weights_
    write_directory(directory, "saelens", config, tensors)


def _describe_training(sparsity: SparseActivation, latent_count: int) -> tuple[str, dict[str, Any]] | None:
    """Return SAELens's training architecture and its options, if the inference architecture would lose them."""
    if isinstance(sparsity, MatryoshkaBatchTopK):
        return "matryoshka_batchtopk", {"k": sparsity.k, "matryoshka_widths": sparsity.resolve_widths(latent_count)}
    if isinstance(sparsity, BatchTopK):
        return "batchtopk", {"k": sparsity.k}
    if sparsity.target_l0:
        return "jumprelu", {"jumprelu_sparsity_loss_mode": "quadratic", "target_l0": sparsity.target_l0}
    return None


def read_model(directory: Path, **device_options: Any) -> SparseDictionary:
    config = _upgrade_legacy_config(ConfigFile.read(directory / CONFIG_FILENAME))
    name = config.get_choice(
        "architecture", "standard", "topk", "jumprelu", "gated", *_BATCH_TOP_K_ARCHITECTURES, *_TRANSCODER_ARCHITECTURES
    )
    architecture, has_skip_connection = _TRANSCODER_ARCHITECTURES.get(name, (name, False))
    is_transcoder = name in _TRANSCODER_ARCHITECTURES
    # The other modes depend on each row, or on a factor that SAELens folds into the weights only when training ends.
    config.get_choice("normalize_activations", "none")
    entries = config.get_section("metadata")
    metadata, settings = split_saelens_metadata(entries.values)
    if is_transcoder:
        config.get_choice("apply_b_dec_to_input", False)
    else:  # A transcoder of a fork of SAELens must not load as an autoencoder.
        config.get_choice("is_transcoder", False)
        entries.get_choice("hook_name_out", entries.values.get("hook_name"))
        metadata.pop("target_hook", None)
    metadata |= config.get_section(EXTENSION_KEY).get_section("metadata").values

    width, latent_count = config.get_count("d_in"), config.get_count("d_sae")
    output_width = config.get_count("d_out") if is_transcoder else width
    weights = WeightsFile(directory / WEIGHTS_FILENAMES["saelens"])
    encoder = weights.pop_tensor("W_enc", width, latent_count).T
    bias = weights.pop_tensor("b_mag" if architecture == "gated" else "b_enc", latent_count)
    components = weights.pop_tensor("W_dec", latent_count, output_width)
    decoder_bias = weights.pop_tensor("b_dec", output_width)
    options = {"metadata": metadata, **device_options}
    if has_skip_connection:
        options["skip_weights"] = weights.pop_tensor("W_skip", output_width, width)

    threshold = np.zeros(latent_count)
    if architecture == "gated":  # The gate has the encoder's direction, so it is a threshold on the magnitude.
        gain = np.exp(weights.pop_tensor("r_mag", latent_count))
        encoder, threshold = encoder * gain[:, None], bias - gain * weights.pop_tensor("b_gate", latent_count)
    elif architecture in _BATCH_TOP_K_ARCHITECTURES:
        threshold += weights.pop_tensor("topk_threshold")
    elif "log_threshold" in weights:
        threshold = np.exp(weights.pop_tensor("log_threshold", latent_count))
    elif architecture == "jumprelu":
        threshold = weights.pop_tensor("threshold", latent_count)
    weights.pop_unit_scaling_factors(latent_count)
    weights.raise_if_tensors_remain()

    if not is_transcoder and config.values.get("apply_b_dec_to_input", True):
        bias = bias - encoder @ decoder_bias
    if config.values.get("rescale_acts_by_decoder_norm") and architecture in ("topk", *_BATCH_TOP_K_ARCHITECTURES):
        norms = np.linalg.norm(components, axis=1, keepdims=True)
        encoder, bias, components = encoder * norms, bias * norms[:, 0], components / np.where(norms, norms, 1)
    sparsity, cls = _read_sparsity(config, architecture), Transcoder if is_transcoder else SparseAutoencoder
    model = cls.from_weights(sparsity, encoder, bias, components, decoder_bias, np.maximum(threshold, 0), **options)
    model.activation_settings_ = settings
    return model


def _read_sparsity(config: ConfigFile, architecture: str) -> SparseActivation:
    entries, training = config.get_section("metadata"), config  # A checkpoint has its options at the top level.
    if architecture == "jumprelu" and entries.values.get("training_architecture") in _BATCH_TOP_K_ARCHITECTURES:
        architecture, training = entries.values["training_architecture"], entries.get_section(_TRAINING_DETAILS)
    elif architecture == "jumprelu" and entries.values.get(_TRAINING_DETAILS):
        training = entries.get_section(_TRAINING_DETAILS)
    exported = config.get_section(EXTENSION_KEY).get_section("sparsity").values
    if architecture == "matryoshka_batchtopk":
        widths = exported.get("widths", training.values.get("matryoshka_widths") or ())
        return MatryoshkaBatchTopK(training.get_count("k"), widths)
    if architecture in ("topk", "batchtopk"):
        return (TopK if architecture == "topk" else BatchTopK)(training.get_count("k"))
    # SAELens's penalty coefficients have other units, so only our own exports restore the penalty weight.
    cls = L1 if architecture == "standard" or exported.get("type") == "L1" else JumpReLU
    if training.values.get("jumprelu_sparsity_loss_mode") == "quadratic":  # The other modes ignore `target_l0`.
        exported = {"target_l0": training.values.get("target_l0")} | exported
    return cls(**{field.name: exported[field.name] for field in fields(cls) if field.name in exported})


def _upgrade_legacy_config(config: ConfigFile) -> ConfigFile:
    if isinstance(config.values.get("metadata"), dict):
        return config
    values = {_LEGACY_KEYS.get(key, key): value for key, value in config.values.items()}
    values["metadata"] = {key: values[key] for key in (*_LEGACY_METADATA_KEYS, *SETTING_KEYS) if key in values}
    values["normalize_activations"] = values.get("normalize_activations") or "none"
    config = ConfigFile(config.path, values)
    if config.get_choice("activation_fn", "relu", "topk") == "topk":
        values["architecture"] = "topk"
    options = config.get_section("activation_fn_kwargs")
    options.get_choice("signed", False)
    values["k"] = options.values.get("k", values.get("k"))
    return config
