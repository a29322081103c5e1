"""Raw kernels, compiled for the host from their CUDA source through shim.h."""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from cupy import _array, _machine, _streams

_SHIM = Path(__file__).with_name("shim.h")
_PARAMETER_BYTES = 4096

# A misaligned access, which the host would forgive and a GPU would not, ends the process.
_COMPILE = "c++ -std=c++17 -O1 -shared -fPIC -U_FORTIFY_SOURCE -fno-strict-aliasing -x c++"
_CHECKS = "-fsanitize=alignment,bounds,shift,integer-divide-by-zero -fno-sanitize-recover=all"


@functools.cache
def _library(code, name, options):
    defines = [option for option in options if option.startswith("-D")]
    names = re.findall(r"^(?:KERNEL\(|extern \"C\" __global__ void )(\w+)", code, re.MULTILINE)
    entries = "".join(f"SHIM_ENTRY({kernel})\n" for kernel in (names if name in names else [name]))
    source = f"{_SHIM.read_text()}\n{code}\n{entries}"
    command = [*_COMPILE.split(), *_CHECKS.split(), *defines, "-"]
    folder = Path(tempfile.gettempdir(), f"cupy-double-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / f"{hashlib.sha256(repr((command, source)).encode()).hexdigest()[:24]}.so"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            draft = path.with_suffix(".draft")
            subprocess.run(
                [*command, "-o", draft], input=source, text=True, check=True, timeout=200
            )
            draft.rename(path)
    return ctypes.CDLL(str(path))


def _by_value(argument):
    if isinstance(argument, _array.ndarray):
        return np.uint64(argument.data.ptr).tobytes()
    if isinstance(argument, np.ndarray) and argument.size != 1:
        raise TypeError("Only numpy.ndarrays of size one can be passed by value.")
    if not isinstance(argument, np.ndarray | np.generic | int | float):
        raise TypeError(f"Unsupported type {type(argument)}")
    return np.asarray(argument).tobytes()


class RawKernel:
    def __init__(self, code, name, options=()):
        if type(options) is not tuple:
            raise TypeError("Argument 'options' has incorrect type (expected tuple)")
        self.code, self.name, self.options = code, name, options

    def __call__(self, grid, block, args, *, stream=None):
        if type(grid) is not tuple or type(block) is not tuple:
            raise TypeError("grid and block must be tuples")
        (blocks,), (threads,) = grid, block
        values = [_by_value(argument) for argument in args]
        if blocks >= 1 << 31 or threads > 1024 or sum(map(len, values)) > _PARAMETER_BYTES:
            raise _machine.CUDARuntimeError(9)
        entry = getattr(_library(self.code, self.name, self.options), f"shim_{self.name}")
        launches.append(self.name)

        def step():
            sizes = (ctypes.c_size_t * len(values))(*map(len, values))
            pointers = (ctypes.c_char_p * len(values))(*values)
            if entry(max(blocks, 1), max(threads, 1), len(values), pointers, sizes):
                raise AssertionError(f"the arguments do not fit the parameters of {self.name}")

        _streams.launch(step, stream)


class RawModule:
    def __init__(self, *, code, options=()):
        self.code, self.options = code, options

    def get_function(self, name):
        return RawKernel(self.code, name, self.options)


launches = []  # for tests: the name of each kernel launched
