"""Keeps the partitioner from exchanging tokens again in backward."""

from __future__ import annotations

from torch.utils.checkpoint import CheckpointPolicy

from yafsdp_compile.passes import expert_ops
from yafsdp_compile.passes.graphs import JointGraph
from yafsdp_compile.passes.nodes import calls_of


def save_exchanges(joint: JointGraph) -> None:
    """Even in a checkpointed block. Otherwise each rank would decide by its own batch, and wait for the others.

    sizes, theirs = route(counts)    MUST_SAVE
    rows = exchange(rows, sizes)     MUST_SAVE
    """
    for target in expert_ops.EXCHANGES:
        for node in calls_of(joint.module.graph, target):
            if node.meta.get("partitioner_tag") != "is_backward":
                for one in (node, *(node.users if target is expert_ops.route else ())):
                    one.meta["recompute"] = CheckpointPolicy.MUST_SAVE
