import json

import numpy as np
import pytest
import safetensors.numpy

import deltaprop as dp
from deltaprop.exchange.export import export

WEIGHTS = "sae_weights.safetensors"
SPARSITY_CASES = [
    (dp.TopK(3), "topk"),
    (dp.BatchTopK(3), "jumprelu"),
    (dp.JumpReLU(0.3, 0.5), "jumprelu"),
    (dp.L1(1.0), "standard"),
    (dp.MatryoshkaBatchTopK(3, widths=[4, 10]), "jumprelu"),
    (dp.JumpReLU(0.3, target_l0=2.5), "jumprelu"),
]
METADATA = {"model": "distilgpt2", "hook": "blocks.2.hook_resid_post", "context_size": 128, "notes": {"a": [1]}}


def compute_reference_outputs(x, config, tensors):
    """The latents and the reconstruction that a directory stands for."""
    norms = np.linalg.norm(tensors["W_dec"], axis=1) if config.get("rescale_acts_by_decoder_norm") else 1
    product = (x - config["apply_b_dec_to_input"] * tensors["b_dec"]) @ tensors["W_enc"]
    if config["architecture"] == "gated":
        z = (product * np.exp(tensors["r_mag"]) + tensors["b_mag"]) * (product + tensors["b_gate"] > 0)
    else:
        z = (product + tensors["b_enc"]) * norms
    if config["architecture"] == "topk":
        z = z * (z >= np.sort(z)[:, [-config["k"]]])
    threshold = tensors.get("threshold", tensors.get("topk_threshold", np.exp(tensors.get("log_threshold", -np.inf))))
    latents = np.maximum(z, 0) * (z > threshold)
    return latents, (latents / norms) @ tensors["W_dec"] + tensors["b_dec"]


@pytest.fixture
def config():
    return {"architecture": "standard", "d_in": 6, "d_sae": 20, "apply_b_dec_to_input": True, "metadata": {}}


@pytest.fixture
def tensors(normal):
    return {"W_enc": normal(6, 20), "b_enc": normal(20), "W_dec": normal(20, 6), "b_dec": normal(6)}


@pytest.mark.parametrize(("sparsity", "architecture"), SPARSITY_CASES)
def test_export_round_trips_with_identical_outputs(sparsity, architecture, autoencoder, x, check_results, tmp_path):
    model = autoencoder(sparsity, metadata=METADATA)
    export(model, tmp_path / "new" / "sae", "saelens")
    config = json.loads((tmp_path / "new/sae/cfg.json").read_text())
    results = compute_reference_outputs(x, config, safetensors.numpy.load_file(tmp_path / "new/sae" / WEIGHTS))
    loaded = dp.load(tmp_path / "new/sae", device="numpy")
    check_results(model, *results)
    check_results(loaded, *results)
    assert (config["architecture"], config["metadata"]["hook_name"]) == (architecture, METADATA["hook"])
    assert (loaded.metadata, loaded.device, loaded.sparsity) == (METADATA, "numpy", sparsity)


@pytest.mark.parametrize("subtracts", [False, True])
@pytest.mark.parametrize(
    ("settings", "shapes"),
    [
        ({}, {}),
        ({"architecture": "topk", "k": 4}, {}),
        ({"architecture": "topk", "k": 4, "rescale_acts_by_decoder_norm": True}, {}),
        ({"architecture": "batchtopk", "k": 3.5, "rescale_acts_by_decoder_norm": True}, {"topk_threshold": ()}),
        ({"architecture": "jumprelu"}, {"threshold": (20,)}),
        ({"architecture": "jumprelu"}, {"log_threshold": (20,)}),
        ({"architecture": "gated"}, {"b_gate": (20,), "b_mag": (20,), "r_mag": (20,)}),
    ],
)
def test_import_matches_the_reference_outputs(
    settings, shapes, subtracts, config, tensors, normal, write_directory, x, check_results
):
    config |= settings | {"apply_b_dec_to_input": subtracts}
    tensors |= {name: normal(*shape) if shape else np.array(1.5) for name, shape in shapes.items()}
    if "b_mag" in tensors:
        del tensors["b_enc"]
    check_results(dp.load(write_directory(WEIGHTS, config, tensors)), *compute_reference_outputs(x, config, tensors))


LEGACY_CONFIG = {
    "d_in": 6, "d_sae": 20, "dtype": "torch.float32", "hook_point": "blocks.0.hook_resid_pre", "model_name": "gpt2",
    "activation_fn_str": "topk", "activation_fn_kwargs": {"k": 2}, "normalize_activations": False,
}  # fmt: skip


def test_file_from_before_version_6_is_imported(config, tensors, write_directory, x, check_results):
    model = dp.load(write_directory(WEIGHTS, LEGACY_CONFIG, tensors | {"scaling_factor": np.ones(20)}))
    check_results(model, *compute_reference_outputs(x, config | {"architecture": "topk", "k": 2}, tensors))
    assert model.metadata == {"model": "gpt2", "hook": "blocks.0.hook_resid_pre"}


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        ({"architecture": "temporal"}, {}, "architecture = 'temporal'"),
        ({"architecture": "transcoder", "apply_b_dec_to_input": True}, {}, "apply_b_dec_to_input = True"),
        ({"architecture": "skip_transcoder", "apply_b_dec_to_input": False, "d_out": 6}, {}, "no tensor 'W_skip'"),
        ({"normalize_activations": "layer_norm"}, {}, "normalize_activations = 'layer_norm'"),
        ({"normalize_activations": "expected_average_only_in"}, {}, "'expected_average_only_in'"),
        ({"metadata": None, "activation_fn_str": "tanh-relu"}, {}, "'tanh-relu'"),
        (LEGACY_CONFIG | {"metadata": None, "activation_fn_kwargs": {"k": 2, "signed": True}}, {}, "signed = True"),
        ({"metadata": {"hook_name": "a.hook_in", "hook_name_out": "a.hook_out"}}, {}, "hook_name_out = 'a.hook_out'"),
        ({"metadata": None, "is_transcoder": True}, {}, "is_transcoder = True"),
        ({"architecture": "topk"}, {}, "positive number as k"),
        ({"architecture": "jumprelu"}, {}, "no tensor 'threshold'"),
        ({"d_sae": 10**12}, {}, r"'W_enc' of shape \(6, 20\)"),
        ({}, {"b_dec": np.full(6, np.nan)}, "NaN or infinity in 'b_dec'"),
        ({}, {"W_skip": np.eye(6)}, "'W_skip'"),
        ({}, {"scaling_factor": np.full(20, 2.0)}, "scaling_factor that is not 1"),
    ],
)
def test_unsupported_feature_is_named_in_the_error(settings, changes, message, config, tensors, write_directory):
    with pytest.raises(ValueError, match=message):
        dp.load(write_directory(WEIGHTS, config | settings, tensors | changes))


def run_saelens(sae, x):
    import torch

    with torch.no_grad():
        return sae.encode(torch.from_numpy(x)).numpy(), sae(torch.from_numpy(x)).numpy()


@pytest.mark.parametrize(("sparsity", "architecture"), SPARSITY_CASES)
def test_real_saelens_loads_our_export(sparsity, architecture, peer, autoencoder, x, check_results, tmp_path):
    model = autoencoder(sparsity, metadata=METADATA)
    export(model, tmp_path, "saelens")
    sae = peer("sae_lens").SAE.load_from_disk(tmp_path)
    check_results(model, *run_saelens(sae, x))
    found = [sae.cfg.metadata[name] for name in ("model_name", "hook_name", "context_size", "notes")]
    assert (sae.cfg.architecture(), found) == (architecture, list(METADATA.values()))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("subtracts", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"architecture": "standard"},
        {"architecture": "gated"},
        {"architecture": "jumprelu", "target_l0": 7},
        {"architecture": "jumprelu", "target_l0": 3, "jumprelu_sparsity_loss_mode": "quadratic"},
        {"architecture": "topk", "k": 4},
        {"architecture": "topk", "k": 4, "rescale_acts_by_decoder_norm": False},
        {"architecture": "batchtopk", "k": 4},
        {"architecture": "matryoshka_batchtopk", "k": 4, "matryoshka_widths": [5, 20]},
    ],
    ids=str,
)
def test_real_saelens_files_load_here(settings, subtracts, dtype, peer, x, check_results, tmp_path):
    sae_lens, torch = peer("sae_lens"), peer("torch")
    torch.manual_seed(0)
    settings = settings | {"d_in": 6, "d_sae": 20, "apply_b_dec_to_input": subtracts, "dtype": dtype}
    training = sae_lens.TrainingSAE.from_dict(settings)
    for tensor in training.state_dict().values():
        tensor.normal_() if tensor.ndim else tensor.fill_(1.5)
    training.save_model(tmp_path / "checkpoint")
    training.save_inference_model(tmp_path / "final")
    results = run_saelens(sae_lens.SAE.load_from_disk(tmp_path / "final", dtype="float32"), x)
    check_results(dp.load(tmp_path / "final"), *results)
    expected_sparsities = {
        "batchtopk": dp.BatchTopK(4),
        "matryoshka_batchtopk": dp.MatryoshkaBatchTopK(4, widths=[5, 20]),
        "jumprelu": dp.JumpReLU(target_l0=3 if "jumprelu_sparsity_loss_mode" in settings else None),
    }
    if expected := expected_sparsities.get(settings["architecture"]):
        assert dp.load(tmp_path / "final").sparsity == dp.load(tmp_path / "checkpoint").sparsity == expected
    assert dp.load(tmp_path / "final").metadata == {}
    if dtype == "float32":  # In bfloat16, folding the norms for the final file has rounded the weights.
        check_results(dp.load(tmp_path / "checkpoint"), *results)


@pytest.mark.parametrize("sparsity", [dp.MatryoshkaBatchTopK(3, widths=[4, 20]), dp.JumpReLU(target_l0=2.5)], ids=str)
def test_sparsity_survives_a_save_by_real_saelens(sparsity, peer, autoencoder, tmp_path):
    export(autoencoder(sparsity), tmp_path / "ours", "saelens")
    peer("sae_lens").SAE.load_from_disk(tmp_path / "ours").save_model(tmp_path / "theirs")
    assert dp.load(tmp_path / "theirs").sparsity == sparsity


def test_real_saelens_reads_the_old_file_as_we_do(peer, tensors, write_directory, x, check_results):
    directory = write_directory(WEIGHTS, LEGACY_CONFIG, tensors)
    check_results(dp.load(directory), *run_saelens(peer("sae_lens").SAE.load_from_disk(directory), x))
