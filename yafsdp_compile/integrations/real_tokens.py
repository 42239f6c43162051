"""Tells the compiler which tokens of a trainer's batches are real, if its loss is known to read no others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from yafsdp_compile import _torch
from yafsdp_compile.distributed import meetings
from yafsdp_compile.distributed.process_groups import world_side_group
from yafsdp_compile.errors import ShardingError
from yafsdp_compile.integrations import dealing
from yafsdp_compile.integrations.lengths import Lengths, mark_lengths, mark_size
from yafsdp_compile.passes.padding_ops import IGNORED, ROWS_APART, RealTokens, announce, are_marked
from yafsdp_compile.sharding import experts, parameter_access
from yafsdp_compile.weights import ranks

_PLAIN, _SFT, _DPO = "transformers.trainer", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer"
_ALIKE = "Every rank must train, with the same arguments."
# All that a batch passes through on its way to the loss.
_METHODS = "get_batch_samples", "training_step", "_prepare_inputs", "_prepare_input", "compute_loss", "_compute_loss"
# Each is a mean over pairs of something that reads one pair.
_OF_ONE_PAIR = {
    *("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard"),
    *("apo_zero", "apo_down", "discopop", "udpo"),
}


def known_loss(trainer: Any) -> str | None:
    """The module whose `compute_loss` runs, if no code of the user's can see the model's outputs."""
    owners = (vars(one) for one in (trainer, *type(trainer).__mro__))
    code = [each[name] for each in owners for name in _METHODS if name in each]
    homes = (getattr(one, "__module__", "") for one in (*code, *_torch.stack.forward_hooks(trainer.model).values()))
    is_stock = all(home in (_PLAIN, _SFT, _DPO) or home.startswith("yafsdp_compile.") for home in homes)
    has_own = trainer.compute_loss_func or trainer.label_smoother
    return type(trainer).compute_loss.__module__ if is_stock and not has_own else None


def listen(module: nn.Module) -> None:
    """Has a compiled module's graph hear of its mask's `RealTokens`."""
    _torch.stack.trace_first(module, are_marked, announce)
    if hasattr(getattr(module, "config", None), "output_router_logits") and module.base_model is module:
        # At their first use transformers would add its hooks for the routers under a lock, which ends the graph.
        maybe_install_capturing_hooks(module)
    for one in module.modules():
        if experts.is_grouped(one):
            parameter_access.trace_for_any_rows(one)


@dataclass
class _Prepared:
    """What runs in the place of a batch that was `loaded`."""

    loaded: Any
    batch: Any
    tokens: RealTokens
    is_dealt: bool


class RealBatches:
    """For one trainer. It leaves the loaded batches as they are, so the trainer's counts of tokens stay the same."""

    def __init__(self, trainer: Any, loss: str, lengths: Lengths | None) -> None:
        self._loss, self._lengths, self._device = loss, lengths, trainer.accelerator.device
        # A pair of DPO has two rows, and a reference model's graph computes them too.
        self._rows = 2 if loss == _DPO else 1
        self._prepared: dict[int, _Prepared] = {}
        self._running: _Prepared | None = None
        self.is_proved = False

    def are_worth_it(self, batches: Sequence[Any]) -> bool:
        """All ranks ask, with their first batches. TRL's own head leaves out the tokens without labels."""

        def wastes(mask: Tensor, labels: Tensor) -> bool:
            is_padded = len(mask) > 1 and bool(self._lengths or (mask == 0).any())
            return is_padded or (self._loss == _PLAIN and bool((labels == IGNORED).any()))

        vote = any(wastes(mask, _labels_of(one)) for one in batches if (mask := _mask_of(one)) is not None)
        return ranks.meet({"about to run": "the first step"}, vote, _ALIKE)

    def prepare(self, trainer: Any, batches: Sequence[Any], counts_all_labels: bool) -> None:
        """All ranks call it with the microbatches of a step, when the loader has just waited for the device."""
        hosts = [_on_host(one) for one in batches]
        dealt = self._deal(hosts, self.is_proved and self._is_sum_of_examples(trainer, counts_all_labels))
        self._prepared, self.is_proved = {}, False
        for loaded, host, new in zip(batches, hosts, dealt):
            if host is not None:
                batch = loaded if new is None else {name: self._sent(one) for name, one in new.items()}
                self._prepared[id(loaded)] = _Prepared(loaded, batch, self._tokens_of(new or host), new is not None)

    @contextlib.contextmanager
    def running(self, loaded: Any) -> Iterator[Any]:
        """Gives the batch to run in its place."""
        self._running = one = self._prepared.pop(id(loaded), None)
        try:
            yield loaded if one is None else one.batch
        finally:
            self._running = None
        self.is_proved = one is not None and len(getattr(one.tokens.places, ROWS_APART, ())) >= self._rows
        if one is not None and one.is_dealt and not self.is_proved:
            raise ShardingError(
                "The ranks have exchanged rows of this batch, and then the model ran as another graph, in which rows "
                'may affect each other. Resume with compile_kwargs={"options": {"drop_padding": False}}.'
            )

    def mark(self, inputs: Any) -> None:
        """The running batch, when it is on its device."""
        if self._running is not None:
            mark_lengths(inputs, self._lengths, 1)
            self._running.tokens.mark(inputs["attention_mask"])

    def _is_sum_of_examples(self, trainer: Any, counts_all_labels: bool) -> bool:
        # At the end of the data, Accelerate leaves some ranks out of the metrics.
        if getattr(trainer, "aux_loss_enabled", False) or trainer.accelerator.gradient_state.end_of_dataloader:
            return False
        if self._loss == _DPO:
            return _OF_ONE_PAIR.issuperset(trainer.loss_types)
        is_told = self._loss == _SFT or trainer.model_accepts_loss_kwargs
        return counts_all_labels and is_told and trainer.args.average_tokens_across_devices

    def _deal(self, hosts: Sequence[Any], may_deal: bool) -> list[dict[str, Tensor] | None]:
        may_deal = may_deal and all(one is not None and _can_travel(one) for one in hosts)
        if ranks.count() == 1 or ranks.meet({"about to run": "the dealing of rows"}, not may_deal, _ALIKE):
            return [None] * len(hosts)
        outline = [(sorted(one), len(one["attention_mask"])) for one in hosts]
        own = [dealing.example_lengths(one["attention_mask"], self._rows) for one in hosts]
        with ranks.collective():
            outlines, lengths = zip(*meetings.from_each(group := world_side_group(), (outline, own)))
            if any(other != outline for other in outlines):
                return [None] * len(hosts)
            return [dealing.deal(one, each, group) for one, each in zip(hosts, zip(*lengths))]

    def _tokens_of(self, host: Mapping[str, Tensor]) -> RealTokens:
        (rows, length), real = host["attention_mask"].shape, host["attention_mask"].bool()
        most = self._lengths.of_rows(rows) if self._lengths else rows << (length - 1).bit_length()
        tokens = RealTokens(real.flatten().nonzero()[:, 0], F.pad(real.sum(1).cumsum(0), (1, 0)).int())
        if self._loss == _PLAIN:
            # Dynamo would compile again for fewer than two.
            labelled = F.pad(host["labels"].flatten().ne(IGNORED).nonzero()[:, 0], (0, 2), value=-1)
            tokens = tokens._replace(labelled=labelled)
        tokens = RealTokens(*(None if one is None else self._sent(one) for one in tokens))  # type: ignore[arg-type]
        mark_size(tokens.places, 0, most)
        if tokens.labelled is not None:
            mark_size(tokens.labelled, 0, most + 2)
        return tokens

    def _sent(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device, non_blocking=True)


def _mask_of(batch: Any) -> Tensor | None:
    """Nothing, unless the batch has only one set of targets, and it is of the mask's shape."""
    if not isinstance(batch, Mapping) or not isinstance(mask := batch.get("attention_mask"), Tensor):
        return None
    targets = batch.get("labels", batch.get("completion_mask"))
    is_usual = isinstance(targets, Tensor) and mask.ndim == 2 and mask.shape == targets.shape
    return mask if is_usual and "shift_labels" not in batch and not mask.is_floating_point() else None


def _labels_of(batch: Mapping[str, Tensor]) -> Tensor:
    return batch["labels"] if "labels" in batch else torch.where(batch["completion_mask"] != 0, 0, IGNORED)


def _on_host(batch: Any) -> dict[str, Any] | None:
    """Its columns there. Nothing, unless it keeps the promises of `RealTokens`."""
    if (mask := _mask_of(batch)) is None:
        return None
    host: Any = {name: one.cpu() if getattr(one, "shape", None) == mask.shape else None for name, one in batch.items()}
    flags, counts = host["attention_mask"], _labels_of(host) != IGNORED
    real = flags == 1
    follows_real = F.pad(real[:, :-1], (1, 0), value=True)
    is_one_run = F.pad(real, (1, 1)).diff().sum(1).eq(2).all()
    is_plain = is_one_run and (real | (flags == 0)).all() and real.sum(1).max() > 1
    return host if is_plain and not (counts & ~(real & follows_real)).any() else None


def _can_travel(host: Mapping[str, Any]) -> bool:
    """Padding on the left would move a row's positions."""
    are_columns = all(one is not None and not one.is_floating_point() for one in host.values())
    return are_columns and bool(host["attention_mask"][:, :2].all())
