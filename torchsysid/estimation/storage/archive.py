"""One file format for results and checkpoints. Reading it runs no code.

A file is a NumPy ``.npz`` without pickles. Its member ``header`` is UTF-8 JSON, and each other member holds
all the arrays of one dtype, end to end.
"""

from __future__ import annotations

import json
import os
import secrets
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FORMAT, VERSION = "torchsysid", 1
PathLike = str | os.PathLike[str]


def write(path: PathLike, kind: str, content: dict[str, Any]) -> None:
    """Write JSON values, arrays and tensors. If the process dies, ``path`` is the old file or the new."""
    pools: dict[str, list[np.ndarray]] = {}
    sizes: dict[str, int] = {}

    def refer(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        if not isinstance(value, Tensor | np.ndarray):
            raise TypeError(f"a {type(value).__name__} cannot be saved")
        array = value.numpy(force=True) if isinstance(value, Tensor) else value
        pool, start = array.dtype.name, sizes.get(array.dtype.name, 0)
        pools.setdefault(pool, []).append(array.ravel())
        sizes[pool] = start + array.size
        return {"$tensor" if isinstance(value, Tensor) else "$array": [pool, start, array.shape]}

    header = json.dumps(
        {"format": FORMAT, "version": VERSION, "kind": kind, "content": content}, default=refer
    )
    members: dict[str, Any] = {pool: np.concatenate(arrays) for pool, arrays in pools.items()}
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}. Create it first")
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            np.savez(file, header=np.frombuffer(header.encode(), dtype=np.uint8), **members)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def read(path: PathLike, kind: str) -> dict[str, Any]:
    """What ``write`` was given, with tuples as lists and tensors on the CPU."""

    def restore(value: dict[str, Any]) -> Any:
        if value.keys() not in ({"$tensor"}, {"$array"}):
            return value
        ((tag, (pool, start, shape)),) = value.items()
        array = members[pool][start : start + int(np.prod(shape))].reshape(shape).copy()
        return torch.from_numpy(array) if tag == "$tensor" else array

    with open(path, "rb") as file:
        try:
            members = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            header = json.loads(members["header"].tobytes(), object_hook=restore)
            if header["format"] != FORMAT:
                raise ValueError(header["format"])
        except (zipfile.BadZipFile, ValueError, KeyError, TypeError, AttributeError, EOFError) as error:
            raise ValueError(f"{path} is not a {kind} of torchsysid, or it is damaged") from error
    if header["version"] != VERSION:
        raise ValueError(
            f"{path} has version {header['version']} of the format, and this torchsysid reads version "
            f"{VERSION}. Upgrade torchsysid"
        )
    if header["kind"] != kind:
        use = "sysid.load(path, model)" if header["kind"] == "result" else "sysid.fit(..., checkpoint=path)"
        raise ValueError(f"{path} holds a {header['kind']}, not a {kind}. It is for {use}")
    return header["content"]
