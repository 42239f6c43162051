"""Makes this process rank 0 of a job whose other ranks do not exist."""

from __future__ import annotations

import functools
import importlib
import os
import re
import warnings
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.utils._pytree import tree_leaves

from benchmarks.hollow.log import FILLED, filled, library
from yafsdp_compile._torch.dynamo import never_traced
from yafsdp_compile.collectives import tokens
from yafsdp_compile.distributed.meetings import maximum
from yafsdp_compile.distributed.streams import HostFlags
from yafsdp_compile.runtime import experts

_OVERRIDES, _INDICES = torch.library.Library("aten", "IMPL"), torch.library.Library("aten", "IMPL")
_ROUTING = torch.library.Library("yafsdp", "IMPL")
_MOST_INDEX_BYTES = 1 << 20
_INDEXING = (
    "add all any arange bitwise_and bitwise_not bitwise_or cat clamp copy cumsum div eq fill floor_divide ge gt index "
    "index_select le lt masked_fill max min mul ne neg nonzero prod remainder repeat_interleave roll sub sum where"
)


def join(ranks: int, local_rank: int = 0, bind: bool = True, backend: str = "nccl", **options: Any) -> None:
    """Makes c10d's own process group, over the hollow NCCL. `options` are for `init_process_group`."""
    set_up()
    os.environ.update(RANK="0", WORLD_SIZE=str(ranks), LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE=str(min(ranks, 8)))
    device = torch.device("cuda", local_rank) if bind else None
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=ranks, device_id=device, **options)


@functools.cache
def set_up() -> None:
    """What the stand-in cannot do from below."""
    # cuDNN is not emulated, so attention takes torch's own kernels.
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_cudnn_sdp(False)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", TORCH_GLOO_LAZY_INIT="1")
    _echo_messages()
    _announce_splits()
    _take_masks_as_full()
    _take_flags_as_clear()
    _route_evenly()
    _convolve_in_one_product()
    tune_nothing()
    _compile_no_machine_code()


class _Done(dist.Work):
    def __init__(self, finish: Any = lambda: None) -> None:
        super().__init__()
        self._finish = finish

    def wait(self, timeout: Any = None) -> bool:
        self._finish()
        return True


def _echo_messages() -> None:
    """A message to another rank's CPU comes back as it was sent."""
    sent, real_send, real_receive = [], dist.ProcessGroup.send, dist.ProcessGroup.recv

    def send(group: dist.ProcessGroup, tensors: list[torch.Tensor], *rest: Any) -> dist.Work:
        if tensors[0].is_cuda:
            return real_send(group, tensors, *rest)
        sent.append(tensors[0])
        library().hollow_note(b"message 0")
        return _Done()

    def receive(group: dist.ProcessGroup, tensors: list[torch.Tensor], *rest: Any) -> dist.Work:
        if tensors[0].is_cuda:
            return real_receive(group, tensors, *rest)
        return _Done(lambda: tensors[0].copy_(sent.pop(0)))

    dist.ProcessGroup.send, dist.ProcessGroup.recv = send, receive


def _announce_splits() -> None:
    """NCCL would learn a split's size from the other ranks. A gloo group would wait for them, so it is a fake one."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")
    real_new, real_split = distributed_c10d._new_process_group_helper, dist.ProcessGroup.split_group

    def new(size: int, rank: int, ranks: list[int], backend: str, *rest: Any, **options: Any) -> Any:
        library().hollow_next_split(size)
        return real_new(size, rank, ranks, dist.Backend("fake") if backend == "gloo" else backend, *rest, **options)

    def split(group: dist.ProcessGroup, ranks: list[int], *rest: Any, **options: Any) -> Any:
        library().hollow_next_split(len(ranks))
        return real_split(group, ranks, *rest, **options)

    distributed_c10d._new_process_group_helper, dist.ProcessGroup.split_group = new, split


def _take_masks_as_full() -> None:
    """No kernel counts a mask's elements, so the size of a selection would be whatever the memory held."""

    def nonzero(mask: torch.Tensor) -> torch.Tensor:
        torch.cuda.current_stream().synchronize()
        return mask.new_zeros((mask.numel(), mask.ndim), dtype=torch.int64)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _OVERRIDES.impl("nonzero", nonzero, "CUDA")


def _route_evenly() -> None:
    """Nor does one route tokens. So a grouped product counts as if every expert had equally many."""

    def grouped_mm(a: torch.Tensor, b: torch.Tensor, ends: torch.Tensor, *_: Any) -> torch.Tensor:
        """In bfloat16 the real one reads the groups' `ends` on the device. Otherwise the host waits for them."""
        if a.dtype != torch.bfloat16:
            torch.cuda.current_stream().synchronize()
        stream, (m, k), n = torch.cuda.current_stream().cuda_stream, a.shape[-2:], b.shape[-1]
        result = a.new_empty((m, n) if b.ndim == 3 else (len(ends), m, n))
        library().hollow_note(f"gemm {stream} {FILLED.get(m, m)} {n} {FILLED.get(k, k)}".encode())
        if FILLED.keys() & {m, k}:
            library().hollow_note(f"moves 0 {sum(filled(one) * one.itemsize for one in (a, b, result))}".encode())
        return result

    def sort_choices(chosen: torch.Tensor, sizes: torch.Tensor, rows: int, own: int, group: int) -> Any:
        FILLED[rows] = int(sizes[2].max())
        return experts.sort_choices(chosen, sizes, rows, own, group)

    def among_hosts(group: Any, counts: list[int]) -> list[int]:
        """Every rank has as many tokens as this one."""
        return [max(maximum(group, counts))] * len(counts)

    tokens.maximum = among_hosts
    _ROUTING.impl("sort_choices", sort_choices, "CUDA")

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _OVERRIDES.impl("_grouped_mm", grouped_mm, "CUDA")


def _convolve_in_one_product() -> None:
    """Without cuDNN, a convolution would be two launches for each patch of a picture."""

    def note(result: torch.Tensor, weight: torch.Tensor) -> None:
        sizes = result.numel() // result.shape[1], len(weight), weight.shape[1:].numel()
        library().hollow_note("gemm {} {} {} {}".format(torch.cuda.current_stream().cuda_stream, *sizes).encode())

    def forward(x: torch.Tensor, weight: torch.Tensor, bias: Any, *rest: Any) -> torch.Tensor:
        note(result := x.new_empty(torch.convolution(x.to("meta"), weight.to("meta"), None, *rest).shape), weight)
        return result

    def backward(upstream: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, bias: Any, *rest: Any) -> Any:
        for _ in range(sum(rest[-1][:2])):
            note(upstream, weight)
        return tuple(
            x.new_empty(shape) if wanted else None for shape, wanted in zip((x.shape, weight.shape, bias), rest[-1])
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _OVERRIDES.impl("convolution", forward, "CUDA")
        _OVERRIDES.impl("convolution_backward", backward, "CUDA")


def compute_indices() -> None:
    """From now on, small integer results are right, since sizes follow from them. Their kernels are not logged."""
    from benchmarks.hollow.emulated import aten

    def override(operator: Any) -> Any:
        usual, computed = torch.library.get_kernel(operator, "CUDA"), aten.on_the_cpu(operator, operator, lambda: None)

        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            tensors = [one for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
            is_moved = operator is torch.ops.aten.copy_.default and len({one.device for one in tensors}) > 1
            if is_moved or any(
                one.is_floating_point() or one.untyped_storage().nbytes() > _MOST_INDEX_BYTES for one in tensors
            ):
                # The dispatcher hands Python a wrapped number as a number.
                wraps = (isinstance(one.type, torch.TensorType) for one in operator._schema.arguments)
                given = (torch.as_tensor(one) if wrap else one for one, wrap in zip(args, wraps))
                return usual.call_boxed(keys, *given, **kwargs)
            if operator in (torch.ops.aten.nonzero.default, torch.ops.aten.repeat_interleave.Tensor):
                torch.cuda.current_stream().synchronize()
            return computed(*args, **kwargs)

        return never_traced(kernel)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for operator in (*aten.operators(), torch.ops.aten.copy_.default):
            if operator.overloadpacket.__name__.rstrip("_") in _INDEXING.split():
                _INDICES.impl(operator, override(operator), "CUDA", with_keyset=True)


def use_flash_attention(model: Any) -> None:
    """flash-attn cannot be installed here, so torch's copy of its kernels takes its place in transformers."""
    from torch.nn.attention.varlen import varlen_attn
    from transformers import modeling_flash_attention_utils as flash

    def any_lengths(
        q: Any, k: Any, v: Any, cu_seqlens_q: Any, cu_seqlens_k: Any, max_seqlen_q: Any, max_seqlen_k: Any, **given: Any
    ) -> Any:
        edges, longest = (cu_seqlens_q, cu_seqlens_k), (int(max_seqlen_q), int(max_seqlen_k))
        return varlen_attn(q, k, v, *edges, *longest, window_size=(-1, 0 if given["causal"] else -1), enable_gqa=True)

    def one_length(*_: Any, **__: Any) -> None:
        raise NotImplementedError("Only rows that lie end to end have a stand-in.")

    flash._lazy_imports = lambda *_, **__: (one_length, any_lengths, None, flash._pad_input, flash._unpad_input)
    model.config._attn_implementation_internal = "flash_attention_2"


def tune_nothing() -> None:
    """A library's Triton kernel takes its first configuration, since no timing here means anything."""
    from triton.runtime import Autotuner

    real = Autotuner.__init__

    def init(tuner: Any, *args: Any, **kwargs: Any) -> None:
        real(tuner, *args, **kwargs)
        tuner.configs = tuner.configs[:1]

    Autotuner.__init__ = init


def _take_flags_as_clear() -> None:
    """Nor does a kernel answer the runtime's question whether a weight was written to. The host still waits for it."""
    real = HostFlags.values
    HostFlags.values = lambda reading: [False for _ in real(reading)]


def _compile_no_machine_code() -> None:
    """Triton checks each kernel and stops at its own IR. The rest would take a third of a cold start.

    For a card that is chosen with $HOLLOW_CAPABILITY, it goes on until it knows the kernel's shared memory.
    """
    from triton import knobs
    from triton._C import libtriton

    last = "llir" if "HOLLOW_CAPABILITY" in os.environ else "ttir"

    def finish(module: Any, metadata: dict[str, Any]) -> bytes:
        if last == "llir":
            metadata["name"] = re.search(r"define .*void @(\w+)\(", module)[1]
            return b"hollow"
        metadata.update(name=module.get_entry_func_name(), shared=0, tmem_size=0, tensordesc_meta=None)
        for scratch in ("global", "profile"):
            metadata.update({f"{scratch}_scratch_size": 0, f"{scratch}_scratch_align": 1})
        return b"hollow"

    def shorten(backend: Any = None, stages: Any = None, *_: Any) -> tuple[str, str]:
        """Triton also calls it with no arguments, for a part of the cache's key."""
        if stages is not None and "ttir" in stages:
            for name in list(stages)[list(stages).index(last) + 1 :]:
                del stages[name]
            stages["cubin"] = finish
        return f"hollow {last}", f"hollow {last}"

    # Shared memory is laid out before LLVM's optimizer would run.
    libtriton.llvm.optimize_module = lambda *_, **__: None
    knobs.runtime.add_stages_inspection_hook = shorten
