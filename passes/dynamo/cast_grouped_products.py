"""Casts a grouped product under autocast, as autocast does every other product.

    y = grouped_mm(x, w, offsets)    ->    y = grouped_mm(x.to(bfloat16), w.to(bfloat16), offsets).to(float32)

So stacks of experts travel narrow. transformers runs a loop in Python over experts that are not in bfloat16, and that
loop gives way to torch's kernel where transformers itself would take it.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node

from yafsdp_compile import _torch
from yafsdp_compile.passes.dynamo.editing import Editor
from yafsdp_compile.passes.graphs import DynamoGraph
from yafsdp_compile.passes.nodes import arguments, example

_LOOP = "transformers.grouped_mm_fallback"


def cast_grouped_products(graph: DynamoGraph) -> None:
    editor = Editor(graph.module)
    if any(map(is_grouped, editor.nodes)):
        editor.replace_each(_cast)


def narrow_dtype(a: Tensor, b: Tensor) -> torch.dtype | None:
    """What autocast would cast these factors to, if it is on and their rows stay aligned as the kernels need."""
    if not torch.is_autocast_enabled(b.device.type) or not a.dtype == b.dtype == torch.float32:
        return None
    # A number of rows is no stride.
    is_aligned = b.ndim == 3 and all(_torch.graphs.is_surely(size % 8 == 0) for size in b.shape[1:])
    return torch.get_autocast_dtype(b.device.type) if is_aligned else None


def is_grouped(node: Node) -> bool:
    return node.target in _torch.operators.GROUPED_PRODUCTS or str(node.target).startswith(_LOOP)


def _cast(editor: Editor, node: Node) -> Node | None:
    if not is_grouped(node) or len(node.args) < 2:
        return None
    (a, b, *rest), is_loop = arguments(node), str(node.target).startswith(_LOOP)
    ends = [*rest, node.kwargs.get("offs")][0]
    others = [*rest[1:], *(value for name, value in node.kwargs.items() if name != "offs")]
    weight, device = example(b), example(b).device
    if any(one is not None for one in others) or weight.dtype != torch.float32:
        return None
    has_kernel = narrow_dtype(example(a), weight) == torch.bfloat16
    if is_loop:
        has_kernel = has_kernel and weight.is_cuda and torch.cuda.get_device_capability(device)[0] >= 8
    if not has_kernel and not (is_loop and torch.is_autocast_enabled(device.type)):
        return None
    factors = [editor.add(node, "to", one, torch.get_autocast_dtype(device.type)) for one in (a, b)]
    product = editor.add(node, _torch.operators.GROUPED_PRODUCTS[0] if has_kernel else node.target, *factors, ends)
    return editor.add(node, "to", product, weight.dtype)
