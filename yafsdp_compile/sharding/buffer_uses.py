"""Finds out from Dynamo's graph which buffers it writes to, and which it only adds to, as to a count of tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.agreement.buffers import Use, key_of, uses
from yafsdp_compile.sharding import registry

_ADDS_IN_PLACE = frozenset(["add_", "iadd", "index_add_", "isub", "scatter_add_", "sub_"])
_ADDS = frozenset(["add", "index_add", "scatter_add", "sub"])
_ALIASES = frozenset(["_get_data_attr", "detach", "getitem", "view"])
_TAKES = frozenset(["copy_", "set_", "setitem"])
_READS_FORM = frozenset(["dim", "new_ones", "new_zeros", "numel", "ones_like", "size", "zeros_like"])


def note_buffer_uses(module: GraphModule, inputs: Sequence[Any]) -> None:
    owners = ((each, _torch.tensors.own_buffers(each)) for each in registry.marked_modules())
    keys = {id(buffer): key_of(owner, name) for owner, buffers in owners for name, buffer in buffers.items()}
    for node, value in zip(module.graph.find_nodes(op="placeholder"), inputs):
        if isinstance(value, Tensor) and (key := keys.get(id(value))) is not None and node.users:
            use = Use.ADDS if _is_only_added_to(node, {node}) else Use.READS
            use |= Use.WRITES if use is Use.READS and _may_be_written(node) else use
            uses[key] = uses.get(key, use) | use


def _is_only_added_to(node: Node, own: set[Node]) -> bool:
    """`own` are the nodes that stand for the buffer, a view of it or a sum with it. Nothing else may read them."""

    def is_harmless(user: Node) -> bool:
        name, is_first = _name(user), user.args[:1] == (node,)
        if user.op == "output" or name in _READS_FORM:
            return True
        if name in _TAKES:
            return all(_leads_back(one, own) for one in (user.args[0], user.args[-1]))
        if (inner := _as_operand(user, node)) is not None:
            return _is_only_added_to(inner, {inner})
        goes_on = (is_first and name in _ADDS_IN_PLACE | _ALIASES) or _is_new_sum(user, node)
        return goes_on and _is_only_added_to(user, own | {user})

    return all(map(is_harmless, node.users))


def _leads_back(node: Any, own: set[Node]) -> bool:
    if not isinstance(node, Node):
        return False
    return node in own or (_name(node) in _ADDS | _ADDS_IN_PLACE | _ALIASES and _leads_back(node.args[0], own))


def _is_new_sum(user: Node, node: Node) -> bool:
    """As in `self.count = self.count + tokens`."""
    before, after = (one.meta.get("example_value") for one in (node, user))
    is_like = isinstance(before, Tensor) and isinstance(after, Tensor) and before.ndim == after.ndim
    return _name(user) in _ADDS and user.args[0] is node and is_like and not after.requires_grad  # type: ignore[union-attr]


def _as_operand(user: Node, node: Node) -> Node | None:
    """What stands for `node` inside a checkpointed region."""
    if _name(user) != "tag_activation_checkpoint":
        return None
    region = getattr(user.graph.owning_module, user.all_input_nodes[0].target)  # type: ignore[arg-type]
    inner = region.graph.find_nodes(op="placeholder")[user.args[1:].index(node)]
    return None if inner in region.graph.output_node().all_input_nodes else inner


def _may_be_written(node: Node) -> bool:
    through_data = any(_name(user) in ("_get_data_attr", "set_") for user in node.users)
    return through_data or _torch.tensors.was_written(node.meta["example_value"])


def _name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target))
