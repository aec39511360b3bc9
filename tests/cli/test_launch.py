"""The commands under the real torchrun, with two ranks."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest

import deltaprop as dp
from deltaprop.cli.launch import negotiate_store_prefix

# By itself torchrun listens on every interface. It reuses a store that is already open on its port.
TORCHRUN = """
import socket, sys
import torch.distributed as dist
from torch.distributed.run import main

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
store = dist.TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
main([f"--master-addr={host}", f"--master-port={port}", f"--local-addr={host}", "--nproc-per-node=2", *sys.argv[1:]])
"""

# The first attempt's rank kills itself, once it has seen a checkpoint.
KILL_RANK = """
import os, pathlib, signal
from deltaprop.cli.app import main
from deltaprop.training.descent import StepRunner

def run_steps(*arguments, run_steps=StepRunner.run_steps):
    if pathlib.Path("m.checkpoint.safetensors").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return run_steps(*arguments)

if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == (os.environ["FAILING_RANK"], "0"):
    StepRunner.run_steps = run_steps
main()
"""

# In the first attempt, rank 1 exits before it connects, once rank 0 has written to the store.
EARLY_EXIT = """
import os, pathlib, time
from deltaprop.cli import launch
from deltaprop.cli.app import main

def negotiate_store_prefix(*arguments, negotiate=launch.negotiate_store_prefix):
    pathlib.Path("connected").touch()
    return negotiate(*arguments)

if (os.environ["RANK"], os.environ["TORCHELASTIC_RESTART_COUNT"]) == ("1", "0"):
    while not pathlib.Path("connected").exists():
        time.sleep(0.1)
    time.sleep(0.5)
    os._exit(1)
launch.negotiate_store_prefix = negotiate_store_prefix
main()
"""

TRAIN = "train x.npy --labels y.npy --hidden 16 --epochs 10 --batch-size 25 --validation 0.2"
AUTOENCODE = "autoencode x.npy --latents 12 --sparsity batchtopk -k 2 --epochs 4 --batch-size 25 --checkpoint-every 3"
CHECKPOINT = Path("m.checkpoint.safetensors")


@pytest.fixture
def torchrun(clusters):
    pytest.importorskip("torch")
    Path("kill_rank.py").write_text(KILL_RANK)

    def run_torchrun(arguments, failing_rank=""):
        return subprocess.run(
            [sys.executable, "-c", TORCHRUN, *arguments.split(), "--out", "m.safetensors"],
            env=os.environ | {"GLOO_SOCKET_IFNAME": socket.if_indextoname(1), "FAILING_RANK": str(failing_rank)},
            capture_output=True, text=True, timeout=300, check=False,
        )  # fmt: skip

    return run_torchrun


def assert_matches_single_process(shell, command, printed):
    """No seed was passed, so the ranks had to agree on the one that was printed first."""
    seed = printed.split("Seed ")[1].split(".")[0]
    shell.expect_success(f"{command} --seed {seed} --out single")
    expected = dp.load("single").state()[1]
    for name, array in dp.load("m.safetensors").state()[1].items():
        np.testing.assert_allclose(array, expected[name], rtol=1e-3, atol=1e-4, err_msg=name)
    assert printed.count("Saved m.safetensors.") == 1
    assert not CHECKPOINT.exists()


def test_killed_rank_ends_the_job_and_resume_finishes_it(shell, torchrun):
    killed = torchrun(f"kill_rank.py {TRAIN}", failing_rank=1)
    assert killed.returncode != 0
    assert not Path("m.safetensors").exists()
    assert 0 < len(dp.load(CHECKPOINT).history) < 10
    resumed = torchrun(f"-m deltaprop {TRAIN} --resume")
    assert resumed.returncode == 0, resumed.stderr
    assert_matches_single_process(shell, TRAIN, killed.stdout + resumed.stdout)


def test_torchruns_own_restart_resumes(shell, torchrun):
    result = torchrun(f"--max-restarts=1 kill_rank.py {AUTOENCODE}", failing_rank=0)
    assert result.returncode == 0, result.stderr
    assert "Resuming at step 3" in result.stdout
    assert_matches_single_process(shell, AUTOENCODE, result.stdout)


def test_restart_after_a_rank_exited_before_reaching_the_store_finishes(shell, torchrun):
    Path("early_exit.py").write_text(EARLY_EXIT)
    result = torchrun(f"--max-restarts=1 early_exit.py {TRAIN}")
    assert result.returncode == 0, result.stderr
    assert_matches_single_process(shell, TRAIN, result.stdout)


@pytest.mark.parametrize("surviving_ranks", [[0], [1], [0, 2], [1, 2]])
def test_ranks_agree_on_a_new_prefix_after_an_incomplete_attempt(surviving_ranks):
    store = pytest.importorskip("torch.distributed").HashStore()

    def run_attempt(ranks, timeout_seconds):
        store.set_timeout(timedelta(seconds=timeout_seconds))
        with ThreadPoolExecutor(3) as pool:
            return [pool.submit(negotiate_store_prefix, store, rank, 3) for rank in ranks]

    (first_prefix,) = {future.result() for future in run_attempt(range(3), 60)}
    run_attempt(surviving_ranks, 0.1)
    (last_prefix,) = {future.result() for future in run_attempt(range(3), 60)}
    assert last_prefix != first_prefix


@pytest.mark.parametrize(
    ("command", "hint"),
    [("train t.csv --target y", "without torchrun"), (f"{TRAIN} --device cuda:1", "omit the index")],
)
def test_options_that_cannot_be_distributed_are_rejected(shell, clusters, monkeypatch, command, hint):
    Path("t.csv").write_text("x,y\n1,2\n")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert hint in shell.expect_failure(f"{command} --out m.safetensors")
