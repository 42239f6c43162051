"""Finds another way to divide code that mixes tokens: by heads, or by any dimension that it is proved to keep apart.

It changes no graph. A `Tokens` describes such a cut too, with the heads for its length. Every node is proved to commute
with its cut, so the guesses here, as of where a tensor has its tokens, decide only what travels and what is refused.
"""

from __future__ import annotations

import functools
import heapq
import operator
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import sympy
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import tensors_in
from yafsdp_compile.passes.dynamo.find_tokens import tensor_inputs
from yafsdp_compile.passes.dynamo.head_rules import by_heads
from yafsdp_compile.passes.dynamo.token_rewriter import TokenRewriter
from yafsdp_compile.passes.nodes import arguments, called
from yafsdp_compile.passes.tokens import Tokens, are_equal

Labels = list[Tokens | None]


@dataclass
class _Region:
    """`cuts` are those of each node's operands and then results. The `exits` get these operands by tokens again."""

    cuts: dict[Node, Labels] = field(default_factory=dict)
    values: dict[Node, Tokens] = field(default_factory=dict)
    exits: dict[Node, dict[int, Tokens]] = field(default_factory=dict)
    # How many values an earlier region wants with another cut.
    detours: int = 0


class HeadCuts:
    """`cuts` and `exits` are those of all regions so far, and `lengths` those of the known sequences."""

    def __init__(
        self, rewriter: TokenRewriter[Tokens], ranks: int, wanted: Collection[Node], is_narrow: Callable[[Tensor], bool]
    ) -> None:
        self.rewriter, self.ranks, self._is_narrow = rewriter, ranks, is_narrow
        self.cuts, self.exits, self.lengths = dict[Node, Labels](), dict[Node, dict[int, Tokens]](), set[Any]()
        editor = rewriter.editor
        self._positions = {node: place for place, node in enumerate(editor.nodes)}
        self._recorded = functools.cache(lambda proof, given: proof.follow(dict(given)))
        # What may be divided, and so is dear to have whole.
        self._divided = {*wanted, *rewriter.attentions}
        for node in editor.nodes:
            sources = node.all_input_nodes if node.target is operator.getitem else self._read(node).values()
            if tensors_in(rewriter.wholes[node]) and self._divided.intersection(map(editor.source, sources)):
                self._divided.add(node)

    def add(self, entry: Node, given: Mapping[int, Tokens]) -> bool:
        """Whether a region could be begun at a node whose operands are `given` by tokens."""
        if entry in self.cuts or not given:
            return False
        place, tokens = next(iter(given.items()))
        if called(entry) in ("cat", "concat"):
            joined = *map(self.rewriter.whole, tensor_inputs(entry)), self.rewriter.wholes[entry]
            self.lengths.update(_torch.graphs.expression(one.shape[tokens.dim]) for one in joined if one.ndim > 1)
        best = None
        for cut in self._candidates(self.rewriter.whole(tensor_inputs(entry)[place]), tokens):
            if (region := self._grow(entry, {place: cut})) and (best is None or region.detours < best.detours):
                best = region
            if best and not best.detours:
                break
        if best is not None:
            best = self._trimmed(best, entry)
            self.cuts.update(best.cuts)
            for node, labels in best.exits.items():
                self.exits.setdefault(node, {}).update(labels)
        return best is not None

    def _candidates(self, value: Tensor, tokens: Tokens) -> list[Tokens]:
        """The most even first. The first dimension is the batch's, which may well have one row."""
        sizes = ((dim, size) for dim, size in enumerate(value.shape) if dim and dim != tokens.dim and type(size) is int)
        found = [(-(-count // self.ranks) / count, dim, count) for dim, size in sizes for count in sympy.divisors(size)]
        cuts = (Tokens.whole(dim, count).over(dim, value.shape[dim]) for _, dim, count in sorted(found) if count > 1)
        return [*filter(None, cuts)]

    def _read(self, node: Node) -> dict[int, Node]:
        """The operands whose values count, by their places."""
        proof = self.rewriter.records.get(node)
        return {place: one for place, one in enumerate(tensor_inputs(node)) if proof is None or place in proof.read}

    def _follow(self, node: Node, given: Mapping[int, Tokens]) -> Labels | None:
        """Nothing, if a rank would need all of a large tensor that is divided."""
        rewriter = self.rewriter
        if (proof := rewriter.records.get(node)) is None:
            found = by_heads(node, given, rewriter.whole)
        else:
            found = (
                self._recorded(proof, tuple(given.items())) if len(tensor_inputs(node)) == len(proof.inputs) else None
            )
        for place, one in self._read(node).items() if found else ():
            source = rewriter.editor.source(one)
            is_divided = source in rewriter.labels or source in self._divided
            if found and not found[place] and is_divided and not self._is_narrow(rewriter.whole(one)):
                return None
        return found

    def _grow(self, entry: Node, seed: dict[int, Tokens]) -> _Region | None:
        """It goes on for as long as the cut holds."""
        region, pending, seen = _Region(), [(self._positions[entry], entry)], {entry}
        while pending:
            _, node = heapq.heappop(pending)
            inputs = tensor_inputs(node)
            given = {place: region.values[one] for place, one in self._read(node).items() if one in region.values}
            if node in self.cuts:
                others = [
                    (self.cuts[node][place], cut) for place, cut in given.items() if self.cuts[node][place] != cut
                ]
                if any(theirs is None or theirs.dim == ours.dim for theirs, ours in others):
                    return None
                region.detours += len(others)
            elif node is not entry and not given:
                continue
            elif found := self._follow(node, given or seed):
                region.cuts[node] = found
                for value, cut in self._results(node, found[len(inputs) :]):
                    region.values[value] = cut
                    for user in self._readers(value):
                        if user not in seen:
                            seen.add(user)
                            heapq.heappush(pending, (self._positions[user], user))
            elif node is entry:
                return None
            elif labels := self._by_tokens(node, given):
                region.exits[node] = labels
            elif node.op != "output" and called(node) not in ("sum", "mean"):
                return None
        return region

    def _results(self, node: Node, labels: Labels) -> Iterator[tuple[Node, Tokens]]:
        if isinstance(self.rewriter.wholes[node], Tensor):
            values = [(node, labels[0])]
        else:
            items = ((user, arguments(user)[1]) for user in node.users if user.target is operator.getitem)
            values = [(user, labels[place]) for user, place in items if type(place) is int]
        return ((value, label) for value, label in values if label)

    def _readers(self, value: Node) -> list[Node]:
        users = (user for user in value.users if user in self._positions)
        return [user for user in users if not self.rewriter.is_size(user) and value in self._read(user).values()]

    def _by_tokens(self, node: Node, given: Mapping[int, Tokens]) -> dict[int, Tokens] | None:
        """A cut along a sequence for each operand that is `given` by heads, and if possible one that the node takes."""
        found = {}
        for place, heads in given.items():
            shape = self.rewriter.whole(tensor_inputs(node)[place]).shape
            dims = [dim for dim in (*range(1, len(shape)), 0) if dim != heads.dim]
            cuts = [Tokens.whole(dim, shape[dim]) for dim in dims]
            cuts = [cut for cut in cuts if any(are_equal(cut.length, length) for length in self.lengths)]
            for length in sorted(self.lengths, key=str) if heads.dim else ():
                if (rows := Tokens.whole(0, length).over(0, shape[0])) is not None:
                    cuts.append(replace(rows, outer=rows.inner, inner=rows.outer))
            if not cuts:
                return None
            found[place] = next((cut for cut in cuts if self._follow(node, {place: cut})), cuts[0])
        return found

    def _trimmed(self, region: _Region, entry: Node, is_bold: bool = True) -> _Region:
        """Gives back to the tokens what can be computed by them, from the end. Its other operands need not travel.

        Where one dimension has both, a value cannot change its cut. If it `is_bold`, it hopes to get past such places.
        """
        new = replace(region, cuts=dict(region.cuts), exits=dict(region.exits))
        for node in reversed(region.cuts):
            if node is not entry and (labels := self._given_back(new, node)) is not None:
                if not is_bold and not _can_travel(new, node, labels):
                    continue
                del new.cuts[node]
                new.exits[node] = labels
        if is_bold and not all(_can_travel(new, *pair) for pair in new.exits.items()):
            return self._trimmed(region, entry, False)
        return new

    def _given_back(self, region: _Region, node: Node) -> dict[int, Tokens] | None:
        """The tokens of its operands, if all that read its results take those by tokens, and it can give them so."""
        inputs, proof = tensor_inputs(node), self.rewriter.records.get(node)
        results = [value for value, _ in self._results(node, region.cuts[node][len(inputs) :])]
        if proof is None or proof.written or any(map(_torch.graphs.maybe_written, results)):
            return None
        places = {one: len(inputs) + (0 if one is node else arguments(one)[1]) for one in results}
        uses = [(one, user, tensor_inputs(user).index(one)) for one in results for user in self._readers(one)]
        asked = {(places[one], region.exits.get(user, {}).get(place)) for one, user, place in uses}
        given = {place: label for place, label in asked if label}
        if not given or len(given) < len(asked) or not (found := self._follow(node, given)):
            return None
        taken = {place: found[place] for place, one in self._read(node).items() if one in region.values}
        labels = {place: cut for place, cut in taken.items() if cut}
        return labels if len(labels) == len(taken) else None


def _can_travel(region: _Region, node: Node, labels: Mapping[int, Tokens]) -> bool:
    for place, tokens in labels.items():
        value = tensor_inputs(node)[place]
        is_item = value.target is operator.getitem and not tensor_inputs(value)
        if (arguments(value)[0] if is_item else value) in region.cuts and tokens.dim == region.values[value].dim:
            return False
    return True
