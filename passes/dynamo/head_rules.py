"""The kernels that cannot be looked into, and are known to treat heads one by one."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.fx import Node

from yafsdp_compile.passes import opaque_ops
from yafsdp_compile.passes.dynamo.find_tokens import is_attention, tensor_inputs
from yafsdp_compile.passes.nodes import arguments, named_arguments
from yafsdp_compile.passes.tokens import Tokens, are_equal

# Of flash-linear-attention. Some others, such as retention, derive a decay from the number of each head.
RECURRENCES = ("chunk_delta_rule", "chunk_gated_delta_rule", "chunk_gla", "chunk_kda", "chunk_simple_gla")
# Where their operands have the heads. Their results have them as `v` and `initial_state` do.
_HEADS: dict[str, int | None] = {
    **dict.fromkeys(("q", "k", "v", "g", "beta"), 2),
    **dict.fromkeys(("A_log", "dt_bias", "g_gamma"), 0),
    **{"initial_state": 1, "cu_seqlens": None, "cu_seqlens_cpu": None},
}


def recurrence_operands(node: Node) -> dict[str, Node]:
    """By their names. There are none unless it calls one of the `RECURRENCES` in a known way."""
    if node.target is not opaque_ops.kernel:
        return {}
    operands, call = arguments(node)[0], opaque_ops.read_call(arguments(node)[1])
    if not call.module.startswith("fla.ops.") or call.function not in RECURRENCES or call.arguments.get("head_first"):
        return {}
    names = [*inspect.signature(getattr(importlib.import_module(call.module), call.function)).parameters]
    found = {names[place] if isinstance(place, int) else place: one for place, one in zip(call.places, operands)}
    return found if found.keys() <= _HEADS.keys() and call.results <= 2 else {}


def by_heads(node: Node, given: Mapping[int, Tokens], whole: Callable[[Node], Any]) -> list[Tokens | None] | None:
    """As a `Recording` follows a cut."""
    if operands := recurrence_operands(node):
        dims = [(one, _HEADS[name]) for name, one in operands.items()]
        shapes = [one.shape for one in whole(node)]
        results = [None, *(2, 1)[: opaque_ops.read_call(arguments(node)[1]).results], *[None] * len(shapes)]
    elif is_attention(node):
        named, results = named_arguments(node), [1]
        heads_of = [named.pop(name) for name in ("query", "key", "value")]
        others = [one for one in named.values() if isinstance(one, Node) and isinstance(whole(one), Tensor)]
        dims, shapes = [*((one, 1) for one in heads_of), *((one, None) for one in others)], [whole(node).shape]
        mask = named.get("attn_mask")
        is_alike = named.get("sinks") is None and (mask is None or [*whole(mask).shape[-3:-2]] in ([], [1]))
        if not is_alike or not all(are_equal(whole(one).shape[1], shapes[0][1]) for one in heads_of):
            return None
        if named.get("dropout_p", 0) != 0:
            return None
    else:
        return None
    inputs, heads = tensor_inputs(node), next(iter(given.values()))
    if set(dims) != set(dict(dims).items()) or {*inputs} != dict(dims).keys() or heads.outer != 1:
        return None
    ends = [*((whole(one).shape, dict(dims)[one]) for one in inputs), *zip(shapes, results)]
    found = [None if dim is None else heads.over(dim, shape[dim]) for shape, dim in ends]
    fits = all(cut or dim is None for cut, (_, dim) in zip(found, ends))
    return found if fits and all(found[place] == cut for place, cut in given.items()) else None
