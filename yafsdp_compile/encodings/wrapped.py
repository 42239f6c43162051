"""Subclasses that wrap an ordinary weight and say how it travels, by FSDP2's `fsdp_pre_all_gather` protocol.

The weight inside is what is sharded, stepped and saved. Each shard is wrapped again just to be sent.
"""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from yafsdp_compile import _torch
from yafsdp_compile.encodings.base import Encoding, Part, Recipe, leaves_of
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.schedule.layout import Layout, own_rows


def is_wrapper(parameter: Tensor) -> bool:
    if not hasattr(parameter, "fsdp_pre_all_gather") or not _torch.tensors.wraps_others(parameter):
        return False
    return [(one.shape, one.dtype) for one in leaves_of(parameter)] == [(parameter.shape, parameter.dtype)]


@dataclass(frozen=True)
class Wrapped(Encoding):
    """The first `outputs` of the parts are the protocol's gathered tensors. The rest are the tensors in its metadata.

    `metadata` is that flattened, with `Tensor` in their places.
    """

    recipe: Recipe
    dtype: torch.dtype
    ranks: int
    compute: torch.dtype
    reduce: torch.dtype
    parts: tuple[Part, ...] = ()
    sent_bytes: tuple[int, ...] = ()
    outputs: int = 0
    metadata: Any = None
    # An empty piece, whose method puts the gathered tensors together.
    model: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, parameter: Tensor, layout: Layout, mesh: DeviceMesh | None, module: nn.Module) -> Wrapped:
        draft = cls(Recipe.of(parameter), parameter.dtype, layout.ranks, layout.dtype, layout.sum_dtype)
        piece = torch.empty(draft.piece_shape, dtype=draft.dtype, device="meta")
        scale = torch.ones((), device="meta") if draft.float8_dtype else None
        outputs, scales, metadata = draft._call(piece, scale, mesh, module)
        sent, rows = tuple(one.nbytes for one in (*outputs, *scales)), len(parameter)
        if rows % layout.ranks and any(len(one) != len(piece) for one in outputs):
            raise ValueError(f"its {rows} rows do not divide among {layout.ranks} ranks")
        shapes = [(rows if len(one) == len(piece) else len(one) * layout.ranks, *one.shape[1:]) for one in outputs]
        # Metadata is alike on all ranks, so a graph reads the first rank's.
        shapes += [tuple(one.shape) for one in scales]
        dtypes = (one.dtype for one in (*outputs, *scales))
        parts = tuple(map(Part, shapes, dtypes, replace(layout, encoded=sent).part_offsets))
        model = draft._wrap(piece)
        return replace(draft, parts=parts, sent_bytes=sent, outputs=len(outputs), metadata=metadata, model=model)

    @property
    def plain_shape(self) -> tuple[int, ...]:
        return tuple(self.recipe.shape)

    @property
    def piece_shape(self) -> tuple[int, ...]:
        return own_rows(self.recipe.shape[0], self.ranks, 0).stop, *self.recipe.shape[1:]

    @property
    def float8_dtype(self) -> torch.dtype | None:
        """If it is torchao's float8 weight, which would otherwise find its scale with a collective of its own."""
        is_float8 = self.recipe.kind.__name__ == "WeightWithDynamicFloat8CastTensor"
        return self.recipe.context["dtype"] if is_float8 else None

    def fits(self, parameter: Tensor) -> bool:
        return is_wrapper(parameter) and (Recipe.of(parameter), parameter.dtype) == (self.recipe, self.dtype)

    def plain(self, parameter: Tensor) -> Tensor:
        return leaves_of(parameter)[0]

    def original(self, plain: Tensor) -> nn.Parameter:
        return nn.Parameter(self._wrap(plain.detach()), plain.requires_grad)

    def encode(self, shard: Tensor, scale: Tensor | None, mesh: DeviceMesh, module: nn.Module) -> list[Tensor]:
        """The bytes that this rank sends of each part."""
        if missing := self.piece_shape[0] - len(shard):
            shard = torch.cat([shard, shard.new_zeros(missing, *shard.shape[1:])])
        outputs, scales, metadata = self._call(shard, scale, mesh, module)
        sent = [one.reshape(-1).view(torch.uint8) for one in (*outputs, *scales)]
        if metadata != self.metadata or tuple(map(len, sent)) != self.sent_bytes:
            raise ShardingError(
                f"{self.recipe.kind.__name__}.fsdp_pre_all_gather gave other sizes or metadata than when the model was "
                f"sharded. Keep what changes in tensors of fixed shapes."
            )
        return sent

    def assemble(self, tensors: Sequence[Tensor]) -> Tensor:
        (leaves, structure), scales = self.metadata, iter(tensors[self.outputs :])
        metadata = structure.unflatten([next(scales) if leaf is Tensor else leaf for leaf in leaves])
        return self.model.fsdp_post_all_gather(tuple(tensors[: self.outputs]), metadata, self.compute)[0]

    def _wrap(self, plain: Tensor) -> Any:
        return self.recipe._replace(shape=plain.shape, strides=plain.stride()).build(iter([plain]))

    def _call(
        self, piece: Tensor, scale: Tensor | None, mesh: DeviceMesh | None, module: nn.Module
    ) -> tuple[Sequence[Tensor], list[Tensor], Any]:
        wrapper = self._wrap(piece)
        if scale is not None:
            wrapper._precomputed_scale = scale
        arguments: tuple[Any, ...] = (mesh,)
        if len(inspect.signature(wrapper.fsdp_pre_all_gather).parameters) > 1:
            policy = MixedPrecisionPolicy(self.compute, self.reduce)
            arguments += self.recipe.shape, self.recipe.strides, module, policy
        outputs, metadata = wrapper.fsdp_pre_all_gather(*arguments)
        leaves, structure = _torch.tensors.tree_flatten(metadata)
        fixed = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        return outputs, [leaf for leaf in leaves if isinstance(leaf, Tensor)], (fixed, structure)

    def __hash__(self) -> int:
        return hash(self.parts)
