"""Which compiled calls and module calls are running, and what `torch.compile` has done to a module.

A compiled call is a scope of ours. Module calls are read from Python's frames, since any module counts, also one that
holds no shard. Only a global hook could open a scope for those, and it would slow down every module of the process.
"""

from __future__ import annotations

import bisect
import dis
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import torch._dynamo.external_utils
from torch import nn
from torch._dynamo.eval_frame import OptimizeContext, OptimizedModule, skip_code

from yafsdp_compile._torch.autograd import backward_id
from yafsdp_compile._torch.dynamo import backend_behind

COMPILED_CALL = "_compiled_call_impl"
_MODULE_CALL = nn.Module._call_impl.__code__


class _Running(threading.local):
    def __init__(self) -> None:
        # Outermost first: what was compiled, the frame of its call, and what is to run when that returns.
        self.calls: list[tuple[Any, FrameType, list[Callable[[], None]]]] = []


_running = _Running()
_scoped: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


@functools.cache
def scope_compiled_calls() -> None:
    """For all that is compiled from now on. Inductor's own calls are left alone, since they cannot read a weight."""
    usual = OptimizeContext.__call__

    def compile_scoped(context: Any, given: Any) -> Any:
        compiled, (backend, arguments) = usual(context, given), backend_behind(context.callback)
        # A module's wrapper has come back here for its forward.
        if not inspect.isfunction(compiled) or isinstance(backend, torch._TorchCompileInductorWrapper):
            return compiled
        function = inspect.unwrap(given, stop=inspect.ismethod)
        return _in_scope(compiled, unwrap(getattr(function, "__self__", function)), backend, arguments)

    OptimizeContext.__call__ = compile_scoped  # type: ignore[method-assign,assignment]


def _in_scope(compiled: Callable[..., Any], target: Any, *how: Any) -> Callable[..., Any]:
    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        calls = _running.calls
        calls.append((target, sys._getframe(), []))
        try:
            result = compiled(*args, **kwargs)
        finally:
            callbacks = calls.pop()[2]
        for callback in callbacks:
            callback()
        return result

    skip_code(call.__code__)  # type: ignore[attr-defined]
    # torch takes a function for a compiled one only if it carries its own id.
    vars(call).update(_torchdynamo_wrapper_id=id(call), _yafsdp_usual=compiled, _yafsdp_compiled=(target, how))
    _scoped[id(call)] = call
    return call


def compiled_calls() -> list[tuple[Any, list[nn.Module]]]:
    """Of each that is running, outermost first: what was compiled, and the modules that are calling it."""
    return [(target, module_calls(frame)) for target, frame, _ in _running.calls]


def module_calls(start: FrameType | None = None) -> list[nn.Module]:
    """The modules that are being called, outermost first."""
    return [frame.f_locals["self"] for frame in _frames(start) if frame.f_code is _MODULE_CALL][::-1]


def after_outermost_call(callback: Callable[[], None]) -> nn.Module | None:
    """Has the outermost call run `callback` as it returns, if it is compiled. Else gives the module that is called."""
    _, frame, callbacks = _running.calls[0] if _running.calls else (None, None, [])
    for module in module_calls(frame):
        if not isinstance(module, OptimizedModule):
            return module
    callbacks.append(callback)
    return None


def outermost_call() -> object:
    """An object that stays the same throughout the outermost module call, and is new outside any."""
    # It is mostly outside the compiled call, whose many frames can then be skipped.
    calls = _running.calls
    frame = (_outermost_module_call(calls[0][1]) if calls else None) or _outermost_module_call(sys._getframe(1))
    # A frame's id is reused once it returns, and to hold it would keep the batch alive. A mark in it dies with it.
    return object() if frame is None else frame.f_locals.setdefault("<yafsdp>", object())


def model_is_running() -> bool:
    return backward_id() is not None or _outermost_module_call(sys._getframe(1)) is not None or _is_in_forward()


def watches_backward() -> bool:
    """Whether this is code that autograd has called, other than a module's forward that it runs again."""
    return backward_id() is not None and not _is_in_forward()


def _is_in_forward() -> bool:
    # Someone may call `forward` itself.
    forwards = (frame for frame in _frames() if frame.f_code.co_name == "forward")
    return any(isinstance(frame.f_locals.get("self"), nn.Module) for frame in forwards)


def _outermost_module_call(frame: FrameType | None) -> FrameType | None:
    """It runs before each block, so it spares itself a generator."""
    found = None
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            found = frame
        frame = frame.f_back
    return found


def _frames(start: FrameType | None = None) -> Iterator[FrameType]:
    frame: FrameType | None = start or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def attribute_taken_next(getter: str) -> str | None:
    """In `module.weight.device`, the name "device", if the innermost function called `getter` is finding `weight`.

    The tensor is then dropped at once, so it need not have values. Only the caller's bytecode can tell that.
    """
    frame = next(frame for frame in _frames() if frame.f_code.co_name == getter)
    while (frame := frame.f_back) is not None:  # type: ignore[assignment]
        current, following = _instructions_at(frame.f_code, frame.f_lasti)
        if current.opname != "LOAD_ATTR" or following.opname not in ("LOAD_ATTR", "LOAD_METHOD", "RETURN_VALUE"):
            return None
        # A property may hand the weight on, as those of PEFT's layers do.
        if following.opname != "RETURN_VALUE":
            return following.argval
    return None


@functools.lru_cache(4096)
def _instructions_at(code: CodeType, offset: int) -> tuple[dis.Instruction, dis.Instruction]:
    real = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    position = max(bisect.bisect(real, offset, key=lambda one: one.offset) - 1, 0)
    return real[position], real[min(position + 1, len(real) - 1)]


def has_composable_checkpoint(module: nn.Module) -> bool:
    origins = (getattr(hook, "__module__", None) for hook in module._forward_pre_hooks.values())
    return "torch.distributed._composable.checkpoint_activation" in origins


def forward_hooks(module: nn.Module) -> dict[int, Any]:
    return module._forward_hooks


def drop_forward_hooks(module: nn.Module, home: str) -> None:
    """Those whose functions come from the Python module of that name."""
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "__module__", None) == home]:
            del hooks[key]
            module._forward_hooks_always_called.pop(key, None)


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def unwrap(module: nn.Module) -> nn.Module:
    while isinstance(module, OptimizedModule):
        module = module._orig_mod
    return module


def plain_name(path: str) -> str:
    """The name of a module or a parameter, without the wrappers of `torch.compile`."""
    return ".".join(part for part in path.split(".") if part != "_orig_mod")


def backend_of(module: nn.Module) -> Any:
    """The backend function that `torch.compile(module)` or `module.compile()` was given, if any."""
    if isinstance(module, OptimizedModule):
        return backend_behind(module.dynamo_ctx.callback)[0]
    cells = _compiled_with(module)
    return backend_behind(cells["callback"].cell_contents)[0] if "callback" in cells else None


def _compiled_with(module: nn.Module) -> dict[str, Any]:
    call: Any = vars(module).get(COMPILED_CALL)
    while hasattr(call, "_yafsdp_usual"):
        call = call._yafsdp_usual
    return dict(zip(call.__code__.co_freevars, call.__closure__ or ())) if call else {}


def compiled_modules() -> dict[nn.Module, tuple[Any, dict[str, Any]]]:
    """Those whose calls are scopes, each with the backend and its arguments from the latest `torch.compile`."""
    found = (call._yafsdp_compiled for call in _scoped.values())
    return {target: how for target, how in found if isinstance(target, nn.Module)}


def options_of(model: nn.Module) -> Any:
    """The first `options` that the model or a part of it was compiled with, if any."""
    options = {module: arguments.get("options") for module, (_, arguments) in compiled_modules().items()}
    return next(filter(None, map(options.get, model.modules())), None)


def compile_in_place(module: nn.Module, **settings: Any) -> None:
    """Like `module.compile`, which leaves torch's own modules, such as a `Sequential`, untraced."""
    module._compiled_call_impl = torch.compile(_traceable_call(module), **settings)


def compile_as_wrapped(wrapper: nn.Module) -> None:
    """Compiles the module inside a wrapper of `torch.compile` in place, with the wrapper's backend and options."""
    if isinstance(wrapper, OptimizedModule) and backend_of(module := unwrap(wrapper)) is None:
        module._compiled_call_impl = wrapper.dynamo_ctx(_traceable_call(module))


def trace_first(module: nn.Module, is_due: Callable[[Any], bool], first: Callable[[Any], None]) -> None:
    """Has the graph of a compiled module begin with `first`, in calls that are due. Both are given the keywords."""
    usual, plain = vars(module)[COMPILED_CALL], module._call_impl
    if vars(usual).get("_yafsdp_first") is first:
        return

    @functools.wraps(plain)
    def traced(*args: Any, **kwargs: Any) -> Any:
        first(kwargs)
        return plain(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        return (compiled if is_due(kwargs) else usual)(*args, **kwargs)

    compiled = _compiled_with(module)["self"].cell_contents(traced)
    vars(call).update(_yafsdp_usual=usual, _yafsdp_first=first)
    vars(module)[COMPILED_CALL] = call


def before_one_call(module: nn.Module, is_due: Callable[[], bool], callback: Callable[..., None]) -> None:
    """Calls `callback` with the arguments of the first call that is due. Dynamo would trace a hook."""
    # A wrapper would pass a new attribute on to its module.
    own = vars(module)
    usual = own.get(COMPILED_CALL)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_dynamo_compiling() and is_due():
            own[COMPILED_CALL] = usual
            callback(*args, **kwargs)
        return (usual or module._call_impl)(*args, **kwargs)

    vars(call)["_yafsdp_usual"], own[COMPILED_CALL] = usual, call


def _traceable_call(module: nn.Module) -> Callable[..., Any]:
    is_torchs = type(module).forward.__module__.startswith("torch.")
    return torch._dynamo.external_utils.wrap_inline(module._call_impl) if is_torchs else module._call_impl
