"""Current models at their full width, as jobs for TRL's `SFTTrainer(bf16=True)` on 8 ranks."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import torch

# The stock trainer with `fsdp=True`: as it is, with Liger's kernels, and with compiled blocks.
PEERS = ("fsdp2", "fsdp2-liger", "fsdp2-blocks")

# Each model's class in transformers, its configuration's, and where the published one differs from that's defaults.
_MODELS: dict[str, tuple[str, str, dict[str, Any]]] = {
    "llama3-8b": (
        "LlamaForCausalLM",
        "LlamaConfig",
        {"vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8},
    ),
    "qwen3-30b-a3b": ("Qwen3MoeForCausalLM", "Qwen3MoeConfig", {"head_dim": 128}),
    "qwen3.5-9b": ("Qwen3_5ForCausalLM", "Qwen3_5TextConfig", {"linear_num_value_heads": 32}),
    "gemma4-31b": (
        "Gemma4ForCausalLM",
        "Gemma4TextConfig",
        {
            **{"hidden_size": 5376, "intermediate_size": 21504, "num_attention_heads": 32, "num_key_value_heads": 16},
            **{"num_global_key_value_heads": 4, "attention_k_eq_v": True, "sliding_window": 1024},
            **{"hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0},
        },
    ),
    "gpt-oss-20b": ("GptOssForCausalLM", "GptOssConfig", {"num_local_experts": 32}),
    "qwen3-vl-8b": ("Qwen3VLForConditionalGeneration", "Qwen3VLConfig", {}),
}
# The side of each row's picture, in patches.
_SIDE = 64


@dataclass(frozen=True)
class FineTuning:
    """Each rank has so many `rows` of so many `tokens`. With `breaks`, every block has a graph break in its middle."""

    model: str
    layers: int
    rows: int = 1
    tokens: int = 4096
    lora: bool = False
    adapts_experts: bool = False
    breaks: bool = False
    # The rest is for yafsdp alone. By default it recomputes what FSDP2 does, so that their peaks compare.
    liger: bool = False
    shard: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=lambda: {"peak_memory": None})

    def as_run_by(self, contender: str) -> FineTuning:
        return self if contender == "yafsdp" else replace(self, liger=contender == "fsdp2-liger", shard={}, options={})

    @property
    def has_pictures(self) -> bool:
        return "-vl-" in self.model

    def build(self) -> torch.nn.Module:
        import transformers

        kind, config, settings = _MODELS[self.model]
        settings = settings | {"num_hidden_layers": self.layers}
        if self.has_pictures:
            tower = {"out_hidden_size": 4096, "depth": self.layers, "deepstack_visual_indexes": [0, 1, 2]}
            text = settings | {"intermediate_size": 12288, "num_key_value_heads": 8}
            settings = {"text_config": text, "vision_config": tower}
        with torch.device("meta"):
            model = getattr(transformers, kind)(getattr(transformers, config)(**settings))
        # Memory that nothing has written to takes no room.
        model.to_empty(device="cpu").tie_weights()
        for layer in model.get_decoder().layers if self.breaks else ():
            layer.mlp.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
        return model

    def with_pictures(self, config: Any, batch: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Each row gets one, after its first token."""
        (rows, _), tower, count = batch["input_ids"].shape, config.vision_config, _SIDE**2 // 4
        batch["input_ids"][:, 1 : 1 + count], batch["labels"][:, 1 : 1 + count] = config.image_token_id, -100
        return batch | {
            "mm_token_type_ids": (batch["input_ids"] == config.image_token_id).int(),
            "image_grid_thw": torch.tensor([[1, _SIDE, _SIDE]] * rows),
            "pixel_values": torch.zeros(rows * _SIDE**2, 3 * tower.temporal_patch_size * tower.patch_size**2),
        }


def count_fine_tuning(job: FineTuning, contender: str) -> Any:
    """Only the process that counts imports the trainers."""
    from benchmarks.hollow import sft

    return sft.count(job, contender)


_LLAMA, _MIXTURE = FineTuning("llama3-8b", 32, rows=2), FineTuning("qwen3-30b-a3b", 4)
FINE_TUNINGS = {
    "sft-llama": _LLAMA,
    "sft-llama-spare": replace(_LLAMA, options={}),
    "sft-llama-liger": replace(_LLAMA, liger=True),
    "sft-llama-lora": replace(_LLAMA, lora=True),
    "sft-llama-breaks": replace(_LLAMA, breaks=True),
    "sft-qwen3-moe": _MIXTURE,
    "sft-qwen3-moe-lora": replace(_MIXTURE, lora=True),
    "sft-qwen3-moe-lora-experts": replace(_MIXTURE, lora=True, adapts_experts=True),
    "sft-qwen3.5": FineTuning("qwen3.5-9b", 8),
    "sft-gemma4": FineTuning("gemma4-31b", 12, rows=2),
    "sft-gpt-oss": FineTuning("gpt-oss-20b", 4, tokens=16384),
    "sft-qwen3-vl": FineTuning("qwen3-vl-8b", 8),
}
_DIVIDED = replace(_MIXTURE, layers=48, shard={"expert_ranks": 8}, options={})
# At their full depth. They run only when they are named.
FULL_SCALE = {
    "sft-qwen3-30b": _DIVIDED,
    "sft-qwen3-30b-lora": replace(_DIVIDED, lora=True, adapts_experts=True),
    "sft-qwen3.5-256k": FineTuning(
        "qwen3.5-9b", 32, tokens=2**18, shard={"context_ranks": 8}, options={"peak_memory": "auto"}
    ),
}
