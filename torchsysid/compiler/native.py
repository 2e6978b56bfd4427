"""Machine code for the CPU: made by LLVM, kept on disk, loaded without Numba."""

from __future__ import annotations

import ctypes
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from torchsysid.compiler.as_llvm import llvm_source
from torchsysid.compiler.cache import cached, entry_for, host, sources_hash
from torchsysid.compiler.routine import Routine
from torchsysid.compiler.tracing import lock

#: Lanes in a vector: one AVX-512 register, two of AVX2 or four of NEON.
WIDTH = 8
_C_TYPES: dict[str, Any] = {"int": ctypes.c_int64, "float": ctypes.c_double}


class Routines:
    """Routines as machine code, which lives as long as this object. ``address`` is that of a table of them."""

    def __init__(self, routines: Sequence[Routine], width: int = WIDTH) -> None:
        named = {f"routine{number}": routine for number, routine in enumerate(routines)}
        with lock:
            source = llvm_source(named, width)
            self._engine = _load(cached(source, lambda: _machine().emit_object(_parse(source))))
            self.table = np.array([self._engine.get_function_address(name) for name in named], dtype=np.int64)
        self.address: int = self.table.ctypes.data


def load_kernel(
    kernel: Callable[..., None],
    arguments: str,
    words: Callable[[], Mapping[str, Any]] = dict,
    variant: str = "",
    width: int = WIDTH,
) -> Any:
    """A kernel (see ``lanes``) as a C function that releases the GIL. It stays loaded, so keep it.

    Args:
        arguments: the kind of each argument: ``int``, ``float``, or an address of ``ints``, ``floats`` or
            ``lanes``. Lanes must be aligned as ``workspace`` aligns them.
        words: makes further replacements for the kernel's global names. It is called only to compile.
        variant: tells apart the kernels that differ only in those.
    """
    kinds = arguments.split()

    def build() -> bytes:
        from torchsysid.compiler.simd import compile_kernel

        with warnings.catch_warnings():  # Numba imports SciPy, which installs filters
            source, name = compile_kernel(kernel, kinds, words(), width)
        module = _parse(source)
        for function in module.functions:
            if function.name == name:
                function.name = "kernel"
            elif not function.is_declaration:
                function.linkage = "internal"
        builder = llvm.create_pass_builder(_machine(), llvm.create_pipeline_tuning_options(speed_level=2))
        builder.getModulePassManager().run(module, builder)
        # Cached code runs without Numba's runtime, and a call into it would jump to address zero.
        if needed := [f.name for f in module.functions if f.name.startswith(("numba", "NRT"))]:
            raise RuntimeError(f"kernel {kernel.__name__} can raise or allocate: it calls {needed}")
        return _machine().emit_object(module)  # type: ignore[no-any-return]

    with lock:
        engine = _load(cached(_recipe(kernel, variant, width), build))
        signature = ctypes.CFUNCTYPE(None, *(_C_TYPES.get(kind, ctypes.c_void_p) for kind in kinds))
        function = signature(engine.get_function_address("kernel"))
    function.engine = engine  # type: ignore[attr-defined]
    return function


def is_on_disk(kernel: Callable[..., None], variant: str, width: int) -> bool:
    """Whether ``load_kernel`` is likely to need no compile."""
    return os.path.exists(entry_for(_recipe(kernel, variant, width)))


def _recipe(kernel: Callable[..., None], variant: str, width: int) -> str:
    return f"{kernel.__module__} {kernel.__name__} {variant} {width} {sources_hash(kernel.__module__)}"


def workspace(entries: int, width: int = WIDTH) -> np.ndarray:
    """Zeros of shape ``[entries, width]``, aligned for vector loads."""
    memory = np.zeros((entries + 1) * width)
    start = -memory.ctypes.data // 8 % width
    return memory[start : start + entries * width].reshape(entries, width)


def _machine() -> Any:
    cpu, features = host()
    if "+avx512f" in features:
        features += ",-prefer-256-bit"
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu=cpu, features=features, opt=2, codemodel="jitdefault", jit=True)


def _parse(source: str) -> Any:
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = llvm.get_process_triple()
    return module


def _load(code: bytes) -> Any:
    engine = llvm.create_mcjit_compiler(_parse(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine
