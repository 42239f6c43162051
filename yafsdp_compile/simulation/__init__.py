"""Predicts the time and memory of a training step from its rewritten graphs."""

from yafsdp_compile.simulation.step import simulate
from yafsdp_compile.simulation.timeline import Occupancy, Span, Timeline

__all__ = ["Occupancy", "Span", "Timeline", "simulate"]
