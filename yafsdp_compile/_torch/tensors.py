"""Modules and tensors."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import torch._dynamo
from torch import Tensor, nn
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as wraps_others
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

__all__ = ["is_fake", "tree_flatten", "tree_leaves", "tree_map_only", "wraps_others"]


# What Dynamo records for `functional.pad`.
pad = torch._C._nn.pad
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_div_ = torch._foreach_div_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_
# Keys of a module's attributes.
PARAMETERS, CHILDREN = "_parameters", "_modules"
_TORCHS_NOTES = "__", "_is_param", "_dynamo_", "_has_dynamo_", "_specialize_on"


def is_operator(target: Any) -> bool:
    return hasattr(target, "_schema")


def schema(operator: Any) -> Any:
    return operator._schema


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def is_marked_parameter(tensor: Tensor) -> bool:
    """What `isinstance(tensor, nn.Parameter)` says of a subclass, more quickly."""
    return getattr(tensor, "_is_param", False)


def is_users_attribute(kind: type, name: str) -> bool:
    """Whether it is neither of this class of tensors, nor a note that torch leaves on a parameter."""
    return not hasattr(kind, name) and not name.startswith(_TORCHS_NOTES)


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def refresh_rnn(module: Any) -> None:
    """An RNN keeps a second list of its parameters."""
    if isinstance(module, nn.RNNBase):
        module._flat_weights = [module._parameters.get(name) for name in module._flat_weights_names]


def versions(tensors: Iterable[Tensor | None]) -> list[int]:
    return [-1 if tensor is None else tensor._version for tensor in tensors]


def version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def version_counter(tensor: Tensor) -> Tensor:
    """An empty tensor that shares the version of `tensor`, and does not keep its memory alive."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """What an operator writes to."""
    found = []
    for place, name in _written_arguments(operator):
        if (value := args[place] if place < len(args) else kwargs.get(name)) is not None:
            found += value if isinstance(value, list) else [value]
    return found


@functools.cache
def _written_arguments(operator: Any) -> list[tuple[int, str]]:
    arguments = () if torch.Tag.inplace_view in operator.tags else operator._schema.arguments
    return [(place, one.name) for place, one in enumerate(arguments) if one.is_write]


# Tensors of one dtype to one flat tensor, and views of such a one in their shapes.
flatten, unflatten = torch._C._nn.flatten_dense_tensors, torch._C._nn.unflatten_dense_tensors


def is_stepped_in_backward(parameter: Tensor | None) -> bool:
    return parameter is not None and bool(parameter._post_accumulate_grad_hooks)


def are_watched(parameters: Iterable[Tensor]) -> list[bool]:
    """Whether the gradient goes anywhere but to `.grad`: to hooks, or on to what the tensor was computed from."""
    return [bool(one._backward_hooks or one._post_accumulate_grad_hooks or one.grad_fn) for one in parameters]


def accumulation_hooks(parameter: Tensor) -> Iterable[Any]:
    return (parameter._post_accumulate_grad_hooks or {}).values()


@contextlib.contextmanager
def only_accumulation_hooks(parameter: Tensor, is_kept: Callable[[Any], bool]) -> Iterator[None]:
    hooks = parameter._post_accumulate_grad_hooks or {}
    before = dict(hooks)
    hooks.update({key: lambda _: None for key, hook in before.items() if not is_kept(hook)})
    try:
        yield
    finally:
        hooks.update(before)


def was_written(tensor: Tensor) -> bool:
    return version(tensor) > 0


def can_set_data(tensor: Tensor, value: Tensor) -> bool:
    return torch._has_compatible_shallow_copy_type(tensor, value)


def has_storage(tensor: Tensor) -> bool:
    return torch._C._has_storage(tensor)


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def has_aliases(tensor: Tensor) -> bool:
    # The tensor counts once, and so does the Python object for its storage.
    return storage_users(tensor) > 2


def is_held_elsewhere(holder: Any) -> bool:
    """Whether anything but `holder.tensor` refers to that tensor or its memory."""
    # One reference is the holder's and one is the argument's.
    return sys.getrefcount(holder.tensor) > 2 or has_aliases(holder.tensor)


no_torch_function: Any = torch._C._disabled_torch_function_impl


def without_storage(cls: Any, shape: Any, dtype: torch.dtype, device: torch.device, strides: Any = None) -> Any:
    return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)


def plain_tensor_methods() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


# The attributes under which `torch.compile` and `checkpoint_wrapper` keep the module that they wrap.
WRAPPED_MODULE_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def storage_users(tensor: Tensor) -> int:
    """Rises by one with each view or alias of `tensor`."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def become(old: Tensor, new: Tensor) -> None:
    """Gives `old` the data and device of `new`, which is of the same class and is used up.

    `torch.utils.swap_tensors` would lose the attributes of `old`, and refuses any tensor that has a weak
    reference to it, as the weights of `nn.LSTM` do.
    """
    torch._C._swap_tensor_impl(old, new)  # type: ignore[attr-defined]
    if hasattr(new, "_local_tensor"):
        old._local_tensor, old._spec = new._local_tensor, new._spec  # type: ignore[attr-defined]
    # Hooks stay on the Python object, but autograd learns of them only when they are assigned.
    if old._backward_hooks:
        old._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        old._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks
