"""Has the ranks of a context group share the random draws that the tokens of one process would share.

A draw is either for each token, and then every rank makes its own, or it is whole, and all take the first rank's.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import GraphModule, Node

from yafsdp_compile.passes import context_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.find_tokens import record_node, refusal
from yafsdp_compile.passes.dynamo.token_rules import Recording
from yafsdp_compile.passes.graphs import Context
from yafsdp_compile.passes.nodes import example, is_random, named_arguments, nodes_of

# For each, the number of dimensions of an input without a batch. It draws once for each row and channel.
_OF_CHANNELS = {F.dropout1d: 2, F.dropout2d: None, F.dropout3d: 4}


def separate_channel_draw(editor: Editor, node: Node) -> Node | None:
    """dropout1d(x)    ->    x * dropout1d(ones(rows, channels, 1))"""
    if node.op != "call_function" or node.target not in _OF_CHANNELS:
        return None
    given, unbatched = named_arguments(node), _OF_CHANNELS[node.target]
    x = example(given["input"])
    if given["training"] is not True or (unbatched and x.ndim not in (unbatched, unbatched + 1)):
        return None
    sizes = [editor.size(size) if dim < 2 - (x.ndim == unbatched) else 1 for dim, size in enumerate(x.shape)]
    ones = editor.add(node, torch.ones, sizes, dtype=x.dtype, device=x.device)
    factors = editor.add(node, node.target, ones, given["p"], True)
    return editor.add(node, "mul_" if given["inplace"] else "mul", given["input"], factors)


def agree_on_draws(
    editor: Editor, context: Context, device: torch.device, node: Node, record: Recording | None
) -> None:
    """For a node whose results all ranks hold whole."""
    if not (record.draws if record else _hides_draws(node, editor)):
        return
    if not isinstance(example(node), Tensor) or (not record and example(node).requires_grad):
        raise refusal(node, "it draws random numbers that the ranks cannot share", "Draw them in a step of their own.")
    users = list(node.users)
    first = editor.add_after(node, context_ops.first_ranks, node, context.ranks, context.group, device)
    if record and record.written:
        editor.add_after(node, "copy_", node, first)
    else:
        for user in users:
            user.replace_input_with(node, first)


def _hides_draws(node: Node, editor: Editor) -> bool:
    """Whether it is another library's random operator, or has a body with one, as an `autograd.Function` may."""
    owner = node.graph.owning_module
    bodies = (getattr(owner, str(arg.target)) for arg in node.all_input_nodes if arg.op == "get_attr")
    inner = [one for body in bodies if isinstance(body, GraphModule) for one in nodes_of(body)]
    if any(map(is_random, (node, *inner))):
        return True
    return any(record and record.draws for record in (record_node(one, editor.mode, {}) for one in inner))
