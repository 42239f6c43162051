"""Every rewrite of a graph. They need no process group and no tensor with data. `pipeline.py` lists them."""

from yafsdp_compile.passes import ops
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
from yafsdp_compile.passes.graphs import DynamoGraph, Graphs, JointGraph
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
from yafsdp_compile.passes.pipeline import default_passes
from yafsdp_compile.passes.running import run_passes
from yafsdp_compile.passes.verify import ScheduleError

__all__ = [
    "DynamoGraph",
    "Graphs",
    "JointGraph",
    "ScheduleError",
    "allow_recomputing",
    "apply_plan",
    "bound_rows",
    "capture_weights",
    "cast_grouped_products",
    "chunk_loss",
    "cut_at_blocks",
    "default_passes",
    "drop_padding",
    "drop_plain_masks",
    "drop_unlabelled",
    "expect_gradients",
    "factor_adapters",
    "fuse_attention",
    "gather_casts",
    "group_heads",
    "lift_constants",
    "localize_reads",
    "ops",
    "overlap_exchanges",
    "read_parts",
    "recompute_expansions",
    "recompute_weights",
    "relax_checkpoints",
    "replace_masks",
    "run_passes",
    "save_exchanges",
    "schedule",
    "share_sequences",
    "split_tokens",
    "tile_mlps",
    "write_gradients_in_place",
]
