"""What earlier releases wrote on two ranks still opens. The expected values come from unsharded models."""

import gc
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor import DTensor, Shard

from tests.stored.recipes import (
    SAVED_AT,
    STEPS,
    Experts,
    Net,
    Noted,
    Remembering,
    accelerated,
    adamw,
    filled,
    llama,
    lora,
    noted,
    train,
    trainer,
)
from yafsdp_compile import export, load, load_checkpoint, shard
from yafsdp_compile.testing import run_ranks

safetensors = pytest.importorskip("safetensors.torch")

STORED, LATER = RELEASES = [Path(__file__).parent / name for name in ("ce2f468", "2350fc2")]
each_size = pytest.mark.parametrize("ranks", [2, 3])
# An export does not know how many ranks wrote it.
any_size = pytest.mark.parametrize("ranks", [pytest.param(2, marks=pytest.mark.slow), 3])


def _whole(state):
    return {name: (t.full_tensor() if isinstance(t, DTensor) else t).clone() for name, t in state.items()}


def _snapshot(model, optimizer):
    weights = {name.removeprefix("_orig_mod."): t for name, t in _whole(model.state_dict()).items()}
    moments = [_whole(optimizer.state[parameter]) for parameter in model.parameters()]
    return weights, moments, optimizer.param_groups[0]["lr"]


def _plain(steps, build=Net):
    model = filled(build)
    optimizer, scheduler = adamw(model)
    train(model, optimizer, scheduler, steps)
    return _snapshot(model, optimizer)


def _on_ranks(function, ranks, *args):
    return run_ranks(_frozen, ranks, function, *args, timeout=240)


def _frozen(function, *args):
    # Spares `shard` its search for optimizers among all the objects that imports have made.
    gc.freeze()
    return function(*args)


def _open_checkpoint(build=Net, folder=STORED / "checkpoint"):
    model = shard(build())
    assert build is Net or dist.get_world_size() == 3 or model.stack.placements == (Shard(1),)
    optimizer = torch.optim.AdamW(model.parameters())
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments}
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return _snapshot(model, optimizer)


@each_size
def test_a_distributed_checkpoint_opens(ranks):
    torch.testing.assert_close(_on_ranks(_open_checkpoint, ranks), [_plain(SAVED_AT)] * ranks)


@pytest.mark.parametrize("folder", [STORED / "checkpoint-experts", STORED.parent / "fsdp2"], ids=["ours", "fsdp2"])
def test_a_checkpoint_that_was_cut_by_rows_opens_in_another_cut(folder):
    torch.testing.assert_close(_on_ranks(_open_checkpoint, 2, Experts, folder), [_plain(SAVED_AT, Experts)] * 2)


def _resume_checkpoints():
    found, rank, is_same = [], dist.get_rank(), dist.get_world_size() == 2
    for folder in (STORED, LATER):
        optimizer, scheduler = adamw(model := shard(Net()))
        more = {"scheduler": scheduler} if folder is LATER else {}
        values = load_checkpoint(folder / "checkpoint", model, optimizer, **more)
        found.append(_snapshot(model, optimizer))
    assert values == {"step": SAVED_AT} | ({"own": [rank]} if is_same else {}) and scheduler.last_epoch == SAVED_AT
    assert rank == 2 or torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(rank).get_state())

    optimizer = Remembering((model := shard(Noted())).parameters())
    load_checkpoint(LATER / "checkpoint-noted", model, optimizer)
    assert model.notes == {0: "first", "gained": [1, 2]}
    remembered = [optimizer.state[one] for one in model.parameters()]
    remembered = [{**state, "gradients": [one.full_tensor() for one in state["gradients"]]} for state in remembered]

    if is_same:
        optimizer, _ = adamw(model := shard(Net()))
        for part, state in zip((model, optimizer), torch.load(LATER / f"rank{rank}.pt")):
            part.load_state_dict(state)
        optimizer.step()
        found.append(_snapshot(model, optimizer))
    return found, remembered


@each_size
def test_load_checkpoint_opens_all_checkpoints_and_each_ranks_file_opens(ranks):
    model, optimizer = noted(lambda model: model)
    expected = [_plain(SAVED_AT)] * (3 if ranks == 2 else 2), [optimizer.state[one] for one in model.parameters()]
    torch.testing.assert_close(_on_ranks(_resume_checkpoints, ranks), [expected] * ranks)


def _open_export(build, folder, again):
    model = shard(build())
    load(model, folder)
    export(model, again)
    return _whole(model.state_dict())


def _tensors(folder):
    return {name: t for file in folder.glob("*.safetensors") for name, t in safetensors.load_file(file).items()}


@any_size
@pytest.mark.parametrize("build", [Net, *(pytest.param(build, marks=pytest.mark.extras) for build in (llama, lora))])
def test_an_export_opens_and_is_written_alike(tmp_path, build, ranks):
    if build is not Net:
        pytest.importorskip("peft")
    folder = STORED / f"export-{build.__name__.lower()}"
    expected = dict(filled(build).state_dict())
    torch.testing.assert_close(_on_ranks(_open_export, ranks, build, folder, tmp_path), [expected] * ranks)
    torch.testing.assert_close(_tensors(tmp_path), _tensors(folder), rtol=0, atol=0)


def _resume_accelerator(folder):
    # On two ranks, into another cut than it was saved in.
    settings = {"placement": lambda parameter: Shard(-1)} if dist.get_world_size() == 2 else None
    accelerator, (model, optimizer, scheduler) = accelerated(Net(), shard_kwargs=settings)
    accelerator.load_state(str(folder))
    loaded = _snapshot(model, optimizer)
    train(model, optimizer, scheduler, STEPS - SAVED_AT)
    return loaded, _snapshot(model, optimizer)


def _for_each(function, *arguments):
    return [function(*each) for each in arguments]


@each_size
@pytest.mark.extras
def test_an_accelerators_state_resumes(tmp_path, ranks):
    pytest.importorskip("accelerate")
    folders = [release / "accelerator" for release in RELEASES]
    # As 2350fc2 left a save that was killed once it was decided, and while its files moved in.
    for name in (".yafsdp-written", ".yafsdp-moving"):
        folders.append(shutil.copytree(folders[1], tmp_path / name / name).parent)
    (folders[2] / "optimizer.bin").write_text("outdated")
    (folders[3] / ".yafsdp-moving/model").rename(folders[3] / "model")
    found = _on_ranks(_for_each, ranks, _resume_accelerator, *zip(folders))
    torch.testing.assert_close(found, [[(_plain(SAVED_AT), _plain(STEPS))] * 4] * ranks)


def _resume_trainer(folder, release):
    resumed = trainer(Net(), folder, save_strategy="no")
    resumed.train(str(release / "trainer" / f"checkpoint-{SAVED_AT}"))
    return _snapshot(resumed.model, resumed.optimizer)


@each_size
@pytest.mark.extras
def test_a_trainers_checkpoint_resumes(tmp_path, ranks):
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    found = _on_ranks(_for_each, ranks, _resume_trainer, *((tmp_path, release) for release in RELEASES))
    torch.testing.assert_close(found, [[_plain(STEPS)] * 2] * ranks)
