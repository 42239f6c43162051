"""Sets each contender up on the emulated cluster, and steps it."""

from __future__ import annotations

import json
import time
import zlib
from argparse import Namespace

import torch
import torch.nn.functional as F
from torch.distributed import fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from benchmarks.hollow.jobs import DOCUMENT, hugging_face_llama, parts
from yafsdp_compile import shard
from yafsdp_compile.llama import Llama, LlamaShape

DEVICE = "cuda"
KINDS = ("compute_only", "fsdp1", "fsdp2", "fsdp2_compiled", "fsdp2_keep", "yafsdp", "yafsdp_blocks")
MODELS = {
    "tiny": LlamaShape(128, 3, 2, 256, 512, kv_heads=1),
    "llama3-1b": LlamaShape(2048, 16, 32, 8192, 128256, kv_heads=8),
    "llama3-8b": LlamaShape(4096, 32, 32, 14336, 128256, kv_heads=8),
    "llama3-70b": LlamaShape(8192, 80, 64, 28672, 128256, kv_heads=8),
}


def is_whole(name: str) -> bool:
    return name.partition("@")[0] == "yafsdp"


class Trainer:
    def __init__(self, name: str, shape: LlamaShape, args: Namespace) -> None:
        self.model, self.run = _build(name, shape, args)
        # Compute alone holds the whole model, so there is no room for its optimizer.
        parameters = self.model.parameters()
        self.optimizer = None if name == "compute_only" else torch.optim.AdamW(parameters, 1e-5, fused=True)
        torch.manual_seed(0)
        self.x = torch.randint(shape.vocabulary, (1, args.tokens), device=DEVICE)
        self.y = self.x.roll(-1, 1)

    def forward_backward(self) -> torch.Tensor:
        loss = self.run(self.x, self.y)
        loss.backward()
        return loss

    def step(self, norm: bool = False) -> dict[str, float]:
        start = _finished()
        loss = self.forward_backward()
        queued, done = time.perf_counter(), _finished()
        result = {"ms": (done - start) * 1e3, "host_ms": (queued - start) * 1e3, "loss": loss.item()}
        if norm:
            squares = (_local(parameter.grad).float().square().sum() for parameter in self.model.parameters())
            result["grad_norm"] = sum(squares).sqrt().item()
        start = _finished()
        if self.optimizer:
            self.optimizer.step()
        self.model.zero_grad()
        return result | {"optimizer_ms": (_finished() - start) * 1e3}


def _build(name: str, shape: LlamaShape, args: Namespace):
    """Returns the model, and a function from a batch to the loss."""
    kind, _, budget = name.partition("@")
    with torch.device("meta"):
        model = hugging_face_llama(shape) if args.hf else Llama(shape)
    embedding, layers, last = parts(model)
    reduce_dtype, mesh = getattr(torch, args.reduce), init_device_mesh(DEVICE, (args.ranks,))
    loss = _cross_entropy if kind in ("fsdp1", "fsdp2") else torch.compile(_cross_entropy, dynamic=False)
    for block in layers if kind in ("compute_only", "fsdp2_compiled", "fsdp2_keep") else ():
        block.compile(dynamic=False)
    whole = None
    if kind == "compute_only":
        model.to(torch.bfloat16)
    elif kind == "fsdp1":
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdp.wrap.ModuleWrapPolicy({type(layers[0])}),
            mixed_precision=fsdp.MixedPrecision(torch.bfloat16, reduce_dtype),
            param_init_fn=lambda module: module.to_empty(device=DEVICE, recurse=False),
            device_id=torch.device(DEVICE, 0),
            forward_prefetch=True,
        )
    elif kind.startswith("fsdp2"):
        common = {"mesh": mesh, "mp_policy": fsdp.MixedPrecisionPolicy(torch.bfloat16, reduce_dtype)}
        for unit in (embedding, *layers):
            fsdp.fully_shard(unit, reshard_after_forward=kind != "fsdp2_keep", **common)
        fsdp.fully_shard(last, reshard_after_forward=False, **common)
        fsdp.fully_shard(model, **common)
    else:
        wire_dtype = args.wire and getattr(torch, args.wire)
        dtypes = {} if args.hf else {"param_dtype": torch.bfloat16, "reduce_dtype": reduce_dtype}
        shard(model, mesh=mesh, wire_dtype=wire_dtype, **dtypes)
        options = json.loads(args.options) | ({"memory_budget": budget} if budget else {})
        if is_whole(name):
            whole = torch.compile(model, backend="yafsdp", options=options)
        for block in () if is_whole(name) else layers:
            block.compile(backend="yafsdp", options=options)
    if kind != "fsdp1":
        model.to_empty(device=DEVICE)
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            torch.manual_seed(zlib.crc32(key.encode()))
            _local(parameter).normal_(1.0 if "norm" in key else 0.0, 0.02)
    if args.hf:
        return model, _with_labels(model, whole, args.tokens, kind)
    return model, whole if is_whole(name) else lambda x, y: loss(model(x), y)


def _with_labels(model, whole, tokens: int, kind: str):
    """Hugging Face's model computes the loss itself. Ours runs under autocast, as in its trainers."""
    positions, rotary = torch.arange(tokens, device=DEVICE)[None] % DOCUMENT, model.model.rotary_emb
    # Its buffers were on the meta device too.
    for buffer, value in zip(rotary.buffers(), type(rotary)(model.config).buffers()):
        buffer.copy_(value)
    if whole is None and kind not in ("fsdp1", "fsdp2"):
        model.loss_function = torch.compile(model.loss_function, dynamic=False)
    call = model if whole is None else whole

    @torch.autocast(DEVICE, torch.bfloat16, enabled=kind.startswith("yafsdp"))
    def run(x, _):
        return call(input_ids=x, labels=x, position_ids=positions).loss

    return run


def _cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _finished() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()
