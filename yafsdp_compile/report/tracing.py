"""Takes a model through Dynamo and the backend's own lowering, in one process and without running it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.fx import Graph, GraphModule, Interpreter

from yafsdp_compile import _torch
from yafsdp_compile._torch.caches import Boxed
from yafsdp_compile.backend.auto_shard import tracing_context
from yafsdp_compile.backend.caching import Interface
from yafsdp_compile.backend.lowering import Target, lower
from yafsdp_compile.backend.options import Options
from yafsdp_compile.backend.stages import compile_graph, start_graph
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters.records import Precision
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.dynamo.capture_weights import TOKEN_HEADER
from yafsdp_compile.passes.graphs import AnyGraph, Context, Graphs, JointGraph, Unit
from yafsdp_compile.passes.nodes import call
from yafsdp_compile.passes.pipeline import default_passes
from yafsdp_compile.passes.running import run_passes
from yafsdp_compile.report.model_copy import StandIn
from yafsdp_compile.report.planned_shards import Weight
from yafsdp_compile.report.region import Region, Replay
from yafsdp_compile.schedule.layout import Layout
from yafsdp_compile.schedule.memory import Holdings, MemoryPlan
from yafsdp_compile.weights import random_states


@dataclass(frozen=True)
class Setup:
    options: Options
    target: Target
    precision: Precision
    device: torch.device
    holdings: Holdings
    weights: dict[int, Weight]


@dataclass(frozen=True)
class GraphBreak:
    """`before` are the positions of the regions that follow it. `place` is empty if Dynamo gave none."""

    reason: str
    place: str = ""
    before: tuple[int, ...] = ()


@dataclass(eq=False)
class Trace:
    """The regions in the order of their calls. `notes` say what the trace had to assume."""

    regions: list[Region]
    _: KW_ONLY
    breaks: list[GraphBreak] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    plans: list[MemoryPlan] = field(default_factory=list)
    # The weights that a step has read outside graphs, if no region stands for those reads.
    outside: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        """Whether graphs hold all of the step. The time and memory of other code are unknown."""
        return not self.breaks and not self.outside and not any(region.eager for region in self.regions)

    def add(self, notes: Sequence[str], plan: MemoryPlan | None) -> None:
        self.notes += [note for note in notes if note not in self.notes]
        self.plans += [plan] if plan is not None and plan not in self.plans else []


def trace_model(model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], setup: Setup) -> Trace:
    tensors = [*model.parameters(), *_torch.tensors.tree_leaves((args, kwargs))]
    tensors = [tensor for tensor in tensors if isinstance(tensor, Tensor)]
    is_hollow = any(one.is_meta or isinstance(one, DTensor) or _torch.tensors.is_fake(one) for one in tensors)
    is_encoded = any(one.read is not None for one in setup.weights.values())
    if is_hollow or is_encoded or setup.target.topology.context_ranks > 1:
        guesses: list[str] = []
        try:
            trace = _Tracer(setup, _torch.dry_runs.fake_mode(guesses)).run(model, args, kwargs)
        except _torch.dry_runs.NEEDS_VALUES as error:
            raise ShardingError(
                f"The model calls {error.func}, whose result depends on values that a meta or sharded model "
                f"does not have here. Explain the plain model with real weights, or run the compiled one for a "
                f"step and explain it without inputs."
            ) from error
        if guesses:
            trace.notes.append("The model reads tensor values in Python. They were taken to be zero.")
        return trace
    # Code between graphs can need values in many ways. A true fault shows again, and more clearly.
    with contextlib.suppress(Exception):
        return _Tracer(setup, _torch.dry_runs.fake_mode()).run(model, args, kwargs)
    return _Tracer(setup, None).run(model, args, kwargs)


class _Tracer:
    """With a fake `mode`, nothing is computed. Without, forward runs once on the real weights."""

    def __init__(self, setup: Setup, mode: Any) -> None:
        self.setup, self.mode, self.options = setup, mode, setup.options
        self.trace = Trace([])
        self.first: Replay
        self.followers: dict[str, list[int]] = {}
        self.eager: dict[tuple[Layout, bool], Region] = {}
        self.weights: dict[int, Layout] = {}

    def run(self, model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Trace:
        setup = self.setup
        splits = setup.target.topology.context_ranks > 1
        stand_in = StandIn(model, self.convert, setup.precision, setup.weights, self.eager_read, splits)
        context = tracing_context(stand_in.memo[id(model)], splits=splits)
        self.weights = stand_in.weights
        args, kwargs = [stand_in.copy(arg) for arg in args], {k: stand_in.copy(v) for k, v in kwargs.items()}
        if (dtype := setup.precision.param_dtype) is not None:
            args, kwargs = _torch.tensors.tree_map_only(
                Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, (args, kwargs)
            )
        # Fake tensors draw nothing on the device, so it need not be started.
        states = random_states.get(device := torch.device("cpu") if self.mode else setup.device)
        try:
            with _torch.dry_runs.scratch_dynamo() as breaks, context, _torch.dynamo.quick_tracing():
                compiled = stand_in.compiled(self.backend)
                with self.mode or contextlib.nullcontext():
                    compiled(*args, **kwargs)
                self.trace.breaks = _merge_breaks(breaks(), self.followers)
        finally:
            random_states.put(device, states)
        return self.trace

    def convert(self, tensor: Tensor) -> Tensor:
        if self.mode is None:
            return tensor.detach() if isinstance(tensor, nn.Parameter) else tensor.detach().clone()
        with self.mode:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.setup.device)

    def backend(self, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        ends_at = _torch.dry_runs.break_place(module)
        layouts = {position: self.weights[id(one)] for position, one in enumerate(inputs) if id(one) in self.weights}
        target, numel = self.setup.target, sum(one.numel * one.expert_ranks for one in layouts.values())
        ranks = target.topology.context_ranks
        context = Context(ranks, 0, 2 * numel > target.model_numel) if ranks > 1 else None
        graph = start_graph(module, inputs, layouts, self.setup.device, self.options, context)
        self.first = Replay(graph.copy(), self.options.dynamo_passes, _torch.autograd.current_modes(self.setup.device))
        compiled, plan = compile_graph(graph, self)
        self.trace.add(graph.notes, plan)

        def run(*args: Any) -> Any:
            outputs = list(compiled(*args))
            for logits in graph.logits:
                hidden, classes = outputs[logits.place], len(args[logits.sources[0]])
                outputs[logits.place] = hidden[..., :1].to(logits.dtype).expand(*hidden.shape[:-1], classes)
            for place, tokens in graph.parts.items():
                part, size = outputs[place], int(tokens.outer * tokens.length * tokens.inner)
                outputs[place] = part.narrow(tokens.dim, 0, 1).expand(
                    *part.shape[: tokens.dim], size, *part.shape[tokens.dim + 1 :]
                )
            self.followers.setdefault(ends_at, []).append(len(self.trace.regions))
            return outputs

        return run

    def target(self, unit: Unit) -> Target:
        return self.setup.target

    def holdings(self, unit: Unit) -> Holdings:
        return self.setup.holdings

    def compile(self, unit: Unit, share: float | None, label: str) -> Callable[..., Any]:
        """A unit that moves no weight still has compute that belongs on the timeline."""
        first, seen, parameters = self.first, dict[tuple[str, type], Any](), list[Tensor]()

        def observe(name: str, graph: AnyGraph) -> None:
            seen[name, type(graph)] = graph.copy() if name == "traced" else graph

        def connect(interface: Interface, code: Boxed) -> Boxed:
            forward = seen["traced", Graphs].forward
            if self.mode is None:
                return lambda args: _WithWeights(forward, parameters).boxed_run(args)
            return lambda args: _empty_outputs(forward.graph)

        compiled = lower(unit, share, self.setup.target, self.options, connect, observe, dry=True)
        earlier = first, Replay(seen["traced", JointGraph], self.options.joint_passes)
        region = Region(
            seen["final", Graphs], seen["traced", Graphs], self.options.passes if unit.weights else [], earlier
        )

        def run(*args: Any) -> Any:
            parameters[:] = [args[position] for position in unit.sources]
            self.trace.regions.append(region.on([self.weights[id(value)] for value in parameters]))
            if not parameters:
                return compiled(*args)
            token = torch.zeros(TOKEN_HEADER + len(parameters), dtype=torch.int64, device="cpu")
            anchor = torch.zeros((), device=unit.device, requires_grad=bool(unit.trained))
            return compiled(token, anchor, *(args[position] for position in unit.kept))

        return run

    def eager_read(self, parameter: Tensor) -> None:
        weight = self.weights[id(parameter)]
        key = weight, parameter.requires_grad and torch.is_grad_enabled()
        if key not in self.eager:
            with _torch.dynamo.real_tensors():
                self.eager[key] = Region(_single_read(*key, self.setup), eager=True)
        self.trace.regions.append(self.eager[key].on([weight]))


class _WithWeights(Interpreter):
    def __init__(self, module: GraphModule, parameters: Sequence[Tensor]) -> None:
        super().__init__(module)
        self.parameters = parameters

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is ops.unshard:
            return self.parameters[args[2]].detach().to(args[4]).contiguous()
        return super().call_function(target, args, kwargs)


def _empty_outputs(graph: Graph) -> list[Any]:
    def empty(node: Any) -> Any:
        value = node.meta.get("val") if isinstance(node, torch.fx.Node) else node
        if not isinstance(value, Tensor):
            return value if value is None else _torch.dry_runs.size_hint(value)
        sizes, strides = (list(map(_torch.dry_runs.size_hint, part)) for part in (value.shape, value.stride()))
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)

    return [empty(node) for node in _torch.tensors.tree_leaves(graph.output_node().args)]


def _single_read(weight: Layout, trained: bool, setup: Setup) -> Graphs:
    """Graphs that do what the runtime does for an eager read: gather, copy out, and later reduce."""
    mode = _torch.dry_runs.fake_mode()

    def module(shape: tuple[int, ...], op: Any, *rest: Any) -> GraphModule:
        graph = Graph()
        token, value = graph.placeholder("token"), graph.placeholder("value")
        with mode:
            token.meta["val"] = torch.empty(TOKEN_HEADER + 1, dtype=torch.int64)
            value.meta["val"] = torch.empty(shape, dtype=weight.dtype, device=setup.device)
        graph.output((call(graph, op, token, value, 0, *rest),))
        return GraphModule({}, graph)

    forward = module((), ops.unshard, list(weight.shape), weight.dtype)
    backward = module(weight.shape, ops.reduce_grad) if trained else None
    graphs = Graphs(forward, backward, (weight,), setup.device, setup.target.topology, setup.target.hardware, part=True)
    run_passes(graphs, default_passes())
    return graphs


def _merge_breaks(found: list[tuple[str, str]], followers: dict[str, list[int]]) -> list[GraphBreak]:
    """Dynamo reports a break once for each frame that it passes through, and at length."""
    breaks: dict[str, GraphBreak] = {}
    for message, place in found:
        reason = short_reason(message)
        if place or all(reason != other.reason for other in breaks.values()):
            before = tuple(followers.get(place, ())) if place else ()
            breaks.setdefault(place or reason, GraphBreak(reason, place, before))
    return list(breaks.values())


def short_reason(message: str) -> str:
    # Dynamo counts this break under one name and lists it under another.
    return "Data-dependent branching" if message.startswith("generic_jump") else message.strip().partition("\n")[0]
