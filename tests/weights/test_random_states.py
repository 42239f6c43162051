import random

import numpy as np
import pytest
import torch

from tests.harness import run_cases
from yafsdp_compile.weights import random_states


def all_generators_repeat_their_draws(kind="cpu"):
    device = torch.empty(0, device=kind).device

    def draws():
        return random.random(), np.random.rand(), torch.rand(3).tolist(), torch.rand(3, device=device).tolist()

    states, first = random_states.get(device), draws()
    # Stored checkpoints have these names.
    assert {*states} == {"python", "numpy", "cpu", *["torch.cuda"] * (kind == "cuda")}
    assert draws() != first
    random_states.put(device, states)
    assert draws() == first

    torch.manual_seed(5)
    expected = draws()[2:]
    random_states.seed_torch(device, 5)
    assert draws()[2:] == expected


def test_on_the_cpu():
    all_generators_repeat_their_draws()


def on_a_gpu():
    all_generators_repeat_their_draws("cuda")


@pytest.mark.long
def test_on_a_gpu():
    run_cases(1, on_a_gpu, device="cuda")
