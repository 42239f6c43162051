"""Fits a step into `peak_memory`: chooses what each piece saves, and shares the memory with the arena."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.names import size
from yafsdp_compile.passes import loss_ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import example, users_line, viewed
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.memory import Holdings, MemoryPlan, Treatment
from yafsdp_compile.schedule.planning.activations import Choice, Variant, choices
from yafsdp_compile.simulation import sizes
from yafsdp_compile.simulation.kernels import Footprint
from yafsdp_compile.simulation.step import Traffic

# A loss outside the graph holds logits, log-probabilities and a gradient, in float32.
_LOSS_BYTES = 12
# TRL's tile, in tokens and words. On a GPU it is all that the loss holds, and a CPU makes float32 temporaries of it.
_TILE, _TILE_BYTES, _TILE_BYTES_ON_CPU = (4096, 32768), 4, 28
_CURVE_POINTS = 12


class TooLittleMemory(ShardingError):
    def __init__(self, message: str, least: int) -> None:
        super().__init__(message)
        self.least = least

    def __reduce__(self) -> Any:
        return type(self), (str(self), self.least)


class Option(NamedTuple):
    """One way to compile a piece: the `share` of its activations that it saves, and the `mode` of its loss, if any."""

    share: float
    mode: str | None
    graphs: Graphs
    offloaded: bool = False


class Survey(NamedTuple):
    """Pieces that are alike have the very same list of `options`."""

    name: str
    first_weight: str
    options: list[Option]


class _Candidate(NamedTuple):
    seconds: float
    parts: dict[str, int]
    room: int
    choice: Choice

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


def plan_peak(
    module: GraphModule,
    pieces: Sequence[Survey],
    weights: Sequence[Layout],
    holdings: Holdings,
    target: int,
    largest: Mapping[Any, int],
    is_spare: bool = False,
) -> MemoryPlan:
    """A size that varies is planned for at its `largest`, or else at a round number above it. A guard says so.

    If the memory `is_spare`, the arena stays as usual, nothing is offloaded, and at worst the plan is the leanest.
    """
    fitter = (_Spender if is_spare else _Fitter)(module, pieces, weights, holdings, target)
    symbols = _torch.graphs.free_sizes(module)
    hints = list(map(sizes.at_hint, symbols))
    rounded = [tuple(_rounded_up(hint, digits) for hint in hints) for digits in (0, 3, 64)]
    told = [largest.get(_torch.graphs.expression(symbol), 0) for symbol in symbols]
    first = tuple(size if size >= hint else other for size, hint, other in zip(told, hints, rounded[0]))
    attempts = list(dict.fromkeys([first, *rounded][::-1]))[::-1]
    for ceilings in attempts:
        try:
            with sizes.at_most(symbols, ceilings):
                plan = fitter.plan()
            break
        except TooLittleMemory:
            if ceilings == attempts[-1]:
                raise
    # Each comparison adds a guard.
    if symbols and all(symbol <= ceiling for symbol, ceiling in zip(symbols, ceilings)):
        _torch.dynamo.allow_another_recompile()
    return plan


def _rounded_up(number: int, digits: int) -> int:
    """To so many binary digits after the first."""
    unit = 1 << max((number - 1).bit_length() - digits, 0)
    return -(-number // unit) * unit


class _Fitter:
    def __init__(
        self, module: GraphModule, pieces: Sequence[Survey], weights: Sequence[Layout], holdings: Holdings, target: int
    ) -> None:
        self.module, self.pieces, self.weights, self.holdings, self.target = module, pieces, weights, holdings, target
        first = pieces[0].options[0].graphs
        self.hardware, self.cap = first.hardware, first.memory_budget
        self.trains = any(option.graphs.backward for piece in pieces for option in piece.options)
        # With graph breaks, or when it is compiled by blocks, the rest of the model is taken to be like this graph.
        counts = Counter(layout.shape for layout in self.holdings.layouts)
        largest = max(counts, key=math.prod)
        self.table = largest if counts[largest] <= 2 and len(largest) == 2 else None
        own, whole = (
            sum(one.numel for one in each if one.shape != self.table) for each in (weights, self.holdings.layouts)
        )
        is_much = any(len(layout.shape) > 1 and layout.shape != self.table for layout in weights)
        self.repeats = max(1.0, whole / own) if is_much else 1.0

    def plan(self) -> MemoryPlan:
        lists = {id(piece.options): piece.options for piece in self.pieces}
        counts = Counter(id(piece.options) for piece in self.pieces)
        kinds = {key: list(zip(*self._variants(options, counts[key]))) for key, options in lists.items()}
        self.options, self.variants = zip(*(kinds[id(piece.options)] for piece in self.pieces))
        self.fixed, loss = self._fixed(), self._loss_outside()
        # TRL's loss leaves nothing behind, where the user's own may keep its logits through backward.
        between, self.loss_bytes = (loss, 0) if self.holdings.tiled_loss else (0, loss)
        self.front = choices(self.variants, self.repeats, between)
        best, rows = self._choose(self._traffic(self.front[0]).arena_bytes(None))
        spare = self.target - best.peak
        room = best.room if self.trains else min(best.room + spare, self.cap or best.room + spare)
        treatments = tuple(map(self._treatment, range(len(self.pieces)), best.choice.picks))
        may_defer = not self.trains or spare >= self.holdings.full_gradients
        front = tuple((one.peak, one.seconds) for one in self.front)
        return MemoryPlan(self.target, best.parts, best.seconds, treatments, room, may_defer, _curve(rows, best), front)

    def _choose(self, usual: int) -> tuple[_Candidate, list[list[_Candidate]]]:
        """The best, and all that were tried. Without a plan the arena would have its `usual` size."""
        everything = usual + round(self.repeats * sum(one.nbytes + one.nbytes // one.ranks for one in self.weights))
        rooms = {min(room, self.cap or room) for room in (1, usual, (usual + everything) // 2, everything)}
        rows = [self._candidates(room) for room in sorted(rooms)]
        if (best := self._best(rows)) is None:
            raise self._refusal(min((one for row in rows for one in row), key=lambda one: one.peak))
        # What is left over keeps more weights, but those also let more reduces run, so it may take two tries.
        for share in (0.97, 0.6):
            room = min(best.room + int(share * (self.target - best.peak)), everything, self.cap or everything)
            if room > best.room:
                rows.append(self._candidates(room))
                if (best := self._best(rows) or best).room == room:
                    break
        return best, rows

    def _variants(self, options: Sequence[Option], count: int) -> Iterator[tuple[Option, Variant]]:
        for option in options:
            footprint = Footprint.of(option.graphs)
            yield option, footprint.variant()
            if self.hardware.device != "cpu" and count > 2 and 0 < count * footprint.held <= self.holdings.host:
                yield option._replace(offloaded=True), footprint.offloaded(self.hardware)

    def _traffic(self, choice: Choice) -> Traffic:
        regions = [options[pick].graphs for options, pick in zip(self.options, choice.picks)] * round(self.repeats)
        return Traffic(regions, self.holdings.shard_dtype)

    def _candidates(self, room: int) -> list[_Candidate]:
        """A step with more compute hides more of its traffic, so the fastest and the leanest are both simulated."""
        first, last = self.front[0], self.front[-1]
        fast, lean = self._traffic(first).within(room), self._traffic(last).within(room)
        found = []
        for choice in self.front:
            share = (choice.seconds - first.seconds) / (last.seconds - first.seconds or 1)
            exposed = fast.exposed_seconds + share * (lean.exposed_seconds - fast.exposed_seconds)
            activations, scratch = choice.peak + self.loss_bytes, self.holdings.optimizer_scratch
            parts = {**self.fixed, "the arena and its transfers": max(fast.nbytes, lean.nbytes) + self._others_arena()}
            parts |= {"activations": activations} if activations >= scratch else {"the optimizer's step": scratch}
            found.append(_Candidate(choice.seconds * round(self.repeats) + exposed, parts, room, choice))
        return found

    def _best(self, rows: Sequence[Sequence[_Candidate]]) -> _Candidate | None:
        """Between equals, more room for weights wins, since it helps a second microbatch."""
        fitting = [one for row in rows for one in row if one.peak <= self.target]
        return min(fitting, key=lambda one: (round(one.seconds, 9), -one.room), default=None)

    def _fixed(self) -> dict[str, int]:
        graph = self.module.graph
        given = [
            node for node in graph.find_nodes(op="placeholder") if not isinstance(example(node), torch.nn.Parameter)
        ]
        # The last step's outputs often live through this step's forward.
        ends = _tensors([*given, *graph.output_node().all_input_nodes])
        rest = self.holdings.others + sum(map(sizes.tensor_bytes, ends))
        return {"shards, gradients and optimizer state": self.holdings.resident, "inputs and other tensors": rest}

    def _loss_outside(self) -> int:
        outputs = [one for one in _tensors(self.module.graph.output_node().all_input_nodes) if one.requires_grad]
        has_loss = any(node.target is loss_ops.head_loss for node in self.module.graph.nodes)
        if has_loss or not outputs or any(one.ndim == 0 for one in outputs):
            return 0
        numel = max(sizes.tensor_bytes(one) // one.itemsize for one in outputs)
        # A graph that ends before the head is followed by one logit for each row of the largest matrix.
        widths = {sizes.at_hint(one.shape[-1]) for one in outputs}
        if self.table is not None and self.table[1] in widths and self.table[0] not in widths and self._is_partial():
            tokens = numel // self.table[1]
            return self._tiled_loss(tokens) if self.holdings.tiled_loss else (_LOSS_BYTES + 4) * tokens * self.table[0]
        return _LOSS_BYTES * numel

    def _tiled_loss(self, tokens: int) -> int:
        """It takes a copy of the head, and adds up the gradients of that and of its input in float32."""
        head = next(one for one in reversed(self.holdings.layouts) if one.shape == self.table)
        (words, width), device = head.shape, self.hardware.device
        copy = head.read_as(_torch.autograd.autocast_dtype(device))
        tile = min(tokens, _TILE[0]) * min(words, _TILE[1])
        tile *= _TILE_BYTES_ON_CPU if device == "cpu" else _TILE_BYTES
        return tile + head.numel * (copy.dtype.itemsize + 4 + head.dtype.itemsize % 4) + _LOSS_BYTES * tokens * width

    def _is_partial(self) -> bool:
        return len(self.weights) < len(self.holdings.layouts)

    def _others_arena(self) -> int:
        """A larger weight than this graph's must pass through the arena too, with its gradient."""
        own, largest = (max(one.numel for one in each) for each in (self.weights, self.holdings.layouts))
        layout = next(one for one in self.holdings.layouts if one.numel == largest)
        return layout.nbytes + 2 * layout.gradient_nbytes if largest > own else 0

    def _treatment(self, position: int, pick: int) -> Treatment:
        piece, option, variant = self.pieces[position], self.options[position][pick], self.variants[position][pick]
        names = sizes.repeated_operators(option.graphs)
        saved = Footprint.of(option.graphs).held if option.offloaded else variant.held
        facts = option.offloaded, saved, self.variants[position][0].held, names, option.graphs.tiled
        return Treatment(piece.name, piece.first_weight, option.share, option.mode, *facts)

    def _refusal(self, least: _Candidate) -> TooLittleMemory:
        shares = ", ".join(f"{size(nbytes)} for {name}" for name, nbytes in least.parts.items() if nbytes)
        return TooLittleMemory(
            f"peak_memory is {size(self.target)}, but this step needs at least {least.peak} bytes "
            f"({math.ceil(least.peak / 2**20)}MiB): {shares}. Raise it, use more ranks or a smaller batch, or move "
            f"the shards to the host with shard(model, offload=True).{self._largest_result(least)}",
            least.peak,
        )

    def _largest_result(self, least: _Candidate) -> str:
        """Nothing, if it is a small part of the peak."""
        chosen = {id(options[pick]): options[pick].graphs for options, pick in zip(self.options, least.choice.picks)}
        nodes = (node for graphs in chosen.values() for node in graphs.forward.graph.nodes if node.stack_trace)
        made = (node for node in nodes if _torch.tensors.is_operator(node.target) and viewed(node) is None)
        node = max(made, key=sizes.nbytes, default=None)
        if node is None or sizes.nbytes(node) < least.peak / 20:
            return ""
        shape = [*sizes.shape_of(max(sizes.tensors_of(node), key=sizes.tensor_bytes))]
        name = node.meta.get("original_aten", node.target).overloadpacket.__name__
        return f" The largest result is that of {name} at {users_line(node)}: {shape}, {size(sizes.nbytes(node))}."


class _Spender(_Fitter):
    """For a graph that is known to be all of its model."""

    def __init__(
        self, module: GraphModule, pieces: Sequence[Survey], weights: Sequence[Layout], holdings: Holdings, target: int
    ) -> None:
        super().__init__(module, pieces, weights, replace(holdings, host=0), target)
        self.repeats = 1.0

    def _choose(self, usual: int) -> tuple[_Candidate, list[list[_Candidate]]]:
        rows = [self._candidates(self.cap or usual)]
        return self._best(rows) or min(rows[0], key=lambda one: one.peak), rows


def _curve(rows: Sequence[Sequence[_Candidate]], best: _Candidate) -> tuple[tuple[int, float], ...]:
    front: list[_Candidate] = []
    for one in sorted(itertools.chain(*rows), key=lambda one: (one.peak, one.seconds)):
        if not front or one.seconds < front[-1].seconds:
            front.append(one)
    step = max(1, len(front) // _CURVE_POINTS)
    return tuple(sorted({(one.peak, one.seconds) for one in (*front[::step], front[-1], best)}))


def _tensors(nodes: Sequence[Any]) -> list[Tensor]:
    return [value for value in map(example, nodes) if isinstance(value, Tensor)]
