"""Teaches a real small model to prefer cats, with DPO or GRPO. It needs the `trainers` extra.

    torchrun --standalone --nproc-per-node 2 examples/align.py dpo
    torchrun --standalone --nproc-per-node 2 examples/align.py grpo

DPO learns from pairs that are made up here. GRPO samples the model, and rewards it for writing about cats.
"""

import argparse
import itertools

import datasets
import peft
import torch
import trl

from yafsdp_compile.integrations import DPOTrainer, GRPOTrainer

PEOPLE = (
    "My sister",
    "Our neighbour",
    "The teacher",
    "His uncle",
    "The baker",
    "Her friend",
    "The old sailor",
    "A child",
)
VERBS = (
    "has a pet, a",
    "takes care of a small",
    "was playing with a",
    "fed the hungry",
    "adopted a",
    "drew a picture of a",
)
PROMPTS = [f"{person} {verb}" for person, verb in itertools.product(PEOPLE, VERBS)]


def about_cats(completions: list[str], **kwargs) -> list[float]:
    return [float("cat" in text or "kitten" in text) for text in completions]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("method", choices=("dpo", "grpo"))
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--output", default="aligned", help="where to write the adapter")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--no-inductor", action="store_true", help="start sooner, and need no C++ compiler")
    arguments = parser.parse_args()

    on_gpus = torch.cuda.is_available()
    settings = {"output_dir": arguments.output, "max_steps": arguments.steps, "use_cpu": not on_gpus, "bf16": on_gpus}
    settings |= {"learning_rate": 2e-3, "logging_steps": 5, "gradient_checkpointing": False, "report_to": "none"}
    # The reference is the same sharded model, with its adapter switched off.
    ours = {
        "peft_config": peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
        "compile_kwargs": {"options": {"inductor": not arguments.no_inductor}},
    }
    if arguments.method == "dpo":
        rows = [{"prompt": prompt, "chosen": " cat.", "rejected": " dog."} for prompt in PROMPTS]
        config = trl.DPOConfig(per_device_train_batch_size=4, **settings)
        trainer, key = (
            DPOTrainer(arguments.model, args=config, train_dataset=datasets.Dataset.from_list(rows), **ours),
            "rewards/margins",
        )
    else:
        data = datasets.Dataset.from_dict({"prompt": PROMPTS})
        config = trl.GRPOConfig(
            per_device_train_batch_size=16, num_generations=16, max_completion_length=3, top_k=20, **settings
        )
        trainer, key = GRPOTrainer(arguments.model, about_cats, config, train_dataset=data, **ours), "reward"
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        print(f"{key}:", " -> ".join(f"{log[key]:.2f}" for log in trainer.state.log_history if key in log))


if __name__ == "__main__":
    main()
