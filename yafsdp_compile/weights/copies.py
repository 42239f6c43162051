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

# Training changes a tensor almost everywhere, so a few stretches of each tell two checkpoints apart.
_STRETCHES, _STRETCH_BYTES = 8, 4096


def fingerprints(stored: Mapping[str, Stored]) -> dict[str, bytes]:
    """A hash of each tensor's type and sampled values. Which file holds it, and where, plays no part."""
    found = {}
    for path in {tensor.file for tensor in stored.values()}:
        # safetensors gives no offsets, and reads only slices along a tensor's own dimensions.
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            for name in (name for name in header if name in stored and stored[name].file == path):
                start, end = (file.tell() + offset for offset in header[name]["data_offsets"])
                digest = hashlib.sha256(repr((stored[name].shape, stored[name].dtype)).encode())
                for offset, size in _stretches(end - start):
                    digest.update(os.pread(file.fileno(), size, start + offset))
                found[name] = digest.digest()
    return found


def _stretches(size: int) -> list[tuple[int, int]]:
    """Offsets and sizes, from the first byte to the last."""
    if size <= _STRETCHES * _STRETCH_BYTES:
        return [(0, size)]
    return [((size - _STRETCH_BYTES) * number // (_STRETCHES - 1), _STRETCH_BYTES) for number in range(_STRETCHES)]


def require_same(heading: str, path: Path, own: dict[str, bytes]) -> None:
    digests = ranks.from_each(hashlib.sha256(repr(sorted(own.items())).encode()).digest())
    odd = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if odd is None:
        return
    # Two ranks' lists say enough, and every rank's could take gigabytes.
    each = ranks.from_each((os.path.abspath(path), own if ranks.rank() in (0, odd) else {}))
    (first_path, first), (other_path, other) = each[0], each[odd]
    names = sorted({name for name, _ in first.items() ^ other.items()})
    raise RankMismatchError(
        f"{heading} Ranks 0 and {odd} found different checkpoints, at {first_path} and {other_path}: they differ "
        f"in {listing(names)}. Copy the one you mean to a new folder on every host, and pass that on all ranks."
    )
