"""Tiny language models with random weights, whose tokens are bytes, and an oracle for their activations."""

import functools
import string

import numpy as np
import pytest

BOS = 256
CONTEXT_SIZE = 8
# By architecture: the first block, its normalized MLP input, and its MLP.
HOOKS = {
    "gpt2": ("transformer.h.0", "transformer.h.0.ln_2", "transformer.h.0.mlp"),
    "llama": ("model.layers.0", "model.layers.0.post_attention_layernorm", "model.layers.0.mlp"),
}


@functools.cache
def create_tokenizer():
    pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    vocabulary = {character: byte for byte, character in bytes_to_unicode().items()} | {"<|endoftext|>": BOS}
    return transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])


def create_model(architecture="gpt2", seed=0):
    """Return a model in training mode, as a new module is."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(seed)
    sizes = {"vocab_size": BOS + 1, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        architecture, **sizes, intermediate_size=24, max_position_embeddings=32, initializer_range=0.3,
        bos_token_id=BOS, eos_token_id=BOS,
    )  # fmt: skip
    return transformers.AutoModelForCausalLM.from_config(config)


def save_model(directory, model):
    model.save_pretrained(directory)
    create_tokenizer().save_pretrained(directory)


def create_texts(count=40, seed=0):
    rng = np.random.default_rng(seed)
    return ["".join(rng.choice(list(string.ascii_lowercase), rng.integers(1, 30))) for _ in range(count)]


def compute_mask(tokens):
    return (tokens >= 0) & (tokens != BOS) & (np.arange(tokens.shape[1]) > 0)


def run_model(model, tokens, hook, patch=lambda output: None):
    """Return the output of `hook` and the logits, with `patch` as its forward hook."""
    torch, outputs = pytest.importorskip("torch"), []

    def record_and_patch(_module, _inputs, output):
        outputs.append(output.clone())
        return patch(output)

    with model.eval().get_submodule(hook).register_forward_hook(record_and_patch), torch.no_grad():
        logits = model(torch.tensor(tokens.clip(0)).long()).logits
    return outputs[0], logits


def compute_rows(model, tokens, hook):
    return run_model(model, tokens, hook)[0].float().numpy()[compute_mask(tokens)]


def record_calls(model, path):
    """Return a list that gets the number of sequences in each call of a module."""
    calls = []
    model.get_submodule(path).register_forward_hook(lambda _module, inputs, _output: calls.append(len(inputs[0])))
    return calls
