import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

from tests.weights.models import Odd, assert_same, compiled, on_cpu, on_meta, plain, refusal, train, whole
from yafsdp_compile.testing import run_ranks
from yafsdp_compile.weights import initialize


def _layers():
    return nn.ModuleDict(
        {
            "linear": nn.Linear(400, 30),
            "twin": nn.Linear(400, 30),
            "conv": nn.Conv2d(8, 16, 3),
            "norm": nn.BatchNorm1d(5),
            "lstm": nn.LSTM(16, 16),
            "transformer": nn.Transformer(32, 2, 1, 1, 64, batch_first=True),
            "odd": Odd(),
        }
    )


def _initialized(build, init=None):
    model = on_meta(build)
    torch.manual_seed(dist.get_rank())
    initialize(model, init)
    return whole(model), torch.rand(1).item()


def test_values_have_the_plain_models_distribution():
    results = run_ranks(_initialized, 3, _layers)
    values, expected = results[0][0], whole(plain(_layers))
    other_draw = whole(plain(_layers, seed=1))
    assert values.keys() == expected.keys()
    for name, reference in expected.items():
        if torch.equal(reference, other_draw[name]):
            assert_same(values[name], reference)
        elif reference.numel() >= 1000:
            assert values[name].std().item() == pytest.approx(reference.std().item(), rel=0.1), name
    assert values["linear.weight"].abs().max().item() == pytest.approx(1 / math.sqrt(400), rel=0.01)
    # The tie keeps the embedding's values, with its padding row, and not the head's.
    assert values["odd.embedding.weight"].abs().max() > 1
    assert (values["odd.head.weight"] == 0).all(1).tolist() == [row == 5 for row in range(7)]
    rows = torch.cat([values["linear.weight"], values["twin.weight"]])
    assert len(rows.unique(dim=0)) == len(rows)
    for other, _ in results[1:]:
        assert_same(other, values)
    assert len({draw for _, draw in results}) == 3, "each rank must keep its own generator"
    assert_same(run_ranks(_initialized, 2, _layers)[0][0], values)


def _stack():
    return nn.Sequential(*(nn.Linear(6, 6) for _ in range(4)))


def _awkward_init(module):
    if isinstance(module, nn.Linear):
        module.weight.data = torch.arange(36.0).view(6, 6) + torch.eye(6)
        module.bias = nn.Parameter(torch.ones(6))
        return
    first_row = module[0].weight.data[0]
    module[1].weight /= module[1].weight.norm()
    module[2].weight.copy_(module[1].weight.T)
    torch.add(module[0].bias, other=module[1].bias, out=module[2].bias)
    first_row.zero_()
    nn.init.eye_(module[3].weight)


def test_init_may_do_whatever_it_does_to_a_plain_model():
    expected = _stack()
    with torch.no_grad():
        expected.apply(_awkward_init)
    assert_same(run_ranks(_initialized, 2, _stack, _awkward_init)[1][0], whole(expected))


def _unseeded_init(module):
    if isinstance(module, nn.Linear):
        nn.init.constant_(module.bias, random.Random(dist.get_rank()).random())


def _replicas():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    model = on_meta(_stack, mesh=mesh)
    initialize(model, _unseeded_init)
    return {name: p.detach().to_local() for name, p in model.named_parameters()}


def test_replicas_are_equal_and_shards_are_not():
    shards = run_ranks(_replicas, 4)
    assert_same(shards[0], shards[2])
    assert_same(shards[1], shards[3])
    assert not torch.equal(shards[0]["0.weight"], shards[1]["0.weight"])


class Holey(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Linear(2, 2)
        self.never = nn.Parameter(torch.ones(4))
        self.partly = nn.Parameter(torch.ones(4))
        self.scaled = nn.Parameter(torch.ones(4))
        self.register_buffer("positions", torch.arange(4))
        self.register_buffer("mask", torch.ones(4, dtype=torch.bool), persistent=False)

    def reset_parameters(self):
        self.partly[:3] = 1
        self.scaled.mul_(2)
        self.mask[1:] = True


def _fill(module):
    for tensor in (*module.parameters(False), *module.buffers(False)):
        tensor.fill_(1)


def _fails_on_rank_1(module):
    if dist.get_rank() == 1:
        raise ValueError("no luck")


def _refusals():
    model = on_meta(Holey)
    before = list(model.parameters())
    with torch.device("meta"):
        unsharded = Odd()
    messages = {
        "holes": refusal(initialize, model),
        "init": refusal(initialize, on_meta(Odd), _fails_on_rank_1),
        "real": refusal(initialize, on_cpu(Odd)),
        "unsharded": refusal(initialize, unsharded),
        "different": refusal(initialize, [model, on_meta(Odd)][dist.get_rank()]),
    }
    assert all(now is then and now.is_meta for now, then in zip(model.parameters(), before))
    initialize(model, _fill)
    assert all((tensor == 1).all() for tensor in whole(model).values())
    return messages


def test_what_cannot_be_filled_is_refused_on_all_ranks():
    for messages in run_ranks(_refusals, 2):
        assert "every element of never, partly, scaled, positions, mask." in messages["holes"]
        assert "On rank 1: ValueError: no luck" in messages["init"]
        assert "this model has none" in messages["real"]
        assert "shard(model) first" in messages["unsharded"]
        assert "on the same model" in messages["different"]


def _train_with_early_optimizer():
    model = on_meta(Odd)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    model.scale.note = "kept"
    calls = []
    model.scale.register_hook(lambda grad: calls.append("grad"))
    model.scale.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    wrapper = compiled(model)
    initialize(wrapper)
    assert model.head.weight is model.embedding.weight and model.scale.note == "kept"
    start = whole(model)
    train(wrapper, optimizer, range(3))
    assert calls == ["grad", "accumulated"] * 3
    return start, whole(model)


def test_an_optimizer_made_on_the_meta_device_trains_the_model():
    start, end = run_ranks(_train_with_early_optimizer, 2)[0]
    reference = Odd()
    reference.load_state_dict({name: start[name] for name in reference.state_dict()})
    train(reference, torch.optim.SGD(reference.parameters(), lr=0.5), range(3))
    torch.testing.assert_close(end, whole(reference))


def _partly_real():
    with torch.device("meta"):
        model = _stack()
    model[1] = plain(nn.Linear, 6, 6)
    model = on_meta(lambda: model, ignore=[model[2].weight])
    initialize(model)
    assert type(model[2].weight) is nn.Parameter
    return whole(model)


def test_real_tensors_are_kept_and_ignored_ones_are_filled():
    first, second = run_ranks(_partly_real, 2)
    assert_same(first, second)
    assert_same(first["1.weight"], plain(nn.Linear, 6, 6).weight)
    assert 0 < first["2.weight"].abs().max() <= 1 / math.sqrt(6)


def test_a_single_process_needs_no_process_group(monkeypatch):
    model = on_meta(Odd)
    with monkeypatch.context() as under_torchrun:
        under_torchrun.setenv("WORLD_SIZE", "2")
        assert "no process group yet" in refusal(initialize, model)
    torch.manual_seed(0)
    initialize(model)
    assert model.head.weight is model.embedding.weight
    assert model.scale == 0.5 and model.offsets.tolist() == [0, 0.25, 0.5, 0.75]


def _emptied():
    model = on_meta(Odd).to_empty(device="cpu")
    return model.head.weight is model.embedding.weight, refusal(initialize, model)


def test_to_empty_keeps_ties_and_is_not_taken_for_initialised():
    tied, message = run_ranks(_emptied, 2)[0]
    assert tied and "do not call to_empty()" in message
