"""Gives a sharded model its values, and writes them out, without any rank holding the whole model."""

from yafsdp_compile.weights.checkpoints import load_checkpoint, save_checkpoint
from yafsdp_compile.weights.exporting import export
from yafsdp_compile.weights.initializing import initialize
from yafsdp_compile.weights.loading import load
from yafsdp_compile.weights.streaming import full_weights

__all__ = ["export", "full_weights", "initialize", "load", "load_checkpoint", "save_checkpoint"]
