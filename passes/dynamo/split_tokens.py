"""Divides the tokens among the ranks of a context group, which are all given the same batch.

    x = embedding(ids)                          x = embedding(own_tokens(ids))
    y = attention(f(x), g(x), h(x))     ->      y = attend_across(f(x), g(x), h(x))
    loss = cross_entropy(head(y), t)            loss = sum_over_ranks(losses(head(y), own_tokens(t))) / count(t)

Attention shows which dimension holds the tokens. What leads up to it is divided as far back as that can be proved
right, and all that follows it must be. The graph's inputs and results stay those of one process, so no code around it
can tell the difference.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import tensors_in
from yafsdp_compile.passes import attention_ops, context_ops, loss_ops
from yafsdp_compile.passes.dynamo.causal_convolutions import name_convolutions
from yafsdp_compile.passes.dynamo.cut_heads import HeadCuts
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.find_tokens import (
    is_attention,
    lead_up_to,
    name_of,
    operands_of,
    refusal,
)
from yafsdp_compile.passes.dynamo.head_rules import recurrence_operands
from yafsdp_compile.passes.dynamo.joined_sequences import (
    find_pieces,
    joined,
    pieces_of,
    splits_as_slices,
    without_broadcasts,
)
from yafsdp_compile.passes.dynamo.random_draws import separate_channel_draw
from yafsdp_compile.passes.dynamo.recutting import Recutter, Seeds
from yafsdp_compile.passes.dynamo.token_rules import Recording
from yafsdp_compile.passes.dynamo.unreduced_losses import unreduce_loss
from yafsdp_compile.passes.dynamo.whole_gradients import share_before_custom_backwards, share_inputs
from yafsdp_compile.passes.graphs import Context, DynamoGraph
from yafsdp_compile.passes.markers import any_rows
from yafsdp_compile.passes.nodes import arguments, called, constant, example, named_arguments
from yafsdp_compile.passes.tokens import Tokens, are_equal


def split_tokens(graph: DynamoGraph) -> None:
    if graph.context is None or graph.context.ranks == 1:
        return
    name_convolutions(Editor(graph.module))
    splits_as_slices(Editor(graph.module))
    editor = Editor(graph.module)
    if seeds := _find_seeds(editor, graph.context):
        for size in (example(one).shape[tokens.dim] for each in seeds.values() for one, tokens in each):
            # A part of one token would fix the length in mid-pass, and the labels before that would keep its symbol.
            if _torch.dry_runs.size_hint(size) <= graph.context.ranks:
                constant(size)
        share_inputs(editor, graph.context, graph.parameters)
        editor.replace_each(lambda *at: unreduce_loss(*at) or separate_channel_draw(*at))
    else:
        _report_no_attention(graph, editor)
    if seeds or any(node.target is any_rows for node in editor.nodes):
        _Splitter(graph, editor := Editor(graph.module), _find_seeds(editor, graph.context)).run()


def _find_seeds(editor: Editor, context: Context) -> Seeds:
    """The nodes that show where their operands have the tokens. In a model with no attention, recurrent layers do."""
    found = {node: [(one, 2) for one in operands_of(node)] for node in editor.nodes if is_attention(node)}
    for node in editor.nodes if not found and context.is_most_of_model else ():
        if node.target is context_ops.causal_conv:
            found[node] = [(arguments(node)[0], 2)]
        elif operands := recurrence_operands(node):
            found[node] = [(operands[name], 1) for name in "qkv"]
    return {
        node: [(one, Tokens.whole(dim, example(one).shape[dim])) for one, dim in each] for node, each in found.items()
    }


def _report_no_attention(graph: DynamoGraph, editor: Editor) -> None:
    for node in editor.nodes:
        shape = [*map(_torch.dry_runs.size_hint, getattr(example(node), "shape", ()))]
        if name_of(node) == "flex_attention" or (
            name_of(node) == "softmax" and len(shape) == 4 and shape[3] >= shape[2] > 1
        ):
            remedy = 'Call scaled_dot_product_attention. In transformers, that is attn_implementation="sdpa".'
            raise refusal(node, "it is attention of another kind than torch's", remedy)
    if graph.context and graph.context.is_most_of_model:
        graph.notes.append(note := "context_ranks finds no attention in this graph, so each rank computes all of it.")
        warnings.warn(note, stacklevel=1)


class _Splitter(Recutter):
    def run(self) -> None:
        lengths = {tokens.length for each in self.seeds.values() for _, tokens in each}
        self._pieces = find_pieces(self.editor, lengths)
        wanted = lead_up_to(self.seeds, self.editor, self.records, Recording.follow, pieces_of)
        if self._pieces & wanted.keys():
            wanted = lead_up_to(self.seeds, self.editor, self.records, without_broadcasts, pieces_of)
        self.heads = HeadCuts(self, self.ranks, wanted, self._is_narrow)
        self.heads.lengths.update(lengths)
        self.rewrite(wanted)
        self.editor.finish(self.spent)
        self.graph.draws_apart |= self.draws
        if self.attentions:
            editor = Editor(self.editor.module)
            divided = {*self.labels, *(node for node in editor.nodes if node.target is context_ops.first_ranks)}
            share_before_custom_backwards(editor, self.context, self.records, divided)

    def _by_own_rule(self, node: Node) -> bool:
        return any(rule(node) for rule in (self._index, self._head, self._reduction, self._convolution, self._join))

    def _attention(self, node: Node) -> None:
        if is_attention(node):
            self._attend_across(node)
        elif not self._convolution(node):
            self._on_all_tokens(node, [], [])

    def _convolution(self, node: Node) -> bool:
        if node.target is not context_ops.causal_conv:
            return False
        x, *rest = arguments(node)
        if any(self._tokens_of(one) for one in rest if isinstance(one, Node)):
            raise refusal(node, "its weights are computed from the tokens")
        part = self._as_part(x, tokens := _along_length(self.whole(x)), node)
        self._replace(node, self.editor.add(node, node.target, part, *rest, *self.group), [tokens])
        return True

    def _join(self, node: Node) -> bool:
        """Slices that follow each other in one sequence lie where their whole would."""
        pieces = joined(node)
        if len(labels := [*filter(None, map(self._tokens_of, pieces))]) != len(pieces) or len(pieces) < 2:
            return False
        result, first = pieces[0], labels[0]
        length = first.length
        for tokens in labels[1:]:
            if tokens != replace(first, start=sympy.expand(first.start + length), length=tokens.length):
                return False
            length = sympy.expand(length + tokens.length)
        if not first.is_alone or not are_equal(self.wholes[node].shape[first.dim], length):
            return False
        for piece, tokens in zip(pieces[1:], labels[1:]):
            result = self.editor.add(node, context_ops.join_slices, result, piece, *self._span(tokens))
        self._replace(node, self.editor.keep_order(result, self.wholes[node]), [replace(first, length=length)])
        return True

    def _attend_across(self, node: Node) -> None:
        operands, given = operands_of(node), named_arguments(node)
        lengths = [_along_length(self.whole(one)) for one in operands]
        parts = [self._as_part(one, tokens, node) for one, tokens in zip(operands, lengths)]
        masks: list[Any] = [given.get(name) for name in ("ranges", "keep", "attn_mask")]
        if any(one and self._tokens_of(one) and example(one).is_floating_point() for one in masks):
            raise refusal(node, "its bias is computed from the tokens")
        query, key, value = map(self.whole, operands)
        is_grouped = are_equal(key.shape[1], value.shape[1]) and all(
            are_equal(query.shape[0], x.shape[0]) for x in (key, value)
        )
        scale, dropout = given["scale"], given.get("dropout_p", 0.0)
        if not is_grouped or constant(dropout) is None or (scale is not None and constant(scale) is None):
            raise refusal(node, "its operands are broadcast, or its scale is computed")
        settings = float(constant(dropout)), bool(example(given.get("is_causal"))), scale and float(constant(scale))
        sizes = (self.editor.size(one.total) for one in lengths[:2])
        masks = [one and self._gathered(one, node) for one in masks]
        extras = [given[name] for name in attention_ops.EXTRA_NAMES if name in given]
        extras = [self._gathered(one, node) if isinstance(one, Node) else one for one in extras]
        rest = *settings, example(node).dtype, *sizes, *self.group, *extras
        new = self.editor.add(node, context_ops.attend_across, *parts, *masks, *rest)
        self.graph.draws_apart |= settings[0] > 0
        self._replace(node, self.editor.keep_order(new, self.wholes[node]), [lengths[0]])

    def _index(self, node: Node) -> bool:
        """A slice of the tokens stays where it is, with more places that do not count. One token goes to all ranks."""
        if node.target is not operator.getitem or not (tokens := self._tokens_of(source := arguments(node)[0])):
            return False
        index: list[Any] = list(node.args[1]) if isinstance(node.args[1], tuple) else [node.args[1]]
        if not all(part is None or part is ... or type(example(part)) in (slice, int, torch.SymInt) for part in index):
            return False
        rest = [slice(None)] * (example(source).ndim - sum(part is not None and part is not ... for part in index))
        place = next((place for place, part in enumerate(index) if part is ...), len(index))
        index[place : place + 1] = rest
        place = [place for place, part in enumerate(index) if part is not None][tokens.dim]
        part, index[place] = index[place], slice(None)
        dim = sum(one is None or isinstance(one, slice) for one in index[:place])
        is_slice = isinstance(part, slice)
        size = self.wholes[node].shape[dim] if is_slice else 1
        if is_slice and are_equal(size, self.whole(source).shape[tokens.dim]):
            new = tokens.at(dim)
        else:
            first = _torch.graphs.expression(example((part.start or 0) if is_slice else part))
            if is_slice and part.stop is None:
                first = tokens.length - _torch.graphs.expression(size)
            elif first.is_negative and not is_slice:
                first += tokens.length
            elif not first.is_nonnegative:
                return False
            if not tokens.is_alone or (is_slice and part.step not in (None, 1)) or are_equal(size, 0):
                return False
            length = _torch.graphs.expression(size)
            # A stream of its own, such as the text's, is dealt out anew. It would else cost as much as all tokens.
            if is_slice and length != 1 and length in self.heads.lengths and node not in self._pieces:
                return False
            new = replace(tokens, dim=dim, start=sympy.expand(tokens.start + first), length=length)
            if _torch.tensors.was_written(self.wholes[node]):
                raise refusal(node, "it takes some from a tensor that is changed in place", "Compute a new tensor.")
        result = self.editor.add(node, operator.getitem, source, tuple(index))
        if new.length != 1:
            edges = (new.start, tokens.start), (new.start + new.length, tokens.start + tokens.length)
            for at_end in (at_end for at_end, pair in zip((False, True), edges) if not are_equal(*pair)):
                result = self.editor.add(node, context_ops.repeat_edge, result, *self._span(new), at_end)
            self._replace(node, result, [new])
        else:
            self._replace(node, self._sum(node, result, new, [dim], is_slice), [None])
        return True

    def _sum(self, node: Node, part: Node, tokens: Tokens, dims: Sequence[int], keeps: bool, count: Any = 1) -> Node:
        add, dtype = self.editor.add, self.wholes[node].dtype
        real = add(node, context_ops.only_real, part, *self._span(tokens), 0)
        own = add(
            node, "sum", real, list(dims), keeps, dtype=loss_ops.wide(dtype) if dtype.is_floating_point else dtype
        )
        total = add(node, context_ops.sum_over_ranks, own, *self.group)
        result = add(node, "to", total if count == 1 else add(node, "div", total, self.editor.size(count)), dtype)
        return self.editor.keep_order(result, self.wholes[node])

    def _reduction(self, node: Node) -> bool:
        if called(node) not in ("sum", "mean") or not node.args or not (tokens := self._tokens_of(arguments(node)[0])):
            return False
        given, shape = (
            dict(zip(("input", "dim", "keepdim"), node.args)) | node.kwargs,
            self.whole(arguments(node)[0]).shape,
        )
        named: Any = given.get("dim", given.get("axis"))
        dims = [dim % len(shape) for dim in _torch.tensors.tree_leaves(named) if dim is not None] or range(len(shape))
        if tokens.dim not in dims or "out" in given:
            return False
        count = sympy.Mul(*(_torch.graphs.expression(shape[dim]) for dim in dims)) if called(node) == "mean" else 1
        keeps = example(node).ndim == len(shape)
        self._replace(node, self._sum(node, arguments(node)[0], tokens, dims, keeps, count), [None])
        return True

    def _head(self, node: Node) -> bool:
        if node.target is not loss_ops.head_loss:
            return False
        rows, weight, bias, target, *recipe, reduction, mode = arguments(node)
        if not (tokens := self._tokens_of(rows)) or tokens.dim:
            return False
        add, ignored = self.editor.add, loss_ops.LossRecipe(*recipe).ignored
        target = add(node, context_ops.only_real, self._as_part(target, tokens, node), *self._span(tokens), ignored)
        own = add(node, loss_ops.head_loss, rows, weight, bias, target, *recipe, reduction, mode)
        if reduction == "none":
            self._replace(node, own, [tokens])
        else:
            self._replace(node, add(node, context_ops.sum_over_ranks, own, *self.group), [None])
        return True

    def _return(self, output: Node) -> None:
        """Beside a loss, results such as logits are gathered only if someone reads them."""
        results = list(arguments(output)[0])
        has_loss = any(one.ndim == 0 and one.is_floating_point() for one in tensors_in(list(map(example, results))))
        for place, node in enumerate(results):
            if isinstance(node, Node) and self.editor.source(node) in self.local and self.labels:
                raise refusal(
                    node, "the graph breaks inside a layer of experts", 'Use experts_implementation="grouped_mm".'
                )
            if isinstance(node, Node) and (tokens := self._tokens_of(node)):
                if has_loss and not self.graph.ends_in_break:
                    self.graph.parts[place] = tokens
                else:
                    with torch.enable_grad():
                        results[place] = self._gathered(node, output)
        output.args = (tuple(results),)
        self.graph.is_split = bool(self.attentions)


def _along_length(operand: Tensor) -> Tokens:
    return Tokens.whole(2, operand.shape[2])
