"""The kernels of `yafsdp_compile.passes.opaque_ops`. On fake tensors the same code runs, and launches nothing.

Such a library may write its results over its operands, and its gradients over whatever backward is given. So it gets
copies of those.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from yafsdp_compile import _torch
from yafsdp_compile._torch.operators import tensors_in
from yafsdp_compile._torch.tensors import storage_id, storage_users
from yafsdp_compile.kernels.tapes import Tape
from yafsdp_compile.passes import opaque_ops
from yafsdp_compile.passes.attention_ops import new_handle
from yafsdp_compile.passes.opaque_ops import OpaqueCall, read_call
from yafsdp_compile.passes.ops import library


class OpaqueRun:
    """One run. `returned` is what the function gave, with the number of each of its `results` in its place.

    Each entry of the tape is then an integer tensor, or the number of an operand or of one of the `saved` after those.
    """

    def __init__(self, call: OpaqueCall, operands: Sequence[Tensor]) -> None:
        # A library may cache what it derives from integers by their identity, and Inductor reuses buffers.
        private = (at in call.overwritten or not one.is_floating_point() for at, one in enumerate(operands))
        given = [one.detach().clone() if is_private else one.detach() for one, is_private in zip(operands, private)]
        self.tape, self.saved = Tape(), list[Tensor]()
        results = self.tape.record(lambda *sources: self._run(call, given, sources), [given[at] for at in call.trained])
        shared = {storage_id(one) for one in results}
        self.overwritten = tuple(at for at, one in enumerate(given) if storage_id(one) in shared)
        taken = {*map(storage_id, operands)}
        self.results = [_own(one, taken) for one in results]
        for place, one in enumerate(self.tape.saved):
            same = (at for at, operand in enumerate(operands) if _is_same(one, operand))
            if (number := next(same, None)) is None and one.is_floating_point():
                number = len(operands) + len(self.saved)
                self.saved.append(_own(one, taken))
            self.tape.saved[place] = one.clone() if number is None else (number, one.shape)

    def _run(self, call: OpaqueCall, operands: Sequence[Tensor], sources: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(enumerate(operands)) | dict(zip(call.trained, sources))
        arguments = call.arguments | {place: tensors[at] for at, place in enumerate(call.places)}
        function = getattr(importlib.import_module(call.module), call.function)
        dtype = getattr(torch, call.autocast or "bfloat16")
        with torch.autocast(operands[0].device.type, dtype, bool(call.autocast), cache_enabled=False):
            returned = function(
                *(one for place, one in arguments.items() if isinstance(place, int)),
                **{place: one for place, one in arguments.items() if isinstance(place, str)},
            )
        numbers = iter(range(len(results := tensors_in(returned))))
        self.returned = _torch.tensors.tree_map_only(Tensor, lambda _: next(numbers), returned)
        self.has_constants = any(one is not None and not isinstance(one, Tensor) for one in _leaves(returned))
        return results


def _leaves(value: Any) -> Sequence[Any]:
    return value if type(value) is tuple else [value]


def _own(tensor: Tensor, taken: set[int]) -> Tensor:
    """An operator's results must be dense, and share no memory."""
    is_whole = _torch.graphs.is_surely_dense(tensor) and storage_id(tensor) not in taken
    tensor = tensor if is_whole else tensor.clone(memory_format=torch.contiguous_format)
    taken.add(storage_id(tensor))
    return tensor


def _is_same(a: Tensor, b: Tensor) -> bool:
    """Whether `a` is `b`, perhaps in another shape."""
    surely, graphs = _torch.graphs.is_surely, _torch.graphs
    if storage_id(a) != storage_id(b) or a.dtype != b.dtype or not surely(a.storage_offset() == b.storage_offset()):
        return False
    return graphs.lie_alike(a, b) or (surely(a.numel() == b.numel()) and a.is_contiguous() and b.is_contiguous())


@contextlib.contextmanager
def launching_nothing(like: Tensor, guess: int = 3) -> Iterator[None]:
    """A context for fake tensors. Whatever depends on their values is taken to be the `guess`."""
    from triton.runtime import KernelInterface

    usual = KernelInterface.__getitem__

    def with_grid(kernel: Any, grid: Any) -> Any:
        def launch(*args: Any, **kwargs: Any) -> Any:
            is_fake = any(map(_torch.tensors.is_fake, tensors_in((args, kwargs))))
            return None if is_fake else usual(kernel, grid)(*args, **kwargs)

        return launch

    with mock.patch.object(KernelInterface, "__getitem__", with_grid), _torch.dry_runs.guessing(like, guess):
        yield


@torch.library.register_fake(opaque_ops.kernel, lib=library)
def _(operands: list[Tensor], call: str) -> list[Tensor]:
    with launching_nothing(operands[0]):
        run = OpaqueRun(read_call(call), operands)
    found = *run.results, *run.saved
    return [new_handle(), *(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in found)]


def _forward(operands: list[Tensor], call: str) -> list[Tensor]:
    floats = [one for one in operands if one.is_floating_point()]
    users, handle = [*map(storage_users, floats)], new_handle()
    with _torch.attention.outside_operator():
        run = OpaqueRun(read_call(call), operands)
    found = *run.results, *run.saved
    # A kernel that has kept a tensor in another way than by saving it might find that memory reused.
    if users == [*map(storage_users, floats)] and not any(map(_torch.tensors.has_aliases, found)):
        run.tape.attach_to(handle)
    return [handle, *found]


def _backward(operands: list[Tensor], text: str, saved: list[Tensor], upstreams: list[Tensor | None]) -> list[Tensor]:
    call, (handle, *saved) = read_call(text), saved
    with _torch.attention.outside_operator(), torch.no_grad():
        if (tape := Tape.take_from(handle)) is None:
            run = OpaqueRun(call._replace(overwritten=tuple(range(len(operands)))), operands)
            tape, saved = run.tape, run.saved
        owners = [*operands, *saved]
        tape.saved[:] = [x if isinstance(x, Tensor) else owners[x[0]].detach().clone().view(x[1]) for x in tape.saved]
        gradients = tape.play([None if one is None else one.clone() for one in upstreams])
        taken = set[int]()
        return [_like(operands[at], gradient, taken) for at, gradient in zip(call.trained, gradients)]


def _like(operand: Tensor, gradient: Tensor | None, taken: set[int]) -> Tensor:
    if gradient is None:
        return torch.zeros_like(operand)
    if gradient.stride() == torch.empty_like(operand, device="meta").stride():
        return _own(gradient, taken)
    return torch.empty_like(operand).copy_(gradient)


library.impl("opaque_kernel", _forward, "CompositeExplicitAutograd")
library.impl("opaque_kernel_backward", _backward, "CompositeExplicitAutograd")
