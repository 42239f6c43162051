"""What a compiled graph needs at run time beside its code, and the key under which AOTAutograd stores both."""

from __future__ import annotations

import functools
import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from yafsdp_compile.encodings.base import decoded
from yafsdp_compile.passes.graphs import Graphs, Pass
from yafsdp_compile.passes.nodes import nodes_of
from yafsdp_compile.passes.partitioned.drop_unused_gradients import Reach
from yafsdp_compile.passes.pipeline import is_built_in
from yafsdp_compile.passes.programs import program_of
from yafsdp_compile.schedule.program import Program


@dataclass(frozen=True)
class Interface:
    """The code takes its token at `token`, and after its other inputs the arena in each of `dtypes`.

    A forward `trains` if it has a backward, and a backward has the `reach` of its gradients.
    """

    program: Program
    token: int | None
    dtypes: tuple[torch.dtype, ...]
    trains: bool
    reach: Reach | None
    # A bit for each weight that no gradient reaches in this backward.
    idle: int = 0

    @classmethod
    def of(cls, graphs: Graphs, reach: Reach | None) -> Interface:
        inputs = graphs.modules["backward" if reach else "forward"].graph.find_nodes(op="placeholder")
        token = next((i for i, node in enumerate(inputs) if node.meta.get("yafsdp_token")), None)
        dtypes = tuple(node.meta["val"].dtype for node in inputs if node.meta.get("yafsdp_arena"))
        return cls(
            program_of(graphs, reach is not None), token, dtypes, graphs.backward is not None and not reach, reach
        )


def cache_key(module: GraphModule, passes: list[Pass], *facts: Any) -> str | None:
    """torch adds the graph and its own settings. A user's pass may depend on anything, so with one there is no key."""
    if any(map(_is_local, nodes_of(module))):
        return None
    described = []
    for step in passes:
        function, arguments = getattr(step, "func", step), (getattr(step, "args", ()), getattr(step, "keywords", {}))
        if not is_built_in(step):
            return None
        described.append((function.__qualname__, arguments))
    return hashlib.sha256(repr((_source_digest(), described, facts)).encode()).hexdigest()


def _is_local(node: Node) -> bool:
    """Whether the node's code suits only this process, in a way that torch's key does not see.

    An encoding is named by a number of this process. Code for a `DTensor` holds the size and place of this rank's part.
    """
    return node.target is decoded or isinstance(node.meta.get("example_value"), DTensor)


@functools.cache
def _source_digest() -> str:
    root = Path(__file__).parents[1]
    # `passes` may be a link, which `rglob` does not follow.
    files = sorted({*root.rglob("*.py"), *(root / "passes").rglob("*.py")})
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
