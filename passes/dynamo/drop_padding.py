"""Computes a padded batch as one row of its real tokens.

    x = embedding(ids)                          x = embedding(unpad(ids))
    y = attend(f(x), g(x), h(x), keep)    ->    y = attend(f(x), g(x), h(x), ranges of the rows)
    return y                                    return repad(y)

It needs a caller's `RealTokens`, attention that hides the padding, and nothing else that mixes tokens. Otherwise the
graph stays as it is. What is the same for all rows, such as rotary angles, is picked for each token by its position.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import attention_ops, loss_ops, padding_ops
from yafsdp_compile.passes.dynamo.drop_unlabelled import origin
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.find_tokens import is_attention, lead_up_to, name_of, operands_of
from yafsdp_compile.passes.dynamo.rows_apart import why_rows_matter
from yafsdp_compile.passes.dynamo.token_rewriter import TokenRewriter
from yafsdp_compile.passes.dynamo.token_rules import Recording
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.markers import any_rows
from yafsdp_compile.passes.nodes import arguments, called, calls_of, example, named_arguments, nodes_of, users_line
from yafsdp_compile.passes.tokens import Grid, are_equal


class _Unproved(Exception):
    pass


def drop_padding(graph: DynamoGraph) -> None:
    """Computes a padded batch as one row of its real tokens, where that is proved to give the same."""
    if graph.context is not None:
        return
    marks = calls_of(graph.module.graph, padding_ops.real_tokens)
    if len(marks) == 1 and not are_equal(example(marks[0].args[0]).shape[0], 1):
        editor = Editor(graph.module)
        try:
            with editor.all_or_nothing():
                (packer := _Packer(editor, [*filter(is_attention, editor.nodes)], marks[0])).run(graph)
            graph.notes.append("The rows are computed end to end, without their padding.")
            return editor.finish([*packer.spent, *marks])
        except _Unproved as reason:
            graph.notes.append(f"The padding is computed, because {reason}.")
    # Layers of experts that were traced for any rows must learn which they have.
    if marks or any(node.target is any_rows for node in nodes_of(graph.module)):
        (packer := _Packer(Editor(graph.module), [], None)).rewrite({})
        packer.editor.finish([*packer.spent, *marks])
    return None


class _Packer(TokenRewriter[Grid]):
    def __init__(self, editor: Editor, attentions: Sequence[Node], mark: Any) -> None:
        super().__init__(editor, attentions)
        self.mark, self._boundaries = mark, functools.cache(self._add_boundaries)

    def run(self, graph: DynamoGraph) -> None:
        self.mask, self.places, self.starts = arguments(self.mark)[:3]
        (self.rows, self.length), (self.count,) = example(self.mask).shape, example(self.places).shape
        if graph.ends_in_break or not self.attentions:
            raise _Unproved("the graph breaks" if graph.ends_in_break else "the graph has no attention")
        for node in self.attentions:
            if node.target is not attention_ops.attend:
                raise self._refusal(node, "its mask is not known to hide the padding")
        seeds = {node: [(one, Grid.of_operand(example(one))) for one in operands_of(node)] for node in self.attentions}
        self.rewrite(lead_up_to(seeds, self.editor, self.records, _of_both))
        if reason := why_rows_matter(self, self.mask):
            graph.notes.append(f"Each rank keeps the rows that it loads, because {reason}.")
        else:
            graph.rows_apart = graph.module.graph.find_nodes(op="placeholder").index(self.places)

    def _own_shape(self, label: Grid, shape: Sequence[Any]) -> list[Any]:
        return label.packed_shape(shape, self.count)

    def _follow(self, proof: Recording, given: Mapping[int, Grid]) -> list[Grid | None] | None:
        found = Grid.follow(proof, given)
        if found is None or any(one and one.rows is None for one in found[len(proof.inputs) :]):
            return None
        return found

    def _where(self, node: Node, label: Grid) -> tuple[Any, ...]:
        if (dims := label.dims) is None:
            raise self._refusal(node, "it has the rows in one dimension with something else")
        return self.places, *dims, *map(self.editor.size, (self.rows, self.length))

    def _taking(self, node: Node, label: Grid) -> tuple[Any, ...]:
        return padding_ops.unpad, node, *self._where(node, label)

    def _is_in_rows(self, label: Grid) -> bool:
        return label.dims == (0, 0)

    def _attention(self, node: Node) -> None:
        given, operands = named_arguments(node), operands_of(node)
        sizes = [pair for one in operands for pair in zip(self.whole(one).shape[::2], (self.rows, self.length))]
        if origin(self.editor, given["keep"]) is not self.mask or not all(are_equal(*pair) for pair in sizes):
            raise self._refusal(node, "its mask is not known to hide the padding")
        grid = Grid.of_operand(self.whole(operands[0]))
        operands = [self._as_part(one, grid, node) for one in operands]
        query, _, value = map(example, operands)
        is_plain = given["sinks"] is None and not given["cap"] and (given["scale"] is None or given["scale"] > 0)
        is_flash = given["edges"] is not None or (
            is_plain and attention_ops.has_flash_kernel(query, value, given["dtype"])
        )
        ranges, *more = self._boundaries(*self._reach(node, given), is_flash, query.device)
        rest = (given[name] for name in ("kernel", "sinks", "cap", "is_flat"))
        new = self.editor.add(node, node.target, *operands, ranges, None, given["scale"], given["dtype"], *more, *rest)
        self._replace(node, self.editor.keep_order(new, self.wholes[node]), [grid])

    def _reach(self, node: Node, given: Mapping[str, Any]) -> tuple[int | None, ...]:
        """How many keys before and after it a query sees, if nothing else but the padding limits that."""
        ranges = self.editor.outermost(given["ranges"])
        if ranges.target is attention_ops.key_ranges:
            *_, before, after, documents = arguments(ranges)
            if documents is None and all(one is None or one >= 0 for one in (before, after)):
                return before, after
        elif ranges.target is attention_ops.sequence_ranges:
            found = named_arguments(arguments(self.editor.outermost(arguments(ranges)[0]))[0])
            if found["positions"] is None and not found["given"]:
                return tuple(None if one < 0 else one for one in given["window"] or arguments(ranges)[-1])
        raise self._refusal(node, "its rows hold documents, or its mask is of an unknown kind")

    def _add_boundaries(self, before: int | None, after: int | None, is_flash: bool, device: Any) -> list[Any]:
        """The ranges, and then a cache, edges, their extent and a window. All layers share them."""
        add = functools.partial(self.editor.add, self.mark)
        count, length = map(self.editor.size, (self.count, self.length))
        rows = add("unsqueeze", add(operator.floordiv, self.places, length), 0)
        ranges = add(attention_ops.key_ranges, self.places, count, count, before, after, rows)
        if not is_flash:
            return [
                ranges,
                add(attention_ops.new_cache, ranges, None) if device.type == "cuda" else None,
                None,
                None,
                [],
            ]
        both = add(attention_ops.find_sequences, device, 1, count, None, None, [self.starts] * 2, length)
        window = [-1 if one is None else one for one in (before, after)]
        return [ranges, None, *(add(operator.getitem, both, place) for place in (0, 1)), window]

    def _by_own_rule(self, node: Node) -> bool:
        """What `drop_unlabelled` picks is real, or has no target."""
        if called(node) != "index_select" or [user.target for user in node.users] != [loss_ops.head_loss]:
            return False
        rows, _, places = arguments(node)
        grid, source = self._tokens_of(rows), places.args[0] if places.args else None
        if grid is None or grid.dims != (0, 0) or getattr(source, "target", None) is not padding_ops.labelled_targets:
            return False
        found = self.editor.add(node, torch.searchsorted, self.places, places)
        node.update_arg(2, self.editor.add(node, "clamp", found, max=self.editor.size(self.count - 1)))
        return True

    def _on_all_tokens(self, node: Node, parts: Sequence[Node], written: Sequence[Node]) -> None:
        raise self._refusal(node, "it is not known to treat tokens one by one")

    def _keep_whole(self, node: Node) -> None:
        pass

    def _return(self, output: Node) -> None:
        results = list(arguments(output)[0])
        for place, node in enumerate(results):
            if isinstance(node, Node) and self.editor.source(node) in self.local and self.labels:
                raise self._refusal(node, "its result leaves a layer of experts and the graph")
            if isinstance(node, Node) and (grid := self._tokens_of(node)):
                if _torch.graphs.maybe_written(node) or not isinstance(example(node), Tensor):
                    raise self._refusal(node, "its result is changed in place and leaves the graph")
                with torch.enable_grad():
                    results[place] = self.editor.add(output, padding_ops.repad, node, *self._where(node, grid))
        output.args = (tuple(results),)

    def _refusal(self, node: Node, reason: str, *remedy: str) -> Exception:
        return _Unproved(f"of {name_of(node)} at {users_line(node)}: {reason}")


def _of_both(proof: Recording, given: Mapping[int, Grid]) -> list[Grid | None] | None:
    """What is the same for all rows is computed once, as before."""
    found = Grid.follow(proof, given)
    return found and [one if one and one.rows else None for one in found]
