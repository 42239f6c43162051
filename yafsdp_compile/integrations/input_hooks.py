"""Makes the hook that checkpointing puts on an embedding traceable.

transformers and PEFT have it call `output.requires_grad_(True)`. On a frozen embedding, as under LoRA, that breaks
Dynamo's graph.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch

_THEIRS = ("make_inputs_require_grads", "make_inputs_require_grad")


class _RequireGrad:
    """Adds a zero that requires a gradient."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self.zero = torch.tensor(-0.0, device=device, requires_grad=True)

    def __call__(self, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return output if output.requires_grad or not torch.is_grad_enabled() else output + self.zero


def replace_input_hooks(modules: list[nn.Module], device: torch.device) -> None:
    """Ours takes the place of the first, so that its handle still removes it.

    TRL turns checkpointing off and on in each step, which adds one more, and Dynamo would compile again.
    """
    for hooks in map(_torch.stack.forward_hooks, modules):
        keys = [key for key, hook in hooks.items() if _is_theirs(hook) or isinstance(hook, _RequireGrad)]
        for key in keys[1:]:
            del hooks[key]
        if keys and _is_theirs(hooks[keys[0]]):
            hooks[keys[0]] = _RequireGrad(device)


def _is_theirs(hook: Any) -> bool:
    return getattr(hook, "__name__", None) in _THEIRS and hook.__module__.startswith(("transformers.", "peft."))
