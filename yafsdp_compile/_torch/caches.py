"""AOTAutograd's cache, with a value of ours stored beside each graph's code."""

from __future__ import annotations

import contextlib
import copy
import functools
import hashlib
import pickle
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch._functorch import config
from torch._inductor import utils

from yafsdp_compile._torch.tensors import has_aliases

# Takes a list of arguments, which it may empty.
Boxed = Callable[[list[Any]], Any]
_SWITCHES = "enable_autograd_cache", "enable_remote_autograd_cache", "bundled_autograd_cache"
_open: list[Cache] = []


@dataclass
class Cache:
    """Without a `key`, nothing is stored or loaded. `connect(value, code)` makes what AOTAutograd calls."""

    key: str | None
    connect: Callable[[Any, Boxed], Boxed]

    def hold(self, value: Any, code: Any) -> Boxed:
        return _held_type()(value, code, self.connect(value, code))

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        # Only a bundled entry can hold more than Inductor's key, and it is written once backward is compiled.
        settings = {"bundled_autograd_cache": True, "force_non_lazy_backward_lowering": True}
        if self.key is None:
            # This leaves Inductor's own cache on, which bundling would not.
            settings |= dict.fromkeys(_SWITCHES, False)
        _open.append(self)
        try:
            with config.patch(settings):
                yield
        finally:
            _open.pop()


def bypass(reason: str) -> NoReturn:
    """While torch makes a graph's key, has it compile that graph without the cache."""
    from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache

    raise BypassAOTAutogradCache(reason)


def make_own(inputs: list[Any], position: int) -> None:
    """Copies an input of a backward if anything else can still reach its memory, so that code may write over it.

    Only the counts of references can tell, and always to copy would add the size of the logits to the peak.
    """

    # Whoever holds the tensor itself then counts as another user of its storage.
    alias = inputs[position] = inputs[position].detach()
    storage = alias.untyped_storage()
    is_held = has_aliases(alias) or sys.getrefcount(storage) > _usual_references()
    if is_held or (alias.is_cpu and storage.is_shared()):
        inputs[position] = utils.clone_preserve_strides(alias)


@functools.cache
def _usual_references() -> int:
    tensor = torch.empty(1, device="cpu")
    storage = tensor.untyped_storage()
    return sys.getrefcount(storage)


def _load(digest: bytes, content: bytes) -> Any:
    """torch counts an entry that fails to unpickle as a miss."""
    if hashlib.sha256(content).digest() != digest:
        raise pickle.UnpicklingError("The entry is damaged.")
    value, code, donated = pickle.loads(content)
    return _held_type()(value, code, None, donated)


@functools.cache
def _held_type() -> Any:
    from torch._C._autograd import _get_current_graph_task_keep_graph as keeps_graph
    from torch._functorch._aot_autograd.aot_autograd_result import BundledOutputCodeLoadable
    from torch._inductor.output_code import OutputCode

    class Held(OutputCode):
        """Its code may write over the inputs at the positions `donated`."""

        def __init__(self, value: Any, code: Any, run: Any, donated: tuple[int, ...] = ()) -> None:
            self.value, self.code, self.run, self.donated = value, code, run, donated
            self._boxed_call = True

        def __call__(self, inputs: Any) -> Any:
            if self.donated and keeps_graph():
                for position in self.donated:
                    inputs[position] = utils.clone_preserve_strides(inputs[position])
            return self.run(inputs)

        def __copy__(self) -> Held:
            return Held(self.value, self.code, self.run, self.donated)

        def prepare_for_serialization(self) -> None:
            self.code = copy.copy(self.code)
            self.code.prepare_for_serialization()

        def __reduce__(self) -> Any:
            content = pickle.dumps((self.value, self.code, self.donated))
            return _load, (hashlib.sha256(content).digest(), content)

        def post_compile(self, example_inputs: Any, constants: Any, graph_kwargs: Any) -> None:
            loadable = BundledOutputCodeLoadable(self.code)
            self.code = loadable.post_compile(loadable.load(example_inputs), graph_kwargs)
            self.run = _open[-1].connect(self.value, self.code)

        def set_triton_bundle(self, triton_bundle: Any) -> None:
            self.code.set_triton_bundle(triton_bundle)

    return Held
