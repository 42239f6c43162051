"""The first trace in a process imports modules and builds tables, which takes as long as a small test.

It traces no backward, because autograd refuses to run in the fork of a process in which it has run.
"""

import torch

import yafsdp_compile.backend  # noqa: F401
from tests.harness import Stack, batch

with torch.random.fork_rng(), torch.no_grad():
    torch.compile(Stack(depth=1), backend="aot_eager")(batch(0, 0))
torch.compiler.reset()
torch._dynamo.utils.counters.clear()
