"""The autograd engine."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._functorch._aot_autograd.descriptors import PlainAOTOutput, TangentAOTInput
from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta, ViewAndMutationMeta
from torch.fx import Graph
from torch.nn.modules._functions import BackwardHookFunction
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, transform_subclass

_HOOK_NODES = torch._C._functions.AccumulateGrad, BackwardHookFunction._backward_cls  # type: ignore[attr-defined]


def backward_id() -> int | None:
    """Identifies the backward pass that this thread is running, if any."""
    task = torch._C._current_graph_task_id()
    return None if task < 0 else task


def backward_fills_grads() -> bool:
    """True in a plain `backward()`; false in `autograd.grad` and in `backward(inputs=...)`."""
    return torch.autograd._is_checkpoint_valid()


def will_run(node: Any) -> bool:
    """Whether the backward that is running needs this node."""
    return torch._C._will_engine_execute_node(node)


def is_returned(parameter: Tensor) -> bool:
    """Whether the running `autograd.grad` returns the gradient of this leaf. torch raises in just that case."""
    try:
        with torch.enable_grad():
            will_run(torch.autograd.graph.get_gradient_edge(parameter).node)
    except RuntimeError:
        return True
    return False


def runs_parameter_hook() -> bool:
    """Whether autograd is at a module's backward hook or a gradient's accumulator, where nothing is recomputed."""
    return type(torch._C._current_autograd_node()) in _HOOK_NODES


def hooked_successors(node: Any) -> list[int]:
    """The positions of the next nodes that have hooks."""
    successors = enumerate(successor for successor, _ in node.next_functions)
    return [i for i, one in successors if one and (_hooks(one.register_prehook) or _hooks(one.register_hook))]


def _hooks(register: Callable[..., Any]) -> dict[int, Any]:
    """All of a node's hooks of one kind share a dictionary, to which only a handle leads."""
    handle = register(print)
    del (hooks := handle.hooks_dict_ref())[handle.id]
    return hooks


def copy_hooks(source: Tensor, target: Tensor) -> None:
    """Those of a parameter, and of its gradient's accumulator."""
    for hook in (source._backward_hooks or {}).values():
        target.register_hook(hook)
    for hook in (source._post_accumulate_grad_hooks or {}).values():
        target.register_post_accumulate_grad_hook(hook)
    if not source.requires_grad or type(source) is not torch.nn.Parameter or source.is_inference():
        return
    old: Any = torch.autograd.graph.get_gradient_edge(source).node
    for register in ("register_prehook", "register_hook"):
        for hook in _hooks(getattr(old, register)).values():
            new = old.metadata["successor"] = torch.autograd.graph.get_gradient_edge(target).node
            getattr(new, register)(hook)


next_node_number = torch._C._autograd._get_sequence_nr


def compiled_node(outputs: Any, first: int) -> Any:
    """The node that AOTAutograd has just made for these outputs, or for their bases. Its number is from `first` on."""
    nodes = [output.grad_fn for output in outputs if isinstance(output, Tensor)]
    for node in nodes:
        if node is not None and node._sequence_nr() >= first:
            kind = getattr(node, "_forward_cls", None)
            if isinstance(getattr(kind, "metadata", None), ViewAndMutationMeta):
                return node
            nodes += [successor for successor, _ in node.next_functions]
    return None


def tangent_positions(node: Any) -> list[int]:
    """Which of the gradients that reach a compiled node its backward graph takes, in order."""
    facts = node._forward_cls.metadata
    mutated = [facts.input_info[index] for index in facts.mutated_inp_runtime_indices]
    taken = [one.mutates_data and one.requires_grad for one in mutated]
    taken += [
        one.output_type in (OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view)
        and issubclass(one.raw_type, Tensor)
        and getattr(one, "requires_grad_for_backward", one.requires_grad)
        for one in facts.output_info
    ]
    return [position for position, is_taken in enumerate(taken + [True] * facts.num_intermediate_bases) if is_taken]


def has_subclass_tangents(node: Any) -> bool:
    """Whether AOTAutograd takes any of a compiled node's gradients apart."""
    return any(type(one) is not PlainTensorMeta for one in node._forward_cls.metadata.subclass_tangent_meta)


def fill_subclass_gradients(node: Any, outputs: Sequence[Any], note: Callable[[Sequence[Any]], None]) -> None:
    """Has a node's backward `note` its gradients, and then take an empty subclass for one that is `None`.

    autograd would make plain zeros, which AOTAutograd refuses, and no hook may replace `None`.
    """
    own: Any = (one for one in outputs if getattr(one, "grad_fn", None) is node and is_traceable_wrapper_subclass(one))
    empty = {
        one.output_nr: transform_subclass(
            one.detach(), lambda _, part: part.new_empty(()).expand(part.shape) if isinstance(part, Tensor) else part
        )
        for one in own
    }
    this, kind = weakref.ref(node), type(node)

    def filled(gradients: list[Any]) -> list[Any]:
        note(gradients)
        gradients[:] = [empty.get(place) if one is None else one for place, one in enumerate(gradients)]
        return gradients

    node.apply = lambda *gradients: kind.apply(this(), *filled([*gradients]))
    node.apply_boxed = lambda gradients: kind.apply_boxed(this(), filled(gradients))


def tangent_inputs(backward: Graph) -> dict[Any, list[int]]:
    """For AOTAutograd's description of each gradient that a backward graph takes, the positions of its tensors."""
    found: dict[Any, list[int]] = {}
    for place, node in enumerate(backward.find_nodes(op="placeholder")):
        description = node.meta.get("desc")
        while hasattr(description, "base"):
            description = description.base
        if type(description) is TangentAOTInput and isinstance(node.meta.get("val"), Tensor):
            found.setdefault(description, []).append(place)
    return found


def output_place(tangent: Any) -> int | None:
    """The output that a described gradient is for, or the first that is a view of its tensor."""
    output = getattr(tangent.output, "base_of", tangent.output)
    return output.idx if type(output) is PlainAOTOutput else None


def subclass_parts(backward: Graph) -> list[int]:
    """The positions of the results of a backward graph that AOTAutograd puts together into subclasses."""
    return [
        place for place, description in enumerate(backward.output_node().meta["desc"]) if hasattr(description, "base")
    ]


def withhold_gradients(parts: Sequence[Any]) -> None:
    """Has the node that is running give `None` for each subclass that is made of these tensors alone."""
    known = set(map(id, parts))

    def is_withheld(one: Any) -> bool:
        if not hasattr(one, "__tensor_flatten__"):
            return id(one) in known
        inner = (getattr(one, name) for name in one.__tensor_flatten__()[0])
        return all(is_withheld(part) for part in inner if isinstance(part, Tensor))

    def withhold(gradients: Sequence[Any], _: Any) -> Any:
        handle.remove()
        return tuple(None if is_withheld(one) else one for one in gradients)

    handle = torch._C._current_autograd_node().register_hook(withhold)


def before_double_backward(hook: Callable[..., None]) -> None:
    """For the compiled node that is running. Under `create_graph`, AOTAutograd puts one that raises behind it."""

    def attach(gradients: Any, _: Any) -> None:
        for node in {one.grad_fn for one in gradients if one is not None and one.grad_fn is not None}:
            node.register_prehook(hook)

    if torch._C._autograd._get_current_graph_task_keep_graph() and (node := torch._C._current_autograd_node()):
        node.register_hook(attach)


def is_transformed() -> bool:
    """Whether `torch.func`, forward-mode differentiation or TorchScript's tracer is in effect."""
    dual = torch.autograd.forward_ad._current_level >= 0
    return dual or torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()


def autocast_dtype(device: str) -> torch.dtype | None:
    """What autocast casts to on this kind of device, if it is on."""
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def current_modes(device: torch.device) -> Callable[[], Any]:
    """Gives a context with the present modes of gradients and of autocast."""
    grad, kind = torch.is_grad_enabled(), device.type
    cast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    @contextlib.contextmanager
    def modes() -> Iterator[None]:
        with torch.set_grad_enabled(grad), torch.autocast(*cast):
            yield

    return modes


def may_hook_saved_tensors() -> bool:
    """Not under `torch.func`, which forbids it, nor under other hooks, which new ones would hide."""
    hooks: Any = torch._C._autograd
    return hooks._saved_tensors_hooks_is_enabled() and hooks._top_saved_tensors_default_hooks(True) is None


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def run_as_number(node: Any, number: int) -> None:
    """Of the nodes that are ready, backward runs that with the highest number."""
    node._set_sequence_nr(number)


def profiler_enabled() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


set_grad_enabled = torch._C._set_grad_enabled
