"""Machine code, cached in memory and on disk.

An entry is a plain object file, so a warm start loads it with LLVM and never imports Numba.
"""

import ctypes
import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from ..._support.files import write_atomically
from ..._support.threads import fork_safe_lock

_ENTRY = "torchonline_entry"
_lock = fork_safe_lock()
_loaded: dict[tuple[Any, ...], "Native"] = {}


class Native(NamedTuple):
    address: int
    call: Callable[[int], None]  # it releases the GIL
    owner: Any  # the code lives as long as this does


def rule(source: str, width: int) -> Native:
    def entry() -> Callable:
        from .kernels.cpu import rule_entry

        return rule_entry(source, width)

    return _native(("rule", source, width), entry)


def overlap_loop(width: int, single_unit: bool, random_order: bool) -> Native:
    def entry() -> Callable:
        from .kernels.overlap_loop import overlap_entry

        return overlap_entry(width, single_unit, random_order)

    return _native(("overlap", width, single_unit, random_order), entry)


def draw_block() -> Native:
    def entry() -> Callable:
        from .kernels import overlap_loop

        return overlap_loop.draw_block

    return _native(("draw",), entry)


def weights_loop(inputs: str) -> Native:
    def entry() -> Callable:
        from .kernels.weights_loop import weights_entry

        return weights_entry(inputs)

    return _native(("weights", inputs), entry)


@cache
def processor() -> tuple[str, str]:
    """The name and features to compile for, chosen as Numba chooses them."""
    import llvmlite.binding as llvm

    name = os.environ.get("NUMBA_CPU_NAME", llvm.get_host_cpu_name())
    features = "" if name == "generic" else llvm.get_host_cpu_features().flatten()
    return name, os.environ.get("NUMBA_CPU_FEATURES", features)


def cache_folder() -> Path:
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    return Path(os.environ.get("TORCHONLINE_CACHE") or Path(caches, "torchonline"))


@cache
def _toolchain() -> str:
    """Everything but the rule that the machine code depends on."""
    here = Path(__file__).parent
    sources = [
        *sorted(here.glob("kernels/*.py")),
        here / "layouts.py",
        here / "../../compiler/program.py",
    ]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in [*sources, Path(__file__)]))
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    return repr((digest.hexdigest(), versions, processor(), _machine().triple))


def _machine() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    name, features = processor()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=name, features=features, opt=3, jit=True)


def _native(key: tuple[Any, ...], entry: Callable[[], Callable]) -> Native:
    with _lock:
        if key not in _loaded:
            name = hashlib.sha256(repr((key, _toolchain())).encode()).hexdigest()
            path = cache_folder() / f"{key[0]}-{name[:32]}.bin"
            code = _read(path)
            if code is None:
                code = _compile(entry())
                with suppress(OSError):  # an unwritable cache only costs time
                    path.parent.mkdir(parents=True, exist_ok=True)
                    write_atomically(path, hashlib.sha256(code).digest() + code)
            _loaded[key] = _load(code)
        return _loaded[key]


def _read(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None


def _compile(entry: Callable) -> bytes:
    import llvmlite.binding as llvm

    from .kernels.cpu import compile_entry

    assembly, name = compile_entry(entry)
    module, machine = llvm.parse_assembly(assembly), _machine()
    module.get_function(name).name = _ENTRY
    # With one public function, the Python error handling around it is dead code.
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != _ENTRY:
            value.linkage = "internal"
    passes = llvm.create_new_module_pass_manager()
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    needed = [f.name for f in module.functions if f.name.startswith(("numba_", "NRT_", "Py"))]
    if needed:
        raise RuntimeError(f"A kernel needs {needed}, which a process without Numba would lack.")
    return machine.emit_object(module)


def _load(code: bytes) -> Native:
    import llvmlite.binding as llvm

    owner = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    owner.add_object_file(llvm.ObjectFileRef.from_data(code))
    owner.finalize_object()
    address = owner.get_function_address(_ENTRY)
    return Native(address, ctypes.CFUNCTYPE(None, ctypes.c_int64)(address), owner)
