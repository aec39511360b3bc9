import logging
import os
import signal
import subprocess
import sys
import textwrap

import pytest
from hypothesis import HealthCheck, settings

from deltaprop.backends import HOSTS

# The fixtures that property tests use keep no state between examples.
settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C, which some tests raise.


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", action="store_true", help="run the CUDA back end's tests on a GPU, not in the interpreter"
    )


@pytest.fixture(scope="session", autouse=True)
def _kernel_cache(tmp_path_factory):
    """Use a temporary kernel cache. Set DELTAPROP_CACHE_DIR to reuse kernels between test runs."""
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("DELTAPROP_CACHE_DIR"):
            patch.setenv("DELTAPROP_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        patch.setenv("TRITON_CACHE_DIR", f"{os.environ['DELTAPROP_CACHE_DIR']}/triton")
        yield


@pytest.fixture(params=list(HOSTS))
def device(request):
    return request.param


@pytest.fixture
def cuda(pytestconfig):
    """The device that runs the CUDA back end."""
    if pytestconfig.getoption("gpu"):
        return "cuda"
    for package in "torch", "triton":
        pytest.importorskip(package)
    return "interpreter"


@pytest.fixture
def pop_compiled_kernels(caplog):
    """A function that returns one log message for each kernel compiled since its previous call."""
    caplog.set_level(logging.DEBUG, "deltaprop.backends.cpu")

    def pop_messages():
        messages = [message for message in caplog.messages if message.startswith("Compiling")]
        caplog.clear()
        return messages

    return pop_messages


@pytest.fixture
def run_python(pytestconfig):
    """A function that runs a script in a subprocess, with extra environment variables, and returns its stdout."""

    def run_script(script, **environment):
        command = [sys.executable, "-c", textwrap.dedent(script)]
        variables = os.environ | {name: str(value) for name, value in environment.items()}
        result = subprocess.run(
            command, cwd=pytestconfig.rootpath, env=variables, capture_output=True, text=True, timeout=300, check=False
        )
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    return run_script


@pytest.fixture
def started_workers(monkeypatch):
    """The set of thread indices for which the CPU back end has started a worker. The caller's own index is 0."""
    from deltaprop.backends.cpu.runtime import plan

    thread_indices, start_worker = set(), plan.start_worker

    def record_and_start(execute, thread_index):
        thread_indices.add(thread_index)
        start_worker(execute, thread_index)

    monkeypatch.setattr(plan, "start_worker", record_and_start)
    return thread_indices


@pytest.fixture
def forced_workers(monkeypatch, started_workers):
    """The same set, with every run forced to use `n_jobs` threads, in chunks of three steps."""
    from deltaprop.backends.cpu import program

    autotuner = program.ThreadCountAutotuner
    monkeypatch.setattr(program, "_MIN_FMAS_PER_STEP", 1)
    monkeypatch.setattr(program, "_MIN_FMAS_PER_RUN", 1)
    monkeypatch.setattr(autotuner, "choose_chunk", lambda self: (self._candidates[0].thread_count, 3))
    monkeypatch.setattr(autotuner, "record_timing", lambda self, *timing: None)
    return started_workers
