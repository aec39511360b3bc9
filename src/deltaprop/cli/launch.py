"""Start a training command: join torchrun's process group, and decide whether to resume from the checkpoint."""

import io
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

from deltaprop.workflows.options import UsageError, draw_seed, format_option

_POLL_INTERVAL_SECONDS = 0.01
_MTIME_KEY = "deltaprop/initial_checkpoint_mtime"


class LaunchConfig(NamedTuple):
    options: dict[str, Any]
    device_options: dict[str, Any]
    resume: bool


def is_distributed_launch() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


@contextmanager
def launch_training(requested: LaunchConfig, checkpoint: Path, *, overwrite: bool) -> Iterator[LaunchConfig]:
    """Yield this rank's config. A torchrun restart resumes from its own job's checkpoint, and from no other."""
    from deltaprop.training.distributed import get_process_group

    options, device_options, resume = requested
    if resume and overwrite:
        raise UsageError("--resume and --overwrite are mutually exclusive.")
    with _join_process_group(device_options) if is_distributed_launch() else nullcontext() as store:
        group, is_from_this_job = get_process_group(), False
        if store is not None:
            group.check_ranks_match(
                {format_option(name): value for name, value in (options | {"resume": resume}).items()}
            )
            is_from_this_job = _has_checkpoint_changed(checkpoint, store, group)
        if not resume and group.broadcast_object(checkpoint.exists()):
            resume = group.broadcast_object(is_from_this_job)
            if not resume and not overwrite:
                raise ValueError(
                    f"{checkpoint} is the checkpoint of an earlier run. "
                    "Add --resume to continue that run, or --overwrite to discard it."
                )
        seed = {} if resume else {"seed": group.broadcast_object(draw_seed())}
        yield LaunchConfig(seed | options, device_options, resume)


def remove_checkpoint(checkpoint: Path) -> None:
    from deltaprop.training.distributed import get_process_group

    if not get_process_group().rank:
        checkpoint.unlink(missing_ok=True)


@contextmanager
def _join_process_group(device_options: dict[str, Any]) -> Iterator[Any]:
    """Yield torchrun's store, which outlives a restart, and set this rank's device. Only rank 0 prints."""
    from deltaprop.training.distributed import get_process_group

    if is_on_gpu := device_options.get("device", "").startswith("cuda"):
        device_options["device"] = _select_local_gpu(device_options["device"])
    dist = import_module("torch.distributed")
    store, rank, size = next(dist.rendezvous("env://"))
    attempt_store = dist.PrefixStore(negotiate_store_prefix(store, rank, size), store)
    dist.init_process_group("nccl" if is_on_gpu else "gloo", store=attempt_store, rank=rank, world_size=size)
    try:
        with get_process_group(), redirect_stdout(io.StringIO()) if rank else nullcontext():
            yield store
    finally:
        dist.destroy_process_group()


def _has_checkpoint_changed(checkpoint: Path, store: Any, group: Any) -> bool:
    """On rank 0, return whether `checkpoint` was written after the first attempt of this torchrun job started."""
    # A machine that joins later has a restart count of 0 too, so any rank's count marks a restart.
    is_restart = group.all_reduce_any(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0")
    if group.rank:
        return False
    mtime = str(checkpoint.stat().st_mtime_ns if checkpoint.exists() else None).encode()
    if not (is_restart or store.check([_MTIME_KEY])):
        store.set(_MTIME_KEY, mtime)
    return not store.check([_MTIME_KEY]) or store.get(_MTIME_KEY) != mtime


def negotiate_store_prefix(store: Any, rank: int, world_size: int) -> str:
    """Return a key prefix that all ranks of this attempt agree on and no earlier attempt has used.

    torchrun's store survives a restart with whatever keys the dead ranks wrote, and TORCHELASTIC_RESTART_COUNT differs
    between machines. So each rank posts a random token, under which rank 0 replies: a stale reply is never read.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"deltaprop/request/{rank}", token)
        prefix: str = store.get(f"deltaprop/reply/{token}").decode()
        store.add(f"{prefix}/acknowledgements", 1)
        return prefix
    prefix, deadline = f"deltaprop/attempt/{token}", time.monotonic() + store.timeout.total_seconds()
    while store.add(f"{prefix}/acknowledgements", 0) < world_size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Not all {world_size} ranks reached torchrun's store within {store.timeout}.")
        for request in store.multi_get([f"deltaprop/request/{other}" for other in range(1, world_size)]):
            store.set(f"deltaprop/reply/{request.decode()}", prefix)
        time.sleep(_POLL_INTERVAL_SECONDS)
    return prefix


def _select_local_gpu(device: str) -> str:
    """Return the name of this rank's GPU, with the precision that `device` names."""
    from deltaprop.backends import DEVICES, get_device
    from deltaprop.validation import validate_choice

    if re.match(r"cuda:\d", validate_choice("device", device, DEVICES)):
        raise ValueError(f"Under torchrun each rank uses the GPU of its LOCAL_RANK, so omit the index from {device}.")
    index = int(os.environ["LOCAL_RANK"])
    local_device = device.replace("cuda", f"cuda:{index}")
    get_device(local_device)  # Its errors are clearer than NCCL's.
    import_module("torch").cuda.set_device(index)
    return local_device
