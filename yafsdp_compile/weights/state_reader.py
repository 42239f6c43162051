"""Reads a checkpoint in torch's distributed format, however it was cut. Each rank reads by itself."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed import tensor as dtensors
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.sharding.sharded_tensor import adopt
from yafsdp_compile.weights import pickling, ranks, shards
from yafsdp_compile.weights.state_writer import METADATA, RANKS, owner_of


class Checkpoint:
    """Shards come back on the meshes of the `parameters`.

    One that FSDP2 or an earlier release wrote has no outlines. If it has a single state, `root` gives that a name.
    """

    def __init__(self, folder: Path, parameters: Mapping[str, Tensor], root: tuple[str, ...] = ()) -> None:
        if not (folder / METADATA).is_file():
            raise ShardingError("It holds no checkpoint, or one whose first save did not finish. Check the path.")
        self._folder, self._parameters, metadata = folder, parameters, dcp.FileSystemReader(folder).read_metadata()
        self._entries: dict[str, Any] = metadata.state_dict_metadata
        self._places: Any = metadata.storage_data
        self.has_outlines = f"{RANKS}.names" in self._entries
        root = () if self.has_outlines else root
        self.paths = {key: (*root, *path) for key, path in (metadata.planner_data or {}).items()}
        own = {key: path for key, path in self.paths.items() if path[:2] == (RANKS, "own")}
        self._own = {(int(path[2]), path[4]): key for key, path in own.items()}
        self._differing = {path[3:] for path in own.values()}
        self.count = self.value(f"{RANKS}.count") if f"{RANKS}.count" in self._entries else ranks.count()
        # Whose state this rank gets.
        self.rank = ranks.rank() if self.count == ranks.count() else 0

    def names(self) -> list[str]:
        return pickle.loads(self.value(self._key(f"{RANKS}.names", self.rank)))

    def shape(self, key: str) -> torch.Size | None:
        return getattr(self._entries[key], "size", None)

    def differing(self, name: str) -> set[str]:
        """The entries of a state that were not the same on all ranks."""
        return {key for state, key in self._differing if state == name}

    def state(self, name: str, targets: Mapping[str, Tensor] | None = None, rank: int | None = None) -> Any:
        """Its items that have `targets` are read into those, which spares the memory for a second copy."""
        by_path = {(name, item): target for item, target in (targets or {}).items()}
        places = {key: by_path[path] for key, path in self.paths.items() if path in by_path}
        if not self.has_outlines:
            return self.under((name,), places)
        rank = self.rank if rank is None else rank
        outline = self.value(self._key(f"{RANKS}.outline.{name}", rank))
        return pickling.loads(outline, lambda one: self.tensor(one, rank, places.get(one.source)))  # type: ignore[arg-type]

    def under(self, prefix: tuple[Any, ...], places: Mapping[str, Tensor] | None = None) -> Any:
        """Puts together what the entries' paths tell, which is dicts with strings for keys, and lists."""
        paths = {key: ("", *path[len(prefix) :]) for key, path in self.paths.items() if path[: len(prefix)] == prefix}
        flat = {
            key: self.value(key)
            if self.shape(key) is None
            else self.tensor(pickling.Reference(key, owner_of(self.paths[key])), 0, (places or {}).get(key))
            for key in paths
        }
        return _torch.checkpoints.unflatten(flat, paths).get("", {})

    def value(self, key: str, offsets: torch.Size | None = None) -> Any:
        place = self._places[MetadataIndex(key, offsets)]
        try:
            with (self._folder / place.relative_path).open("rb") as file:
                file.seek(place.offset)
                return pickling.unpickled(file.read(place.length))
        except torch.OutOfMemoryError:
            raise
        except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
            raise ShardingError(f"{place.relative_path} is missing or damaged, at {key}: {error!r}") from error

    def tensor(self, reference: pickling.Reference, rank: int, target: Tensor | None = None) -> Tensor:
        device = "cpu" if reference.is_cpu else shards.default_device()
        if isinstance(reference.source, bytes):
            found = pickling.unpickled(reference.source).to(device)
        elif target is not None and target.shape == self.shape(key := self._key(reference.source, rank)):
            return self._fill(key, target, is_new=False)
        else:
            found = self._new(reference, rank, device)
        found = found.requires_grad_() if reference.requires_grad else found
        return nn.Parameter(found, reference.requires_grad) if reference.is_parameter else found

    def _new(self, reference: Any, rank: int, device: Any) -> Tensor:
        entry = self._entries[key := self._key(reference.source, rank)]
        form = torch.empty(entry.size, dtype=entry.properties.dtype, device="meta")
        if not isinstance(parameter := self._parameters.get(reference.parameter), DTensor):
            return self._fill(key, torch.empty_like(form, device=device))
        if reference.placements is None:
            return adopt(self._fill(key, shards.state_for(form, parameter)))
        mesh = parameter.device_mesh
        kinds = reference.placements if len(reference.placements) == mesh.ndim else [None] * mesh.ndim
        if str in map(type, kinds) and (self.count, reference.mesh_shape) == (ranks.count(), tuple(mesh.shape)):
            placements = [Partial(one) if isinstance(one, str) else _cut(one) for one in kinds]
            term = self.tensor(pickling.Reference(f"{RANKS}.term.{reference.source}", is_cpu=reference.is_cpu), rank)
            return adopt(DTensor.from_local(term, mesh, placements, shape=form.shape, stride=form.stride()))
        empty = dtensors.empty(form.shape, dtype=form.dtype, device_mesh=mesh, placements=[*map(_cut, kinds)])
        return adopt(self._fill(key, empty))

    def _fill(self, key: str, target: Tensor, is_new: bool = True) -> Tensor:
        """In place of a new one, it may return what was saved, with its type and strides."""
        local = _torch.distributed.local_tensor(target)
        own = ChunkStorageMetadata(torch.Size([0] * target.ndim), target.shape)
        if isinstance(target, DTensor):
            (own,) = target.__create_chunk_list__()
        for chunk in self._entries[key].chunks:
            sides = zip(own.offsets, own.sizes, chunk.offsets, chunk.sizes)
            box = [(max(a, b), min(a + a_size, b + b_size)) for a, a_size, b, b_size in sides]
            if any(start >= end for start, end in box):
                continue
            saved = self.value(key, chunk.offsets)
            if is_new and chunk == own and (local is target or type(saved) is not Tensor):
                saved = saved.to(local.device)
                return saved if local is target else _torch.distributed.wrap_as(saved, target, target.placements)  # type: ignore[attr-defined]
            if chunk == own:
                local.detach().copy_(saved)
                continue
            if type(saved) is not Tensor:
                # A quantized tensor can be sliced only by whole rows of blocks.
                saved = torch.empty(saved.shape, dtype=saved.dtype, device="cpu").copy_(saved)
            here, there = (
                tuple(slice(start - offset, end - offset) for (start, end), offset in zip(box, one.offsets))
                for one in (own, chunk)
            )
            local.detach()[here].copy_(saved[there])
        return target

    def _key(self, key: str, rank: int) -> str:
        return self._own.get((rank, key), key)


def _cut(dim: object) -> Shard | Replicate:
    return Shard(dim) if isinstance(dim, int) else Replicate()
