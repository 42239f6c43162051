"""Lets a graph that was traced with a contiguous weight read one that has other strides."""

from __future__ import annotations

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node, map_arg

from yafsdp_compile import _torch
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.nodes import fake_mode

# Any other custom operator may hand a pointer to a kernel that assumes the usual order.
_TAKE_ANY_STRIDES = ("aten::", "prims::", "yafsdp::", "transformers::grouped_mm_fallback")
_READ_STRIDES = ("as_strided", "sym_stride", "copy_", "set_", "resize", "inductor_force_stride_order")


def restride(old: Node, new: Node) -> bool:
    """Replaces `old` with `new`, unless something downstream depends on the strides of `old`."""
    values: dict[Node, Any] = {old: new.meta["val"]}
    readers, pending, node = [], set(old.users), old
    while pending:
        if (node := node.next) not in pending:
            continue
        pending.remove(node)
        if not _takes_any_strides(node):
            return False
        readers.append(node)
        if node.target in (*ops.ARENA_OPS, ops.reduce_grad):
            continue
        args, kwargs = map_arg((node.args, node.kwargs), lambda arg: values.get(arg, arg.meta.get("val")))
        try:
            with fake_mode(node.graph):
                value = node.target(*args, **kwargs)  # type: ignore[operator]
        except (RuntimeError, ValueError):
            # Such as a view that merges the dimension that is cut with another.
            return False
        if _strides(value) != _strides(node.meta.get("val")):
            values[node] = value
            pending.update(node.users)
    for node in readers:
        node.meta["val"] = values.get(node, node.meta.get("val"))
        # From these Inductor would restore the strides of the trace, with a copy.
        for note in ("eager_input_vals", "tensor_meta"):
            node.meta.pop(note, None)
    old.replace_all_uses_with(new)
    return True


def _takes_any_strides(node: Node) -> bool:
    if not _torch.tensors.is_operator(node.target):
        return node.target is operator.getitem
    name = node.target.name()  # type: ignore[union-attr]
    return name.startswith(_TAKE_ANY_STRIDES) and not name.partition("::")[2].startswith(_READ_STRIDES)


def _strides(value: Any) -> list[str]:
    """As text, since comparing symbols would add guards."""
    return [str(leaf.stride()) for leaf in _torch.tensors.tree_leaves(value) if isinstance(leaf, Tensor)]
