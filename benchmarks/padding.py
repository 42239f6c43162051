"""Counts the padding of large models under the default cuts, and by rows alone. Needs transformers and PEFT.

python -m benchmarks.padding
"""

from __future__ import annotations

from collections import Counter

import peft
import torch
import transformers

from yafsdp_compile.schedule.layout import Layout, choose_cut

POWERS_OF_TWO = [2**power for power in range(3, 12)]
# The defaults of these classes are Mixtral 8x7B and, but for what is set here, Qwen3-30B-A3B and Llama 3 8B.
CONFIGS = {
    "Mixtral 8x7B": transformers.MixtralConfig(),
    "Qwen3-30B-A3B": transformers.Qwen3MoeConfig(num_hidden_layers=48, head_dim=128),
    "Llama 3 8B": transformers.LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8),
}


def shapes() -> dict[str, Counter]:
    with torch.device("meta"):
        models = {name: transformers.AutoModelForCausalLM.from_config(config) for name, config in CONFIGS.items()}
        lora = peft.get_peft_model(models.pop("Llama 3 8B"), peft.LoraConfig(r=16, target_modules="all-linear"))
    found = {name: Counter(tuple(one.shape) for one in model.parameters()) for name, model in models.items()}
    found["Llama 3 8B with rank-16 LoRA"] = Counter(tuple(one.shape) for one in lora.parameters())
    found["Its adapters alone"] = Counter(tuple(one.shape) for one in lora.parameters() if one.requires_grad)
    return found


def growth(counts: Counter, ranks: int, by_rows: bool = False) -> float:
    """The elements that are sent and held, over those of the weights."""
    cuts = {shape: 0 if by_rows else choose_cut(shape, ranks) for shape in counts}
    layouts = [(Layout(shape, torch.uint8, torch.uint8, ranks, cut=cuts[shape]), n) for shape, n in counts.items()]
    return sum(one.padded_numel * n for one, n in layouts) / sum(one.numel * n for one, n in layouts)


def main() -> None:
    print("The worst from 8 to 2048 ranks: by rows on powers of two; by default; by default on multiples of 8")
    for name, counts in shapes().items():
        worst = [
            max((growth(counts, ranks, by_rows), ranks) for ranks in sizes)
            for by_rows, sizes in ((True, POWERS_OF_TWO), (False, POWERS_OF_TWO), (False, range(8, 2049, 8)))
        ]
        print(f"{name:30}", *(f"{factor:8.3f} on {ranks:<5}" for factor, ranks in worst))


if __name__ == "__main__":
    main()
