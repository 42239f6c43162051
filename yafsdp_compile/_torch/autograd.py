"""The autograd engine."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch.fx import Graph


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


def runs_parameter_hook() -> bool:
    """Whether autograd is at a module's backward hook or a gradient's accumulator, where nothing is recomputed."""
    return type(torch._C._current_autograd_node()).__name__ in ("AccumulateGrad", "BackwardHookFunctionBackward")


def held_successors(node: Any) -> list[int]:
    """The positions of the next nodes that someone's code refers to.

    Nothing lists the hooks of a node. But a gradient's accumulator keeps them only while it is referred to.
    """
    return [position for position, count in enumerate(_references(node)) if count > _USUAL_REFERENCES]


def _references(node: Any) -> list[int]:
    return [*map(sys.getrefcount, [successor for successor, _ in node.next_functions])]


# Now, because the first backward may ask from inside an operator, where autograd is off.
with torch.inference_mode(False), torch.enable_grad():
    _USUAL_REFERENCES = _references(torch.zeros((), requires_grad=True, device="cpu").neg().grad_fn)[0]


def copy_accumulator_hooks(source: Tensor, target: Tensor) -> None:
    old: Any = torch.autograd.graph.get_gradient_edge(source).node
    for register in ("register_prehook", "register_hook"):
        # All hooks of a kind share one dictionary, to which only a handle leads.
        with getattr(old, register)(print) as handle:
            hooks = handle.hooks_dict_ref()
        for hook in hooks.values():
            new = old.metadata["successor"] = torch.autograd.graph.get_gradient_edge(target).node
            getattr(new, register)(hook)


next_node_number = torch._C._autograd._get_sequence_nr


def compiled_node(outputs: Any, first: int) -> Any:
    """The node that AOTAutograd has just made for these outputs, or for their bases. Its number is from `first` on."""
    nodes = [output.grad_fn for output in outputs if isinstance(output, Tensor)]
    for node in nodes:
        if node is not None and node._sequence_nr() >= first:
            if type(node).__name__ == "CompiledFunctionBackward":
                return node
            nodes += [successor for successor, _ in node.next_functions]
    return None


def tangent_positions(node: Any) -> list[int]:
    """Which of the gradients that reach a compiled node its backward graph takes, in order."""
    facts = node._forward_cls.metadata
    mutated = [facts.input_info[index] for index in facts.mutated_inp_runtime_indices]
    taken = [one.mutates_data and one.requires_grad for one in mutated]
    taken += [
        one.output_type.name in ("non_alias", "unsafe_view_alias", "custom_function_view")
        and issubclass(one.raw_type, Tensor)
        and getattr(one, "requires_grad_for_backward", one.requires_grad)
        for one in facts.output_info
    ]
    return [position for position, is_taken in enumerate(taken + [True] * facts.num_intermediate_bases) if is_taken]


def has_subclass_tangents(node: Any) -> bool:
    """Whether AOTAutograd takes any of a compiled node's gradients apart."""
    return any(type(one).__name__ != "PlainTensorMeta" for one in node._forward_cls.metadata.subclass_tangent_meta)


def tangent_inputs(backward: Graph) -> dict[Any, list[int]]:
    """For AOTAutograd's description of each gradient that a backward graph takes, the positions of its tensors."""
    found: dict[Any, list[int]] = {}
    for place, node in enumerate(backward.find_nodes(op="placeholder")):
        description = node.meta.get("desc")
        while hasattr(description, "base"):
            description = description.base
        if type(description).__name__ == "TangentAOTInput" and isinstance(node.meta.get("val"), Tensor):
            found.setdefault(description, []).append(place)
    return found


def output_place(tangent: Any) -> int | None:
    """The output that a described gradient is for, or the first that is a view of its tensor."""
    output = getattr(tangent.output, "base_of", tangent.output)
    return output.idx if type(output).__name__ == "PlainAOTOutput" else None


def returns_subclasses(backward: Graph) -> bool:
    """Whether AOTAutograd puts some of a backward graph's results together again."""
    return any(hasattr(description, "base") for description in backward.output_node().meta["desc"])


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


def run_last_in_backward(output: Tensor) -> None:
    output.grad_fn._set_sequence_nr(0)  # type: ignore[union-attr]


def profiler_enabled() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


set_grad_enabled = torch._C._set_grad_enabled
