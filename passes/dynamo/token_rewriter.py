"""Makes a graph compute on a part of its tokens, as far as its nodes are proved to treat them one by one.

A subclass says which part that is, what becomes of attention, and how a part becomes whole again.
"""

from __future__ import annotations

import abc
import operator
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch.fx import Node, map_arg

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import tensors_in
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.find_tokens import is_blank, name_of, record_nodes, tensor_inputs
from yafsdp_compile.passes.dynamo.token_rules import Recording
from yafsdp_compile.passes.markers import any_rows, rows_like
from yafsdp_compile.passes.nodes import arguments, called, example

_RESHAPES, _EXPANDS = ("view", "reshape", "view_as", "reshape_as", "unflatten"), ("expand", "expand_as", "broadcast_to")
# The sizes that these are given say only what shape the result has.
SHAPING = (*_RESHAPES, *_EXPANDS)
_SIZES = (int, torch.SymInt, torch.Size)

# Says where a tensor has its tokens. `None` stands for a tensor that stays whole.
Label = TypeVar("Label")


class TokenRewriter(abc.ABC, Generic[Label]):
    """`labels` are those of the tensors of each node that has been rewritten, and `wholes` the values from before."""

    def __init__(self, editor: Editor, attentions: Sequence[Node]) -> None:
        self.editor, self.attentions, self.draws = editor, attentions, False
        self.wholes = {node: example(node) for node in editor.nodes}
        self.records = record_nodes(editor) if attentions else {}
        self.labels: dict[Node, list[Label | None]] = {}
        # The nodes inside a layer of experts, which computes on whatever rows it is given.
        self.local: set[Node] = set()
        self.spent: set[Node] = set()
        # For each node that takes a part, the whole.
        self.taken: dict[Node, tuple[Node, Label]] = {}
        self._parts: dict[tuple[Node, Label], Node] = {}
        self._without_grad: set[Node] = set()

    def rewrite(self, wanted: Mapping[Node, dict[int, Label]]) -> None:
        """Besides all that follows attention, it rewrites the `wanted` nodes. It erases none."""
        editor = self.editor
        for node in editor.in_their_modes():
            self._without_grad.update([] if torch.is_grad_enabled() else [node])
            if node in self.spent:
                continue
            self._prepare(node)
            if node.op == "output" and node.graph is editor.module.graph:
                self._return(node)
            elif node.op == "placeholder" or _torch.graphs.is_checkpoint(node) or editor.source(node) is not node:
                self._pass_on(node)
            elif node.op != "output":
                self._rewrite(node, wanted.get(node))

    @abc.abstractmethod
    def _own_shape(self, label: Label, shape: Sequence[Any]) -> list[Any]: ...

    @abc.abstractmethod
    def _follow(self, proof: Recording, given: Mapping[int, Label]) -> list[Label | None] | None: ...

    @abc.abstractmethod
    def _taking(self, node: Node, label: Label) -> tuple[Any, ...]:
        """The operator that gives the part, and its arguments."""

    @abc.abstractmethod
    def _is_in_rows(self, label: Label) -> bool: ...

    @abc.abstractmethod
    def _attention(self, node: Node) -> None: ...

    @abc.abstractmethod
    def _by_own_rule(self, node: Node) -> bool:
        """Whether it has rewritten a node that need not treat tokens one by one."""

    @abc.abstractmethod
    def _on_all_tokens(self, node: Node, parts: Sequence[Node], written: Sequence[Node]) -> None: ...

    @abc.abstractmethod
    def _keep_whole(self, node: Node) -> None: ...

    @abc.abstractmethod
    def _return(self, output: Node) -> None: ...

    @abc.abstractmethod
    def _refusal(self, node: Node, reason: str, *remedy: str) -> Exception: ...

    def _prepare(self, node: Node) -> None:
        """It comes before all else, for a node of any kind."""

    def _tokens_of(self, node: Node) -> Label | None:
        return self.labels.get(self.editor.source(node), [None])[0]

    def whole(self, node: Node) -> Any:
        return self.wholes.get(self.editor.source(node), example(node))

    def is_size(self, node: Node) -> bool:
        return isinstance(self.wholes[node], _SIZES)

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

    def _rewrite(self, node: Node, wanted: dict[int, Label] | None) -> None:
        sources = list(map(self.editor.source, node.all_input_nodes))
        if node.target in (any_rows, rows_like) or self.local.intersection(sources):
            self._in_experts(node)
        elif node in self.attentions:
            self._attention(node)
        elif wanted and is_blank(node):
            whole = self.wholes[node]
            sizes = [*map(self.editor.size, self._own_shape(wanted[0], whole.shape))]
            make = torch.empty if "empty" in called(node) else torch.zeros
            self._replace(node, self.editor.add(node, make, sizes, dtype=whole.dtype, device=whole.device), [wanted[0]])
        elif not wanted and not self.labels.keys() & sources:
            self._keep_whole(node)
        elif self.is_size(node):
            self._keep_size(node)
        elif node.target is operator.getitem and isinstance(example(node.args[0]), (tuple, list)):
            self.editor.evaluate(node)
            self._label(node, [self.labels[sources[0]][arguments(node)[1]]] if type(node.args[1]) is int else [])
        elif not self._by_own_rule(node):
            self._one_by_one(node, wanted or {})

    def _label(self, node: Node, labels: list[Label | None]) -> None:
        """Makes sure that the node has come out in the shapes that its labels promise."""
        wholes, parts = tensors_in(self.wholes[node]), tensors_in(example(node))
        shapes = [self._own_shape(one, whole.shape) if one else whole.shape for one, whole in zip(labels, wholes)]
        is_right = len(labels) == len(wholes) == len(parts) and all(
            len(shape) == part.ndim and all(map(_torch.graphs.is_or_becomes, part.shape, shape))
            for shape, part in zip(shapes, parts)
        )
        if not is_right:
            raise self._refusal(node, "it is given the number of tokens")
        if any(labels):
            self.labels[node] = labels

    def _replace(self, old: Node, new: Node, labels: list[Label | None]) -> None:
        old.replace_all_uses_with(new)
        self.wholes[new] = self.wholes[old]
        self.spent.add(old)
        self._label(new, labels)

    def _one_by_one(self, node: Node, wanted: dict[int, Label]) -> None:
        inputs, proof = tensor_inputs(node), self.records[node]
        given = {place: tokens for place, arg in enumerate(inputs) if (tokens := self._tokens_of(arg))}
        is_known = proof is not None and len(inputs) == len(proof.inputs)
        seeds = given | {len(inputs) + place: one for place, one in wanted.items()}
        found = (self._follow(proof, seeds) or self._follow(proof, given)) if proof and is_known else None
        written = proof.written if proof and is_known else frozenset()
        if found is None or any(found[place] and place not in given for place in written):
            return self._on_all_tokens(node, [inputs[place] for place in given], [inputs[place] for place in written])
        for place, arg in enumerate(inputs):
            if (tokens := found[place]) and place not in given:
                node.replace_input_with(arg, self._part(arg, tokens, node))
        labels = found[len(inputs) :]
        if (name := called(node)) in SHAPING:
            whole = self.wholes[node].shape
            sizes = [*map(self.editor.size, self._own_shape(labels[0], whole) if labels[0] else whole)]
            is_cast = self.wholes[node].dtype != example(node.args[0]).dtype
            if not is_cast:
                # A part may have other strides than the whole, but a write must still reach its base.
                reshape = "view" if _torch.tensors.was_written(self.wholes[node]) and "view" in name else "reshape"
                new = self.editor.add(node, reshape if name in _RESHAPES else "expand", node.args[0], sizes)
                return self._replace(node, new, labels)
        try:
            self.editor.evaluate(node)
        except (RuntimeError, IndexError) as error:
            raise self._refusal(node, "it is given the number of tokens") from error
        self._label(node, labels)
        self.draws |= bool(proof and proof.draws)
        return None

    def _keep_size(self, node: Node) -> None:
        """The model goes on seeing the size of all tokens."""
        if name_of(node) not in ("size", "sym_size", "numel", "sym_numel", "getattr", "getitem", "len", "dim"):
            raise self._refusal(node, "it reads a value or a stride")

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

    def _part(self, node: Node, tokens: Label, user: Node) -> Node:
        """The part of a tensor that is still whole. If it can, it is made once, outside the blocks that read it."""
        editor, outer = self.editor, self.editor.outermost(node)
        trains = example(node).requires_grad
        if _torch.graphs.maybe_written(outer) or (
            trains and (outer in self._without_grad or not torch.is_grad_enabled())
        ):
            self.taken[part := editor.add(user, *self._taking(node, tokens))] = node, tokens
            return part
        if (outer, tokens) not in self._parts:
            self._parts[outer, tokens] = editor.add_after(outer, *self._taking(outer, tokens))
            self.taken[self._parts[outer, tokens]] = outer, tokens
        return editor.within(user.graph, self._parts[outer, tokens])

    def _as_part(self, node: Node, tokens: Label, user: Node) -> Node:
        if (own := self._tokens_of(node)) is not None and own != tokens:
            raise self._refusal(user, "its operands hold different tokens, or hold them in another dimension")
        return node if own else self._part(node, tokens, user)

    def _in_experts(self, node: Node) -> None:
        editor = self.editor
        if node.target is any_rows:
            operands = list(arguments(node))
            if tokens := next(filter(None, map(self._tokens_of, operands)), None):
                if not self._is_in_rows(tokens):
                    raise self._refusal(node, "a layer of experts is given them in another dimension than the first")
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
            raise self._refusal(node, "the backend cannot look inside it")
        else:
            editor.evaluate(node)
            self.local.add(node)
            self.draws = True
