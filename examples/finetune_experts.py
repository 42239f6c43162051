"""Fine-tunes a small mixture of experts with LoRA on the experts too, through TRL's `SFTTrainer`.

Run it with: torchrun --standalone --nproc-per-node 2 examples/finetune_experts.py --output_dir experts
On CPUs add --use_cpu --bf16 false. Without --model, it makes a tiny Qwen3 with random weights.
"""

from dataclasses import dataclass
from pydoc_data.topics import topics

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer, ByT5Tokenizer, HfArgumentParser, Qwen3MoeConfig, set_seed
from trl import SFTConfig

from yafsdp_compile.integrations import SFTTrainer

TINY = {"hidden_size": 64, "moe_intermediate_size": 32, "num_hidden_layers": 4, "num_experts": 8, "vocab_size": 384}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts_per_tok": 2}


@dataclass
class Recipe:
    model: str | None = None
    expert_ranks: int = 2
    lora_rank: int = 8
    no_inductor: bool = False


def main(argv: list[str] | None = None) -> None:
    recipe, config = HfArgumentParser([Recipe, SFTConfig]).parse_args_into_dataclasses(argv)
    set_seed(config.seed)
    if recipe.model:
        model, tokenizer = (
            AutoModelForCausalLM.from_pretrained(recipe.model),
            AutoTokenizer.from_pretrained(recipe.model),
        )
    else:
        model, tokenizer = AutoModelForCausalLM.from_config(Qwen3MoeConfig(**TINY)), ByT5Tokenizer()
    # Python's own manual, a paragraph to a row.
    rows = [one[:200] for topic in topics.values() for one in topic.split("\n\n") if len(one) > 40]
    adapter = LoraConfig(
        r=recipe.lora_rank,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
        task_type="CAUSAL_LM",
    )
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_dict({"text": rows}),
        processing_class=tokenizer,
        peft_config=adapter,
        shard_kwargs={"expert_ranks": recipe.expert_ranks},
        compile_kwargs={"options": {"inductor": not recipe.no_inductor}},
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
