"""Ranks are forked from one server, so what it has done once, no rank does again. It imports the modules here."""

import importlib
import sys

import torch

from yafsdp_compile import _torch
from yafsdp_compile.testing import ranks

# Each takes a rank from 0.1 to 5 s to import.
LIBRARIES = (
    "accelerate",
    "bitsandbytes",
    "datasets",
    "diffusers",
    "hypothesis",
    "lightning",
    "peft",
    "pytest",
    "torchao",
    "transformers",
    "trl",
)
# What the server of the emulated GPUs imports.
emulated = []


def prepare(inductor):
    """Has the server import the libraries that the collected tests did, and warm up as far as they need."""
    # Some tests trace in pytest's own process.
    importlib.import_module(f"{__name__}.quick_traces")
    steps = ["one_gloo_worker", "quick_traces"]
    # Compiling initializes CUDA, after which a forked process cannot use it.
    if not torch.cuda.is_available():
        steps += ["warm_dynamo", "warm_inductor"] if inductor else ["warm_dynamo"]
    ranks.preloaded[:] = [
        *_torch.SLOW_IMPORTS,
        *(name for name in sys.modules if name.partition(".")[0] in LIBRARIES),
        *(f"{__name__}.{step}" for step in [*steps, "frozen_heap"]),
    ]
    emulated[:] = [
        *(name for name in sys.modules if name.partition(".")[0] in ("hypothesis", "pytest", "transformers", "trl")),
        *(f"{__name__}.{step}" for step in ("one_gloo_worker", "quick_traces", "warm_dynamo", "warm_inductor")),
        f"{__name__}.frozen_heap",
    ]
