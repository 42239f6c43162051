"""Importing this gives a process under the stand-in its kernels. The ranks that are forked from it have them too."""

import torch

from benchmarks.hollow import world
from benchmarks.hollow.emulated import aten, current_stream, interpreter, shortcuts
from benchmarks.hollow.log import library

_CYCLES_PER_MICROSECOND = 2000

# cuDNN is not emulated, so attention takes torch's own kernels.
torch.backends.cudnn.enabled = False
torch.backends.cuda.enable_cudnn_sdp(False)
torch.cuda._sleep = lambda cycles: library().hollow_sleep(current_stream(), cycles // _CYCLES_PER_MICROSECOND)
# Unlike CUDA, the stand-in survives a fork, so long as none of its streams has run.
torch.cuda._is_in_bad_fork = lambda: False
aten.install()
interpreter.install()
shortcuts.install()
world.tune_nothing()
