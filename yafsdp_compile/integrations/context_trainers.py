"""Which trainers may have context groups, and how `SFTTrainer` divides its head among a group's ranks."""

from __future__ import annotations

import inspect

import transformers
from torch import Tensor

from yafsdp_compile.errors import ShardingError
from yafsdp_compile.passes.padding_ops import IGNORED

# They reach other processes only through their accelerator, and each is tested against one process.
_KNOWN = {
    "transformers.trainer": "Trainer",
    "transformers.trainer_seq2seq": "Seq2SeqTrainer",
    "trl.trainer.base_trainer": "_BaseTrainer",
    "trl.trainer.dpo_trainer": "DPOTrainer",
    "trl.trainer.kto_trainer": "KTOTrainer",
    "trl.trainer.reward_trainer": "RewardTrainer",
    "trl.trainer.sft_trainer": "SFTTrainer",
}
# The methods of `Trainer` that have no say in which process gets which batch, or that run while groups are counted.
_FREE = {
    *("compute_loss", "training_step", "prediction_step", "train", "evaluate", "evaluation_loop", "predict"),
    *("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler", "get_decay_parameter_names"),
    *("get_optimizer_cls_and_kwargs", "compute_loss_context_manager", "floating_point_ops", "_get_learning_rate"),
    *("__init__", "log", "_maybe_log_save_evaluate", "create_model_card", "push_to_hub", "_clip_grad_norm"),
    *("save_model", "_save", "_save_checkpoint", "_load_from_checkpoint", "_load_best_model"),
    *("_get_train_sampler", "_get_eval_sampler", "_set_signature_columns_if_needed", "_remove_unused_columns"),
}


def refuse_unknown(trainer_class: type, context_ranks: int) -> None:
    """A class that deals out batches or rollouts itself would skip or repeat some, in silence."""
    for kind in trainer_class.__mro__ if context_ranks > 1 else ():
        library = kind.__module__.partition(".")[0]
        if library == "yafsdp_compile" or _KNOWN.get(kind.__module__) == kind.__name__:
            continue
        if library in ("transformers", "trl"):
            cause = f"{kind.__name__} is not among the trainers that do"
        elif kind is not object and (own := [name for name in vars(kind) if _may_deal(name)]):
            cause = f"{kind.__name__} has its own {own[0]}, which may not"
        else:
            continue
        raise ShardingError(
            f"With context_ranks={context_ranks}, a trainer must take that many ranks for one device, and {cause}. "
            f"Leave context_ranks out. The option peak_memory also makes long sequences fit."
        )


def _may_deal(name: str) -> bool:
    return name not in _FREE and inspect.isfunction(getattr(transformers.Trainer, name, None))


def own_labels(labels: Tensor, rank: int, ranks: int) -> Tensor:
    """Deals the labels that count out to the ranks in turn."""
    turns = (labels != IGNORED).flatten().cumsum(0).view_as(labels)
    return labels.masked_fill(turns % ranks != rank % ranks, IGNORED)
