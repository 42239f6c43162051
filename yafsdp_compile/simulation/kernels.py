"""Guesses the kernels that Inductor makes of a graph, and the tensors that they allocate and free.

An elementwise node is inlined into its readers, unless a library kernel or the caller needs its result or
several readers would each repeat many loads. Neighbouring elementwise nodes and reductions form one kernel,
which reads each input once and writes only what is needed outside it.
"""

from __future__ import annotations

import operator
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Graph, Node

from yafsdp_compile.passes import context_ops, expert_ops, loss_ops, ops
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.nodes import reads_data, view_chain
from yafsdp_compile.passes.programs import instruction_of
from yafsdp_compile.schedule.costs import Costs
from yafsdp_compile.schedule.hardware import Hardware
from yafsdp_compile.schedule.mesh import MeshPlan
from yafsdp_compile.schedule.planning.activations import Variant
from yafsdp_compile.simulation.sizes import (
    at_ceiling,
    chunked_costs,
    exchanged_bytes,
    filled_bytes,
    flops,
    is_attention,
    nbytes,
    shape_of,
    tensors_of,
)

aten = torch.ops.aten

# Elementwise in effect, though not tagged so.
_COPIES = frozenset(
    [
        "_to_copy",
        "arange",
        "cat",
        "clone",
        "constant_pad_nd",
        "convert_element_type",
        "copy",
        "full",
        "full_like",
        "inductor_random",
        "iota",
        "ones_like",
        "scalar_tensor",
        "scatter",
        "select_scatter",
        "slice_scatter",
        "zeros",
        "zeros_like",
    ]
)
# These read only as much of their first input as they return.
_LOOKUPS = frozenset(["_unsafe_index", "embedding", "gather", "index", "index_select"])
_REDUCTIONS = frozenset(
    [
        "_log_softmax",
        "_log_softmax_backward_data",
        "_softmax",
        "_softmax_backward_data",
        "amax",
        "amin",
        "any",
        "argmax",
        "mean",
        "prepare_softmax_online",
        "prod",
        "sum",
        "var",
        "var_mean",
    ]
)
# Inductor's `realize_reads_threshold`.
_MOST_INLINED_LOADS = 4
# Both come from an H100's kernels. Inlined, a sine or a power is computed again for each element of its reader,
# at the cost of this many FLOPs. A copy that casts is not vectorized, and reaches this share of the bandwidth.
_COSTLY, _COSTLY_FLOPS = (aten.sin.default, aten.cos.default, aten.pow.Scalar), 330
_CASTING_COPY_SHARE = 0.62


@dataclass
class Kernel:
    """`allocated` bytes appear before it runs and `freed` bytes go after. `node` is its first node."""

    node: Node
    flops: float = 0.0
    moved: int = 0
    allocated: int = 0
    freed: int = 0
    costly: int = 0
    half: bool = False
    attention: bool = False
    weights: list[int] = field(default_factory=list)

    def seconds(self, hardware: Hardware, written: int = 0) -> float:
        """`written` are the bytes that it writes to the arena."""
        casts = self.node.target is ops.write_gradients and written > 1.5 * self.moved
        flops = self.flops + self.costly * _COSTLY_FLOPS
        return kernel_seconds(hardware, flops, self.moved + written, self.half, self.attention, casts)


def kernel_seconds(
    hardware: Hardware, flops: float, moved: float, half: bool = False, attention: bool = False, casts: bool = False
) -> float:
    rate = hardware.half_flops if half else hardware.float32_flops
    rate *= hardware.attention_share if attention else 1
    on_cpu = hardware.device == "cpu"
    times = flops / rate, moved / hardware.memory_bandwidth / (_CASTING_COPY_SHARE if casts and not on_cpu else 1)
    return hardware.kernel_seconds + (sum(times) if on_cpu else max(times))


@dataclass(frozen=True)
class Kernels:
    """A graph's kernels and collectives in order. `output_bytes` are those that it allocates and returns."""

    kernels: list[Kernel]
    input_bytes: int
    tangent_bytes: int
    output_bytes: int


def find_kernels(graph: Graph, backward: bool) -> Kernels:
    """Backward frees each input after its last use. Forward's inputs belong to its caller."""
    loads, costly = _inline(graph)
    groups: list[list[Node]] = []
    for node in loads:
        if groups and _fuses(node) and _fuses(groups[-1][-1]):
            groups[-1].append(node)
        else:
            groups.append([node])

    inputs, same_storage = _inputs(graph)
    last_use = {
        same_storage.get(source, source): position
        for position, group in enumerate(groups)
        for node in group
        for source in loads[node]
    }
    returned = {same_storage.get(owner, owner) for owner in map(_owner, graph.output_node().all_input_nodes)}
    last_use.update(dict.fromkeys(returned, len(groups)))
    dying: list[list[int]] = [[] for _ in range(len(groups) + 1)]
    for node, size in inputs.items() if backward else ():
        dying[last_use.get(node, 0)].append(size)

    kernels = []
    for position, group in enumerate(groups):
        kernel = _measure(group, loads)
        kernel.costly = sum(costly[node] for node in group)
        reusable = dying[position] if _fuses(group[0]) else []
        for result in (result for node in group for result in _results(node)):
            end, size = last_use.get(result, position), nbytes(result)
            if end == position and _fuses(group[0]):
                continue
            kernel.moved += filled_bytes(result)
            if size in reusable:
                reusable.remove(size)
            else:
                kernel.allocated += size
            dying[end].append(size)
        kernel.freed += sum(dying[position])
        kernels.append(kernel)
    tangents = sum(size for node, size in inputs.items() if node.name.startswith("tangents"))
    outputs = sum(nbytes(node) for node in returned if node.op == "call_function" and not _in_arena(node))
    return Kernels(kernels, sum(inputs.values()), tangents, outputs)


def node_seconds(node: Node, hardware: Hardware) -> float:
    """If it were a kernel by itself."""
    kernel = _measure([node], {node: {arg: nbytes(arg) for arg in node.all_input_nodes}})
    return kernel.seconds(hardware, nbytes(node)) + _link_seconds(node, hardware)


def _link_seconds(node: Node, hardware: Hardware) -> float:
    """A plan may repeat the exchanges of a context group, so they count as compute does."""
    if node.target not in context_ops.EXCHANGES:
        return 0.0
    ranks = instruction_of(node).ranks
    return Costs(hardware, MeshPlan(ranks)).exchange(ranks).seconds(exchanged_bytes(node))


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_elementwise(node: Node) -> bool:
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return tagged or _name(node) in _COPIES or _name(node) in _LOOKUPS


def _fuses(node: Node) -> bool:
    return _is_elementwise(node) or _name(node) in _REDUCTIONS


def _in_arena(node: Node) -> bool:
    return "yafsdp_weight" in node.meta or "yafsdp_arena" in node.meta


def _owner(node: Node) -> Node:
    """The node whose memory `node` views, where each weight in the arena counts as its own."""
    chain = view_chain(node)
    return chain[1] if len(chain) > 1 and "yafsdp_arena" in chain[0].meta else chain[0]


def _results(node: Node) -> list[Node]:
    if isinstance(node.meta.get("val"), (list, tuple)):
        return [user for user in node.users if user.target is operator.getitem]
    return [node] if tensors_of(node) else []


def _readers(node: Node) -> list[Node]:
    return [reader for user in node.users for reader in ([user] if reads_data(user) else _readers(user))]


def _inline(graph: Graph) -> tuple[dict[Node, dict[Node, int]], dict[Node, int]]:
    """For each node that is computed in its own place, the bytes that it loads from each stored tensor.

    Also how often it evaluates a costly function.
    """
    functions: dict[Node, set[Node]] = {}
    stored: dict[Node, dict[Node, int]] = {}
    inlined: dict[Node, dict[Node, int]] = {}
    for node in graph.nodes:
        if node.op != "call_function" or node.target is operator.getitem or not reads_data(node):
            continue
        if not tensors_of(node) and node.target not in ops.ARENA_OPS:
            continue
        loads: dict[Node, int] = {}
        functions[node] = {node} if node.target in _COSTLY else set()
        for arg in node.all_input_nodes:
            if not tensors_of(arg) or "yafsdp_arena" in arg.meta:
                continue
            size = filled_bytes(node if _name(node) in _LOOKUPS and arg is node.args[0] else arg)
            owner = _owner(arg)
            functions[node] |= functions[owner] if owner in inlined else set()
            for source, part in inlined.get(owner, {owner: size}).items():
                loads[source] = max(loads.get(source, 0), part)
        readers = _readers(node)
        is_cheap = len(readers) <= 1 or len(loads) <= _MOST_INLINED_LOADS
        (inlined if _is_elementwise(node) and is_cheap and all(map(_fuses, readers)) else stored)[node] = loads
    numel = {node: sum(shape_of(tensor).numel() for tensor in tensors_of(node)) for node in stored}
    return stored, {node: len(functions[node]) * numel[node] for node in stored}


def _inputs(graph: Graph) -> tuple[dict[Node, int], dict[Node, Node]]:
    """The bytes behind each input, and for an input that shares them, the one that is charged."""
    sizes: dict[Node, int] = {}
    same_storage: dict[Node, Node] = {}
    first: dict[object, Node] = {}
    for node in graph.find_nodes(op="placeholder"):
        for tensor in tensors_of(node) if not _in_arena(node) else ():
            if tensor.layout != torch.strided:
                sizes[node] = nbytes(node)
            elif (earlier := first.setdefault(tensor.untyped_storage(), node)) is node:
                sizes[node] = at_ceiling(tensor.untyped_storage().nbytes())
            else:
                same_storage[node] = earlier
    return sizes, same_storage


def _measure(group: list[Node], loads: dict[Node, dict[Node, int]]) -> Kernel:
    """The work of a kernel, apart from storing its results."""
    first = group[0]
    own = {result for node in group for result in _results(node)}
    outside = {source: size for node in group for source, size in loads[node].items() if source not in own}
    kernel = Kernel(first, flops(first), sum(outside.values()), attention=is_attention(first))
    kernel.weights = [source.meta["yafsdp_weight"] for source in outside if "yafsdp_weight" in source.meta]
    if first.target in ops.GRADIENT_WRITES:
        kernel.weights += instruction_of(first).weights
    if first.target in loss_ops.CHUNKED:
        kernel.flops, kernel.moved, kernel.allocated = chunked_costs(first)
        kernel.freed = kernel.allocated
    elif first.target in (loss_ops.reading, expert_ops.exchange_wait):
        kernel.moved = 0
    if kernel.flops:
        operands = [
            tensor for arg in first.all_input_nodes if not arg.meta.get("yafsdp_arena") for tensor in tensors_of(arg)
        ]
        operands = [one for one in operands if one.is_floating_point()] or operands
        kernel.half = operands[-(first.target is loss_ops.add_product)].dtype.itemsize <= 2
    return kernel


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
    tiled: bool = False

    @classmethod
    def of(cls, graphs: Graphs) -> Footprint:
        forward = find_kernels(graphs.forward.graph, False)
        seconds = _seconds(forward, graphs.hardware)
        if graphs.backward is None:
            return cls(seconds, 0.0, 0, round(forward.input_bytes + _ALLOWANCE * _height(forward)), 0, graphs.tiled)
        backward, held = find_kernels(graphs.backward.graph, True), forward.output_bytes
        growth = max(_height(forward) - held, backward.tangent_bytes + _height(backward))
        top = held + growth + (_ALLOWANCE - 1) * max(growth, held)
        return cls(seconds, _seconds(backward, graphs.hardware), held, round(top), backward.tangent_bytes, graphs.tiled)

    def variant(self) -> Variant:
        return Variant(self.forward_seconds + self.backward_seconds, self.held, self.top, tiled=self.tiled)

    def offloaded(self, hardware: Hardware) -> Variant:
        """The copies hide behind a neighbour's compute, which is taken to last as long as this piece's."""
        copy = self.held / hardware.host_bandwidth
        seconds = max(self.forward_seconds, copy) + max(self.backward_seconds, copy)
        seconds += 2 * self.held / hardware.memory_bandwidth
        return replace(self.variant(), seconds=seconds, held=0, moving=self.held + self.tangent_bytes // 2)


def _seconds(kernels: Kernels, hardware: Hardware) -> float:
    computing = (one for one in kernels.kernels if one.node.target in ops.GRADIENT_WRITES or one.moved)
    return sum(kernel.seconds(hardware) + _link_seconds(kernel.node, hardware) for kernel in computing)


def _height(kernels: Kernels) -> int:
    level = highest = 0
    for kernel in kernels.kernels:
        highest = max(highest, level + kernel.allocated)
        level += kernel.allocated - kernel.freed
    return highest
