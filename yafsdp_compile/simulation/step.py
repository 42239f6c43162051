"""Plays rewritten graphs kernel by kernel, and gives their instructions to the executor that the runtime uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.fx import GraphModule

from yafsdp_compile.passes import expert_ops, ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.programs import INSTRUCTIONS, instruction_of, program_of
from yafsdp_compile.schedule.calls import Binding, Call, Range
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.executor import Executor
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.step import plan_step
from yafsdp_compile.simulation import sizes
from yafsdp_compile.simulation.effects import Content, SimulatedEffects
from yafsdp_compile.simulation.kernels import Kernel, Kernels, find_kernels
from yafsdp_compile.simulation.timeline import Timeline


def simulate(
    regions: Sequence[Graphs],
    *,
    resident_bytes: int = 0,
    shard_dtype: torch.dtype = torch.float32,
    hardware: Hardware | None = None,
    microbatches: int = 1,
    room: int | None = None,
) -> Timeline:
    """Predicts a step that follows an optimizer update, once the first steps are over.

    regions: in forward order, after the passes. Equal blocks may repeat one object, and count as having
        their own weights. The topology is that of the first.
    resident_bytes: what the rank holds throughout: shards of weights and of optimizer state.
    shard_dtype: the dtype of the parameters, in which shards of gradients appear as they are reduced.
    hardware: what the step runs on, if that is not what it was planned for.
    microbatches: how often forward and backward run. Each reduces its gradients.
    room: the bytes that the arena may take, in place of the regions' `memory_budget`.
    """
    if not regions:
        return Timeline((), 0.0, 0.0, 0.0, resident_bytes, 0, 0, ())
    room = room or max((graphs.memory_budget or 0 for graphs in regions), default=0) or None
    effects = SimulatedEffects(Costs(hardware or regions[0].hardware, regions[0].topology), shard_dtype)
    simulation = _Simulation(regions, effects, room)
    if simulation.reusable:
        simulation.play()
        simulation.update_weights()
    for _ in range(microbatches):
        simulation.play()
    return replace(effects.timeline(resident_bytes), step=simulation.step)


class Transfers(NamedTuple):
    """`nbytes` are the arena, and the most that collectives hold beside it."""

    nbytes: int
    exposed_seconds: float


class Traffic:
    """Simulates what the collectives of a step cost, and leaves activations and the gradients' shards out."""

    def __init__(self, regions: Sequence[Graphs], shard_dtype: torch.dtype) -> None:
        self.regions, self.shard_dtype = regions, shard_dtype

    def arena_bytes(self, room: int | None) -> int:
        return self._simulation(room).executor.arena_bytes

    def within(self, room: int) -> Transfers:
        simulation = self._simulation(room)
        simulation.play()
        if simulation.reusable:
            simulation.update_weights()
            simulation.play()
        exposed, shards = simulation.effects.timeline(0).exposed_seconds, simulation.effects.live
        # A second microbatch finds all shards there, and holds each new one before it is added.
        simulation.play()
        return Transfers(simulation.effects.timeline(0).peak_bytes - shards, exposed)

    def _simulation(self, room: int | None) -> _Simulation:
        effects = SimulatedEffects(Costs(self.regions[0].hardware, self.regions[0].topology), self.shard_dtype)
        return _Simulation(self.regions, effects, room, counts_activations=False)


class _Graph(NamedTuple):
    region: int
    kernels: Kernels
    binding: Binding


class _Simulation:
    def __init__(
        self, regions: Sequence[Graphs], effects: SimulatedEffects, budget: int | None, counts_activations: bool = True
    ) -> None:
        self.effects, self.counts_activations = effects, counts_activations
        self.offloaded = {region for region, graphs in enumerate(regions) if graphs.offloaded}
        self.executor: Executor[Content] = Executor(effects, effects.topology)
        self.forwards, self.backwards = list[_Graph](), list[_Graph]()
        found: dict[GraphModule, Kernels] = {}
        for region, graphs in enumerate(regions):
            keys = tuple((region, index) for index in range(len(graphs.weights)))
            for module, order in zip(graphs.modules.values(), (self.forwards, self.backwards)):
                backward = order is self.backwards
                if module not in found:
                    found[module] = find_kernels(module.graph, backward)
                order.append(_Graph(region, found[module], Binding(program_of(graphs, backward), keys)))
        self.backwards.reverse()
        calls = [
            Call(binding, order is self.backwards, opens=position == 0)
            for order in (self.forwards, self.backwards)
            for position, binding in enumerate(graph.binding for graph in order if graph.binding.program.starts)
        ]
        planned = Costs(regions[0].hardware, regions[0].topology)
        self.step = step = plan_step(calls, planned, budget)
        self.call_plans = {call.binding: (call, call_plan) for call, call_plan in zip(calls, step.call_plans)}
        self.reusable = step.reusable if budget else []
        self.executor.reserve(step.arena_bytes)
        self.executor.keeps_uploads = step.keeps_uploads

    def update_weights(self) -> None:
        """Only frozen weights outlast the optimizer's step. Without a backward, none is known to be frozen."""
        reduces = (
            part for _, call_plan in self.call_plans.values() for part in call_plan.starts if part.instruction.gradients
        )
        trained = {key for part in reduces for key in part.keys}
        self.executor.forget(but=[part for part in self.reusable if trained and trained.isdisjoint(part.keys)])
        self.effects.begin_step(list(self.executor.weights.values()))

    def play(self) -> None:
        effects = self.effects
        self.executor.forget(but=self.reusable)
        saved = {graph.region: graph.kernels.input_bytes - graph.kernels.tangent_bytes for graph in self.backwards}
        # What a graph returns is charged to the graph that takes it, and the caller keeps the model's outputs.
        away = {graph.region: graph.kernels.output_bytes for graph in self.forwards if graph.region in self.offloaded}
        for graph in self.forwards:
            self._hold(graph.kernels.input_bytes)
            self._run_beside_copy(graph, False, away.get(graph.region - 1, 0))
            self._hold(saved.get(graph.region, 0) - graph.kernels.input_bytes - graph.kernels.output_bytes)
        outputs = max(0, graph.kernels.output_bytes - saved.get(graph.region, 0))
        self._hold(outputs)
        for graph in self.backwards:
            self._hold(graph.kernels.tangent_bytes)
            self._run_beside_copy(graph, True, away.get(graph.region - 1, 0))
            self._hold(-graph.kernels.output_bytes)
        self.executor.drain()
        effects.close_span()
        self._hold(-outputs)

    def _hold(self, nbytes: int) -> None:
        self.effects.live += nbytes * self.counts_activations

    def _run_beside_copy(self, graph: _Graph, backward: bool, nbytes: int) -> None:
        """So many bytes of the piece before it go to the host meanwhile, or come back."""
        done = self.effects.now + (nbytes and nbytes / self.effects.hardware.host_bandwidth)
        self._hold(nbytes * backward)
        self._run(graph, backward)
        if done > self.effects.now:
            self.effects.work(done - self.effects.now)
            self.effects.close_span()
        self._hold(-nbytes * (not backward))

    def _run(self, graph: _Graph, backward: bool) -> None:
        effects, executor = self.effects, self.executor
        effects.region, effects.backward = graph.region, backward
        if graph.binding in self.call_plans:
            call, call_plan = self.call_plans[graph.binding]
            for part in filter(executor.weights.__contains__, () if backward else call_plan.reusable):
                effects.compare(part)
            executor.enter(call, call_plan)
        arrival = 0.0
        for kernel in graph.kernels.kernels:
            if kernel.node.target is expert_ops.exchange_wait:
                effects.wait_for_tokens(arrival)
            instruction = instruction_of(kernel.node) if kernel.node.target in INSTRUCTIONS else None
            if instruction is None or instruction.writes:
                self._compute(kernel, executor.write(instruction.weights, instruction.offsets) if instruction else None)
            elif instruction.kind == "exchange":
                self._compute(kernel, None)
                arrival = effects.send_tokens(sizes.exchanged_bytes(kernel.node), instruction.ranks)
                if kernel.node.target is not expert_ops.exchange_start:
                    effects.wait_for_tokens(arrival)
            else:
                effects.close_span()
                self._hold(kernel.allocated)
                executor.run(instruction, kernel.allocated)
                self._hold(-kernel.freed)
        effects.close_span()

    def _compute(self, kernel: Kernel, written: Range | None) -> None:
        effects = self.effects
        if written is not None:
            effects.first_write.update(dict.fromkeys(written.keys, effects.now))
        if self.counts_activations:
            effects.use(kernel.allocated, kernel.freed)
        effects.work(kernel.seconds(effects.hardware, written.end - written.start if written else 0))
        if written is not None and kernel.node.target is ops.write_rows and written.layouts[0].looked_up:
            effects.exchange((sizes.nbytes(kernel.node.all_input_nodes[-1]), written.layouts[0].ranks))
        effects.touched += kernel.weights
        for index in kernel.weights if written is None else ():
            for part, content in self.executor.weights.items():
                if (effects.region, index) in part.keys:
                    content.until = effects.now
