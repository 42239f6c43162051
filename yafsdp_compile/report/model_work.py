"""Counts the tokens and the model's FLOPs of a step, from the graphs that ran. What is computed again counts once."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.backend.compiled_unit import CompiledUnit
from yafsdp_compile.parameters.records import Record
from yafsdp_compile.passes import attention_ops, loss_ops
from yafsdp_compile.passes.nodes import example
from yafsdp_compile.simulation import sizes

aten = torch.ops.aten
_CHUNKED = loss_ops.summed_loss, loss_ops.row_losses, loss_ops.row_gradients
# Of the five products in attention's backward, one makes the scores again.
_NEW_IN_ATTENTION = 4 / 5

# The values of a graph's symbolic sizes.
Values = tuple[tuple[Any, int], ...]


class Work(NamedTuple):
    """One rank's. `values` are the sizes of the latest calls.

    `flops` take each row for one causal document. Of those, `by_boundaries` are in attention that may have seen another
    number of keys: `seen` times as many. That is on its way from the device, as is the `load`: how many times its
    even share of the rows the rank had in its fullest layer of divided experts, or 0.
    """

    tokens: int
    flops: float
    microbatches: int
    values: dict[Any, int]
    by_boundaries: float
    seen: Tensor
    load: Tensor

    @property
    def true_flops(self) -> float:
        return self.flops + self.by_boundaries * (float(self.seen) - 1)


class Tally:
    def __init__(self) -> None:
        self.calls = Counter[tuple[CompiledUnit, Record, Values]](), Counter[tuple[CompiledUnit, Record, Values]]()
        self._symbols = functools.cache(_symbols)
        self._count = functools.lru_cache(4096)(_count)
        # For each of attention's boundaries: it, its pairs of a query and a key, and their FLOPs. Layers share them.
        self._pairs: dict[tuple[object, ...], list[Any]] = {}
        self._assumed, self.loads = 0.0, list[Tensor]()

    def note(self, unit: CompiledUnit, records: tuple[Record, ...], args: Sequence[Any]) -> None:
        values = tuple(
            (symbol, args[at] if dim is None else args[at].shape[dim]) for symbol, at, dim in self._symbols(unit)
        )
        self.calls[_torch.autograd.backward_id() is not None][unit, records[0], values] += 1

    def note_attention(self, call: attention_ops.AttentionOperands) -> None:
        ranges, keep, edges, window = call.ranges, call.keep, call.edges, call.window
        (rows, queries, heads, width), keys = call.query.shape, call.key.shape[1]
        given = ranges if edges is None else edges
        if (which := (given.data_ptr(), rows, queries, *window)) not in self._pairs:
            ranges = ranges if edges is None else attention_ops.sequence_ranges(edges, rows, queries, None, window)
            self._pairs[which] = [given, _seen_pairs(ranges, keep, rows, keys), 0]
        self._pairs[which][2] += (each := heads * (width + call.value.shape[-1]))
        self._assumed += each * rows * queries * keys / 2

    def take(self) -> Work:
        """The tokens are those that pass through the block with the most FLOPs."""
        # A checkpoint around a graph runs it with gradients in backward, and unless it is reentrant also in forward.
        calls, flops = self.calls[0] | self.calls[1], Counter[Record]()
        self.calls = Counter(), Counter()
        tokens, times, by_boundaries = Counter[Record](), Counter[Record](), 0
        for (unit, block, values), count in calls.items():
            rows, each, ours = self._count(unit, values)
            by_boundaries += count * ours
            tokens[block] += count * rows
            times[block] += count
            flops[block] += count * each
        main = max(flops, key=lambda block: (tokens[block] > 0, flops[block]))
        shares = [pairs * (each / self._assumed) for _, pairs, each in self._pairs.values()]
        seen = torch.stack(shares).sum().to("cpu", non_blocking=True) if shares else torch.ones((), device="cpu")
        self._pairs, self._assumed, latest = {}, 0.0, dict(pair for *_, values in calls for pair in values)
        loads, self.loads = self.loads, []
        load = torch.stack(loads).max().to("cpu", non_blocking=True) if loads else torch.zeros((), device="cpu")
        return Work(tokens[main], flops.total(), times[main], latest, by_boundaries, seen, load)


def _seen_pairs(ranges: Tensor, keep: Tensor | None, rows: int, keys: int) -> Tensor:
    """As in a causal mask that counts half, a query's own key counts half."""
    first, last = ranges.long().expand(-1, rows, -1)
    kept = torch.ones(1, keys, device=ranges.device, dtype=torch.bool) if keep is None else keep
    before = torch.nn.functional.pad(kept.cumsum(1), (1, 0)).expand(rows, -1)
    counts = before.gather(1, (last + 1).clamp(0, keys)) - before.gather(1, first.clamp(0, keys))
    return (counts.double() - 0.5).clamp(min=0).sum()


def _symbols(unit: CompiledUnit) -> list[tuple[Any, int, int | None]]:
    """Each symbol, the argument that shows its value, and the dimension there if that is a tensor."""
    found = {}
    nodes = unit.unit.module.graph.find_nodes(op="placeholder")
    for position, value in zip(unit.unit.kept, map(example, nodes[len(nodes) - len(unit.unit.kept) :])):
        for dim, size in enumerate(value.shape) if isinstance(value, Tensor) else [(None, value)]:
            if isinstance(size, torch.SymInt) and size.node.expr.is_Symbol:
                found[size.node.expr] = size.node.expr, position, dim
    return list(found.values())


def _count(unit: CompiledUnit, values: Values) -> tuple[int, int, int]:
    """The rows that most of its linear layers take, the FLOPs of forward and backward, and those of our attention."""
    graphs = unit.graphs()[0]
    forward = list(graphs.forward.graph.nodes)
    backward = graphs.backward.graph.nodes if graphs.backward else ()
    with sizes.at_values(dict(values)):
        products = (node for node in forward if node.target in (aten.mm.default, aten.addmm.default))
        rows = Counter(sizes.at_hint(node.meta["val"].shape[0]) for node in products)
        new = (node for node in backward if node.meta.get("partitioner_tag") != "is_forward")
        flops = {node: _flops(node, False) for node in forward} | {node: _flops(node, True) for node in new}
    ours = sum(each for node, each in flops.items() if node.target in sizes.OUR_ATTENTION)
    return max(rows, key=lambda count: (rows[count], count), default=0), round(sum(flops.values())), round(ours)


def _flops(node: Node, in_backward: bool) -> float:
    if node.target in _CHUNKED:
        wanted: Any = () if node.target is loss_ops.row_losses else node.args[-1]
        products = 1 + sum(wanted[:2])
        return sizes.chunked_costs(node)[0] * (products - (node.target is loss_ops.row_gradients)) / products
    return sizes.flops(node) * (_NEW_IN_ATTENTION if in_backward and sizes.is_attention(node) else 1)
