"""Takes a captured graph through AOTAutograd and the passes, and then through Inductor."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule

from yafsdp_compile import _torch
from yafsdp_compile._torch.caches import Boxed
from yafsdp_compile.backend import kernel_order
from yafsdp_compile.backend.backwards import Backwards, CachedBackward, compile_expected, storages
from yafsdp_compile.backend.caching import Interface, cache_key
from yafsdp_compile.backend.options import Options
from yafsdp_compile.passes import ops, verify
from yafsdp_compile.passes.dynamo.expect_gradients import unused_outputs
from yafsdp_compile.passes.graphs import AnyGraph, Graphs, JointGraph, Pass, Unit, copy_module
from yafsdp_compile.passes.joint.allow_recomputing import OPTIONAL
from yafsdp_compile.passes.nodes import arguments, fake_mode
from yafsdp_compile.passes.partitioned.drop_unused_gradients import Reach
from yafsdp_compile.passes.partitioned.tile_mlps import can_tile
from yafsdp_compile.passes.pieces import Unshareable, noting_names
from yafsdp_compile.passes.pipeline import is_built_in
from yafsdp_compile.passes.running import Observer, run_passes
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.layout import ALIGNMENT
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.schedule.program import Program
from yafsdp_compile.simulation.kernels import node_seconds
from yafsdp_compile.simulation.sizes import nbytes

# Gives compiled code what it needs to run.
Connect = Callable[[Interface, Boxed], Boxed]
_INNER = "yafsdp_inner"


class Target(NamedTuple):
    """What a graph is planned for. `model_numel` counts the parameters of the model that it belongs to."""

    topology: MeshPlan
    hardware: Hardware
    model_numel: int


@dataclass
class _Rewriter:
    """The last two stages, for a unit that saves this `share` of its usual activations.

    By default it saves what torch's setting allows. With a share, its program is the same for every share.
    `observe` sees each stage's graph as "traced", and the last stage's again as "final".
    """

    unit: Unit
    target: Target
    options: Options
    share: float | None
    observe: Observer = lambda name, graph: None

    @property
    def is_part(self) -> bool:
        return 2 * sum(weight.numel for weight in self.unit.weights) <= self.target.model_numel

    def partition(self, joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        def saving(share: float | None, module: GraphModule) -> tuple[GraphModule, GraphModule]:
            share = self._tag(module, kwargs["num_fwd_outputs"], share)
            seconds = functools.partial(node_seconds, hardware=self.target.hardware)
            with _torch.inductor.saving_at_most(1.0 if share is None else share, seconds):
                return _torch.inductor.min_cut_partition(module, inputs, **kwargs)

        if (allowed := _torch.inductor.autograd_config.activation_memory_budget) == 1:
            return saving(self.share, joint)
        # torch leaves out of its count what we have barred from being recomputed.
        share = allowed if self.share is None else min(allowed, self.share)
        usual, saved = (_saved_bytes(saving(each, copy_module(joint))[1]) for each in (1.0, share))
        return saving(max(0.0, share - max(0.0, saved / (usual or 1) - allowed) * 2), joint)

    def rewrite(self, forward: GraphModule, backward: GraphModule | None) -> Graphs:
        unit, target, options = self.unit, self.target, self.options
        # AOTAutograd goes on using its own graphs, which must not gain the arena as an input.
        pair = copy_module(forward), backward and copy_module(backward)
        if backward is None:
            self._tag(pair[0], len(arguments(forward.graph.output_node())[0]), None)
        new = Graphs(*pair, unit.weights, unit.device, target.topology, target.hardware, options.memory_budget)
        new.part, new.lean, new.tiled = self.is_part, options.fits_peak, unit.tiled
        for part in new.modules.values() if options.inductor else ():
            # Inductor would do this later, and a copy that vanishes then lengthens a weight's life.
            _torch.inductor.remove_noops(part)
        self._run(new, options.passes if unit.weights else [])
        self.observe("final", new)
        return new

    def _tag(self, module: GraphModule, outputs: int, share: float | None) -> float | None:
        joint = JointGraph(module, outputs, self.unit.weights, self.is_part or self.unit.is_piece, share)
        joint.fits_peak = self.share is not None
        self._run(joint, self.options.joint_passes)
        return joint.share

    def _run(self, graph: AnyGraph, passes: Sequence[Pass]) -> None:
        self.observe("traced", graph)
        if not self.unit.is_piece or all(map(is_built_in, passes)):
            return run_passes(graph, passes)

        def check(name: str, _: AnyGraph) -> None:
            if threading.get_ident() in readers:
                raise Unshareable(f"the pass {name} reads the names of weights")

        with noting_names() as readers:
            return run_passes(graph, passes, check)


def lower(
    unit: Unit,
    share: float | None,
    target: Target,
    options: Options,
    connect: Connect,
    observe: Observer,
    dry: bool = False,
) -> Callable[..., Any]:
    """If the cache has the result, `observe` sees nothing. If it is `dry`, no code is generated."""
    backward: GraphModule | None = None
    graphs: Graphs | None = None
    rewriter, backwards = _Rewriter(unit.without_inputs(), target, options, share, observe), Backwards()
    unused, results = unused_outputs(unit.module), set[int]()

    def partition(joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        nonlocal backward
        forward, backward = rewriter.partition(joint, inputs, **kwargs)
        results.update(_results(forward, kwargs["num_fwd_outputs"]))
        return forward, backward

    def compile_graph(original: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Boxed:
        nonlocal graphs
        is_backward = kwargs.get("is_backward", False)
        if not is_backward:
            graphs = rewriter.rewrite(original, None if kwargs.get("is_inference", False) else backward)
        assert graphs is not None
        rewritten = graphs.modules["backward" if is_backward else "forward"]
        interface = Interface.of(graphs, reach := Reach.of(original.graph) if is_backward else None)
        if dry or not options.inductor:
            if reach is None or dry:
                run = connect(interface, lambda args: torch.fx.Interpreter(rewritten).boxed_run(args))
            else:
                run = backwards.interpreted(lambda: copy_module(rewritten), reach, connecting(interface))
            return _torch.inductor.boxed(run)
        graph, inputs = _for_inductor(rewritten, original, inputs, interface.program)
        generate: Callable[..., Boxed] = functools.partial(_generate, interface.program, options, **kwargs)
        if reach is None:
            return cache.hold((interface, None), generate(graph, inputs))
        stored, code = compile_expected(graph, inputs, reach, unused, results, generate)
        return cache.hold((interface, stored), code)

    def connecting(interface: Interface) -> Callable[[int, Boxed], Boxed]:
        return lambda idle, code: connect(replace(interface, idle=idle), code)

    def load(value: tuple[Interface, CachedBackward | None], code: Boxed) -> Boxed:
        interface, stored = value
        if stored is None:
            return connect(interface, code)
        generate = functools.partial(_generate, interface.program, options, is_backward=True)
        return backwards.compiled(stored, code, generate, connecting(interface))

    layouts = [replace(weight, name="") for weight in unit.weights]
    facts = layouts, unit.device.type, target.topology, target.hardware, options.memory_budget, rewriter.is_part
    passes = [*options.joint_passes, *options.passes]
    key = cache_key(unit.module, passes, *facts, share, unit.is_piece, unit.tiled, not options.fits_peak, unused)
    cache = _torch.caches.Cache(None if dry else key, load)
    compiled = _trace(unit, options, partition, compile_graph, cache)
    return compiled if dry else backwards.around(compiled)


def survey(unit: Unit, target: Target, options: Options, shares: Sequence[float]) -> list[tuple[float, Graphs]]:
    """What `lower` would make of the graph for each of these shares, from one trace. The first must be the largest.

    Where that saves no MLP's wide activations, it comes again with them tiled.
    """
    found: list[tuple[float, Graphs]] = []

    def add(share: float, *pair: Any) -> None:
        found.append((share, graphs := _Rewriter(unit, target, options, share).rewrite(*pair)))
        if can_tile(graphs):
            found.append((share, _Rewriter(replace(unit, tiled=True), target, options, share).rewrite(*pair)))

    def partition(joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        seen = set()
        for share in shares:
            pair = _Rewriter(unit, target, options, share).partition(copy := copy_module(joint), inputs, **kwargs)
            if (saved := frozenset(node.name for node in pair[1].graph.find_nodes(op="placeholder"))) not in seen:
                seen.add(saved)
                add(share, *pair)
            if not any(OPTIONAL in node.meta for node in copy.graph.nodes):
                break
        return pair

    def compile_graph(original: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Boxed:
        if kwargs.get("is_inference", False):
            add(shares[0], original, None)
        return _torch.inductor.boxed(lambda args: None)

    _trace(unit, options, partition, compile_graph, _torch.caches.Cache(None, lambda _, code: code))
    return found


def _trace(unit: Unit, options: Options, partition: Any, compile_graph: Any, cache: Any) -> Callable[..., Any]:
    patches = options.inductor_patches if options.inductor else None
    return _torch.inductor.trace_autograd(unit.module, unit.inputs or [], partition, compile_graph, patches, cache)


def lower_plain(module: GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    """A graph that reads no sharded parameter."""
    backwards, unused, results = Backwards(), unused_outputs(module), set[int]()
    key, patches = cache_key(module, [], unused), dict(options.inductor_config)

    def partition(joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = _torch.inductor.min_cut_partition(joint, inputs, **kwargs)
        results.update(_results(forward, kwargs["num_fwd_outputs"]))
        return forward, backward

    def compile_graph(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Boxed:
        generate: Callable[..., Boxed] = functools.partial(_torch.inductor.generate_code, patches=patches, **kwargs)
        if not kwargs.get("is_backward"):
            return cache.hold(None, generate(graph, inputs))
        return cache.hold(*compile_expected(graph, list(inputs), Reach.of(graph.graph), unused, results, generate))

    def load(stored: CachedBackward | None, code: Boxed) -> Boxed:
        generate = functools.partial(_torch.inductor.generate_code, patches=patches, is_backward=True)
        return code if stored is None else backwards.compiled(stored, code, generate, lambda _, code: code)

    cache = _torch.caches.Cache(key, load)
    return backwards.around(_torch.inductor.trace_autograd(module, inputs, partition, compile_graph, patches, cache))


def _results(forward: GraphModule, count: int) -> set[int]:
    """The storages that a forward makes for its first `count` outputs, which are not only saved for backward."""
    outputs = arguments(forward.graph.output_node())[0][:count]
    return storages(outputs) - storages(forward.graph.find_nodes(op="placeholder"))


def _saved_bytes(backward: GraphModule) -> int:
    inputs = backward.graph.find_nodes(op="placeholder")
    return sum(nbytes(node) for node in inputs if not node.name.startswith(("primals", "tangents")))


def _for_inductor(
    rewritten: GraphModule, original: GraphModule, inputs: Sequence[Any], program: Program
) -> tuple[GraphModule, list[Any]]:
    # Inductor edits the graph that it is given, and reports show ours.
    module, arena = copy_module(rewritten), []
    module.graph.output_node().meta.update(original.graph.output_node().meta)
    for node in module.graph.find_nodes(op="placeholder")[len(inputs) :]:
        # The graph gets only the part that it reads, which leaves the runtime free to move the gradients.
        with fake_mode(module.graph):
            node.meta["val"] = node.meta["val"].new_empty(
                (program.weight_bytes or ALIGNMENT) // node.meta["val"].itemsize
            )
        arena.append(node.meta["val"])
    return module, [*inputs, *arena]


def _generate(program: Program, options: Options, module: GraphModule, inputs: list[Any], **kwargs: Any) -> Boxed:
    patches, weights, trained = options.inductor_patches, program.layouts, program.members("reduce_start")
    # Inductor also has a pass see the graphs within, such as flex attention's. Those hold no collective.
    for inner in module.modules():
        if inner is not module and isinstance(inner, GraphModule):
            inner.meta[_INNER] = True

    def check_graph(graph: Any) -> None:
        if _INNER not in graph.owning_module.meta:
            verify.verify(graph, weights, trained, program.arena_bytes)

    for kind, check in (
        (_torch.inductor.GraphCheck, check_graph),
        (_torch.inductor.KernelCheck, kernel_order.check_kernel_order),
    ):
        users_pass = patches.get(kind.option, getattr(_torch.inductor.config, kind.option))
        patches[kind.option] = kind(
            check, [verify.__file__, kernel_order.__file__, _torch.inductor.__file__], users_pass
        )
    _torch.inductor.finish_reads_before(ops.ARENA_OPS)
    return _torch.inductor.generate_code(module, inputs, patches, **kwargs)
