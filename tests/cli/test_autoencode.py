import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import deltaprop as dp
from deltaprop.training.descent import StepRunner

FILES = "autoencode acts --out m.safetensors"
READ_OPTIONS = "--pattern acts-* --mask mask-*.npy --skip 1"
RUN = f"{FILES} {READ_OPTIONS} --latents 24 -k 3 --batch-size 16 --log-every 5 --seed 0 --hook h.2"
CHECKPOINT = Path("m.checkpoint.safetensors")


def load_state(path):
    """Return the state without `n_iter_`, which counts only the last fit's passes."""
    config, arrays = dp.load(path).state()
    return config | {"n_iter": None}, {name: array.tobytes() for name, array in arrays.items()}


@pytest.fixture
def rows(shell):
    """Writes three shards and their masks and tokens, and returns the rows that READ_OPTIONS keeps."""
    rng = np.random.default_rng(0)
    x, mask = rng.normal(size=(3, 20, 8, 6)).astype(np.float16), rng.random((3, 20, 8)) < 0.8
    x[~mask] = x[:, :, 0] = np.nan
    Path("acts").mkdir()
    for i in range(3):
        shell.save_arrays(**{f"acts/acts-{i}": x[i], f"acts/mask-{i}": mask[i], f"acts/tokens-{i}": mask[i] * 7})
    return x[np.isfinite(x[..., 0])]


@pytest.fixture
def fail_after(shell, rows, monkeypatch):
    """Runs a command whose training raises `error` once it has taken `steps` steps."""
    train = StepRunner.run_steps

    def run_command(command, steps, error=KeyboardInterrupt):
        def train_or_raise(self, engine, state, chunk):
            if state.cursor.steps >= steps:
                raise error
            return train(self, engine, state, chunk)

        with monkeypatch.context() as patch:
            patch.setattr(StepRunner, "run_steps", train_or_raise)
            return shell.expect_failure(command)

    return run_command


@pytest.mark.parametrize(
    ("options", "parameters"),
    [
        ("-k 3 --epochs 2", {"sparsity": dp.TopK(3), "max_iter": 2}),
        ("--sparsity batchtopk --k 2 --max-rows 500", {"sparsity": dp.BatchTopK(2), "max_rows": 500}),
        ("--sparsity l1 --weight 0.5 --learning-rate 0.01", {"sparsity": dp.L1(0.5), "learning_rate": 0.01}),
        ("--sparsity jumprelu --no-scale-inputs", {"sparsity": dp.JumpReLU(), "scale_inputs": False}),
        ("--sparsity kl --target 0.2 --weight-decay 0.01", {"sparsity": dp.KL(0.2), "weight_decay": 0.01}),
    ],
)
def test_command_trains_what_the_library_does(shell, rows, options, parameters):
    printed = shell.expect_success(f"{FILES} {READ_OPTIONS} --latents 12 --seed 4 {options}")
    expected = dp.SparseAutoencoder(12, random_state=4, **parameters).fit(rows)
    np.testing.assert_array_equal(dp.load("m.safetensors").encoder_, expected.encoder_)
    assert f"{len(rows)} rows of width 6" in printed
    assert f"Step {expected.history_.steps[-1]}," in printed
    assert f"training rows: explained variance {expected.score(rows):.1%}" in printed


def test_tensors_of_several_files_and_metadata(shell, rows):
    for name in "ab":
        safetensors.numpy.save_file(
            {"resid": rows, "mlp": rows[:, :2].copy(), "keep": rows[:, 0] > 0}, f"{name}.safetensors"
        )
    metadata = '--model gpt2 --hook h.2 --context-size 8 --metadata {"layer":2}'
    printed = shell.expect_success(f"autoencode a.safetensors b.safetensors --key resid --mask keep --out m {metadata}")
    assert f"{2 * (rows[:, 0] > 0).sum()} rows of width 6" in printed
    assert dp.load("m").metadata == {"model": "gpt2", "hook": "h.2", "context_size": 8, "layer": 2}


@pytest.mark.parametrize("length", ["--epochs 3", "--max-rows 900"])
@pytest.mark.parametrize("repeated", [False, True])
def test_resumed_run_equals_uninterrupted_run(shell, fail_after, length, repeated):
    shell.expect_success(f"{RUN} {length} --out uninterrupted")
    assert "after 30 steps" in fail_after(f"{RUN} {length}", 30)
    assert "Resuming at step 30" in shell.expect_success(
        f"{RUN} {length} --resume" if repeated else f"{FILES} --resume"
    )
    assert load_state("m.safetensors") == load_state("uninterrupted")
    assert not CHECKPOINT.exists()


@pytest.mark.parametrize("length", ["--epochs 3", "--max-rows 800"])
def test_run_that_is_stopped_while_saving_takes_no_more_steps(shell, rows, monkeypatch, length):
    def interrupt(*_):
        raise KeyboardInterrupt

    shell.expect_success(f"{RUN} {length} --out uninterrupted")
    with monkeypatch.context() as patch:
        patch.setattr(dp.SparseAutoencoder, "save", interrupt)
        shell.expect_failure(f"{RUN} {length}")
    shell.expect_success(f"{FILES} --resume")
    assert load_state("m.safetensors") == load_state("uninterrupted")


def test_bad_shard_leaves_the_last_checkpoint_intact(shell, fail_after):
    shell.expect_success(f"{RUN} --out uninterrupted")
    line = fail_after(f"{RUN} --checkpoint-every 20", 55, ValueError("acts-1.npy has NaN."))
    assert line.endswith("acts-1.npy has NaN. --resume continues from step 40.")
    shell.expect_success(f"{FILES} --resume")
    assert load_state("m.safetensors") == load_state("uninterrupted")


def test_stop_before_the_first_step_saves_nothing(fail_after):
    assert fail_after(RUN, 0) == "deltaprop: Stopped."
    assert not CHECKPOINT.exists()


def test_resume_rejects_a_different_run(shell, fail_after):
    assert "no checkpoint" in shell.expect_failure(f"{RUN} --resume")
    fail_after(RUN, 10)
    assert "another --batch-size" in shell.expect_failure(f"{FILES} --resume --batch-size 8")
    assert "other data" in shell.expect_failure(f"{FILES} --resume --skip 2")
    assert "not a checkpoint" in shell.expect_failure(
        "train acts/mask-0.npy --labels acts/mask-1.npy --out m.safetensors --resume"
    )


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (FILES, "pattern"),
        (f"{FILES} --pattern acts-*", "acts-0.npy has NaN in sequence 0"),
        (f"{RUN} --sparsity l1", "--k does not apply to --sparsity l1"),
        (f"{RUN} -k 25", "requires k <= n_latents, but n_latents=24"),
        (f"{RUN} --metadata [1]", "--metadata"),
        (f"{RUN} --learning-rate 1e30", "lower --learning-rate"),
        (f"{RUN} --out absent/m", "absent/m: No such file"),
        (f"{RUN} --out acts/acts-9.safetensors", "read as a shard"),
        (f"{RUN} --out acts/mask-0.npy", "read as a shard"),
        ("autoencode acts/acts-0.npy --out acts/acts-0.npy", "overwrite the input"),
        ("autoencode absent --out m", "absent: No such file"),
    ],
)
def test_failure_is_one_line_and_saves_nothing(shell, rows, command, cause):
    assert cause in shell.expect_failure(command)
    assert not list(Path().glob("**/*.safetensors"))


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM to catch.")
def test_sigterm_leaves_a_checkpoint_and_the_old_model(rows):
    Path("m.safetensors").write_text("old")
    command = [sys.executable, "-m", "deltaprop", *f"{RUN} --epochs 1000000 --checkpoint-every 1000000000".split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("Step"))
        process.send_signal(signal.SIGTERM)
        _, errors = process.communicate(timeout=30)
    assert (process.returncode, Path("m.safetensors").read_text()) == (130, "old")
    assert "--resume" in errors
    assert dp.load(CHECKPOINT).transform(rows).nnz
