import re
from html import unescape

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.language.features import decode_spans, describe_features
from tests.language_models import HOOKS, create_model, create_texts, create_tokenizer

LETTERS = list(b"az<")


def create_letter_detectors(model, texts):
    """Return activations, and a dictionary whose latent i is active on LETTERS[i] and whose last latent is dead."""
    hook = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
    embeddings = model.get_input_embeddings().weight.detach()
    embeddings /= embeddings.norm(dim=1, keepdim=True)
    data = dp.ModelActivations(model, texts, hook, context_size=32, tokenizer=create_tokenizer())
    rows = embeddings[[*LETTERS, 0]].numpy()
    return data, dp.SparseAutoencoder.from_weights(dp.L1(), 100 * rows, np.full(4, -98), rows, np.zeros(16))


@pytest.mark.parametrize("architecture", HOOKS)
def test_feature_has_its_letters_contexts_and_the_models_logits(architecture):
    torch, model, texts = pytest.importorskip("torch"), create_model(architecture), create_texts()
    final_norm = model.get_submodule({"gpt2": "transformer.ln_f", "llama": "model.norm"}[architecture])
    torch.nn.init.uniform_(final_norm.weight, 0.2, 3)
    data, sae = create_letter_detectors(model, texts)
    (feature,) = describe_features(sae, data, np.array([1]))

    corpus = "".join(texts)
    assert (len(feature.activations), feature.firing_rate) == (corpus.count("z"), corpus.count("z") / len(corpus))
    assert len({context.sequence for context in feature.contexts}) == 8
    for sequence, position, spans in feature.contexts:
        assert data.tokens[sequence, position] == ord("z")
        assert [value for _, value in spans] == pytest.approx([2 * (text == "z") for text, _ in spans], abs=1e-3)
    with torch.no_grad():
        logits = model.lm_head(final_norm(100 * torch.tensor(sae.components_[1]))) / 4
    ranked = (logits - logits.mean()).sort(descending=True)
    for tokens, ids, values in (
        (feature.promoted, ranked.indices[:10], ranked.values[:10]),
        (feature.suppressed, ranked.indices[-10:].flip(0), ranked.values[-10:].flip(0)),
    ):
        names = [chr(i) if i < 128 else f"<id:{i}>" if i < 256 else "<|endoftext|>" for i in ids.tolist()]
        assert [text for text, _ in tokens] == names
        assert [logit for _, logit in tokens] == pytest.approx(values.tolist(), abs=1e-3)


def test_tokens_of_one_character_are_merged():
    spans = decode_spans(create_tokenizer(), list("a猫 b".encode()), [1, 0, 3, 2, 0, 4])
    assert spans == [("a", 1), ("猫", 3), (" ", 0), ("b", 4)]


def test_corpus_stays_text_in_the_report(tmp_path):
    data, sae = create_letter_detectors(create_model(), ["&lt;<b\n\u202e"])
    dp.write_report(sae, tmp_path / "report.html", data, latents=[2, 3])
    active, dead = re.findall("<article.*?</article>", (tmp_path / "report.html").read_text("utf-8"), re.DOTALL)
    (context,) = re.findall("<bdi>(.*)</bdi>", active)

    assert unescape(re.sub("</?span.*?>", "", context)) == "<|endoftext|>&lt;<b↵\\u202e"
    assert re.findall('<span title="(.*?)".*?>(.*?)</span>', context) == [("2", "&lt;")]
    assert "<b↵" not in active
    assert ("Latent 3: active on 0% of tokens" in dead, "<bdi>" in dead) == (True, False)
    with pytest.raises(ValueError, match="latents must be integers from 0 to 3"):
        dp.write_report(sae, tmp_path / "report.html", data, latents=[4])
