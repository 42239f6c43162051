"""TRL's trainers for alignment."""

from __future__ import annotations

import trl

from yafsdp_compile.integrations.adapting import adapt

DPOTrainer = adapt(trl.DPOTrainer)
GRPOTrainer = adapt(trl.GRPOTrainer)
