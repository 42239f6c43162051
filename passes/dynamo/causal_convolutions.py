"""Spells the usual forms of a causal convolution as one operator, which a context group can then divide."""

from __future__ import annotations

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes import context_ops
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.nodes import arguments, constant, example


def name_convolutions(editor: Editor) -> None:
    """conv1d(x, w, padding=3)[..., :tokens]    ->    causal_conv(x, w)

    The same goes for `conv1d(pad(x, (3, 0)), w)`.
    """
    spent = []
    for node in editor.in_their_modes():
        if node.target is not torch.conv1d or not (form := _causal_form(node)):
            continue
        x, result, given, dilation = form
        new = editor.add(node, context_ops.causal_conv, x, given["weight"], given["bias"], dilation, given["groups"])
        result.replace_all_uses_with(new)
        editor.keep_order(new, example(result))
        spent += [result, node, *[given["input"]] * (given["input"] is not x)]
    editor.finish(spent)


def _causal_form(node: Node) -> tuple[Node, Node, dict[str, Any], int] | None:
    """The operand without its padding, the result without its excess, the arguments, and the dilation."""
    given = _torch.operators.by_name(torch.ops.aten.conv1d.default, node.args, node.kwargs)
    stride, padding, dilation = (_only(given[name]) for name in ("stride", "padding", "dilation"))
    x, size = given["input"], constant(example(given["weight"]).shape[2])
    given["groups"] = constant(given["groups"])
    if stride != 1 or None in (dilation, size, given["groups"]) or example(x).ndim != 3 or len(node.users) == 0:
        return None
    reach, result = (size - 1) * dilation, next(iter(node.users))
    if padding == reach > 0 and len(node.users) == 1 and _takes_start(result, example(x).shape):
        return x, result, given, dilation
    if padding == 0 < reach and _pads_start(x, reach):
        return arguments(x)[0], node, given, dilation
    return None


def _only(value: Any) -> Any:
    return constant(value[0] if isinstance(value, (list, tuple)) else value)


def _takes_start(node: Node, shape: Any) -> bool:
    index = arguments(node)[1] if node.target is operator.getitem else None
    if not isinstance(index, tuple) or not all(one is ... or isinstance(one, slice) for one in index):
        return False
    slices = [one for one in index if one is not ...]
    is_plain = all(one.start in (None, 0) and one.step in (None, 1) for one in slices)
    return is_plain and all(one.stop is None for one in slices[:-1]) and _ends_at(node, shape[2])


def _ends_at(node: Node, length: Any) -> bool:
    wanted = *example(arguments(node)[0]).shape[:2], length
    return all(map(_torch.graphs.is_or_becomes, example(node).shape, wanted))


def _pads_start(node: Node, reach: int) -> bool:
    if node.target not in (F.pad, _torch.operators.PAD):
        return False
    given = dict(zip(("input", "pad", "mode", "value"), node.args)) | node.kwargs
    sizes: Any = given["pad"]
    is_zero = given.get("mode", "constant") == "constant" and given.get("value") in (None, 0)
    is_kept = bool(node.args) and not any(map(_torch.graphs.maybe_written, (node, *node.all_input_nodes)))
    return bool(is_zero and is_kept and [*map(constant, sizes)] == [reach, 0] + [0] * (len(sizes) - 2))
