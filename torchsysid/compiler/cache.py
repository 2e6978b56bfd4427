"""Keep compiled code on disk.

The cache lies in ``TORCHSYSID_CACHE``, or else in the user's cache folder. An entry is named by a hash of
all that went into it and starts with a hash of its contents. One that is damaged, or cannot be written,
costs a compile and nothing more.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import platformdirs

MOST_CACHED = 2000


def cache_folder() -> Path:
    """Where compiled code is kept. It may be deleted at any time."""
    return Path(os.environ.get("TORCHSYSID_CACHE") or platformdirs.user_cache_dir("torchsysid"))


@cache
def host() -> tuple[str, str]:
    """The name and the features of this processor."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


@cache
def sources_hash(module: str) -> str:
    """A hash of every file that can shape a kernel: its own folder, the ``kernel`` folders on the way
    to it, and the compiler's words."""
    here, parts = Path(__file__).parent, module.split(".")[1:-1]
    folders = [here.parent.joinpath(*parts[: k + 1], "kernel") for k in range(len(parts))]
    files = [here / f"{name}.py" for name in ("lanes", "vectors", "simd", "native", "cuda")]
    files += sorted(
        file for folder in (*folders, here.parent.joinpath(*parts)) for file in folder.glob("*.py")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def cached(recipe: str, build: Callable[[], bytes]) -> bytes:
    """What ``build`` makes, from the disk if it was made before. ``recipe`` must tell all that shapes it."""
    path = entry_for(recipe)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:32] == hashlib.sha256(stored[32:]).digest():
            with contextlib.suppress(OSError):
                path.touch()
            return stored[32:]
    code = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".part", delete=False) as part:
            part.write(hashlib.sha256(code).digest() + code)
        os.replace(part.name, path)
        if path.name.startswith("0"):  # one write in sixteen
            _prune(path.parent)
    return code


def entry_for(recipe: str) -> Path:
    """The file that holds what a recipe makes, or would."""
    name = hashlib.sha256(f"{llvmlite.__version__} {llvm.get_process_triple()} {host()} {recipe}".encode())
    return cache_folder() / f"{name.hexdigest()[:40]}.bin"


def _prune(folder: Path) -> None:
    """Delete our entries that have gone unused the longest."""
    entries = sorted(folder.glob("[0-9a-f]" * 40 + ".bin"), key=lambda entry: entry.stat().st_mtime)
    for entry in entries[:-MOST_CACHED]:
        entry.unlink(missing_ok=True)
