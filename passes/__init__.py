"""Graph rewrites and planners. They need no process group and no tensor with data."""

from yafsdp_compile.passes import ops
from yafsdp_compile.passes.apply_plan import apply_plan
from yafsdp_compile.passes.gather_casts import gather_casts
from yafsdp_compile.passes.graphs import Graphs
from yafsdp_compile.passes.localize_reads import localize_reads
from yafsdp_compile.passes.pipeline import default_passes, run_passes
from yafsdp_compile.passes.schedule import schedule
from yafsdp_compile.passes.verify import ScheduleError
from yafsdp_compile.passes.write_gradients_in_place import write_gradients_in_place

__all__ = [
    "Graphs",
    "ScheduleError",
    "apply_plan",
    "default_passes",
    "gather_casts",
    "localize_reads",
    "ops",
    "run_passes",
    "schedule",
    "write_gradients_in_place",
]
