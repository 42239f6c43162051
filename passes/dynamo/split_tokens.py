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
from torch.fx import Node, map_arg

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import tensors_in
from yafsdp_compile.passes import attention_ops, context_ops, loss_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.find_tokens import (
    is_attention,
    is_blank,
    lead_up_to,
    name_of,
    operands_of,
    record_nodes,
    refusal,
    tensor_inputs,
)
from yafsdp_compile.passes.dynamo.random_draws import agree_on_draws, separate_channel_draw
from yafsdp_compile.passes.dynamo.unreduced_losses import unreduce_loss
from yafsdp_compile.passes.dynamo.whole_gradients import share_before_custom_backwards, share_inputs
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.markers import any_rows, rows_like
from yafsdp_compile.passes.nodes import arguments, called, constant, example, named_arguments
from yafsdp_compile.passes.tokens import Tokens, are_equal

# A tensor with so few numbers for each token is cheap to gather, and any operator may then take it.
_NARROW = 4
_RESHAPES, _EXPANDS = ("view", "reshape", "view_as", "reshape_as", "unflatten"), ("expand", "expand_as", "broadcast_to")
_SIZES = (int, torch.SymInt, torch.Size)

# For each tensor of a node's value. `None` stands for one that every rank holds whole.
Labels = list[Tokens | None]


def split_tokens(graph: DynamoGraph) -> None:
    if graph.context is None or graph.context.ranks == 1:
        return
    editor = Editor(graph.module)
    if attentions := [node for node in editor.nodes if is_attention(node)]:
        for size in (example(one).shape[-2] for node in attentions for one in operands_of(node)):
            # A part of one token would fix the length in mid-pass, and the labels before that would keep its symbol.
            if _torch.dry_runs.size_hint(size) <= graph.context.ranks:
                constant(size)
        share_inputs(editor, graph.context, graph.parameters)
        editor.replace_each(lambda *at: unreduce_loss(*at) or separate_channel_draw(*at))
    else:
        _report_no_attention(graph, editor)
    if attentions or any(node.target is any_rows for node in editor.nodes):
        _Splitter(graph, Editor(graph.module), attentions).run()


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


class _Splitter:
    """`labels` are those of the nodes that have been rewritten, and `wholes` the values from before."""

    def __init__(self, graph: DynamoGraph, editor: Editor, attentions: Sequence[Node]) -> None:
        assert graph.context is not None
        self.graph, self.context, self.editor, self.attentions = graph, graph.context, editor, attentions
        self.ranks, self.group = graph.context.ranks, (graph.context.ranks, graph.context.group)
        self.wholes = {node: example(node) for node in editor.nodes}
        self.labels: dict[Node, Labels] = {}
        # The nodes inside a layer of experts, which computes on whatever rows it is given.
        self.local: set[Node] = set()
        self.spent: set[Node] = set()
        self._parts: dict[tuple[Node, Tokens], Node] = {}
        self._without_grad: set[Node] = set()
        self._tokens = max((_hint(example(one)[:, 0, :, 0]) for one in attentions if example(one).ndim == 4), default=1)

    def run(self) -> None:
        editor, self.records = self.editor, record_nodes(self.editor)
        wanted = lead_up_to(self.attentions, editor, self.records)
        for node in editor.in_their_modes():
            self._without_grad.update([] if torch.is_grad_enabled() else [node])
            if node in self.spent:
                continue
            if node.op == "output" and node.graph is editor.module.graph:
                self._return(node)
            elif node.op == "placeholder" or _torch.graphs.is_checkpoint(node) or editor.source(node) is not node:
                self._pass_on(node)
            elif node.op != "output":
                self._rewrite(node, wanted.get(node))
        editor.finish(self.spent)
        if self.attentions:
            editor = Editor(editor.module)
            divided = {*self.labels, *(node for node in editor.nodes if node.target is context_ops.first_ranks)}
            share_before_custom_backwards(editor, self.context, self.records, divided)

    def _tokens_of(self, node: Node) -> Tokens | None:
        return self.labels.get(self.editor.source(node), [None])[0]

    def _whole(self, node: Node) -> Any:
        return self.wholes.get(self.editor.source(node), example(node))

    def _pass_on(self, node: Node) -> None:
        """A checkpoint, or one of its inputs or results."""
        if _torch.graphs.is_checkpoint(node):
            if any(
                isinstance(one, Node) and one.meta.get("example_value") is not self.wholes.get(one)
                for one in self.editor.results(node)
            ):
                node.meta["example_value"] = tuple(map(example, self.editor.results(node)))
        elif (source := self.editor.source(node)) is not node and example(source) is not self.wholes.get(source):
            node.meta["example_value"] = example(source)

    def _rewrite(self, node: Node, wanted: dict[int, Tokens] | None) -> None:
        sources = list(map(self.editor.source, node.all_input_nodes))
        if node.target in (any_rows, rows_like) or self.local.intersection(sources):
            self._in_experts(node)
        elif node in self.attentions:
            self._attention(node)
        elif wanted and is_blank(node):
            whole = self.wholes[node]
            sizes = [*map(self.editor.size, wanted[0].own_shape(whole.shape, self.ranks))]
            make = torch.empty if "empty" in called(node) else torch.zeros
            self._replace(node, self.editor.add(node, make, sizes, dtype=whole.dtype, device=whole.device), [wanted[0]])
        elif not wanted and not self.labels.keys() & sources:
            self._agree_on_draws(node)
        elif isinstance(self.wholes[node], _SIZES):
            self._keep_size(node)
        elif node.target is operator.getitem and isinstance(example(node.args[0]), (tuple, list)):
            self.editor.evaluate(node)
            self._label(node, [self.labels[sources[0]][arguments(node)[1]]] if type(node.args[1]) is int else [])
        elif not any(rule(node) for rule in (self._index, self._head, self._reduction)):
            self._one_by_one(node, wanted or {})

    def _label(self, node: Node, labels: Labels) -> None:
        """Makes sure that the node has come out in the shapes that its labels promise."""
        wholes, parts = tensors_in(self.wholes[node]), tensors_in(example(node))
        shapes = [one.own_shape(whole.shape, self.ranks) if one else whole.shape for one, whole in zip(labels, wholes)]
        is_right = len(labels) == len(wholes) == len(parts) and all(
            len(shape) == part.ndim and all(map(_torch.graphs.is_or_becomes, part.shape, shape))
            for shape, part in zip(shapes, parts)
        )
        if not is_right:
            raise refusal(node, "it is given the number of tokens")
        if any(labels):
            self.labels[node] = labels

    def _replace(self, old: Node, new: Node, labels: Labels) -> None:
        old.replace_all_uses_with(new)
        self.wholes[new] = self.wholes[old]
        self.spent.add(old)
        self._label(new, labels)

    def _one_by_one(self, node: Node, wanted: dict[int, Tokens]) -> None:
        inputs, proof = tensor_inputs(node), self.records[node]
        given = {place: tokens for place, arg in enumerate(inputs) if (tokens := self._tokens_of(arg))}
        is_known = proof is not None and len(inputs) == len(proof.inputs)
        seeds = given | {len(inputs) + place: one for place, one in wanted.items()}
        found = (proof.follow(seeds) or proof.follow(given)) if proof and is_known else None
        written = proof.written if proof and is_known else frozenset()
        if found is None or any(found[place] and place not in given for place in written):
            return self._on_all_tokens(node, [inputs[place] for place in given], [inputs[place] for place in written])
        for place, arg in enumerate(inputs):
            if (tokens := found[place]) and place not in given:
                node.replace_input_with(arg, self._part(arg, tokens, node))
        labels = found[len(inputs) :]
        if (name := called(node)) in (*_RESHAPES, *_EXPANDS):
            whole = self.wholes[node].shape
            sizes = [*map(self.editor.size, labels[0].own_shape(whole, self.ranks) if labels[0] else whole)]
            is_cast = self.wholes[node].dtype != example(node.args[0]).dtype
            if not is_cast:
                # A part may have other strides than the whole, but a write must still reach its base.
                reshape = "view" if _torch.tensors.was_written(self.wholes[node]) and "view" in name else "reshape"
                new = self.editor.add(node, reshape if name in _RESHAPES else "expand", node.args[0], sizes)
                return self._replace(node, new, labels)
        try:
            self.editor.evaluate(node)
        except (RuntimeError, IndexError) as error:
            raise refusal(node, "it is given the number of tokens") from error
        self._label(node, labels)
        self.graph.draws_apart |= bool(proof and proof.draws)
        return None

    def _on_all_tokens(self, node: Node, parts: Sequence[Node], written: Sequence[Node]) -> None:
        is_unknown = self.records[node] is None
        if is_unknown or not all(self._is_narrow(self._whole(one)) for one in parts):
            raise refusal(
                node, "the backend cannot look inside it" if is_unknown else "it is not known to treat them one by one"
            )
        # A view of the gathered copy would not see a write to the part, nor the part one to the view.
        changed = {
            _torch.tensors.storage_id(one) for one in tensors_in(self.wholes[node]) if _torch.tensors.was_written(one)
        }
        if set(written).intersection(parts) or any(
            _torch.tensors.storage_id(self._whole(one)) in changed for one in parts
        ):
            raise refusal(node, "some of them are changed in place", "Compute a new tensor.")
        for part in parts:
            node.replace_input_with(part, self._gathered(part, node))
        self._agree_on_draws(node)

    def _is_narrow(self, value: Tensor) -> bool:
        return not (value.is_floating_point() or value.is_complex()) or _hint(value) <= _NARROW * self._tokens

    def _agree_on_draws(self, node: Node) -> None:
        if self.attentions:
            agree_on_draws(self.editor, self.context, self.wholes[self.attentions[0]].device, node, self.records[node])

    def _keep_size(self, node: Node) -> None:
        """The model goes on seeing the size of all tokens."""
        if name_of(node) not in ("size", "sym_size", "numel", "sym_numel", "getattr", "getitem", "len", "dim"):
            raise refusal(node, "it reads a value or a stride")

        def size(one: Any) -> Any:
            found = self.editor.size(one)
            return self.editor.within(node.graph, found) if isinstance(found, Node) else found

        for user in list(node.users) if isinstance(value := self.wholes[node], torch.Size) else ():
            if user.target is operator.getitem:
                self._keep_size(user)
                user.args = ()
        new = tuple(map(size, value)) if isinstance(value, torch.Size) else size(value)
        for user in list(node.users):
            user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda arg: new if arg is node else arg)
        self.spent.add(node)

    def _span(self, tokens: Tokens) -> tuple[Any, ...]:
        return tokens.dim, [*map(self.editor.size, tokens.span)], *self.group

    def _part(self, node: Node, tokens: Tokens, user: Node) -> Node:
        """This rank's part of a tensor that all hold. If it can, it is made once, outside the blocks that read it."""
        editor, outer = self.editor, self.editor.outermost(node)
        trains = example(node).requires_grad
        if _torch.graphs.maybe_written(outer) or (
            trains and (outer in self._without_grad or not torch.is_grad_enabled())
        ):
            return editor.add(user, context_ops.own_tokens, node, *self._span(tokens))
        if (outer, tokens) not in self._parts:
            self._parts[outer, tokens] = editor.add_after(outer, context_ops.own_tokens, outer, *self._span(tokens))
        return editor.within(user.graph, self._parts[outer, tokens])

    def _gathered(self, node: Node, user: Node) -> Node:
        tokens = self._tokens_of(node)
        return self.editor.add(user, context_ops.all_tokens, node, *self._span(tokens)) if tokens else node

    def _as_part(self, node: Node, tokens: Tokens, user: Node) -> Node:
        if (own := self._tokens_of(node)) is not None and own != tokens:
            raise refusal(user, "its operands hold different tokens, or hold them in another dimension")
        return node if own else self._part(node, tokens, user)

    def _attention(self, node: Node) -> None:
        operands, given = operands_of(node), named_arguments(node)
        lengths = [Tokens.whole(2, self._whole(one).shape[2]) for one in operands]
        parts = [self._as_part(one, tokens, node) for one, tokens in zip(operands, lengths)]
        masks: list[Any] = [given.get(name) for name in ("ranges", "keep", "attn_mask")]
        if any(one and self._tokens_of(one) and example(one).is_floating_point() for one in masks):
            raise refusal(node, "its bias is computed from the tokens")
        query, key, value = map(self._whole, operands)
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
        if is_slice and are_equal(size, self._whole(source).shape[tokens.dim]):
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
            self._whole(arguments(node)[0]).shape,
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

    def _in_experts(self, node: Node) -> None:
        editor = self.editor
        if node.target is any_rows:
            operands = list(arguments(node))
            if tokens := next(filter(None, map(self._tokens_of, operands)), None):
                if tokens.dim:
                    raise refusal(node, "a layer of experts is given them in another dimension than the first")
                operands = [self._as_part(one, tokens, node) for one in operands]
            for user in list(node.users):
                self.local.add(copy := editor.add(user, torch.ops.aten.alias.default, operands[arguments(user)[1]]))
                user.replace_all_uses_with(copy)
                self.spent.add(user)
            self.spent.add(node)
            self.local.add(node)
        elif node.target is rows_like:
            rows, like = arguments(node)
            if editor.source(rows) in self.local:
                self._replace(node, editor.add(node, torch.ops.aten.alias.default, rows), [self._tokens_of(like)])
        elif getattr(node.target, "namespace", None) == "higher_order" and torch.is_grad_enabled():
            raise refusal(node, "the backend cannot look inside it")
        else:
            editor.evaluate(node)
            self.local.add(node)
            self.graph.draws_apart = True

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


def _hint(value: Tensor) -> int:
    return _torch.dry_runs.size_hint(value.numel())
