"""Finds out from attention which dimension of each earlier tensor holds the tokens. It changes no graph."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import tensors_in
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.passes import attention_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.token_rules import Recording
from yafsdp_compile.passes.markers import any_rows, full_weight, rows_like
from yafsdp_compile.passes.nodes import arguments, attention_arguments, called, example, named_arguments, users_line

T = TypeVar("T")
_LEAVE_OUT = "Leave context_ranks out, or move that step out of the compiled code, which then gets all tokens."


def tensor_inputs(node: Node) -> list[Node]:
    return [arg for arg in node.all_input_nodes if isinstance(example(arg), Tensor)]


def record_nodes(editor: Editor) -> dict[Node, Recording | None]:
    """What each node does, if that can be seen. Equal nodes of repeated blocks run once."""
    known: dict[object, Recording | None] = {}
    return {node: record_node(node, editor.mode, known) for node in editor.in_their_modes()}


def record_node(node: Node, mode: Any, known: dict[object, Recording | None]) -> Recording | None:
    is_opaque = getattr(node.target, "namespace", "aten") != "aten" or node.target in (full_weight, any_rows, rows_like)
    if not node.op.startswith("call") or is_opaque or is_attention(node):
        return None
    inputs, values = tensor_inputs(node), map_arg((node.args, node.kwargs), example)
    if len(tensors_in(values)) != sum(arg in inputs for arg in _torch.tensors.tree_leaves((node.args, node.kwargs))):
        return None
    if not tensors_in(example(node)) and (example(node) is not None or not inputs):
        return None

    def run(*fresh: Tensor) -> Any:
        given = dict(zip(inputs, fresh))
        args, kwargs = map_arg((node.args, node.kwargs), lambda arg: given.get(arg, example(arg)))
        return _torch.graphs.callee(node, args)(*args, **kwargs)

    def describe(arg: Node) -> Any:
        value = example(arg)
        return (inputs.index(arg), value.shape, value.stride(), value.dtype) if arg in inputs else value

    casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")]
    if (key := (node.target, repr((map_arg((node.args, node.kwargs), describe), casts)))) not in known:
        watched = _torch.operators.watch(run, list(map(example, inputs)), mode)
        known[key] = watched and Recording(*watched)
    return known[key]


def lead_up_to(
    seeds: Mapping[Node, Sequence[tuple[Node, T]]],
    editor: Editor,
    records: Mapping[Node, Recording | None],
    follow: Callable[[Recording, Mapping[int, T]], list[T | None] | None],
    pieces: Callable[[Node, T], Sequence[tuple[Node, T]]] = lambda *_: (),
) -> dict[Node, dict[int, T]]:
    """The tokens in the results of the nodes that the operands of the `seeds` are computed from, token by token.

    If a node joins sequences, `pieces` gives each with its own tokens.
    """
    later, wanted = set(seeds), dict[Node, dict[int, T]]()
    for node in editor.nodes:
        if later.intersection(map(editor.source, node.all_input_nodes)):
            later.add(node)

    def want(node: Node, tokens: T) -> None:
        value, node, place = example(node), editor.source(node), 0
        if is_blank(node):
            wanted.setdefault(node, {}).setdefault(place, tokens)
            return
        # A copy of a tensor that is changed in place would miss the change, and integers are cheap.
        if node in later or _torch.graphs.maybe_written(node) or not (value.is_floating_point() or value.is_complex()):
            return
        if any(map(_torch.graphs.is_hook, node.users)):
            return
        if node.target is operator.getitem and isinstance(example(node.args[0]), (tuple, list)):
            node, place = arguments(node)
        wanted.setdefault(node, {}).setdefault(place, tokens)

    for node in reversed(editor.nodes):
        if node in seeds:
            for operand, label in seeds[node]:
                want(operand, label)
        elif node in wanted and not is_blank(node):
            inputs, proof = tensor_inputs(node), records[node]
            found = proof and follow(proof, {len(inputs) + place: one for place, one in wanted[node].items()})
            if not found or not any(found[: len(inputs)]):
                for piece, label in pieces(node, next(iter(wanted.pop(node).values()))):
                    want(piece, label)
            for arg, tokens in zip(inputs, found or ()):
                if tokens is not None:
                    want(arg, tokens)
    return wanted


def operands_of(node: Node) -> list[Node]:
    operands = [named_arguments(node)[name] for name in ("query", "key", "value")]
    if any(example(one).ndim != 4 for one in operands):
        raise refusal(node, "its operands do not have four dimensions", "Pass [batch, heads, tokens, width].")
    return operands


def is_blank(node: Node) -> bool:
    """A new tensor that the model then fills. It can be made at the size of a part."""
    return called(node) in ("empty", "new_empty", "new_zeros", "zeros") and not node.kwargs.get("requires_grad")


def is_attention(node: Node) -> bool:
    is_any = node.target is attention_ops.attend or bool(attention_arguments(node))
    return is_any and not _torch.graphs.is_surely(example(node).shape[-2] == 1)


def name_of(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def refusal(node: Node, reason: str, remedy: str = _LEAVE_OUT) -> ShardingError:
    return ShardingError(
        f"context_ranks cannot divide the tokens at {name_of(node)} ({users_line(node)}): {reason}. {remedy}"
    )
