"""Checks that all ranks have found the same checkpoint, which one path on several disks does not ensure."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from yafsdp_compile.errors import RankMismatchError
from yafsdp_compile.names import listing
from yafsdp_compile.weights import ranks
from yafsdp_compile.weights.folders import Stored

_BLOCK_BYTES = 2**24


def require_same(heading: str, path: Path, stored: Mapping[str, Stored]) -> None:
    """Ranks that see the very same files read nothing. Otherwise those that share a copy hash it between them."""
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
    digest = hashlib.sha256(repr((tensor.shape, tensor.dtype)).encode())
    with tensor.file.open("rb") as file:
        start, end = json.loads(file.read(int.from_bytes(file.read(8), "little")))[tensor.name]["data_offsets"]
        file.seek(start, os.SEEK_CUR)
        for offset in range(start, end, _BLOCK_BYTES):
            digest.update(file.read(min(_BLOCK_BYTES, end - offset)))
    return digest.digest()
