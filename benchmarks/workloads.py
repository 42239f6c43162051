"""The models and data that contenders train."""

from __future__ import annotations

import functools
import re
import types
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from yafsdp_compile.llama import Llama, LlamaShape


class LoRA(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 8) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


@dataclass(frozen=True)
class Workload:
    shape: LlamaShape
    tokens: int = 128
    microbatches: int = 1
    hugging_face: bool = False
    lora: bool = False
    experts: int = 0
    # The mean length of the documents in a packed row.
    document: int = 0

    def build(self, owner: str) -> nn.Module:
        """The same weights every time, in a model whose compiled code only `owner` uses."""
        torch.manual_seed(0)
        model = self._hugging_face() if self.hugging_face else Llama(self.shape)
        if self.lora:
            model.requires_grad_(False)
            for block in self.blocks(model):
                block.attention.q_proj = LoRA(block.attention.q_proj)
                block.attention.v_proj = LoRA(block.attention.v_proj)
        for module in (model, *self.blocks(model)):
            module.__class__ = _with_own_code(type(module), owner)
        return model

    def blocks(self, model: nn.Module) -> list[nn.Module]:
        return list(model.model.layers if self.hugging_face else model.layers)

    def batches(self, step: int, rank: int, device: torch.device) -> list[Tensor]:
        # Skewed tokens give the model something to learn, so a wrong gradient soon shows in the loss.
        generator = torch.Generator().manual_seed(step * 100_003 + rank)
        uniform = torch.rand(self.microbatches, 1, self.tokens, generator=generator)
        return [(self.shape.vocabulary**draws - 1).long().to(device) for draws in uniform]

    def loss(self, model: nn.Module, tokens: Tensor) -> Tensor:
        if self.hugging_face:
            return model(input_ids=tokens, labels=tokens, **self._packing(tokens)).loss
        return model(tokens, tokens.roll(-1, dims=1))

    def _packing(self, tokens: Tensor) -> dict[str, Tensor]:
        """The batch's first token draws its boundaries, so they change from step to step."""
        if not self.document:
            return {}
        generator = torch.Generator().manual_seed(int(tokens[0, 0]))
        lengths = torch.randint(
            self.document // 2, 3 * self.document // 2, (2 * self.tokens // self.document,), generator=generator
        )
        positions = torch.cat([torch.arange(length) for length in lengths.tolist()])
        return {"position_ids": positions[: self.tokens].view(1, -1).to(tokens.device)}

    def _hugging_face(self) -> nn.Module:
        from transformers import AutoConfig, AutoModelForCausalLM

        config = AutoConfig.for_model(
            "mixtral" if self.experts else "llama",
            hidden_size=self.shape.width,
            num_hidden_layers=self.shape.layers,
            num_attention_heads=self.shape.heads,
            num_key_value_heads=self.shape.heads,
            intermediate_size=self.shape.mlp,
            vocab_size=self.shape.vocabulary,
            max_position_embeddings=self.tokens,
            use_cache=False,
            **({"num_local_experts": self.experts} if self.experts else {}),
        )
        return AutoModelForCausalLM.from_config(config)


@functools.cache
def _with_own_code(cls: type[nn.Module], owner: str) -> type[nn.Module]:
    """A subclass whose `forward` has a code object of its own.

    Dynamo keeps its cache on code objects. Contenders that shared one would share its recompile limit and
    check each other's guards in every step. The name differs too: dynamic shapes are remembered by name.
    """
    shared = cls.forward
    code = shared.__code__.replace(co_name="forward_" + re.sub(r"\W", "_", owner))
    own = types.FunctionType(code, shared.__globals__, None, shared.__defaults__, shared.__closure__)
    own.__kwdefaults__ = shared.__kwdefaults__
    return type(cls.__name__, (cls,), {"forward": functools.wraps(shared)(own), "__module__": cls.__module__})


_WORKLOADS = {
    "reference": Workload(LlamaShape()),
    "hf-llama": Workload(LlamaShape(), hugging_face=True),
    "deep-narrow": Workload(LlamaShape(width=256, layers=32, heads=4, mlp=704)),
    "hf-deep-narrow": Workload(LlamaShape(width=256, layers=32, heads=4, mlp=704), hugging_face=True),
    # Activations and logits dominate.
    "long": Workload(LlamaShape(width=256, heads=4, mlp=704, vocabulary=16384), tokens=2048),
    "hf-long": Workload(LlamaShape(width=256, heads=4, mlp=704, vocabulary=16384), tokens=2048, hugging_face=True),
    "hf-packed": Workload(
        LlamaShape(width=256, layers=4, heads=4, mlp=704), tokens=8192, hugging_face=True, document=512
    ),
    "moe": Workload(LlamaShape(width=256, layers=4, heads=4, mlp=512), hugging_face=True, experts=8),
    "lora": Workload(LlamaShape(), lora=True),
    "microbatches": Workload(LlamaShape(), microbatches=4),
    # For GPUs.
    "llama-1b": Workload(LlamaShape(width=2048, layers=16, heads=16, mlp=5632, vocabulary=32000), tokens=2048),
    "tiny": Workload(LlamaShape(width=64, layers=2, heads=2, mlp=128, vocabulary=128), tokens=16),
}


def workload(name: str, layers: int | None = None, tokens: int | None = None) -> Workload:
    base = _WORKLOADS[name]
    shape = replace(base.shape, layers=layers or base.shape.layers)
    return replace(base, shape=shape, tokens=tokens or base.tokens)
