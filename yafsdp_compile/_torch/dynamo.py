"""Dynamo."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from unittest import mock

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo import convert_frame, eval_frame
from torch._dynamo.eval_frame import set_code_exec_strategy, skip_code
from torch._dynamo.exc import BackendCompilerFailed, unimplemented
from torch._dynamo.side_effects import SideEffects
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._dynamo.utils import get_current_node
from torch._dynamo.variables import TensorVariable, VariableTracker
from torch._guards import CompileContext, TracingContext, detect_fake_mode, tracing
from torch._logging import trace_structured
from torch.fx import GraphModule, Node
from torch.utils._contextlib import context_decorator
from torch.utils._python_dispatch import _disable_current_modes

from yafsdp_compile._torch.tensors import is_users_attribute

__all__ = ["detect_fake_mode", "skip_code"]

F = TypeVar("F", bound=Callable[..., Any])


def like_torchs_own(forward: Any) -> Any:
    """Dynamo inlines the result and starts no graph in it, yet `torch.compile(module)` traces it.

    That takes a function from one of torch's own files, and its decorator for contexts is the plainest.
    """
    skip_code(forward.__code__)
    return context_decorator(lambda: contextlib.nullcontext(), forward)


def never_traced(function: F) -> F:
    """For what autograd calls, perhaps in a compiled function. Unlike `torch.compiler.disable`, it costs nothing."""
    set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))
    return function


def start_no_graph_in(function: Any, or_below: bool = False) -> None:
    """Nor in its decorators. Dynamo still traces it as a part of its caller."""
    while inspect.isfunction(function):
        inner = getattr(function, "__wrapped__", None)
        # Other functions share a decorator's code.
        never_traced(function) if or_below and inner is None else skip_code(function.__code__)
        function = inner


def dynamo_is_running() -> bool:
    return CompileContext.try_get() is not None


def dynamo_is_propagating() -> bool:
    """Whether Dynamo is calling a function on fake tensors, to learn what it returns."""
    return get_current_node() is not None


@contextlib.contextmanager
def weights_as_parameters(parameter_behind: Callable[[Node], Node | None]) -> Iterator[None]:
    """A context in which a tensor that stands for a parameter has the user's attributes of that, with their guards.

    Dynamo breaks its graph where `.grad` of such a tensor is read. It would make the value up.
    """
    # Before 2.13 Dynamo looks for this handler, but has none.
    usual_grad = TensorVariable.method_attr_grad if torch.__version__ >= "2.13" else lambda *_: None
    usual_get, usual_has = TensorVariable.dynamic_getattr, TensorVariable.call_obj_hasattr
    usual_store = SideEffects.store_attr

    def owner(variable: Any, name: str) -> Any:
        if not isinstance(variable, TensorVariable) or (node := parameter_behind(variable.proxy.node)) is None:
            return None
        # Within a checkpoint, the node is not the graph's own input, but has its value.
        value, inputs = node.meta["example_value"], InstructionTranslator.current_tx().output.input_source_to_var
        tensors = (one for one in inputs.values() if isinstance(one, TensorVariable))
        found = (one for one in tensors if one.proxy.node.meta["example_value"] is value)
        return next(found, None) if is_users_attribute(type(value), name) else None

    def grad(variable: Any, tx: Any) -> Any:
        if parameter_behind(variable.proxy.node) is not None:
            unimplemented(gb_type="A weight's .grad is read", context="", explanation="No graph has it.", hints=[])
        return usual_grad(variable, tx)

    def forwarding(builtin: Any, usual: Any) -> Any:
        def method(variable: Any, tx: Any, name: str) -> Any:
            if (parameter := owner(variable, name)) is None:
                return usual(variable, tx, name)
            function, constant = (VariableTracker.build(tx, one) for one in (builtin, name))
            return function.call_function(tx, [parameter, constant], {})

        return method

    def store(effects: Any, variable: Any, name: str, *args: Any, **kwargs: Any) -> None:
        parameter = owner(variable, name)
        usual_store(effects, variable if parameter is None else parameter, name, *args, **kwargs)

    reads = {"dynamic_getattr": forwarding(getattr, usual_get), "call_obj_hasattr": forwarding(hasattr, usual_has)}
    with (
        mock.patch.multiple(TensorVariable, **reads),
        mock.patch.object(TensorVariable, "method_attr_grad", grad, create=torch.__version__ < "2.13"),
        mock.patch.object(SideEffects, "store_attr", store),
    ):
        yield


def sizes_start_dynamic() -> bool:
    return not torch._dynamo.config.assume_static_by_default


def allow_fallback() -> None:
    """Lets Dynamo run a frame eagerly if AOTAutograd cannot trace it, which `allow_in_graph` has turned off."""
    InstructionTranslator.current_tx().output.has_user_defined_allowed_in_graph = False


def allow_another_recompile(count: int = 1) -> None:
    """At its limit, Dynamo runs the model eagerly.

    An assignment holds only in its own thread, and on a GPU autograd recomputes in another. That one sees the default.
    """
    config: Any = torch._dynamo.config
    wanted = config.recompile_limit + count
    config._config["recompile_limit"].default += count
    if config.recompile_limit < wanted:
        config.recompile_limit = wanted


def forget_graphs() -> None:
    """Has every frame traced again. Unlike `torch.compiler.reset`, it keeps what is known to have dynamic shapes."""
    for code in filter(None, [reference() for reference in convert_frame.input_codes.seen]):
        if eval_frame._debug_get_cache_entry_list(code):
            eval_frame.reset_code(code)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad():
        yield


def detach_dynamo_graph(module: GraphModule) -> torch.fx.Graph:
    """Gives `module` a copy of its graph. Dynamo still needs the inputs of the original to call the result."""
    old, new = module.graph, torch.fx.Graph()
    copies: dict[Node, Node] = {}
    for node in old.nodes:
        copies[node] = new.node_copy(node, copies.__getitem__)
        if node.op == "placeholder":
            copies[node]._dynamo_source = getattr(node, "_dynamo_source", None)  # type: ignore[attr-defined]
    module.graph = new
    return new


def add_dynamo_input(module: GraphModule, name: str, value: Tensor) -> Node:
    with module.graph.inserting_before(next(iter(module.graph.nodes))):
        node = module.graph.placeholder(name)
    node.meta["example_value"] = value
    node._dynamo_source = None  # type: ignore[attr-defined]
    return node


def backend_behind(callback: Any) -> tuple[Any, dict[str, Any]]:
    """The backend inside any of Dynamo's wrappers, and the `mode` and `options` that it gets."""
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return (callback.compiler_fn, callback.kwargs) if type(callback) is torch._TorchCompileWrapper else (callback, {})


def around_tracing(backend: Any, context: Callable[..., contextlib.AbstractContextManager[Any]]) -> None:
    """Has Dynamo work on each frame for `backend` inside `context(variables, **arguments)`.

    What that raises is the backend's.
    """
    usual = convert_frame._compile
    variables, place = map([*inspect.signature(usual).parameters].index, ("locals", "compiler_fn"))

    @functools.wraps(usual)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        found, arguments = backend_behind(args[place])
        with contextlib.ExitStack() as stack:
            try:
                if found is backend:
                    stack.enter_context(context(args[variables], **arguments))
            except Exception as error:
                raise BackendCompilerFailed(backend, error, None) from None
            return usual(*args, **kwargs)

    convert_frame._compile = compile_frame


def tracing_modules(side_effects: bool) -> Any:
    """A context in which Dynamo also guards that a module has no hooks, and so notices the first.

    With `side_effects`, it traces a checkpointed region that has them. Backward does not repeat them.
    """
    settings = {"skip_fwd_side_effects_in_bwd_under_checkpoint": True} if side_effects else {}
    return torch._dynamo.config.patch({"skip_nnmodule_hook_guards": False, **settings})


def tracing_selections() -> Any:
    """A context in which indexing by a mask does not break the graph."""
    return torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)


def without_saving_hooks() -> Any:
    """A context for running fake tensors. A checkpoint around the compiled call would count what they save."""
    return torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()


@contextlib.contextmanager
def quick_tracing() -> Iterator[None]:
    """Tracing makes millions of objects that stay alive, and each full collection would walk them all."""
    usual = gc.get_threshold()
    gc.set_threshold(usual[0] and 1_000_000, *usual[1:])
    try:
        # Guards in Python are parsed and printed again, one for each use of a shared object, such as the mesh.
        with torch._dynamo.config.patch(use_lamba_guard_for_object_aliasing=False):
            yield
    finally:
        gc.set_threshold(*usual)


def later_tracing() -> Callable[[], Any]:
    """Gives a context in which AOTAutograd can trace a graph of the present compilation again."""
    mode = detect_fake_mode()
    return lambda: tracing(TracingContext(mode))


def log_artifact(name: str, text: Callable[[], str]) -> None:
    """Adds to the `TORCH_TRACE` log, if there is one."""
    trace_structured("artifact", metadata_fn=lambda: {"name": name, "encoding": "string"}, payload_fn=text)
