"""Gives a node that cannot take a part of the tokens what it can take: all of them for some heads, or everything."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import tensors_in
from yafsdp_compile.passes import context_ops
from yafsdp_compile.passes.dynamo.cut_heads import HeadCuts
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.find_tokens import (
    refusal,
    tensor_inputs,
)
from yafsdp_compile.passes.dynamo.random_draws import agree_on_draws
from yafsdp_compile.passes.dynamo.token_rewriter import TokenRewriter
from yafsdp_compile.passes.dynamo.token_rules import Recording
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import example
from yafsdp_compile.passes.tokens import Tokens

# A tensor with so few numbers for each token is cheap to gather, and any operator may then take it.
_NARROW = 4
# So is a slice of so few tokens.
_FEW = 4
Seeds = dict[Node, list[tuple[Node, Tokens]]]


class Recutter(TokenRewriter[Tokens]):
    """The `seeds` are the nodes that show where their operands have the tokens."""

    heads: HeadCuts

    def __init__(self, graph: DynamoGraph, editor: Editor, seeds: Seeds) -> None:
        super().__init__(editor, [*seeds])
        assert graph.context is not None
        self.graph, self.context, self.seeds = graph, graph.context, seeds
        self.ranks, self.group = graph.context.ranks, (graph.context.ranks, graph.context.group)
        shapes = [(example(one).shape, tokens.dim) for each in seeds.values() for one, tokens in each[:1]]
        self._tokens = max((_torch.dry_runs.size_hint(shape[0] * shape[dim]) for shape, dim in shapes), default=1)
        self._recuts: dict[tuple[Node, Tokens, bool], Node] = {}

    def _own_shape(self, label: Tokens, shape: Sequence[Any]) -> list[Any]:
        return label.own_shape(shape, self.ranks)

    def _follow(self, proof: Recording, given: Mapping[int, Tokens]) -> list[Tokens | None] | None:
        return proof.follow(given)

    def _taking(self, node: Node, label: Tokens) -> tuple[Any, ...]:
        return context_ops.own_tokens, node, *self._span(label)

    def _is_in_rows(self, label: Tokens) -> bool:
        return not label.dim

    def _refusal(self, node: Node, reason: str, *remedy: str) -> Exception:
        return refusal(node, reason, *remedy)

    def _prepare(self, node: Node) -> None:
        """A checkpoint comes after its body, so it gets its operands when that begins. A result may keep its cut."""
        caller = self.editor.caller(node)
        for user in filter(None, (caller, node if caller or node.op != "output" else None)):
            exits, is_edge = self.heads.exits.pop(user, {}), user is caller or user.op == "output"
            inputs = tensor_inputs(user) if exits else []
            for place, tokens in exits.items():
                if not (is_edge and _torch.tensors.was_written(self.whole(inputs[place]))):
                    self._recut(user, inputs[place], tokens)

    def _rewrite(self, node: Node, wanted: dict[int, Tokens] | None) -> None:
        return self._by_heads(node) if node in self.heads.cuts else super()._rewrite(node, wanted)

    def _by_heads(self, node: Node) -> None:
        inputs, cuts, proof = tensor_inputs(node), self.heads.cuts[node], self.records[node]
        for place, one in enumerate(inputs):
            if proof is None or (place in proof.read and self._tokens_of(one)):
                self._recut(node, one, cuts[place])
        results = cuts[len(inputs) :]
        if proof is not None:
            return self._one_by_one(node, {place: cut for place, cut in enumerate(results) if cut})
        self.editor.evaluate(node)
        self.labels[node] = results
        # What a kernel saves for backward has no reader.
        return self.spent.update(user for user in node.users if user.target is operator.getitem and not user.users)

    def _recut(self, user: Node, node: Node, new: Tokens | None) -> None:
        """Gives the user an operand with another cut, or with none."""
        if (old := self._tokens_of(node)) == new:
            return
        self._refuse_writes(user, [node])
        if old is None or new is None:
            user.replace_input_with(node, self._part(node, new, user) if new else self._gathered(node, user))
            return
        if old.dim == new.dim or new.length != new.total:
            raise refusal(user, "its operands hold different tokens, or hold them in another dimension")
        key = node, new, torch.is_grad_enabled()
        if key not in self._recuts or _torch.tensors.was_written(self.whole(node)):
            part = self.editor.add(user, context_ops.recut, node, *self._span(old), *self._span(new)[:2])
            self.wholes[part], self._recuts[key] = self.whole(node), part
            self._label(part, [new])
        user.replace_input_with(node, self._recuts[key])

    def _on_all_tokens(self, node: Node, parts: Sequence[Node], written: Sequence[Node]) -> None:
        is_unknown = self.records[node] is None
        if is_unknown or not all(self._is_narrow(self.whole(one)) or _is_short(self._tokens_of(one)) for one in parts):
            cuts = {place: self._tokens_of(one) for place, one in enumerate(tensor_inputs(node))}
            if self.heads.add(node, {place: tokens for place, tokens in cuts.items() if tokens}):
                return self._by_heads(node)
            mixes = "it is not known to treat them one by one, nor heads or channels"
            raise refusal(node, "the backend cannot look inside it" if is_unknown else mixes)
        self._refuse_writes(node, parts)
        for part in parts:
            node.replace_input_with(part, self._gathered(part, node))
        return self._keep_whole(node)

    def _refuse_writes(self, node: Node, parts: Sequence[Node]) -> None:
        """For operands in whose place the node gets copies."""
        proof, inputs = self.records[node], tensor_inputs(node)
        written = [inputs[place] for place in proof.written] if proof else []
        # A view of the gathered copy would not see a write to the part, nor the part one to the view.
        changed = {
            _torch.tensors.storage_id(one) for one in tensors_in(self.wholes[node]) if _torch.tensors.was_written(one)
        }
        if set(written).intersection(parts) or any(
            _torch.tensors.storage_id(self.whole(one)) in changed for one in parts
        ):
            raise refusal(node, "some of them are changed in place", "Compute a new tensor.")

    def _is_narrow(self, value: Tensor) -> bool:
        return not (value.is_floating_point() or value.is_complex()) or _hint(value) <= _NARROW * self._tokens

    def _keep_whole(self, node: Node) -> None:
        if self.attentions:
            device = tensors_in(self.wholes[self.attentions[0]])[-1].device
            agree_on_draws(self.editor, self.context, device, node, self.records[node])

    def _span(self, tokens: Tokens) -> tuple[Any, ...]:
        return tokens.dim, [*map(self.editor.size, tokens.span)], *self.group

    def _gathered(self, node: Node, user: Node) -> Node:
        tokens = self._tokens_of(node)
        return self.editor.add(user, context_ops.all_tokens, node, *self._span(tokens)) if tokens else node


def _is_short(tokens: Tokens | None) -> bool:
    """Whether it is a slice of a few, such as a convolution leaves in a cache."""
    return tokens is not None and tokens.length != tokens.total and (tokens.length <= _FEW) is sympy.true


def _hint(value: Tensor) -> int:
    return _torch.dry_runs.size_hint(value.numel())
