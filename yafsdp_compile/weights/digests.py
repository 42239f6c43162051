"""Checks by their values that the ranks' copies of a checkpoint or of a model are the same."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Container, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from yafsdp_compile.errors import RankMismatchError
from yafsdp_compile.names import listing
from yafsdp_compile.weights import pickling, ranks
from yafsdp_compile.weights.weight_files import Stored

_BLOCK_BYTES = 2**24
_STAGES = "Save pipeline stages with torch.distributed.checkpoint, under keys that differ between the stages."


def require_one_model(call: str, tensors: Mapping[str, Tensor], unsharded: Container[str] = ()) -> None:
    """Pipeline stages may have the same names and shapes. So shards on a mesh of some ranks are compared by value.

    So are the tensors that are named as `unsharded`.
    """
    ranks.require_same(call, tensors, _STAGES)
    own: dict[tuple[int, ...], dict[str, bytes]] = {}
    with ranks.together(f"Could not compare the ranks' models for {call}()."):
        for name, tensor in tensors.items() if ranks.count() > 1 else ():
            if isinstance(tensor, DTensor) and tensor.device_mesh.size() < ranks.count() and not tensor.is_meta:
                own.setdefault(tuple(tensor.device_mesh.get_coordinate() or ()), {})[name] = digest(tensor.to_local())
            elif name in unsharded and not isinstance(tensor, DTensor) and not tensor.is_meta:
                own.setdefault((), {})[name] = digest(tensor)
    if not ranks.meet({"about to run": f"{call}()"}, bool(own)):
        return
    first: dict[tuple[int, ...], tuple[int, bytes]] = {}
    for rank, parts in enumerate(ranks.from_each({place: digest(repr(one).encode()) for place, one in own.items()})):
        for place, found in parts.items():
            if first.setdefault(place, (rank, found))[1] != found:
                raise RankMismatchError(
                    f"Ranks {first[place][0]} and {rank} hold different models, and {call}() would keep only one. "
                    f"{_STAGES} For one model, call yafsdp_compile.shard(model) over all ranks."
                )


def digest(value: bytes | Tensor) -> bytes:
    hasher = hashlib.sha256(value if isinstance(value, bytes) else b"")
    if isinstance(value, Tensor):
        file: Any = SimpleNamespace(write=hasher.update, flush=lambda: None)
        torch.save(on_host(value), file)
    return hasher.digest()


def on_host(tensor: Tensor) -> Tensor:
    """A copy with memory of its own, which `to` does not promise for a subclass."""
    if type(tensor := tensor.detach()) is Tensor:
        return tensor.to("cpu", copy=True)
    return pickling.unpickled(pickling.pickled(tensor))


def require_same(heading: str, path: Path, stored: Mapping[str, Stored]) -> None:
    """One path on several disks need not be one checkpoint.

    Ranks that see the very same files read nothing. Otherwise those that share a copy hash it between them.
    """
    with ranks.together(heading):
        files = [file.stat() for file in sorted({tensor.file for tensor in stored.values()})]
    stamps = [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in files]
    own = hashlib.sha256(repr((sorted(stored), stamps)).encode()).digest()
    if len(set(copies := ranks.from_each(own))) == 1:
        return
    readers = [rank for rank, copy in enumerate(copies) if copy == own]
    with ranks.together(heading):
        hashes = {name: _hash(stored[name]) for name in sorted(stored)[readers.index(ranks.rank()) :: len(readers)]}
    places, parts = zip(*ranks.from_each((os.path.abspath(path), hashes)))
    found: dict[bytes, dict[str, bytes]] = {}
    for copy, part in zip(copies, parts):
        found.setdefault(copy, {}).update(part)
    for rank, copy in enumerate(copies):
        if found[copy] != found[copies[0]]:
            names = sorted({name for name, _ in found[copy].items() ^ found[copies[0]].items()})
            raise RankMismatchError(
                f"{heading} Ranks 0 and {rank} found different checkpoints, at {places[0]} and {places[rank]}: they "
                f"differ in {listing(names)}. Copy the one you mean to a new folder on every host, and pass that "
                f"on all ranks."
            )


def _hash(tensor: Stored) -> bytes:
    """Of its type and values. safetensors gives no offsets, and would keep all that it has read in memory."""
    hasher = hashlib.sha256(repr((tensor.shape, tensor.dtype)).encode())
    with tensor.file.open("rb") as file:
        start, end = json.loads(file.read(int.from_bytes(file.read(8), "little")))[tensor.name]["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        for offset in range(start, end, _BLOCK_BYTES):
            hasher.update(file.read(min(_BLOCK_BYTES, end - offset)))
    return hasher.digest()
