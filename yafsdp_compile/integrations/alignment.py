"""TRL's trainers for alignment."""

from __future__ import annotations

import trl

from yafsdp_compile.integrations.adapting import adapt

DPOTrainer = adapt(trl.DPOTrainer)
"""`trl.DPOTrainer` with the model and its reference sharded. It also takes the arguments of `Trainer`."""
GRPOTrainer = adapt(trl.GRPOTrainer)
"""`trl.GRPOTrainer` with the model, its reference and reward models sharded. It takes those arguments too."""
