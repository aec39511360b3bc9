"""The settings with which SAELens attaches an export to a language model."""

import json
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.cli.app import run

EXAMPLE = Path(__file__).parents[2] / "examples" / "language_model.py"
SEQUENCES = np.random.default_rng(0).normal(size=(20, 7, 6))


def export_metadata(model, directory):
    dp.export(model, directory, "saelens")
    return json.loads((directory / "cfg.json").read_text())["metadata"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, None), ({"skip": 2}, [2, None]), ({"mask": np.tile(np.arange(7) > 0, (20, 1))}, [1, None])],
)
def test_skipped_positions_survive_every_format_and_stay_out_of_metadata(options, expected, tmp_path):
    metadata = {"hook": "h.1", "owner": "me"}
    model = dp.SparseAutoencoder(12, dp.TopK(2), max_iter=1, metadata=dict(metadata))
    model.fit(dp.Activations(SEQUENCES, **options)).save(tmp_path / "model")
    model = pickle.loads(pickle.dumps(dp.load(tmp_path / "model")))
    for format_name in "sparsify", "saelens":
        dp.export(model, tmp_path / format_name, format_name)
        model = dp.load(tmp_path / format_name)
        assert model.metadata == metadata
    model.partial_fit(SEQUENCES[:, 3])  # Two-dimensional rows say nothing about positions.
    assert export_metadata(model, tmp_path / "last").get("seqpos_slice") == expected
    assert model.fit(SEQUENCES).activation_settings_ == {}


def test_command_line_records_skip(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", SEQUENCES)
    assert run(["autoencode", "x.npy", "--skip", "3", "--epochs", "1", "--out", "m"]) == 0
    assert export_metadata(dp.load("m"), tmp_path / "export")["seqpos_slice"] == [3, None]


def test_users_metadata_overrides_a_setting_and_stays_metadata(autoencoder, tmp_path):
    metadata = {"prepend_bos": False, "seqpos_slice": [0, -1], "note": None}
    assert export_metadata(autoencoder(dp.TopK(2), metadata=metadata), tmp_path).items() >= metadata.items()
    assert dp.load(tmp_path).metadata == metadata


@pytest.mark.parametrize("is_legacy", [False, True])
def test_imported_settings_are_exported_again(is_legacy, normal, write_directory, tmp_path):
    settings = {"prepend_bos": False, "seqpos_slice": [5, -5], "hook_head_index": 0, "sequence_separator_token": None}
    entries = settings | {"hook_name": "blocks.0.attn.hook_z"}
    config = {"d_in": 2, "d_sae": 3} | (entries if is_legacy else {"metadata": entries})
    tensors = {"W_enc": normal(2, 3), "b_enc": normal(3), "W_dec": normal(3, 2), "b_dec": normal(2)}
    model = dp.load(write_directory("sae_weights.safetensors", config, tensors))
    assert (model.metadata, model.activation_settings_) == ({"hook": entries["hook_name"]}, settings)
    assert export_metadata(model, tmp_path / "again").items() >= entries.items()


@pytest.mark.parametrize(
    ("model_type", "model_name", "hook"),
    [
        ("gpt2", "gpt2", "h.2"),
        ("gpt2", "gpt2", "transformer.h.2.mlp"),
        ("gpt_neox", "EleutherAI/pythia-70m", "layers.1.mlp"),
        ("llama", "HuggingFaceTB/SmolLM2-135M", "layers.0"),
        ("opt", "facebook/opt-125m", "decoder.layers.3"),
    ],
)
def test_exported_hook_names_the_same_module_as_sparsifys(model_type, model_name, hook, peer, autoencoder, tmp_path):
    torch, transformers = peer("torch"), peer("transformers")
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(model_type, num_hidden_layers=4)
        model = transformers.AutoModelForCausalLM.from_config(config)
    entries = export_metadata(autoencoder(dp.TopK(2), metadata={"model": model_name, "hook": hook}), tmp_path)
    expected = model.base_model.get_submodule(hook.removeprefix("transformer."))
    assert model.get_submodule(entries["hook_name"]) is expected


@pytest.mark.parametrize("hook", ["blocks.2.hook_resid_post", "h.2"])
def test_saelens_splices_an_export_into_distilgpt2_with_the_loss_of_the_example(hook, peer, tmp_path):
    sae_lens, torch, transformers = peer("sae_lens"), peer("torch"), peer("transformers")
    example, name = runpy.run_path(str(EXAMPLE)), "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    block, tokenizer = model.transformer.h[2], transformers.AutoTokenizer.from_pretrained(name)
    tokens = example["read_sequences"]([EXAMPLE], tokenizer)[:8, :32].copy()
    ours = dp.SparseAutoencoder(256, dp.TopK(16), max_iter=20, random_state=0)
    ours.set_params(metadata={"model": name, "hook": hook, "context_size": 32})
    ours.fit(example["collect_activations"](model, block, tokens, tmp_path / "activations"))
    expected = example["compute_loss"](lambda rows: ours.inverse_transform(ours.transform(rows)), model, block, tokens)

    dp.export(ours, tmp_path / "export", "saelens")
    sae = sae_lens.SAE.load_from_disk(tmp_path / "export")
    hooked = peer("sae_lens.load_model").load_model(
        sae.cfg.metadata.model_class_name, sae.cfg.metadata.model_name, "cpu"
    )
    dataset = peer("datasets").Dataset.from_dict({"tokens": tokens.tolist()})
    store = sae_lens.ActivationsStore.from_sae(hooked, sae, dataset, streaming=False)
    with torch.no_grad():
        losses = peer("sae_lens.evals").get_recons_loss(
            sae, hooked, peer("sae_lens.training.activation_scaler").ActivationScaler(), store.get_batch_tokens(8),
            compute_kl=False, compute_ce_loss=True, positions=slice(*store.seqpos_slice),
        )  # fmt: skip
    assert losses["ce_loss_with_sae"].mean().item() == pytest.approx(expected, abs=1e-3)
    if hook.startswith("blocks"):
        bridge = sae_lens.SAETransformerBridge.boot_transformers(name, device="cpu")
        bridge.add_sae(sae, exclude_special_tokens=True)
        assert bridge(torch.from_numpy(tokens), return_type="loss").item() == pytest.approx(expected, abs=1e-3)
