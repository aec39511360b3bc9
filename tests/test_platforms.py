"""Behaviour on other platforms and in long-running processes, as far as it can be simulated."""

import gc
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import deltaprop as dp
from deltaprop.backends import numpy as numpy_backend

MODELS_SCRIPT = """
import warnings
import numpy as np, pandas as pd
import deltaprop as dp

warnings.simplefilter("ignore")
x = np.random.default_rng(0).normal(size=(60, 3))
y, table = x.sum(axis=1), pd.DataFrame({"size": x[:, 0], "code": [0.5, 1.5, 2.5] * 20})

def fit_models():
    net = dp.Network([3, 4, 1], "tanh", "identity", dp.Huber(0.5), input_scale=1.5, seed=0)
    net.fit(x, y, epochs=1)
    return [
        net,
        dp.MLPClassifier(4, max_iter=2, random_state=0).fit(x, y > 0),
        dp.SparseAutoencoder(8, dp.L1(0.25), max_iter=1, random_state=0).fit(x),
        dp.TabularRegressor(preset="fast", categorical=["code"], random_state=0).fit(table, y),
    ]

def predict_bytes(net, mlp, sae, tabular):
    arrays = net.predict(x), mlp.predict_proba(x), sae.transform(x).toarray(), tabular.predict(table)
    return [array.tobytes() for array in arrays]
"""

SIMULATE_WINDOWS_SCRIPT = """
import multiprocessing, os, runpy, sys
for name in "sched_getaffinity", "fork", "register_at_fork":
    if hasattr(os, name):
        delattr(os, name)
os.process_cpu_count = os.cpu_count
multiprocessing.set_start_method("spawn")
from deltaprop.cli.app import run
sys.stdout.reconfigure(errors="backslashreplace")
sys.exit(max(run(command.split("|")) for command in sys.argv[1:]))
"""


def test_every_command_works_with_a_narrow_encoding_and_an_accented_path(tmp_path):
    directory = tmp_path / "Zoë's données 数据"
    directory.mkdir()
    x = np.random.default_rng(0).normal(size=(120, 4))
    np.save(directory / "x.npy", x)
    np.save(directory / "y.npy", x[:, 0] > 0)
    rows = [f"{a:.3f},{b:.3f},{'雨' if a + b > 0 else 'été'}" for a, b, *_ in x]
    (directory / "t.csv").write_text("\n".join(["größe,δ,météo", *rows]), "utf-8")
    commands = [
        "demo",
        "train|@x.npy|--labels|@y.npy|--out|@net|--epochs|2",
        "train|@t.csv|--target|météo|--out|@table|--preset|fast",
        "autoencode|@x.npy|--out|@sae|-k|2|--epochs|1",
        "evaluate|@net|@x.npy|--labels|@y.npy",
        *(f"{command}|@table|@t.csv" for command in ("predict", "evaluate")),
        "predict|@net|@x.npy|--out|@p.csv",
        *(f"inspect|@{model}|--out|@{model}.html" for model in ("net", "table", "sae")),
        "export|@sae|--format|saelens|--out|@lens",
        "export|@net|--format|onnx|--out|@net.onnx",
    ]
    arguments = [command.replace("@", f"{directory}{os.sep}") for command in commands]
    result = subprocess.run(
        [sys.executable, "-c", SIMULATE_WINDOWS_SCRIPT, *arguments],
        cwd=directory, env=os.environ | {"PYTHONIOENCODING": "cp1252"}, capture_output=True, timeout=600, check=False,
    )  # fmt: skip
    assert result.returncode == 0, result.stderr.decode("cp1252")
    assert "météo" in result.stdout.decode("cp1252")
    assert "größe" in (directory / "table.html").read_text("utf-8")


def test_eight_processes_start_concurrently_on_an_empty_cache(tmp_path):
    script = "import deltaprop as dp; print(dp.Network([2, 2], seed=0).predict([[1, 2]]).tolist())"
    environment = os.environ | {"DELTAPROP_CACHE_DIR": str(tmp_path / "new")}
    processes = [
        subprocess.Popen([sys.executable, "-c", script], env=environment, stdout=subprocess.PIPE, text=True)
        for _ in range(8)
    ]
    outputs = {process.communicate(timeout=600)[0] for process in processes}
    assert outputs == {f"{dp.Network([2, 2], seed=0).predict([[1, 2]]).tolist()}\n"}
    assert {process.returncode for process in processes} == {0}
    assert {path.name.startswith(".") for path in (tmp_path / "new").iterdir()} == {False}  # No temporary file remains.


def test_model_saved_in_one_decimal_locale_predicts_the_same_in_another(run_python, tmp_path):
    if shutil.which("localedef"):
        subprocess.run(["localedef", "-i", "de_DE", "-f", "UTF-8", tmp_path / "de_DE.UTF-8"], check=False)
    if not (tmp_path / "de_DE.UTF-8" / "LC_NUMERIC").exists():
        pytest.skip("Requires glibc's locale sources.")
    script = f"""
import locale, os
os.chdir({str(tmp_path)!r})
for save_locale, load_locale in ("de_DE.UTF-8", "C"), ("C", "de_DE.UTF-8"):
    locale.setlocale(locale.LC_ALL, save_locale)
    models = fit_models()
    expected = predict_bytes(*models)
    for index, model in enumerate(models):
        model.save(str(index))
    locale.setlocale(locale.LC_ALL, load_locale)
    print(locale.str(0.5), predict_bytes(*(dp.load(str(index)) for index in range(4))) == expected)
"""
    assert run_python(MODELS_SCRIPT + script, LOCPATH=tmp_path) == "0.5 True\n0,5 True\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="This system cannot fork.")
def test_every_model_type_fits_after_a_fork(run_python):
    script = """
import os, signal
expected = predict_bytes(*fit_models())
if os.fork():
    os.wait()
else:
    signal.alarm(200)
    print(predict_bytes(*fit_models()) == expected)
"""
    assert run_python(MODELS_SCRIPT + script) == "True\n"


@pytest.mark.skipif(os.name != "posix", reason="Requires RLIMIT_FSIZE.")
def test_failed_write_preserves_the_previous_file_for_every_model_type(run_python, tmp_path):
    (tmp_path / "m").write_text("old")
    script = f"""
import errno, resource
models = fit_models()
resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))
for model in models:
    try:
        model.save({str(tmp_path / "m")!r})
    except OSError as error:
        print(errno.errorcode[error.errno])
"""
    assert run_python(MODELS_SCRIPT + script).split() == ["EFBIG"] * 4
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_n_jobs_limits_blas_and_its_setting_is_restored(monkeypatch, n_jobs):
    def get_blas_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    net, x = dp.Network([3, 2], device="numpy", n_jobs=n_jobs), np.eye(3)
    net.predict(x)
    if not get_blas_thread_counts():
        pytest.skip("This BLAS cannot be limited.")
    observed, to_dense = set(), numpy_backend._to_dense
    monkeypatch.setattr(
        numpy_backend, "_to_dense", lambda matrix: observed.update(get_blas_thread_counts()) or to_dense(matrix)
    )
    with threadpool_limits(3, "blas"):
        net.fit(x, [0, 1, 0], epochs=1)
        net.predict(x)
        assert (observed, get_blas_thread_counts()) == ({n_jobs}, {3})


def test_n_jobs_of_1_runs_one_member_at_a_time_and_starts_no_worker(monkeypatch, forced_workers):
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: started.append(thread.name) or start(thread))
    x = np.random.default_rng(0).normal(size=(60, 3))
    dp.TabularRegressor(preset="fast", n_jobs=1).fit(x, x.sum(axis=1)).predict(x)
    dp.SparseAutoencoder(8, dp.TopK(2), max_iter=1, n_jobs=1).fit(x).transform(x)
    assert (set(started), forced_workers) == ({"deltaprop-member_0"}, set())


def test_a_thousand_fits_leak_neither_memory_nor_threads(forced_workers):
    x = np.random.default_rng(0).normal(size=(20, 3))

    def measure_memory_after(fit_count):
        for _ in range(fit_count):
            dp.Network([3, 4, 2], n_jobs=2).fit(x, x[:, 0] > 0, epochs=1)
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    measure_memory_after(5)
    thread_count = threading.active_count()
    tracemalloc.start()
    before, after = measure_memory_after(100), measure_memory_after(1000)
    tracemalloc.stop()
    assert after - before < 200_000  # One network takes over 2,000 bytes.
    assert threading.active_count() < thread_count + 50  # The pool may grow while a worker is slow to wake.
