"""What a pass receives."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch.fx import GraphModule

from yafsdp_compile.schedule.hardware import Hardware, Topology
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.planning.types import Plan


@dataclass
class Graphs:
    """One compiled region: its ATen graphs, and the facts that every rank shares about it.

    `backward` is `None` for inference. Operators name a weight by its index in `weights`. The `schedule`
    pass sets `plan`. A `part` reads at most half of its model's weights, as a block does. For a `lean` one,
    `memory_budget` is only a cap. An `offloaded` one keeps its activations on the host until backward.
    """

    forward: GraphModule
    backward: GraphModule | None
    weights: tuple[Layout, ...]
    device: torch.device
    topology: Topology
    hardware: Hardware
    memory_budget: int | None = None
    plan: Plan | None = None
    part: bool = False
    lean: bool = False
    offloaded: bool = False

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


# A pass edits its argument in place.
Pass = Callable[[Graphs], None]
