"""A load gives back what was saved, whatever its form, and the run goes on bit for bit."""

import collections
import copy
import dataclasses
import functools
import gc
import inspect

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import Tensor, nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from tests.harness import Stack, batch, compiled, plain_step, run_cases, whole
from tests.sharding.test_experts import moe
from yafsdp_compile import ShardingError, load_checkpoint, optim, save_checkpoint, shard
from yafsdp_compile.integrations import states
from yafsdp_compile.testing import run_ranks

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: object


def plain(value, layout=False):
    """Types and values that `==` can compare. With `layout`, also how each tensor is cut."""
    again = functools.partial(plain, layout=layout)
    if isinstance(value, Tensor):
        values = whole(value.detach())
        cut = (getattr(value, "placements", None), value.layout) if layout else None
        return cut, value.dtype, tuple(value.shape), value.requires_grad, values.to_dense().tolist()
    if isinstance(value, dict):
        return type(value), [(key, again(one)) for key, one in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), [*map(again, value)]
    return (Box, again(value.content)) if isinstance(value, Box) else (type(value), value)


class Noting(nn.Linear):
    def __init__(self, notes=None):
        super().__init__(3, 7)
        self.notes = notes

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


class Keeping(torch.optim.SGD):
    """torch's own `load_state_dict` would cast the tensors, and cannot rebuild every container."""

    more = None

    def state_dict(self):
        return {**super().state_dict(), "more": self.more}

    def load_state_dict(self, state):
        own = dict(zip(state["param_groups"][0]["params"], self.param_groups[0]["params"]))
        self.state.update({own.get(key, key): value for key, value in state["state"].items()})
        self.more = state["more"]


TENSORS = {
    "shard": lambda weight: weight * 2,
    "narrow shard": lambda weight: weight.bfloat16(),
    "mask": lambda weight: weight > 0,
    "rows": lambda weight: weight.amax(1),
    "transposed": lambda weight: weight.t() + 1,
    "sum": lambda weight: (weight * 8).round().sum(0),
    "scalar": lambda weight: (weight * 8).round().sum(),
    "whole": lambda weight: whole(weight).clone(),
    "count": lambda weight: torch.tensor(2**40 + 1),
    "view": lambda weight: torch.arange(12.0).view(3, 4)[1:, ::2],
    "empty": lambda weight: torch.zeros(0, 2),
    "sparse": lambda weight: torch.eye(3).to_sparse(),
    "trained": lambda weight: torch.ones(2, requires_grad=True),
}
OWN = {
    "own number": lambda weight: dist.get_rank(),
    "own rows": lambda weight: weight.to_local().clone(),
    "own length": lambda weight: [torch.ones(1) for _ in range(dist.get_rank())],
}
KEYS = st.sampled_from(["a", "a.b", "b", "0", 0, 1, "step", (1, 2), None])


def recipes(makers):
    """Of a state, as data that `made` builds it from."""
    constants = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=3)
    leaves = st.tuples(st.just("made"), st.sampled_from([*makers])) | st.tuples(st.just("constant"), constants)

    def containers(inner):
        return (
            st.tuples(st.sampled_from(["list", "tuple", "deque"]), st.lists(inner, max_size=3))
            | st.tuples(st.sampled_from(["dict", "ordered"]), st.dictionaries(KEYS, inner, max_size=3))
            | st.tuples(st.sampled_from(["box", "twice"]), inner)
        )

    return st.recursive(leaves, containers, max_leaves=6)


def made(recipe, weight):
    kind, inner = recipe
    if kind in ("made", "constant"):
        return (TENSORS | OWN)[inner](weight.detach()) if kind == "made" else inner
    if kind in ("box", "twice"):
        return Box(made(inner, weight)) if kind == "box" else Pair(*[made(inner, weight)] * 2)
    if kind in ("dict", "ordered"):
        items = ((key, made(one, weight)) for key, one in inner.items())
        return dict(items) if kind == "dict" else collections.OrderedDict(items)
    return {"list": list, "tuple": tuple, "deque": collections.deque}[kind](made(one, weight) for one in inner)


def generated(makers, count):
    found = [[("list", [("made", name) for name in makers])] * 5]

    @settings(
        max_examples=count,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=[*HealthCheck],
    )
    @given(st.lists(recipes(makers), min_size=5, max_size=5))
    def collect(example):
        found.append(example)

    collect()
    return found


def _fresh():
    torch.manual_seed(0)
    model = shard(Noting())
    return model, Keeping(model.parameters())


def _state(model, optimizer, value):
    return model.notes, optimizer.state[model.weight], optimizer.state["shared"], optimizer.more, value


def _save_generated(folder, examples):
    gc.freeze()
    model, expected = _fresh()[0], []
    for number, example in enumerate(examples):
        optimizer = Keeping(model.parameters())
        model.notes, optimizer.state[model.weight], optimizer.state["shared"], optimizer.more, value = (
            made(recipe, model.weight) for recipe in example
        )
        saving = save_checkpoint(folder / str(number), model, optimizer, value=value, background=bool(number % 2))
        expected.append([plain(_state(model, optimizer, value), layout) for layout in (False, True)])
        assert saving is None or saving.result() is None
    return expected


def _load_generated(folder, expected, layout):
    gc.freeze()
    model = _fresh()[0]
    for number, each in enumerate(expected):
        model.notes, optimizer = {"stale": 1}, Keeping(model.parameters())
        value = load_checkpoint(folder / str(number), model, optimizer)["value"]
        assert plain(_state(model, optimizer, value), layout) == each[layout], number


def _round_trip(folder, examples):
    _load_generated(folder, expected := _save_generated(folder, examples), layout=True)
    return [each[:1] for each in expected]


def test_generated_state_comes_back_to_each_rank(tmp_path):
    run_ranks(_round_trip, 2, tmp_path, generated(TENSORS | OWN, 15))


def test_generated_state_comes_back_on_other_numbers_of_ranks(tmp_path):
    expected = run_ranks(_round_trip, 2, tmp_path, generated(TENSORS, 8))[0]
    for ranks in (1, 3):
        run_ranks(_load_generated, ranks, tmp_path, expected, False)


class Shampoo(torch.optim.Optimizer):
    """Keeps a flag, an int, and lists of shards and of whole tensors for each parameter, and a count for them all."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        self.state["count"] = self.state.get("count", 0) + 1
        for parameter in self.param_groups[0]["params"]:
            state, gradient = self.state[parameter], whole(parameter.grad)
            state["odd"], state["steps"] = not state.get("odd"), state.get("steps", 0) + 1
            state["recent"] = [*state.get("recent", [])[-1:], parameter.grad.clone()]
            state["factors"] = [*state.get("factors", []), gradient.square()]
            scale = sum(state["factors"]).mean().item() + state["odd"] + state["steps"] + self.state["count"]
            parameter.sub_(sum(state["recent"]), alpha=self.param_groups[0]["lr"] / scale)


TORCHS = [one for one in vars(torch.optim).values() if inspect.isclass(one) and one is not torch.optim.Optimizer]
TORCHS = [one for one in TORCHS if issubclass(one, torch.optim.Optimizer)]
SETTINGS = {"SGD": {"momentum": 0.9}, "LBFGS": {"max_iter": 2}, "RMSprop": {"momentum": 0.5, "centered": True}}


def _job(kind, seed):
    torch.manual_seed(seed)
    if kind is torch.optim.SparseAdam:
        # It cannot step shards.
        model = shard(
            nn.Sequential(nn.Embedding(9, 3, sparse=True).requires_grad_(False), nn.Linear(3, 3)), ignore=["0"]
        )
        return model, kind(model[0].requires_grad_(True).parameters(), lr=0.01)
    model = shard(nn.Linear(6, 3))
    parameters = [one for one in model.parameters() if one.ndim == 2 or "Muon" not in kind.__name__]
    return model, kind(parameters, lr=0.01, **SETTINGS.get(kind.__name__, {}))


def _train(model, optimizer, steps):
    def closure():
        model.zero_grad()
        if isinstance(optimizer, torch.optim.SparseAdam):
            (loss := model(torch.tensor([dist.get_rank(), number])).square().sum()).backward()
        else:
            loss = plain_step(model, dist.get_rank(), number)
        dist.all_reduce(loss := loss.detach())
        return loss

    for number in steps:  # noqa: B007
        optimizer.step(closure)
    return plain([*model.parameters()])


def resumes(folder, kind):
    gc.freeze()
    _train(*(unbroken := _job(kind, 0)), range(2))
    save_checkpoint(folder / "all", *unbroken)
    states.save_model(unbroken[0], folder / "model.safetensors")
    states.save_optimizer(unbroken[1], folder / "optimizer.pt")
    load_checkpoint(folder / "all", *(ours := _job(kind, 1)))
    states.load_model((trainers := _job(kind, 1))[0], folder / "model.safetensors")
    states.load_optimizer(trainers[1], folder / "optimizer.pt")
    for _, optimizer in (ours, trainers):
        assert plain(optimizer.state_dict(), layout=True) == plain(unbroken[1].state_dict(), layout=True), kind
    expected = _train(*unbroken, range(2, 4))
    assert _train(*ours, range(2, 4)) == expected == _train(*trainers, range(2, 4)), kind


def test_every_optimizer_resumes_bit_for_bit(tmp_path):
    assert len(TORCHS) >= 15
    run_cases(2, *(functools.partial(resumes, tmp_path, kind) for kind in (*TORCHS, optim.Muon, Shampoo)))


def an_optimizer_loads_its_own_state(folder):
    for wrap in (shard, lambda model: model):
        model = wrap(Stack(1))
        _train(model, optimizer := Shampoo(model.parameters(), 0.01), range(2))
        optimizer.load_state_dict(saved := copy.deepcopy(optimizer.state_dict()))
        assert optimizer.state["count"] == 2 and plain(optimizer.state_dict()) == plain(saved)


def state_from_before_the_sharding_is_cut_at_any_depth(folder):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := Noting()).parameters())
    optimizer.state[model.weight] = state = {"earlier": [(model.weight.detach() * 2, torch.ones(2))], "count": 1}
    expected = plain(state)
    shard(model)
    state = optimizer.state[model.weight]
    assert plain(state) == expected and isinstance(state["earlier"][0][0], DTensor)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.notes = nn.Linear(6, 5), nn.BatchNorm1d(5), {}
        self.register_buffer("positives", torch.tensor(0))

    def forward(self, x):
        self.positives += (x > 0).sum()
        return self.norm(self.first(x)).tanh()

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def _counting(**arguments):
    model = shard(Counting(), **arguments) if arguments else Counting()
    return compiled(model), torch.optim.SGD(model.parameters(), lr=0.1)


def _count(model, optimizer, steps):
    for number in steps:
        plain_step(model, dist.get_rank(), number)
        optimizer.step()
        optimizer.zero_grad()
        model.notes[number] = dist.get_rank()
    return plain(dict(model.state_dict()))


def buffers_and_extra_state_are_each_ranks_own(folder):
    for arguments in ({}, {"broadcast_buffers": False}, {"offload": True}):
        saved = _count(*(unbroken := _counting(**arguments)), range(2))
        save_checkpoint(folder / "counting", *unbroken)
        load_checkpoint(folder / "counting", *(resumed := _counting(**arguments)))
        assert _count(*resumed, ()) == saved
        assert _count(*resumed, range(2, 4)) == _count(*unbroken, range(2, 4))


def groups_may_change_their_order(folder):
    model = shard(nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6)))
    optimizers = [torch.optim.Adam([*model.named_parameters()][::step]) for step in (1, -1)]
    _train(model, optimizers[0], range(1))
    save_checkpoint(folder / "order", model, optimizers[0])
    load_checkpoint(folder / "order", model, optimizers[1])
    assert all(plain(optimizers[0].state[one]) == plain(optimizers[1].state[one]) for one in model.parameters())
    assert optimizers[1].param_groups[0]["param_names"][0] == "1.bias"


def two_optimizers_may_share_parameters(folder):
    model = shard(Stack(1))
    old, new = ([torch.optim.Adam(model.parameters()), torch.optim.Adamax(model.parameters())] for _ in range(2))
    for optimizer in old:
        _train(model, optimizer, range(1))
    save_checkpoint(folder / "two", model, old)
    load_checkpoint(folder / "two", model, new)
    assert plain([one.state_dict() for one in new], layout=True) == plain(
        [one.state_dict() for one in old], layout=True
    )


def what_cannot_be_saved_is_refused(folder):
    model = shard(Noting())
    save_checkpoint(folder / "refused", model, None)
    stranger = shard(Noting(), offload=True).weight.detach()
    uneven = [model.weight.detach()] * dist.get_rank()
    for message, model.notes in {"lambda": lambda: 0, "on a mesh": stranger, "disagree": uneven}.items():
        with pytest.raises(ShardingError, match=message):
            save_checkpoint(folder / "refused", model, None)
    load_checkpoint(folder / "refused", model, None)
    assert model.notes is None


def torchs_tools_open_it(folder):
    _train(*(job := _job(torch.optim.AdamW, 0)), range(1))
    save_checkpoint(folder / "tools", *job, step=1, own=dist.get_rank())
    weight, moment = whole(job[0].weight), whole(job[1].state[job[0].weight]["exp_avg"])
    if dist.get_rank() == 0:
        dcp_to_torch_save(folder / "tools", folder / "tools.pt")
        found = torch.load(folder / "tools.pt", weights_only=False)
        assert torch.equal(found["model"]["weight"], weight) and found["step"] == 1
        assert torch.equal(found["optimizer"]["state"]["weight"]["exp_avg"], moment)
    dist.barrier()


def a_damaged_file_is_named(folder):
    save_checkpoint(folder / "damaged", *(job := _job(torch.optim.AdamW, 0)))
    (file,) = (folder / "damaged").glob("*/__1_0.distcp")
    dist.barrier()
    for damage in (lambda: file.write_bytes(file.read_bytes()[:100]), file.unlink):
        damage() if dist.get_rank() == 0 else None
        with pytest.raises(ShardingError, match=r"__1_0\.distcp is missing or damaged"):
            load_checkpoint(folder / "damaged", *job)


def test_odd_state(tmp_path):
    cases = [
        an_optimizer_loads_its_own_state,
        state_from_before_the_sharding_is_cut_at_any_depth,
        buffers_and_extra_state_are_each_ranks_own,
        groups_may_change_their_order,
        two_optimizers_may_share_parameters,
        what_cannot_be_saved_is_refused,
        torchs_tools_open_it,
        a_damaged_file_is_named,
    ]
    run_cases(2, *(functools.partial(case, tmp_path) for case in cases), setup=gc.freeze)


def _save_own(folder):
    model = shard(Counting())
    model(batch(dist.get_rank(), 0))
    (optimizer := torch.optim.SGD(model.parameters())).state[model.first.bias] = {
        "rows": model.first.bias.to_local().detach()
    }
    save_checkpoint(folder / "buffers", model, optimizer)
    torch.manual_seed(dist.get_rank())
    save_checkpoint(folder / "parameters", Noting(), None)
    return plain(dict(model.state_dict()))


def _load_on_more(folder, first):
    model = shard(Counting())
    with pytest.raises(ShardingError, match=r"its own optimizer.*None for it"):
        load_checkpoint(folder / "buffers", model, torch.optim.SGD(model.parameters()))
    load_checkpoint(folder / "buffers", model, None)
    assert plain(dict(model.state_dict())) == first
    with pytest.raises(ShardingError, match=r"its own bias, weight.*on 2 ranks"):
        load_checkpoint(folder / "parameters", Noting(), None)


def test_other_numbers_of_ranks_get_rank_0s_buffers_and_no_ranks_parameters(tmp_path):
    first, second = run_ranks(_save_own, 2, tmp_path)
    assert first != second
    run_ranks(_load_on_more, 3, tmp_path, first)


def _across_topologies(folder):
    def tensor_parallel(model):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        return shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])

    def on(**arguments):
        return functools.partial(shard, **arguments)

    def job(build, wrap, seed):
        torch.manual_seed(seed)
        model = wrap(build())
        return model, [torch.optim.Adam(model.parameters()), Shampoo(model.parameters(), 0.01)]

    def state(model, optimizers):
        return plain([dict(model.state_dict()), [one.state_dict() for one in optimizers]])

    gc.freeze()
    others = on(mesh=init_device_mesh("cpu", (2, 2))), on(offload=True), on(placement=lambda _: Shard(-1))
    families = {
        lambda: nn.Sequential(nn.Linear(6, 12), nn.Linear(12, 3)): (tensor_parallel, *others, on(replicate=["1"])),
        moe(1): (on(expert_ranks=2), on(), on(expert_ranks=4)),
    }
    for build, wraps in families.items():
        for saver, loader in zip(wraps, (*wraps[1:], wraps[0])):
            model, optimizers = saved = job(build, saver, 0)
            for parameter in model.parameters():
                parameter.grad = parameter.detach().sin()
            for optimizer in optimizers:
                optimizer.step(lambda: None)
            save_checkpoint(folder, model, optimizers)
            for wrap in (saver, loader):
                load_checkpoint(folder, *(loaded := job(build, wrap, 1)))
                assert state(*loaded) == state(*saved), wrap
                for one, own in loaded[1][0].state.items():
                    cuts = [getattr(each, "placements", None) for each in (own["exp_avg"], one)]
                    assert cuts[0] == cuts[1], (saver, wrap)


@pytest.mark.long
def test_state_passes_between_topologies(tmp_path):
    run_ranks(_across_topologies, 4, tmp_path, timeout=280)


def _quantized(folder):
    import torchao.optim

    def job():
        model = shard(nn.Linear(6, 2048, bias=False))
        return model, getattr(torchao.optim, f"AdamW{kind}")(model.parameters())

    with torch.compiler.set_stance("force_eager"):
        for kind, background in (("8bit", False), ("8bit", True), ("4bit", False), ("Fp8", False)):
            _train(*(unbroken := job()), range(2))
            save_checkpoint(folder, *unbroken, background=background)
            expected = _train(*unbroken, range(2, 4))
            load_checkpoint(folder, *(resumed := job()))
            assert type(resumed[1].state[resumed[0].weight]["exp_avg"].to_local()).__name__ == f"OptimState{kind}"
            assert _train(*resumed, range(2, 4)) == expected


@pytest.mark.extras
def test_quantized_state_stays_quantized(tmp_path):
    pytest.importorskip("torchao")
    run_ranks(_quantized, 2, tmp_path)
