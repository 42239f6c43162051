"""The jobs, and how each contender trains one."""

from __future__ import annotations

import collections
import contextlib
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import yafsdp_compile
from yafsdp_compile.llama import Llama, LlamaShape

CONTENDERS = ("fsdp2", "yafsdp")
LLAMA_3_8B = LlamaShape(4096, 32, 32, 14336, 128256, kv_heads=8)
# The tokens of each document in a packed batch.
DOCUMENT = 512


@dataclass(frozen=True)
class Job:
    """AdamW on float32 shards, with compute in bfloat16 and sums in float32."""

    model: str = "plain"  # The project's Llama, or "hf" for Hugging Face's.
    shape: LlamaShape = LLAMA_3_8B
    mesh: tuple[int, ...] = (8,)
    tokens: int = 2048
    inputs: str = "plain"  # For Hugging Face's model also "padded" or "packed".
    microbatches: int = 1
    env: dict[str, str] = field(default_factory=dict)
    rows: int = 1
    steps_in_backward: bool = False
    # For FSDP2 alone: whether nothing is compiled, and whether blocks have torchtitan's selective checkpointing.
    eager: bool = False
    selective: bool = False
    # The rest is for yafsdp alone. Under autocast, `shard` is given no dtypes.
    autocast: bool = False
    no_sync: bool = False
    monitor: bool = False
    shard: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def ranks(self) -> int:
        return torch.Size(self.mesh).numel()

    def as_run_by(self, contender: str) -> Job:
        """Jobs that differ only in our settings are one job for FSDP2."""
        plain = replace(self, autocast=False, no_sync=False, monitor=False, shard={}, options={})
        return self if contender == "yafsdp" else plain


JOBS = {
    "64": Job(mesh=(64,)),
    "64-auto": Job(mesh=(64,), options={"peak_memory": "auto"}),
    "64-ordered": Job(mesh=(64,), env={"NCCL_LAUNCH_ORDER_IMPLICIT": "1"}),
    "8": Job(),
    "4-in-backward": Job(shape=replace(LLAMA_3_8B, checkpointed_layers=32), mesh=(4,), steps_in_backward=True),
    "8-monitor": Job(monitor=True),
    "hf-autocast": Job("hf", tokens=4096, inputs="packed", autocast=True),
    "hf-param-dtype": Job("hf", tokens=4096, inputs="packed"),
    "hf-unpacked": Job("hf", tokens=4096, autocast=True),
}
# FSDP2 would need a mask of tokens x tokens for these, or does not fit.
_LONG = Job("hf", tokens=32_768, options={"peak_memory": "70GiB"})
LONG_JOBS = {
    **{f"32k-{inputs}": replace(_LONG, inputs=inputs) for inputs in ("plain", "packed", "padded")},
    "1m-context": replace(_LONG, mesh=(64,), tokens=2**20, inputs="packed", shard={"context_ranks": 32}),
}


class Training:
    def __init__(self, job: Job, contender: str) -> None:
        self.job = job = job.as_run_by(contender)
        with torch.device("meta"):
            self.model = Llama(job.shape) if job.model == "plain" else hugging_face_llama(job.shape)
        self._inputs = _inputs(job)
        mesh = init_device_mesh("cuda", job.mesh, mesh_dim_names=("replica", "shard")[-len(job.mesh) :])
        self._forward = self._with_fsdp2(mesh) if contender == "fsdp2" else self._with_yafsdp(mesh)
        self.model.to_empty(device="cuda")
        self._optimizer = torch.optim.AdamW(self.model.parameters(), fused=True)
        for parameter in self.model.parameters() if job.steps_in_backward else ():
            _step_in_backward(parameter)

    def forward_backward(self) -> None:
        for left in reversed(range(self.job.microbatches)):
            with yafsdp_compile.no_sync(self.model) if left and self.job.no_sync else contextlib.nullcontext():
                with torch.autocast("cuda", torch.bfloat16, enabled=self.job.autocast):
                    loss = self._loss()
                loss.backward()

    def update(self) -> None:
        if self.job.steps_in_backward:
            return
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()

    def step(self) -> None:
        self.forward_backward()
        self.update()

    def _loss(self) -> torch.Tensor:
        if self.job.model == "plain":
            return self._forward(self._inputs["input_ids"], self._inputs["labels"])
        return self._forward(**self._inputs).loss

    def _with_yafsdp(self, mesh: Any) -> Any:
        dtypes = {} if self.job.autocast else {"param_dtype": torch.bfloat16, "reduce_dtype": torch.float32}
        yafsdp_compile.shard(self.model, mesh=mesh, **dtypes | self.job.shard)
        if self.job.monitor:
            yafsdp_compile.monitor(self.model, every=None)
        return torch.compile(self.model, backend="yafsdp", options={"progress": False} | self.job.options)

    def _with_fsdp2(self, mesh: Any) -> Any:
        """With its blocks and its loss compiled."""
        model, (first, blocks, last) = self.model, parts(self.model)
        common = {"mesh": mesh, "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        for block in blocks:
            if self.job.selective:
                block.forward = _checkpointed(block.forward)
            block.compile(dynamic=False, disable=self.job.eager)
        for unit in (first, *blocks):
            fsdp.fully_shard(unit, **common)
        fsdp.fully_shard(last, reshard_after_forward=False, **common)
        fsdp.fully_shard(model, **common)
        if self.job.model == "hf":
            model.loss_function = torch.compile(model.loss_function, dynamic=False)
            return model
        loss = torch.compile(
            lambda logits, y: F.cross_entropy(logits.flatten(0, 1).float(), y.flatten()), disable=self.job.eager
        )
        return lambda x, y: loss(model(x), y)


def _step_in_backward(parameter: torch.Tensor) -> None:
    def step(_: torch.Tensor) -> None:
        optimizer.step()
        optimizer.zero_grad()

    optimizer = torch.optim.AdamW([parameter], fused=True)
    parameter.register_post_accumulate_grad_hook(step)


def _checkpointed(forward: Any) -> Any:
    return lambda *args: checkpoint(forward, *args, use_reentrant=False, context_fn=_selective)


def _selective() -> Any:
    """It saves attention and every second product."""
    aten, counts = torch.ops.aten, collections.Counter()

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
        counts[context.is_recompute] += operator is aten.mm.default
        is_kept_product = operator is aten.mm.default and counts[context.is_recompute] % 2 == 1
        is_kept = is_kept_product or operator is aten._scaled_dot_product_flash_attention.default
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)


def parts(model: Any) -> tuple[Any, Any, list[Any]]:
    """The embedding, the blocks, and what follows them, of either Llama."""
    if isinstance(model, Llama):
        return model.embedding, model.layers, [model.norm, model.head]
    return model.model.embed_tokens, model.model.layers, [model.model.norm, model.lm_head]


def hugging_face_llama(shape: LlamaShape) -> torch.nn.Module:
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=shape.vocabulary,
        hidden_size=shape.width,
        intermediate_size=shape.mlp,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _inputs(job: Job) -> dict[str, torch.Tensor]:
    """They are made on the CPU, since a kernel would compute nothing."""
    positions = torch.arange(job.tokens).repeat(job.rows, 1)
    ids = torch.zeros_like(positions).cuda()
    more = {
        "plain": {},
        "padded": {"attention_mask": (positions < job.tokens - 7).long()},
        "packed": {"position_ids": positions % DOCUMENT},
    }[job.inputs]
    return {"input_ids": ids, "labels": ids} | {name: value.cuda() for name, value in more.items()}
