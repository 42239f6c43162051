"""Checks a compiled model against the same model uncompiled, on the user's own devices and batch."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from yafsdp_compile import _torch
from yafsdp_compile.agreement import replication
from yafsdp_compile.backend.compiled_unit import listeners
from yafsdp_compile.distributed.meetings import from_each
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.parameters import accumulation
from yafsdp_compile.sharding import device_mesh, registry
from yafsdp_compile.sharding.shard import shard
from yafsdp_compile.weights import random_states

log = logging.getLogger("yafsdp_compile")

# In roundings of the narrowest dtype: what any tensor may be off by, and how hard a trial shakes each module's output.
_ALLOWED, _SHAKE = 4, 2
# A tensor may also be off by this many times the most that it moved in a trial.
_TRIALS, _MARGIN = 4, 1.5
# Long sums lose more than float32's own rounding, and GPUs may multiply in TF32.
_FINEST = {"cpu": 2**-15, "cuda": 2**-10}


def verify(model: nn.Module, /, *args: Any, loss: Callable[[Any], Tensor] | None = None, **kwargs: Any) -> None:
    """Runs a forward and backward compiled and again uncompiled, and raises `ShardingError` if they differ.

    Call it on all ranks. It leaves gradients, buffers and random state as they were.

    Args:
        model: the result of `torch.compile`, or a model with compiled parts. It is called with the other arguments.
        loss: maps the model's output to a scalar. By default it is the output's `loss`, or else its first tensor if
            that is a scalar, and otherwise the mean square of that.
    """

    def step() -> Tensor:
        given, named = _torch.tensors.tree_map_only(Tensor, _copy, (args, kwargs))
        return (loss or default_loss)(model(*given, **named))

    verify_step(model, step)


def _copy(tensor: Tensor) -> Tensor:
    """The model may write to it, and no gradient reaches the original."""
    return tensor.detach().requires_grad_(tensor.requires_grad).clone()


def default_loss(output: Any) -> Tensor:
    given = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    first = next((one for one in _torch.tensors.tree_leaves([given, output]) if isinstance(one, Tensor)), None)
    if first is None:
        raise TypeError(f"The model returned a {type(output).__name__}, in which no tensor was found. Pass loss=.")
    return first if first.ndim == 0 else first.float().square().mean()


def verify_step(model: nn.Module, step: Callable[[], Tensor]) -> None:
    """`verify`, for a function that runs the model in any way and returns the loss. It is called several times."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"verify takes a compiled nn.Module, not {type(model).__name__}.")
    model = _torch.stack.unwrap(model)
    if device_mesh.has_other_ranks() and not any(map(registry.record_of, model.parameters())):
        shard(model)
    runs = _Runs(model, step)
    found = runs.compare()
    if found and runs.draws:
        # Compiled code draws other random numbers.
        with _without_dropout(model):
            found = runs.compare(reseeds=True)
    if found:
        shown = " and ".join(dict.fromkeys([found[0], *found[1:2] * found[0].startswith("the loss"), found[-1]]))
        raise ShardingError(
            f"Compiled, the model does not compute what it does uncompiled. Of the loss and the gradients, "
            f"{len(found)} differ by more than rounding explains. The first and the last are {shown}. Do not train "
            f"like this. Try the option inductor=False, or no torch.compile after shard(), and report the fault."
        )


class _Runs:
    """A run gives this rank's loss and its shards of the gradients."""

    def __init__(self, model: nn.Module, step: Callable[[], Tensor]) -> None:
        self._model, self._step, self.draws = model, step, False
        self._weights = {name: one for name, one in model.named_parameters() if one.requires_grad}
        if not self._weights:
            raise ValueError("verify compares gradients, but no parameter of this model requires one.")
        self._records = [record for one in model.parameters() if (record := registry.record_of(one))]
        self._device = self._records[0].groups.device if self._records else next(model.parameters()).device

    def compare(self, reseeds: bool = False) -> list[str]:
        """What differs, in the same words on all ranks."""
        compiled, (plain, own_rounding) = self._compiled(), self._plain()
        sizes, errors = self._norms(plain), self._norms(compiled, plain)
        if not sizes.isfinite().all():
            raise ShardingError("Uncompiled, the loss or a gradient is not finite. Verify with another batch.")
        rounding = max(self._from_each(own_rounding))
        allowed, moved = _ALLOWED * rounding * self._scales(plain, sizes), torch.zeros_like(sizes)
        reseeds &= self.draws
        # In a deep model roundings add up, and one may send a token to another expert.
        for trial in range(1, _TRIALS + 1):
            if (errors <= allowed + _MARGIN * moved).all():
                break
            if reseeds and trial == 1:
                log.warning(
                    "yafsdp: the model draws random numbers even in eval mode, so verify sees only gross faults."
                )
            shaken, _ = self._plain(trial, _SHAKE * rounding, reseeds)
            moved = torch.maximum(moved, self._norms(shaken, plain).nan_to_num(0, 0))
        limits, names = allowed + _MARGIN * moved, ["the loss", *map(_torch.stack.plain_name, self._weights)]
        return [
            f"{name} (off by {error / size:.2%}, where {limit / size:.2%} is allowed)"
            for name, error, limit, size in zip(names, errors, limits, sizes)
            if not error <= limit
        ]

    def _compiled(self) -> list[Tensor]:
        calls = list[None]()
        listeners.append(listener := lambda *_: calls.append(None))
        try:
            tensors = self._run()
        finally:
            listeners.remove(listener)
        if self._records and not any(self._from_each(bool(calls))):
            raise ShardingError(
                'No compiled graph ran. Pass verify what torch.compile(model, backend="yafsdp") returns.'
            )
        return tensors

    def _plain(self, trial: int = 0, shake: float = 0, reseeds: bool = False) -> tuple[list[Tensor], float]:
        """Also gives the rounding of the narrowest dtype that was seen."""
        dtypes = {one.dtype for one in self._weights.values()}
        dtypes |= {dtype for one in self._records for dtype in (one.layout.dtype, one.layout.gradient_dtype)}

        def hook(seed: int, module: nn.Module, args: Any, output: Any) -> Any:
            """A checkpoint's second run is shaken in the same way."""

            def shaken(x: Any) -> Any:
                if type(x) is not Tensor or not x.is_floating_point() or not x.ndim:
                    return x
                dtypes.add(x.dtype)
                if not shake:
                    return x
                generator = torch.Generator(x.device).manual_seed(seed)
                return x * torch.empty_like(x).uniform_(1 - shake, 1 + shake, generator=generator)

            return tuple(map(shaken, output)) if type(output) is tuple else shaken(output)

        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            for number, module in enumerate(self._model.modules()):
                stack.enter_context(module.register_forward_hook(functools.partial(hook, number * _TRIALS + trial)))
            tensors = self._run(trial if reseeds else None)
        narrow = (torch.finfo(one).eps for one in dtypes if one.is_floating_point and one.itemsize > 1)
        return tensors, max([_FINEST.get(self._device.type, 0), *narrow])

    def _run(self, seed: int | None = None) -> list[Tensor]:
        before = random_states.get(self._device)
        with _restoring_state(self._model) as stack, torch.enable_grad():
            stack.callback(random_states.put, self._device, before)
            if seed is not None:
                random_states.seed_torch(self._device, torch.initial_seed() // 2 + seed)
            (loss := self._step()).backward()
            # Only torch's states count, which are tensors. Python and NumPy draw alike in every run.
            after = {name: one for name, one in random_states.get(self._device).items() if isinstance(one, Tensor)}
            self.draws = any(self._from_each(any(not one.equal(before[name]) for name, one in after.items())))
            gradients = (torch.zeros_like(one) if one.grad is None else one.grad for one in self._weights.values())
            return [_torch.distributed.local_tensor(one).detach().to_dense() for one in (loss, *gradients)]

    def _norms(self, tensors: Sequence[Tensor], others: Sequence[Tensor] | None = None) -> Tensor:
        """Over all ranks, of each tensor or of its difference from the other."""
        wide = (one.to(torch.promote_types(one.dtype, torch.float32)) for one in tensors)
        parts = wide if others is None else map(torch.sub, wide, others)
        return self._sum([float(torch.linalg.vector_norm(one)) ** 2 for one in parts]).sqrt()

    def _scales(self, tensors: Sequence[Tensor], sizes: Tensor) -> Tensor:
        """A gradient that cancels, as that of attention's key bias does, is held against those of its module."""
        counts, scales = self._sum([one.numel() for one in tensors]), sizes.clone()
        modules: dict[str, list[int]] = {}
        for place, name in enumerate(self._weights, 1):
            modules.setdefault(name.rpartition(".")[0], []).append(place)
        for places in modules.values():
            mean_square = sizes[places].square().sum() / counts[places].sum().clamp(min=1)
            scales[places] = torch.maximum(sizes[places], (mean_square * counts[places]).sqrt())
        # A loss may cancel too.
        scales[0] += 1
        return scales

    def _sum(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(self._from_each(values), dtype=torch.float64, device="cpu").sum(0)

    def _from_each(self, value: Any) -> list[Any]:
        return from_each(self._records[0].mesh_groups.side, value) if self._records else [value]


@contextlib.contextmanager
def _without_dropout(model: nn.Module) -> Iterator[None]:
    """A layer checkpoints itself only while it trains, and cuDNN has a recurrent layer's backward only then."""
    modes = {module: module.training for module in model.modules()}
    for module in modes:
        module.training &= isinstance(module, nn.RNNBase) or getattr(module, "gradient_checkpointing", None) is True
    try:
        yield
    finally:
        for module, mode in modes.items():
            module.training = mode


@contextlib.contextmanager
def _restoring_state(model: nn.Module) -> Iterator[contextlib.ExitStack]:
    """Meanwhile there are no gradients, and no hooks that could step an optimizer in backward."""
    gradients = {one: one.grad for one in model.parameters()}
    tables = [(table := _torch.tensors.own_buffers(module), dict(table)) for module in model.modules()]
    values = {one: one.clone() for one in model.buffers()}
    with contextlib.ExitStack() as stack:
        for parameter in gradients:
            parameter.grad = None
            stack.enter_context(_torch.tensors.only_accumulation_hooks(parameter, replication.is_own_hook))
        try:
            yield stack
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
                if (record := registry.record_of(parameter)) and accumulation.deferred_gradient(record) is not None:
                    accumulation.defer(record)
            for table, before in tables:
                table.clear()
                table.update(before)
            for buffer, value in values.items():
                if not torch.equal(buffer, value):
                    buffer.data = value if buffer.shape != value.shape else buffer.data.copy_(value)
