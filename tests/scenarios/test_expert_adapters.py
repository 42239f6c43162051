"""PEFT's LoRA on stacks of experts, against PEFT itself in one process."""

import copy
import functools
import itertools

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import yafsdp_compile as yafsdp
from tests.harness import assert_matches, compiled, device, run_cases, whole
from yafsdp_compile.simulation.sizes import at_hint, tensors_of

pytestmark = [pytest.mark.extras, pytest.mark.long]
peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")

EXPERTS, WIDTH, INNER = 4, 16, 24
SIZES = {"hidden_size": WIDTH, "num_hidden_layers": 3, "num_attention_heads": 2, "num_key_value_heads": 1}
SIZES |= {"vocab_size": 67, "head_dim": 16, "num_experts_per_tok": 2, "use_cache": False, "initializer_range": 0.2}
MODELS = {
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": INNER},
    # Its stacks are transposed, and have biases.
    "gpt_oss": {"num_local_experts": EXPERTS, "intermediate_size": INNER, "sliding_window": 4},
}


def build(name, checkpoints=False, **changes):
    config = transformers.AutoConfig.for_model(name, **SIZES | MODELS[name] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **targets))
    if checkpoints:
        model.gradient_checkpointing_enable()
        model.disable_input_require_grads()
    return model.train()


def step(model, rank, number):
    ids = torch.randint(67, (2, 7), generator=torch.Generator().manual_seed(10 * number + rank)).to(device())
    (loss := model(input_ids=ids, labels=ids).loss).backward()
    return loss


def matches(name, ranks=None, checkpoints=False, **options):
    counters.clear()
    model = assert_matches(
        functools.partial(build, name, checkpoints),
        step,
        lambda model: compiled(yafsdp.shard(model, expert_ranks=ranks), options=options),
        steps=2,
        rtol=1e-3,
        atol=1e-4,
    )
    assert not counters["graph_break"], counters["graph_break"]
    assert_no_stack_is_made(model)


def assert_no_stack_is_made(model):
    """In float32 transformers runs a loop of its own, whose backward makes a gradient for a frozen stack too."""
    for region in yafsdp.explain(model).regions:
        nodes = (node for part in region.graphs.modules.values() for node in part.graph.nodes)
        products = (node for node in nodes if "mm" in str(node.target) and "fallback_backward" not in str(node.target))
        results = (one for node in products for one in tensors_of(node) if one.ndim == 3)
        assert not [one for one in results if {*map(at_hint, one.shape[1:])} in ({WIDTH, INNER}, {WIDTH, 2 * INNER})]


def divided_ones_run_uncompiled_and_export(folder):
    torch.manual_seed(0)
    reference = build("qwen3_moe")
    torch.manual_seed(0)
    model, ids = yafsdp.shard(build("qwen3_moe"), expert_ranks=2), torch.arange(9)[None]
    torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    with model.disable_adapter(), reference.disable_adapter():
        torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    yafsdp.export(model, folder)
    stored = peft.load_peft_weights(str(folder), device="cpu")
    torch.testing.assert_close(stored, peft.get_peft_model_state_dict(reference), rtol=0, atol=0)
    merged = {name: whole(one).clone() for name, one in yafsdp.full_weights(model, merge_lora=True)}
    plain = reference.merge_and_unload()
    opened = type(plain).from_pretrained(None, config=plain.config, state_dict=merged)
    torch.testing.assert_close(opened.state_dict(), plain.state_dict())


def test_on_cpus(tmp_path):
    run_cases(
        2,
        functools.partial(matches, "qwen3_moe", checkpoints=True, peak_memory="1GiB"),
        functools.partial(matches, "gpt_oss", 2, checkpoints=True),
        functools.partial(divided_ones_run_uncompiled_and_export, tmp_path),
        timeout=400,
    )


def under_autocast():
    """Through torch's grouped kernel, whose rows must be aligned."""
    torch.manual_seed(0)
    # Rounding would change which experts a token chooses, so it takes all.
    reference = build("qwen3_moe", num_experts_per_tok=EXPERTS).to(device())
    model = compiled(yafsdp.shard(copy.deepcopy(reference), expert_ranks=2), inductor=True)
    for one, ranks in ((model, [dist.get_rank()]), (reference, range(2))):
        # In any one batch, rounding alone may put a gradient a tenth off.
        for rank, number in itertools.product(ranks, range(4)):
            with torch.autocast(device(), torch.bfloat16):
                ids = torch.randint(67, (2, 7), generator=torch.Generator().manual_seed(rank + 10 * number)).to(
                    device()
                )
                loss = one(input_ids=ids, labels=ids).loss / len(ranks)
            loss.backward()
    for ours, (name, theirs) in zip(model.parameters(), reference.named_parameters()):
        assert theirs.grad is None or (whole(ours.grad) - theirs.grad).norm() < 0.08 * theirs.grad.norm(), name
    assert_no_stack_is_made(model)


@pytest.mark.inductor
def test_on_gpus():
    run_cases(2, under_autocast, device="cuda", timeout=500)
