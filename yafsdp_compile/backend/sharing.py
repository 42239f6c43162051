"""Compiles a graph of Dynamo's in pieces where its blocks can be shared, and otherwise whole."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.backend import heads
from yafsdp_compile.backend.backwards import expect_gradients
from yafsdp_compile.backend.blocks import find_blocks
from yafsdp_compile.backend.fitting import Part, Surroundings, fit
from yafsdp_compile.backend.grouped_heads import group_heads
from yafsdp_compile.backend.lowering import Way
from yafsdp_compile.backend.masks import drop_plain_masks
from yafsdp_compile.backend.options import Options
from yafsdp_compile.backend.pieces import Piece, Unshareable, cut, join_pieces, prepared
from yafsdp_compile.passes.graphs import copy_module
from yafsdp_compile.runtime import offloading
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.memory_plan import MemoryPlan

Run = Callable[..., Any]


class Compiler(Protocol):
    """The backend, or `explain`."""

    options: Options

    def describe(self, value: Any) -> Layout | None:
        """The weight of an input that is a sharded parameter."""

    def surroundings(self, parameter: Any) -> Surroundings: ...

    def compile(self, module: GraphModule, inputs: list[Any], way: Way, label: str) -> Run:
        """`label` says which blocks will share the result, if any will."""


@dataclass
class Compiled:
    """`run` returns hidden states in the places of `logits`. `notes` say what could not be done."""

    run: Run = print
    is_cut: bool = False
    plan: MemoryPlan | None = None
    logits: list[heads.Logits] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def compile_sharing(module: GraphModule, inputs: Sequence[Any], compiler: Compiler) -> Compiled:
    _torch.dynamo.detach_dynamo_graph(module)
    drop_plain_masks(module)
    group_heads(module)
    placeholders, options, result = module.graph.find_nodes(op="placeholder"), compiler.options, Compiled()
    weights = {node: weight for node, value in zip(placeholders, inputs) if (weight := compiler.describe(value))}
    plan_for: Callable[[list[Part]], MemoryPlan | None] = lambda parts: None  # noqa: E731
    if options.peak_memory is not None and weights:
        if options.chunk_loss:
            result.logits, result.notes = heads.fuse_heads(module, weights, not _torch.dry_runs.break_reason(module))
        surroundings = compiler.surroundings(inputs[placeholders.index(next(iter(weights)))])
        facts = list(weights.values()), compiler.describe, options, surroundings
        plan_for = lambda parts: fit(module, parts, *facts)  # noqa: E731
    expect_gradients(module)
    try:
        if options.share_blocks and _torch.dynamo.sizes_start_dynamic():
            # Each block's own epsilon would be a symbol of its own, and no two blocks alike.
            blocks = find_blocks(module, weights)
            block_of = {node: id(block) for block in blocks if len(blocks) > 2 for node in block.nodes}
            _torch.graphs.fix_floats(module, lambda node: _in_one({block_of.get(user) for user in node.users}))
        if options.share_blocks and (steps := cut(module, weights)):
            pieces = [step for step in steps if isinstance(step, Piece)]
            prepares = [functools.partial(prepared, module, inputs, piece.like[0]) for piece in pieces]
            parts = [_part(p.like[0], p.name, p.nodes, weights, prepare) for p, prepare in zip(pieces, prepares)]
            result.plan = plan_for(parts)
            runs = _compile_pieces(pieces, parts, result.plan, compiler)
            result.run, result.is_cut = join_pieces(module, steps, runs).forward, True
            return result
    except Unshareable as reason:
        result.notes.append(f"Compiled whole, because {reason}.")
    copy = lambda: contextlib.nullcontext((copy_module(module), list(inputs)))  # noqa: E731
    result.plan = plan_for([_part(None, "", list(module.graph.nodes), weights, copy)])
    treatment = result.plan and result.plan.treatments[0]
    heads.set_mode(module, (treatment and treatment.head) or "whole")
    result.run = compiler.compile(module, list(inputs), Way(treatment.share if treatment else None), "")
    return result


def _part(kind: object, name: str, nodes: list[Node], weights: Mapping[Node, Layout], prepare: Any) -> Part:
    names = (weights[arg].name for node in nodes for arg in node.all_input_nodes if arg in weights)
    return Part(kind, name, next(names, ""), heads.modes_of(nodes), prepare)


def _compile_pieces(
    pieces: Sequence[Piece], parts: Sequence[Part], plan: MemoryPlan | None, compiler: Compiler
) -> dict[Piece, Run]:
    keys = [(part.kind, None, None) for part in parts]
    if plan is not None:
        keys = [(part.kind, one.share, one.head) for part, one in zip(parts, plan.treatments)]  # type: ignore[misc]
    compiled: dict[object, Run] = {}
    for key, part in zip(keys, parts):
        if key not in compiled:
            with part.prepare() as (module, examples):
                heads.set_mode(module, key[2] or "whole")
                label = f"one {part.name} for {keys.count(key)}" if part.name and keys.count(key) > 1 else ""
                compiled[key] = compiler.compile(module, examples, Way(key[1], is_piece=True), label)
    runs = {piece: compiled[key] for piece, key in zip(pieces, keys)}
    offloaded = [treatment.offloaded for treatment in plan.treatments] if plan else []
    for piece, is_offloaded, follows in zip(pieces, offloaded, [False, *offloaded]):
        if is_offloaded or follows:
            shared = [
                place for place, node in enumerate(piece.inputs) if node.op == "placeholder" or _is_shared(node, pieces)
            ]
            runs[piece] = _offloading(runs[piece], shared if is_offloaded else None)
    return runs


def _is_shared(node: Node, pieces: Sequence[Piece]) -> bool:
    return sum(node in piece.inputs for piece in pieces) > 1


def _offloading(run: Run, shared: Sequence[int] | None) -> Run:
    """Without the positions of `shared` inputs, the piece only overlaps with the copies of the one before it."""

    def piece(*args: Any) -> Any:
        with offloading.saved_on_device() if shared is None else offloading.saved_to_host(args[i] for i in shared):
            return run(*args)

    return piece


def _in_one(blocks: set[int | None]) -> bool:
    return len(blocks) == 1 and None not in blocks
