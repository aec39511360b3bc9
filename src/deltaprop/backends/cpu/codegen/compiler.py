"""Compile kernels with LLVM and link them into the process."""

import logging
import os
import threading
from collections.abc import Hashable
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from deltaprop.backends.cpu.codegen.builder import Emitter, LlvmModule
from deltaprop.backends.cpu.codegen.cache import load_or_compile
from deltaprop.backends.cpu.codegen.target import CpuTarget, get_host_target

logger = logging.getLogger(__name__)

_lock = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_addresses: dict[Hashable, int] = {}


def load_kernel(emit: Emitter, itemsize: int, *constants: Hashable) -> int:
    """Return the address of the function that `emit` generates when specialised on `constants`."""
    key = emit.__name__, itemsize, constants
    with _lock:
        if key not in _addresses:
            digest = sha256(repr((key, _get_fingerprint())).encode()).hexdigest()
            name = f"{emit.__name__.removeprefix('emit_')}_{digest[:32]}"
            code = load_or_compile(name, lambda: compile_kernel(get_host_target(), name, emit, itemsize, *constants))
            _get_jit().add_object_file(binding.ObjectFileRef.from_data(code))
            _get_jit().finalize_object()
            _addresses[key] = _get_jit().get_function_address(name)
        return _addresses[key]


def compile_kernel(target: CpuTarget, name: str, emit: Emitter, itemsize: int, *constants: Hashable) -> bytes:
    """Return an object file that exports `name`. Fast-math flags are never set."""
    logger.debug("Compiling %s", name)
    module, machine = LlvmModule(target, itemsize), _create_target_machine(target)
    module.ir.triple, module.ir.data_layout = target.triple, str(machine.target_data)
    module.define_function(emit, *constants, symbol=name)
    parsed = binding.parse_assembly(str(module.ir))
    parsed.verify()
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = tuning.slp_vectorization = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return bytes(machine.emit_object(parsed))


@cache
def _get_fingerprint() -> tuple[Hashable, ...]:
    """Return what all generated code depends on: the back ends' source, the llvmlite version and the target."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py")))
    return sha256(sources).digest(), llvmlite.__version__, get_host_target()


def _create_target_machine(target: CpuTarget) -> Any:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    # With prefer-256-bit, the default for Intel CPUs, LLVM splits each 512-bit vector in two.
    features = target.features + (",-prefer-256-bit" if target.is_x86 else "")
    return binding.Target.from_triple(target.triple).create_target_machine(target.cpu, features, opt=3, jit=True)


@cache
def _get_jit() -> Any:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _create_target_machine(get_host_target()))
