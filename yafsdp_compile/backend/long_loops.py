"""Says which of a model's loops are left uncompiled, so that a start takes no longer for longer inputs."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator

from torch.fx import Node

from yafsdp_compile.passes.markers import parameter_behind

_MOST_NODES, _MOST_TURNS = 256, 8
# A loop that reads the same weights in each turn may be one over shared layers, or over chunks of a loss.
_MOST_TURNS_WITH_WEIGHTS = 64
# Tokens are divided only within a graph, so a recurrence is worth its wait there.
_MOST_TURNS_IN_CONTEXT = 1024


def is_too_long(splits_tokens: bool, turns: int, nodes: Iterator[Node]) -> bool:
    """The `nodes` are those of its turns, the last first."""
    if turns <= _MOST_TURNS or len(latest := [*itertools.islice(nodes, _MOST_NODES + 1)]) <= _MOST_NODES:
        return False
    if any(map(_may_read_weight, latest if splits_tokens else itertools.chain(latest, nodes))):
        return turns > _MOST_TURNS_WITH_WEIGHTS
    if splits_tokens and turns > _MOST_TURNS_IN_CONTEXT:
        warnings.warn(
            f"A loop of more than {_MOST_TURNS_IN_CONTEXT} turns breaks the graph, so context_ranks cannot divide the "
            f"tokens around it. If it is linear attention, install flash-linear-attention.",
            stacklevel=1,
        )
    return not splits_tokens or turns > _MOST_TURNS_IN_CONTEXT


def _may_read_weight(node: Node) -> bool:
    has_subgraph = getattr(node.target, "namespace", None) == "higher_order"
    return has_subgraph or any(parameter_behind(one) is not None for one in node.all_input_nodes)
