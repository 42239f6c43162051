"""Each recipe in examples/ follows its own run under DDP, here on a tiny model."""

import json
import runpy
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.integrations.common import assert_follows, curve, on_ranks, save_llama, transformers, whole

pytestmark = [pytest.mark.extras, pytest.mark.slow]
peft = pytest.importorskip("peft")
pytest.importorskip("trl")

EXAMPLES = Path(__file__).parents[2] / "examples"
FLAGS = (
    "--use_cpu --bf16 false --no_inductor --max_steps 6 --logging_steps 1 --per_device_train_batch_size 2 "
    "--gradient_accumulation_steps 2 --learning_rate 0.02 --adam_epsilon 0.01 --disable_tqdm true"
)


def _both(script, root, flags):
    main = runpy.run_path(str(EXAMPLES / script))["main"]
    for name, more in (("ours", []), ("ddp", ["--ddp"])):
        main([*FLAGS.split(), *flags, *more, "--model", str(root / "base"), "--output_dir", str(root / name)])
        dist.barrier()


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("pretrain.py", "--length 64"),
        ("finetune_sft.py", "--max_length 128"),
        ("finetune_sft.py", "--max_length 128 --lora_rank 2 --data {data}"),
    ],
)
def test_a_recipe_follows_ddp_and_its_model_opens(tmp_path, script, flags):
    save_llama(tmp_path / "base")
    chats = ([{"role": "user", "content": f"{n}²?"}, {"role": "assistant", "content": str(n * n)}] for n in range(40))
    (data := tmp_path / "data.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    on_ranks(_both, 2, script, tmp_path, [flag.format(data=data) for flag in flags.split()])

    opener = peft.AutoPeftModelForCausalLM if "lora" in flags else transformers.AutoModelForCausalLM
    runs = []
    for folder in (tmp_path / "ours", tmp_path / "ddp"):
        history = json.loads((folder / "trainer_state.json").read_text())["log_history"]
        runs.append((curve(history), whole(opener.from_pretrained(folder))))
    assert_follows(*runs)
    assert {("loss", 6), ("eval_loss", 6)} <= runs[0][0].keys()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "ours").eos_token == "<eos>"


def _experts(folder):
    runpy.run_path(str(EXAMPLES / "finetune_experts.py"))["main"]([*FLAGS.split(), "--output_dir", str(folder)])


def test_the_recipe_for_experts_learns_and_saves_their_adapters(tmp_path):
    on_ranks(_experts, 2, tmp_path)
    losses = curve(json.loads((tmp_path / "trainer_state.json").read_text())["log_history"])
    assert losses["loss", 6] < losses["loss", 1]
    stored = peft.load_peft_weights(str(tmp_path), device="cpu")
    assert [bool(one.any()) for name, one in stored.items() if "experts" in name] == [True] * 4 * 4
