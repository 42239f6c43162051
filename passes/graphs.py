"""What a pass receives, in each of the three stages."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from yafsdp_compile.passes.loss_ops import LossRecipe
from yafsdp_compile.passes.pieces import Piece
from yafsdp_compile.passes.tokens import Tokens
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.schedule.planning.types import Plan


@dataclass(frozen=True)
class Logits:
    """The graph's output at `place` stands for logits. `sources` are the positions of the head among its inputs."""

    place: int
    sources: tuple[int, ...]
    recipe: LossRecipe
    dtype: torch.dtype
    trains: bool


@dataclass(frozen=True)
class Context:
    """So many `ranks` are given the same batch. The runtime knows them by the number `group`."""

    ranks: int
    group: int = 0
    is_most_of_model: bool = True


@dataclass(eq=False)
class Unit:
    """What is compiled by itself: Dynamo's whole graph, or one piece for all that are like it.

    It is traced within `modes()`, and called with inputs like those `given`. `layouts` go by their positions.
    `capture_weights` sets the rest. The graph then takes `inputs`: a token, an anchor, and the given ones that are
    `kept`. Weight i comes from the given one at `sources[i]`. `escapes` maps each output that views a weight to that.
    `peak_memory` may want its MLPs `tiled`.
    """

    module: GraphModule
    given: list[Any]
    layouts: dict[int, Layout]
    device: torch.device
    name: str = ""
    is_piece: bool = False
    modes: Callable[[], Any] = contextlib.nullcontext
    inputs: list[Any] | None = None
    sources: tuple[int, ...] = ()
    trained: tuple[int, ...] = ()
    kept: tuple[int, ...] = ()
    escapes: dict[int, int] = field(default_factory=dict)
    tiled: bool = False

    @property
    def weights(self) -> tuple[Layout, ...]:
        return tuple(self.layouts[position] for position in self.sources)

    def without_inputs(self) -> Unit:
        """For whatever outlives compilation, which would otherwise keep a batch and the parameters alive."""
        return replace(self, given=[], inputs=[])

    def copy(self) -> Unit:
        return replace(self, module=copy_module(self.module))


@dataclass(eq=False)
class DynamoGraph:
    """The first stage. If the graph is cut, it runs as `steps`, and `units` has one for the first piece of each kind.

    The graph returns hidden states in the places of `logits`. If it `is_split` among the ranks of its `context`, it
    returns only this rank's tokens in the places of `parts`. If it `draws_apart`, each of them needs random
    numbers of its own. `rows_apart` is the position of the input that lists the real tokens, once it is proved that a
    row's results do not depend on its batch. `largest` is what the caller expects of its symbols at most.
    `notes` tell the user what was done, or why not.
    """

    whole: Unit
    chunks_loss: bool = False
    shares_blocks: bool = True
    ends_in_break: bool = False
    context: Context | None = None
    largest: dict[Any, int] = field(default_factory=dict)
    is_split: bool = False
    draws_apart: bool = False
    rows_apart: int | None = None
    parts: dict[int, Tokens] = field(default_factory=dict)
    steps: list[Piece | Node] = field(default_factory=list)
    units: dict[Piece, Unit] = field(default_factory=dict)
    logits: list[Logits] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def module(self) -> GraphModule:
        return self.whole.module

    @property
    def parameters(self) -> dict[Node, Layout]:
        """The inputs that are sharded parameters, until `capture_weights` takes them out."""
        inputs = self.module.graph.find_nodes(op="placeholder")
        return {inputs[position]: layout for position, layout in self.whole.layouts.items()}

    @property
    def modules(self) -> dict[str, GraphModule]:
        pieces = enumerate(self.units.items())
        found = {f"piece {n}, {len(piece.like)} x {unit.name or 'rest'}": unit.module for n, (piece, unit) in pieces}
        return found or {"dynamo": self.module}

    def copy(self) -> DynamoGraph:
        units = {piece: unit.copy() for piece, unit in self.units.items()}
        lists: Any = {"logits": [*self.logits], "notes": [*self.notes], "parts": {**self.parts}}
        return replace(self, whole=self.whole.copy(), units=units, **lists)


@dataclass(eq=False)
class JointGraph:
    """The second stage: one unit's ATen operators. The first `forward_outputs` results are forward's.

    The partitioner will save this `share` of the usual activations, or all if it is `None`. If it `fits_peak`, that
    share is one of the choices of `peak_memory`.
    """

    module: GraphModule
    forward_outputs: int
    weights: tuple[Layout, ...]
    is_block: bool = False
    share: float | None = None
    fits_peak: bool = False

    @property
    def modules(self) -> dict[str, GraphModule]:
        return {"joint": self.module}

    def copy(self) -> JointGraph:
        return replace(self, module=copy_module(self.module))


@dataclass
class Graphs:
    """The third stage: one unit's forward and backward, and the facts that every rank shares about them.

    `backward` is `None` for inference. Operators name a weight by its index in `weights`. The `schedule`
    pass sets `plan`. A `part` reads at most half of its model's weights, as a block does. For a `lean` one,
    `memory_budget` is only a cap. An `offloaded` one keeps its activations on the host until backward.
    A `tiled` one runs its MLPs on some of the tokens at a time.
    """

    forward: GraphModule
    backward: GraphModule | None
    weights: tuple[Layout, ...]
    device: torch.device
    topology: MeshPlan
    hardware: Hardware
    memory_budget: int | None = None
    plan: Plan | None = None
    part: bool = False
    lean: bool = False
    offloaded: bool = False
    tiled: bool = False

    @property
    def modules(self) -> dict[str, GraphModule]:
        """The graphs that exist, under the names "forward" and "backward"."""
        both = {"forward": self.forward, "backward": self.backward}
        return {name: module for name, module in both.items() if module is not None}

    def copy(self) -> Graphs:
        return replace(self, forward=copy_module(self.forward), backward=self.backward and copy_module(self.backward))


def copy_module(module: GraphModule) -> GraphModule:
    """A copy that shares the graph's constants, which are real tensors and cannot be copied in fake mode."""
    attributes = (value for part in module.modules() for value in vars(part).values())
    owned = (*attributes, *module.buffers(), *module.parameters())
    with warnings.catch_warnings():
        # Copying a joint graph sets off a warning about torch's own classes.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        return copy.deepcopy(module, {id(value): value for value in owned if isinstance(value, torch.Tensor)})


AnyGraph = DynamoGraph | JointGraph | Graphs
# A pass edits its argument in place.
Pass = Callable[[Any], None]
