"""Finds a model's layers of experts, and has each compute on the tokens that its rank's experts were chosen for."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from yafsdp_compile import _torch
from yafsdp_compile.encodings.base import Encoding
from yafsdp_compile.encodings.four_bit_stacks import shape_of
from yafsdp_compile.encodings.four_bits import is_four_bit
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import listing
from yafsdp_compile.passes.markers import any_rows, rows_like
from yafsdp_compile.sharding.routing import at_experts

_CONTRACT = (
    "A layer of experts is a module with an attribute num_experts, parameters of its own whose first dimension is that "
    "number, and a forward(tokens, chosen_experts, their_weights), as in transformers."
)


@dataclass(frozen=True)
class Experts:
    """How a stack of experts is divided. `shape` is that of this rank's share, and `group` the number of its ranks.

    The `encoding` is that of the whole stack.
    """

    ranks: int
    group: int
    shape: tuple[int, ...]
    encoding: Encoding | None = None


class OwnExperts:
    """What a layer's own forward gets as `self`: it has the layer's attributes, but only this rank's experts.

    So all other code sees the whole layer, even across graph breaks and recomputing.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if any(isinstance(one, Tensor) for one in _torch.tensors.tree_leaves(value)):
            raise ShardingError(
                f"With expert_ranks, the forward of {type(self).__name__} sees only this rank's experts and their "
                f"tokens, so its {name} would not be that of one process. Compute it in the module that calls it."
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: object) -> None:
        """The copy of the layer makes its own."""


def encoding_of(read: object) -> Encoding | None:
    return read.encoding if isinstance(read, Experts) else read if isinstance(read, Encoding) else None


def add_share(layer: nn.Module) -> None:
    """It does nothing to a module whose experts are not divided."""
    kind: Any = type(layer)
    if (own := getattr(kind, "_yafsdp_own_experts", None)) is not None:
        share = vars(layer)["_yafsdp_share"] = object.__new__(_share_class(kind, own))
        object.__setattr__(share, "__dict__", vars(layer))


@functools.cache
def _share_class(kind: Any, own: int) -> Any:
    namespace = {"__module__": kind.__module__, "num_experts": property(lambda _: own)}
    return type(kind)(kind.__name__, (OwnExperts, kind), namespace)


def find_layers(
    root: nn.Module, ranks: object, sharing: int, candidates: Collection[int]
) -> dict[int, tuple[int, ...]]:
    """The shape of a rank's share of each stacked parameter among the `candidates`, by its id."""
    if type(ranks) is not int:
        raise TypeError(f"expert_ranks must be a number of ranks, not {ranks!r}.")
    if ranks < 1 or sharing % ranks:
        raise ShardingError(f"expert_ranks={ranks} does not divide the {sharing} ranks that share the model.")
    layers = {name: module for name, module in root.named_modules() if _is_layer(module)}
    if not layers:
        raise ShardingError(f"expert_ranks is set, but the model has no layer of experts. {_CONTRACT}")
    shapes = {}
    for name, layer in layers.items():
        if not (chosen := [one for one in layer.parameters() if id(one) in candidates]):
            continue
        if (
            len(chosen) < len([*layer.parameters()])
            or [*layer.buffers()]
            or any(type(p) is not nn.Parameter and not is_four_bit(p) for p in chosen)
        ):
            raise ShardingError(
                f"{name} has buffers, or parameters that are split, left whole or quantized by another library than "
                f"bitsandbytes, so its experts cannot be divided. Leave expert_ranks out."
            )
        if (count := shape_of(chosen[0])[0]) % ranks:
            raise ShardingError(f"expert_ranks={ranks} does not divide the {count} experts of {listing([name])}.")
        shapes.update({id(one): (count // ranks, *shape_of(one)[1:]) for one in chosen})
    return shapes if ranks > 1 else {}


def expert_counts(root: nn.Module) -> list[int]:
    return [vars(module)["num_experts"] for module in root.modules() if _is_layer(module)]


def _is_layer(module: nn.Module) -> bool:
    own, count = [*module.parameters(recurse=False)], vars(module).get("num_experts")
    is_stack = len(own) == len([*module.parameters()]) and all(
        one.ndim > 1 and shape_of(one)[0] == count for one in own
    )
    return bool(own) and is_stack and len(inspect.signature(module.forward).parameters) == 3


def takes_any_rows(module: nn.Module, reads: Mapping[str, object]) -> bool:
    """Whether it is known to treat tokens one by one, which no rule could prove of a layer that sorts them."""
    is_known = type(module).__module__.startswith("transformers.") and _is_layer(module)
    return is_known or any(isinstance(read, Experts) for read in reads.values())


def is_grouped(module: nn.Module) -> bool:
    """Whether it is a layer of experts of transformers' that never asks on the host how many tokens each has."""
    kind = getattr(vars(module).get("config"), "_experts_implementation", None)
    # Another library's activation may be an `autograd.Function`, which could not be given other rows.
    homes = (type(one).__module__.partition(".")[0] for one in module.modules())
    return kind in ("auto", "grouped_mm") and {*homes} <= {"torch", "transformers"} and takes_any_rows(module, {})


def on_any_rows(inner: Callable[..., Tensor]) -> Callable[..., Tensor]:
    signature = inspect.signature(inner)
    keywords = tuple(signature.parameters)[1:]

    def forward(layer: nn.Module, *args: Tensor, **kwargs: Tensor) -> Tensor:
        args = (*args, *[kwargs[keyword] for keyword in keywords[len(args) :]])
        if not torch.compiler.is_dynamo_compiling():
            return inner(layer, *args)
        return rows_like(inner(layer, *any_rows(*args)), args[0])

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return forward


def methods(base: Any, name: str, share: Experts, dry: bool) -> dict[str, Any]:
    """For a layer that has the parameter `name`. Inside `unsharded` it is whole, and the layer is what it was."""
    ranks, group, own = share.ranks, share.group, share.shape[0]
    signature = inspect.signature(base.forward)
    keywords = tuple(signature.parameters)[1:]

    def forward(layer: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
        args = (*args, *[kwargs[keyword] for keyword in keywords[len(args) :]])
        if not dry and not isinstance(_torch.tensors.own_parameters(layer)[name], DTensor):
            return base.forward(layer, *args)
        return at_experts(base.forward, layer._yafsdp_share, own, ranks, group, *args)

    forward.__signature__ = signature  # type: ignore[attr-defined]
    return {"forward": forward, "_yafsdp_own_experts": own}
