"""The CUDA target: one thread is one lane, and numba-cuda compiles the same kernels and routines to PTX.

The assembled code shares the disk cache of the CPU's code. It is launched through the driver on torch's stream, with
the addresses of torch's own tensors.
"""

from __future__ import annotations

import ctypes
import importlib.metadata
import importlib.util
import math
import re
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsysid.compiler.as_python import python_source
from torchsysid.compiler.cache import cached
from torchsysid.compiler.errors import Unsupported
from torchsysid.compiler.lanes import retarget
from torchsysid.compiler.routine import Routine
from torchsysid.compiler.tracing import lock


def require_cuda(device: torch.device) -> None:
    """Raise ``Unsupported`` unless compiled kernels can run on this device, which is not the CPU."""
    if device.type != "cuda" or torch.version.hip:
        raise Unsupported(f"for the device {device}")
    if not _installed():
        raise Unsupported("for CUDA without numba-cuda (pip install 'torchsysid[cuda]')")


@cache
def _installed() -> bool:
    return importlib.util.find_spec("numba_cuda") is not None


def _where(mask: Any, yes: Any, no: Any) -> Any:
    return yes if mask else no


def _scatter(array: Any, position: Any, value: Any, mask: Any) -> None:
    if mask:
        array[int(position)] = value


def _fetch(w: Any, at: int, count: int, array: Any, position: Any, mask: Any) -> None:
    if mask:
        for i in range(count):
            w[at + i] = array[int(position) + i]


#: The words of ``lanes`` for a single float.
_WORDS: dict[str, Callable[..., Any]] = {
    "where": _where,
    "any_of": lambda mask: mask,
    "negate": lambda mask: not mask,
    "spread": lambda number, like: np.float64(number),
    "larger": lambda a, b: a if a > b else b,
    "smaller": lambda a, b: a if a < b else b,
    "rough_power": lambda x, exponent: np.float64(np.float32(x) ** np.float32(exponent)),
    "gather": lambda array, position: array[int(position)],
    "scatter": _scatter,
    "fetch": _fetch,
    "cancelled": lambda flag: False,
}


def device_function(function: Callable[..., Any]) -> Any:
    """Compile a function that kernels call. It is always inlined, so that arrays can become registers."""
    return _numba_cuda().jit(device=True, **({} if _simulated() else {"forceinline": True}))(function)


@cache
def _numba_cuda() -> Any:
    from unittest import mock

    from numba import cuda

    # numba-cuda 0.30 registers np.row_stack, which NumPy 2.5 no longer has, as it loads its array functions.
    if not _simulated() and not hasattr(np, "row_stack"):
        with mock.patch.object(np, "row_stack", lambda arrays: None, create=True):
            from numba.cuda.descriptor import cuda_target

            cuda_target.target_context.refresh()
    return cuda


def _simulated() -> bool:
    from numba import config

    return bool(config.ENABLE_CUDASIM)  # type: ignore[attr-defined]


def routines_source(routines: Sequence[Routine]) -> str:
    """The routines as Python, with a ``call`` word that picks among them."""
    lines = [python_source(f"routine{number}", routine) for number, routine in enumerate(routines)]
    lines.append("def call(routines, number, w, c, at):")
    lines += [
        f"    if number == {number}:\n        routine{number}(w, c, at)" for number in range(len(routines))
    ]
    return "\n".join(lines)


def for_cuda(kernel: Callable[..., None], source: str, words: Mapping[str, Any]) -> Callable[..., None]:
    """A kernel, still undecorated, whose words are CUDA's and whose routines are those of ``routines_source``.

    It may also use ``cuda``, Numba's module of that name. ``words`` are further replacements.
    """
    cuda = _numba_cuda()
    scope: dict[str, Any] = {"math": math, "__name__": __name__}
    if _simulated():
        scope |= {"floor": np.floor, "rint": np.rint}
    else:
        scope |= {"floor": cuda.libdevice.floor, "rint": cuda.libdevice.rint}
    exec(source, scope)  # it holds numbers and names of ours alone
    scope |= {name: device_function(value) for name, value in scope.items() if name.startswith("routine")}
    builtin = {name: device_function(word) for name, word in {**_WORDS, "call": scope["call"]}.items()}
    return retarget(  # type: ignore[no-any-return]
        kernel,
        {**builtin, "cuda": cuda, **words},
        lambda function: function if function.__code__ is kernel.__code__ else device_function(function),
    )


def compile_ptx(kernel: Callable[..., None], kinds: str, capability: tuple[int, int]) -> str:
    """The PTX of a kernel from ``for_cuda``. Its arguments are ``int``, ``float``, ``ints`` or ``floats``."""
    from numba import types

    known: dict[str, Any] = {"int": types.int64, "float": types.float64}
    known |= {f"{name}s": types.CPointer(kind) for name, kind in known.items()}
    signature = tuple(known[kind] for kind in kinds.split())
    return _numba_cuda().compile_ptx(kernel, signature, cc=capability)[0]  # type: ignore[no-any-return]


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Machine code whose entry is named ``kernel``. A driver older than the compiler would refuse the PTX."""
    from cuda.bindings import nvjitlink

    source = ptx.replace(re.findall(r"\.entry\s+([\w$]+)", ptx)[0], "kernel").encode()
    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        code = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, code)
    finally:
        nvjitlink.destroy(linker)
    return bytes(code)


class CudaKernel:
    """A kernel that is loaded on one device for as long as this object lives.

    Args:
        make: gives the kernel, from ``for_cuda``. It is called only to compile.
        kinds: its arguments, as for ``compile_ptx``.
        recipe: all that shapes it, such as ``cache.sources_hash`` and the routines' source.
    """

    def __init__(
        self, make: Callable[[], Callable[..., None]], kinds: str, recipe: str, device: torch.device
    ) -> None:
        from cuda.bindings import driver

        self.device, capability = device, torch.cuda.get_device_capability(device)
        self._types = tuple(
            {"int": ctypes.c_int64, "float": ctypes.c_double}.get(k, ctypes.c_void_p) for k in kinds.split()
        )
        with lock, torch.cuda.device(device):
            version = importlib.metadata.version("numba-cuda")
            code = cached(
                f"cuda {version} {capability} {recipe}",
                lambda: assemble(compile_ptx(make(), kinds, capability), capability),
            )
            torch.cuda.current_stream().synchronize()  # makes torch's context current in this thread
            module = _checked(driver.cuModuleLoadData(code))
            self._function = _checked(driver.cuModuleGetFunction(module, b"kernel"))
        weakref.finalize(self, driver.cuModuleUnload, module).atexit = False

    def __call__(self, blocks: int, threads: int, *args: Tensor | float, shared: int = 0) -> None:
        """Launch on torch's current stream, without waiting. Tensors must be contiguous."""
        from cuda.bindings import driver

        values = tuple(arg.data_ptr() if isinstance(arg, Tensor) else arg for arg in args)
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream().cuda_stream
            _checked(
                driver.cuLaunchKernel(
                    self._function, blocks, 1, 1, threads, 1, 1, shared, stream, (values, self._types), 0
                )
            )


def _checked(answer: tuple[Any, ...]) -> Any:
    if int(answer[0]):
        raise RuntimeError(
            f"the CUDA driver refused a compiled kernel: {answer[0]!r}. engine='torch' needs none"
        )
    return answer[-1]
