import json

import numpy as np
import pytest
import safetensors.numpy

import deltaprop as dp

RESIDUAL = "gemma-scope-2b-pt-res/layer_20/width_16k/average_l0_71"
SKIP_TRANSCODER = "gemma-scope-2-1b-pt/transcoder_all/layer_7_width_16k_l0_small_affine"
CASES = [
    (RESIDUAL, "gemma-2-2b", "blocks.20.hook_resid_post", None),
    ("gemma-scope-9b-it-res/layer_9/width_16k/average_l0_14", "gemma-2-9b-it", "blocks.9.hook_resid_post", None),
    ("gemma-scope-2b-pt-mlp/layer_3/width_16k/average_l0_9", "gemma-2-2b", "blocks.3.hook_mlp_out", None),
    ("gemma-scope-2b-pt-transcoders/layer_3/width_16k/average_l0_9", "gemma-2-2b",
     "blocks.3.ln2.hook_normalized", "blocks.3.hook_mlp_out"),
    ("gemma-scope-2-270m-pt/resid_post/layer_5_width_16k_l0_big", "gemma-3-270m", "blocks.5.hook_resid_post", None),
    ("gemma-scope-2-1b-it/transcoder/layer_7_width_16k_l0_big", "gemma-3-1b-it",
     "blocks.7.mlp.hook_in", "blocks.7.hook_mlp_out"),
    (SKIP_TRANSCODER, "gemma-3-1b-pt", "blocks.7.mlp.hook_in", "blocks.7.hook_mlp_out"),
]  # fmt: skip


@pytest.fixture
def write_model(normal, tmp_path):
    def write(name, **changes):
        tensors = {"W_enc": normal(6, 20), "b_enc": normal(20), "W_dec": normal(20, 6), "b_dec": normal(6)}
        tensors |= {"threshold": abs(normal(20))} | changes
        if name.endswith("affine"):
            tensors["affine_skip_connection"] = normal(6, 6)
        (directory := tmp_path / name).mkdir(parents=True)
        if name.startswith("gemma-scope-2-"):
            safetensors.numpy.save_file({k.lower(): v for k, v in tensors.items()}, directory / "params.safetensors")
        else:
            np.savez(directory / "params.npz", **tensors)
        return directory, tensors

    return write


def compute_outputs(model, x):
    return model.predict(x) if isinstance(model, dp.Transcoder) else model.inverse_transform(model.transform(x))


@pytest.mark.parametrize(("name", "model_name", "hook", "target_hook"), CASES)
def test_import_has_the_outputs_and_hooks_of_its_path(name, model_name, hook, target_hook, write_model, x):
    directory, tensors = write_model(name)
    z = x @ tensors["W_enc"] + tensors["b_enc"]
    skip_term = x @ tensors.get("affine_skip_connection", np.zeros((6, 6)))
    expected = z * (z > tensors["threshold"]) @ tensors["W_dec"] + tensors["b_dec"] + skip_term
    for path in directory, next(directory.iterdir()):
        model = dp.load(path, device="numpy")
        np.testing.assert_allclose(compute_outputs(model, x), expected, atol=1e-4)
        assert type(model) is (dp.Transcoder if target_hook else dp.SparseAutoencoder)
        found = [model.metadata.get(key) for key in ("model", "hook", "target_hook")]
        assert found == [f"google/{model_name}", hook, target_hook]


def test_config_identifies_a_transcoder_under_any_path(write_model):
    directory, _ = write_model("gemma-scope-2-copy")
    (directory / "config.json").write_text(json.dumps({"hf_hook_point_in": "a.input", "hf_hook_point_out": "a.output"}))
    assert type(dp.load(directory)) is dp.Transcoder


@pytest.mark.parametrize("name", [RESIDUAL, "gemma-scope-2b-pt-res/embedding/width_4k/average_l0_6", SKIP_TRANSCODER])
def test_real_saelens_reads_the_files_as_we_do(name, peer, write_model, x, monkeypatch):
    loaders, torch = peer("sae_lens.loading.pretrained_sae_loaders"), peer("torch")
    directory, _ = write_model(name)
    (directory / "config.json").write_text(
        json.dumps({"architecture": "jump_relu", "model_name": "gemma", "affine_connection": name.endswith("affine")})
    )
    monkeypatch.setattr(
        loaders, "hf_hub_download", lambda repo_id, filename, **_: str(directory / filename.rpartition("/")[2])
    )
    monkeypatch.setattr(loaders, "get_safetensors_tensor_shapes", lambda *_: {"w_enc": [6, 20], "w_dec": [20, 6]})
    load = loaders.gemma_3_sae_huggingface_loader if name == SKIP_TRANSCODER else loaders.gemma_2_sae_huggingface_loader
    config, state, _ = load(*name.split("/", 1), cfg_overrides={"d_in": 6, "d_sae": 20})
    theirs = peer("sae_lens").SAE.from_dict(loaders.handle_config_defaulting(config))
    theirs.load_state_dict(state)
    model = dp.load(directory, device="numpy")
    np.testing.assert_allclose(compute_outputs(model, x), theirs(torch.from_numpy(x)).detach(), rtol=1e-4, atol=1e-3)
    assert model.metadata["hook"] == theirs.cfg.metadata.hook_name


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"W_dec": np.ones((20, 3, 6))}, r"'W_dec' of shape \(20, 3, 6\), but deltaprop supports only a matrix"),
        ({"b_enc": np.ones(19)}, r"'b_enc' of shape \(19,\)"),
        ({"extra": np.ones(1)}, "unsupported tensors: 'extra'"),
        ({"b_enc": np.array([{}])}, "not an .npz file of numbers"),
    ],
)
def test_invalid_tensor_is_named_in_the_error(changes, message, write_model):
    with pytest.raises(ValueError, match=message):
        dp.load(write_model(RESIDUAL, **changes)[0])


def test_truncated_file_is_named_in_the_error(write_model):
    directory, _ = write_model(RESIDUAL)
    content = (directory / "params.npz").read_bytes()
    for size in range(0, len(content), 199):
        (directory / "params.npz").write_bytes(content[:size])
        with pytest.raises(ValueError, match="params.npz is truncated"):
            dp.load(directory)
