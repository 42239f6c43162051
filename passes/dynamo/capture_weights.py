"""Rewrites Dynamo's graph so that it no longer holds any parameter.

    def forward(shard, x):                  def forward(token, anchor, x):
        a = full_weight(shard)                  w = unshard(token, anchor, 0, ...)
        b = full_weight(shard)      ->          return f(x, w, w)
        return f(x, a, b)

What is left has no `DTensor`, name or rank in it, so ranks share Inductor's cache and equal blocks a graph.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.fx import GraphModule, Node

from yafsdp_compile import _torch
from yafsdp_compile.errors import ShardingError, lost_write_message, mixed_tensors
from yafsdp_compile.passes import ops
from yafsdp_compile.passes.expert_ops import all_experts
from yafsdp_compile.passes.graphs import DynamoGraph, Unit
from yafsdp_compile.passes.markers import cast_weight, full_weight
from yafsdp_compile.passes.nodes import calls_of, named_arguments, nodes_of

# A token holds the number of a binding and the `no_sync` flag, then each parameter's version.
TOKEN_HEADER = 2


def capture_weights(graph: DynamoGraph) -> None:
    for unit in graph.units.values() or [graph.whole]:
        with unit.modes():
            _capture(unit)


def _capture(unit: Unit) -> None:
    module, graph, inputs = unit.module, unit.module.graph, unit.given
    position = {node: index for index, node in enumerate(graph.find_nodes(op="placeholder"))}
    sharded = {node: unit.layouts[index] for node, index in position.items() if index in unit.layouts}
    readers = [node for node in graph.nodes if node.target is full_weight or _has_subgraph(node)]
    order = list(dict.fromkeys(arg for node in readers for arg in node.all_input_nodes if arg in sharded))
    _refuse_mixing(graph, sharded)
    _inline_casts(module)
    if not order:
        unit.inputs, unit.kept = inputs, tuple(range(len(inputs)))
        return
    weights = tuple(sharded[node] for node in order)
    parameters = [inputs[position[node]] for node in order]
    unit.escapes = _check_aliases(module, {node: (order.index(node), sharded[node].name) for node in order})
    trains = not torch.is_inference_mode_enabled()
    unit.trained = trained = tuple(
        index for index, parameter in enumerate(parameters) if parameter.requires_grad and trains
    )

    _make_gradients_dense(module)

    unit.device = device = unit.device if weights[0].offload else parameters[0].device
    fake_mode = _torch.dynamo.detect_fake_mode([node.meta.get("example_value") for node in position])
    assert fake_mode is not None
    with fake_mode:
        anchor_value = torch.zeros((), dtype=torch.float32, device=device, requires_grad=bool(trained))
        token_value = torch.zeros(TOKEN_HEADER + len(order), dtype=torch.int64, device="cpu")
    anchor = _torch.dynamo.add_dynamo_input(module, "anchor", anchor_value)
    token = _torch.dynamo.add_dynamo_input(module, "token", token_value)

    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        # The graph may turn gradients on further down, and reads that move up here must not lose them.
        if not torch.is_grad_enabled():
            graph.call_function(_torch.autograd.set_grad_enabled, (True,))
        frozen = graph.call_method("detach", (anchor,))
        reads = []
        for index, weight in enumerate(weights):
            arguments = token, anchor if index in trained else frozen, index, list(weight.shape), weight.dtype
            reads.append(graph.call_function(ops.unshard, arguments))
        if not torch.is_grad_enabled():
            graph.call_function(_torch.autograd.set_grad_enabled, (False,))
    for node, read in zip(order, reads):
        _redirect(node, read)
    for subgraph in module.modules():
        if isinstance(subgraph, GraphModule) and subgraph is not module:
            for read in calls_of(subgraph.graph, full_weight):
                _replace(read, read.all_input_nodes[0])
            subgraph.recompile()

    # A parameter that the graph also uses as a DTensor, through `parameters()`, remains an input.
    kept = [node for node in position if node not in sharded or node.users]
    for node in position.keys() - set(kept):
        graph.erase_node(node)
    module.recompile()
    unit.inputs = [token_value, anchor_value, *(inputs[position[node]] for node in kept)]
    unit.sources, unit.kept = (tuple(position[node] for node in nodes) for nodes in (order, kept))


def _has_subgraph(node: Node) -> bool:
    """Checkpointed regions, autograd functions and branches get the parameters they read as operands."""
    return getattr(node.target, "namespace", None) == "higher_order"


def _make_gradients_dense(module: GraphModule) -> None:
    """A gradient travels whole in any case."""
    for node in nodes_of(module):
        given = named_arguments(node) if node.target in (F.embedding, F.embedding_bag) else {}
        if given.get("sparse") and given["weight"].target is full_weight:
            node.args, node.kwargs = (), {**given, "sparse": False}


def _refuse_mixing(graph: torch.fx.Graph, parameters: Collection[Node]) -> None:
    """`DTensor` takes a plain scalar, such as a rank's loss, to be the same on all ranks."""
    derived = set(parameters)
    for node in graph.nodes:
        if isinstance(node.meta.get("example_value"), DTensor) and derived.intersection(node.all_input_nodes):
            derived.add(node)
            values = (arg.meta.get("example_value") for arg in node.all_input_nodes)
            if any(isinstance(one, Tensor) and not isinstance(one, DTensor) and one.requires_grad for one in values):
                raise mixed_tensors("A term over `parameters()` in compiled code")


def _inline_casts(module: GraphModule) -> None:
    for node in nodes_of(module):
        if node.target is cast_weight:
            if _torch.tensors.was_written(node.meta["example_value"]):
                raise ShardingError(lost_write_message(node.all_input_nodes[0].name))
            with node.graph.inserting_before(node):
                cast = node.graph.call_method("to", node.args)
            cast.meta = node.meta
            _replace(node, cast)
            cast.graph.owning_module.recompile()  # type: ignore[union-attr]


def _redirect(parameter: Node, weight: Node) -> None:
    for user in list(parameter.users):
        if user.target is full_weight:
            weight.meta.setdefault("example_value", user.meta["example_value"])
            _replace(user, weight)
        elif _has_subgraph(user):
            user.replace_input_with(parameter, weight)


def _replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def _check_aliases(module: GraphModule, parameters: dict[Node, tuple[int, str]]) -> dict[int, int]:
    """Refuses writes to full weights, and finds the outputs through which later code could write to one."""
    by_value = {id(node.meta["example_value"]): known for node, known in parameters.items()}
    by_storage: dict[int, tuple[int, str]] = {}

    def weight_behind(node: Any) -> tuple[int, str] | None:
        value: Any = node.meta.get("example_value") if isinstance(node, Node) else None
        plain = isinstance(value, Tensor) and hasattr(value, "fake_mode") and value.layout == torch.strided
        return by_storage.get(_torch.tensors.storage_id(value)) if plain and _torch.tensors.has_storage(value) else None

    for node in nodes_of(module):
        if node.target is full_weight:
            known = by_value.get(id(node.all_input_nodes[0].meta["example_value"]), (0, "(in a subgraph)"))
            by_storage[_torch.tensors.storage_id(node.meta["example_value"])] = known
        if node.target is all_experts and (found := weight_behind(node.args[0])) is not None:
            by_storage[_torch.tensors.storage_id(node.meta["example_value"])] = found
        if (found := weight_behind(node)) is not None:
            rebound = any(user.target in (Tensor.set_, "set_") and user.args[0] is node for user in node.users)
            if rebound or _torch.tensors.was_written(node.meta["example_value"]):
                raise ShardingError(lost_write_message(found[1]))
    outputs = _torch.tensors.tree_leaves(module.graph.output_node().args)
    return {place: found[0] for place, node in enumerate(outputs) if (found := weight_behind(node))}
