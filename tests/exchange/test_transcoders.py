import json

import numpy as np
import pytest
import safetensors.numpy

import deltaprop as dp

METADATA = {"model": "gpt2", "hook": "blocks.2.ln2.hook_normalized", "target_hook": "blocks.2.hook_mlp_out"}
CASES = [
    (dp.TopK(3), False, "topk_transcoder"),
    (dp.TopK(3), True, "topk_skip_transcoder"),
    (dp.L1(0.1), False, "transcoder"),
    (dp.L1(0.1), True, "skip_transcoder"),
    (dp.BatchTopK(3), False, "jumprelu_transcoder"),
    (dp.MatryoshkaBatchTopK(3), True, "jumprelu_skip_transcoder"),
    (dp.JumpReLU(target_l0=3), True, "jumprelu_skip_transcoder"),
]


@pytest.fixture
def fit_transcoder(x):
    """The data has means and scales that an export must fold into the weights."""

    def fit(sparsity, skip_connection, output_width=4):
        options = {"batch_size": 10, "metadata": METADATA, "random_state": 0, "device": "numpy"}
        return dp.Transcoder(20, sparsity, skip_connection, **options).fit(x, 7 * np.tanh(x[:, :output_width]) - 3)

    return fit


def assert_outputs_equal(model, x, latents, outputs):
    assert type(model) is dp.Transcoder
    assert 0 < np.count_nonzero(latents) < np.size(latents)
    np.testing.assert_allclose(model.set_params(device="numpy").transform(x).toarray(), latents, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(model.predict(x), outputs, rtol=1e-4, atol=1e-3)


def run_saelens(transcoder, x):
    import torch

    outputs, latents = transcoder.requires_grad_(False).forward_with_activations(torch.from_numpy(x))
    return latents.numpy(), outputs.numpy()


def run_sparsify(transcoder, x):
    import torch

    out = transcoder.requires_grad_(False)(torch.from_numpy(x))
    latents = torch.zeros(len(x), transcoder.num_latents).scatter(1, out.latent_indices, out.latent_acts)
    return latents.numpy(), out.sae_out.numpy()


@pytest.mark.parametrize(("sparsity", "skip_connection", "architecture"), CASES, ids=str)
def test_saelens_export_round_trips(sparsity, skip_connection, architecture, fit_transcoder, x, tmp_path):
    model = fit_transcoder(sparsity, skip_connection)
    dp.export(model, tmp_path, "saelens")
    loaded = dp.load(tmp_path)
    assert_outputs_equal(loaded, x, model.transform(x).toarray(), model.predict(x))
    assert (loaded.sparsity, loaded.skip_connection, loaded.metadata) == (sparsity, skip_connection, METADATA)
    assert json.loads((tmp_path / "cfg.json").read_text())["architecture"] == architecture


@pytest.mark.parametrize(("sparsity", "skip_connection", "architecture"), CASES, ids=str)
def test_real_saelens_gives_our_outputs(sparsity, skip_connection, architecture, peer, fit_transcoder, x, tmp_path):
    model = fit_transcoder(sparsity, skip_connection)
    dp.export(model, tmp_path, "saelens")
    theirs = peer("sae_lens").SAE.load_from_disk(tmp_path)
    assert_outputs_equal(model, x, *run_saelens(theirs, x))
    assert (theirs.cfg.architecture(), theirs.cfg.metadata.hook_name_out) == (architecture, METADATA["target_hook"])


@pytest.mark.parametrize("rescales", [False, True])
@pytest.mark.parametrize("architecture", sorted({architecture for *_, architecture in CASES}))
def test_real_saelens_transcoder_loads_here(architecture, rescales, peer, x, tmp_path):
    sae_lens, torch = peer("sae_lens"), peer("torch")
    torch.manual_seed(0)
    sizes = {"d_in": 6, "d_sae": 20, "d_out": 4, "k": 3}
    options = {"architecture": architecture, "apply_b_dec_to_input": False, "rescale_acts_by_decoder_norm": rescales}
    theirs = sae_lens.SAE.from_dict(sizes | options)
    for tensor in theirs.state_dict().values():
        tensor.normal_()
    theirs.save_model(tmp_path)
    assert_outputs_equal(dp.load(tmp_path), x, *run_saelens(theirs, x))


@pytest.mark.parametrize("skip_connection", [False, True])
def test_real_sparsify_gives_our_outputs(skip_connection, peer, fit_transcoder, x, tmp_path):
    model = fit_transcoder(dp.TopK(3), skip_connection, output_width=6)
    dp.export(model, tmp_path, "sparsify")
    results = run_sparsify(peer("sparsify").SparseCoder.load_from_disk(tmp_path), x)
    assert_outputs_equal(model, x, *results)
    assert_outputs_equal(dp.load(tmp_path), x, *results)


@pytest.mark.parametrize("skip_connection", [False, True])
@pytest.mark.parametrize("is_declared", [False, True])
def test_real_sparsify_transcoder_loads_here(is_declared, skip_connection, peer, x, tmp_path):
    sparsify, torch = peer("sparsify"), peer("torch")
    torch.manual_seed(0)
    config = sparsify.SaeConfig(k=4, num_latents=20, transcode=is_declared, skip_connection=skip_connection)
    theirs = sparsify.SparseCoder(6, config)
    for tensor in theirs.state_dict().values():
        tensor.normal_()
    theirs.save_to_disk(tmp_path / "h.2.mlp")
    (tmp_path / "config.json").write_text(json.dumps({"transcode": True, "hookpoints": ["h.2.mlp"]}))
    model = dp.load(tmp_path / "h.2.mlp")
    assert_outputs_equal(model, x, *run_sparsify(theirs, x))
    assert model.metadata == {"hook": "h.2.mlp", "target_hook": "h.2.mlp"}


def test_sparsify_export_has_the_raw_weights_and_requires_equal_widths(fit_transcoder, x, tmp_path):
    with pytest.raises(ValueError, match="equal input and output widths, but they are 6 and 4"):
        dp.export(fit_transcoder(dp.TopK(3), True), tmp_path / "export", "sparsify")
    assert not (tmp_path / "export").exists()
    dp.export(model := fit_transcoder(dp.TopK(3), True, output_width=6), tmp_path, "sparsify")
    tensors = safetensors.numpy.load_file(tmp_path / "sae.safetensors")
    z = np.maximum(x @ tensors["encoder.weight"].T + tensors["encoder.bias"], 0)
    latents = z * (z >= np.sort(z)[:, [-3]])
    outputs = latents @ tensors["W_dec"] + tensors["b_dec"] + x @ tensors["W_skip"].T
    assert_outputs_equal(model, x, latents, outputs)
    assert_outputs_equal(dp.load(tmp_path), x, latents, outputs)
