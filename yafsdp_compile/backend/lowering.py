"""Takes a captured graph through AOTAutograd and the passes, and then through Inductor."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.backend import kernel_order
from yafsdp_compile.backend.backwards import Backwards, Stored, compile_expected, storages, unused_outputs
from yafsdp_compile.backend.caching import Interface, cache_key
from yafsdp_compile.backend.capture import Captured
from yafsdp_compile.backend.idle import Reach
from yafsdp_compile.backend.options import Options
from yafsdp_compile.backend.watching import watching_names
from yafsdp_compile.passes import expert_ops, ops, verify
from yafsdp_compile.passes.allow_recomputing import OPTIONAL, allow_recomputing
from yafsdp_compile.passes.graphs import Graphs, copy_module
from yafsdp_compile.passes.nodes import arguments, fake_mode
from yafsdp_compile.passes.parts import read_parts
from yafsdp_compile.passes.pipeline import run_passes
from yafsdp_compile.passes.recompute_expansions import recompute_expansions
from yafsdp_compile.passes.recompute_weights import recompute_weights
from yafsdp_compile.schedule.hardware import Hardware, Topology
from yafsdp_compile.schedule.layout import ALIGNMENT
from yafsdp_compile.schedule.program import Program
from yafsdp_compile.simulation.kernels import node_seconds
from yafsdp_compile.simulation.sizes import nbytes

# Takes a list of arguments, which it may empty.
Boxed = Callable[[list[Any]], Any]
# Gives compiled code what it needs to run.
Connect = Callable[[Interface, Boxed], Boxed]
Observer = Callable[[str, Graphs], None]


class Target(NamedTuple):
    """What a graph is planned for. `model_numel` counts the parameters of the model that it belongs to."""

    topology: Topology
    hardware: Hardware
    model_numel: int


class Way(NamedTuple):
    """A graph may save this `share` of its usual activations, or by default what torch's setting allows.

    With a share, its program is the same for every share.
    """

    share: float | None = None
    is_piece: bool = False


class _Rewriter:
    def __init__(
        self, captured: Captured, target: Target, options: Options, way: Way, observe: Observer | None = None
    ) -> None:
        self.captured, self.target, self.options, self.observe = captured, target, options, observe
        self.is_part = 2 * sum(weight.numel for weight in captured.weights) <= target.model_numel
        self.is_piece, self.share = way.is_piece, way.share

    def partition(self, joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        def saving(share: float | None, module: GraphModule) -> tuple[GraphModule, GraphModule]:
            outputs, is_block = kwargs["num_fwd_outputs"], self.is_part or self.is_piece
            read_parts(module.graph)
            readers = recompute_weights(module, outputs)
            expert_ops.forbid_repeating(module.graph)
            recompute_expansions(module.graph)
            if share is None or not allow_recomputing(module, outputs, readers, is_block, share):
                share = 1.0
            with _torch.inductor.saving_at_most(share, self._seconds):
                return _torch.inductor.min_cut_partition(module, inputs, **kwargs)

        if (allowed := _torch.inductor.activation_budget()) == 1:
            return saving(self.share, joint)
        # torch leaves out of its count what we have barred from being recomputed.
        share = allowed if self.share is None else min(allowed, self.share)
        usual, saved = (_saved_bytes(saving(each, copy_module(joint))[1]) for each in (1.0, share))
        return saving(max(0.0, share - max(0.0, saved / (usual or 1) - allowed) * 2), joint)

    def _seconds(self, node: Node) -> float:
        return node_seconds(node, self.target.hardware)

    def rewrite(self, forward: GraphModule, backward: GraphModule | None) -> Graphs:
        captured, target, options = self.captured, self.target, self.options
        # AOTAutograd goes on using its own graphs, which must not gain the arena as an input.
        pair = copy_module(forward), backward and copy_module(backward)
        new = Graphs(*pair, captured.weights, captured.device, target.topology, target.hardware, options.memory_budget)
        new.part, new.lean = self.is_part, options.peak_memory is not None
        read_parts(new.forward.graph)
        for part in new.modules.values() if options.inductor else ():
            # Inductor would do this later, and a copy that vanishes then lengthens a weight's life.
            _torch.inductor.remove_noops(part)
        self._after_pass("traced", new)
        passes = list(map(watching_names, options.passes)) if self.is_piece else options.passes
        run_passes(new, passes if captured.weights else [], self._after_pass)
        return new

    def _after_pass(self, name: str, current: Graphs) -> None:
        for direction, part in current.modules.items():
            _torch.dynamo.log_artifact(f"yafsdp_{name}_{direction}", lambda part=part: _text(part))  # type: ignore[misc]
        if self.observe is not None:
            self.observe(name, current)


def lower(
    module: GraphModule,
    captured: Captured,
    target: Target,
    options: Options,
    connect: Connect,
    observe: Observer | None,
    way: Way,
    dry: bool = False,
) -> Callable[..., Any]:
    """`observe` sees the graphs as "traced", and again after each pass, unless the cache has the result.

    If it is `dry`, no code is generated.
    """
    backward: GraphModule | None = None
    graphs: Graphs | None = None
    rewriter, backwards = _Rewriter(captured, target, options, way, observe), Backwards()
    unused, results = unused_outputs(module), set[int]()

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

    def load(value: tuple[Interface, Stored | None], code: Boxed) -> Boxed:
        interface, stored = value
        if stored is None:
            return connect(interface, code)
        generate = functools.partial(_generate, interface.program, options, is_backward=True)
        return backwards.compiled(stored, code, generate, connecting(interface))

    layouts = [replace(weight, name="") for weight in captured.weights]
    facts = layouts, captured.device.type, target.topology, target.hardware, options.memory_budget, rewriter.is_part
    key = cache_key(module, list(options.passes), *facts, way, options.peak_memory is None, unused)
    cache = _torch.caches.Cache(None if dry else key, load)
    patches = options.inductor_patches if options.inductor else None
    compiled = _torch.inductor.trace_autograd(module, captured.inputs, partition, compile_graph, patches, cache)
    return compiled if dry else backwards.around(compiled)


def survey(
    module: GraphModule, captured: Captured, target: Target, options: Options, ways: Sequence[Way]
) -> dict[Way, Graphs]:
    """What `lower` would make of the graph in each of these ways, from one trace. The first must save the most."""
    found: dict[Way, Graphs] = {}

    def partition(joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        seen = set()
        for way in ways:
            rewriter, copy = _Rewriter(captured, target, options, way), copy_module(joint)
            pair = rewriter.partition(copy, inputs, **kwargs)
            if (saved := frozenset(node.name for node in pair[1].graph.find_nodes(op="placeholder"))) not in seen:
                seen.add(saved)
                found[way] = rewriter.rewrite(*pair)
            if not any(OPTIONAL in node.meta for node in copy.graph.nodes):
                break
        return pair

    def compile_graph(original: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Boxed:
        if kwargs.get("is_inference", False):
            found[ways[0]] = _Rewriter(captured, target, options, ways[0]).rewrite(original, None)
        return _torch.inductor.boxed(lambda args: None)

    patches = options.inductor_patches if options.inductor else None
    cache = _torch.caches.Cache(None, lambda _, code: code)
    _torch.inductor.trace_autograd(module, captured.inputs, partition, compile_graph, patches, cache)
    return found


def lower_plain(module: GraphModule, inputs: Sequence[Any], options: Options) -> Callable[..., Any]:
    """A graph that reads no sharded parameter."""
    backwards, unused, results = Backwards(), unused_outputs(module), set[int]()
    key, patches = cache_key(module, [], unused), dict(options.inductor_config)
    if not any(isinstance(value, torch.Tensor) and value.requires_grad for value in inputs):
        with _torch.caches.turned_off() if key is None else contextlib.nullcontext():
            return _torch.inductor.compile_with_inductor(module, inputs, patches)

    def partition(joint: GraphModule, inputs: Any, **kwargs: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = _torch.inductor.min_cut_partition(joint, inputs, **kwargs)
        results.update(_results(forward, kwargs["num_fwd_outputs"]))
        return forward, backward

    def compile_graph(graph: GraphModule, inputs: Sequence[Any], **kwargs: Any) -> Boxed:
        generate: Callable[..., Boxed] = functools.partial(_torch.inductor.generate_code, patches=patches, **kwargs)
        if not kwargs.get("is_backward"):
            return cache.hold(None, generate(graph, inputs))
        return cache.hold(*compile_expected(graph, list(inputs), Reach.of(graph.graph), unused, results, generate))

    def load(stored: Stored | None, code: Boxed) -> Boxed:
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


def _text(module: GraphModule) -> str:
    return module.print_readable(print_output=False, include_stride=True)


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
    for kind, check in (
        (_torch.inductor.GraphCheck, lambda graph: verify.verify(graph, weights, trained, program.arena_bytes)),
        (_torch.inductor.KernelCheck, kernel_order.check_kernel_order),
    ):
        users_pass = patches.get(kind.option, getattr(_torch.inductor.inductor_config(), kind.option))
        patches[kind.option] = kind(
            check, [verify.__file__, kernel_order.__file__, _torch.inductor.__file__], users_pass
        )
    _torch.inductor.finish_reads_before(ops.ARENA_OPS)
    return _torch.inductor.generate_code(module, inputs, patches, **kwargs)
