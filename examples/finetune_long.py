"""Fine-tunes on long packed rows with TRL's SFTTrainer. Ranks divide each row's tokens between them.

    torchrun --nproc-per-node 8 examples/finetune_long.py --output_dir tuned --context_ranks 8 --max_length 65536

It takes every flag of SFTConfig; on CPUs, add --use_cpu.
"""

from dataclasses import dataclass, field
from pydoc_data.topics import topics

import datasets
import transformers
import trl

from yafsdp_compile.integrations import SFTTrainer


@dataclass
class Recipe:
    model: str = field(default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"help": "A Hub name or a folder."})
    data: str | None = field(
        default=None, metadata={"help": "JSON Lines in a format of SFTTrainer. By default, Python's help topics."}
    )
    context_ranks: int = field(default=2, metadata={"help": "How many ranks share a row."})
    peak_memory: str = field(default="auto", metadata={"help": "What a rank may use, such as 70GiB."})
    inductor: bool = field(default=True, metadata={"help": "--no_inductor starts sooner and runs slower."})


def main(argv: list[str] | None = None) -> None:
    parser = transformers.HfArgumentParser([Recipe, trl.SFTConfig], description=__doc__)
    # `peak_memory` recomputes only what it must, so no layer needs checkpointing by hand.
    parser.set_defaults(packing=True, max_length=8192, per_device_train_batch_size=1, gradient_checkpointing=False)
    recipe, args = parser.parse_args_into_dataclasses(argv)

    texts = {"text": list(topics.values())}
    trainer = SFTTrainer(
        recipe.model,
        args,
        train_dataset=datasets.Dataset.from_json(recipe.data) if recipe.data else datasets.Dataset.from_dict(texts),
        shard_kwargs={"context_ranks": recipe.context_ranks},
        compile_kwargs={"options": {"peak_memory": recipe.peak_memory, "inductor": recipe.inductor}},
    )
    trainer.train(resume_from_checkpoint=args.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_state()


if __name__ == "__main__":
    main()
