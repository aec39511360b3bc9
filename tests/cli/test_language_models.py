import json
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.cli.app import run
from deltaprop.training.descent import StepRunner
from tests.language_models import HOOKS, create_model, create_texts, save_model

BLOCK, NORM, MLP = HOOKS["gpt2"]
OPTIONS = "--out m.safetensors --latents 32 -k 3 --batch-size 32 --epochs 2 --seed 0"
TRAIN = f"autoencode corpus.txt --model lm --context-size 8 {OPTIONS}"


@pytest.fixture
def corpus(shell):
    save_model("lm", create_model())
    Path("corpus.txt").write_text("\n".join(create_texts()))
    shell.capture.readouterr()
    return Path("corpus.txt")


@pytest.mark.parametrize("is_transcoder", [False, True])
def test_commands_train_evaluate_and_inspect_from_text(shell, corpus, is_transcoder):
    hooks = (NORM, MLP) if is_transcoder else (BLOCK,)
    options = f"--hook {NORM} --target-hook {MLP} --skip-connection" if is_transcoder else f"--hook {BLOCK}"
    assert "loss recovered" in shell.expect_success(f"{TRAIN} {options}")
    record = json.loads(shell.expect_success("evaluate m.safetensors corpus.txt --json"))
    shell.expect_success("inspect m.safetensors corpus.txt --latent 5 --latent 9 --out r.html")

    data, parameters = dp.ModelActivations("lm", corpus, *hooks, context_size=8), {"batch_size": 32, "max_iter": 2}
    model_class, arguments = (dp.Transcoder, [True]) if is_transcoder else (dp.SparseAutoencoder, [])
    expected = model_class(32, dp.TopK(3), *arguments, **parameters, random_state=0).fit(data)
    np.testing.assert_array_equal(dp.load("m.safetensors").components_, expected.components_)
    assert record["ce_loss_recovered"] == pytest.approx(expected.evaluate(data).ce_loss_recovered)
    assert record["rows"] == corpus.stat().st_size
    page = Path("r.html").read_text("utf-8")
    assert (page.count("<article"), "Latent 9:" in page) == (2, True)


def test_interrupted_transcoder_resumes_from_its_cache(shell, corpus, monkeypatch):
    command, run_steps = f"{TRAIN} --hook h.0.mlp --target-hook h.0.mlp --log-every 5", StepRunner.run_steps
    shell.expect_success(command)
    expected = dp.load("m.safetensors")

    def run_or_interrupt(self, engine, state, chunk):
        if state.cursor.steps >= 10:
            raise KeyboardInterrupt
        return run_steps(self, engine, state, chunk)

    with monkeypatch.context() as patch:
        patch.setattr(StepRunner, "run_steps", run_or_interrupt)
        assert "Stopped after 10 steps" in shell.expect_failure(f"{command} --cache-directory cache")
    resume = "autoencode corpus.txt --out m.safetensors --resume"
    assert "trained on other data" in shell.expect_failure(f"{resume} --context-size 9 --cache-directory other")
    assert "Resuming at step 10" in shell.expect_success(resume)
    np.testing.assert_array_equal(dp.load("m.safetensors").components_, expected.components_)
    assert dp.load("m.safetensors").metadata == expected.metadata


def test_saved_model_is_reported_even_if_its_evaluation_is_interrupted(shell, monkeypatch):
    shell.save_arrays(x=np.random.default_rng(0).normal(size=(64, 6)))
    monkeypatch.setattr(dp.SparseAutoencoder, "evaluate", Mock(side_effect=KeyboardInterrupt))
    assert run(f"autoencode x.npy {OPTIONS} --device numpy".split()) == 130
    assert shell.capture.readouterr().out.endswith("Saved m.safetensors.\n")


def test_summary_splices_a_number_of_tokens_whatever_the_context_size(shell, corpus, monkeypatch):
    monkeypatch.setattr("deltaprop.workflows.autoencoders._SPLICED_TOKENS", 32)
    corpus.write_text("ab" * 31 * 4)
    output = shell.expect_success(f"{TRAIN} --hook h.0 --context-size 32 --device numpy")
    assert "On 248 of the training rows" in output
    assert "Spliced into the model on 31 rows" in output


def test_unknown_hook_gets_the_nearest_names(shell, corpus):
    assert "nearest module names are transformer.h.1.mlp" in shell.expect_failure(f"{TRAIN} --hook transformer.h.1.mpl")


def test_transcoder_trains_on_paired_files(shell):
    x = np.random.default_rng(0).normal(size=(200, 6))
    shell.save_arrays(x=x, y=x[:, :4] ** 2)
    assert "with targets of width 4" in shell.expect_success(f"autoencode x.npy --targets y.npy {OPTIONS}")
    record = json.loads(shell.expect_success("evaluate m.safetensors x.npy --targets y.npy --json"))
    assert record["explained_variance"] == pytest.approx(dp.load("m.safetensors").score(x, x[:, :4] ** 2))
    shell.expect_success("inspect m.safetensors x.npy --targets y.npy --out r.html")
    assert "A transcoder in float32" in Path("r.html").read_text("utf-8")
    assert "A transcoder needs targets" in shell.expect_failure("evaluate m.safetensors x.npy")


def test_predict_writes_a_transcoders_outputs_for_the_selected_rows(shell):
    rng = np.random.default_rng(0)
    shapes = (2, 5, 6), (8, 6), 8, (8, 4), 4, (4, 6)
    x, encoder, bias, decoder, decoder_bias, skip = (rng.normal(size=shape).astype("f") for shape in shapes)
    dp.Transcoder.from_weights(dp.L1(), encoder, bias, decoder, decoder_bias, skip_weights=skip).save("m")
    shell.save_arrays(x=x)
    expected = ((x @ encoder.T + bias).clip(0) @ decoder + decoder_bias + x @ skip.T)[:, 1:].reshape(8, 4)
    lines = shell.expect_success("predict m x.npy --skip 1 --device numpy").splitlines()
    shell.expect_success("predict m x.npy --skip 1 --device numpy --out y.npy")
    np.testing.assert_allclose([np.loadtxt(lines, delimiter=","), np.load("y.npy")], [expected] * 2, atol=1e-4)
    assert "has no classes" in shell.expect_failure("predict m x.npy --probabilities")
    assert "predict reads activations" in shell.expect_failure("predict m corpus.txt")


@pytest.mark.parametrize(
    ("options", "sparsity"),
    [
        ("matryoshkabatchtopk -k 2 --widths 4,8", lambda: dp.MatryoshkaBatchTopK(2, [4, 8])),
        ("jumprelu --target-l0 2.5", lambda: dp.JumpReLU(target_l0=2.5)),
    ],
)
def test_sparsity_options_reach_the_model(shell, options, sparsity):
    shell.save_arrays(x=np.random.default_rng(0).normal(size=(64, 6)))
    shell.expect_success(f"autoencode x.npy --out m.safetensors --epochs 1 --device numpy --sparsity {options}")
    assert dp.load("m.safetensors").sparsity == sparsity()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("corpus.txt --model lm", "Missing option '--hook'"),
        ("corpus.txt x.npy", "corpus.txt is text, but x.npy is not"),
        ("corpus.txt --model lm --hook h.0 --skip 1", "--skip does not apply: corpus.txt is a text file"),
        ("absent.txt --model lm --hook h.0", "absent.txt: No such file"),
        ("x.npy --max-tokens 5", "--max-tokens does not apply"),
        ("x.npy --skip-connection", "--skip-connection needs"),
        ("x.npy --target-hook h.0", "Add --targets or --target-key"),
        ("x.npy --target-l0 2", "--target-l0 does not apply to --sparsity topk"),
        ("x.npy --widths 4,a", "'4,a' is not a list of integers"),
    ],
)
def test_invalid_option_is_named(shell, arguments, message):
    shell.save_arrays(x=np.ones((4, 6)))
    assert message in shell.expect_failure(f"autoencode {arguments} --out m.safetensors")
