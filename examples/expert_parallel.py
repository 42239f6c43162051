"""Trains a small Qwen3 mixture of experts from scratch, with its experts divided among ranks. Needs transformers.

Run it with: torchrun --standalone --nproc-per-node 4 examples/expert_parallel.py --expert-ranks 2
"""

import argparse
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import yafsdp_compile

LENGTH = 64
CONFIG = Qwen3MoeConfig(
    vocab_size=256,
    hidden_size=64,
    num_hidden_layers=3,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=8,
    num_experts_per_tok=2,
    moe_intermediate_size=64,
    # This adds the router's loss, which keeps the ranks' loads even.
    output_router_logits=True,
    use_cache=False,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--expert-ranks", type=int, default=2, help="how many ranks divide a layer's experts")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", help="a folder for the trained model; default: none")
    parser.add_argument("--no-inductor", action="store_true", help="start sooner, and need no C++ compiler")
    arguments = parser.parse_args()

    with torch.device("meta"):
        model = Qwen3MoeForCausalLM(CONFIG)
    yafsdp_compile.shard(model, expert_ranks=arguments.expert_ranks)
    if not dist.is_initialized():
        parser.error("start it with torchrun")
    yafsdp_compile.initialize(model)
    model = torch.compile(model, backend="yafsdp", options={"inductor": not arguments.no_inductor})
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()), device=model.device)
    torch.manual_seed(dist.get_rank())
    for step in range(1, arguments.steps + 1):
        x = text[torch.randint(len(text) - LENGTH, (4, 1)) + torch.arange(LENGTH)]
        loss = model(input_ids=x, labels=x).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0 and (step == 1 or step % 10 == 0):
            print(f"Step {step}: loss per byte {loss.item():.2f}", flush=True)
    if arguments.output:
        yafsdp_compile.export(model, arguments.output)


if __name__ == "__main__":
    main()
