"""Compiles a graph of Dynamo's in pieces where its blocks can be shared, and otherwise whole."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.backend.blocks import find_blocks
from yafsdp_compile.backend.options import Options
from yafsdp_compile.backend.pieces import Compile, Unshareable, compile_pieces, cut
from yafsdp_compile.schedule.layout import Layout


def compile_sharing(
    module: GraphModule,
    inputs: Sequence[Any],
    describe: Callable[[Any], Layout | None],
    options: Options,
    compile_one: Compile,
) -> tuple[Callable[..., Any], str]:
    """Also returns a sentence on why repeated blocks were not shared, if they were not."""
    _torch.dynamo.detach_dynamo_graph(module)
    placeholders = module.graph.find_nodes(op="placeholder")
    weights = {node: weight for node, value in zip(placeholders, inputs) if (weight := describe(value))}
    note = ""
    try:
        if options.share_blocks and _torch.dynamo.sizes_start_dynamic():
            # Each block's own epsilon would be a symbol of its own, and no two blocks alike.
            blocks = find_blocks(module, weights)
            block_of = {node: id(block) for block in blocks if len(blocks) > 2 for node in block.nodes}
            _torch.graphs.fix_floats(module, lambda node: _in_one({block_of.get(user) for user in node.users}))
        if options.share_blocks and (steps := cut(module, weights)):
            return compile_pieces(module, inputs, steps, compile_one), note
    except Unshareable as reason:
        note = f"Compiled whole, because {reason}."
    return compile_one(module, list(inputs), ()), note


def _in_one(blocks: set[int | None]) -> bool:
    return len(blocks) == 1 and None not in blocks
