"""Has a trainer check its first training batch with `yafsdp_compile.verify`, and keeps that out of its metrics."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch, verification

_is_verifying = contextvars.ContextVar("is_verifying", default=False)


def verify_first_call(model: nn.Module) -> None:
    """For a loop of the user's, in which only the model's own inputs and outputs can be seen."""
    is_covered = False

    def is_due() -> bool:
        nonlocal is_covered
        trains = torch.is_grad_enabled() and any(one.requires_grad for one in model.parameters())
        # A model that another calls while it is verified is checked with that.
        is_covered |= trains and _is_verifying.get()
        return trains and not is_covered and _torch.autograd.backward_id() is None

    def verify(*args: Any, **kwargs: Any) -> None:
        scope = _is_verifying.set(True)
        try:
            verification.verify(model, *args, **kwargs)
        finally:
            _is_verifying.reset(scope)

    _torch.stack.before_one_call(model, is_due, verify)


@contextlib.contextmanager
def verifying_next_loss(trainer: Any) -> Iterator[None]:
    """For transformers' trainers. `compute_loss` gets the batch when it is ready, with any rollouts in it."""
    compute_loss = trainer.compute_loss

    def checked(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        def step() -> Tensor:
            with undoing(trainer, (name for name in vars(trainer) if not name.endswith("dataset"))):
                given = dict(inputs) if isinstance(inputs, Mapping) else inputs
                return compute_loss(model, _copied(given), *args, **kwargs)

        trainer.compute_loss = compute_loss
        verification.verify_step(model, step)
        return compute_loss(model, inputs, *args, **kwargs)

    with mock.patch.object(trainer, "compute_loss", checked):
        yield


def verify_lightning_step(module: Any, step: Callable[[], Any]) -> None:
    import torchmetrics

    def quiet_step() -> Tensor:
        with contextlib.ExitStack() as stack:
            for one in module.modules():
                if isinstance(one, torchmetrics.Metric):
                    stack.enter_context(undoing(one, one.metric_state))
            stack.enter_context(undoing(module, (name for name in vars(module) if not name.startswith("_"))))
            module.log = lambda *args, **kwargs: None
            return verification.default_loss(step())

    verification.verify_step(module, quiet_step)


def undoing(owner: object, names: Iterable[str]) -> contextlib.AbstractContextManager[Any]:
    """Afterwards all attributes are the objects that they were. Meanwhile the named ones are copies."""
    return mock.patch.dict(vars(owner), {name: _copied(vars(owner)[name]) for name in names})


def _copied(value: Any) -> Any:
    """New lists and dicts, and new tensors in place of those that only hold values."""
    is_nested = type(value).__module__ in ("builtins", "collections") or type(value) is Tensor
    return _torch.tensors.tree_map_only(Tensor, _copy, value) if is_nested else value


def _copy(tensor: Tensor) -> Tensor:
    if type(tensor) is not Tensor or tensor.requires_grad:
        return tensor
    # Its attributes say which graph it runs in.
    vars(new := tensor.clone()).update(vars(tensor))
    return new
