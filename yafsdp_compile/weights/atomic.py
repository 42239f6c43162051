"""Writes a distributed checkpoint so that a kill, at any point, leaves the earlier one or the new one, whole.

torch writes the shards over the earlier ones. Here they go into a new folder inside the checkpoint's, and one rename
then replaces `.metadata`, which says where each shard is. So any reader of torch's format opens the result.
"""

from __future__ import annotations

import dataclasses
import os
import pickle
import shutil
import uuid
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.weights import ranks
from yafsdp_compile.weights.folders import flush

METADATA = ".metadata"
_SHARDS = "yafsdp-shards-"

# One thread, so that saves end in the order in which they were started. Python waits for it at exit.
_thread = ThreadPoolExecutor(1, "yafsdp-save")
_unchecked: list[Future[None]] = []
_groups: dict[object, Any] = {}


def save(state: dict[str, Any], folder: Path, background: bool = False) -> Future[None] | None:
    """In the `background`, it returns once the state has been copied to host memory."""
    finish_saving()
    heading = f"Could not save to {folder}."
    with ranks.together(heading):
        if folder.exists() and not folder.is_dir():
            raise ShardingError("It is a file. Give the path of a folder.")
    with ranks.if_rank_is_lost(heading):
        writer = _Writer(folder, _SHARDS + ranks.from_each(uuid.uuid4().hex[:12])[0])
    options = {"storage_writer": writer, "process_group": _own_group(), "no_dist": not dist.is_initialized()}
    if not background:
        _write(state, writer, options)
        return None
    _unchecked.append(_thread.submit(_write, writer.stage(state), writer, options))
    return _unchecked[-1]


def finish_saving() -> None:
    """Waits for a save in the background, and raises its error, so that none goes unseen."""
    while _unchecked:
        _unchecked.pop().result()


def _write(state: dict[str, Any], writer: _Writer, options: dict[str, Any]) -> None:
    try:
        dcp.save(state, **options)
    except CheckpointException as error:
        if not writer.has_switched():
            # Every rank has stopped writing, and a full disk needs the room back.
            shutil.rmtree(writer.path, ignore_errors=True)
        rank, (cause, _) = min(error.failures.items())
        raise ShardingError(
            f"Could not save to {writer.folder}, which holds what it did before. On rank {rank}: {cause!r}"
        ) from error
    except RuntimeError as error:
        raise ShardingError(
            f"Could not save to {writer.folder}, which holds either the earlier checkpoint or the new one, whole. "
            f"Most likely another rank has died: {error}"
        ) from error


def _own_group() -> Any:
    """A thread's collectives must not mix with those of training."""
    if dist.is_initialized() and dist.group.WORLD not in _groups:
        _groups[dist.group.WORLD] = dist.new_group(backend="gloo")
    return _groups.get(dist.group.WORLD)


class _Writer(dcp.FileSystemWriter):
    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(folder / name, sync_files=True)
        self.folder, self._name = folder, name

    def has_switched(self) -> bool:
        with suppress(OSError):
            return self._name.encode() in (self.folder / METADATA).read_bytes()
        return False

    def finish(self, metadata: Any, results: Any) -> None:
        """It runs on one rank, once all have written."""
        super().finish(metadata, results)
        places = metadata.storage_data.items()
        metadata.storage_data = {
            key: dataclasses.replace(place, relative_path=f"{self._name}/{place.relative_path}")
            for key, place in places
        }
        (new := Path(self.path, METADATA)).write_bytes(pickle.dumps(metadata))
        flush(new)
        flush(new.parent)
        os.replace(new, self.folder / METADATA)
        flush(self.folder)
        for old in self.folder.glob(f"{_SHARDS}*"):
            if old.name != self._name:
                shutil.rmtree(old, ignore_errors=True)
        # Those of a checkpoint that torch itself wrote here.
        for old in self.folder.glob("__*_*.distcp"):
            with suppress(OSError):
                old.unlink()
