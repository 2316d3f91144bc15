"""From a kernel's generator to machine code in this process."""

from __future__ import annotations

import atexit
import ctypes
import hashlib
import os
import re
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple, cast

from slidewin._core import locks
from slidewin._core.version import __version__
from slidewin._cpu.jit import Builder, Frame
from slidewin._cpu.jit.frame import Arguments
from slidewin._cpu.jit.kernel import Generator
from slidewin._runtime import disk_cache
from slidewin._runtime.machine import Target, binding, host_target

ENTRY = "kernel"
FRAME_POINTER = ctypes.c_char_p
MAX_LOADED = 1024


class Source(NamedTuple):
    """A source is all that decides a kernel's code. Of the arguments only their structure, the `signature`, does."""

    target: Target
    generator: Generator
    schedule: Hashable
    signature: str


class Kernel:
    """A kernel is loaded code. It is unmapped when the last reference goes, so a running call must hold one."""

    def __init__(self, library: Any, source: Source | None) -> None:
        self._library, self.source = library, source
        self.address: int = library[ENTRY]
        self.call = ctypes.CFUNCTYPE(None, FRAME_POINTER)(self.address)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():  # llvmlite's modules may be gone, and it learns that only from an exit handler
            self._library.detach()


_loaded: dict[Source, Kernel] = {}
_routines: dict[Generator, Kernel] = {}
_library_numbers = count()
_lock = locks.fork_safe_lock()  # a fork waits for a compile, whose locks in LLVM the child could never release


class _ExitGuard:
    """It keeps daemon threads out of LLVM once the interpreter exits, since LLVM's globals are then destroyed.

    The exiting thread waits for any compile and keeps the locks, under which its own finalizers can still compile.
    That must come after the last exit handler, which may be waiting for a daemon's result, and before daemons are
    stopped, perhaps with a lock in hand. `atexit` drops its handlers at just that moment.
    """

    is_exiting = False

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        if not self.is_exiting:  # a child of `multiprocessing` drops the handlers as it starts
            return
        locks.hold_all()
        if "llvmlite.binding" in sys.modules:  # its own lock also covers querying the CPU and unloading a kernel
            binding().ffi.lib._lock.__enter__()


atexit.register(_ExitGuard())


def load(source: Source, arguments: Arguments | None) -> Kernel:
    with _lock:
        kernel = _loaded.pop(source, None) or link(_cached_object(source, arguments), {}, source)
        _loaded[source] = kernel
        if len(_loaded) > MAX_LOADED:
            del _loaded[next(iter(_loaded))]
        return kernel


def load_routine(generator: Generator) -> Kernel:
    """Loads a function of the runtime itself. It has no plan, and stays loaded, so its bare address may be kept."""
    if generator not in _routines:
        _routines.setdefault(generator, load(Source(host_target(), generator, None, ""), None))
    return _routines[generator]


def build_module(source: Source, arguments: Arguments | None, context: object = None) -> Any:
    """Returns the kernel as an LLVM module, tidied but not vectorised or unrolled: the generator has done that."""
    llvm, k = binding(), Builder(source.target)
    if arguments is None:  # the runtime's own routines have no plan, and take only the builder
        source.generator(k, cast(Frame, None), source.schedule, None)
    else:
        frame = Frame(k)
        source.generator(k, frame, source.schedule, frame.unpack(arguments))
    machine = target_machine(source.target)
    module = llvm.parse_assembly(k.module(ENTRY), context)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_new_gvn_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def target_machine(target: Target) -> Any:
    llvm = binding()
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    if "windows" not in target.triple:
        return llvm.Target.from_triple(target.triple).create_target_machine(
            target.cpu, target.features, 2, reloc="pic", codemodel="small"
        )
    # Code for Windows is compiled as for Linux, where it needs nothing from a C runtime, not even to probe the stack.
    # `Builder.module` adds the calling convention. On Arm, Windows keeps the running thread's data in x18.
    architecture = target.triple.partition("-")[0]
    features = target.features if architecture == "x86_64" else f"{target.features},+reserve-x18"
    # The linker used on Windows may put code and its constants any distance apart, so addresses take all 64 bits.
    return llvm.Target.from_triple(f"{architecture}-unknown-linux-gnu").create_target_machine(
        target.cpu, features, 2, reloc="static", codemodel="large"
    )


def compile_object(source: Source, arguments: Arguments | None, dump: Path | None = None) -> bytes:
    """Returns the kernel's object code. Its IR and assembly are also written beside `dump`, if that is given."""
    with _lock, _own_context() as context, build_module(source, arguments, context) as module:
        machine = target_machine(source.target)
        if dump is not None:
            dump.parent.mkdir(parents=True, exist_ok=True)
            dump.with_suffix(".ll").write_text(f"; {source.schedule}\n{module}")
            with module.clone() as clone:
                dump.with_suffix(".s").write_text(machine.emit_assembly(clone))
        return machine.emit_object(module)


@contextmanager
def _own_context() -> Iterator[object]:
    """LLVM's global context would keep about a megabyte of each module's constants and metadata for ever.

    Disposing of a context frees its modules. After an exception, such as Ctrl-C, the traceback may still hold one,
    which would be freed a second time. So the context is disposed of only on success, and never by its finaliser.
    """
    context = binding().create_context()
    context._owned = True
    yield context
    context._owned = False
    context.close()


def _cached_object(source: Source, arguments: Arguments | None) -> bytes:
    name = f"{source.generator.__module__}.{source.generator.__name__}"
    schedule = re.sub(" at 0x[0-9a-fA-F]+", "", repr(source.schedule))  # it may name another generator
    key = repr((_generator_digest(), binding().llvm_version_info, source.target, name, schedule, source.signature))
    dump = os.environ.get("SLIDEWIN_DUMP_DIR")
    code = None if dump else disk_cache.read(key)
    if code is None:
        stem = f"{source.generator.__name__}-{hashlib.sha256(key.encode()).hexdigest()[:8]}"
        code = compile_object(source, arguments, Path(dump, stem) if dump else None)
        disk_cache.write(key, code)
    return code


def link(code: bytes, symbols: Mapping[str, int], source: Source | None = None) -> Kernel:
    with _lock:
        builder = binding().JITLibraryBuilder().add_object_img(code).export_symbol(ENTRY)
        for name, address in symbols.items():
            builder.import_symbol(name, address)
        return Kernel(builder.link(_linker(), f"slidewin{next(_library_numbers)}"), source)


@cache
def _linker() -> Any:
    llvm = binding()
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    linker = llvm.create_lljit_compiler(use_jit_link=os.name != "nt")
    linker._owned = True  # never disposed of: at exit, kernels may outlive it or still be running
    return linker


@cache
def _generator_digest() -> str:
    """The digest changes with the package's version and sources. A zipped, frozen or .pyc-only package shows none."""
    digest = hashlib.sha256(__version__.encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(path.read_bytes())
    return digest.hexdigest()
