"""Every private torch API that this package uses, by subject, so that a new torch breaks one folder."""

from yafsdp_compile._torch import (  # noqa: F401
    attention,
    autograd,
    caches,
    checkpoints,
    collectives,
    distributed,
    dry_runs,
    dynamo,
    graphs,
    inductor,
    operators,
    optimizers,
    pipelines,
    stack,
    tensors,
    tracing,
)

SLOW_IMPORTS = ("torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.tensor")
