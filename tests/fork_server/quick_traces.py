"""A test's time is mostly that of tracing tiny models. Each of these saves a tenth of it, and changes no result."""

import gc

import torch._dynamo.guards
from torch._subclasses.fake_tensor import FakeTensorMode

from yafsdp_compile.testing import ranks

# To log how long each new set of guards takes, Dynamo flushes the CPU's caches with 32 MiB of new memory.
torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0

# The newest `torch.compiler.reset` also forgets what shapes torch's own operators return.
FakeTensorMode.cache_clear = lambda: None

# CPython maps and unmaps 16 KiB whenever a call crosses the end of its stack of frames, as a tracer's do all the time.
# A frame of just over 1 MiB makes it map 2 MiB, and the later frames fit in the rest.
ranks._run_rank.__code__ = ranks._run_rank.__code__.replace(co_stacksize=2**17)

gc.set_threshold(100_000)
