"""Trains LoRA adapters on a sharded 4-bit distilgpt2, which no rank ever holds whole. Needs the `quantized` extra.

Run it with: torchrun --standalone --nproc-per-node 2 examples/finetune_qlora.py --output FOLDER
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import peft
import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from tqdm import trange
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import yafsdp_compile

LENGTH = 64


def build(folder: str, dtype: torch.dtype) -> torch.nn.Module:
    """The model has no values until `load`, which quantizes one weight at a time and keeps this rank's share."""
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    base = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=four_bits, dtype=dtype, device_map="meta", use_kernels=False
    )
    # Without this, GPT-2 logs a warning in forward, which would break the graph.
    base.loss_type = "ForCausalLM"
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    yafsdp_compile.shard(model)
    yafsdp_compile.load(model, folder)
    return model.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--output", type=Path, help="where to write the adapter; default: nowhere")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--no-inductor", action="store_true", help="start sooner, and need no C++ compiler")
    arguments = parser.parse_args()
    if arguments.steps < 1 or "RANK" not in os.environ:
        parser.error("start it with torchrun, for at least one step")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))
    folder = arguments.model
    if not Path(folder).is_dir():
        folder = snapshot_download(folder, allow_patterns=["*.safetensors", "*.json", "*.txt"])
    text = " ".join(" ".join(topics.values()).split())
    tokens = torch.tensor(AutoTokenizer.from_pretrained(folder)(text, verbose=False).input_ids)
    torch.manual_seed(dist.get_rank())

    model = build(folder, torch.float32 if device.type == "cpu" else torch.bfloat16)
    model = torch.compile(model, backend="yafsdp", options={"inductor": not arguments.no_inductor})
    optimizer = torch.optim.AdamW([one for one in model.parameters() if one.requires_grad], lr=2e-3)

    def loss_at(starts: torch.Tensor) -> torch.Tensor:
        x = tokens[starts + torch.arange(LENGTH)].to(device)
        return model(input_ids=x, labels=x, use_cache=False).loss

    # Training never sees the text's last stretches.
    held_out = len(tokens) - LENGTH * torch.tensor([[1], [2]])
    before = loss_at(held_out).item()
    for _ in (progress := trange(arguments.steps, unit="step", disable=dist.get_rank() > 0)):
        loss = loss_at(torch.randint(len(tokens) - 3 * LENGTH, (2, 1)))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        progress.set_postfix(loss=f"{loss.item():.2f}", refresh=False)
    after = loss_at(held_out).item()
    if arguments.output:
        yafsdp_compile.export(model, arguments.output)
    if dist.get_rank() == 0:
        print(f"Loss per token on held-out text: {before:.2f} -> {after:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
