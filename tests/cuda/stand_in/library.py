"""Builds and loads the stand-in for libcuda.so.1, and collects the launches that reach it."""

import ctypes
import functools
import subprocess
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import triton
from ptx.parsing import parse
from triton.backends.nvidia import driver as nvidia

REPORT = ctypes.CFUNCTYPE(
    None, ctypes.POINTER(ctypes.c_uint), ctypes.c_void_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)
INTEGERS = {32: ctypes.c_int32, 64: ctypes.c_int64}


class Arrival(NamedTuple):
    grid: list[int]
    block: list[int]
    shared_bytes: int
    stream: int
    ptx: str
    arguments: list[int]


class Library:
    """A process has one, since Triton keeps what it has loaded."""

    def __init__(self):
        self.folder = tempfile.TemporaryDirectory()
        path = Path(self.folder.name, "libcuda.so.1")
        source, headers = Path(__file__).with_name("libcuda.c"), Path(nvidia.__file__).with_name("include")
        subprocess.run(
            ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-I{headers}", source, "-o", path], check=True
        )
        self.loaded = ctypes.CDLL(str(path))
        self.latest = threading.local()
        self._functions = {}
        self._report = REPORT(self._arrived)
        self.loaded.report_launches_to(self._report)
        triton.knobs.nvidia.libcuda_path = self.folder.name
        triton.knobs.runtime.kernel_load_end_hook.add(self._note_function)

    def _note_function(self, module, function, name, files, digest):
        ptx = Path(files[f"{name}.ptx"]).read_text()
        self._functions[function] = ptx, list(parse(ptx).parameters.values())

    def _arrived(self, sizes, stream, function, parameters):
        ptx, widths = self._functions[function]
        arguments = [INTEGERS[bits].from_address(parameters[place]).value for place, bits in enumerate(widths)]
        self.latest.arrival = Arrival(sizes[:3], sizes[3:6], sizes[6], stream or 0, ptx, arguments)


library = functools.cache(Library)
