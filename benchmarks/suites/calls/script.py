"""Run one statement of calls.toml in a new process."""

import json
import subprocess
import sys
import time
import zlib
from functools import cache
from pathlib import Path

import deltaprop as dp
from benchmarks.harness.workload import Metrics, Workload, make_instrumented_workload
from benchmarks.suites.calls.inputs import write_inputs

# The script imports no part of the harness, because imports count towards process time. The statement is repeated for
# half a second, unless it is a command or takes over ten seconds. The monotonic clock is common to all processes.
SCRIPT = """
import sys, time
setup, statement, repeat, launch_time = sys.argv[1:]
namespace = {}
exec(setup, namespace)
code, start = compile(statement, "statement", "exec"), time.monotonic()
exec(code, namespace)
end = time.monotonic()
with open("/proc/self/status") as status:
    kilobytes = next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
times = [end - start]
while repeat == "True" and times[0] < 10 and sum(times[1:]) < 0.5:
    start = time.perf_counter()
    exec(code, namespace)
    times.append(time.perf_counter() - start)
print([end - float(launch_time), times[0], min(times[1:] or times), kilobytes / 1000], file=sys.stderr)
"""
METRIC_NAMES = "process time", "first-call time", "warm-call time", "peak MB"


def build_workload(setup: str, statement: str, repeat: bool, size: str, root_directory: Path) -> Workload:
    _warm_caches(setup, statement, _prepare_inputs(root_directory, "small"))
    directory = _prepare_inputs(root_directory, size)
    return make_instrumented_workload(lambda: _run_script(setup, statement, repeat, directory))


def _prepare_inputs(root_directory: Path, size: str) -> Path:
    # A baseline checkout gets its own inputs, because it may be unable to read newer model files.
    directory = root_directory / f"{size}-{zlib.crc32(dp.__file__.encode())}"
    if not directory.exists():
        write_inputs(directory, size)
    return directory


@cache
def _warm_caches(setup: str, statement: str, directory: Path) -> None:
    _run_script(setup, statement, False, directory)


def _run_script(setup: str, statement: str, repeat: bool, directory: Path) -> Metrics:
    command = [sys.executable, "-c", SCRIPT, setup, statement, str(repeat), str(time.monotonic())]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=False)
    if process.returncode:
        raise SystemExit(f"{statement}\n{process.stderr}")
    return dict(zip(METRIC_NAMES, json.loads(process.stderr.splitlines()[-1]), strict=True))
