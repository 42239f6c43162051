"""A training loop that carries on from its last checkpoint when torchrun restarts it.

    export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    torchrun --standalone --nproc-per-node 2 --max-restarts 3 examples/resumable.py checkpoints

On several hosts, all must see the same folder. docs/cluster.md has the launch.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
import torch.distributed as dist

import yafsdp_compile
from yafsdp_compile.llama import Llama, LlamaShape

SHAPE = LlamaShape(width=64, layers=2, heads=2, mlp=128, vocabulary=128)


def tokens_for(step: int) -> torch.Tensor:
    """A batch depends on the step and the rank alone, so a resumed run sees the data that it would have."""
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    return (torch.randint(SHAPE.vocabulary, (4, 1), generator=generator) + torch.arange(33)) % SHAPE.vocabulary


def last_saved_step(folder: Path) -> int:
    # `.metadata` is written last, so a save that was cut short has none.
    step = [max((int(file.parent.name.removeprefix("step-")) for file in folder.glob("step-*/.metadata")), default=0)]
    # A network file system may show each host a different listing for a while.
    dist.broadcast_object_list(step)
    return step[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="where checkpoints go")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save-every", type=int, default=20)
    parser.add_argument("--no-inductor", action="store_true", help="generate no code, which starts sooner")
    arguments = parser.parse_args()
    if not dist.is_torchelastic_launched():
        parser.error("start this with torchrun; --help has the command")
    if arguments.save_every < 1:
        parser.error("--save-every must be at least 1")

    torch.manual_seed(0)
    with torch.device("meta"):
        model = Llama(SHAPE)
    # This joins the process group, on the rank's own GPU if there is one.
    yafsdp_compile.shard(model)
    yafsdp_compile.initialize(model)
    device = next(model.parameters()).device
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    if done := last_saved_step(arguments.folder):
        yafsdp_compile.load_checkpoint(arguments.folder / f"step-{done}", model, optimizer)
        if dist.get_rank() == 0:
            print(f"resumed after step {done}", flush=True)

    model = torch.compile(model, backend="yafsdp", options={"inductor": not arguments.no_inductor})
    for step in range(done + 1, arguments.steps + 1):
        tokens = tokens_for(step).to(device)
        loss = model(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
        if step % arguments.save_every == 0 or step == arguments.steps:
            yafsdp_compile.save_checkpoint(arguments.folder / f"step-{step}", model, optimizer)


if __name__ == "__main__":
    main()
