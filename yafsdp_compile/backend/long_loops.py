"""Says which of a model's loops are left uncompiled, so that a start takes no longer for longer inputs."""

from __future__ import annotations

from torch.fx import Node

from yafsdp_compile.passes.markers import parameter_behind

_MOST_NODES, _MOST_TURNS = 256, 8
# A loop that reads the same weights in each turn may be one over shared layers, or over chunks of a loss.
_MOST_TURNS_WITH_WEIGHTS = 64


def is_too_long(turns: int, nodes: list[Node]) -> bool:
    if turns <= _MOST_TURNS or len(nodes) <= _MOST_NODES:
        return False
    return turns > _MOST_TURNS_WITH_WEIGHTS or not any(map(_may_read_weight, nodes))


def _may_read_weight(node: Node) -> bool:
    has_subgraph = getattr(node.target, "namespace", None) == "higher_order"
    return has_subgraph or any(parameter_behind(one) is not None for one in node.all_input_nodes)
