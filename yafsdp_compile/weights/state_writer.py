"""Writes named states as one checkpoint in torch's distributed format.

Each tensor is an entry, under the key that `dcp.save` would give it. The entries under `ranks` are ours:

    ranks.count, ranks.names    how many ranks saved, and which states are neither modules nor optimizers
    ranks.outline.NAME          the outline of a state
    ranks.term.KEY              a rank's term of the sum at KEY
    ranks.own.RANK.NAME.KEY     what a rank has at KEY, if that is no shard and differs from rank 0's

The files lie in a folder of their own, so one rename of `.metadata`, which points to them, switches any reader over.
"""

from __future__ import annotations

import contextlib
import contextvars
import copy
import dataclasses
import functools
import pickle
import uuid
from collections import ChainMap, Counter
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.weights import atomic, digests, module_tree, pickling, ranks

METADATA, RANKS = ".metadata", "ranks"
_SHARDS = "yafsdp-shards-"
# The files of the second kind are those of a checkpoint that torch itself wrote there.
_CHECKPOINT = atomic.Contents.matching(".yafsdp-save", f"{_SHARDS}*", "__*_*.distcp")
_Paths = dict[str, tuple[Any, ...]]

# One thread, so that saves end in the order in which they were started. Python waits for it at exit.
_thread = ThreadPoolExecutor(1, "yafsdp-save")
_unchecked: list[Future[None]] = []
_groups: dict[object, Any] = {}


def owner_of(path: tuple[Any, ...]) -> str | None:
    """The name of the parameter that an optimizer keeps this entry for. A count of steps is never sharded."""
    return path[2] if path[0] == "optimizer" and path[1].startswith("state") and path[-1] != "step" else None


class Entries:
    """What this rank has to save. Shards are described by the `parameters` that they are like."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        shards = [(name, one) for name, one in reversed([*parameters.items()]) if isinstance(one, DTensor)]
        self._likes = {key: name for name, one in shards for key in (_form(one), one.device_mesh)}
        self._values: dict[str, Any] = {}
        self._paths: _Paths = {}
        # The state that each entry belongs to. Those without one are rank 0's, for other readers.
        self._states: dict[str, str] = {}
        self._names: list[str] = []

    def add(self, name: str, state: Any, shown: Any = None) -> None:
        """Other readers find all that is `shown`, which holds the same tensors. Without it they find tensors alone."""
        keys, owners, counts = dict[int, str](), dict[int, str | None](), Counter[str]()
        for path, leaf in _torch.checkpoints.leaves({name: state if shown is None else shown}):
            if isinstance(leaf, Tensor) and _fits_format(leaf):
                keys.setdefault(id(leaf), self._put(path, leaf, name))
                owners.setdefault(id(leaf), owner_of(path))
            elif shown is not None:
                inside = pickling.tensors_in(leaf)
                owners |= {id(one): owner_of(path) for one in inside}
                if not isinstance(leaf, Tensor) and not any(isinstance(one, DTensor) for one in inside):
                    self._put(path, leaf, None)

        def refer(tensor: Tensor) -> pickling.Reference:
            source: str | bytes | None = keys.get(id(tensor))
            if not _fits_format(tensor):
                source = pickling.pickled(tensor.detach().cpu())
            elif source is None:
                # Ranks may have different numbers of plain tensors, and must still agree on the keys of shards.
                counts[kind := "shard" if isinstance(tensor, DTensor) else "tensor"] += 1
                source = self._put((RANKS, kind, name, str(counts[kind])), tensor, name)
            flags = tensor.is_cpu, tensor.requires_grad, isinstance(tensor, nn.Parameter)
            return pickling.Reference(source, *self._layout(name, tensor, owners.get(id(tensor))), *flags)

        self._put((RANKS, "outline", name), pickling.dumps(state, refer), name)

    def add_value(self, name: str, value: Any) -> None:
        self.add(name, value, value if isinstance(value, (int, float, str)) else None)
        self._names.append(name)

    def _put(self, path: tuple[Any, ...], value: Any, state: str | None) -> str:
        key = ".".join(map(str, path))
        while key in self._values:
            key, path = f"{key}'", (*path[:-1], f"{path[-1]}'")
        module_tree.require_values({key: value})
        self._values[key], self._paths[key] = value, path
        if state is not None:
            self._states[key] = state
        return key

    def _layout(self, name: str, tensor: Tensor, owner: str | None) -> tuple[str | None, Any, tuple[int, ...]]:
        parameter = self._parameters.get(owner or "")
        if not isinstance(tensor, DTensor):
            # Beside a shard it is plain on purpose. Beside a whole parameter, it is cut if a later run cuts that.
            return None if isinstance(parameter, DTensor) else owner, None, ()
        if not isinstance(parameter, DTensor) or parameter.device_mesh != tensor.device_mesh:
            owner = self._likes.get(_form(tensor)) or self._likes.get(tensor.device_mesh)
        if owner is None:
            raise ShardingError(f"{name} holds a shard on a mesh that no parameter has. Pass its module too.")
        if _form(self._parameters[owner]) == _form(tensor):
            return owner, None, ()
        kinds = (one.dim if type(one) is Shard else getattr(one, "reduce_op", None) for one in tensor.placements)
        is_exact = all(type(one) in (Shard, Partial, Replicate) for one in tensor.placements)
        return owner, tuple(kinds), tuple(tensor.device_mesh.shape) if is_exact else ()

    @torch.no_grad()
    def save(self, folder: Path, background: bool = False) -> Future[None] | None:
        """Call it on all ranks. In the `background`, it returns once the state has been copied to host memory."""
        heading = atomic.unchanged(folder)
        finish_saving()
        with ranks.if_rank_is_lost(heading):
            shards = dict(sorted((key, one) for key, one in self._values.items() if isinstance(one, DTensor)))
            digests.require_one_model("save_checkpoint", {**self._parameters, **shards})
            with ranks.collective():
                for key, tensor in shards.items():
                    self._settle(key, tensor)
            self._put((RANKS, "count"), ranks.count(), None)
            self._put((RANKS, "names"), pickle.dumps(self._names), "")
            values, paths = self._own_share(heading)
            with ranks.together(heading):
                values = {key: _snapshot(one) for key, one in values.items()} if background else values
        ranks.on_first(heading, _remove_unused_shards, folder)
        if dist.is_initialized() and dist.group.WORLD not in _groups:
            with _torch.distributed.one_gloo_worker():
                _groups[dist.group.WORLD] = dist.new_group(backend="gloo")
        (context := contextvars.copy_context()).run(ranks.own_group.set, _groups.get(dist.group.WORLD))
        # The save begins here, so that a wrong path is refused at once.
        place = (ending := contextlib.ExitStack()).enter_context(atomic.staged(folder, _CHECKPOINT))
        write = functools.partial(_write, values, paths, place, ending, heading, background)
        if not background:
            return context.run(write)
        _unchecked.append(_thread.submit(lambda: context.run(write)))
        return _unchecked[-1]

    def _settle(self, key: str, tensor: DTensor) -> None:
        """torch's format has no sum with a term on each rank. A tensor that is not cut counts as a plain one."""
        local, placements = tensor.to_local(), [*tensor.placements]
        if any(one.is_partial() for one in placements):
            self._put((RANKS, "term", key), local, "")
            self._values[key] = _torch.distributed.wrap_as(_torch.distributed.local_as(tensor), tensor, None)
        elif all(one.is_replicate() for one in placements):
            self._values[key] = local

    def _own_share(self, heading: str) -> tuple[dict[str, Any], _Paths]:
        """Each rank writes its shards. Rank 0 writes all else, and the others only what they have unlike it."""
        shards = {key: one for key, one in self._values.items() if isinstance(one, DTensor)}
        with ranks.together(heading):
            compared = [key for key in self._states if key not in shards and ranks.count() > 1]
            found = {key: digests.digest(self._values[key]) for key in compared}
        first, rank = ranks.from_first(found), str(ranks.rank())
        if ranks.is_first():
            return self._values, self._paths
        own = {(RANKS, "own", rank, self._states[key], key) for key in found if found[key] != first.get(key)}
        paths = {".".join(path): path for path in sorted(own)}
        return shards | {key: self._values[path[-1]] for key, path in paths.items()}, paths


def finish_saving() -> None:
    """Waits for a save in the background, and raises its error, so that none goes unseen."""
    while _unchecked:
        _unchecked.pop().result()


def _form(tensor: Any) -> object:
    return tensor.device_mesh, tensor.shape, tensor.placements


def _fits_format(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized and not tensor.is_nested


def _snapshot(value: Any) -> Any:
    if isinstance(value, DTensor):
        return _torch.distributed.wrap_as(_snapshot(_torch.distributed.local_tensor(value)), value, value.placements)
    return digests.on_host(value) if isinstance(value, Tensor) else copy.deepcopy(value)


def _remove_unused_shards(folder: Path) -> None:
    """Earlier releases wrote them in the open, so a killed save left them there."""
    metadata = (folder / METADATA).read_bytes() if (folder / METADATA).is_file() else b""
    for shards in folder.glob(f"{_SHARDS}*"):
        if shards.name.encode() not in metadata and not (folder / f"{_CHECKPOINT.prefix}-moving").exists():
            atomic.remove(shards)


def _write(
    values: dict[str, Any], paths: _Paths, place: Path, ending: contextlib.ExitStack, heading: str, is_on_host: bool
) -> None:
    with ending:
        shards, group = place / (_SHARDS + ranks.from_first(uuid.uuid4().hex[:12])), ranks.own_group.get()
        writer = dcp.FileSystemWriter(shards, sync_files=True)
        if is_on_host:
            writer.per_thread_copy_ahead = 0
        try:
            with ranks.collective():
                dcp.save(values, storage_writer=writer, process_group=group, no_dist=group is None)
        except CheckpointException as error:
            rank, (cause, _) = min(error.failures.items())
            raise ShardingError(f"{heading} On rank {rank}: {cause!r}") from error
        others = ranks.from_each({} if ranks.is_first() else paths)
        ranks.on_first(heading, _lift_metadata, shards, dict(ChainMap(paths, *others)))


def _lift_metadata(shards: Path, paths: _Paths) -> None:
    """Moves it from the folder of the `shards` to the one above, and gives it the path to each entry."""
    metadata = dcp.FileSystemReader(shards).read_metadata()
    metadata.planner_data, places = paths, metadata.storage_data
    if not all((shards / file).is_file() for file in {one.relative_path for one in places.values()}):
        raise ShardingError("Ranks have written to different folders. Pass one on a file system that all share.")
    for key, place in places.items():
        places[key] = dataclasses.replace(place, relative_path=f"{shards.name}/{place.relative_path}")
    (shards / METADATA).unlink()
    atomic.flush(shards)
    (shards.parent / METADATA).write_bytes(pickle.dumps(metadata))
