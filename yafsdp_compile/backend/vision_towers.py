"""Has a vision tower of transformers' compile once for all pictures.

Its attention is given `cu_seqlens`. With "sdpa" it reads those on the host and loops over the pictures, which breaks
the graph in every block. While this backend traces, it takes the branch that it has for flash attention instead. The
code that turns the pictures' sizes into indices runs uncompiled, and so does the module that joins the tower to the
language model, since it goes by the number of pictures.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.backend import flash_attention
from yafsdp_compile.sharding import registry

# transformers takes any name with this word for flash attention.
_NAME = "yafsdp_flash"
_HELPERS = "transformers.vision_utils"
_FEATURES = r".*\['(deepstack_visual_embeds|max_seqlen)'\].*"


class _State:
    is_tracing = False


@torch.compiler.assume_constant_result
def _is_tracing() -> bool:
    return _State.is_tracing


@contextlib.contextmanager
def traceable(
    modules: Sequence[nn.Module], variables: Mapping[str, Any], roots: Container[nn.Module]
) -> Iterator[None]:
    """`variables` are those of the frame that is about to be traced. It takes a traced forward to shard the `roots`."""
    kinds = [*filter(_takes_pictures, {*map(type, modules)})]
    # A context group would have to divide the tokens of these graphs, and cannot.
    if not kinds or any(map(_has_context_group, modules)):
        yield
        return
    for kind in kinds:
        _offer_flash_branch(kind)
    for module in modules:
        if any(map(_is_tower, module.children())):
            _leave_uncompiled(type(module), but="forward" * (_is_tower(module) or module in roots))
    is_inside = _is_tower(variables.get("self"))
    for one in _torch.tensors.tree_leaves([*variables.values()]) if is_inside else ():
        if type(one) is Tensor and one.ndim:
            _torch.attention.maybe_mark_dynamic(one, 0)
    # The language model adds the tower's features where a mask says.
    with (
        mock.patch.object(_State, "is_tracing", True),
        _torch.attention.also_dynamic(_FEATURES),
        contextlib.nullcontext() if is_inside else _torch.dynamo.tracing_selections(),
    ):
        yield


def _has_context_group(module: nn.Module) -> bool:
    runtime = (mark := registry.mark_of(module)) and mark.sharding.runtime
    return bool(runtime and runtime.groups.topology.context_ranks > 1)


@functools.cache
def _takes_pictures(kind: type[nn.Module]) -> bool:
    if not kind.__module__.startswith("transformers.models.") or "Attention" not in kind.__name__:
        return False
    return [*inspect.signature(kind.forward).parameters][:3] == ["self", "hidden_states", "cu_seqlens"]


def _is_tower(module: Any) -> bool:
    """Or a part of one."""
    kinds = map(type, module.modules()) if isinstance(module, nn.Module) else ()
    return {_takes_pictures(kind) for kind in kinds if "Attention" in kind.__name__} == {True}


class _Except:
    """It has the attributes of `usual`, except for those given."""

    def __init__(self, usual: Any, **attributes: Any) -> None:
        self._usual = usual
        for name, value in attributes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._usual, name)


@functools.cache
def _offer_flash_branch(kind: type[nn.Module]) -> None:
    """It stays, because Dynamo's guards look the function up. One call sees one name, even if the graph breaks."""
    usual = kind.forward
    has_bound = "max_seqlen" in inspect.signature(usual).parameters

    @functools.wraps(usual)
    def forward(module: Any, hidden_states: Tensor, *args: Any, **given: Any) -> Any:
        is_ours = torch.compiler.is_dynamo_compiling() and _is_tracing()
        is_usual = len(args) < 2 and given.get("attention_mask") is None and "cu_seq_lens_q" not in given
        if is_ours and is_usual and _uses_sdpa(module):
            module = _Except(module, config=_Except(module.config, _attn_implementation=_NAME))
            if has_bound and given.get("max_seqlen") is None:
                given["max_seqlen"] = len(hidden_states)
        return usual(module, hidden_states, *args, **given)

    flash_attention.register_sequences(_NAME)
    kind.forward = forward


def _uses_sdpa(module: Any) -> bool:
    return getattr(getattr(module, "config", None), "_attn_implementation", None) == "sdpa"


def _leave_uncompiled(kind: type[nn.Module], but: str = "") -> None:
    """No graph starts in the methods of this class, in their decorators, or in transformers' helpers for pictures."""
    if not kind.__module__.startswith("transformers.models."):
        return
    names = vars(sys.modules[_HELPERS]).values() if _HELPERS in sys.modules else ()
    helpers = [one for one in names if getattr(one, "__module__", "") == _HELPERS]
    own = (base for base in kind.__mro__ if base.__module__ == kind.__module__)
    for function in (*helpers, *(one for base in own for name, one in vars(base).items() if name != but)):
        _torch.dynamo.start_no_graph_in(function)
