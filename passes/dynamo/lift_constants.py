"""Turns the numbers in which like blocks differ into inputs, so that the blocks can share their code.

    x = x + f(x) * 0.5                  c = scalar_tensor(0.5);  x = x + f(x) * c
    x = x + f(x) * 0.25        ->       c = scalar_tensor(0.25); x = x + f(x) * c

Such a tensor stays on the host, and kernels take it as they do a number.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.dynamo.find_blocks import find_blocks
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import arguments, called, example

_ARITHMETIC = ("add", "sub", "mul", "truediv", "div")
# With fewer, the blocks are of a few kinds, and each kind is compiled.
_LEAST_VALUES = 3


def lift_constants(graph: DynamoGraph) -> None:
    alike: dict[object, list[tuple[Node, list[tuple[Node, int]]]]] = {}
    for block in find_blocks(graph.module, graph.parameters) if graph.shares_blocks else ():
        uses = [*_numbers(block.content)]
        form = block.kind, *((node.target, place) for node, place in uses)
        alike.setdefault(form, []).append((block.content[0], uses))
    editor = None
    for blocks in alike.values():
        for across in zip(*(uses for _, uses in blocks)):
            if len({node.args[place] for node, place in across}) >= _LEAST_VALUES:
                editor = editor or Editor(graph.module)
                for (first, _), (node, place) in zip(blocks, across):
                    _lift(editor, first, node, place)
    if editor is not None:
        editor.finish()


def _numbers(nodes: Sequence[Node]) -> Iterator[tuple[Node, int]]:
    """Each operation on a plain tensor of floats and a number, and the number's place."""
    for node in nodes:
        if _torch.graphs.is_checkpoint(node):
            body = getattr(node.graph.owning_module, arguments(node)[0].target)
            yield from _numbers([*body.graph.nodes])
        elif called(node) in _ARITHMETIC and len(node.args) == 2 and not node.kwargs:
            for place, number in enumerate(node.args):
                other = example(node.args[1 - place])
                is_plain = isinstance(other, Tensor) and not _torch.tensors.wraps_others(other)
                if type(number) in (int, float) and is_plain and other.is_floating_point():
                    yield node, place


def _lift(editor: Editor, first: Node, node: Node, place: int) -> None:
    """The new input goes before the block's `first` node."""
    with first.graph.inserting_before(first):
        number = first.graph.call_function(
            torch.scalar_tensor, (node.args[place],), {"dtype": torch.float64, "device": "cpu"}
        )
    editor.evaluate(number)
    dtype, users = example(node).dtype, [*node.users]
    # Narrow floats are computed in float32, and the number must not be rounded to their dtype.
    wide = torch.promote_types(dtype, torch.float32)
    node.update_arg(place, editor.add(node, "to", number, wide))
    if dtype != wide:
        node.update_arg(1 - place, editor.add(node, "to", node.args[1 - place], wide))
        editor.evaluate(node)
        narrow = editor.add_after(node, "to", node, dtype)
        for user in users:
            user.replace_input_with(node, narrow)
