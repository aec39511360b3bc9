import pkgutil
from importlib import import_module
from inspect import signature

import pytest
from scipy import sparse

import deltaprop as dp
from deltaprop.backends.cpu import kernels
from deltaprop.backends.cpu.codegen import compiler
from deltaprop.backends.cpu.codegen.target import CpuTarget, get_host_target
from deltaprop.backends.cpu.runtime import lowering
from deltaprop.backends.cpu.runtime.executor import emit_executor
from deltaprop.backends.cpu.runtime.relocation import emit_relocate
from tests.backends.cpu.plans import force_new_plans
from tests.cases import Softsign, make_problem

PREDICT_SCRIPT = """
    import logging, sys
    import deltaprop as dp

    logger = logging.getLogger("deltaprop.backends.cpu")
    logger.setLevel(logging.DEBUG)
    logger.addHandler(logging.StreamHandler(sys.stdout))
    net = dp.Network([2, 1], output="identity")
    net.weights[0] = [[2, 3]]
    print(net.predict([[4, 5]]).item())
"""


def test_changing_hyperparameters_compiles_nothing(pop_compiled_kernels):
    def fit_networks(half_saturation, optimizers, weight_decay):
        net, x, y = make_problem([5, 9, 3], 20, Softsign(half_saturation))
        for optimizer in optimizers:
            net.fit(x, y, optimizer=optimizer, weight_decay=weight_decay, epochs=1)

    fit_networks(0.7, [dp.SGD(0.1, momentum=0.9), dp.Adam()], 0)
    pop_compiled_kernels()
    fit_networks(1.0, [dp.SGD(1, momentum=0.5), dp.Adam(0.2, 0, 0.5, 1)], 0.01)
    assert pop_compiled_kernels() == []


def test_changing_shapes_compiles_nothing(run_python, tmp_path):
    script = """
        import logging
        from tests.cases import make_problem

        def fit_networks(*cases):
            for sizes, batch_size in cases:
                net, x, y = make_problem(sizes, 2 * batch_size + 1, labels=True)
                net.fit(x, y, batch_size=batch_size, epochs=1)

        fit_networks(([5, 9, 3], 8))
        logging.basicConfig(level=logging.DEBUG)  # Logs go to stderr, which must stay empty.
        fit_networks(([1, 1, 2], 1), ([70, 33, 17, 40], 32), ([784, 30, 10], 10), ([784, 100, 10], 200), ([9] * 4, 500))
        fit_networks(([300, 300, 300, 300], 10), ([6, 20, 3], 256))
    """
    run_python(script, DELTAPROP_CACHE_DIR=tmp_path)


def test_second_process_compiles_nothing_and_corrupt_cache_files_are_replaced(run_python, tmp_path):
    *first_log, result = run_python(PREDICT_SCRIPT, DELTAPROP_CACHE_DIR=tmp_path).splitlines()
    assert (len(first_log), result) == (len(list(tmp_path.iterdir())), "23.0")
    truncated, modified, empty, *_ = sorted(tmp_path.iterdir(), key=lambda path: path.stat().st_size)
    truncated.write_bytes(truncated.read_bytes()[:-1])
    modified.write_bytes(modified.read_bytes().replace(b"\0\0", b"\1\0", 1))
    empty.write_bytes(b"")
    *second_log, result = run_python(PREDICT_SCRIPT, DELTAPROP_CACHE_DIR=tmp_path).splitlines()
    assert (set(second_log), result) == ({f"Compiling {path.name}" for path in (truncated, modified, empty)}, "23.0")
    assert run_python(PREDICT_SCRIPT, DELTAPROP_CACHE_DIR=tmp_path) == "23.0\n"


def test_unwritable_cache_directory_is_ignored(monkeypatch, tmp_path, pop_compiled_kernels):
    class UncompiledActivation(dp.Identity):
        def value(self, xp, z):
            return xp.abs(xp.abs(z - 3) - 5)

    (tmp_path / "file").touch()
    monkeypatch.setenv("DELTAPROP_CACHE_DIR", str(tmp_path / "file" / "kernels"))
    assert dp.Network([1, 1], output=UncompiledActivation()).predict([[0]]).tolist() == [[2]]
    assert pop_compiled_kernels()


def test_user_without_home_directory_runs_without_a_cache(monkeypatch, pop_compiled_kernels):
    class UncompiledActivation(dp.Identity):
        def value(self, xp, z):
            return xp.abs(xp.abs(xp.abs(z - 3) - 8) - 1)  # Only a new structure needs a new kernel.

    def raise_unknown_user(uid):
        raise KeyError(uid)

    monkeypatch.setattr(pytest.importorskip("pwd"), "getpwuid", raise_unknown_user)
    for name in "DELTAPROP_CACHE_DIR", "XDG_CACHE_HOME", "HOME":
        monkeypatch.delenv(name, raising=False)
    assert dp.Network([1, 1], output=UncompiledActivation()).predict([[0]]).tolist() == [[4]]
    assert pop_compiled_kernels()


@pytest.mark.parametrize(("vectors", "width"), [("avx2", 32), ("sse", 16)])
def test_narrower_vectors_agree_with_autograd(run_python, vectors, width):
    if not get_host_target().has_feature({"avx2": "avx2", "sse": "sse2"}[vectors]):
        pytest.skip(f"This CPU does not support {vectors}.")
    script = """
        import deltaprop as dp
        from deltaprop.backends.cpu.codegen.target import get_host_target
        from tests.cases import make_problem
        from tests.oracle import assert_matches_reference_fit

        for dtype, tolerance in ("float32", 1e-5), ("float64", 1e-10):
            for sizes, rows in ([3, 1, 2], 1), ([5, 9, 3], 7), ([600, 70, 33, 17], 10), ([6, 130, 20, 5], 130):
                for density in 0.05, 1:
                    case = make_problem(sizes, 2 * rows + 1, density=density, labels=True, dtype=dtype)
                    assert_matches_reference_fit(*case, tolerance, optimizer=dp.SGD(0.01), batch_size=rows, epochs=1)
        print(get_host_target().vector_bytes)
    """
    assert run_python(script, DELTAPROP_VECTORS=vectors) == f"{width}\n"


def test_unknown_instruction_set_raises_an_error_that_names_it(monkeypatch):
    monkeypatch.setenv("DELTAPROP_VECTORS", "mmx")
    with pytest.raises(ValueError, match="DELTAPROP_VECTORS.*'mmx'"):
        get_host_target.__wrapped__()


@pytest.fixture(scope="module")
def loaded_kernels():
    """The arguments of every `load_kernel` call that is made while each model type is trained and used."""
    calls = set()

    def record_and_load(*arguments):
        calls.add(arguments)
        return compiler.load_kernel(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        force_new_plans(patch)
        patch.setattr(lowering, "load_kernel", record_and_load)
        net, x, y = make_problem([11, 13, 6], 19, "tanh", labels=True, dtype="float32")
        net.fit(x.astype("float16"), y, epochs=1, dropout=0.1, clip_norm=1)
        net.fit(sparse.csr_array(x), y, epochs=1)
        make_problem([11, 13, 6], 19, "gelu")[0].jacobian(x)
        embedded = dp.Network.from_layers([dp.layers.Embedding([2], 3), dp.layers.Dense(6, "softmax")], 11, seed=0)
        embedded.fit(x > 0, y, epochs=1)
        for sparsity in dp.TopK(2), dp.BatchTopK(2):
            dp.SparseAutoencoder(20, sparsity, max_iter=1, random_state=0).fit(x).transform(x)
        dp.TabularRegressor(preset="fast", random_state=0).fit(x, x.sum(axis=1))
    return calls


def test_models_load_every_kernel(loaded_kernels):
    modules = [import_module(f"{kernels.__name__}.{module.name}") for module in pkgutil.iter_modules(kernels.__path__)]
    emitters = {
        function
        for module in modules
        for name, function in vars(module).items()
        if name.startswith("emit_") and "call" in signature(function).parameters
    }
    assert {emit for emit, *_ in loaded_kernels} == emitters


@pytest.mark.parametrize(
    ("target", "elf_machine"),
    [
        (CpuTarget("aarch64-unknown-linux-gnu", "generic", "+neon"), 183),  # EM_AARCH64
        (CpuTarget("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+f16c,+bmi,+bmi2,+avx512f"), 62),
    ],
    ids=["neon", "avx512"],
)
def test_every_kernel_cross_compiles(loaded_kernels, target, elf_machine):
    for arguments in (emit_executor, 8), (emit_relocate, 8), *loaded_kernels:
        object_code = compiler.compile_kernel(target, "kernel", *arguments)
        assert (object_code[:4], object_code[18]) == (b"\x7fELF", elf_machine)
