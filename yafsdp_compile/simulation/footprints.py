"""The time and the memory that a piece's graphs take by themselves."""

from __future__ import annotations

from dataclasses import dataclass, replace

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.planning.activations import Variant
from yafsdp_compile.simulation.kernels import Kernels, find_kernels

# Inductor keeps some buffers for reuse, and libraries have workspaces, which the guess of its kernels lacks.
_ALLOWANCE = 1.25


@dataclass(frozen=True)
class Footprint:
    """`held` are the bytes that forward makes and returns, and `top` the most that either graph has in use."""

    forward_seconds: float
    backward_seconds: float
    held: int
    top: int
    tangent_bytes: int

    @classmethod
    def of(cls, graphs: Graphs) -> Footprint:
        forward = find_kernels(graphs.forward.graph, False)
        seconds = _seconds(forward, graphs.hardware)
        if graphs.backward is None:
            return cls(seconds, 0.0, 0, round(forward.input_bytes + _ALLOWANCE * _height(forward)), 0)
        backward, held = find_kernels(graphs.backward.graph, True), forward.output_bytes
        growth = max(_height(forward) - held, backward.tangent_bytes + _height(backward))
        top = held + growth + (_ALLOWANCE - 1) * max(growth, held)
        return cls(seconds, _seconds(backward, graphs.hardware), held, round(top), backward.tangent_bytes)

    def variant(self) -> Variant:
        return Variant(self.forward_seconds + self.backward_seconds, self.held, self.top)

    def offloaded(self, hardware: Hardware) -> Variant:
        """The copies hide behind a neighbour's compute, which is taken to last as long as this piece's."""
        copy = self.held / hardware.host_bandwidth
        seconds = max(self.forward_seconds, copy) + max(self.backward_seconds, copy)
        seconds += 2 * self.held / hardware.memory_bandwidth
        return replace(self.variant(), seconds=seconds, held=0, moving=self.held + self.tangent_bytes // 2)


def _seconds(kernels: Kernels, hardware: Hardware) -> float:
    computing = (one for one in kernels.kernels if one.node.target in ops.GRADIENT_WRITES or one.moved)
    return sum(kernel.seconds(hardware) for kernel in computing)


def _height(kernels: Kernels) -> int:
    level = highest = 0
    for kernel in kernels.kernels:
        highest = max(highest, level + kernel.allocated)
        level += kernel.allocated - kernel.freed
    return highest
