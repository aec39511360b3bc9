import runpy
import sys
import types
import warnings

import numpy as np
import pytest

import deltaprop as dp
from tests.language_models import (
    CONTEXT_SIZE,
    HOOKS,
    compute_mask,
    create_model,
    create_texts,
    create_tokenizer,
    run_model,
    save_model,
)

OPTIONS = {"batch_size": 32, "max_iter": 5, "random_state": 0}


@pytest.mark.parametrize("is_transcoder", [False, True])
@pytest.mark.parametrize("architecture", HOOKS)
def test_metrics_equal_those_of_a_splice_in_pytorch(architecture, is_transcoder):
    torch, model = pytest.importorskip("torch"), create_model(architecture)
    hooks = HOOKS[architecture][1:] if is_transcoder else HOOKS[architecture][:1]
    options = {"context_size": CONTEXT_SIZE, "tokenizer": create_tokenizer(), "batch_size": 20}
    data = dp.ModelActivations(model, create_texts(), *hooks, **options)
    dictionary = (
        dp.Transcoder(32, dp.TopK(3), skip_connection=True, **OPTIONS)
        if is_transcoder
        else dp.SparseAutoencoder(32, dp.TopK(3), **OPTIONS)
    ).fit(data)
    result = dictionary.evaluate(data)

    functional, tokens, mask = torch.nn.functional, data.tokens, torch.tensor(compute_mask(data.tokens))
    outputs = dp.to_torch(dictionary)(run_model(model, tokens, hooks[0])[0]).detach()
    targets, logits = run_model(model, tokens, hooks[-1])
    _, spliced = run_model(model, tokens, hooks[-1], lambda output: torch.where(mask[..., None], outputs, output))
    _, ablated = run_model(model, tokens, hooks[-1], lambda output: output * ~mask[..., None])
    labels = torch.tensor(tokens[:, 1:]).long().where(mask[:, :-1], -1)
    losses = [functional.cross_entropy(x[:, :-1].mT, labels, ignore_index=-1) for x in (logits, spliced, ablated)]
    distributions = [torch.distributions.Categorical(logits=x[mask]) for x in (logits, spliced)]
    targets, outputs = targets[mask], outputs[mask]
    expected = {
        "ce_loss": losses[0],
        "ce_loss_spliced": losses[1],
        "ce_loss_ablated": losses[2],
        "kl_divergence": torch.distributions.kl_divergence(*distributions).mean(),
        "cosine_similarity": functional.cosine_similarity(targets, outputs).mean(),
        "l2_ratio": (outputs.norm(dim=1) / targets.norm(dim=1)).mean(),
        "fvu": (outputs - targets).square().sum() / (targets - targets.mean(0)).square().sum(),
    }
    assert (tokens == -1).any()
    for name, value in expected.items():
        assert getattr(result, name) == pytest.approx(value.item(), rel=1e-4), name


@pytest.mark.parametrize("architecture", HOOKS)
def test_metrics_equal_those_of_saelens(architecture, tmp_path):
    with warnings.catch_warnings(action="ignore"):
        sae_lens = pytest.importorskip("sae_lens")
        import torch
        from sae_lens import evals
        from sae_lens.load_model import HookedProxyLM
        from sae_lens.training.activation_scaler import ActivationScaler

    model, tokenizer, hook = create_model(architecture).eval(), create_tokenizer(), HOOKS[architecture][0]
    data = dp.ModelActivations(model, create_texts(), hook, None, CONTEXT_SIZE, tokenizer=tokenizer, max_tokens=512)
    sae = dp.SparseAutoencoder(32, dp.TopK(3), **OPTIONS).fit(data)
    result = sae.evaluate(data)

    dp.export(sae, tmp_path / "export", format="saelens")
    export = sae_lens.SAE.load_from_disk(tmp_path / "export")
    store = types.SimpleNamespace(
        get_batch_tokens=lambda _: torch.tensor(data.tokens).long(),
        seqpos_slice=export.cfg.metadata.seqpos_slice,
        context_size=CONTEXT_SIZE,
    )
    config = evals.get_eval_everything_config(len(data.tokens), 1, 1)
    groups, _ = evals.run_evals(export, store, HookedProxyLM(model, tokenizer), ActivationScaler(), config)
    expected = {name: value for group in groups.values() for name, value in group.items()}
    for name, saelens_name in {
        "ce_loss": "ce_loss_without_sae", "ce_loss_spliced": "ce_loss_with_sae",
        "ce_loss_ablated": "ce_loss_with_ablation", "ce_loss_recovered": "ce_loss_score",
        "kl_divergence": "kl_div_with_sae", "kl_divergence_ablated": "kl_div_with_ablation",
        "cosine_similarity": "cossim", "l2_ratio": "l2_ratio", "explained_variance": "explained_variance", "l0": "l0",
    }.items():  # fmt: skip
        assert getattr(result, name) == pytest.approx(expected[saelens_name], rel=1e-4, abs=1e-4), name


def test_example_trains_evaluates_and_writes_a_browser(tmp_path, monkeypatch, capsys, pytestconfig):
    model = create_model("llama")
    model.config.max_position_embeddings = 128
    save_model(tmp_path / "model", model)
    monkeypatch.chdir(tmp_path)
    for seed in 0, 1:
        (tmp_path / f"{seed}.txt").write_text("".join(create_texts(100, seed)))
    monkeypatch.setattr(sys, "argv", ["", *"0.txt 1.txt --model model --hook layers.0 --latents 32 -k 3".split()])  # noqa: SIM905
    runpy.run_path(str(pytestconfig.rootpath / "examples" / "language_model.py"), run_name="__main__")

    assert "ce_loss_recovered" in capsys.readouterr().out
    assert dp.load("sae.safetensors").metadata == {"model": "model", "hook": "model.layers.0", "context_size": 128}
    assert (tmp_path / "features.html").read_text("utf-8").count('<article class="feature">') == 24


def test_an_exact_dictionary_recovers_the_whole_loss_of_distilgpt2():
    create_tokenizer()  # Skips without the extra.
    text = "The quick brown fox jumps over the lazy dog. " * 3
    try:
        data = dp.ModelActivations("distilbert/distilgpt2", [text], "transformer.h.2", context_size=32)
    except (OSError, OverflowError) as error:  # The client raises the second for a very large HF_HUB_ETAG_TIMEOUT.
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    basis = np.vstack([np.eye(768), -np.eye(768)])
    result = dp.SparseAutoencoder.from_weights(dp.L1(), basis, np.zeros(1536), basis, np.zeros(768)).evaluate(data)
    assert data.metadata == {"model": "distilbert/distilgpt2", "hook": "transformer.h.2", "context_size": 32}
    assert (result.n_rows, result.ce_loss < 4, result.ce_loss_ablated > 6) == (31, True, True)
    actual = result.ce_loss_recovered, result.kl_divergence, result.cosine_similarity, result.l2_ratio, result.fvu
    assert actual == pytest.approx((1, 0, 1, 1, 0), abs=1e-4)
