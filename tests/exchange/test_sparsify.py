import json

import numpy as np
import pytest
import safetensors.numpy

import deltaprop as dp
from deltaprop.exchange.export import export

WEIGHTS = "sae.safetensors"
CONFIG = {"d_in": 6, "num_latents": 0, "expansion_factor": 3, "k": 4}
METADATA = {"model": "distilgpt2", "hook": "h.2", "context_size": 128}


def compute_reference_outputs(x, config, tensors):
    """The latents and the reconstruction that a directory stands for."""
    z = np.maximum((x - tensors["b_dec"]) @ tensors["encoder.weight"].T + tensors["encoder.bias"], 0)
    latents = z * (z >= np.sort(z)[:, [-config["k"]]])
    return latents, latents @ tensors["W_dec"] + tensors["b_dec"]


@pytest.fixture
def tensors(normal):
    return {"encoder.weight": normal(18, 6), "encoder.bias": normal(18), "W_dec": normal(18, 6), "b_dec": normal(6)}


def test_export_round_trips_with_identical_outputs(autoencoder, x, check_results, tmp_path):
    model = autoencoder(dp.TopK(3), metadata=METADATA)
    export(model, tmp_path, "sparsify")
    config = json.loads((tmp_path / "cfg.json").read_text())
    results = compute_reference_outputs(x, config, safetensors.numpy.load_file(tmp_path / WEIGHTS))
    check_results(model, *results)
    check_results(dp.load(tmp_path), *results)
    assert (dp.load(tmp_path).metadata, config["normalize_decoder"]) == (METADATA, False)


def test_import_matches_the_reference_outputs_and_reads_the_run_metadata(
    tensors, write_directory, x, check_results, tmp_path
):
    (tmp_path / "config.json").write_text(json.dumps({"model": "distilgpt2", "ctx_len": 128, "hookpoints": ["h.2"]}))
    model = dp.load(write_directory(WEIGHTS, CONFIG, tensors, tmp_path / "h.2"))
    check_results(model, *compute_reference_outputs(x, CONFIG, tensors))
    assert model.metadata == METADATA
    assert not dp.load(write_directory(WEIGHTS, CONFIG, tensors, tmp_path / "of another run")).metadata
    with pytest.raises(ValueError, match="directories in it, such as h.2"):
        dp.load(tmp_path)


@pytest.mark.parametrize(("name", "value"), [("activation", "groupmax"), ("transcode", "yes"), ("signed", True)])
def test_unsupported_feature_is_named_in_the_error(name, value, tensors, write_directory):
    with pytest.raises(ValueError, match=f"{name} = {value!r}"):
        dp.load(write_directory(WEIGHTS, CONFIG | {name: value}, tensors))


@pytest.mark.parametrize("run_config", [{"transcode": True}, {"sae": {"transcode": True}}], ids=str)
@pytest.mark.parametrize("subdirectory", ["layers.3.mlp", "layers.3.mlp/seed7"])
def test_transcoder_that_only_the_run_config_declares_loads_as_a_transcoder(
    run_config, subdirectory, tensors, write_directory, tmp_path, monkeypatch
):
    directory = tmp_path / "runs/first" / subdirectory
    directory.mkdir(parents=True)
    write_directory(WEIGHTS, CONFIG, tensors, directory)
    (tmp_path / "runs/first/config.json").write_text(json.dumps(run_config | {"hookpoints": ["layers.*.mlp"]}))
    (tmp_path / "link").symlink_to(directory)
    monkeypatch.chdir(directory)
    for path in directory, tmp_path / "link", ".":
        assert type(dp.load(path)) is dp.Transcoder


def run_sparsify(sae, x):
    import torch

    with torch.no_grad():
        out = sae(torch.from_numpy(x))
    return torch.zeros(len(x), sae.num_latents).scatter(1, out.latent_indices, out.latent_acts).numpy(), out.sae_out


def test_real_sparsify_loads_our_export(peer, autoencoder, x, check_results, tmp_path):
    model = autoencoder(dp.TopK(3), metadata=METADATA)
    export(model, tmp_path / "h.2", "sparsify")
    check_results(model, *run_sparsify(peer("sparsify").Sae.load_many(tmp_path, local=True)["h.2"], x))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("settings", [{"expansion_factor": 3}, {"num_latents": 20, "multi_topk": True}])
def test_real_sparsify_files_load_here(settings, dtype, peer, x, check_results, tmp_path):
    sparsify, torch = peer("sparsify"), peer("torch")
    torch.manual_seed(0)
    sae = sparsify.Sae(6, sparsify.SaeConfig(k=4, **settings), dtype=getattr(torch, dtype))
    for tensor in sae.state_dict().values():
        tensor.normal_()
    sae.save_to_disk(tmp_path)
    sae.cfg.multi_topk = False  # It is only a loss.
    check_results(dp.load(tmp_path), *run_sparsify(sae.float(), x))
