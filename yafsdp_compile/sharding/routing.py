"""Takes tokens to the ranks of their experts, has those compute, and brings their sums back.

A token travels to a rank once, with its choices and their weights in further columns.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile.kernels.rows import HAS_TRITON
from yafsdp_compile.passes import expert_ops, row_ops

# An expert's number travels as two digits, which every dtype holds exactly.
_BASE = 256
# The kernels want rows of a multiple of 16 bytes.
_ALIGNED = 8
# Beyond a host, it would be too dear to send every token to every rank.
_MOST_RANKS = 8
_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.ReLUSquaredActivation": "relu2",
}
# All that transformers tells the functions of its `ExpertsInterface` about a layer, and what ours can compute.
_FLAGS = {"has_gate": None, "is_transposed": None, "is_concatenated": True, "has_bias": False}
_FLAGS |= {"has_post_expert_norm": False, "_is_expert_parallel": False}


def at_experts(
    forward: Callable[..., Tensor], share: Any, own: int, ranks: int, group: int, x: Tensor, *choices: Tensor
) -> Tensor:
    """`share` has this rank's `own` experts. Its `forward` gets each row with one choice of weight 1."""
    tokens, chosen, weights = (one.reshape(-1, one.shape[-1]) for one in (x, *choices))
    width, each = tokens.shape[1], int(chosen.shape[1])
    stacks = _narrow_stacks(forward, share, tokens) if torch.compiler.is_dynamo_compiling() else ()
    row_bytes = 2 * (3 * int(width) + 2 * (stacks[0].shape[2] + stacks[1].shape[1])) if stacks else 0
    routing = expert_ops.route(chosen.long(), own, row_bytes * (ranks <= _MOST_RANKS), ranks, group)
    sizes, places, arrivals, room = routing

    dtype = torch.bfloat16 if stacks else tokens.dtype
    sent = _packed(tokens, chosen.long(), weights, dtype)
    received = expert_ops.exchange(sent, sizes, places, arrivals.shape[0], ranks, group, False)
    weights, high, low = received[:, width : width + 3 * each].unflatten(1, (3, each)).unbind(1)
    chosen = high.detach().int() * _BASE + low.detach().int()
    order, rows_of, ends = expert_ops.sort_choices(chosen, sizes, room.shape[0], own, group)
    rows_at = order // each, rows_of, ends, not stacks
    # The choices of other ranks' experts land in a last row, which is dropped.
    weights = weights.new_zeros(order.shape[0] + 1).index_put((rows_of,), weights)[:-1]
    rows = row_ops.take_rows(received[:, :width], *rows_at)
    if stacks:
        rows = F.grouped_mm(rows, stacks[0], offs=ends)
        rows = row_ops.gate_rows(rows, weights, ends, _activation(type(share.act_fn)), share.has_gate)
        rows = F.grouped_mm(rows, stacks[1], offs=ends)
    else:
        experts = (torch.arange(order.shape[0], device=x.device)[:, None] >= ends[:-1]).sum(1, keepdim=True)
        rows = forward(share, rows, experts, choices[1].new_ones(order.shape[0], 1))
        rows = (rows * weights[:, None]).to(dtype)
    rows = expert_ops.exchange(row_ops.sum_rows(rows, *rows_at), sizes, places, tokens.shape[0], ranks, group, True)
    return rows.to(x.dtype).view(*x.shape[:-1], rows.shape[-1])


def _packed(tokens: Tensor, chosen: Tensor, weights: Tensor, dtype: torch.dtype) -> Tensor:
    """An expert that a token has chosen twice gets both weights at once, so no rank has more rows than its room."""
    is_same = chosen[:, :, None] == chosen[:, None, :]
    numbers = torch.where(is_same.tril(-1).any(2), 0, chosen + 1)
    columns = tokens, torch.where(is_same, weights[:, None, :], 0).sum(2), numbers // _BASE, numbers % _BASE
    packed = torch.cat([one.to(dtype) for one in columns], 1)
    return F.pad(packed, (0, -packed.shape[1] % _ALIGNED))


def _narrow_stacks(forward: Callable[..., Tensor], share: Any, tokens: Tensor) -> tuple[Tensor, ...]:
    """The two factors in bfloat16, if the layer is known to be just products of these around an activation."""
    moe = sys.modules.get("transformers.integrations.moe")
    if moe is None or not (HAS_TRITON and tokens.is_cuda and _is_stock(forward) and _has_kernel(tokens.device)):
        return ()
    layer = getattr(share, "_yafsdp_layer", share)
    flags = {name: one for name, one in vars(layer).items() if name.lstrip("_").startswith(("has_", "is_"))}
    flags = {name: one for name, one in flags.items() if name not in ("_is_full_backward_hook", "_is_hf_initialized")}
    if flags.keys() != _FLAGS.keys() or any(_FLAGS[name] not in (None, one) for name, one in flags.items()):
        return ()
    is_usual = type(layer)._apply_gate is moe._default_apply_gate and "_apply_gate" not in vars(layer)
    if not is_usual or not _is_grouped(share.config._experts_implementation):
        return ()
    if not _activation(type(share.act_fn)) or _torch.stack.has_hooks(share.act_fn):
        return ()
    stacks = share.gate_up_proj if share.has_gate else share.up_proj, share.down_proj
    is_cast = torch.is_autocast_enabled("cuda") and stacks[0].dtype == torch.float32
    if (torch.get_autocast_dtype("cuda") if is_cast else stacks[0].dtype) != torch.bfloat16:
        return ()
    if any(size % _ALIGNED for stack in stacks for size in stack.shape[1:]):
        return ()
    return tuple((one if share.is_transposed else one.transpose(1, 2)).to(torch.bfloat16) for one in stacks)


@torch.compiler.assume_constant_result
def _is_stock(forward: Any) -> bool:
    """Whether it is one of transformers' functions for all experts, and not a subclass's or a user's."""
    return bool(getattr(forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe")


@torch.compiler.assume_constant_result
def _is_grouped(name: str | None) -> bool:
    """A user may have registered a function of their own under one of these names."""
    moe = sys.modules["transformers.integrations.moe"]
    functions = (moe.ALL_EXPERTS_FUNCTIONS.get(name), moe.grouped_mm_experts_forward)
    return name in ("auto", "grouped_mm") and all(map(_is_stock, functions))


@torch.compiler.assume_constant_result
def _has_kernel(device: torch.device) -> bool:
    """On other cards torch's grouped product makes the host wait anyway."""
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


@torch.compiler.assume_constant_result
def _activation(kind: type) -> str:
    return _ACTIVATIONS.get(f"{kind.__module__}.{kind.__qualname__}", "")
