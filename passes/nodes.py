"""Small questions about FX nodes that several passes ask."""

from __future__ import annotations

import inspect
import operator
import os
import re
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from yafsdp_compile import _torch

aten = torch.ops.aten

# These alias their input although their schema does not say so.
_UNDECLARED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default)
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)
_ZEROS = (aten.zeros, aten.zeros_like, aten.new_zeros)
_SHAPE_QUERIES = (aten.sym_size.int, aten.sym_stride.int, aten.sym_numel.default)


def viewed(node: Node) -> Node | None:
    """The node that `node` is a view of, if it is one."""
    source = node.args[0] if node.args else None
    if not isinstance(source, Node):
        return None
    if node.target is operator.getitem:
        return source if viewed(source) is not None else None
    return source if getattr(node.target, "is_view", False) or node.target in _UNDECLARED_VIEWS else None


def view_chain(node: Node) -> list[Node]:
    """The node that owns the memory of `node`, then each view on the way to `node`."""
    chain = [node]
    while (source := viewed(chain[-1])) is not None:
        chain.append(source)
    return chain[::-1]


def reads_data(node: Node) -> bool:
    """Whether `node` looks at the values of its inputs, and not only at their shapes."""
    return viewed(node) is None and node.target not in _SHAPE_QUERIES


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_number(node: Node) -> bool:
    return isinstance(node.meta.get("val"), (int, float, torch.SymInt, torch.SymFloat, torch.SymBool))


def is_zeros(node: Node) -> bool:
    source = view_chain(node)[0]
    if source.target is aten.full.default:
        return bool(arguments(source)[1] == 0)
    return getattr(source.target, "overloadpacket", None) in _ZEROS


def arguments(node: Node) -> tuple[Any, ...]:
    """`node.args`, typed for unpacking."""
    return node.args


def call(graph: Graph, target: Any, *args: Any, **kwargs: Any) -> Node:
    """Adds a node at the graph's insertion point, with the fake value that Inductor expects of it."""
    node = graph.call_function(target, args, kwargs)
    fake_args, fake_kwargs = torch.fx.node.map_arg((args, kwargs), lambda arg: arg.meta["val"])
    with fake_mode(graph):
        node.meta["val"] = target(*fake_args, **fake_kwargs)
    return node


def fake_mode(graph: Graph) -> Any:
    values = (node.meta.get("val") for node in graph.nodes)
    return next(value.fake_mode for value in values if hasattr(value, "fake_mode"))  # type: ignore[union-attr]


def nodes_of(module: GraphModule) -> list[Node]:
    return [node for child in module.modules() if isinstance(child, GraphModule) for node in child.graph.nodes]


def example(node: Any) -> Any:
    """The fake value of a node of Dynamo's. A constant stands for itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def called(node: Any) -> str:
    """In Dynamo's graph, the name of a method, or of a function of torch's or of `operator`."""
    name = getattr(node.target, "__name__", "")
    is_known = node.op == "call_function" and any(
        getattr(home, name, None) is node.target for home in (torch, operator)
    )
    return str(node.target) if node.op == "call_method" else name if is_known else ""


def calls_of(graph: Graph, target: Any) -> list[Node]:
    return graph.find_nodes(op="call_function", target=target)


def constant(value: Any) -> Any:
    """The number that an argument in Dynamo's graph stands for, if it is fixed when the graph is compiled."""
    return _torch.graphs.fixed_number(example(value))


def named_arguments(node: Node) -> dict[str, Any]:
    """All of them, in order and with their defaults, for a call of an operator or of a function in Python."""
    is_attention = node.target is F.scaled_dot_product_attention
    target: Any = aten.scaled_dot_product_attention.default if is_attention else node.target
    if _torch.tensors.is_operator(target):
        return _torch.operators.by_name(target, node.args, node.kwargs)
    bound = inspect.signature(target).bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    return dict(bound.arguments)


def attention_arguments(node: Node) -> dict[str, Any]:
    """None, unless the node calls `scaled_dot_product_attention`."""
    return named_arguments(node) if node.target is F.scaled_dot_product_attention else {}


def asks_for_size(node: Node) -> bool:
    """In Dynamo's graph."""
    return called(node) in ("size", "sym_size", "numel") or (node.target is getattr and node.args[1:] == ("shape",))


def users_line(node: Node) -> str:
    """The file and line of the innermost code outside torch that made a node of Dynamo's."""
    places = re.findall(r'File "(.*)", line (\d+)', node.stack_trace or "")
    own = [place for place in places if not place[0].startswith(torch.__path__[0] + os.sep)]
    return ":".join((own or places or [("an unknown line",)])[-1])
