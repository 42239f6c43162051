"""Every pass, in the order in which they run.

One rewrite comes after these and cannot be left out, since right gradients depend on it: `drop_unused_gradients`
makes a backward for each set of outputs that gradients arrive for.
"""

from __future__ import annotations

from yafsdp_compile.passes.dynamo.capture_weights import capture_weights
from yafsdp_compile.passes.dynamo.cast_grouped_products import cast_grouped_products
from yafsdp_compile.passes.dynamo.chunk_loss import chunk_loss
from yafsdp_compile.passes.dynamo.cut_at_blocks import cut_at_blocks
from yafsdp_compile.passes.dynamo.drop_padding import drop_padding
from yafsdp_compile.passes.dynamo.drop_unlabelled import drop_unlabelled
from yafsdp_compile.passes.dynamo.expect_gradients import expect_gradients
from yafsdp_compile.passes.dynamo.factor_adapters import factor_adapters
from yafsdp_compile.passes.dynamo.fuse_attention import fuse_attention
from yafsdp_compile.passes.dynamo.group_heads import group_heads
from yafsdp_compile.passes.dynamo.lift_constants import lift_constants
from yafsdp_compile.passes.dynamo.simplify_masks import drop_plain_masks, replace_masks, share_sequences
from yafsdp_compile.passes.dynamo.split_tokens import split_tokens
from yafsdp_compile.passes.graphs import Pass
from yafsdp_compile.passes.joint.allow_recomputing import allow_recomputing, relax_checkpoints
from yafsdp_compile.passes.joint.bound_rows import bound_rows
from yafsdp_compile.passes.joint.read_parts import read_parts
from yafsdp_compile.passes.joint.save_or_recompute import recompute_expansions, recompute_weights, save_exchanges
from yafsdp_compile.passes.partitioned.apply_plan import apply_plan
from yafsdp_compile.passes.partitioned.gather_casts import gather_casts
from yafsdp_compile.passes.partitioned.localize_reads import localize_reads
from yafsdp_compile.passes.partitioned.overlap_exchanges import overlap_exchanges
from yafsdp_compile.passes.partitioned.schedule import schedule
from yafsdp_compile.passes.partitioned.tile_mlps import tile_mlps
from yafsdp_compile.passes.partitioned.write_gradients_in_place import write_gradients_in_place

STAGES: dict[str, tuple[Pass, ...]] = {
    # On a `DynamoGraph`, once for each graph that Dynamo traces.
    "dynamo": (
        factor_adapters,
        cast_grouped_products,
        fuse_attention,
        share_sequences,
        drop_plain_masks,
        replace_masks,
        group_heads,
        chunk_loss,
        drop_unlabelled,
        drop_padding,
        split_tokens,
        expect_gradients,
        lift_constants,
        cut_at_blocks,
        capture_weights,
    ),
    # On a `JointGraph`, once for each kind of piece.
    "joint": (
        read_parts,
        bound_rows,
        recompute_weights,
        relax_checkpoints,
        save_exchanges,
        recompute_expansions,
        allow_recomputing,
    ),
    # On the `Graphs` that torch's partitioner makes of that.
    "partitioned": (
        gather_casts,
        overlap_exchanges,
        localize_reads,
        schedule,
        apply_plan,
        tile_mlps,
        write_gradients_in_place,
    ),
}


# The option of the backend that replaces each stage's list.
OPTIONS = {"dynamo": "dynamo_passes", "joint": "joint_passes", "partitioned": "passes"}


def default_passes(stage: str = "partitioned") -> list[Pass]:
    """A new list of a stage's passes. The options `dynamo_passes`, `joint_passes` and `passes` take such lists."""
    if stage not in STAGES:
        raise ValueError(f"Unknown stage {stage!r}. Choose from {', '.join(STAGES)}.")
    return list(STAGES[stage])


def is_built_in(step: Pass) -> bool:
    return any(getattr(step, "func", step) in passes for passes in STAGES.values())
