"""A training command must not destroy the checkpoint of an earlier run."""

from pathlib import Path

import pytest

import deltaprop as dp
from tests.cli.test_launch import torchrun  # noqa: F401 (A fixture.)

CHECKPOINT, MODEL = Path("m.checkpoint.safetensors"), Path("m.safetensors")
COMMANDS = {
    "array": "train x.npy --labels y.npy --hidden 4 --epochs 2 --weight-decay 0",
    "table": "train rows.csv --target y --preset fast --folds 2",
    "autoencoder": "autoencode x.npy --latents 12 -k 2 --epochs 2",
}
every_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=list(COMMANDS))


@pytest.fixture(autouse=True)
def _write_earlier_checkpoint(clusters):
    Path("rows.csv").write_text("x,y\n" + "".join(f"{index % 7}.5,{index % 7 + index / 50}\n" for index in range(60)))
    CHECKPOINT.write_text("earlier")


@every_command
def test_rerun_is_rejected_before_the_data_is_read(shell, command):
    for name in "x.npy", "rows.csv":
        Path(name).write_bytes(b"\0")
    message = shell.expect_failure(f"{command} --out {MODEL}")
    assert all(text in message for text in (str(CHECKPOINT), "--resume", "--overwrite"))
    assert (CHECKPOINT.read_text(), MODEL.exists()) == ("earlier", False)


@every_command
def test_finished_run_with_overwrite_removes_the_checkpoint(shell, command):
    shell.expect_success(f"{command} --out {MODEL} --overwrite")
    assert (CHECKPOINT.exists(), MODEL.exists()) == (False, True)


@every_command
def test_failed_run_with_overwrite_keeps_the_checkpoint(shell, command):
    for name in "x.npy", "rows.csv":
        Path(name).write_bytes(b"")
    assert "--overwrite" not in shell.expect_failure(f"{command} --out {MODEL} --overwrite")
    assert CHECKPOINT.read_text() == "earlier"


@pytest.mark.parametrize("name", ["array", "autoencoder"])
def test_resume_and_overwrite_are_mutually_exclusive(shell, name):
    assert "mutually exclusive" in shell.expect_failure(f"{COMMANDS[name]} --out {MODEL} --overwrite --resume")


def test_torchrun_restart_does_not_adopt_the_checkpoint_of_an_earlier_job(torchrun):  # noqa: F811
    result = torchrun(f"--max-restarts=1 -m deltaprop {COMMANDS['array']}")
    assert "--overwrite to discard it" in result.stderr
    assert "safetensors file" not in result.stderr, "The restart tried to read the checkpoint."
    assert (result.returncode != 0, CHECKPOINT.read_text(), MODEL.exists()) == (True, "earlier", False)


def test_torchrun_restart_with_overwrite_resumes_only_its_own_checkpoint(torchrun):  # noqa: F811
    """Attempt 0 exits before it saves a checkpoint, and attempt 1 after it has saved one."""
    Path("failing.py").write_text(
        "import os\n"
        "from deltaprop.cli.app import main\n"
        "from deltaprop.workflows.autoencoders import AutoencoderRun as Run\n"
        "attempt, save = int(os.environ['TORCHELASTIC_RESTART_COUNT']), Run.save_checkpoint\n"
        "if attempt < 2 and os.environ['RANK'] == '0':\n"
        "    Run.save_checkpoint = lambda run: (attempt and save(run), os._exit(1))\n"
        "main()\n"
    )
    result = torchrun(f"--max-restarts=2 failing.py {COMMANDS['autoencoder']} --checkpoint-every 2 --overwrite")
    assert result.returncode == 0, result.stderr
    assert (result.stdout.count("Training 12 latents"), result.stdout.count("Resuming at step 2")) == (2, 1)
    assert (dp.load(MODEL).history_.rows[-1], CHECKPOINT.exists()) == (180, False)
