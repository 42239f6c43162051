"""LoRA on divided experts in 4 bits, against PEFT in one process on what bitsandbytes makes of those bits."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch._dynamo.utils import counters

import yafsdp_compile as yafsdp
from tests.harness import compiled, new_mesh, reference_step, run_cases, whole
from tests.scenarios.test_expert_adapters import MODELS, SIZES, step
from yafsdp_compile.simulation.sizes import at_hint, tensors_of

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
parametrize = pytest.importorskip("bitsandbytes.nn.parametrize")
pytestmark = pytest.mark.extras
STACKS = "gate_up_proj", "down_proj"


def base(**changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("qwen3_moe", **SIZES | MODELS["qwen3_moe"] | changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def adapted(model, nested=True, dequantized=False):
    """PEFT's own forward fails on such stacks at its second call, so a reference has them `dequantized`."""
    stacks = [(layer.mlp.experts, name) for layer in model.model.layers for name in STACKS]
    for layer, name in stacks:
        parametrize.replace_parameter_4bit(layer, name, nested)
    # PEFT finds a parametrized stack only by its full name.
    names = [f"model.layers.{at}.mlp.experts.{name}" for at in range(len(model.model.layers)) for name in STACKS]
    targets = {"target_modules": ["q_proj"], "target_parameters": names}
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, init_lora_weights=False, **targets))
    for layer, name in stacks if dequantized else ():
        value = torch.nn.Parameter(getattr(layer, name), requires_grad=False)
        torch.nn.utils.parametrize.remove_parametrizations(layer, name, leave_parametrized=False)
        setattr(layer, name, value)
    return model.train()


def trained(model):
    return [one for one in model.parameters() if one.requires_grad]


def follows_one_process(folder):
    counters.clear()
    reference, model = adapted(base(), dequantized=True), yafsdp.shard(adapted(base()), expert_ranks=2)
    assert model.get_decoder().layers[0].mlp.experts.get_base_layer().down_proj.to_local().shape == (
        2,
        16 * 24 * 9 // 16,
    )
    for run in (model, compiled(model)):
        model.zero_grad(), reference.zero_grad()
        torch.testing.assert_close(step(run, dist.get_rank(), 0), reference_step(reference, step, 0))
        gradients = [[whole(one.grad) for one in trained(each)] for each in (model, reference)]
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    assert not counters["graph_break"]
    backwards = [one.graphs.backward for one in yafsdp.explain(model).regions if one.graphs.backward]
    saved = [node for one in backwards for node in one.graph.find_nodes(op="placeholder")]
    shapes = [[*map(at_hint, one.shape)] for node in saved for one in tensors_of(node)]
    assert shapes and not {(2, 16, 24), (2, 24, 16), (2, 48, 16), (2, 16, 48)} & {*map(tuple, shapes)}
    ids = torch.arange(9)[None]
    with yafsdp.unsharded(model), torch.no_grad():
        torch.testing.assert_close(model(ids).logits, reference(ids).logits)
    yafsdp.export(model, folder)
    torch.testing.assert_close(
        peft.load_peft_weights(str(folder), device="cpu"), peft.get_peft_model_state_dict(reference)
    )
    merged = {name: one.clone() for name, one in yafsdp.full_weights(model, merge_lora=True)}
    opened = type(plain := base()).from_pretrained(None, config=plain.config, state_dict=merged)
    torch.testing.assert_close(opened(ids).logits, reference(ids).logits, rtol=1e-4, atol=1e-4)


def bad_sizes_are_named():
    model = adapted(base(hidden_size=20, moe_intermediate_size=12))
    with pytest.raises(yafsdp.ShardingError, match="do not fill its blocks of 64"):
        yafsdp.shard(model, mesh=new_mesh(), expert_ranks=2)


@pytest.mark.long
def test_a_model(tmp_path):
    run_cases(2, functools.partial(follows_one_process, tmp_path), bad_sizes_are_named, timeout=300)


def under_the_trainer(folder):
    """Its linear layers are in 4 bits too. The run that resumes has no divided experts."""
    from yafsdp_compile.integrations import Trainer

    rows = [{"input_ids": row, "labels": row} for row in torch.arange(128).view(16, 8) ** 2 % 50]
    settings = {"use_cpu": True, "max_steps": 4, "save_steps": 2, "learning_rate": 0.1, "optim": "sgd"}
    settings |= {"per_device_train_batch_size": 2, "disable_tqdm": True, "report_to": "none"}
    config, results = transformers.BitsAndBytesConfig(load_in_4bit=True), []
    for ranks, resume in ((None, None), (2, None), (1, str(folder / "1" / "checkpoint-2"))):
        model = transformers.Qwen3MoeForCausalLM.from_pretrained(folder, quantization_config=config, use_kernels=False)
        torch.manual_seed(0)
        own = {"compile_kwargs": {"options": {"inductor": False}}, "shard_kwargs": {"expert_ranks": ranks}}
        arguments = transformers.TrainingArguments(str(folder / str(len(results))), **settings)
        kind = functools.partial(Trainer, **own) if ranks else transformers.Trainer
        kind(model := adapted(model, False, not ranks), arguments, train_dataset=rows).train(resume)
        results.append([whole(one) for one in trained(model)])
    torch.testing.assert_close(results[1:], [results[0]] * 2, rtol=1e-3, atol=1e-5)


@pytest.mark.slow
def test_the_trainer_follows_ddp_and_resumes(tmp_path):
    base(num_hidden_layers=2).save_pretrained(tmp_path)
    run_cases(2, functools.partial(under_the_trainer, tmp_path), timeout=400)
